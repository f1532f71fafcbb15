"""A batch's gradient: micro-batches, added up in the job's fixed tree."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from ddpctl import _core
from ddpctl._outcome import Outcome, WeightedMetrics, means_of, parts_of, weighted
from ddpctl._replica import Replica
from ddpctl._samples import Feed
from ddpctl._tensors import digest_of

# By place among the parameters, and then the buffers. What no micro-batch touched is absent.
Sums = dict[int, torch.Tensor]


@dataclass
class Work:
    function: Callable[[Any], Outcome]
    sizes: list[int]  # Of the micro-batches.
    # Loads one, and seeds the generators for it.
    prepare: Callable[[int], Any]
    scale: torch.Tensor | None
    audit: bool


@dataclass
class Result:
    sums: Sums
    means: dict[str, float]
    checkpoint_is_due: bool


class Gradients:
    def __init__(self, replica: Replica, session: _core.Session, feed: Feed) -> None:
        self._replica, self._session, self._feed = replica, session, feed
        self._parameters = replica.parameters
        self._before: list[torch.Tensor] = []  # The buffers.
        self._loading = 0.0
        self._waiting = 0.0  # For the others, in the previous call.
        self._work_end = 0.0

    def compute(self, work: Work) -> Result:
        """Adds the batch's gradient to `.grad`, as `backward` does, and updates the buffers."""
        earlier = [parameter.grad for parameter in self._parameters]
        self._before = [getattr(*place).detach().clone() for place in self._replica.buffers]
        for parameter in self._parameters:
            parameter.grad = None
        result = self._session.commit(lambda: self._attempt(work))
        self._waiting = time.perf_counter() - self._work_end
        for at, (parameter, old) in enumerate(zip(self._parameters, earlier, strict=True)):
            new = result.sums.get(at)
            if new is not None:
                new = (torch.view_as_complex(new) if parameter.is_complex() else new).to(parameter)
            parameter.grad = old if new is None else new if old is None else old.add_(new)
        for at, place in enumerate(self._replica.buffers, len(self._parameters)):
            if (change := result.sums.get(at)) is not None:
                _add_to_buffer(getattr(*place).data, change)
        return result

    def _attempt(self, work: Work) -> Result:
        start, self._loading, starts = time.perf_counter(), 0.0, self._feed.starts
        shares, place = self._session.shares(len(work.sizes))
        roots, metrics = self._compute_share(work, shares[place])
        self._work_end = time.perf_counter()

        touched = sum(1 << at for at in set().union(*roots))
        metrics, all_touched, checkpoint_is_due = self._session.gather_backward(
            metrics,
            touched.to_bytes((touched.bit_length() + 7) // 8, "little"),
            (self._work_end - start - self._loading, self._loading, self._waiting),
            sum(work.sizes[slice(*shares[place])]),
            work.audit or self._feed.starts != starts,
        )
        for theirs in all_touched:
            touched |= int.from_bytes(theirs, "little")
        count, samples = sum(count for count, _ in metrics), sum(work.sizes)
        factors = {
            at: 1 / (count if at < len(self._parameters) else samples)
            for at in range(touched.bit_length())
            if touched >> at & 1
        }
        sums = self._sum_across_ranks(roots or [{}], shares, factors)
        return Result(sums, means_of(metrics), checkpoint_is_due)

    def _compute_share(
        self, work: Work, share: tuple[int, int]
    ) -> tuple[list[Sums], list[WeightedMetrics]]:
        """The sums of the largest subtrees within the share, and each micro-batch's results."""
        roots: list[Sums] = []
        metrics: list[WeightedMetrics] = []
        for number, folds in enumerate(_core.folds(share, len(work.sizes)), share[0]):
            self._session.check_generation()
            own, sums = self._leaf(work, number)
            if work.audit and not metrics:
                self._audit(work, number, own, sums)
            for _ in range(folds):
                sums = _add(roots.pop(), sums)
            roots.append(sums)
            metrics.append(own)
        return roots, metrics

    def _leaf(self, work: Work, number: int) -> tuple[WeightedMetrics, Sums]:
        start = time.perf_counter()
        data = work.prepare(number)
        self._loading += time.perf_counter() - start
        count, values = parts_of(work.function(data), work.sizes[number])
        loss = values.get("loss")
        if not isinstance(loss, torch.Tensor):
            raise _core.Error("the function returned no loss. Return it as a tensor, not .item().")
        if count and loss.requires_grad:
            loss = _widened(loss)
            weight = torch.full_like(loss, count)
            torch.autograd.backward(loss, weight if work.scale is None else weight * work.scale)
        elif count:
            raise _core.Error(
                "the loss depends on no parameter that is trained. Check for no_grad."
            )
        return weighted(count, values), self._take_gradients() | self._take_changes(
            work.sizes[number]
        )

    def _take_gradients(self) -> Sums:
        sums = {}
        for at, parameter in enumerate(self._parameters):
            gradient, parameter.grad = parameter.grad, None
            if gradient is None:
                continue
            if gradient.is_sparse:
                raise _core.Error(
                    f"{self._replica.names[at]} has a sparse gradient. Set sparse=False."
                )
            if gradient.stride() != parameter.stride():  # Ranks add up memory, not indices.
                gradient = torch.empty_like(parameter, requires_grad=False).copy_(gradient)
            sums[at] = _widened(gradient)
        return sums

    def _take_changes(self, samples: int) -> Sums:
        """Each micro-batch starts from the same buffers. Their changes count by its samples."""
        sums = {}
        places = zip(self._replica.buffers, self._before, strict=True)
        for at, ((owner, name), before) in enumerate(places, len(self._parameters)):
            now = getattr(owner, name).data
            if now.shape != before.shape:
                raise _core.Error(
                    f"the buffer {name} of a {type(owner).__name__} changed its shape. If "
                    "it is a cache, register it with persistent=False."
                )
            if not torch.equal(now, before):
                change = torch.where(now == before, 0, _as_inexact(now) - _as_inexact(before))
                sums[at] = _widened(change.contiguous().mul_(samples))
                now.copy_(before)
        return sums

    def _audit(self, work: Work, number: int, own: WeightedMetrics, sums: Sums) -> None:
        def outline(own: WeightedMetrics, sums: Sums) -> str:
            return digest_of((f"{at} {own[0]}", each) for at, each in sums.items())

        if outline(own, sums) != outline(*self._leaf(work, number)):
            raise _core.Error(
                "the loss function gave two gradients for one micro-batch, so the result would "
                "depend on the workers. It must keep no state outside buffers, and draw only from "
                "the global generators of torch, numpy and random. Or pass exact=False."
            )

    def _sum_across_ranks(
        self, roots: list[Sums], shares: list[tuple[int, int]], factors: dict[int, float]
    ) -> Sums:
        if len(shares) == 1:
            if factors:
                torch._foreach_mul_([roots[0][at] for at in factors], list(factors.values()))
            return roots[0]
        roots = [
            {at: sums[at].cpu() if at in sums else self._nothing(at) for at in factors}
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

    def _nothing(self, at: int) -> torch.Tensor:
        """Adding -0.0 changes no number, not even the sign of a zero."""
        if at < len(self._parameters):
            like = self._parameters[at].detach()
        else:
            like = _as_inexact(self._before[at - len(self._parameters)]).contiguous()
        return _widened(torch.empty_like(like, device="cpu")).fill_(-0.0)


def _add(left: Sums, right: Sums) -> Sums:
    if shared := [at for at in left if at in right]:
        torch._foreach_add_([left[at] for at in shared], [right[at] for at in shared])
    return right | left


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    """As float32 or float64, in which sums are made."""
    if tensor.dtype is torch.float32 or tensor.dtype is torch.float64:
        return tensor
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor.float()


def _as_inexact(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.is_floating_point() or tensor.is_complex() else tensor.double()


def _add_to_buffer(buffer: torch.Tensor, change: torch.Tensor) -> None:
    change = change.to(buffer.device)
    if buffer.is_complex():
        buffer += torch.view_as_complex(change)
    elif buffer.is_floating_point():
        buffer += change
    else:
        buffer.copy_((buffer + change).round())
