"""What an operator does on purpose loses no step, or fails."""

import json
import random
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import yaml
from PIL import Image

from elastic import PacedScript, assert_undisturbed, await_training, ranks, start_host, step_of
from harness import BIN, FOREVER, Job, is_gone, slow, summary, wait_for

NO_CHECKPOINTS = {**FOREVER, "checkpoint.every_seconds": 0, "workers": 1}


def assert_continues(cluster, job_id, names, before):
    after = await_training(cluster, job_id, names, before)
    assert after["plan"]["first_step"] >= step_of(before) > 0
    return after


def assert_resumes_to_the_plain_result(cluster, job, job_id, tmp_path, settings=None):
    output = job.output
    cluster.ask("pause", job_id)
    cluster.ask("cancel", job_id)
    names = [file["name"] for file in cluster.ask("download", job_id, tmp_path / "got")["files"]]
    (step,) = [int(found[1]) for name in names if (found := re.search(r"(\d+)\.ckpt", name))]
    expected, metrics = summary(job.train(1, {"steps": step + 3})), job.metrics()
    resumed = {"steps": step + 3, "output": output, "workers": 1, **(settings or {})}
    done = cluster.run(*job.arguments(resumed), "--resume")
    assert f"continuing after step {step}" in done.stdout, done.stderr
    job.output = output
    assert (summary(job.result()), job.metrics()) == (expected, metrics)


def test_a_job_moves_between_hosts_that_share_nothing(cluster, job, tmp_path):
    for name in "abc":
        start_host(cluster, name, tmp_path)
    job_id = cluster.submit(job, NO_CHECKPOINTS)
    state = await_training(cluster, job_id, "a")
    cluster.ask("drain", "a")
    state = assert_continues(cluster, job_id, "b", state)
    cluster.ask("pause", job_id)
    cluster.workers["b"].kill()
    cluster.await_worker("b", ["lost"])
    cluster.ask("resume", job_id)
    state = assert_continues(cluster, job_id, "c", state)
    cluster.workers["c"].terminate()
    assert cluster.workers["c"].wait(30) == 0
    start_host(cluster, "d", tmp_path)
    assert_continues(cluster, job_id, "d", state)
    assert not job.output.exists()
    assert_resumes_to_the_plain_result(cluster, job, job_id, tmp_path)


@pytest.mark.parametrize("settings", [{"strategy": "model_parallel"}, {"shard_optimizer": "true"}])
def test_shards_move_too(cluster, job, tmp_path, settings):
    for name in "abc":
        start_host(cluster, name, tmp_path)
    job_id = cluster.submit(job, NO_CHECKPOINTS | settings | {"workers": 2})
    state = await_training(cluster, job_id, "ab")
    cluster.ask("drain", "a")
    state = assert_continues(cluster, job_id, "bc", state)
    cluster.ask("pause", job_id)
    for name in "bc":
        cluster.ask("drain", name)
    for name in "de":
        start_host(cluster, name, tmp_path)
    cluster.ask("resume", job_id)
    state = assert_continues(cluster, job_id, "de", state)
    cluster.ask("scale", job_id, 1)
    assert_continues(cluster, job_id, "d", state)
    assert_resumes_to_the_plain_result(cluster, job, job_id, tmp_path)


@pytest.mark.parametrize("shard", [None, slow("weights")])
def test_a_script_moves_between_hosts_that_share_nothing(cluster, tmp_path, shard):
    old, new = ("ab", "cd") if shard else ("a", "c")
    for name in old:
        start_host(cluster, name, tmp_path)
    flags = [f"--set=shard={shard}", "--workers=2"] if shard else []
    script = PacedScript(cluster, tmp_path, "--output", tmp_path / "out", *flags)
    state = await_training(cluster, script.id, old)
    cluster.ask("pause", script.id)
    for name, successor in zip(old, new, strict=True):
        cluster.ask("drain", name)
        start_host(cluster, successor, tmp_path)
    cluster.ask("resume", script.id)
    assert_continues(cluster, script.id, new, state)
    script.finish()


