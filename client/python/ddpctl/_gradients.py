"""A batch's gradient: micro-batches, added up in the job's fixed tree."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from ddpctl import _core
from ddpctl._combined import Combine, Combined, backward_into, combine_features, gather_outputs
from ddpctl._leaf import Leaves, Sums, backward
from ddpctl._outcome import WeightedMetrics, means_of, parts_of, weighted
from ddpctl._references import name_of
from ddpctl._replica import Replica
from ddpctl._samples import Feed
from ddpctl._tensors import digest_of, tensors_in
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


@dataclass
class Result:
    sums: Sums
    means: dict[str, float]
    checkpoint_is_due: bool
    combined: Combined | None
    news: list[bytes]


class Gradients:
    def __init__(
        self, replica: Replica, session: _core.Session, feed: Feed, warnings: Warnings
    ) -> None:
        self._replica, self._session, self._feed = replica, session, feed
        self._parameters, self._warnings = replica.parameters, warnings
        self._loading = 0.0
        self._waiting = 0.0  # For the others, in the previous call.
        self._work_end = 0.0

    def compute(self, work: Work, inspect: Callable[[Leaves, Sums], None]) -> Result:
        """Adds the batch's gradient to `.grad`, as `backward` does, and updates the buffers. Just
        before that, `inspect` may run the function again."""
        earlier = [parameter.grad for parameter in self._parameters]
        leaves = Leaves(self._replica)
        try:
            for parameter in self._parameters:
                parameter.grad = None
            result = self._session.commit(lambda: self._attempt(work, leaves))
            self._waiting = time.perf_counter() - self._work_end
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

    def _attempt(self, work: Work, leaves: Leaves) -> Result:
        shares, place = self._session.shares(len(work.sizes))
        starts, watch = self._feed.starts, self._replica.watch_parameters(work.audit and work.exact)
        start, self._loading = time.perf_counter(), 0.0
        combined = None
        foreign = self._foreign_micro_batch(work, shares[place])
        if work.combine is not None:
            features = [self._features(work, leaves, number) for number in range(*shares[place])]
            pause = time.perf_counter()
            features = gather_outputs(self._session, "job.backward with combine", features)
            if foreign is not None:
                own = self._features(replace(work, load=work.borrow), leaves, foreign)
                self._compare(work, *(_digest(each) for each in (own, features[foreign])))
            work.seed(len(work.sizes))
            combined = combine_features(
                features, work.combine, leaves, self._replica.device, work.scale
            )
            start += time.perf_counter() - pause
        roots, metrics = self._compute_share(work, leaves, shares[place], combined)
        redone = None
        if foreign is not None and combined is None:
            redone, _ = self._leaf(replace(work, load=work.borrow), leaves, foreign, None)
        if (written := watch()) is not None:
            self._on_parameter_written(written)
        self._work_end = time.perf_counter()

        # A bit for each tensor that has a sum, and behind those, one for each sparse gradient.
        tensors = len(self._parameters) + len(self._replica.buffers)
        used = sum(1 << at for at in set().union(*roots) | {tensors + at for at in leaves.sparse})
        metrics, all_used, news, checkpoint_is_due = self._session.gather_backward(
            metrics,
            used.to_bytes((used.bit_length() + 7) // 8, "little"),
            self._warnings.news(),
            (self._work_end - start - self._loading, self._loading, self._waiting),
            sum(work.sizes[slice(*shares[place])]),
            work.audit or self._feed.starts != starts,
        )
        if foreign is not None and redone is not None:
            self._compare(work, *(repr(each[1]["loss"]) for each in (redone, metrics[foreign])))
        for theirs in all_used:
            used |= int.from_bytes(theirs, "little")
        bits = [at for at in range(used.bit_length()) if used >> at & 1]
        leaves.sparse = {at - tensors for at in bits if at >= tensors}
        count, samples = 1 if combined else sum(count for count, _ in metrics), sum(work.sizes)
        factors = {
            at: 1 / (count if at < len(self._parameters) else samples)
            for at in bits
            if at < tensors
        }
        sums = self._sum_across_ranks(roots or [{}], shares, factors, leaves)
        means = combined.means if combined else means_of(metrics)
        return Result(sums, means, checkpoint_is_due, combined, news)

    def _foreign_micro_batch(self, work: Work, share: tuple[int, int]) -> int | None:
        """One of another rank's. By doing it too, this rank proves that it does the same."""
        if not (work.audit and work.exact) or self._session.mixed_history:
            return None
        return next((at for at in range(len(work.sizes)) if at not in range(*share)), None)

    def _compare(self, work: Work, own: str, theirs: str) -> None:
        if own != theirs and not self._session.mixed_history:
            self._warnings.spread(
                f"{name_of(work.function)} gives two ranks different results for one micro-batch. "
                "It or the data depends on something that is each process's own, such as a value "
                "that changes during training. Give that to job.track.",
                inexact=True,
            )

    def _compute_share(
        self, work: Work, leaves: Leaves, share: tuple[int, int], combined: Combined | None
    ) -> tuple[list[Sums], list[WeightedMetrics]]:
        """The sums of the largest subtrees within the share, and each micro-batch's results."""
        roots: list[Sums] = []
        metrics: list[WeightedMetrics] = []
        for number, folds in enumerate(_core.folds(share, len(work.sizes)), share[0]):
            own, sums = self._leaf(work, leaves, number, combined)
            if work.audit and work.exact and not metrics:
                self._check_equal(work, (own, sums), self._leaf(work, leaves, number, combined))
            for _ in range(folds):
                sums = _add(roots.pop(), sums)
            roots.append(sums)
            metrics.append(own)
        return roots, metrics

    def _check_equal(self, work: Work, *runs: tuple[WeightedMetrics, Sums]) -> None:
        outlines = {
            digest_of((f"{at} {own[0]}", each) for at, each in sums.items()) for own, sums in runs
        }
        if len(outlines) == 1:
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

    def _leaf(
        self, work: Work, leaves: Leaves, number: int, combined: Combined | None
    ) -> tuple[WeightedMetrics, Sums]:
        outcome, size = self._run(work, number), work.sizes[number]
        count, values = (size, {}) if combined else parts_of(outcome, size)
        try:
            if combined:
                backward_into(outcome, combined.upstream[number])
            else:
                backward(values.get("loss"), count, work.scale)
        except RuntimeError as error:
            if "through the graph a second time" not in str(error):
                raise
            raise _core.Error(
                "the function uses a tensor that the model computed outside of it, but it runs "
                "once for each micro-batch. Move that forward pass into the function, or detach "
                "its result."
            ) from error
        return weighted(count, values), leaves.take_gradients() | leaves.take_changes(size)

    def _on_parameter_written(self, name: str) -> None:
        self._replica.written = (
            f"the forward pass writes to the parameter {name}, as Embedding(max_norm=...) and "
            "data-dependent initialisation do. Each worker may write other values. Do that "
            "outside the loss function: before creating the job, or after optimizer.step()."
        )
        self._warnings.give(self._replica.written, inexact=True)

    def _sum_across_ranks(
        self,
        roots: list[Sums],
        shares: list[tuple[int, int]],
        factors: dict[int, float],
        leaves: Leaves,
    ) -> Sums:
        if len(shares) == 1:
            if factors:
                torch._foreach_mul_([roots[0][at] for at in factors], list(factors.values()))
            return roots[0]
        roots = [
            {at: sums[at].cpu() if at in sums else leaves.nothing(at) for at in factors}
            for sums in roots
        ]
        session = self._session
        for dtype, add in (
            (torch.float32, session.all_reduce_floats),
            (torch.float64, session.all_reduce_doubles),
        ):
            if chosen := [at for at in factors if roots[0][at].dtype == dtype]:
                capsules = [[to_dlpack(sums[at]) for at in chosen] for sums in roots]
                add(shares, capsules, [factors[at] for at in chosen])
        return roots[0]


def _digest(features: Any) -> str:
    return digest_of(("", each) for each in tensors_in(features))


def _add(left: Sums, right: Sums) -> Sums:
    if shared := [at for at in left if at in right]:
        torch._foreach_add_([left[at] for at in shared], [right[at] for at in shared])
    return right | left
