"""A digest of samples, whatever holds their values."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch

from ddpctl._tensors import digest_of


def digest_of_samples(samples: Any, *, thorough: bool = True) -> str:
    """Unless `thorough`, it sees less, and is what older checkpoints have."""
    return digest_of(_contents(samples, thorough))


def _contents(data: Any, thorough: bool) -> Iterator[tuple[str, torch.Tensor]]:
    if thorough and not isinstance(data, torch.Tensor | np.ndarray | np.generic):
        if hasattr(data, "__array_interface__"):  # Such as a PIL image.
            data = np.asarray(data)
        elif isinstance(data, Mapping):
            data = list(data.values())
        elif is_dataclass(data):
            data = [getattr(data, each.name) for each in fields(data)]
    if isinstance(data, torch.Tensor):
        yield "", data
    elif isinstance(data, list | tuple | dict):
        for item in data.values() if isinstance(data, dict) else data:
            yield from _contents(item, thorough)
    elif isinstance(data, str | int | float | bytes):
        yield repr(data), torch.empty(0)
    elif isinstance(data, np.ndarray | np.generic) and not data.dtype.hasobject:
        yield "", torch.tensor(np.frombuffer(data.tobytes(), np.uint8))
