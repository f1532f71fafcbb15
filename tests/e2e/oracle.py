"""Plain single-process PyTorch, as the judge of the engine's numbers."""

import warnings

import torch
from safetensors.torch import load_file
from torch.nn import functional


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
