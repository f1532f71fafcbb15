"""Seeded faults on real processes. DDP_CHAOS_FAULTS and DDP_CHAOS_SEED make a longer run."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress

import psutil
import pytest

from elastic import step_of
from harness import BIN, SCRIPTS, slow, summary, wait_for
from mishaps import hold_thread

FAULTS = int(os.environ.get("DDP_CHAOS_FAULTS", "30"))
SEED = int(os.environ.get("DDP_CHAOS_SEED", "1"))
TIMEOUT = 1
SETTINGS = {
    "steps": 6000,
    "stall_timeout": 2,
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
                    *self.flags_of(name),
                    prefix=prefix,
                    wait=False,
                    stderr=subprocess.DEVNULL,
                    **self.options_of(name),
                )

    def flags_of(self, _name):
        return ()

    def options_of(self, _name):
        return {}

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


class Operations(Chaos):
    """Also hangs ranks, fills disks, and does what an operator does."""

    def __init__(self, cluster, network, scratch, disks, shared):
        self.scratch, self.shared, self.programs, self.job_id = scratch, shared, BIN, None
        self.disks = {name: disks(f"disk-{name}") for name in ("a" if shared else "acd")}
        super().__init__(cluster, network, scratch / "state.db")

    def disk_of(self, name):
        return self.disks.get(name, self.disks["a"])

    def flags_of(self, name):
        apart = ("--read-root", self.scratch, "--host", name.replace("b", "a"))
        return () if self.shared else apart

    def options_of(self, name):
        env = {} if self.shared else {"XDG_STATE_HOME": str(self.disk_of(name).path)}
        return {"programs": self.programs, "env": env}

    def await_steps(self):
        """Until the present generation has finished one, or the job has ended."""

        def trains(job):
            self.restart_the_dead()
            plan = job.get("plan", {})
            current = plan.get("generation") == job["generation"] and job["state"] == "running"
            fresh = job.get("seconds_since_progress", 1) < 0.4
            return "end_time" in job or (current and fresh and step_of(job) > plan["first_step"])

        return self.cluster.await_job(self.job_id, trains, "to train", timeout=90)

    def hang(self, name):
        for trainer in self.family(name)[1:2]:
            if holder := hold_thread(self.cluster, trainer.pid):
                self.later(lambda holder=holder: self.later(holder.stdin.close))

    def fill_disk(self, name):
        """For less long than the job has left: it fails if it cannot write its model."""
        state = self.calm()
        if step_of(state) < SETTINGS["steps"] * 0.6:
            self.disk_of(name).fill()
            self.planned(state, self.random.choice([self.pause, self.drain]), name)

    def drain(self, name):
        for each in [*self.random.sample(list(self.hosts), self.random.randint(1, 4)), name]:
            self.cluster.run("drain", each)
        self.free_disks()
        for each in self.hosts:
            self.cluster.run("drain", "--undo", each)

    def pause(self, _name):
        self.cluster.run("pause", self.job_id)
        self.free_disks()
        self.cluster.run("resume", self.job_id)

    def upgrade(self, _name):
        self.programs = self.scratch / f"build-{self.random.getrandbits(32)}"
        self.programs.mkdir()
        for program in ("ddp-worker", "ddp-trainer", "ddp-launcher"):
            shutil.copy(BIN / program, self.programs)
        self.cluster.coordinator.terminate()
        self.cluster.coordinator.wait()
        self.start_coordinator()
        for name in self.hosts:
            self.cluster.await_worker(name)
        for name in self.hosts:
            self.cluster.workers[name].terminate()
            if self.random.random() < 0.5:
                self.cluster.workers[name].wait()
                self.restart_the_dead()
        for worker in self.cluster.workers.values():
            if worker.args[len(self.network.enter(""))] != str(self.programs / "ddp-worker"):
                worker.wait()

    def free_disks(self):
        for disk in self.disks.values():
            disk.free()

    def calm(self):
        while self.repairs:
            self.repair(everything=True)
        for name in self.hosts:
            self.restart_the_dead()
            self.await_return(name)
        return self.await_steps()

    def await_return(self, name):
        def is_back():
            self.restart_the_dead()
            workers = self.cluster.ask("workers")["workers"]
            return any(
                w["pid"] == self.cluster.workers[name].pid and w["state"] != "lost" for w in workers
            )

        wait_for(is_back, f"worker {name}")

    def planned(self, before, operation, name):
        operation(name)
        after = self.await_steps()
        # A job that ends meanwhile begins no step in its last generations.
        if "end_time" not in before and after["plan"]["generation"] > before["generation"]:
            log = self.cluster.run("logs", self.job_id).stdout
            assert after["plan"]["first_step"] >= step_of(before), (operation.__name__, log)

    def strike(self):
        if self.random.random() < 0.5:
            return super().strike()
        fault = self.random.choice(
            [self.hang, self.fill_disk, self.drain, self.pause, self.upgrade]
        )
        name = self.random.choice(list(self.hosts))
        if fault in (self.hang, self.fill_disk):
            fault(name)
        else:
            self.planned(self.calm(), fault, name)
        return fault.__name__


@pytest.mark.timeout(300 + 8 * FAULTS)
@pytest.mark.parametrize(
    ("storage", "strategy"),
    [
        ("apart", "ddp"),
        slow("shared", "ddp"),
        slow("apart", "model_parallel"),
        slow("shared", "model_parallel"),
    ],
)
def test_every_job_ends_as_if_undisturbed(
    job, network, disks, empty_cluster, tmp_path, storage, strategy
):
    expected, metrics = summary(job.train(2, {"steps": SETTINGS["steps"]})), job.metrics()
    cluster = empty_cluster
    chaos = Operations(cluster, network, tmp_path, disks, storage == "shared")
    struck, generations = Counter(), []
    while struck.total() < FAULTS:
        output = chaos.disks["a"].path / "out"
        job_id = chaos.job_id = cluster.submit(
            job, SETTINGS | {"strategy": strategy, "output": output}
        )
        while struck.total() < FAULTS and "end_time" not in cluster.ask("status", job_id):
            time.sleep(chaos.random.uniform(0, 0.6))  # Spreads the faults; it waits for nothing.
            chaos.repair()
            struck[chaos.strike()] += 1
        chaos.calm()
        ended = cluster.await_end(job_id, timeout=90)
        assert ended["state"] == "succeeded", cluster.run("logs", job_id).stdout
        cluster.ask("download", job_id, job.output)
        for job.output in [job.output, output][: 1 + chaos.shared]:  # noqa: B020
            assert (summary(job.result()), job.metrics()) == (expected, metrics)
            assert (job.output / "model.onnx").exists()
        for folder in [output, *tmp_path.glob("disk-*/ddpctl/outputs/*")]:
            shutil.rmtree(folder, ignore_errors=True)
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
