"""A script's plain variables, which change as it trains and start over in another process.

Tensors travel with the job's state. The rest only leaves a mark there, by which another process
sees that it has lost them. They are not restored, since many are meant to be the process's own.
"""

import hashlib
import io
import random
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from ddpctl._companions import KINDS
from ddpctl._random import state_of
from ddpctl._references import MAX_ITEMS, attributes_of, script_frames
from ddpctl._tensors import describe, digest_of, is_dense, storage_of

DEPTH, MAX_VARIABLES = 2, 20_000
MAX_TENSORS = 4096  # In one container, such as a copy of a state_dict.
SAMPLE = 4096  # Values that stand for a larger tensor.
CONTAINERS = (list, tuple, dict, deque)
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
ITERATOR = "an iterator"  # Nothing shows how far it has come.

Mark = int | str | None


@dataclass
class Variable:
    name: str  # As the script would write it.
    value: Any
    owner: Any  # What has it as an item or attribute. None for a function's own.
    key: Any
    depth: int = 0
    in_data: bool = False

    def bind(self, value: Any) -> None:
        if isinstance(self.owner, dict | list | deque):
            self.owner[self.key] = value
        elif self.key in getattr(self.owner, "__dict__", ()):
            vars(self.owner)[self.key] = value


class Variables:
    """Only what changed after `begin` counts, so that an edited script keeps its own values."""

    def __init__(self, data: list[Any], kept: Callable[[], set[int]]) -> None:
        """`kept` gives the storages that the job's state has anyway."""
        self._data, self._kept = data, kept
        self._first: dict[str, Mark] | None = None
        self._identities: dict[str, tuple[int, int]] = {}

    def begin(self) -> None:
        if self._first is None:
            found = self.find()
            self._identities = {path: _identity(each.value) for path, each in found.items()}
            self._first = self.marks(found)

    def find(self) -> dict[str, Variable]:
        """By a path that is the same in another process."""
        queue: deque[tuple[str, Variable]] = deque()
        for frame in script_frames():
            if frame.f_locals is not frame.f_globals:
                for name, each in frame.f_locals.items():
                    queue.append(
                        (f"{frame.f_code.co_name}.{name}", Variable(name, each, None, name))
                    )
            for name, each in frame.f_globals.items():
                if not name.startswith("_"):
                    queue.append((name, Variable(name, each, frame.f_globals, name)))
        found: dict[str, Variable] = {}
        opened = set[int]()
        while queue and len(found) < MAX_VARIABLES:
            path, variable = queue.popleft()
            if path in found or _is_none_of_ours(variable.value):
                continue
            found[path] = variable
            if variable.depth < DEPTH and id(variable.value) not in opened:
                opened.add(id(variable.value))
                queue.extend(self._parts(path, variable))
        return found

    def _parts(self, path: str, whole: Variable) -> Iterator[tuple[str, Variable]]:
        value, kind = whole.value, type(whole.value)
        if issubclass(kind, CONTAINERS):
            if len(value) > (MAX_TENSORS if _begins_with_a_tensor(value) else MAX_ITEMS):
                return
            items = value.items() if issubclass(kind, dict) else enumerate(value)
            parts = [(f"[{key!r}]", key, each) for key, each in items if type(key) in (str, int)]
        elif issubclass(kind, (torch.Tensor, nn.Module, FunctionType, Iterator, *GENERATORS)):
            return
        else:
            parts = [(f".{key}", key, each) for key, each in attributes_of(value).items()]
        in_data = whole.in_data or any(value is each for each in self._data)
        for suffix, key, each in parts:
            if not suffix.startswith(".__"):
                part = Variable(whole.name + suffix, each, value, key, whole.depth + 1, in_data)
                yield path + suffix, part

    def marks(self, found: dict[str, Variable]) -> dict[str, Mark]:
        def mark(path: str, each: Variable) -> Mark:
            if (plain := _mark_of(each.value)) is not None:
                return plain
            is_new = each.in_data and self._identities.get(path, (0,))[0] != id(each.value)
            return f"{'another' if is_new else 'a'} {type(each.value).__name__}"

        return {path: mark(path, each) for path, each in found.items()}

    def state(self) -> dict[str, Any]:
        if self._first is None:
            return {"marks": {}, "tensors": {}}
        found, kept = self.find(), self._kept()
        marks = self.marks(found)
        changed = {
            path: mark
            for path, mark in marks.items()
            if mark != self._first.get(path) or mark == ITERATOR
        }
        tensors = {}
        for path, first in self._identities.items():
            value = found[path].value if path in found else None
            is_own = is_dense(value) and storage_of(value) not in kept
            if is_own and (path in changed or _identity(value) != first):
                tensors[path] = (value, id(value) == first[0])
        return {"marks": changed, "tensors": tensors}

    def load(self, state: dict[str, Any]) -> None:
        found, kept = self.find(), self._kept()
        for path, (saved, in_place) in state["tensors"].items():
            if path not in found:
                continue
            own = found[path].value
            if not in_place or not is_dense(own):
                found[path].bind(saved.to(own.device) if is_dense(own) else saved)
            elif describe(own) == describe(saved) and storage_of(own) not in kept:
                with torch.inference_mode(own.is_inference()):
                    own.detach().copy_(saved)

    def lost(self, state: dict[str, Any], found: dict[str, Variable]) -> dict[str, Mark]:
        """The marks that those should have, which are not as they were when `state` was saved."""
        first = {path: mark for path, mark in (self._first or {}).items() if path in found}
        marks = self.marks(found)
        return {
            path: mark
            for path, mark in (first | state["marks"]).items()
            if marks.get(path) != mark or mark == ITERATOR
        }


def _is_none_of_ours(value: Any) -> bool:
    kind = type(value)  # isinstance would wake a lazy proxy.
    if issubclass(kind, nn.Module):
        return bool(value.state_dict())
    return issubclass(kind, (*KINDS, ModuleType, type, io.IOBase)) or kind.__module__.startswith(
        "ddpctl."
    )


def _begins_with_a_tensor(container: Any) -> bool:
    items = container.values() if isinstance(container, dict) else container
    return is_dense(next(iter(items), None))


def _identity(value: Any) -> tuple[int, int]:
    return id(value), value._version if is_dense(value) and not value.is_inference() else 0


def _mark_of(value: Any) -> Mark:
    kind = type(value)
    if kind is int and abs(value) < 1 << 63:
        return int(value)
    if value is None or issubclass(kind, bool | float | np.generic):
        return repr(value)
    if kind is str:
        return _short(value.encode(errors="replace"))
    if issubclass(kind, (*CONTAINERS, set)):
        return f"{len(value)} items"
    if is_dense(value):
        cut = value.detach()
        while cut.numel() > SAMPLE:  # Views, so that a large tensor is not copied.
            longest = max(range(cut.ndim), key=cut.size)
            cut = cut[(slice(None),) * longest + (slice(None, None, 3),)]
        return digest_of([(str(value.shape), cut)])[:16]
    if kind is np.ndarray and not value.dtype.hasobject:
        return _short(value.flat[:: value.size // SAMPLE | 1].tobytes())
    if issubclass(kind, GENERATORS) and kind is not random.SystemRandom:
        state = state_of(value)
        return _short(repr(state.tolist() if torch.is_tensor(state) else state).encode())
    if kind is FunctionType:
        return f"{value.__qualname__} {_short(value.__code__.co_code)}"
    return ITERATOR if issubclass(kind, Iterator) else None


def _short(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=8).hexdigest()
