"""For tests that disturb an endless job of the engine's."""

from harness import summary


def ranks(state):
    return [member["worker"] for member in state["members"]]


def await_training(cluster, job_id, names, after=None):
    """Until exactly these workers finish steps, in a later generation than `after`'s."""

    def trains(state):
        if state["state"] != "running" or sorted(ranks(state)) != sorted(names):
            return False
        newer = after is None or state["generation"] > after["generation"]
        return (
            newer
            and state["plan"]["generation"] == state["generation"]
            and state.get("progress", {}).get("step", 0) > state["plan"]["first_step"]
        )

    return cluster.await_job(job_id, trains, f"to train on {names}")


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
