"""A script's way through its loops, and how a rank that starts late finds its place in them."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

from ddpctl import _core
from ddpctl._order import Order
from ddpctl._random import Use, seed_all
from ddpctl._replica import Replica
from ddpctl._samples import Batch, Reader
from ddpctl._snapshot import pack, unpack
from ddpctl._tensors import digest_of
from ddpctl._warnings import warn

STEPS_BETWEEN_CHECKS = 256


@dataclass
class Position:
    loop: int = 0  # Counts the calls of `epochs` and `steps`.
    epoch: int = 0
    index: int = 0  # Of the epoch's next batch.
    step: int = 0
    at_batch: bool = False  # Otherwise it is at the end of that loop.


class Batches(Iterator[Batch]):
    """With a length, for progress bars."""

    def __init__(self, batches: Iterator[Batch], length: int) -> None:
        self._batches, self._length = batches, length

    def __next__(self) -> Batch:
        return next(self._batches)

    def __len__(self) -> int:
        return self._length


class TrainLoop:
    """A rank that gets a saved state runs the script from its top. It skips the loops that are
    over, acts alone until the state's batch, and loads the state once more there, which undoes
    whatever the script did on the way."""

    def __init__(
        self,
        replica: Replica,
        session: _core.Session,
        order: Order,
        reader: Reader,
        fingerprint: str,
    ) -> None:
        self._replica, self._session = replica, session
        self._order, self._reader, self._fingerprint = order, reader, fingerprint
        self.at = Position()
        self.last_step = 0  # Of the present loop.
        self.batch: Batch | None = None
        self.carries_gradients = False  # From one batch to the next.
        self.has_loss = False  # Whether the step has had a backward pass.
        self.checkpoint_is_due = False  # At the next batch. All ranks agree on it.
        self._best_step: int | None = None  # That with the lowest validation loss.
        self._best_loss = math.inf
        self._saved: dict[str, Any] | None = None
        self._loops = 0
        self._calls = 0  # Within the step.
        self._in_epoch = False
        self._unused = False  # Whether the loop was left before its batch had a backward pass.

    @property
    def repeats(self) -> bool:
        """Whether the script is on its way to a place that the job has passed."""
        if self._saved is None:
            return not self._session.entered
        return bool(self._saved["at"]["at_batch"] or self._saved["at"]["loop"] > self._loops)

    def enter(self) -> None:
        session = self._session
        if session.entered:
            return
        state = unpack(*session.enter(self._snapshot))
        if state["fingerprint"] != self._fingerprint:
            session.mixed_history = True
        self._order.follow(state.get("seed"))
        self._reader.seed = self._order.seed
        for text in state.get("warnings", []):
            session.add_warning(text)
        session.set_alone(state["at"]["step"] > 0)
        if state["at"]["step"] > 0:
            self._saved = state
        else:
            self._load(state, complete=False)
        self.reseed()

    def _snapshot(self) -> tuple[int, str, bytes]:
        # Before the second step it is not known whether the script clears its gradients.
        with_gradients = self.carries_gradients or self.at.step < 2
        state = {
            "at": asdict(self.at),
            "calls": self._calls,
            "carries_gradients": self.carries_gradients,
            "fingerprint": "" if self._session.mixed_history else self._fingerprint,
            "history": self._session.history(),
            "seed": self._order.seed,
            "warnings": self._session.warnings,
            "best": [self._best_step, self._best_loss],
            **self._replica.state(with_gradients),
        }
        self._tell_problems()
        return self.at.step, *pack(state)

    def _tell_problems(self) -> None:
        problems = self._replica.companions.problems
        while problems:
            warn(self._session, problems.pop(0), on_every_rank=False)

    def _load(self, state: dict[str, Any], complete: bool) -> None:
        """Uses `state` up: an optimizer adopts the tensors that it is given."""
        self._replica.load(state, complete)
        self._tell_problems()
        self._session.load_history(state["history"])
        self.at, self.carries_gradients = Position(**state["at"]), state["carries_gradients"]
        self._calls, self.checkpoint_is_due = state["calls"], False
        self._best_step, self._best_loss = state.get("best", [None, math.inf])

    def validated(self, loss: float) -> None:
        """The best weights so far get a checkpoint, which stays until better ones come."""
        if self.at.step > 0 and not self.repeats and loss < self._best_loss:
            self._best_step, self._best_loss = self.at.step, loss
            self.checkpoint_is_due = True

    def next_call(self) -> tuple[int, int]:
        """A place for the keys of one call's random numbers."""
        self._calls += 1
        return self.at.step, self._calls

    def reseed(self) -> None:
        """What the script draws between calls must not depend on this rank's share of them."""
        seed_all(self._order.seed, Use.SCRIPT, self.at.step, self._calls)

    def epochs(self, count: int) -> Iterator[int]:
        length = self._order.steps_per_epoch
        if not self._begin_loop(lambda at: at.step + (count - at.epoch) * length - at.index):
            return
        while self.at.epoch < count:
            self._in_epoch = True
            seed_all(self._order.seed, Use.EPOCH, self.at.epoch)
            yield self.at.epoch
            self.at.epoch, self.at.index, self._unused = self.at.epoch + 1, 0, False
        self._end_loop()

    def batches(self) -> "Batches":
        if not self._in_epoch:
            raise _core.Error(
                "job.batches() comes once in each round of `for epoch in job.epochs(n)`. Use that "
                "in place of range(n), so that a worker that joins finds its epoch."
            )
        left = self._order.steps_per_epoch - self.at.index + self._unused
        return Batches(self._rest_of_epoch(), left)

    def _rest_of_epoch(self) -> Iterator[Batch]:
        self._in_epoch = False
        while self._unused or self.at.index < self._order.steps_per_epoch:
            yield self._next_batch()

    def steps(self, count: int) -> Iterator[Batch]:
        if not self._begin_loop(lambda _: count):
            return
        while self.at.step - self._unused < count:
            self._leave_finished_epoch()
            yield self._next_batch()
        self._end_loop()

    def _leave_finished_epoch(self) -> None:
        if self.at.index == self._order.steps_per_epoch and not self._unused:
            self.at.epoch, self.at.index = self.at.epoch + 1, 0

    def _begin_loop(self, last_step: Callable[[Position], int]) -> bool:
        """Returns whether the loop is still to be run."""
        self._replica.check_schedulers()
        self.enter()
        self._loops += 1
        self._unused = self.batch is not None and not self.has_loss
        resumes = self._saved is not None and self._saved["at"]["loop"] == self._loops
        if self._saved is not None and self._saved["at"]["loop"] > self._loops:
            return False
        if self._saved is not None and resumes:
            self._load(copy.deepcopy(self._saved), complete=not self._saved["at"]["at_batch"])
        self._leave_finished_epoch()
        self.at.loop = self._loops
        if resumes and last_step(self.at) < self.at.step + self.at.at_batch:
            raise _core.Error(
                f"the checkpoint has {self.at.step} steps, and the loop asks for no more than "
                f"{max(last_step(self.at), 0)}. Raise its epochs or steps."
            )
        self.last_step = max(last_step(self.at), self.at.step)
        self._session.begin_loop(self.last_step)
        return True

    def _end_loop(self) -> None:
        self._in_epoch, self.batch, self.at.at_batch = False, None, False
        if self._saved is None and self.at.step > 0 and self._session.has_output:
            self.compare_replicas("the end of a loop")
            self._save_checkpoint()
        self.reseed()

    def _next_batch(self) -> Batch:
        if self._unused and self.batch is not None:
            self._unused, self._calls = False, 0
            self.reseed()
            return self.batch
        saved, self._saved = self._saved, None
        self._session.set_alone(False)
        self.at.at_batch = True
        if saved is None:
            self._between_steps()
        elif saved["at"]["at_batch"]:
            self._load(saved, complete=True)
        at = self.at
        self.batch = Batch(at.epoch, at.index, self._order.samples(at.epoch, at.index))
        at.index, at.step, self._calls = at.index + 1, at.step + 1, 0
        self.has_loss = False
        self._session.begin_step(at.step, at.epoch + 1, len(self.batch))
        self.reseed()
        return self.batch

    def _between_steps(self) -> None:
        session, step = self._session, self.at.step
        saves = session.has_output and (
            self.checkpoint_is_due or session.checkpoint_is_due_at(step)
        )
        # A checkpoint is where the ranks go back to if they come to differ, so it must be sound.
        if saves or step.bit_count() == 1 or step % STEPS_BETWEEN_CHECKS == 0:
            self.compare_replicas("a new batch")
        if step == 0:
            self._snapshot()  # What cannot be stored should be refused before the work is done.
            return
        session.admit(self._snapshot)
        if saves or session.leaving:
            self._save_checkpoint()
        if session.leaving:
            if not session.has_output:
                session.print_warning(
                    "the job has no output to keep a checkpoint in, so it will start over"
                )
            session.leave()

    def _save_checkpoint(self) -> None:
        self.checkpoint_is_due = False
        self._session.save_checkpoint(self._snapshot, self._best_step)

    def compare_replicas(self, activity: str) -> None:
        def digests() -> list[tuple[str, str]]:
            tensors = self._replica.tensors().items()
            return [(name, digest_of([("", each)])[:16]) for name, each in tensors]

        try:
            self._session.check_replicas(activity, digests)
        except _core.Error:
            if self._replica.written:  # The likely cause.
                raise _core.Error(self._replica.written) from None
            raise

    def reach_the_end(self) -> None:
        """The script is over, so this rank must be with the others whatever it has skipped."""
        self.enter()
        if self._saved is not None and self.repeats:
            self._load(self._saved, complete=True)
        self._saved = None
        self._session.set_alone(False)
