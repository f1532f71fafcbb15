"""The CUDA back end: on real GPUs where there are any, and always against the host stand-in.

A pass against the stand-in is a wiring check. It is no GPU result.
"""

import json
import os
import re
import subprocess

import pytest
import torch
from safetensors.torch import load_file
from torch.utils.flop_counter import FlopCounterMode

from harness import LIBRARY, STAND_IN, ddpctl, summary, wait_for
from models import MODELS
from oracle import assert_matches, assert_same_weights, prepare

CUDA = {"device": "cuda"}


def test_doctor_finds_every_kernel_in_agreement_with_the_cpu(gpus):
    done = ddpctl("doctor", env={"CUDA_VISIBLE_DEVICES": "0"})
    assert done.returncode == 0, done.stdout
    assert "agrees with the CPU" in done.stdout


def test_doctor_fails_with_each_gpu_that_does(stand_in):
    done = ddpctl("doctor", "--json", env={"DDP_STAND_IN_FAULT_AT": "1"})
    assert done.returncode == 1
    tests = json.loads(done.stdout)["self_tests"]
    assert ["illegal memory access" in test["output"] for test in tests] == [True] * 3


def test_lenet_gives_one_result_on_any_number_of_ranks(gpus, job):
    settings = {"epochs": 1}
    job.train(1, {**settings, "device": "cpu"})
    on_cpu = load_file(job.output / "model.safetensors")
    results = [job.train(ranks, {**settings, **CUDA}) for ranks in [1, *range(1, gpus + 1)]]
    assert all(summary(result) == summary(results[0]) for result in results)
    assert results[-1]["plan"]["transport"] == ("NCCL" if gpus > 1 else "none")
    torch.testing.assert_close(
        load_file(job.output / "model.safetensors"), on_cpu, rtol=0, atol=1e-5
    )


@pytest.mark.parametrize("name", ["branching", "wide", "one_dimension", "same_padding", "random1"])
def test_model_matches_pytorch_and_is_exact(gpus, tmp_path, name):
    torch.manual_seed(0)
    model, shape = MODELS[name]()
    job, losses = prepare(tmp_path, model, shape)
    expected = summary(job.train(1, {**CUDA, "micro_batch": 5}))
    assert_matches(job, model, losses)
    # "wide" has several buckets, which travel during the backward pass.
    assert summary(job.train(min(gpus, 2), {**CUDA, "micro_batch": 5})) == expected


@pytest.mark.parametrize("setting", ["precision=tf32", "precision=bf16", "reduction=fast"])
def test_cheaper_arithmetic_stays_close(gpus, tmp_path, setting):
    torch.manual_seed(0)
    model, shape = MODELS["wide"]()
    job, _ = prepare(tmp_path, model, shape)
    exact = job.train(1, CUDA)
    key, value = setting.split("=")
    result = job.train(gpus, {**CUDA, key: value})
    assert_same_weights(model, job.output, 2e-5 if key == "reduction" else 2e-3)
    if value == "bf16":
        assert result["weights_digest"] != exact["weights_digest"]


def test_a_profile_counts_pytorchs_flops_and_changes_no_bit(gpus, tmp_path):
    torch.manual_seed(0)
    model, shape = MODELS["winograd"]()
    job, _ = prepare(tmp_path, model, shape)
    settings = {**CUDA, "micro_batch": 5}
    expected = summary(job.train(1, settings))
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, *shape)).sum().backward()
    result = job.train(1, {**settings, "profile": True})
    assert summary(result) == expected
    kernels = {kernel["name"]: kernel for kernel in result["profile"]}
    assert {"linear", "cross entropy", "add to the tree", "update"} <= kernels.keys()
    assert all(kernel["seconds"] > 0 for kernel in kernels.values())
    assert sum(kernel["seconds"] for kernel in kernels.values()) < result["train_seconds"]
    flops = sum(kernel.get("flops", 0) for kernel in kernels.values())
    assert flops == pytest.approx(counter.get_total_flops() * result["samples"])
    assert summary(job.train(min(gpus, 2), {**settings, "profile": True})) == expected


def test_data_that_does_not_fit_is_streamed_to_the_same_result(stand_in, lenet):
    settings = {**CUDA, "steps": 5, "global_batch": 24, "micro_batch": 5, "data.test": ""}
    expected = lenet.train(2, settings)["weights_digest"]
    smaller_than_the_data = {"DDP_STAND_IN_MEMORY": "30000000"}
    assert lenet.train(2, settings, env=smaller_than_the_data)["weights_digest"] == expected


def test_out_of_memory_names_a_micro_batch_that_fits(stand_in, job):
    small = {"DDP_STAND_IN_MEMORY": "3500000"}
    done = job.run(1, {**CUDA, "global_batch": 200, "micro_batch": 200}, env=small)
    found = re.search(
        r"needs [\d,]+ bytes, and [\d,]+ are free. It fits with micro_batch: (\d+)", done.stderr
    )
    assert found, done.stderr
    assert not job.output.exists()
    settings = {**CUDA, "global_batch": 200, "micro_batch": found[1], "steps": 1}
    # With little memory there are fewer branches, and the same bits.
    assert summary(job.train(1, settings, env=small)) == summary(job.train(1, settings))


