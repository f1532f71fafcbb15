"""A batch's gradient, where each rank keeps only that of its own parameters.

The ranks take the micro-batches in turns, so that an owner gets the tree's leaves in their order
and holds only a few partial sums.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from ddpctl import _core
from ddpctl._combined import gather_outputs
from ddpctl._gradients import Attempt, Gradients, Result, Surprise, Work, outline_of
from ddpctl._leaf import Leaves, Sums, add_sums, narrowed
from ddpctl._order import from_turns
from ddpctl._outcome import Unread, means_of, number, parts_of, read_all
from ddpctl._sharded_tensor import ShardedWeights
from ddpctl._shards import Shards
from ddpctl._tensors import digest_of, plain_tensors


class Trees:
    """For each tensor, the partial sums of its leaves so far."""

    def __init__(self, leaves: int, ranks: int) -> None:
        self._folds, self._ranks = _core.folds((0, leaves), leaves), ranks
        self._first = 0  # The leaf that rank 0 has in this turn.
        self._stacks: dict[int, list[Sums]] = defaultdict(list)
        self._added: dict[int, int] = defaultdict(int)  # Leaves.
        self._early: dict[int, dict[int, torch.Tensor]] = defaultdict(dict)

    def add(self, at: int, rank: int, leaf: torch.Tensor) -> None:
        self._early[at][self._first + rank] = leaf
        self._catch_up(at, self._first)

    def end_turn(self) -> None:
        self._first = min(self._first + self._ranks, len(self._folds))
        for at in self._early:
            self._catch_up(at, self._first)

    def totals(self) -> Sums:
        return {at: stack[0][at] for at, stack in self._stacks.items()}

    def _catch_up(self, at: int, certain: int) -> None:
        """A leaf before `certain` that has not come never will."""
        stack, early = self._stacks[at], self._early[at]
        while (leaf := self._added[at]) < certain or leaf in early:
            sums = {at: early.pop(leaf)} if leaf in early else {}
            for _ in range(self._folds[leaf]):
                sums = add_sums(stack.pop(), sums)
            stack.append(sums)
            self._added[at] += 1


class ShardedGradients(Gradients):
    def __init__(self, shards: Shards, weights: ShardedWeights, *others: Any) -> None:
        super().__init__(*others)
        self._shards, self._weights = shards, weights
        self._on_gradient: Callable[[int, torch.Tensor], None] = lambda *_: None

    def compute(self, work: Work, inspect: Callable[[Leaves, Sums], None]) -> Result:
        if work.combine is not None:
            raise _core.Error('combine does not work with shard="weights". Use shard="optimizer".')
        leaves = Leaves(self._replica)
        result = self._session.commit(lambda: self._with_gradients_aside(work, leaves, inspect))
        self._waiting = time.perf_counter() - self._work_end
        self._warnings.hear(result.news)
        shards = self._shards
        with plain_tensors():
            for at in (at for at in shards.places if at in result.sums):
                parameter, total = self._parameters[at], result.sums.pop(at)
                if parameter.grad is None:
                    new = (
                        narrowed(total, parameter) if at in shards.held else shards.placeholder(at)
                    )
                    parameter.grad = shards.mark_gradient(new, at)
                elif at in shards.held:
                    shards.before_change()
                    parameter.grad.add_(narrowed(total, parameter))
        leaves.apply(result.sums, {})
        return result

    def sketch_gradients(
        self, loss: torch.Tensor, sketch: Callable[[torch.Tensor], torch.Tensor]
    ) -> list[torch.Tensor]:
        sketches = {}
        self._on_gradient = lambda at, each: sketches.update({at: sketch(each)})
        torch.autograd.backward(loss)
        for at in range(len(self._shards.places), len(self._parameters)):
            self._parameters[at].grad = None
        zeros = (torch.zeros(()).expand(each.shape) for each in self._replica.sum_layouts)
        return [sketches[at] if at in sketches else sketch(each) for at, each in enumerate(zeros)]

    def _with_gradients_aside(
        self, work: Work, leaves: Leaves, inspect: Callable[[Leaves, Sums], None]
    ) -> Result:
        self._shards.settle()  # The earlier gradients move with their parameters.
        with plain_tensors():
            earlier = [each.grad for each in self._parameters]
            for each in self._parameters:
                each.grad = None
        try:
            result = self._attempt_in_turns(work, leaves)
            work.conclude()
            with self._weights.lent("job.backward", lambda at: self._pass_on(leaves, at)):
                inspect(leaves, result.sums)
            return result
        finally:
            with suppress(_core.Error):
                leaves.take_buffers()
            with plain_tensors():
                for each, old in zip(self._parameters, earlier, strict=True):
                    each.grad = old

    def _pass_on(self, leaves: Leaves, at: int) -> None:
        with plain_tensors():
            sums = leaves.take_gradients([at])
        if at in leaves.sparse:
            raise _core.Error(
                f'{self._replica.names[at]} has a sparse gradient, which shard="weights" cannot '
                "keep. Set sparse=False."
            )
        if sums:
            self._on_gradient(at, sums[at])

    def _attempt_in_turns(self, work: Work, leaves: Leaves) -> Result:
        rank, ranks, count = self._shards.rank, self._shards.ranks, len(work.sizes)
        attempt = Attempt(work, leaves, [], rank)
        watch = self._replica.watch_parameters(work.audit and work.exact)
        start, self._loading = time.perf_counter(), 0.0
        trees, used = Trees(count, ranks), set[int]()
        unread: list[Unread] = []
        others: list[Sums] = []  # Of the buffers, and of the parameters that every rank has.
        for first in range(0, count, ranks):
            with self._weights.lent(
                "job.backward", lambda at: self._pass_on(leaves, at)
            ) as lending:
                lending.on_arrival = trees.add
                if first + rank < count:
                    own, sums = self._sending_leaf(attempt, first + rank, lending.send, used)
                    unread.append(own)
                    others.append(sums)
                if first == 0:
                    redone = self._redo_foreign(work, leaves)
            trees.end_turn()
        if (written := watch()) is not None:
            self._on_parameter_written(written)
        self._work_end = time.perf_counter()

        metrics, marks, news, checkpoint_is_due = self._session.gather_backward(
            read_all(unread, [])[0],
            self._pack_marks(Surprise(0), used.union(*others), set()),
            self._warnings.news(),
            (self._work_end - start - self._loading, self._loading, self._waiting),
            sum(work.sizes[rank::ranks]),
            True,  # These times must not move micro-batches.
        )
        metrics, (_, used, _) = from_turns(metrics, ranks), self._unpack_marks(marks)
        if redone is not None:
            self._compare(work, repr(redone[1]), repr(metrics[redone[0]][1]["loss"]))
        sums = trees.totals()
        if not used.issubset(self._shards.places):
            sums |= self._sum_everywhere(others, count)
        totals = sum(each for each, _ in metrics), sum(work.sizes)
        if sums:
            factors = [1 / totals[at >= len(self._parameters)] for at in sums]
            torch._foreach_mul_(list(sums.values()), factors)
        absent = {at: torch.empty(0) for at in used - sums.keys()}
        return Result(absent | sums, means_of(metrics), checkpoint_is_due, None, news)

    def _sending_leaf(
        self, attempt: Attempt, leaf: int, send: Callable[[int, torch.Tensor], None], used: set[int]
    ) -> tuple[Unread, Sums]:
        work, digests = attempt.work, list[Sums]()
        audits = work.audit and work.exact and leaf == attempt.place
        sent = set[int]()

        def note(at: int, gradient: torch.Tensor) -> None:
            digests[-1][at] = torch.tensor(list(digest_of([("", gradient)]).encode()))

        def pass_on(at: int, gradient: torch.Tensor) -> None:
            if at in sent:
                raise _core.Error(
                    f"{self._replica.names[at]} got two gradients in one micro-batch, which "
                    'shard="weights" cannot add exactly. Give checkpointing use_reentrant=False.'
                )
            sent.add(at)
            if audits:
                note(at, gradient)
            send(at, gradient)

        runs = []
        for self._on_gradient in [note] * audits + [pass_on]:
            digests.append({})
            own, sums = self._leaf(attempt, leaf)
            runs.append((own, digests[-1] | sums))
        if audits:
            self._check_equal(work, *(outline_of(*each) for each in runs))
        used |= sent
        return own, sums

    def _redo_foreign(self, work: Work, leaves: Leaves) -> tuple[int, float] | None:
        """Another rank's micro-batch, and its loss here."""
        foreign = int(self._shards.rank == 0)
        proves = work.audit and work.exact and not self._session.mixed_history
        if not proves or min(self._shards.ranks, len(work.sizes)) == 1:
            return None
        self._on_gradient = lambda *_: None  # The function may do its own backward pass.
        outcome = self._run(replace(work, load=work.borrow), foreign)
        leaves.take_gradients(range(len(self._shards.places), len(self._parameters)))
        leaves.take_buffers()
        return foreign, number(parts_of(outcome, work.sizes[foreign])[1]["loss"])

    def _sum_everywhere(self, own: list[Sums], count: int) -> Sums:
        all_sums = gather_outputs(self._session, "job.backward", own)
        trees = Trees(count, count)
        for leaf, sums in enumerate(from_turns(all_sums, self._shards.ranks)):
            for at, each in sums.items():
                trees.add(at, leaf, each)
        trees.end_turn()
        return trees.totals()
