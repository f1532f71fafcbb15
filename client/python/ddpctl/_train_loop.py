"""A script's way through its loops, and how a rank that starts late finds its place in them."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

from ddpctl import _core
from ddpctl._journal import Journal
from ddpctl._random import Use, seed_all
from ddpctl._replica import Replica
from ddpctl._samples import Batch
from ddpctl._snapshot import Snapshot, unpack
from ddpctl._team import Team
from ddpctl._tensors import digest_of

STEPS_BETWEEN_CHECKS = 256


@dataclass
class Position:
    loop: int = 0  # Counts the calls of `epochs` and `steps`.
    epoch: int = 0
    index: int = 0  # Of the epoch's next batch.
    step: int = 0
    at_batch: bool = False  # Otherwise it is at the end of that loop.


class TrainLoop:
    """A rank that gets a saved state runs the script from its top. It skips the loops that are
    over, acts alone until the state's batch, and loads the state once more there, which undoes
    whatever the script did on the way."""

    def __init__(
        self, replica: Replica, team: Team, journal: Journal, schedule: _core.Schedule, seed: int
    ) -> None:
        self._replica, self._team, self._journal = replica, team, journal
        self._schedule, self._seed = schedule, seed
        self.at = Position()
        self.batch: Batch | None = None
        self.carries_gradients = False  # From one batch to the next.
        self._saved: dict[str, Any] | None = None
        self._loops = 0
        self._calls = 0  # Within the step.
        self._in_epoch = False

    @property
    def repeats(self) -> bool:
        """Whether the script is on its way to a place that the job has passed."""
        if self._saved is None:
            return not self._team.entered
        return bool(self._saved["at"]["at_batch"] or self._saved["at"]["loop"] > self._loops)

    def enter(self) -> None:
        if self._team.entered:
            return
        self._team.report(ready="")
        state = unpack(self._team.enter(self._first_state))
        if state["fingerprint"] != self._journal.fingerprint:
            self._journal.plan["mixed_history"] = True
        self._team.alone = state["at"]["step"] > 0
        if self._team.alone:
            self._saved = state
        else:
            self._load(state)
        self._journal.follow_team()
        self.reseed()

    def _first_state(self) -> bytes:
        return self._journal.saved_state() or self.snapshot().pack()

    def snapshot(self) -> Snapshot:
        # Before the second step it is not known whether the script clears its gradients.
        with_gradients = self.carries_gradients or self.at.step < 2
        mixed = self._journal.plan["mixed_history"]
        return Snapshot(
            {
                "at": asdict(self.at),
                "calls": self._calls,
                "carries_gradients": self.carries_gradients,
                "fingerprint": "" if mixed else self._journal.fingerprint,
                "history": self._journal.state(),
                **self._replica.state(with_gradients),
            }
        )

    def _load(self, state: dict[str, Any]) -> None:
        """Uses `state` up: an optimizer adopts the tensors that it is given."""
        self._replica.load(state)
        self._journal.load(state["history"])
        self.at, self.carries_gradients = Position(**state["at"]), state["carries_gradients"]
        self._calls = state["calls"]

    def next_call(self) -> tuple[int, int]:
        """A place for the keys of one call's random numbers."""
        self._calls += 1
        return self.at.step, self._calls

    def reseed(self) -> None:
        """What the script draws between calls must not depend on this rank's share of them."""
        seed_all(self._seed, Use.SCRIPT, self.at.step, self._calls)

    def epochs(self, count: int) -> Iterator[int]:
        length = self._schedule.steps_per_epoch
        if not self._begin_loop(lambda at: at.step + (count - at.epoch) * length - at.index):
            return
        while self.at.epoch < count:
            self._in_epoch = True
            seed_all(self._seed, Use.EPOCH, self.at.epoch)
            yield self.at.epoch
            self.at.epoch, self.at.index = self.at.epoch + 1, 0
        self._end_loop()

    def batches(self) -> Iterator[Batch]:
        if not self._in_epoch:
            raise _core.Error(
                "job.batches() comes once in each round of `for epoch in job.epochs(n)`. Use that "
                "in place of range(n), so that a worker that joins finds its epoch."
            )
        self._in_epoch = False
        while self.at.index < self._schedule.steps_per_epoch:
            yield self._next_batch()

    def steps(self, count: int) -> Iterator[Batch]:
        if not self._begin_loop(lambda _: count):
            return
        while self.at.step < count:
            self._leave_finished_epoch()
            yield self._next_batch()
        self._end_loop()

    def _leave_finished_epoch(self) -> None:
        if self.at.index == self._schedule.steps_per_epoch:
            self.at.epoch, self.at.index = self.at.epoch + 1, 0

    def _begin_loop(self, last_step: Callable[[Position], int]) -> bool:
        """Returns whether the loop is still to be run."""
        self._replica.check_schedulers()
        self.enter()
        self._loops += 1
        resumes = self._saved is not None and self._saved["at"]["loop"] == self._loops
        if self._saved is not None and self._saved["at"]["loop"] > self._loops:
            return False
        if self._saved is not None and resumes:
            self._load(copy.deepcopy(self._saved))
        self._leave_finished_epoch()
        self.at.loop = self._loops
        if resumes and last_step(self.at) < self.at.step + self.at.at_batch:
            raise _core.Error(
                f"the checkpoint has {self.at.step} steps, and the loop asks for no more than "
                f"{max(last_step(self.at), 0)}. Raise its epochs or steps."
            )
        self._journal.begin_loop(max(last_step(self.at), self.at.step))
        return True

    def _end_loop(self) -> None:
        self._in_epoch, self.batch, self.at.at_batch = False, None, False
        self._journal.report()
        if self._saved is None and self.at.step > 0:
            self._journal.checkpoint(self.at.step, self.snapshot)
        self.reseed()

    def _next_batch(self) -> Batch:
        saved, self._saved, self._team.alone = self._saved, None, False
        self.at.at_batch = True
        if saved is None:
            self._between_steps()
        elif saved["at"]["at_batch"]:
            self._load(saved)
        at = self.at
        self.batch = Batch(at.epoch, at.index, self._schedule.samples(at.epoch, at.index))
        at.index, at.step, self._calls = at.index + 1, at.step + 1, 0
        self._team.begin_step(at.step)
        self._journal.begin_step(at.step, at.epoch, len(self.batch))
        self.reseed()
        return self.batch

    def _between_steps(self) -> None:
        team, journal, step = self._team, self._journal, self.at.step
        if step.bit_count() == 1 or step % STEPS_BETWEEN_CHECKS == 0:
            team.together(lambda: self.compare_replicas("a new batch"))
        if step == 0:
            self.snapshot()  # What cannot be stored should be refused before the work is done.
            return
        team.admit(lambda: self.snapshot().pack())
        journal.follow_team()
        if team.leaving or journal.checkpoint_is_due(step):
            journal.checkpoint(step, self.snapshot)
        if team.leaving:
            if journal.output.path is None:
                journal.warn("the job has no output to keep a checkpoint in, so it will start over")
            journal.await_checkpoint()
            team.exit("stopped")

    def compare_replicas(self, doing: str) -> None:
        if len(self._team.ranks) == 1:
            return
        digests = {
            name: digest_of([("", each)])[:16] for name, each in self._replica.tensors().items()
        }
        answers = self._team.gather(doing, digests)
        for rank, theirs in zip(self._team.ranks, answers, strict=True):
            if name := next(
                (name for name in answers[0] if theirs.get(name) != answers[0][name]), None
            ):
                raise _core.Error(
                    f"{name} differs between ranks {self._team.ranks[0]} and {rank} after step "
                    f"{self.at.step}. Outside the loss function, every rank must do the same; give "
                    "what the loop remembers from step to step to job.track."
                )

    def reach_the_end(self) -> None:
        """The script is over, so this rank must be with the others whatever it has skipped."""
        self.enter()
        if self._saved is not None and self.repeats:
            self._load(self._saved)
        self._saved, self._team.alone = None, False
