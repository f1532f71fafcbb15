"""Seeded faults on real processes. DDP_CHAOS_FAULTS and DDP_CHAOS_SEED make a longer run."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress

import psutil
import pytest

from harness import SCRIPTS, slow, summary

FAULTS = int(os.environ.get("DDP_CHAOS_FAULTS", "30"))
SEED = int(os.environ.get("DDP_CHAOS_SEED", "1"))
TIMEOUT = 1
SETTINGS = {
    "steps": 3000,
    "workers": "{min: 1, max: 4}",
    "checkpoint.every_steps": 20,  # So often that many faults meet a checkpoint being written.
    "max_restarts": 1000,
}


class Chaos:
    def __init__(self, cluster, network, state):
        self.cluster, self.network, self.state = cluster, network, state
        self.random = random.Random(SEED)
        first, second, third = (network.add_host()[0] for _ in range(3))
        self.hosts = {"a": first, "b": first, "c": second, "d": third}
        self.repairs = []  # (time, action)
        self.start_coordinator()
        self.restart_the_dead()

    def start_coordinator(self):
        flags = ["--state", self.state, "--heartbeat-timeout", TIMEOUT]
        listen, prefix = f"{self.network.hub_address}:7470", self.network.enter(self.network.hub)
        self.cluster.start_coordinator(*flags, listen=listen, prefix=prefix)

    def restart_the_dead(self):
        for name, host in self.hosts.items():
            worker = self.cluster.workers.get(name)
            if worker is None or worker.poll() is not None:
                prefix = self.network.enter(host)
                self.cluster.start_worker(
                    name,
                    "--threads=1",
                    "--allow-commands",
                    prefix=prefix,
                    wait=False,
                    stderr=subprocess.DEVNULL,
                )

    def later(self, action):
        self.repairs.append((time.monotonic() + self.random.uniform(0, 2 * TIMEOUT), action))

    def repair(self, everything=False):
        due = [entry for entry in self.repairs if everything or entry[0] <= time.monotonic()]
        self.repairs = [entry for entry in self.repairs if entry not in due]
        for _, action in due:
            action()

    def family(self, name):
        """A worker's daemon, and then its trainer's processes if it has one."""
        with suppress(psutil.NoSuchProcess):
            daemon = psutil.Process(self.cluster.workers[name].pid)
            return [daemon, *daemon.children(recursive=True)]
        return []

    @staticmethod
    def send(processes, number):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def kill_trainer(self, name):
        self.send(self.family(name)[1:], signal.SIGKILL)

    def kill_daemon(self, name):
        self.send(self.family(name)[:1], signal.SIGKILL)
        self.later(self.restart_the_dead)

    def terminate_daemon(self, name):
        self.send(self.family(name)[:1], signal.SIGTERM)
        self.later(self.restart_the_dead)

    def kill_rank_0(self, name):
        members = self.cluster.ask("jobs")["jobs"][-1]["members"]
        self.kill_trainer(members[0]["worker"] if members else name)

    def kill_all_workers(self, _):
        for name in self.hosts:
            self.kill_daemon(name)

    def kill_during_a_regroup(self, name):
        self.kill_trainer(name)
        time.sleep(self.random.uniform(0, 0.03))
        self.kill_trainer(self.random.choice([other for other in self.hosts if other != name]))

    def kill_coordinator(self, name):
        self.cluster.coordinator.kill()
        self.cluster.coordinator.wait()
        if self.random.random() < 0.5:
            self.kill_trainer(name)
        time.sleep(self.random.uniform(0, 0.3))
        self.start_coordinator()

    def freeze(self, name):
        frozen = self.family(name)[self.random.randrange(2) :]
        self.send(frozen, signal.SIGSTOP)
        self.later(lambda: self.send(frozen, signal.SIGCONT))

    def partition(self, name):
        self.network.set_plugged(self.hosts[name], False)
        self.later(lambda: self.network.set_plugged(self.hosts[name], True))

    def strike(self):
        faults = [self.kill_trainer, self.kill_daemon, self.terminate_daemon, self.kill_rank_0]
        faults += [self.kill_during_a_regroup, self.freeze, self.partition]
        fault = self.random.choice([*faults, *faults, self.kill_all_workers, self.kill_coordinator])
        fault(self.random.choice(list(self.hosts)))
        return fault.__name__


@pytest.mark.timeout(200 + 5 * FAULTS)
@pytest.mark.parametrize("strategy", ["ddp", slow("model_parallel")])
def test_every_job_ends_as_if_undisturbed(job, network, empty_cluster, tmp_path, strategy):
    expected, metrics = summary(job.train(2, {"steps": SETTINGS["steps"]})), job.metrics()
    cluster = empty_cluster
    chaos, struck, generations = Chaos(cluster, network, tmp_path / "state.db"), Counter(), []
    while struck.total() < FAULTS:
        job_id = cluster.submit(job, SETTINGS | {"strategy": strategy})
        while struck.total() < FAULTS and "end_time" not in cluster.ask("status", job_id):
            time.sleep(chaos.random.uniform(0, 0.6))  # Spreads the faults; it waits for nothing.
            chaos.repair()
            struck[chaos.strike()] += 1
        chaos.repair(everything=True)
        chaos.restart_the_dead()
        ended = cluster.await_end(job_id, timeout=90)
        assert ended["state"] == "succeeded", cluster.run("logs", job_id).stdout
        assert summary(job.result()) == expected
        assert job.metrics() == metrics
        generations.append(ended["generation"])
    print(f"{dict(struck)}; generations of each job: {generations}")
    assert sum(generations) > FAULTS / 2


@pytest.mark.timeout(300 + 10 * FAULTS)
@pytest.mark.parametrize("transport", ["host", slow("gloo")])
def test_a_script_ends_as_if_undisturbed(network, empty_cluster, tmp_path, transport):
    """Python is slow to start, so each burst of faults waits until the job trains again."""
    script, pace, output = [SCRIPTS / "awkward.py", 4 * FAULTS], tmp_path / "pace", tmp_path / "out"
    expected = subprocess.check_output([sys.executable, *map(str, script)], text=True).split()[1]
    cluster = empty_cluster
    chaos, struck = Chaos(cluster, network, tmp_path / "state.db"), Counter()
    pace.touch()
    flags = [f"--env=PACE={pace}", "--output", output, "--set=checkpoint.every_steps=3"]
    flags += [f"--env=DDP_TRANSPORT={transport}"]
    job_id = cluster.ask(
        "run", "--detach", "--workers=1-3", "--max-restarts=1000", *flags, *script
    )["id"]

    def trains_with_company(job):
        chaos.repair()
        plan = job.get("plan", {})
        current = plan.get("generation") == job["generation"] and plan["workers"] > 1
        return "end_time" in job or (
            current and job.get("progress", {}).get("step", 0) > plan["first_step"]
        )

    while struck.total() < FAULTS // 3:
        if "end_time" in cluster.await_job(job_id, trains_with_company, "to train", timeout=120):
            break
        for _ in range(2):
            time.sleep(chaos.random.uniform(0, 0.6))  # Spreads the faults; it waits for nothing.
            struck[chaos.strike()] += 1
    chaos.repair(everything=True)
    chaos.restart_the_dead()
    pace.unlink()
    ended = cluster.await_end(job_id, timeout=180)
    assert ended["state"] == "succeeded", cluster.run("logs", job_id).stdout
    assert ended["result"]["weights_digest"] == expected
    lines = (output / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == list(range(1, 16 * FAULTS + 1))
    print(f"{dict(struck)}; {ended['generation']} generations")
    assert ended["generation"] > struck.total() / 2 > 0
