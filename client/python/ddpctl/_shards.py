"""The parameters whose optimizer state, and perhaps weights, this rank keeps for all ranks."""

import json
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from ddpctl import _core
from ddpctl._partition import assign_owners
from ddpctl._replica import Replica
from ddpctl._snapshot import from_bytes, to_bytes
from ddpctl._tensors import placeholder_for, plain_tensors

# All that there is of one parameter: its "value", its "gradient", and each optimizer's "states".
Part = dict[str, Any]

MODES = (None, "optimizer", "weights")
LOST = "a lost worker took its shards along, so every rank starts again from the last checkpoint"


class Shards:
    def __init__(self, replica: Replica, session: _core.Session) -> None:
        self.replica, self.session = replica, session
        self.places = range(replica.shardable)
        self.mode: str | None = None
        self.held: set[int] = set()
        self.owners: list[int] = []  # By parameter, among the ranks that take part.
        self.rank = 0
        self.ranks = 1
        self.before_change: Callable[[], None] = lambda: None
        self.mark_gradient: Callable[[torch.Tensor, int], torch.Tensor] = lambda each, _: each
        self._membership: tuple[int, int] | None = None

    def part(self, at: int, with_gradient: bool = True) -> Part:
        """It shares memory with the model."""
        parameter = self.replica.parameters[at]
        with plain_tensors():
            gradient = parameter.grad if with_gradient else None
            return {
                "value": parameter.detach(),
                "gradient": None if gradient is None else gradient.detach(),
                "states": [dict(each.state.get(parameter, {})) for each in self.replica.optimizers],
            }

    def install(self, at: int, part: Part) -> None:
        parameter, device = self.replica.parameters[at], self.replica.device
        with plain_tensors():
            if self.mode == "weights":
                parameter.data = self.laid_out(at, part["value"])
                gradient = part["gradient"]
                parameter.grad = (
                    None if gradient is None else self.mark_gradient(gradient.to(device), at)
                )
            else:
                parameter.data.copy_(part["value"])
        for optimizer, state in zip(self.replica.optimizers, part["states"], strict=True):
            groups = optimizer.param_groups
            counts_on_device = any(each.get("fused") or each.get("capturable") for each in groups)
            optimizer.state.pop(parameter, None)
            for key, value in state.items():
                moves = torch.is_tensor(value) and (key != "step" or counts_on_device)
                optimizer.state[parameter][key] = value.to(device) if moves else value
        self.held.add(at)

    def laid_out(self, at: int, value: torch.Tensor) -> torch.Tensor:
        like, device = self.replica.layouts[at], self.replica.device
        fits = (value.device, value.dtype, value.stride()) == (device, like.dtype, like.stride())
        return value if fits else torch.empty_like(like, device=device).copy_(value)

    def drop(self, at: int) -> None:
        parameter = self.replica.parameters[at]
        for optimizer in self.replica.optimizers:
            optimizer.state.pop(parameter, None)
        if self.mode == "weights":
            with plain_tensors():
                had_gradient, parameter.grad = parameter.grad is not None, None
                parameter.data = self.placeholder(at)
                if had_gradient:
                    parameter.grad = self.mark_gradient(self.placeholder(at), at)
        self.held.discard(at)

    def placeholder(self, at: int) -> torch.Tensor:
        return placeholder_for(self.replica.layouts[at], self.replica.device)

    def choose_owners(self, leaving: Iterable[int] = ()) -> None:
        """Within an attempt."""
        shares, self.rank = self.session.shares(1)
        self.ranks = len(shares)
        self.owners = assign_owners(self.costs(), sorted(set(range(self.ranks)) - set(leaving)))

    def costs(self) -> list[int]:
        """A trained parameter also has a gradient and, usually, two moments."""
        trained = 4 if self.mode == "weights" else 64
        return [
            self.replica.layouts[at].nbytes * (trained if self.replica.trained_at_first[at] else 1)
            for at in self.places
        ]

    def are_settled(self) -> None:
        """Every rank has what `owners` says."""
        self._membership = self.session.membership

    def settle(self, leaving: Iterable[int] = ()) -> None:
        """First thing in an attempt. If the ranks have changed, it shares the shards out anew."""
        if self._membership == self.session.membership and not leaving:
            return
        self._membership = None
        self.before_change()
        holdings = self.tell("sharing out the shards", sorted(self.held))
        holders = {at: rank for rank, theirs in enumerate(holdings) for at in theirs}
        if len(holders) < len(self.places):
            self.session.start_again(LOST)
        self.choose_owners(leaving)
        for at, owner in enumerate(self.owners):
            if at in holdings[owner]:
                continue
            if self.rank == holders[at]:
                self.send(
                    owner, to_bytes(self.part(at, self.mode == "weights"), self.replica.names[at])
                )
            elif self.rank == owner:
                self.install(at, from_bytes(self.receive(holders[at])))
        self.tell("sharing out the shards", None)  # Nothing is dropped until all have arrived.
        for at in [at for at in self.held if self.owners[at] != self.rank]:
            self.drop(at)
        self.are_settled()

    def tell(self, activity: str, own: Any) -> list[Any]:
        """Each rank's plain value."""
        return list(map(json.loads, self.session.gather(activity, [], json.dumps(own).encode())[1]))

    def send(self, peer: int, content: bytes) -> None:
        size = torch.tensor([len(content)])
        values = torch.frombuffer(bytearray(content or b" "), dtype=torch.uint8)[: len(content)]
        self.session.exchange([(peer, to_dlpack(size)), (peer, to_dlpack(values))], [])

    def receive(self, peer: int) -> bytes:
        size = torch.zeros(1, dtype=torch.int64)
        self.session.exchange([], [(peer, to_dlpack(size))])
        values = np.empty(int(size), np.uint8)
        self.session.exchange([], [(peer, to_dlpack(torch.from_numpy(values)))])
        return values.tobytes()

    def fetch(self, at: int, own: torch.Tensor, everywhere: bool = True) -> torch.Tensor:
        """Within an attempt, the owner's `own` on every rank, or else on the first."""
        owner, ranks = self.owners[at], range(self.ranks if everywhere else 1)
        if self.rank == owner:
            on_host = self.laid_out(at, own).cpu()
            self.session.exchange(
                [(each, to_dlpack(on_host)) for each in ranks if each != owner], []
            )
        elif self.rank in ranks:
            own = torch.empty_like(self.replica.layouts[at], device="cpu")
            self.session.exchange([], [(owner, to_dlpack(own))])
        return own.to(self.replica.device) if everywhere else own