def test_a_cancelled_job_hands_in_its_checkpoint(cluster, job, tmp_path):
    start_host(cluster, "a", tmp_path)
    job_id = cluster.submit(job, {**NO_CHECKPOINTS, "checkpoint.every_steps": 20})
    cluster.await_job(job_id, lambda state: step_of(state) > 100, "to save")
    cluster.ask("cancel", job_id)
    cluster.ask("download", job_id, tmp_path / "got")
    assert json.loads((tmp_path / "got/result.json").read_text())["state"] == "cancelled"
    (checkpoint,) = (tmp_path / "got/checkpoints").iterdir()
    steps = {"steps": int(checkpoint.stem.split("-")[1]) + 3}
    expected = summary(job.train(1, steps))
    assert job.run(1, {**steps, "output": tmp_path / "got"}, ["--resume"]).returncode == 0
    assert summary(json.loads((tmp_path / "got/result.json").read_text())) == expected


def test_a_job_waits_for_the_only_host_that_has_its_checkpoint(empty_cluster, job, tmp_path):
    cluster = empty_cluster
    cluster.start_coordinator("--keep-bytes=300KB")  # For the model, but not for its checkpoint.
    for name in "ab":
        start_host(cluster, name, tmp_path)
    job_id = cluster.submit(job, NO_CHECKPOINTS)
    state = await_training(cluster, job_id, "a")
    for way_out in (("drain", "--undo", "a"), ("resume", "--force", job_id)):
        cluster.ask("drain", "a")
        waiting = cluster.await_job(job_id, lambda job: job["waiting_for"], "to wait")
        assert "a free worker on a, since no other sees its checkpoint" in waiting["waiting_for"]
        cluster.ask(*way_out)
        if "--undo" in way_out:
            state = assert_continues(cluster, job_id, "a", state)
    assert await_training(cluster, job_id, "b")["plan"]["first_step"] == 0


@pytest.mark.parametrize("settings", [{}, {"workers": 2, "shard_optimizer": "true"}])
def test_on_a_full_disk_it_is_refused_unless_forced(cluster, job, disks, settings):
    disk, names = disks("disk"), "ab"[: settings.get("workers", 1)]
    cluster.start_workers(*names)
    job_id = cluster.submit(job, NO_CHECKPOINTS | settings | {"output": disk.path / "out"})
    state = await_training(cluster, job_id, names)
    disk.fill()
    for operation in [("pause", job_id), ("drain", "a")] + [("scale", job_id, 1)] * bool(settings):
        done = cluster.run(*operation)
        assert done.returncode == 1
        assert "No space left on device" in done.stderr
        assert "--force" in done.stderr
        later = step_of(cluster.ask("status", job_id)) + 50
        state = cluster.await_job(job_id, lambda job, least=later: step_of(job) > least, "to go on")
        assert (sorted(ranks(state)), state["state"]) == (list(names), "running")
    assert cluster.ask("pause", job_id, "--force")["state"] == "paused"
    disk.free()
    cluster.ask("resume", job_id)
    assert await_training(cluster, job_id, names, state)["plan"]["first_step"] == 0


def test_a_script_without_an_output_is_not_paused(cluster, tmp_path):
    cluster.start_worker("a", "--allow-commands")
    script = PacedScript(cluster, tmp_path)
    state = await_training(cluster, script.id, "a")
    assert "has no output" in cluster.run("pause", script.id).stderr
    assert_continues(cluster, script.id, "a", state)
    script.finish()


