"""A script's way through its loops, and how a rank that starts late finds its place in them."""

import copy
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ddpctl import _core
from ddpctl._command import Command
from ddpctl._continuity import Continuity
from ddpctl._order import Order
from ddpctl._random import Use, seed_all
from ddpctl._replica import Replica
from ddpctl._samples import Batch, Reader
from ddpctl._sharding import Sharding
from ddpctl._snapshot import check_storable, from_bytes, pack, to_bytes
from ddpctl._stream import Bookmark
from ddpctl._tensors import digest_of
from ddpctl._variables import Variables
from ddpctl._warnings import Warnings

STEPS_BETWEEN_CHECKS = 256
UNKNOWN = 1 << 62  # The last step of a loop over a stream's epochs.


@dataclass
class Position:
    loop: int = 0  # Counts the calls of `epochs` and `steps`.
    epoch: int = 0
    index: int = 0  # Of the epoch's next batch.
    step: int = 0
    at_batch: bool = False  # Otherwise it is at the end of that loop.


class Batches(Iterator[Batch]):
    """With a length, for progress bars."""

    def __init__(self, batches: Iterator[Batch], length: int | None) -> None:
        self._batches, self.length = batches, length

    def __next__(self) -> Batch:
        return next(self._batches)

    def __len__(self) -> int:
        if self.length is None:
            raise TypeError("the job's data set has no length.")
        return self.length

    def __bool__(self) -> bool:
        return self.length != 0


