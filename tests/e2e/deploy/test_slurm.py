"""The scripts for Slurm, on a real Slurm of one node in a network of its own."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from elastic import await_training, start_host, step_of
from harness import BIN, FOREVER, ROOT, SCRIPTS, program, summary, wait_for

pytestmark = pytest.mark.platforms

CONFIG = """ClusterName=test
SlurmctldHost={host}(127.0.0.1)
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 CPUs=16 Gres=gpu:4
PartitionName=all Nodes=ALL Default=YES State=UP
"""


class Slurm:
    def __init__(self, network, cluster, folder):
        # Unlike ip netns exec, this leaves the cgroups in sight.
        self.prefix, self.folder = ("nsenter", f"--net=/run/netns/{network.hub}"), folder
        host = os.uname().nodename.split(".")[0]
        (folder / "spool").mkdir(parents=True)
        (folder / "slurm.conf").write_text(CONFIG.format(host=host, folder=folder))
        for number in range(4):
            os.mknod(folder / f"gpu{number}", 0o20666, os.makedev(1, 3))
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-3]\n")
        (folder / "munge.key").write_bytes(os.urandom(128))
        self.env = {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "PATH": f"{BIN}:{os.environ['PATH']}",
            "DDP_DEVICE": "cpu",
            "DDP_THREADS": "1",
        }
        files = [
            f"--{flag}={folder}/munge.{name}"
            for flag, name in (
                ("socket", "socket"),
                ("key-file", "key"),
                ("pid-file", "pid"),
                ("seed-file", "seed"),
            )
        ]
        self.daemons = [
            cluster.spawn(
                [program("munged"), "--foreground", "--force", *files], stderr=subprocess.DEVNULL
            )
        ]
        wait_for((folder / "munge.socket").exists, "munge")
        for name in ("slurmctld", "slurmd"):
            self.daemons.append(
                cluster.spawn(
                    [*self.prefix, program(name), "-D"], env=self.env, stderr=subprocess.DEVNULL
                )
            )
        wait_for(lambda: self.run("sinfo", "-h", "-o%T") == "idle", "the node")

    def run(self, *words):
        return subprocess.check_output(
            [*self.prefix, *map(str, words)],
            env=os.environ | self.env,
            cwd=self.folder.parent,
            text=True,
        ).strip()

    def submit(self, script, *arguments, flags=()):
        return self.run(
            "sbatch",
            "--parsable",
            "--output=slurm.out",
            *flags,
            ROOT / "deploy" / script,
            *arguments,
        )

    def fact(self, job, name):
        return re.search(rf"\b{name}=(\S+)", self.run("scontrol", "show", "job", job))[1]

    def output(self):
        path = self.folder.parent / "slurm.out"
        return path.read_text() if path.exists() else ""

    def release(self, job):
        """A requeued job would wait for two minutes."""
        wait_for(lambda: self.fact(job, "JobState") == "PENDING", "the requeue", 90)
        self.run("scontrol", "update", f"JobId={job}", "StartTime=now")

    def close(self):
        print(self.output())
        self.run("scancel", "--partition=all")
        with suppress(AssertionError):
            wait_for(lambda: not self.run("squeue", "-h"), "the jobs to end", 45)
        for daemon in self.daemons:
            for child in psutil.Process(daemon.pid).children(recursive=True):
                child.kill()


@pytest.fixture
def slurm(network, empty_cluster, tmp_path):
    slurm = Slurm(network, empty_cluster, tmp_path / "slurm")
    yield slurm
    slurm.close()


@pytest.mark.parametrize("ending", ["scancel", "warning", "time limit"])
def test_lent_workers_drain_without_losing_a_step(slurm, empty_cluster, job, tmp_path, ending):
    cluster = empty_cluster
    cluster.start_coordinator(prefix=slurm.prefix)
    (config := tmp_path / "my worker.yaml").write_text(
        f"coordinator: {cluster.address}\nread-root: [{tmp_path}]\n"
    )
    allocation = slurm.submit("slurm.sh", config, flags=["--ntasks=2"])
    job_id = cluster.submit(
        job, FOREVER | {"checkpoint.every_seconds": 0, "workers": "{min: 1, max: 2}"}
    )
    before = await_training(cluster, job_id, [f"slurm-{allocation}-{task}" for task in range(2)])
    if ending == "scancel":
        slurm.run("scancel", allocation)
    else:
        slurm.run(
            "scontrol",
            "update",
            f"JobId={allocation}",
            *(["TimeLimit=2"] if ending == "warning" else ["EndTime=now+1"]),
        )
    before = cluster.await_job(job_id, lambda state: not state.get("members"), "to leave", 120)
    assert "lost" not in str(cluster.ask("workers"))
    start_host(cluster, "other", tmp_path, prefix=slurm.prefix)
    assert (
        await_training(cluster, job_id, ["other"], before)["plan"]["first_step"]
        >= step_of(before)
        > 0
    )


@pytest.mark.parametrize("cause", ["time limit", "preemption"])
def test_one_sbatch_runs_a_script_through_a_requeue(slurm, tmp_path, cause):
    script = [shutil.copy(SCRIPTS / "loop.py", tmp_path), "3000"]
    (tmp_path / "pace").touch()
    arguments = [
        "run",
        "--output=out",
        f"--env=PACE={tmp_path}/pace",
        "--set=checkpoint.every_seconds=0",
        *script,
    ]
    allocation = slurm.submit("slurm-job.sh", *arguments, flags=["--ntasks=2"])
    metrics = tmp_path / "out/metrics.jsonl"
    wait_for(lambda: metrics.exists() and metrics.read_text().count("\n") > 5, "steps", 90)
    slurm.run(
        "scontrol",
        *(
            ["update", f"JobId={allocation}", "TimeLimit=3"]
            if cause == "time limit"
            else ["requeue", allocation]
        ),
    )
    wait_for(lambda: slurm.fact(allocation, "JobState") == "PENDING", "the requeue", 120)
    reached = json.loads(metrics.read_text().splitlines()[-1])["step"]
    (tmp_path / "pace").unlink()
    slurm.run("scontrol", "update", f"JobId={allocation}", "TimeLimit=60")
    slurm.release(allocation)
    wait_for(lambda: slurm.fact(allocation, "JobState") == "COMPLETED", "the end", 120)
    assert (
        int(re.search(r"training again, at step ([\d,]+)", slurm.output())[1].replace(",", ""))
        >= reached
    )
    assert subprocess.check_output([sys.executable, *script], text=True) in slurm.output()
    assert not list(tmp_path.glob(".ddpctl-*"))


def test_one_sbatch_runs_the_engine_and_passes_its_status_on(slurm, job):
    allocation = slurm.submit("slurm-job.sh", "submit", "job.yaml", flags=["--ntasks=2"])
    wait_for(lambda: slurm.fact(allocation, "JobState") == "COMPLETED", "the end", 90)
    result = json.loads((job.scratch / "out/result.json").read_text())
    assert (result["plan"]["workers"], summary(result)) == (2, summary(job.train()))
    allocation = slurm.submit("slurm-job.sh", "submit", "job.yaml", flags=["--ntasks=2"])
    wait_for(lambda: slurm.fact(allocation, "JobState") == "FAILED", "the refusal", 90)
    assert "already holds" in slurm.output()
    assert not list(job.scratch.glob(".ddpctl-*")), slurm.output()
