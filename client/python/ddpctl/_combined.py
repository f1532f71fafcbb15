"""A loss of the whole batch's features, with one micro-batch's activations in memory.

The features are computed twice. The first time, without gradients, they go to every rank, and each
takes the loss's gradient with respect to them. The second time, that gradient flows into the model.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ddpctl import _core
from ddpctl._leaf import Leaves, Sums, backward
from ddpctl._outcome import Outcome, number, parts_of
from ddpctl._snapshot import from_bytes, to_bytes
from ddpctl._tensors import join, map_tensors, tensors_in

Combine = Callable[[Any], Outcome]


@dataclass
class Combined:
    """What the function for the whole batch gave. It is the same on every rank."""

    means: dict[str, float]
    upstream: list[list[torch.Tensor | None]]  # For each micro-batch, its features' gradients.
    gradients: Sums  # Of the parameters that it uses itself, such as a temperature.
    buffers: Sums  # The values of those that it changed, such as a queue.


def gather_outputs(session: _core.Session, activity: str, own: list[Any]) -> list[Any]:
    """Within an attempt, all ranks' lists one after another, with their tensors on the host."""
    _, packed = session.gather(activity, [], to_bytes(own, "the function's result"))
    return [each for theirs in packed for each in from_bytes(theirs)]


def combine_features(
    features: list[Any],
    combine: Combine,
    leaves: Leaves,
    device: torch.device,
    scale: torch.Tensor | None,
) -> Combined:
    def as_leaf(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(device).requires_grad_(tensor.is_floating_point() or tensor.is_complex())

    features = map_tensors(as_leaf, features)
    _, values = parts_of(combine(join(features)), 1)
    backward(values.get("loss"), 1, scale)
    upstream = [[each.grad for each in tensors_in(own)] for own in features]
    means = {name: number(value) for name, value in values.items()}
    return Combined(means, upstream, leaves.take_gradients(), leaves.take_buffers())


def backward_into(features: Any, upstream: list[torch.Tensor | None]) -> None:
    pairs = zip(tensors_in(features), upstream, strict=True)
    wanted = [
        (each, gradient) for each, gradient in pairs if each.requires_grad and gradient is not None
    ]
    if wanted:
        outputs, gradients = zip(*wanted, strict=True)
        torch.autograd.backward(outputs, gradients)
