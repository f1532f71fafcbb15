"""The attributes that an object without a state_dict changes as it trains, such as a callback's."""

import hashlib
from collections.abc import Container, Iterator
from typing import Any

from torch import nn

from ddpctl._core import Error
from ddpctl._snapshot import to_bytes
from ddpctl._tensors import tensors_in


class PlainState:
    """Only what has changed counts, so that an edited script keeps its new settings."""

    def __init__(self, owner: Any, without: Container[str] = ()) -> None:
        self._owner, self._without = owner, without
        self._first = {name: mark for name, _, mark in self._attributes()}

    def _attributes(self) -> Iterator[tuple[str, Any, bytes]]:
        is_module = isinstance(self._owner, nn.Module)
        for name, value in getattr(self._owner, "__dict__", {}).items():
            if name in self._without or "dataset" in name or (is_module and name.startswith("_")):
                continue
            if any(isinstance(each, nn.Parameter) for each in tensors_in(value)):
                continue  # A copy would no longer be the model's.
            try:
                yield name, value, hashlib.sha256(to_bytes(value, name)).digest()
            except (Error, TypeError):  # It is no plain value.
                continue

    def state_dict(self) -> dict[str, Any]:
        attributes = self._attributes()
        return {name: value for name, value, mark in attributes if self._first.get(name) != mark}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self._owner).update(state)
