"""Small helpers for tensors, and for what holds them."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from ddpctl._core import Digest, Error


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
            return item.to(device, copy=True, non_blocking=device.type == "cuda")
        return copy.deepcopy(item).to(device)

    return map_tensors(move, data)


def join(parts: list[Any]) -> Any:
    """Several micro-batches' outputs as one batch's: tensors along their first axis."""
    first = parts[0]
    if isinstance(first, torch.Tensor):
        if first.ndim == 0:
            raise Error("the function returned a single number. Return a row for each sample.")
        if other := next((each.shape for each in parts if each.shape[1:] != first.shape[1:]), None):
            raise Error(
                f"the function returned shapes {list(first.shape)} and {list(other)}, which cannot "
                "be joined. Pad its outputs to one size, or return a list with an item a sample."
            )
        return torch.cat(parts)
    if isinstance(first, np.ndarray):
        return np.concatenate(parts)
    if isinstance(first, Mapping):
        return {key: join([each[key] for each in parts]) for key in first}
    if isinstance(first, tuple):
        return tuple(join(list(column)) for column in zip(*parts, strict=True))
    if isinstance(first, list):
        return [item for each in parts for item in each]
    raise Error(
        f"the function returned a {type(first).__name__}. Return a tensor with a row for each "
        "sample, a list with an item for each, or a tuple or a dictionary of those."
    )


def tensors_in(data: Any) -> Iterator[torch.Tensor]:
    if isinstance(data, torch.Tensor):
        yield data
    elif isinstance(data, Mapping | list | tuple):
        for item in data.values() if isinstance(data, Mapping) else data:
            yield from tensors_in(item)


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """As float32 or float64, in which sums are made."""
    if tensor.dtype is torch.float32 or tensor.dtype is torch.float64:
        return tensor
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor.float()


def placeholder_for(like: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Of that shape, without memory. Its values spoil whatever reads them by mistake."""
    value = torch.nan if like.is_floating_point() or like.is_complex() else 0
    return torch.full((), value, dtype=like.dtype, device=device).expand(like.shape)


def plain_tensors() -> Any:
    """Within it, a sharded tensor is only what this rank has of it."""
    return torch._C.DisableTorchFunctionSubclass()


def is_dense(value: Any) -> bool:
    """Whether it is an ordinary tensor: no subclass, and not sparse or quantized."""
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.layout == torch.strided
        and not (value.is_meta or value.is_quantized or value.is_nested)
    )


def storage_of(tensor: Any) -> int:
    return tensor.untyped_storage().data_ptr() if is_dense(tensor) else 0


def digest_of(tensors: Iterable[tuple[str, torch.Tensor]]) -> str:
    digest = Digest()
    for name, tensor in tensors:
        digest.add_text(f"{name} {describe(tensor)}")
        dense = tensor.detach().to_dense().resolve_conj().cpu().contiguous()
        digest.add_tensor(to_dlpack(dense))
    return digest.hex()


def describe(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
