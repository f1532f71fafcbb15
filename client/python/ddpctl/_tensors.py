"""Small helpers for tensors, and for what holds them."""

import copy
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from ddpctl._core import Digest


def map_tensors(change: Callable[[Any], Any], data: Any) -> Any:
    """A copy of `data` in which `change` has replaced each tensor, and all else with a `to`."""
    if isinstance(data, Mapping):
        changed = copy.copy(data) if isinstance(data, MutableMapping) else {}
        for key, value in data.items():
            changed[key] = map_tensors(change, value)
        return changed
    if hasattr(data, "to"):
        return change(data)
    if isinstance(data, list | tuple):
        items = [map_tensors(change, item) for item in data]
        return type(data)(*items) if hasattr(data, "_fields") else type(data)(items)
    return data


def copy_to(device: torch.device, data: Any) -> Any:
    """Always a copy, so that a loss function may change its micro-batch in place."""

    def move(item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return item.to(device, copy=True)
        return copy.deepcopy(item).to(device)

    return map_tensors(move, data)


def digest_of(tensors: Iterable[tuple[str, torch.Tensor]]) -> str:
    digest = Digest()
    for name, tensor in tensors:
        digest.add_text(f"{name} {describe(tensor)}")
        dense = tensor.detach().to_dense().resolve_conj().cpu().contiguous()
        digest.add_tensor(to_dlpack(dense))
    return digest.hex()


def describe(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
