"""NCCL's calls, and ranks that fail on GPUs. tests/cuda_stand_in/fault_test.cc has the sweeps."""

import subprocess

import pytest
from torch import nn

from elastic import await_training
from harness import BIN, FOREVER, summary, wait_for
from oracle import prepare

SETTINGS = {"device": "cuda", "steps": 40, "global_batch": 6, "micro_batch": 2}


def small_job(folder):
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 5))
    return prepare(folder, model, (1, 4, 4))[0]


def engine(*arguments):
    command = [BIN / "ddp-trainer", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_nccl_runs_on_one_rank_inside_a_graph(gpus):
    done = engine("nccl-test", "cuda:0")
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("NCCL on one rank")
    assert done.stdout.count("\n") == 1


def test_the_nccl_test_refuses_a_cpu():
    done = engine("nccl-test", "cpu:1")
    assert (done.returncode, done.stdout) == (1, "")
    assert "only on GPUs" in done.stderr


def test_network_errors_in_the_middle_of_steps_change_no_bit(stand_in, cluster, tmp_path):
    job = small_job(tmp_path)
    expected = summary(job.train(1, SETTINGS)), job.metrics()
    errors = 5
    cluster.start_worker("b", env={"DDP_STAND_IN_NETWORK_ERRORS": str(errors)})
    cluster.start_workers("a", "c")
    state = cluster.await_end(cluster.submit(job, {**SETTINGS, "workers": 3}), timeout=90)
    assert state["state"] == "succeeded"
    assert state["generation"] > errors
    assert (summary(job.result()), job.metrics()) == expected


def test_a_trainer_that_hangs_in_the_driver_is_restarted_at_no_cost(stand_in, cluster, tmp_path):
    job = small_job(tmp_path)
    expected = summary(job.train(1, SETTINGS))
    cluster.start_worker("a", env={"DDP_STAND_IN_HANG_AT": "3", "DDP_GPU_HANG_SECONDS": "2"})
    cluster.start_worker("b")
    settings = {**SETTINGS, "workers": "{min: 1, max: 2}", "max_restarts": 0}
    job_id = cluster.submit(job, settings)
    wait_for(lambda: "a launch hangs" in cluster.run("logs", job_id).stdout, "the hang")
    cluster.workers["b"].kill()
    assert cluster.await_end(job_id)["state"] == "succeeded"
    assert "so it starts again" in cluster.run("logs", job_id).stdout
    assert summary(job.result()) == expected


def test_a_flipped_bit_is_found_on_the_device_and_undone(stand_in, cluster, tmp_path):
    job = small_job(tmp_path)
    cluster.start_worker("a", env={"DDP_STAND_IN_FLIP_AT": "5"})
    cluster.start_workers("b", "c")
    settings = {**SETTINGS, **FOREVER, "workers": "{min: 2, max: 3}"}
    job_id = cluster.submit(job, settings)
    cluster.await_worker("a", ["quarantined"])
    await_training(cluster, job_id, "bc")
    cluster.ask("pause", job_id)
    cluster.ask("cancel", job_id)
    for worker in cluster.workers.values():  # The runs below need their GPUs.
        worker.terminate()
        worker.wait()
    output = job.output
    last = int(max((output / "checkpoints").iterdir()).stem.split("-")[1])
    settings = {**SETTINGS, "steps": last + 1}
    expected = summary(job.train(1, settings))
    assert job.run(1, {**settings, "output": output}, ["--resume"]).returncode == 0
    job.output = output
    assert summary(job.result()) == expected


@pytest.fixture
def depthwise(stand_in, tmp_path):
    """A job whose first choice of engine is compiled at run time."""
    model = nn.Sequential(nn.Conv2d(4, 4, 3, groups=4), nn.Flatten(), nn.Linear(16, 5))
    return prepare(tmp_path, model, (4, 4, 4))[0]


def test_a_worker_that_cannot_build_an_engine_takes_no_other(cluster, depthwise):
    expected = summary(depthwise.train(1, SETTINGS))
    cluster.start_worker("sound")
    cluster.start_worker("broken", env={"DDP_STAND_IN_COMPILER": "1"})
    settings = {**SETTINGS, "workers": 2, "max_restarts": 0}
    error = cluster.await_end(cluster.submit(depthwise, settings))["error"]
    assert "worker broken" in error
    assert "cuDNN cannot build its engine" in error
    job_id = cluster.submit(depthwise, settings | {"workers": "{min: 1, max: 2}"})
    assert cluster.await_end(job_id)["state"] == "succeeded"
    assert summary(depthwise.result()) == expected


def test_ranks_that_chose_different_engines_do_not_train_together(cluster, depthwise):
    cluster.start_worker("sound")
    cluster.start_worker("silent", env={"DDP_STAND_IN_COMPILER": "2"})
    settings = {**SETTINGS, "workers": 2}
    error = cluster.await_end(cluster.submit(depthwise, settings))["error"]
    assert "2x4x4x4 by 4x1x3x3" in error
    assert "mix_fingerprints" in error
    job_id = cluster.submit(depthwise, settings | {"mix_fingerprints": True})
    assert cluster.await_end(job_id)["state"] == "succeeded"
