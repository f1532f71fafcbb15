"""Whole models from both exporters: close to PyTorch, and exact on any number of workers."""

import os

import onnxruntime
import pytest
import torch

import reference
from architectures import ARCHITECTURES
from harness import slow
from reference import assert_agrees, export_with, write_job

SGD = {"lr": 0.003, "momentum": 0.9, "weight_decay": 0.01}
SPEC = {"optimizer": SGD, "global_batch": 13, "micro_batch": 5, "steps": 5}
# Rounding can tip a ReLU or a maximum the other way, which changes a gradient by far more.
# Disturbing MobileNet's weights by 2e-7 moves PyTorch's own result by 2.2e-4.
TOLERANCE = 3e-4


def compare(folder, name, exporter, device="cpu:2", batch=None):
    model, inputs, labels = ARCHITECTURES[name](0.0)
    export_with(exporter, model, inputs, folder / "model.onnx", batch)
    job = write_job(folder, inputs, labels, **SPEC)
    job.train_alone(device=device)
    # In float32, PyTorch's own rounding would depend on the processor.
    model.train().double()
    inputs = [each.double() if each.is_floating_point() else each for each in inputs]
    losses = reference.train(
        model, inputs, labels, SPEC, torch.optim.SGD(model.parameters(), **SGD)
    )
    assert_agrees(job, model.float(), losses, TOLERANCE)
    return job


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_five_steps_agree_with_pytorch(tmp_path, device, name):
    if name == "resnet" and "DDP_CUDA_LIBRARY" in os.environ:
        pytest.skip("the stand-in would take minutes; mobilenet and unet cover its kernels")
    assert compare(tmp_path, name, "helper", device).result()["plan"]["warnings"] == []


# The older exporter cannot write this version of GPT-2 at all.
@pytest.mark.parametrize("batch", [None, slow(1), slow(3)], ids=["dynamic", "baked_1", "baked_3"])
@pytest.mark.parametrize("name", ["resnet", "mobilenet", "unet", "vit", "bert"])
def test_files_from_the_older_exporter(tmp_path, name, batch):
    compare(tmp_path, name, "old", batch=batch)


@pytest.mark.parametrize(("name", "batch"), [("unet", 2), ("vit", 1), ("gpt2", 3), ("bert", None)])
def test_files_from_the_newer_exporter(tmp_path, name, batch):
    compare(tmp_path, name, "new", batch=batch)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_one_digest_on_any_workers_and_a_model_that_others_can_run(tmp_path, name):
    model, inputs, labels = ARCHITECTURES[name](0.2)
    export_with("helper", model, inputs, tmp_path / "model.onnx")
    data = {"validation_split": 0.2}
    if inputs[0].dim() == 4:
        data["augment"] = {"padding": 2, "flip": True}
    spec = SPEC | {
        "optimizer": {"type": "adamw"},
        "clip_grad_norm": 0.5,
        "shuffle": True,
        "micro_batch": 4,
    }
    job = write_job(tmp_path, inputs, labels, data=data, **spec)
    results = [job.train(workers) for workers in (1, 2, 3)]
    results += [job.train(3, {"shard_optimizer": True})]
    results += [job.train(workers, {"strategy": "model_parallel"}) for workers in (2, 5)]
    assert len({(each["weights_digest"], each["validation"]["loss"]) for each in results}) == 1
    assert job.train_alone({"seed": 1})["weights_digest"] != results[0]["weights_digest"]

    model.load_state_dict(reference.weights_of(job))
    expected = model.eval()(*inputs).detach()
    session = onnxruntime.InferenceSession(job.output / "model.onnx")
    feed = {
        slot.name: each.numpy() for slot, each in zip(session.get_inputs(), inputs, strict=True)
    }
    torch.testing.assert_close(
        torch.tensor(session.run(None, feed)[0]), expected, rtol=1e-4, atol=1e-4
    )
    lines = job.use("predict", *(tmp_path / f"x{i}.npy" for i in range(len(inputs))), "--raw")
    ours = torch.tensor([line["outputs"][0]["values"] for line in lines])
    torch.testing.assert_close(ours, expected.flatten(1), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "precision"), [slow("unet", "fp32"), ("unet", "bf16"), slow("gpt2", "bf16")]
)
def test_one_digest_on_any_number_of_gpus(tmp_path, gpus, name, precision):
    model, inputs, labels = ARCHITECTURES[name](0.2)
    export_with("helper", model, inputs, tmp_path / "model.onnx")
    data = {"augment": {"flip": True}} if name == "unet" else {}
    spec = SPEC | {
        "optimizer": {"type": "adam"},
        "clip_grad_norm": 0.5,
        "steps": 2,
        "device": "cuda",
        "precision": precision,
    }
    job = write_job(tmp_path, inputs, labels, data=data, **spec)
    results = [job.train(1), job.train(gpus), job.train(gpus, {"strategy": "model_parallel"})]
    assert len({each["weights_digest"] for each in results}) == 1
