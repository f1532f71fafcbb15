"""What the user's function returns for a micro-batch, and the means over many."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import is_dataclass
from typing import Any, SupportsFloat

import torch

from ddpctl._core import Error

Outcome = torch.Tensor | tuple[torch.Tensor, SupportsFloat] | Mapping[str, SupportsFloat]
WeightedMetrics = tuple[float, dict[str, float]]  # A count, and means over it.
Unread = tuple[Any, dict[str, Any]]  # The same, where each may still be a tensor on the device.


def parts_of(outcome: Any, samples: int) -> tuple[float, dict[str, Any]]:
    """The count, and the rest by name."""
    return unread_parts_of(outcome, samples, reads_count=True)


def unread_parts_of(outcome: Any, samples: int, reads_count: bool) -> Unread:
    if isinstance(outcome, tuple) and len(outcome) == 2:
        outcome = {"loss": outcome[0], "count": outcome[1]}
    if is_dataclass(outcome) and isinstance(outcome, Mapping):  # Hugging Face's ModelOutput.
        outcome = {key: each for key, each in outcome.items() if getattr(each, "ndim", 1) == 0}
    values = dict(outcome) if isinstance(outcome, Mapping) else {"loss": outcome}
    for name, value in values.items():
        if not hasattr(value, "__float__") or math.prod(getattr(value, "shape", ())) != 1:
            what = f"shape {list(value.shape)}" if hasattr(value, "shape") else type(value).__name__
            raise Error(
                f"the function's {name!r} is not one number ({what}). Return the micro-batch's "
                "mean loss, (loss, count), or a dictionary of means."
            )
    count = values.pop("count", samples)
    if reads_count or not isinstance(count, torch.Tensor):
        count = _checked(number(count))
    return count, values


def read_all(
    unread: list[Unread], flags: list[torch.Tensor]
) -> tuple[list[WeightedMetrics], list[float]]:
    """With one wait for the device."""
    values: list[Any] = [
        *flags,
        *(each for count, means in unread for each in (count, *means.values())),
    ]
    by_device: dict[torch.device, list[int]] = defaultdict(list)
    for at, each in enumerate(values):
        if isinstance(each, torch.Tensor):
            by_device[each.device].append(at)
    for places in by_device.values():
        read = torch.stack([values[at].reshape(()).double() for at in places]).tolist()
        for at, each in zip(places, read, strict=True):
            values[at] = each
    rest = iter(values[len(flags) :])
    metrics = [(_checked(next(rest)), {name: next(rest) for name in means}) for _, means in unread]
    return metrics, values[: len(flags)]


def _checked(count: float) -> float:
    if not 0 <= count < math.inf:
        raise Error(
            f"the function's count is {count}. Return how many things the loss is a mean of."
        )
    return count


def number(value: Any) -> float:
    return float(value.item() if isinstance(value, torch.Tensor) else value)


def weighted(count: float, values: dict[str, Any]) -> WeightedMetrics:
    return count, {name: number(value) for name, value in values.items()}


def means_of(metrics: Iterable[WeightedMetrics]) -> dict[str, float]:
    """The metrics come in the order of their micro-batches, so the sums are the same anywhere."""
    sums: dict[str, float] = defaultdict(float)
    counts: dict[str, float] = defaultdict(float)
    for count, values in metrics:
        for name, value in values.items():
            sums[name] += count * value if count else 0.0
            counts[name] += count
    return {name: sums[name] / (counts[name] or 1) for name in sums}
