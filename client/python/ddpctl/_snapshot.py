"""A nested state as JSON and safetensors. Reading one back cannot run code."""

import json
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import safetensors.torch
import torch

from ddpctl._core import Error
from ddpctl._model_file import model_file

_CONTAINERS: dict[str, Any] = {
    "list": list,
    "tuple": tuple,
    "set": set,
    "dict": dict,
    "Counter": lambda pairs: Counter(dict(pairs)),
    "OrderedDict": OrderedDict,
}
_FACTORIES = {each.__name__: each for each in (int, float, list, set, dict)}


def pack(state: Mapping[str, Any]) -> tuple[str, bytes]:
    packer = _Packer()
    return json.dumps(packer.encode(state, "state")), safetensors.torch.save(packer.tensors)


def check_storable(state: Mapping[str, Any]) -> None:
    """Raises what `pack` would, without copying a tensor."""
    _Outliner().encode(state, "state")


def to_bytes(value: Any, name: str) -> bytes:
    """For another rank."""
    packer = _Packer()
    return (
        json.dumps(packer.encode(value, name)).encode()
        + b"\n"
        + safetensors.torch.save(packer.tensors)
    )


def to_chunks(value: Any, name: str) -> Iterator[memoryview]:
    """As `to_bytes`, in pieces that share the tensors' memory."""
    packer = _Outliner()
    yield memoryview(json.dumps(packer.encode(value, name)).encode() + b"\n")
    yield from model_file(packer.tensors, lambda each: each)


def from_bytes(packed: bytes) -> Any:
    outline, _, values = packed.partition(b"\n")
    return unpack(outline.decode(), values)


class _Packer:
    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self._storages: set[int] = set()

    def unshared(self, tensor: torch.Tensor) -> torch.Tensor:
        """As safetensors wants it: contiguous, on the host, and in memory of its own."""
        storage = tensor.untyped_storage().data_ptr()
        seen = storage in self._storages
        self._storages.add(storage)
        return tensor.to("cpu", copy=seen, memory_format=torch.contiguous_format).contiguous()

    def encode(self, value: Any, path: str) -> Any:
        """Plain values stand for themselves, and all else is [kind, ...]."""
        if isinstance(value, np.number | np.bool_):
            return ["numpy", value.dtype.name, self.encode(value.item(), path)]
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if type(value) is bytes:
            return ["hex", value.hex()]
        if type(value) is deque:
            return ["deque", value.maxlen, self.encode(list(value), path)]
        if type(value) is defaultdict and value.default_factory in _FACTORIES.values():
            factory: Any = value.default_factory
            return ["defaultdict", factory.__name__, self.encode(dict(value), path)]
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
                ["list", self.encode(key, path), self.encode(item, f"{path}[{key!r}]")]
                for key, item in value.items()
            )
            return [kind, *pairs]
        if type(value) in (list, tuple, set):
            items = (self.encode(item, f"{path}[{at}]") for at, item in enumerate(value))
            return [type(value).__name__, *items]
        raise Error(
            f"{path} is a {type(value).__name__}, which only pickle could store. Keep to tensors, "
            "numbers, text, lists and dictionaries."
        )

    def _keep(self, tensor: torch.Tensor) -> str:
        name = str(len(self.tensors))
        real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        self.tensors[name] = self.unshared(real.resolve_neg())
        return name


class _Outliner(_Packer):
    def unshared(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor


def unpack(outline: str, values: bytes) -> Any:
    tensors = safetensors.torch.load(values)

    def decode(value: Any) -> Any:
        if not isinstance(value, list):
            return value
        kind, *parts = value
        if kind in _CONTAINERS:
            return _CONTAINERS[kind](map(decode, parts))
        if kind == "numpy":
            return np.dtype(parts[0]).type(decode(parts[1]))
        if kind == "hex":
            return bytes.fromhex(parts[0])
        if kind == "deque":
            return deque(decode(parts[1]), parts[0])
        if kind == "defaultdict":
            return defaultdict(_FACTORIES[parts[0]], decode(parts[1]))
        tensor = tensors.pop(parts[0]).clone()  # Only the collector frees a recursive closure.
        if kind == "tensor":
            _, axes, is_complex = parts
            tensor = torch.view_as_complex(tensor) if is_complex else tensor
            return tensor.permute([axes.index(axis) for axis in range(len(axes))])
        return tensor.numpy() if kind == "array" else bytearray(tensor.numpy())

    return decode(json.loads(outline))