def test_a_command_that_would_start_over_is_not_paused(cluster, tmp_path):
    cluster.start_worker("a", "--allow-commands")
    job_id = cluster.ask("run", "--detach", "--no-ship", "--no-python", "sleep", 1000)["id"]
    cluster.await_job(job_id, lambda job: job["state"] == "running", "to run")
    for operation in (("pause", job_id), ("drain", "a"), ("scale", job_id, 2)):
        assert "start again from its top" in cluster.run(*operation).stderr
    assert cluster.ask("status", job_id)["generation"] == 1
    assert cluster.ask("pause", job_id, "--force")["state"] == "paused"


def terminate_everything(cluster, names):
    """As Slurm does, and in the worst order."""
    daemons = [psutil.Process(cluster.workers[name].pid) for name in names]
    for process in [*(p for d in daemons for p in reversed(d.children(recursive=True))), *daemons]:
        if not is_gone(process):
            process.terminate()
    assert [cluster.workers[name].wait(60) for name in names] == [0] * len(names)


def test_sigterm_to_every_process_of_the_engine(cluster, job, tmp_path):
    for name in "ab":
        start_host(cluster, name, tmp_path)
    job_id = cluster.submit(
        job, {**NO_CHECKPOINTS, "workers": "{min: 1, max: 2}", "max_restarts": 0}
    )
    state = await_training(cluster, job_id, "ab")
    terminate_everything(cluster, "ab")
    start_host(cluster, "c", tmp_path)
    assert_continues(cluster, job_id, "c", state)


def test_sigterm_to_every_process_of_a_script(cluster, tmp_path):
    start_host(cluster, "a", tmp_path)
    # A loader's socket needs a shorter path than the test's folder has.
    loaders = ("--env=LOADERS=1", "--env=TMPDIR=/dev/shm")
    script = PacedScript(cluster, tmp_path, "--output", tmp_path / "out", *loaders)
    plain = cluster.ask(
        "run", "--detach", "--no-ship", "--workdir=/usr", "--no-python", "sleep", 1000
    )["id"]
    start_host(cluster, "b", tmp_path, "--read-root=/usr")
    state = await_training(cluster, script.id, "a")
    terminate_everything(cluster, "ab")
    assert cluster.ask("status", plain)["state"] == "waiting"
    start_host(cluster, "c", tmp_path)
    assert_continues(cluster, script.id, "c", state)
    script.finish()


def other_build(folder, numerics):
    folder.mkdir()
    for name in ("ddp-worker", "ddp-trainer"):
        program = (BIN / name).read_bytes() + folder.name.encode()
        (folder / name).write_bytes(
            re.sub(rb"numerics \d", b"numerics 0", program) if numerics else program
        )
        (folder / name).chmod(0o755)
    return folder


def test_the_documented_upgrade(empty_cluster, job, tmp_path):
    cluster, state_flag = empty_cluster, ("--state", tmp_path / "state.db")
    cluster.start_coordinator(*state_flag)

    def upgrade(programs):
        cluster.coordinator.terminate()
        cluster.coordinator.wait()
        cluster.start_coordinator(*state_flag, listen=cluster.address)
        for name in "ab":
            cluster.await_worker(name)
            cluster.workers[name].terminate()
            cluster.workers[name].wait()
            start_host(cluster, name, tmp_path, programs=programs)
        return {worker["build"] for worker in cluster.ask("workers")["workers"]}

    (build,) = {start_host(cluster, name, tmp_path)["build"] for name in "ab"}
    assert build in cluster.run("workers").stdout
    job_id = cluster.submit(job, {**NO_CHECKPOINTS, "workers": 2})
    state = await_training(cluster, job_id, "ab")
    assert "nowhere to move it" in cluster.run("migrate", job_id).stderr
    assert build not in upgrade(other_build(tmp_path / "same bits", numerics=False))
    state = assert_continues(cluster, job_id, "ab", state)
    assert state["exact"]

    upgrade(other_build(tmp_path / "other bits", numerics=True))
    wait_for(lambda: f"`ddpctl migrate {job_id}`" in cluster.run("status", job_id).stdout, "a hint")
    cluster.ask("migrate", job_id)
    assert not assert_continues(cluster, job_id, "ab", state)["exact"]


