"""What micro-batches do to a model's buffers. Those of one type are handled as one tensor."""

from collections.abc import Iterable
from typing import Any

import torch

from ddpctl._core import Error
from ddpctl._replica import Replica

Tensors = dict[int, torch.Tensor]  # By place among the parameters, and then the buffers.


class Buffers:
    """For one call of `backward`. Each micro-batch starts from the buffers as they are now."""

    def __init__(self, replica: Replica) -> None:
        self._owners = dict(enumerate(replica.buffers, len(replica.parameters)))
        self._shapes = {at: getattr(*owner).shape for at, owner in self._owners.items()}
        self._before: Tensors = {}
        for group in self._groups(self._owners):
            self._before |= self._split(_joined(self._present(group)), group)

    def changed(self) -> list[int]:
        """It waits for the device."""
        pairs = zip(self._present(self._owners), self._before_of(self._owners), strict=True)
        return [at for at, pair in zip(self._owners, pairs, strict=True) if not torch.equal(*pair)]

    def any_changed_but(self, live: Iterable[int]) -> list[torch.Tensor]:
        """Flags, which stay on the device."""
        groups = self._groups(self._owners.keys() - set(live))
        return [(_joined(self._present(g)) != _joined(self._before_of(g))).any() for g in groups]

    def take_values(self) -> Tensors:
        """Puts the buffers back, and returns the values of those that had changed."""
        places = self.changed()
        values = dict(zip(places, (each.clone() for each in self._present(places)), strict=True))
        self._set(places, self._before_of(places))
        return values

    def take_changes(self, places: Iterable[int], weight: float) -> Tensors:
        """Puts those back, and returns their changes times `weight`. What did not change is -0.0,
        so a buffer adds the same whether or not it is among them."""
        changes: Tensors = {}
        for group in self._groups(places):
            now, before = _joined(self._present(group)), _joined(self._before_of(group))
            # An observer's minimum begins at infinity.
            origin = _as_inexact(before).nan_to_num(0.0, 0.0, 0.0)
            change = torch.where(now == before, -0.0, (_as_inexact(now) - origin).mul_(weight))
            self._set(group, self._before_of(group))
            changes |= self._split(change, group)
        return changes

    def like(self, at: int) -> torch.Tensor:
        """A tensor without values, with the form of that buffer's change."""
        return _as_inexact(torch.empty_like(self._before[at], device="meta"))

    def replace(self, values: Tensors) -> None:
        self._set(list(values), list(values.values()))

    def add(self, changes: Tensors) -> None:
        for group in self._groups(changes):
            now = _joined(self._present(group))
            change = _joined([changes[at] for at in group]).to(now.device)
            change = torch.view_as_complex(change.view(-1, 2)) if now.is_complex() else change
            total = torch.where(now.isfinite(), now + change, change)
            total = total if now.is_floating_point() or now.is_complex() else total.round()
            total = torch.where(change == 0, now, total.to(now.dtype))
            self._set(group, list(self._split(total, group).values()))

    def _groups(self, places: Iterable[int]) -> Iterable[list[int]]:
        groups: dict[Any, list[int]] = {}
        for at in sorted(places):
            buffer = getattr(*self._owners[at])
            groups.setdefault((buffer.dtype, buffer.device), []).append(at)
        return groups.values()

    def _present(self, places: Iterable[int]) -> list[torch.Tensor]:
        tensors = []
        for at in places:
            owner, name = self._owners[at]
            tensors.append(now := getattr(owner, name).data)
            if now.shape != self._shapes[at]:
                raise Error(
                    f"the buffer {name} of a {type(owner).__name__} changed its shape. If "
                    "it is a cache, register it with persistent=False."
                )
        return tensors

    def _before_of(self, places: Iterable[int]) -> list[torch.Tensor]:
        return [self._before[at] for at in places]

    def _set(self, places: list[int], values: list[torch.Tensor]) -> None:
        if places:
            torch._foreach_copy_(self._present(places), values)

    def _split(self, flat: torch.Tensor, group: list[int]) -> Tensors:
        parts = flat.split([self._shapes[at].numel() for at in group])  # type: ignore[no-untyped-call]
        return {at: part.view(self._shapes[at]) for at, part in zip(group, parts, strict=True)}


def _joined(tensors: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([each.reshape(-1) for each in tensors])


def _as_inexact(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.is_floating_point() or tensor.is_complex() else tensor.double()
