"""Brings a rank the blocks of weights that it needs, and takes its gradients to their owners.

It goes in rounds. Each rank says what it wants and what it brings, and all of that then travels.
A rank that is done goes on serving the others. So they need not use the same blocks, or the same
order, or have the same amount of work.
"""

import json
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch

from ddpctl import _core
from ddpctl._partition import blocks_of
from ddpctl._shards import Shards
from ddpctl._tensors import plain_tensors, storage_of
from ddpctl._transport import Transport
from ddpctl._transports import Transports

OnGradient = Callable[[int], None]  # Takes the place of a parameter whose `.grad` is complete.
OnArrival = Callable[
    [int, int, torch.Tensor], None
]  # Takes that place, the sender, and a gradient.
Tensors = dict[int, torch.Tensor]

ALIGNMENT = 64  # In bytes, as PyTorch's. Some kernels add in another order without it.
BLOCKS_IN_USE = 2  # Besides the one that is on its way.


class Lending:
    def __init__(self, shards: Shards, transports: Transports) -> None:
        self._shards, self._transports = shards, transports
        replica = shards.replica
        sizes = [replica.layouts[at].nbytes for at in shards.places]
        self._blocks = blocks_of(replica.names[: len(sizes)], sizes)
        self._block_of = {at: number for number, block in enumerate(self._blocks) for at in block}
        self._usual_bytes = sum(sizes) // len(self._blocks)
        self.is_open = False
        self.on_arrival: OnArrival = lambda *_: None  # It runs on the transport's thread.
        self._transport: Transport | None = None
        self._activity = ""
        self._present: list[int] = []  # Blocks, the most recently used last.
        self._storages: dict[int, int] = {}  # Of their parameters.
        self._coming: dict[int, Future[Tensors]] = {}
        self._outbox: Tensors = {}
        self._sending: Future[Tensors] | None = None
        # After two blocks, the one that came next the last time.
        self._recent: tuple[int, int] = (-1, -1)
        self._successors: dict[tuple[int, int], int] = {}

    @contextmanager
    def open(self, activity: str, on_gradient: OnGradient | None) -> Iterator[None]:
        shards = self._shards
        has_peers = shards.ranks > 1 and not shards.session.is_alone
        self._transport = self._transports.present() if has_peers else None
        self._activity, self._recent, self.is_open = activity, (-1, -1), True
        try:
            with ExitStack() as hooks:
                hooks.enter_context(
                    torch.autograd.graph.saved_tensors_hooks(self.pack, self.unpack)
                )
                if on_gradient is not None:
                    self._watch_gradients(on_gradient, hooks)
                yield
            if self._transport is not None:
                self._transport.finish(partial(self._serve_to_the_end, self._take_outbox()))
        except BaseException:
            if self._transport is not None:
                with suppress(_core.Error, _core.PeerLostError):
                    self._transport.abandon()
            raise
        finally:
            self.is_open, self._coming, self._outbox, self._sending = False, {}, {}, None
            self._give_back(keep=0)

    def _watch_gradients(self, on_gradient: OnGradient, hooks: ExitStack) -> None:
        with plain_tensors():
            for at in self._shards.places:
                parameter: Any = self._shards.replica.parameters[at]
                if parameter.requires_grad:
                    hook = parameter.register_post_accumulate_grad_hook(
                        lambda _, at=at: on_gradient(at)
                    )
                    hooks.callback(hook.remove)

    def require(self, places: list[int]) -> None:
        blocks = list(dict.fromkeys(self._block_of[at] for at in places))
        missing = [block for block in blocks if block not in self._present]
        self._present.sort(key=blocks.__contains__)
        for block in missing:
            self._give_back(keep=max(BLOCKS_IN_USE, len(blocks)) - 1)
            self._bring(block)

    def send(self, at: int, gradient: torch.Tensor) -> None:
        """It leaves with the next request, or once enough have gathered."""
        self._outbox[at] = gradient
        if self._transport is None:
            self.on_arrival(at, self._shards.rank, self._outbox.pop(at))
        elif sum(each.nbytes for each in self._outbox.values()) > 2 * self._usual_bytes:
            if self._sending is not None:  # A slow link must not let them pile up.
                self._transport.result(self._sending)
            self._sending = self._request([])

    def _bring(self, block: int) -> None:
        shards, transport = self._shards, self._transport
        self._successors[self._recent], self._recent = block, (self._recent[1], block)
        if transport is None:
            foreign = [at for at in self._blocks[block] if at not in shards.held]
            values = {at: torch.zeros_like(shards.placeholder(at)) for at in foreign}
        else:
            coming = self._coming.pop(block, None) or self._request(self._blocks[block])
            self._coming = {}
            following = self._successors.get(self._recent)
            if transport.overlaps and following is not None:
                self._coming[following] = self._request(self._blocks[following])
            values = transport.claim(coming)
        with plain_tensors():
            for at in self._blocks[block]:
                parameter = shards.replica.parameters[at]
                if at in values:
                    parameter.data = values[at]
                self._storages[storage_of(parameter.detach())] = at
        self._present.append(block)

    def _give_back(self, keep: int) -> None:
        shards = self._shards
        while len(self._present) > keep:
            block = self._blocks[self._present.pop(0)]
            self._storages = {key: at for key, at in self._storages.items() if at not in block}
            with plain_tensors():
                for at in (at for at in block if at not in shards.held):
                    shards.replica.parameters[at].data = shards.placeholder(at)

    def pack(self, tensor: torch.Tensor) -> Any:
        """The backward pass keeps only a note of which weights it needs."""
        with plain_tensors():
            kept = tensor.detach()
            at = self._storages.get(storage_of(kept) or -1)
            if hasattr(tensor, "is_gradient"):  # The parameter itself, which may be away by now.
                return tensor.at, None  # type: ignore[attr-defined]
            if at is not None and kept.dtype == self._shards.replica.layouts[at].dtype:
                return at, (kept.shape, kept.stride(), kept.storage_offset())
        return kept, kept._version

    def unpack(self, packed: Any) -> torch.Tensor:
        subject, detail = packed
        if not isinstance(subject, int):
            if subject._version != detail:  # Autograd leaves this check to the hooks.
                raise RuntimeError(
                    "a tensor that the backward pass needs was changed by an in-place operation"
                )
            return subject  # type: ignore[no-any-return]
        self.require([subject])
        with plain_tensors():
            whole = self._shards.replica.parameters[subject].detach()
        return whole if detail is None else whole.as_strided(*detail)

    def _take_outbox(self) -> Tensors:
        outbox, self._outbox = self._outbox, {}
        return outbox

    def _request(self, places: list[int]) -> Future[Tensors]:
        assert self._transport is not None
        wanted = [at for at in places if at not in self._shards.held]
        gradients = self._take_outbox()
        return self._transport.submit(lambda: self._round(wanted, gradients, is_done=False)[0])

    def _serve_to_the_end(self, gradients: Tensors) -> None:
        while not self._round([], gradients, is_done=True)[1]:
            pass

    def _round(self, wanted: list[int], gradients: Tensors, is_done: bool) -> tuple[Tensors, bool]:
        """Returns what it wanted, and whether all ranks are done. It empties `gradients`."""
        shards, transport = self._shards, self._transport
        assert transport is not None
        replica, owners, rank = shards.replica, shards.owners, shards.rank
        own = json.dumps([wanted, list(gradients), is_done]).encode()
        messages = list(map(json.loads, transport.gather(self._activity, own)))

        values = {at: _buffer_like(replica.layouts[at], replica.device) for at in wanted}
        arrivals = {(at, rank): gradients.pop(at) for at in list(gradients) if owners[at] == rank}
        sends, receives = [], [(owners[at], each) for at, each in values.items()]
        for peer, (their_wishes, their_gradients, _) in enumerate(messages):
            with plain_tensors():
                sends += [
                    (peer, replica.parameters[at].detach())
                    for at in their_wishes
                    if owners[at] == rank
                ]
            for at in (at for at in their_gradients if owners[at] == rank != peer):
                arrivals[at, peer] = _buffer_like(replica.sum_layouts[at], replica.device)
                receives.append((peer, arrivals[at, peer]))
        transport.exchange(
            [*sends, *((owners[at], each) for at, each in gradients.items())], receives
        )
        del receives
        gradients.clear()
        for key in sorted(arrivals):
            self.on_arrival(*key, transport.lend(arrivals.pop(key)))
        return values, all(done for _, _, done in messages)


def _buffer_like(like: torch.Tensor, device: torch.device) -> torch.Tensor:
    """glibc cannot reuse a freed block for an aligned request of the same size, which is how
    PyTorch asks. Buffers that come and go would then grow the heap by a third."""
    if device.type != "cpu" or like.numel() == 0:
        return torch.empty_like(like, device=device)
    block = np.empty(like.nbytes + ALIGNMENT, np.uint8)
    aligned = block[-block.ctypes.data % ALIGNMENT :][: like.nbytes]
    return torch.from_numpy(aligned).view(like.dtype).as_strided(like.shape, like.stride())