def test_local_auto_starts_a_worker_for_each_visible_gpu(stand_in, job):
    done = job.run("auto", {"steps": 1}, env={"CUDA_VISIBLE_DEVICES": "0,2"})
    assert "device: 2 \N{MULTIPLICATION SIGN} stand-in" in done.stdout, done.stderr


@pytest.mark.parametrize(
    ("environment", "reason"),
    [
        ({"DDP_STAND_IN_DRIVER": "11080"}, "the NVIDIA driver supports CUDA 11.8, but"),
        ({"CUDA_VISIBLE_DEVICES": ""}, "CUDA_VISIBLE_DEVICES= leaves no GPU"),
        ({"DDP_STAND_IN_GPUS": "1"}, "--local 2 needs a GPU a worker, and this host has 1"),
        ({"DDP_CUDA_LIBRARY": "/no/libddp_cuda.so"}, "/no/libddp_cuda.so is missing"),
    ],
)
def test_auto_says_why_it_fell_back_and_cuda_refuses(stand_in, job, environment, reason):
    assert f"no GPU: {reason}" in job.run(2, {"steps": 1}, env=environment).stdout
    assert f"device is cuda, but {reason}" in job.run(2, CUDA, env=environment).stderr


def test_the_real_library_loads_or_names_what_it_lacks(stand_in, tmp_path):
    def diagnose(library):
        done = ddpctl("doctor", "--json", env={"DDP_CUDA_LIBRARY": str(library)})
        return json.loads(done.stdout)["cuda"]

    assert int(diagnose(LIBRARY)["cudnn"].split(".")[0]) >= 9
    broken = tmp_path / "libddp_cuda.so"
    broken.write_bytes(LIBRARY.read_bytes().replace(b"libnccl.so", b"libgone.so"))
    assert re.search(r"libgone\.so.*Install that library", diagnose(broken)["problem"])


def test_one_daemon_a_gpu_with_its_health(stand_in, cluster):
    nvml = {"LD_LIBRARY_PATH": str(STAND_IN)}
    uuid = cluster.start_worker("a", "--device", "cuda:1", env=nvml)["device"]["uuid"]
    assert uuid == "GPU-02020202-0202-0202-0202-020202020202"
    cluster.start_worker("twin", "--device", uuid, wait=False, stderr=subprocess.PIPE)
    assert "another ddp-worker already owns cuda:1" in cluster.workers["twin"].stderr.read()
    assert cluster.workers["twin"].wait() == 1
    others = {cluster.start_worker(name)["device"]["uuid"] for name in "bc"}
    assert len(others | {uuid}) == 3
    health = "2.0 GB of 80.0 GB, 97% busy, 61°C, 2 ECC errors, Xid 79"
    wait_for(lambda: health in cluster.run("workers").stdout, "NVML's readings")


def test_a_fault_ends_the_trainer_but_not_the_daemon(stand_in, cluster, job):
    cluster.start_worker("a", env={"DDP_STAND_IN_FAULT_AT": "3"})
    error = cluster.await_end(cluster.submit(job, {"max_restarts": 1, "global_batch": 4}))["error"]
    assert "worker a" in error
    assert "illegal memory access" in error
    assert cluster.ask(*job.arguments({"steps": 2, "data.test": ""}))["state"] == "succeeded"


def test_survivors_of_a_dead_peer_abort_regroup_and_end_with_the_same_bits(gpus, cluster, job):
    if gpus < 3:
        pytest.skip("this needs three GPUs")
    settings = {**CUDA, "global_batch": 6, "micro_batch": 2, "data.test": ""}
    settings["steps"] = 120 if "DDP_CUDA_LIBRARY" in os.environ else 30_000
    expected = job.train(1, settings)["weights_digest"], job.metrics()
    cluster.start_workers("a", "b", "c")
    job_id = cluster.submit(job, {**settings, "workers": "{min: 1, max: 3}"})
    cluster.await_progress(job_id)
    cluster.trainer_of("a").kill()
    assert cluster.await_end(job_id, timeout=90)["generation"] > 1
    assert (job.result()["weights_digest"], job.metrics()) == expected


def test_the_example_runs_on_every_gpu(gpus, lenet):
    if "DDP_CUDA_LIBRARY" not in os.environ:
        assert lenet.train("auto")["test_accuracy"] >= 0.88
        return
    result = lenet.train("auto", {"steps": 3, "data.test": ""})
    assert (result["plan"]["workers"], result["plan"]["transport"]) == (gpus, "NCCL")
    on_cpu = lenet.train(1, {"steps": 3, "data.test": "", "device": "cpu"})
    assert result["train_loss"] == pytest.approx(on_cpu["train_loss"], rel=1e-5)
