"""A Transport on one of PyTorch's process groups: NCCL on GPUs, or Gloo.

The library only moves data, since the order of its own additions depends on the ranks.
"""

import json
import os
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from concurrent.futures import Future
from contextlib import contextmanager
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ddpctl import _core
from ddpctl._backend_links import send_and_receive
from ddpctl._transport import Roots, Shares, T, Transfers, Transport

# Heartbeats find dead peers. This must outlast any honest wait for a slow one.
PATIENCE = timedelta(hours=6)
POLL_SECONDS = 0.005  # For the generation's end.
# In values. Some kernels add in another order if a tensor is not aligned as a new one is.
ALIGNMENT = 64
dist: Any = torch.distributed


class TorchTransport(Transport):
    overlaps = True

    def __init__(self, session: _core.Session, device: torch.device) -> None:
        super().__init__(session, device)
        shares, self._rank = session.shares(1)
        self._size, self._generation = len(shares), session.generation()
        self._hosts = session.hosts
        self._stream: Any = None
        if device.type == "cuda":
            self._stream = torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]
        self._group: Any = None
        self._activity: str | None = None
        self._closed, self._using_session = threading.Event(), threading.Lock()
        self._is_abandoned = False
        self._ends = WeakKeyDictionary[Future[Any], Any]()  # For each task, an event behind it.
        address, listener = session.address, None
        if self._rank == 0:
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            listener = socket.create_server((address, 0), family=family)
        own = json.dumps(listener and listener.getsockname()[:2]).encode()
        host, port = json.loads(session.gather("connecting", [], own)[1][0])
        self.submit(lambda: self._connect(address, host, port, listener))
        # The script's thread may be stuck behind a kernel that waits for a dead peer.
        self._start_thread(self._abort_when_over)

    def _connect(self, address: str, host: str, port: int, listener: socket.socket | None) -> None:
        with self._peers():
            store = dist.TCPStore(
                host,
                port,
                is_master=listener is not None,
                wait_for_workers=False,
                master_listen_fd=listener and listener.detach(),
            )
            self._group = self._make_group(store, address)
            # NCCL connects in the first call, which all ranks must make.
            self._group.allreduce([torch.zeros(1, device=self._device)]).wait()

    def _make_group(self, store: Any, address: str) -> Any:
        kind: Any = dist.ProcessGroupGloo if self._stream is None else dist.ProcessGroupNCCL
        if self._stream is None:
            options = kind._Options()
            options._devices = [kind.create_device(hostname=address)]
        else:
            os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"  # Or a dead peer ends the process.
            options = kind.Options()
            options.config.blocking = 0  # So that it can be aborted while it connects.
        options._timeout = PATIENCE
        return kind(store, self._rank, self._size, options)

    def _abort_when_over(self) -> None:
        while not (self._closed.wait(10 * POLL_SECONDS) or self._generation.is_over):
            pass
        if self._group is not None:
            self._group.abort()

    def close(self) -> None:
        self._closed.set()
        super().close()

    @contextmanager
    def _peers(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise _core.PeerLostError(str(error).strip().splitlines()[0]) from error

    def announce(self, activity: str) -> None:
        self._activity = activity  # It has a way of its own, so it can wait until the rank does.

    def abandon(self) -> None:
        with self._using_session:  # A task may be stuck in the library, and wake much later.
            self._activity, self._is_abandoned = None, True

    def gather(self, activity: str, own: bytes) -> list[bytes]:
        with self._using_session:
            if self._is_abandoned or self._generation.is_over:
                raise _core.PeerLostError("the generation is over")
            return super().gather(activity, own)

    def claim(self, future: Future[dict[int, torch.Tensor]]) -> dict[int, torch.Tensor]:
        tensors = self.result(future)
        if self._stream is not None:
            own = torch.cuda.current_stream(self._device)
            own.wait_event(self._ends.pop(future))
            for each in tensors.values():
                each.record_stream(own)
        return tensors

    def submit(self, task: Callable[[], T]) -> Future[T]:
        if self._stream is None:
            return super().submit(task)
        inputs_are_ready = torch.cuda.current_stream(self._device).record_event()

        def on_own_stream() -> T:
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                self._stream.wait_event(inputs_are_ready)
                result = task()
                self._stream.record_event(end)
                return result

        end = torch.cuda.Event()  # type: ignore[no-untyped-call]
        self._ends[future := super().submit(on_own_stream)] = end
        return future

    def finish(self, last: Callable[[], T]) -> T:
        def to_the_end() -> T:
            result = last()
            if self._stream is not None:
                self._stream.synchronize()
            return result

        return super().finish(to_the_end)

    def result(self, future: Future[T]) -> T:
        activity, self._activity = self._activity, None
        if activity is not None:
            self._session.gather(activity, [], b"")
        while not (futures.wait([future], POLL_SECONDS).done or self._generation.is_over):
            pass
        # An abort lets kernels end with garbage. A rank that aborted never reaches the barrier, so
        # what its peers got from it is not committed either.
        if self._generation.is_over:
            raise _core.PeerLostError("the generation is over")
        return future.result()

    def exchange(self, sends: Transfers, receives: Transfers) -> None:
        with self._peers():
            send_and_receive(self._group, sends, receives, self._stream)

    def lend(self, tensor: torch.Tensor) -> torch.Tensor:
        """The allocator must not reuse it until this stream is done with it."""
        if self._stream is not None:
            tensor.record_stream(self._stream)
        return tensor

    def start_sum(
        self, shares: Shares, roots: Roots, like: list[torch.Tensor], exact: bool
    ) -> Future[list[torch.Tensor]]:
        sums: dict[int, torch.Tensor] = {}
        buckets = []
        for dtype in dict.fromkeys(each.dtype for each in like):
            chosen = [at for at, each in enumerate(like) if each.dtype == dtype]
            packed = [self._pack([(root[at], like[at]) for at in chosen]) for root in roots]
            buckets.append([flat for flat, _ in packed])
            sums |= zip(chosen, packed[0][1], strict=True)

        def add_up() -> list[torch.Tensor]:
            for flats in buckets:
                self._add_in_tree(shares, flats) if exact else self._add_anyhow(flats[0])
            return [sums[at] for at in range(len(like))]

        return self.submit(add_up)

    def _pack(
        self, parts: list[tuple[torch.Tensor | None, torch.Tensor]]
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        offsets = [0]
        for _, like in parts:
            offsets.append(offsets[-1] + -(-like.numel() // ALIGNMENT) * ALIGNMENT)
        flat = torch.empty(offsets[-1], dtype=parts[0][1].dtype, device=self._device)
        if any(own is None for own, _ in parts):
            flat.fill_(-0.0)  # Adding that changes no number, not even the sign of a zero.
        views = [
            flat.as_strided(like.shape, like.stride(), offset)
            for (_, like), offset in zip(parts, offsets, strict=False)
        ]
        present = {at: own for at, (own, _) in enumerate(parts) if own is not None}
        if present:
            torch._foreach_copy_([views[at] for at in present], list(present.values()))
        return self.lend(flat), views

    def _add_in_tree(self, shares: Shares, flats: list[torch.Tensor]) -> None:
        inbox_size, rounds = _core.plan_all_reduce(
            shares, self._rank, len(flats[0]), ALIGNMENT, self._hosts
        )
        buffers = [*flats, flats[0].new_empty(inbox_size)]  # The plan calls the inbox -1.

        def at(place: tuple[int, int], count: int) -> torch.Tensor:
            return buffers[place[0]][place[1] : place[1] + count]

        for sends, receives, adds in rounds:
            self.exchange(
                [(peer, at(place, count)) for peer, place, count in sends],
                [(peer, at(place, count)) for peer, place, count in receives],
            )
            for out, left, right, count in adds:
                torch.add(at(left, count), at(right, count), out=at(out, count))

    def _add_anyhow(self, flat: torch.Tensor) -> None:
        with self._peers():
            self._group.allreduce([flat]).wait()
