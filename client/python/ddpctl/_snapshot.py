"""A nested state as JSON and safetensors. Reading one back cannot run code."""

import json
from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.torch
import torch

from ddpctl._core import Error

_CONTAINERS: dict[str, Any] = {
    "list": list,
    "tuple": tuple,
    "set": set,
    "dict": dict,
    "Counter": lambda pairs: Counter(dict(pairs)),
    "OrderedDict": OrderedDict,
}


class Snapshot:
    """A copy, which later steps do not change."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._tensors: dict[str, torch.Tensor] = {}
        self.outline = json.dumps(self._encode(state, "state"))

    def values(self) -> bytes:
        return safetensors.torch.save(self._tensors)

    def pack(self) -> bytes:
        return pack(self.outline, self.values())

    def _encode(self, value: Any, path: str) -> Any:
        """Plain values stand for themselves, and all else is [kind, ...]."""
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, bytearray):
            return ["bytes", self._keep(torch.tensor(np.frombuffer(value, np.uint8)))]
        if isinstance(value, np.ndarray):
            return ["array", self._keep(torch.tensor(value))]
        if isinstance(value, torch.Tensor) and not value.is_sparse:
            # A fused optimizer needs its state laid out like the parameter.
            axes = sorted(range(value.ndim), key=value.stride, reverse=True)
            return ["tensor", self._keep(value.detach().permute(axes)), axes, value.is_complex()]
        if isinstance(value, Mapping):
            kind = type(value).__name__ if type(value) in (Counter, OrderedDict) else "dict"
            pairs = (
                ["list", self._encode(key, path), self._encode(item, f"{path}[{key!r}]")]
                for key, item in value.items()
            )
            return [kind, *pairs]
        if type(value) in (list, tuple, set):
            items = (self._encode(item, f"{path}[{at}]") for at, item in enumerate(value))
            return [type(value).__name__, *items]
        raise Error(
            f"{path} is a {type(value).__name__}, which only pickle could store. Keep to tensors, "
            "numbers, text, lists and dictionaries."
        )

    def _keep(self, tensor: torch.Tensor) -> str:
        name = str(len(self._tensors))
        real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        self._tensors[name] = real.to("cpu", copy=True, memory_format=torch.contiguous_format)
        return name


def pack(outline: str, values: bytes) -> bytes:
    return b"\n".join([outline.encode(), values])


def unpack(packed: bytes) -> Any:
    outline, _, values = packed.partition(b"\n")
    tensors = safetensors.torch.load(values)

    def decode(value: Any) -> Any:
        if not isinstance(value, list):
            return value
        kind, *parts = value
        if kind in _CONTAINERS:
            return _CONTAINERS[kind](map(decode, parts))
        tensor = tensors[parts[0]].clone()
        if kind == "tensor":
            _, axes, is_complex = parts
            tensor = torch.view_as_complex(tensor) if is_complex else tensor
            return tensor.permute([axes.index(axis) for axis in range(len(axes))])
        return tensor.numpy() if kind == "array" else bytearray(tensor.numpy())

    return decode(json.loads(outline))
