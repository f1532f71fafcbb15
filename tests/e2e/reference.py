"""PyTorch on the same micro-batches as a job, for any model, loss and optimizer."""

import copy
import warnings

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

import ddpctl
from harness import Job


def export_with(exporter, model, inputs, path, batch=None, **options):
    """`exporter` is "helper", "old" or "new". With `batch`, that size is baked in."""
    example = tuple(each[: batch or 2] for each in inputs)
    if exporter == "helper":
        ddpctl.export(model, example, path)
        return
    names = [f"x{i}" for i in range(len(example))]
    if exporter == "old":
        options |= {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}
        options["dynamic_axes"] = None if batch else {name: {0: "batch"} for name in names}
    else:
        shapes = torch.export.ShapesCollection()
        for each in () if batch else example:
            shapes[each] = {0: torch.export.Dim.DYNAMIC}
        options |= {"optimize": False, "dynamic_shapes": shapes.dynamic_shapes(model, example)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            model.train(),
            example,
            path,
            input_names=names,
            dynamo=exporter == "new",
            verbose=False,
            **options,
        )


def write_job(folder, inputs, labels, **spec):
    """For the model.onnx in `folder`, in file order."""
    names = [f"x{i}.npy" for i in range(len(inputs))]
    for name, tensor in zip(names, inputs, strict=True):
        np.save(folder / name, tensor.numpy())
    files = {"inputs": names}
    if labels is not None:
        np.save(folder / "y.npy", labels.numpy())
        files["labels"] = "y.npy"
    data = {"train": files, **spec.pop("data", {})}
    return Job.write(
        folder, {"model": "model.onnx", "data": data, "shuffle": False, "output": "out", **spec}
    )


def cross_entropy(logits, labels, **options):
    """The summed loss, and what the batch's sum is divided by."""
    if logits.dim() == 3:
        logits = logits.transpose(1, 2)
    counted = labels[labels != options.get("ignore_index", -100)]
    weight = options["weight"][counted].sum() if "weight" in options else counted.numel()
    return functional.cross_entropy(logits, labels, reduction="sum", **options), weight


def squared_error(outputs, targets):
    return functional.mse_loss(outputs, targets, reduction="sum"), targets.numel()


def backward_in_pieces(model, pieces, loss):
    """Leaves the batch's mean gradient, and the mean of its pieces' running statistics."""
    statistics = {name: value for name, value in model.named_buffers() if "running_" in name}
    before = {name: value.clone() for name, value in statistics.items()}
    counters = [value for name, value in model.named_buffers() if "num_batches" in name]
    counts = [value.clone() for value in counters]
    after = dict.fromkeys(statistics, 0)
    total = weight = 0
    for *inputs, labels in pieces:
        summed, count = loss(model(*inputs), labels)
        summed.backward()
        total, weight = total + summed.item(), weight + float(count)
        for name, value in statistics.items():
            after[name] = after[name] + value * len(labels)
            value.copy_(before[name])
    for name, value in statistics.items():
        value.copy_(after[name] / sum(len(piece[-1]) for piece in pieces))
    for value, count in zip(counters, counts, strict=True):  # The pieces make one batch.
        value.copy_(count + (value - count) // len(pieces))
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad /= weight
    return total / weight


def train(model, inputs, labels, spec, optimizer, loss=cross_entropy, scheduler=None):
    """Follows the batches of `spec`, and returns each step's loss."""
    batches = list(
        zip(*(each.split(spec["global_batch"]) for each in (*inputs, labels)), strict=True)
    )
    losses = []
    for step in range(spec["steps"]):
        batch = batches[step % len(batches)]
        optimizer.zero_grad()
        pieces = list(zip(*(each.split(spec["micro_batch"]) for each in batch), strict=True))
        losses.append(backward_in_pieces(model, pieces, loss))
        if "clip_grad_norm" in spec:
            torch.nn.utils.clip_grad_norm_(model.parameters(), spec["clip_grad_norm"])
        optimizer.step()
        if scheduler:
            scheduler.step()
    return losses


def weights_of(job):
    return load_file(job.output / "model.safetensors")


def assert_agrees(job, model, losses, tolerance=2e-5):
    """Every parameter that has a gradient must be in the result. The old exporter drops a tie."""
    assert [line["loss"] for line in job.metrics()] == pytest.approx(losses, rel=tolerance * 5)
    ours, theirs = weights_of(job), model.state_dict(keep_vars=True)
    covered = {id(theirs[name]) for name in ours}
    assert not [
        name
        for name, each in model.named_parameters()
        if each.grad is not None and id(each) not in covered
    ]
    expected = {name: theirs[name].detach() for name in ours}
    torch.testing.assert_close(ours, expected, rtol=tolerance, atol=tolerance)


def assert_step_is_close(job, model, inputs, labels, spec, tolerance, loss=cross_entropy):
    """For bf16: each parameter's change in one step of SGD, within `tolerance` of it in norm."""
    before = copy.deepcopy(model.state_dict())
    optimizer = torch.optim.SGD(model.parameters(), **spec["optimizer"])
    losses = train(model, inputs, labels, spec, optimizer, loss)
    assert [line["loss"] for line in job.metrics()] == pytest.approx(losses, rel=tolerance / 6)
    ours, theirs = weights_of(job), model.state_dict()
    assert len(ours) >= sum(each.grad is not None for each in model.parameters())
    for name, weights in ours.items():
        error, change = ((each - theirs[name]).float().norm() for each in (weights, before[name]))
        assert error <= tolerance * change, name
