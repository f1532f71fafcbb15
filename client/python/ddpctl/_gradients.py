"""A batch's gradient: micro-batches, added up in the job's fixed tree.

A function's first call waits for the device whenever it needs to know something. Later calls
assume that it does the same again, and check that at their one wait. If a guess was wrong on any
rank, all do the call again without it. So no guess changes a bit of the result.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from enum import IntFlag
from typing import Any

import torch

from ddpctl import _core
from ddpctl._buckets import Buckets, cut_into_buckets, take_roots
from ddpctl._combined import Combine, Combined, backward_into, combine_features, gather_outputs
from ddpctl._leaf import Leaves, Sums, add_sums, backward
from ddpctl._outcome import Unread, means_of, read_all, unread_parts_of
from ddpctl._references import code_of, name_of
from ddpctl._replica import Replica
from ddpctl._samples import Feed
from ddpctl._stopwatch import Stopwatch
from ddpctl._tensors import digest_of, tensors_in
from ddpctl._transport import Shares
from ddpctl._transports import Transports
from ddpctl._warnings import Warnings

TWO_GRADIENTS = (
    "the loss function gave two gradients for one micro-batch, so the result would "
    "depend on the workers. It must keep no state outside buffers, and draw only from "
    "the global generators of torch, numpy and random. Or pass exact=False."
)


@dataclass
class Work:
    function: Callable[[Any], Any]
    combine: Combine | None
    sizes: list[int]  # Of the micro-batches.
    load: Callable[[int], Any]
    borrow: Callable[[int], Any]  # As `load`, for one of another rank's share.
    seed: Callable[[int], None]  # The generators, for a micro-batch.
    scale: torch.Tensor | None
    exact: bool
    is_first_step: bool
    audit: bool  # Whether to look closely, as is done once for each function.
    differentiates: bool = False  # Whether the function does its own backward pass.
    conclude: Callable[[], None] = lambda: None  # Last in an attempt, so it may talk to all ranks.


@dataclass
class Result:
    sums: Sums
    means: dict[str, float]
    checkpoint_is_due: bool
    combined: Combined | None
    news: list[bytes]


class Surprise(IntFlag):
    ZERO_COUNT = 1
    OTHER_BUFFER = 2
    LATE_GRADIENT = 4  # A parameter got more, after its bucket had left.


SURPRISE_BITS = 3


@dataclass
class Habits:
    """What a function has done in its earlier calls. All ranks know the same."""

    used: set[int] = field(default_factory=set)
    surprises: Surprise = field(default_factory=lambda: Surprise(0))
    is_known: bool = False


@dataclass
class Attempt:
    work: Work
    leaves: Leaves
    shares: Shares
    place: int
    reads_counts: bool = True
    live_buffers: list[int] | None = None  # The only ones that are expected to change.
    flags: list[torch.Tensor] = field(default_factory=list)  # Whether another one has.
    combined: Combined | None = None
    buckets: Buckets | None = None

    @property
    def share(self) -> tuple[int, int]:
        return self.shares[self.place]


class Gradients:
    def __init__(
        self,
        replica: Replica,
        session: _core.Session,
        feed: Feed,
        warnings: Warnings,
        transports: Transports,
        in_tree: bool,
    ) -> None:
        """Unless `in_tree`, the ranks' sums are added in whatever order is fastest."""
        self._replica, self._session, self._feed = replica, session, feed
        self._parameters, self._warnings = replica.parameters, warnings
        self._transports, self._in_tree = transports, in_tree
        self._habits: dict[object, Habits] = defaultdict(Habits)
        self._membership: tuple[int, int] | None = None
        self._loading = 0.0
        self._waiting = 0.0  # For the others, in the previous call.
        self._work_end = 0.0

    def compute(self, work: Work, inspect: Callable[[Leaves, Sums], None]) -> Result:
        """Adds the batch's gradient to `.grad`, as `backward` does, and updates the buffers. Just
        before that, `inspect` may run the function again."""
        earlier = [parameter.grad for parameter in self._parameters]
        leaves = Leaves(self._replica)
        try:
            result = self._session.commit(lambda: self._until_unsurprised(work, leaves))
            self._waiting = max(time.perf_counter() - self._work_end, 0)
            self._warnings.hear(result.news)
            inspect(leaves, result.sums)
        except BaseException:  # After an interrupt, the batch may be done again.
            with suppress(_core.Error):
                leaves.take_buffers()
            raise
        finally:
            for parameter, old in zip(self._parameters, earlier, strict=True):
                parameter.grad = old
        if result.combined is not None:
            leaves.apply(result.combined.gradients, result.combined.buffers)
        leaves.apply(result.sums, {})
        return result

    def _until_unsurprised(self, work: Work, leaves: Leaves) -> Result:
        if self._membership != self._session.membership:  # A newcomer knows no habits.
            self._membership = self._session.membership
            self._habits.clear()
        habits = self._habits[code_of(work.function)]
        while True:
            for parameter in self._parameters:
                parameter.grad = None
            attempt = self._prepare(work, leaves, habits)
            try:
                if (result := self._attempt(attempt, habits)) is not None:
                    work.conclude()
                    return result
            except BaseException:
                if attempt.buckets is not None:  # Its thread may be using the session.
                    with suppress(_core.Error, _core.PeerLostError):
                        attempt.buckets.abandon()
                with suppress(_core.Error):
                    leaves.take_buffers()
                raise
            leaves.take_buffers()

    def _prepare(self, work: Work, leaves: Leaves, habits: Habits) -> Attempt:
        attempt = Attempt(work, leaves, *self._session.shares(len(work.sizes)))
        if habits.is_known and not work.is_first_step:
            attempt.reads_counts = Surprise.ZERO_COUNT in habits.surprises
            attempt.live_buffers = sorted(at for at in habits.used if at >= len(self._parameters))
        return attempt

    def _open_buckets(self, attempt: Attempt, habits: Habits) -> None:
        if attempt.live_buffers is None or len(attempt.shares) == 1:
            return
        if not (transport := self._transports.present()).overlaps:
            return
        sizes = {
            at: attempt.leaves.like(at).nbytes
            for at in habits.used
            if at < len(self._parameters) and self._parameters[at].requires_grad
        }
        buckets = cut_into_buckets(sizes) or [[]]
        buckets[-1] += attempt.live_buffers
        attempt.buckets = Buckets(
            transport,
            attempt.leaves,
            attempt.shares,
            [each for each in buckets if each],
            self._in_tree,
        )

    def _attempt(self, attempt: Attempt, habits: Habits) -> Result | None:
        """Returns nothing if a rank was surprised."""
        work, leaves = attempt.work, attempt.leaves
        starts, watch = self._feed.starts, self._replica.watch_parameters(work.audit and work.exact)
        stopwatch, self._loading = Stopwatch(self._replica.device), 0.0
        foreign = self._foreign_micro_batch(attempt)
        if work.combine is not None:
            attempt.combined = self._combine(attempt, work.combine, foreign, stopwatch)
        redone = None
        if foreign is not None and work.combine is None:  # First, so that its memory is free again.
            borrowing = replace(attempt, work=replace(work, load=work.borrow))
            (redone,), _ = read_all([self._leaf(borrowing, foreign)[0]], [])
        self._open_buckets(attempt, habits)
        roots, unread = self._compute_share(attempt, Surprise.LATE_GRADIENT not in habits.surprises)
        if (written := watch()) is not None:
            self._on_parameter_written(written)
        stopwatch.stop()

        used, surprises, sums = set[int]().union(*roots), Surprise(0), Sums()
        if (buckets := attempt.buckets) is None:
            metrics, flags = read_all(unread, attempt.flags)
        else:
            surprises |= Surprise.LATE_GRADIENT * bool(used & buckets.sent)
            buckets.start_the_rest(roots)
            sums, (metrics, flags) = buckets.finish(lambda: read_all(unread, attempt.flags))
            used, attempt.buckets = used | buckets.used, None
        surprises |= Surprise.OTHER_BUFFER * any(flags)
        surprises |= Surprise.ZERO_COUNT * (
            not attempt.reads_counts and any(count == 0 for count, _ in metrics)
        )
        seconds, self._work_end = stopwatch.read()

        metrics, marks, news, checkpoint_is_due = self._session.gather_backward(
            metrics,
            self._pack_marks(surprises, used, leaves.sparse),
            self._warnings.news(),
            (max(seconds - self._loading, 0), self._loading, self._waiting),
            sum(work.sizes[slice(*attempt.share)]),
            work.audit or not habits.is_known or self._feed.starts != starts,
        )
        surprises, used, leaves.sparse = self._unpack_marks(marks)
        habits.surprises |= surprises
        habits.is_known = Surprise.OTHER_BUFFER not in surprises
        if surprises:
            return None
        habits.used |= used
        if foreign is not None and redone is not None:
            self._compare(work, *(repr(each[1]["loss"]) for each in (redone, metrics[foreign])))

        count = 1 if attempt.combined else sum(count for count, _ in metrics)
        totals = count, sum(work.sizes)
        factors = {at: 1 / totals[at >= len(self._parameters)] for at in sorted(used)}
        means = attempt.combined.means if attempt.combined else means_of(metrics)
        sums = self._complete(attempt, sums, roots, factors)
        return Result(sums, means, checkpoint_is_due, attempt.combined, news)

    def _pack_marks(self, surprises: Surprise, used: set[int], sparse: set[int]) -> bytes:
        bits = [2 * at for at in used] + [2 * at + 1 for at in sparse]
        marks = sum(1 << bit for bit in bits) << SURPRISE_BITS | surprises.value
        return marks.to_bytes((marks.bit_length() + 7) // 8, "little")

    def _unpack_marks(self, all_marks: list[bytes]) -> tuple[Surprise, set[int], set[int]]:
        marks = 0
        for theirs in all_marks:
            marks |= int.from_bytes(theirs, "little")
        bits, surprises = divmod(marks, 1 << SURPRISE_BITS)
        digits = f"{bits:b}"[::-1]
        used, sparse = (
            {at for at, bit in enumerate(digits[first::2]) if bit == "1"} for first in (0, 1)
        )
        return Surprise(surprises), used, sparse

    def _complete(
        self, attempt: Attempt, sums: Sums, roots: list[Sums], factors: dict[int, float]
    ) -> Sums:
        """Sums what no bucket has taken, and multiplies all by their factors."""
        if len(attempt.shares) == 1:
            sums = roots[0]
        sums = {at: sums[at] for at in factors if at in sums}
        if sums:
            torch._foreach_mul_(list(sums.values()), [factors[at] for at in sums])
        if rest := [at for at in factors if at not in sums]:
            totals = self._transports.present().sum(
                attempt.shares,
                take_roots(roots, rest, self._in_tree),
                list(map(attempt.leaves.like, rest)),
                self._in_tree,
                [factors[at] for at in rest],
            )
            sums |= zip(rest, totals, strict=True)
        return sums

    def _combine(
        self, attempt: Attempt, combine: Combine, foreign: int | None, stopwatch: Stopwatch
    ) -> Combined:
        work, leaves = attempt.work, attempt.leaves
        features = [self._features(work, leaves, number) for number in range(*attempt.share)]
        with stopwatch.paused():
            features = gather_outputs(self._session, "job.backward with combine", features)
        if foreign is not None:
            own = self._features(replace(work, load=work.borrow), leaves, foreign)
            self._compare(work, *(_digest(each) for each in (own, features[foreign])))
        work.seed(len(work.sizes))
        return combine_features(features, combine, leaves, self._replica.device, work.scale)

    def _foreign_micro_batch(self, attempt: Attempt) -> int | None:
        """One of another rank's. By doing it too, this rank proves that it does the same."""
        work = attempt.work
        if not (work.audit and work.exact) or self._session.mixed_history:
            return None
        return next((at for at in range(len(work.sizes)) if at not in range(*attempt.share)), None)

    def _compare(self, work: Work, own: str, theirs: str) -> None:
        if own != theirs and not self._session.mixed_history:
            self._warnings.spread(
                f"{name_of(work.function)} gives two ranks different results for one micro-batch. "
                "It or the data depends on something that is each process's own, such as a value "
                "that changes during training. Give that to job.track.",
                inexact=True,
            )

    def _compute_share(self, attempt: Attempt, overlaps: bool) -> tuple[list[Sums], list[Unread]]:
        """The sums of the largest subtrees within the share, and each micro-batch's results."""
        work, (first, end) = attempt.work, attempt.share
        roots: list[Sums] = []
        unread: list[Unread] = []
        for number, folds in enumerate(_core.folds(attempt.share, len(work.sizes)), first):
            buckets = attempt.buckets if overlaps and number == end - 1 else None
            audits = work.audit and work.exact and number == first and attempt.live_buffers is None
            rehearsal = outline_of(*self._leaf(attempt, number)) if audits else None
            with (
                buckets.during_last_leaf(self._parameters, roots, folds)
                if buckets
                else nullcontext()
            ):
                own, sums = self._leaf(attempt, number)
            if rehearsal is not None:
                self._check_equal(work, rehearsal, outline_of(own, sums))
            for _ in range(folds):
                sums = add_sums(roots.pop(), sums)
            roots.append(sums)
            unread.append(own)
        return roots, unread

    def _check_equal(self, work: Work, *outlines: str) -> None:
        if len(set(outlines)) == 1:
            return
        if work.is_first_step:
            raise _core.Error(TWO_GRADIENTS)
        self._warnings.spread(TWO_GRADIENTS, inexact=True)  # The steps so far should not be lost.

    def _run(self, work: Work, number: int) -> Any:
        self._session.check_generation()
        start = time.perf_counter()
        data = work.load(number)
        work.seed(number)
        self._loading += time.perf_counter() - start
        return work.function(data)

    def _features(self, work: Work, leaves: Leaves, number: int) -> Any:
        with torch.no_grad():
            features = self._run(work, number)
        leaves.take_buffers()
        return features

    def _leaf(self, attempt: Attempt, number: int) -> tuple[Unread, Sums]:
        work, leaves, combined = attempt.work, attempt.leaves, attempt.combined
        outcome, size = self._run(work, number), work.sizes[number]
        unread: Unread = (size, {})
        count, values = unread if combined else unread_parts_of(outcome, size, attempt.reads_counts)
        try:
            if combined:
                backward_into(outcome, combined.upstream[number])
            elif not work.differentiates:
                backward(values.get("loss"), count, work.scale)
        except RuntimeError as error:
            if "through the graph a second time" not in str(error):
                raise
            raise _core.Error(
                "the function uses a tensor that the model computed outside of it, but it runs "
                "once for each micro-batch. Move that forward pass into the function, or detach "
                "its result."
            ) from error
        if attempt.live_buffers is not None:
            attempt.flags += leaves.buffers.any_changed_but(attempt.live_buffers)
        sums = leaves.take_gradients() | leaves.take_changes(size, attempt.live_buffers)
        values = {name: _kept(each) for name, each in values.items()}
        return (_kept(count), values), sums

    def _on_parameter_written(self, name: str) -> None:
        self._replica.written = (
            f"the forward pass writes to the parameter {name}, as Embedding(max_norm=...) and "
            "data-dependent initialisation do. Each worker may write other values. Do that "
            "outside the loss function: before creating the job, or after optimizer.step()."
        )
        self._warnings.give(self._replica.written, inexact=True)


def outline_of(own: Unread, sums: Sums) -> str:
    return digest_of((f"{at} {own[0]}", each) for at, each in sums.items())


def _kept(value: Any) -> Any:
    """It is read later, and must neither change nor keep its graph until then."""
    return (
        value.detach().to(torch.float64, copy=True)
        if isinstance(value, torch.Tensor)
        else float(value)
    )


def _digest(features: Any) -> str:
    return digest_of(("", each) for each in tensors_in(features))