class TrainLoop:
    """A rank that gets a saved state runs the script from its top. It skips the loops that are
    over, acts alone until the state's batch, and loads the state once more there, which undoes
    whatever the script did on the way."""

    def __init__(
        self,
        replica: Replica,
        command: Command,
        session: _core.Session,
        order: Order,
        reader: Reader,
        fingerprint: str,
        warnings: Warnings,
        sharding: Sharding,
        exact: bool,
    ) -> None:
        self._replica, self._session = replica, session
        self._order, self._reader, self._fingerprint = order, reader, fingerprint
        self._command, self._number = command, command.number
        self._entered = False
        self._sharding = sharding
        is_later = command.number > 0 and not sharding.wishes.starts_apart
        self._origin = [command.previous_digest, replica.digest()] if is_later else None
        self.is_past = False  # Whether the others had finished this job when this rank joined.
        self._warnings, self._exact = warnings, exact
        self._variables = Variables(reader.sources(), replica.storages)
        self._continuity = Continuity(self._variables, warnings)
        self.checks_script = (
            True  # Unless the loop is a framework's, whose adapter keeps its state.
        )
        self.at = Position()
        self.last_step = 0  # Of the present loop.
        self.batch: Batch | None = None
        self.carries_gradients = False  # From one batch to the next.
        self._loss: float | None = None  # The sum over the step's backward passes.
        self.checkpoint_is_due = False  # At the next batch. All ranks agree on it.
        self._best_step: int | None = None  # That with the lowest validation loss.
        self._best_loss = math.inf
        self._saved: dict[str, Any] | None = None
        self._is_saved = False  # Whether the latest checkpoint is of this very place.
        self._loops = 0
        self._calls = 0  # Within the step.
        self._calls_in_loop = 0  # Those of them that came before the latest loop's end.
        self._in_epoch = False
        self._begun = False  # Whether the script's `for` has had a batch.
        self._unused = False  # Whether the loop was left before its batch had a backward pass.

    @property
    def repeats(self) -> bool:
        """Whether the script is on its way to a place that the job has passed."""
        if self._saved is None:
            return self.is_past or not self._entered
        return bool(self._saved["at"]["at_batch"] or self._saved["at"]["loop"] > self._loops)

    @property
    def has_loss(self) -> bool:
        """Whether the step has had a backward pass."""
        return self._loss is not None

    def add_loss(self, loss: float) -> None:
        self._loss = (self._loss or 0.0) + loss
        self._session.add_loss(loss)

    def settle(self) -> None:
        self._continuity.settle()

    def enter(self) -> None:
        session = self._session
        if self._entered:
            return
        first_without = "weights" if self._sharding.wishes.starts_apart else None
        state, self._entered = self._command.enter(lambda: self._snapshot(first_without)), True
        if state is None:
            self.is_past = True
            session.set_alone(True)
            return
        state = self._sharding.enter(state)
        if state["fingerprint"] != self._fingerprint:
            session.mixed_history = True
        self._order.follow(state.get("seed"))
        self._reader.seed = self._order.seed
        for text in state.get("warnings", []):
            session.add_warning(text)
        self._check_origin(state.get("origin"))
        session.set_alone(state["at"]["step"] > 0)
        if state["at"]["step"] > 0:
            self._saved = state
            if self._exact and session.leads and session.output and not session.mixed_history:
                metrics = Path(os.fsdecode(session.output)) / "metrics.jsonl"
                self._continuity.recall(metrics, bytes(state["history"]["lines"]))
        else:
            self._load(state, complete=False)
        self.reseed()

    def _check_origin(self, saved: list[str | None] | None) -> None:
        own, self._origin = self._origin, saved
        if own and saved and own[0] and all(a != b for a, b in zip(own, saved, strict=True)):
            self._warnings.spread(
                f"job {self._number + 1} goes on from a checkpoint that was written when the job "
                "before it had ended with other weights. If it starts from those, remove its "
                "folder."
            )

    @property
    def _keeps_gradients(self) -> bool:
        # Before the second step it is not known whether the script clears its gradients.
        return self.carries_gradients or self.at.step < 2

    def _snapshot(self, without: str | None = None, **more: Any) -> tuple[int, str, bytes]:
        return self.at.step, *pack(self._state(without) | more)

    def _state(self, without: str | None) -> dict[str, Any]:
        state = {
            "at": asdict(self.at),
            "calls": self._calls,
            "carries_gradients": self.carries_gradients,
            "fingerprint": "" if self._session.mixed_history else self._fingerprint,
            "history": self._session.history(),
            "seed": self._order.seed,
            "warnings": self._session.warnings,
            "variables": self._variables.state(),
            "begun": self._begun,
            "origin": self._origin,
            "best": [self._best_step, self._best_loss],
            **self._replica.state(self._keeps_gradients, without),
        }
        if self._order.stream and self.at.step > 0:
            state["stream"] = vars(self._order.stream.bookmark(self.at.epoch, self.at.index))
        self._tell_problems()
        return state

    def _tell_problems(self) -> None:
        problems = self._replica.companions.problems
        while problems:
            self._warnings.spread(problems.pop(0))

    def _load(self, state: dict[str, Any], complete: bool) -> None:
        """Uses `state` up: an optimizer adopts the tensors that it is given."""
        self._replica.load(state, complete)
        self._sharding.load(state, complete)
        if complete and "variables" in state:
            self._variables.load(state["variables"])
        self._tell_problems()
        self._session.load_history(state["history"])
        self.at, self.carries_gradients = Position(**state["at"]), state["carries_gradients"]
        if self._order.stream and "stream" in state:
            self._order.stream.go_to(Bookmark(**state["stream"]))
        self._calls, self.checkpoint_is_due = state["calls"], False
        self._best_step, self._best_loss = state.get("best", [None, math.inf])

    def _inspect(self, state: dict[str, Any], ended: bool = False) -> None:
        if self._exact and self.checks_script and "variables" in state:
            self._continuity.inspect(state["variables"], begun=state["begun"], ended=ended)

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

        def last_step(at: Position) -> int:
            last = at.step + (count - at.epoch) * (length or 1) - at.index
            if self._order.stream and count > at.epoch:
                return max(last, at.step + 1) if length else UNKNOWN
            return last

        if not self._begin_loop(last_step):
            return
        while self.at.epoch < count:
            self._in_epoch, self._begun = True, False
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
        length = self._order.steps_per_epoch
        left = max(length - self.at.index, 0) + self._unused
        return Batches(self._rest_of_epoch(), left if length else None)

    def _rest_of_epoch(self) -> Iterator[Batch]:
        self._in_epoch = False
        while self._has_batch():
            yield self._next_batch()

    def steps(self, count: int) -> Iterator[Batch]:
        if not self._begin_loop(lambda _: count):
            return
        while self.at.step - self._unused < count:
            self._leave_finished_epoch()
            yield self._next_batch()
        self._leave_finished_epoch()  # A stream's checkpoint needs the next batch.
        self._end_loop()

    def open(self, last_step: int) -> bool:
        """Begins a loop that a framework drives. Returns whether it is still to be run."""
        return self._begin_loop(lambda _: last_step)

    def batch_at(self, epoch: int, index: int) -> Batch | None:
        self._unused = False
        if self._saved is None or not self._saved["at"]["at_batch"]:
            self.at.epoch, self.at.index = epoch, index
        return self._next_batch() if self._has_batch() else None

    def close(self) -> None:
        self._leave_finished_epoch()
        self._end_loop()

    def _has_batch(self) -> bool:
        # A stream is not read until the script has its state back.
        was_saved_at_one = self._saved is not None and self._saved["at"]["at_batch"]
        return self._unused or was_saved_at_one or self._order.has(self.at.epoch, self.at.index)

    def _leave_finished_epoch(self) -> None:
        if self.at.index > 0 and not self._has_batch():
            self.at.epoch, self.at.index = self.at.epoch + 1, 0

    def _begin_loop(self, last_step: Callable[[Position], int]) -> bool:
        """Returns whether the loop is still to be run."""
        if self._number != self._command.number:
            raise _core.Error(
                "this job was finished when the next ddpctl.Job was created. A command's jobs "
                "train one after another: create each once the one before it has ended its loops."
            )
        if self.checks_script:
            self._replica.check_schedulers()
        self.enter()
        if self.is_past:
            ending = from_bytes(self._command.endings[self._number])
            self._replica.load_ending(ending)
            self.at, self._calls = Position(**ending["at"]), ending["calls"]
            self._order.follow(ending["seed"])
            self._reader.seed = self._order.seed
            self.reseed()
            return False
        self._variables.begin()
        self._loops, self._begun = self._loops + 1, False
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
        if self._saved is not None and resumes and not self.at.at_batch:
            self._inspect(self._saved, ended=self.last_step == self.at.step)
            if self._sharding.mode:  # All ranks have come here, and none has the state by itself.
                self._saved, self._is_saved = None, True
                self._session.set_alone(False)
        self._session.begin_loop(0 if self.last_step == UNKNOWN else self.last_step)
        return True

    def _end_loop(self) -> None:
        self._end_step()
        self._in_epoch, self.batch, self.at.at_batch = False, None, False
        self._calls_in_loop = self._calls
        if self._saved is None and self.at.step > 0 and self._session.output and not self._is_saved:
            self.compare_replicas("the end of a loop")
            self._save_checkpoint(at_once=True)
        self.reseed()

    def _end_step(self) -> None:
        if self._loss is not None:
            self._continuity.compare_loss(self.at.step, self._loss)

    def _next_batch(self) -> Batch:
        if self._unused and self.batch is not None:
            self._unused, self._calls = False, 0
            self.reseed()
            return self.batch
        saved, self._saved, self._is_saved = self._saved, None, False
        self._session.set_alone(False)
        self.at.at_batch = True
        if saved is None:
            self._end_step()
            self._order.has(self.at.epoch, self.at.index)  # A stream's checkpoint needs it.
            self._between_steps()
        elif saved["at"]["at_batch"]:
            self._load(saved, complete=True)
            self._inspect(saved)
        at = self.at
        self.batch = Batch(at.epoch, at.index, self._order.samples(at.epoch, at.index))
        at.index, at.step, self._calls = at.index + 1, at.step + 1, 0
        self._loss, self._begun = None, True
        self._session.begin_step(at.step, at.epoch + 1, len(self.batch))
        self.reseed()
        return self.batch

    def _between_steps(self) -> None:
        session, step, sharding = self._session, self.at.step, self._sharding
        sharding.complete_checkpoint()
        sharding.check_memory()
        parts = session.someone_has_notice
        saves = bool(session.output) and (
            self.checkpoint_is_due or parts or session.checkpoint_is_due_at(step)
        )
        # A checkpoint is where the ranks go back to if they come to differ, so it must be sound.
        if saves or step.bit_count() == 1 or step % STEPS_BETWEEN_CHECKS == 0:
            self.compare_replicas("a new batch", with_stream=True)
        if step == 0:  # What cannot be stored should be refused before the work is done.
            check_storable(self._state(sharding.mode))
            return
        if saves or session.leaving:
            self._save_checkpoint(at_once=parts or session.leaving)
        if parts and sharding.see_leavers_off():
            session.leave()
        if session.will_admit:  # A newcomer knows nothing of a checkpoint in progress.
            sharding.complete_checkpoint()
        endings = self._command.endings
        session.admit(
            lambda: self._snapshot(
                sharding.mode, endings=list(map(bytearray, endings)), handed_over=sharding.mode
            )
        )
        if session.leaving and not session.refuses_to_leave():
            session.leave()

    def _save_checkpoint(self, at_once: bool) -> None:
        self.checkpoint_is_due = False
        if not self._sharding.mode:
            self._session.save_checkpoint(self._snapshot, self._best_step, False)
        elif self._session.output:
            self._sharding.complete_checkpoint()
            self._sharding.begin_checkpoint(
                self._state("weights"), self._keeps_gradients, self._best_step
            )
            if at_once:
                self._sharding.complete_checkpoint()

    def compare_replicas(self, activity: str, with_stream: bool = False) -> None:
        def digests() -> list[tuple[str, str]]:
            tensors = self._replica.replicated_tensors().items()
            found = [(name, digest_of([("", each)])[:16]) for name, each in tensors]
            if with_stream and self._order.stream and self._exact:
                found.append(("the data set's next batch", self._order.stream.digest()))
            return found

        try:
            self._session.check_replicas(activity, digests)
        except _core.Error:
            if self._replica.written:  # The likely cause.
                raise _core.Error(self._replica.written) from None
            raise

    def keep_ending(self) -> None:
        ending = {"at": asdict(self.at), "calls": self._calls_in_loop, "seed": self._order.seed}
        self._command.endings.append(to_bytes(ending | self._replica.ending(), "the job"))

    def reach_the_end(self) -> None:
        """The script is over, so this rank must be with the others whatever it has skipped."""
        if self._saved is not None and self.repeats:
            self._load(self._saved, complete=True)
        self._saved = None
        self._session.set_alone(False)
        self._sharding.complete_checkpoint()
        self._sharding.check_memory()
        self.settle()
        news = self._warnings.news()
        self._warnings.hear(
            self._session.commit(lambda: self._session.gather("the end of the script", [], news)[1])
        )
