"""Plain single-process PyTorch, as the judge of the engine's numbers."""

import warnings

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

from harness import Job, write_idx

SGD = {"lr": 0.02, "momentum": 0.9}
BATCH, STEPS, SAMPLES = 53, 4, 130


def export(model, example, path, dynamo=False, dynamic=True):
    options = {}
    if dynamic and dynamo:
        options = {"dynamic_shapes": ({0: "batch"},)}
    elif dynamic:
        options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model.eval(), (example,), path, dynamo=dynamo, verbose=False, **options)


def train(model, inputs, labels, batch, steps, **sgd):
    """Trains on whole batches in file order, and returns each step's loss."""
    optimizer = torch.optim.SGD(model.parameters(), **sgd)
    batches = list(zip(inputs.split(batch), labels.split(batch), strict=True))
    losses = []
    for step in range(steps):
        x, y = batches[step % len(batches)]
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@torch.no_grad()
def evaluate(model, inputs, labels):
    logits = model(inputs)
    accuracy = (logits.argmax(1) == labels).double().mean()
    return functional.cross_entropy(logits, labels).item(), accuracy.item()


def assert_same_weights(model, output, tolerance):
    ours = load_file(output / "model.safetensors")
    torch.testing.assert_close(ours, dict(model.state_dict()), rtol=0, atol=tolerance)


def prepare(folder, model, shape, sgd=SGD, floats=False, **options):
    """Writes a job, trains `model` on the same data in PyTorch, and returns the job and scores."""
    random = np.random.default_rng(1)
    stored = random.integers(0, 256, (SAMPLES, *shape), np.uint8)
    inputs = torch.from_numpy(stored) / 255
    labels = random.integers(0, 5, SAMPLES, np.int32)
    write_idx(folder / "x", inputs.numpy() if floats else stored)
    write_idx(folder / "y", labels)
    mean, std = random.uniform(0.3, 0.6, (2, shape[0], *[1] * (len(shape) - 1))).astype(np.float32)
    inputs, labels = (inputs - torch.tensor(mean)) / torch.tensor(std), torch.tensor(labels).long()
    export(model, inputs[:2], folder / "model.onnx", **options)

    files = {"inputs": "x", "labels": "y"}
    normalize = {"mean": mean.flatten().tolist(), "std": std.flatten().tolist()}
    spec = {
        "model": "model.onnx",
        "data": {"train": files, "test": dict(files), "normalize": normalize},
        "optimizer": sgd,
        "global_batch": BATCH,
        "micro_batch": 35,
        "steps": STEPS,
        "shuffle": False,
        "output": "out",
    }
    losses = train(model, inputs, labels, BATCH, STEPS, **sgd)
    return Job.write(folder, spec), [*losses, evaluate(model, inputs, labels)[0]]


def assert_matches(job, model, losses):
    ours = [line["loss"] for line in job.metrics()] + [job.result()["test_loss"]]
    assert ours == pytest.approx(losses, rel=2e-5)
    assert_same_weights(model, job.output, 2e-5)
