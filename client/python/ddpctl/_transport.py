"""Moves tensors among the ranks of one generation, on a thread that works beside the script's."""

import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from ddpctl import _core

JOIN_SECONDS = 3  # A thread may wait for a frozen peer for hours.
T = TypeVar("T")
Shares = list[tuple[int, int]]  # By rank, its run of micro-batches.
Transfers = list[tuple[int, torch.Tensor]]  # Each with its peer.
# For each of a rank's subtrees, its sums. None stands for a sum that it lacks.
Roots = list[list[torch.Tensor | None]]


class Transport(ABC):
    """After an error it is of no more use. Peers are counted among the ranks that take part."""

    # Whether a sum gains from running during the backward pass.
    overlaps: bool

    def __init__(self, session: _core.Session, device: torch.device) -> None:
        self._session, self._device = session, device
        self._tasks: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]
        self._tasks = queue.SimpleQueue()
        self._is_serving = False
        self._threads: list[threading.Thread] = []

    @abstractmethod
    def exchange(self, sends: Transfers, receives: Transfers) -> None:
        """Within a task. Both ends must list the tensors between them in the same order."""

    @abstractmethod
    def start_sum(
        self, shares: Shares, roots: Roots, like: list[torch.Tensor], exact: bool
    ) -> Future[list[torch.Tensor]]:
        """Adds up all ranks' `roots`, which it uses up, in the job's tree. `like` has tensors of
        their shapes, strides and types. Unless `exact`, each rank brings one root."""

    @abstractmethod
    def announce(self, activity: str) -> None:
        """Before a call's first task, so that ranks in different calls get an error."""

    def sum(
        self,
        shares: Shares,
        roots: Roots,
        like: list[torch.Tensor],
        exact: bool,
        factors: list[float],
    ) -> list[torch.Tensor]:
        """As `start_sum`, at once and times `factors`."""
        started = self.start_sum(shares, roots, like, exact)
        sums = self.finish(started.result)
        torch._foreach_mul_(sums, factors)
        return sums

    def finish(self, last: Callable[[], T]) -> T:
        """Runs `last` after all tasks, and returns once their results can be used."""
        return self.result(self.submit(last))

    def abandon(self) -> None:
        """After an error in the script's thread. It returns once no task uses the session."""
        self.finish(lambda: None)

    def gather(self, activity: str, own: bytes) -> list[bytes]:
        """Within a task, each rank's bytes."""
        return self._session.gather(activity, [], own)[1]

    def lend(self, tensor: torch.Tensor) -> torch.Tensor:
        """Declares that tasks use a tensor that the script's thread made."""
        return tensor

    def claim(self, future: Future[dict[int, torch.Tensor]]) -> dict[int, torch.Tensor]:
        """The tensors that a task made, for the script's thread."""
        return self.result(future)

    def result(self, future: Future[T]) -> T:
        return future.result()

    def submit(self, task: Callable[[], T]) -> Future[T]:
        if not self._is_serving:
            self._is_serving = True
            self._start_thread(self._serve)
        self._tasks.put((task, future := Future[T]()))
        return future

    def close(self) -> None:
        self._tasks.put(None)

    def join(self) -> None:
        """After `close`. A thread that leaves native code while Python exits aborts the process."""
        for each in self._threads:
            each.join(JOIN_SECONDS)

    def _start_thread(self, target: Callable[[], None]) -> None:
        self._threads.append(thread := threading.Thread(target=target, name="ddpctl", daemon=True))
        thread.start()

    def _serve(self) -> None:
        failure = None
        for task, future in iter(self._tasks.get, None):
            try:
                if failure is None:
                    future.set_result(task())
            except Exception as error:
                failure = error
            if failure is not None:
                future.set_exception(failure)
            del task, future  # They hold tensors.


class HostTransport(Transport):
    """The job's own shared memory and TCP. Tensors on a GPU go through the host."""

    def __init__(self, session: _core.Session, device: torch.device) -> None:
        super().__init__(session, device)
        # Within a host, the cores that would copy are those that compute.
        self.overlaps = not session.is_on_one_host and device.type == "cpu"

    def submit(self, task: Callable[[], T]) -> Future[T]:
        if self.overlaps:
            return super().submit(task)
        future = Future[T]()
        future.set_result(task())
        return future

    def announce(self, activity: str) -> None:
        self.submit(lambda: self._session.gather(activity, [], b""))

    def exchange(self, sends: Transfers, receives: Transfers) -> None:
        landings = [
            each if each.is_cpu else torch.empty_like(each, device="cpu") for _, each in receives
        ]
        self._session.exchange(
            [(peer, to_dlpack(each.cpu())) for peer, each in sends],
            [(peer, to_dlpack(each)) for (peer, _), each in zip(receives, landings, strict=True)],
        )
        for (_, each), landing in zip(receives, landings, strict=True):
            if landing is not each:
                each.copy_(landing)

    def start_sum(
        self, shares: Shares, roots: Roots, like: list[torch.Tensor], exact: bool
    ) -> Future[list[torch.Tensor]]:
        return self.submit(lambda: self.sum(shares, roots, like, exact, [1.0] * len(like)))

    def sum(
        self,
        shares: Shares,
        roots: Roots,
        like: list[torch.Tensor],
        exact: bool,
        factors: list[float],
    ) -> list[torch.Tensor]:
        def on_host(own: torch.Tensor | None, pattern: torch.Tensor) -> torch.Tensor:
            # Adding -0.0 changes no number, not even the sign of a zero.
            return torch.full_like(pattern, -0.0, device="cpu") if own is None else own.cpu()

        sums = [list(map(on_host, root, like)) for root in roots]
        shares = shares if exact else [(rank, rank + 1) for rank in range(len(shares))]
        for dtype, add in (
            (torch.float32, self._session.all_reduce_floats),
            (torch.float64, self._session.all_reduce_doubles),
        ):
            if chosen := [at for at, each in enumerate(like) if each.dtype == dtype]:
                capsules = [[to_dlpack(root[at]) for at in chosen] for root in sums]
                add(shares, capsules, [factors[at] for at in chosen])
        return sums[0]
