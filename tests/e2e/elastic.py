"""For tests that disturb a running job."""

import shutil
import subprocess
import sys

from harness import ROOT, SCRIPTS, summary


def ranks(state):
    return [member["worker"] for member in state["members"]]


def await_training(cluster, job_id, names, after=None):
    """Until exactly these workers finish steps, in a later generation than `after`'s."""

    def trains(state):
        assert state["state"] != "failed", state["error"]
        if state["state"] != "running" or sorted(ranks(state)) != sorted(names):
            return False
        newer = after is None or state["generation"] > after["generation"]
        return (
            newer
            and state.get("plan", {}).get("generation") == state["generation"]
            and state.get("progress", {}).get("step", 0) > state["plan"]["first_step"]
        )

    return cluster.await_job(job_id, trains, f"to train on {names}", timeout=90)


def assert_undisturbed(cluster, job, job_id):
    """Ends an endless job a few steps on, and compares it with a plain run of that length."""
    assert cluster.ask("pause", job_id)["state"] == "paused"
    cluster.ask("cancel", job_id)
    output = job.output
    steps = {"steps": int(max((output / "checkpoints").iterdir()).stem.split("-")[1]) + 3}
    expected, metrics = summary(job.train(2, steps)), job.metrics()
    done = job.run(1, {**steps, "output": output}, ["--resume"])
    assert f"continuing after step {steps['steps'] - 3}" in done.stdout, done.stderr
    job.output = output
    assert (summary(job.result()), job.metrics()) == (expected, metrics)


def start_host(cluster, name, scratch, *flags, **options):
    """A worker that reads `scratch`, and shares no folder that it can write to."""
    roots = [f"--read-root={each}" for each in (scratch, ROOT, sys.prefix)]
    env = {"XDG_STATE_HOME": str(scratch.with_name(f"{scratch.name}-{name}"))}
    return cluster.start_worker(
        name, "--threads=1", "--host", name, "--allow-commands", *roots, *flags, env=env, **options
    )


def step_of(state):
    return state.get("progress", {}).get("step", 0)


class PacedScript:
    """programs/loop.py, which is slow until `finish`."""

    STEPS = 1500
    digest = None

    def __init__(self, cluster, scratch, *flags):
        self.cluster, self.pace = cluster, scratch / "pace"
        self.pace.touch()
        (folder := scratch / "code").mkdir(exist_ok=True)
        self.command = [shutil.copy(SCRIPTS / "loop.py", folder), self.STEPS]
        self.id = cluster.ask("run", "--detach", f"--env=PACE={self.pace}", *flags, *self.command)[
            "id"
        ]

    def finish(self):
        """It must end as it does by itself."""
        self.pace.unlink()
        if PacedScript.digest is None:
            alone = subprocess.check_output([sys.executable, *map(str, self.command)], text=True)
            PacedScript.digest = alone.split()[1]
        ended = self.cluster.await_end(self.id, timeout=120)
        assert ended["state"] == "succeeded", self.cluster.run("logs", self.id).stdout
        assert ended["result"]["weights_digest"] == PacedScript.digest