def test_sigterm_as_the_job_ends_leaves_whole_results(cluster, job, tmp_path):
    expected, timing = summary(job.train()), random.Random(0)
    cluster.start_workers("b")
    for _ in range(12):
        cluster.start_workers("a")
        job_id = cluster.submit(job, {"workers": "{min: 1, max: 2}"})
        deadline = time.monotonic() + 30
        while not (job.output / "model.safetensors").exists() and time.monotonic() < deadline:
            pass
        time.sleep(timing.uniform(0, 0.004))  # Spreads the aim; it waits for nothing.
        cluster.workers["a"].terminate()
        assert cluster.await_end(job_id)["state"] == "succeeded"
        assert summary(job.result()) == expected
        cluster.ask("download", job_id, fetched := tmp_path / f"fetched{job_id}")
        assert summary(json.loads((fetched / "result.json").read_text())) == expected
        cluster.workers["a"].wait()


@pytest.mark.parametrize("killed", [False, True])
def test_a_job_succeeds_only_once_its_results_have_arrived(empty_cluster, job, tmp_path, killed):
    cluster, expected = empty_cluster, summary(job.train())
    cluster.start_coordinator("--state", tmp_path / "state.db", restore_signals=False)
    job_id = cluster.submit(job, {"workers": 1})
    # The jobs' database can still grow, but not that of the files.
    room = (tmp_path / "state.db.files-wal").stat().st_size
    coordinator = psutil.Process(cluster.coordinator.pid)
    coordinator.rlimit(psutil.RLIMIT_FSIZE, (room, psutil.RLIM_INFINITY))
    start_host(cluster, "a", tmp_path)
    wait_for(lambda: "cannot store" in cluster.run("logs", job_id).stdout, "a failed hand-in")
    assert cluster.ask("status", job_id)["state"] == "running"
    if killed:
        cluster.workers["a"].kill()
        cluster.workers["a"].wait()
    coordinator.rlimit(psutil.RLIMIT_FSIZE, (psutil.RLIM_INFINITY,) * 2)
    if killed:
        start_host(cluster, "a", tmp_path)
    assert cluster.await_end(job_id)["state"] == "succeeded"
    cluster.ask("download", job_id, job.output)
    assert summary(job.result()) == expected


def test_results_that_cannot_arrive_fail_the_job_and_are_named(empty_cluster, job, tmp_path):
    empty_cluster.start_coordinator("--keep-bytes=300KB")
    start_host(empty_cluster, "a", tmp_path)
    ended = empty_cluster.await_end(empty_cluster.submit(job, {"workers": 1}))
    assert ended["state"] == "failed"
    assert Path(re.search(r"They are in (\S+)", ended["error"])[1], "model.onnx").exists()


@pytest.mark.parametrize("change", ["overwritten", "touched", "replaced"])
def test_data_that_changes_under_a_job(cluster, job, tmp_path, change):
    images = np.random.default_rng(0).integers(0, 256, (230, 28, 28), np.uint8)
    np.save(path := tmp_path / "x.npy", images)
    job.path.write_text(job.path.read_text().replace("train-x.gz", "x.npy"))
    cluster.start_workers("a", "b")
    job_id = cluster.submit(job, {**FOREVER, "workers": 2, "checkpoint.every_steps": 50})
    state = cluster.await_job(job_id, lambda state: step_of(state) > 200, "to save")
    if change == "overwritten":
        np.load(path, mmap_mode="r+")[:] = 255 - images
        ended = cluster.await_end(job_id)
        assert (ended["state"], f"{path} was changed" in ended["error"]) == ("failed", True)
        np.save(path, images)
        arguments = job.arguments({**FOREVER, "output": job.output})
        job.output = tmp_path / "out1"
        job_id = cluster.ask(*arguments, "--resume", "--detach")["id"]
        await_training(cluster, job_id, "a")
    elif change == "touched":
        path.touch()
        await_training(cluster, job_id, "ab", state)
    else:
        np.save(tmp_path / "new.npy", 255 - images)
        (tmp_path / "new.npy").rename(path)
        cluster.await_job(job_id, lambda now: step_of(now) > step_of(state) + 500, "to go on")
        np.save(path, images)
    assert_undisturbed(cluster, job, job_id)


