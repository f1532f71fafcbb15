"""Starts summing gradients across the ranks while the backward pass still runs."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import partial, reduce

import torch

from ddpctl._leaf import Leaves, Sums, add_sums
from ddpctl._transport import Roots, Shares, T, Transport

# The last bucket cannot overlap, and each one costs a round trip.
USUAL_BUCKETS, SMALLEST_BYTES, LARGEST_BYTES = 16, 1 << 19, 1 << 25


def cut_into_buckets(sizes: dict[int, int]) -> list[list[int]]:
    """By their bytes. A backward pass usually reaches the last parameters first."""
    enough = min(max(sum(sizes.values()) // USUAL_BUCKETS, SMALLEST_BYTES), LARGEST_BYTES)
    buckets: list[list[int]] = []
    filled = enough
    for at in sorted(sizes, reverse=True):
        if filled >= enough:
            buckets.append([])
            filled = 0
        buckets[-1].append(at)
        filled += sizes[at]
    return buckets


def take_roots(roots: list[Sums], places: list[int], exact: bool) -> Roots:
    """Moves those sums out of `roots`, into the form that a Transport takes."""
    taken = [{at: root.pop(at) for at in places if at in root} for root in roots] or [{}]
    return [list(map(root.get, places)) for root in (taken if exact else [reduce(add_sums, taken)])]


class Buckets:
    """For one attempt. All ranks start the same buckets in the same order."""

    def __init__(
        self,
        transport: Transport,
        leaves: Leaves,
        shares: Shares,
        buckets: list[list[int]],
        exact: bool,
    ) -> None:
        self._transport, self._leaves, self._shares, self._exact = transport, leaves, shares, exact
        self._waiting = deque(buckets)
        self._started: list[tuple[list[int], Future[list[torch.Tensor]]]] = []
        self.used: set[int] = set()  # Those that this rank had something to add to.
        self.sent: set[int] = set()
        transport.announce("job.backward")

    @contextmanager
    def during_last_leaf(
        self, parameters: list[torch.Tensor], roots: list[Sums], folds: int
    ) -> Iterator[None]:
        """That leaf joins the newest `folds` of the roots."""
        finished = set[int]()

        def on_gradient(at: int, _: torch.Tensor) -> None:
            finished.add(at)
            while self._waiting and finished.issuperset(self._waiting[0]):
                bucket = self._waiting[0]
                own = [{at: root.pop(at) for at in bucket if at in root} for root in roots]
                sums = self._leaves.take_gradients(bucket)
                for _fold in range(folds):
                    sums = add_sums(own.pop(), sums)
                self._start_next([*own, sums])

        with ExitStack() as hooks:
            for at in (at for bucket in self._waiting for at in bucket if at < len(parameters)):
                hook = parameters[at].register_post_accumulate_grad_hook(partial(on_gradient, at))  # type: ignore[no-untyped-call]
                hooks.callback(hook.remove)
            yield

    def start_the_rest(self, roots: list[Sums]) -> None:
        while self._waiting:
            self._start_next(roots)

    def _start_next(self, roots: list[Sums]) -> None:
        bucket = self._waiting.popleft()
        self.sent.update(bucket)
        self.used.update(at for at in bucket if any(at in root for root in roots))
        own, like = take_roots(roots, bucket, self._exact), list(map(self._leaves.like, bucket))
        self._started.append(
            (bucket, self._transport.start_sum(self._shares, own, like, self._exact))
        )

    def abandon(self) -> None:
        self._transport.abandon()

    def finish(self, read: Callable[[], T]) -> tuple[Sums, T]:
        """`read` runs behind the sums, so that one wait for the device serves both."""
        values = self._transport.finish(read)
        pairs = (zip(bucket, sums.result(), strict=True) for bucket, sums in self._started)
        return {at: each for bucket in pairs for at, each in bucket}, values
