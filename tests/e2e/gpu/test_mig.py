"""MIG instances, as the CUDA and NVML stand-ins present them: two of one GPU, and a third."""

import pytest

from harness import STAND_IN

SHORT = {"device": "cuda", "steps": 1, "data.test": ""}
REASON = "counting the MIG instances of one GPU once, since NCCL cannot join them"


@pytest.fixture(autouse=True)
def instances(stand_in, monkeypatch):
    monkeypatch.setenv("DDP_STAND_IN_MIG", "2")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(STAND_IN))


def test_a_job_waits_for_an_instance_of_another_gpu(cluster, job):
    a, b = (cluster.start_worker(name)["device"] for name in "ab")
    job_id = cluster.submit(job, {**SHORT, "workers": 2})
    assert REASON in cluster.run("status", job_id).stdout
    c = cluster.start_worker("c")["device"]
    assert a["parent_uuid"] == b["parent_uuid"] != c["parent_uuid"]
    assert a["parent_uuid"].startswith("GPU-")
    assert cluster.await_end(job_id)["state"] == "succeeded"
    assert job.result()["plan"]["workers"] == 2


def test_plan_counts_a_gpu_once(cluster, job):
    cluster.start_workers("a", "b", "c")
    forecast = cluster.ask("plan", job.path, "--set", "workers={min: 1, max: 3}")
    assert forecast["setups"][0]["hardware"]["workers"] == 2


def test_local_takes_one_instance_of_each_gpu(job):
    assert job.train("auto", SHORT)["plan"]["workers"] == 2
    assert f"this host has 2, {REASON}. Try --local auto" in job.run(3, SHORT).stderr