def test_an_image_that_changes_under_a_job(cluster, job, tmp_path):
    for number in range(4):
        (path := tmp_path / f"images/{number % 2}/{number}.png").parent.mkdir(
            parents=True, exist_ok=True
        )
        Image.new("L", (28, 28), number).save(path)
    job = Job.write(
        tmp_path, yaml.safe_load(job.path.read_text()) | {"data": {"train": {"inputs": "images"}}}
    )
    cluster.start_workers("a")
    job_id = cluster.submit(job, {**FOREVER, "workers": 1})
    cluster.await_progress(job_id)
    shutil.copy(tmp_path / "images/0/0.png", tmp_path / "other.png")
    (tmp_path / "other.png").rename(path)
    assert f"{path} has changed" in cluster.await_end(job_id)["error"]


NOISY = """
import os, sys, time
while not os.path.exists(sys.argv[1]):
    time.sleep(0.01)
for number in range(40_000):
    print(number, "x" * 1000)
open(sys.argv[1] + ".written", "w")
while not os.path.exists(sys.argv[1] + ".end"):
    time.sleep(0.01)
print("the end")
"""


@pytest.mark.parametrize("streams_end", [False, slow(True)])
def test_a_frozen_coordinator_holds_up_no_script(empty_cluster, tmp_path, streams_end):
    cluster = empty_cluster
    cluster.start_coordinator("--heartbeat-timeout=2")
    with (log := tmp_path / "workers.log").open("w") as file:
        for name in "ab":
            cluster.start_worker(name, "--allow-commands", stderr=file)
    (tmp_path / "noisy.py").write_text(NOISY)
    job_id = cluster.ask(
        "run", "--detach", "--no-ship", "--workers=2", tmp_path / "noisy.py", tmp_path / "go"
    )["id"]
    cluster.await_job(job_id, lambda job: job["state"] == "running", "to run")
    wait_for(lambda: all(cluster.trainer_of(name).children() for name in "ab"), "both ranks")
    cluster.coordinator.send_signal(signal.SIGSTOP)
    (tmp_path / "go").touch()
    wait_for((tmp_path / "go.written").exists, "all of the output")
    if streams_end:
        wait_for(lambda: log.read_text().count("trying again") >= 2, "the keep-alives to fail", 90)
        cluster.workers["a"].send_signal(signal.SIGSTOP)
    cluster.coordinator.send_signal(signal.SIGCONT)
    if streams_end:
        time.sleep(4)  # The fault: this worker takes two heartbeat timeouts to return.
        cluster.workers["a"].send_signal(signal.SIGCONT)
    (tmp_path / "go.end").touch()
    ended = cluster.await_end(job_id)
    assert (ended["state"], ended["generation"]) == ("succeeded", 1)


def test_a_dropped_terminal_leaves_a_clusters_job_running(cluster, job):
    cluster.start_workers("a")
    command = [BIN / "ddpctl", "--coordinator", cluster.address, *job.arguments(NO_CHECKPOINTS)]
    # Under nohup, the client would inherit an ignored SIGHUP.
    client = cluster.spawn(["env", "--default-signal=HUP", *command], stdout=subprocess.PIPE)
    assert "submitted" in client.stdout.readline()
    client.send_signal(signal.SIGHUP)
    assert client.wait(20) == 128 + signal.SIGHUP
    assert await_training(cluster, "1", "a")["state"] == "running"
