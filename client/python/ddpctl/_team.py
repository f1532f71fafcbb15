"""The ranks of a job, through all of its generations.

Ranks run the user's Python, which cannot be rewound. So each thing that they do together ends with
a barrier. A rank that loses a peer either does that thing again with the others, or finds that one
of them has passed the barrier, which proves that its own result is whole.
"""

import json
import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from ddpctl._core import Error, Link, PeerLostError

T = TypeVar("T")
Label = list[int]  # A step, and how many things were done together since it began.


class Team:
    def __init__(self, link: Link | None, description: dict[str, str]) -> None:
        self.link, self._description = link, description
        self.rank, self.generation, self.transport = 0, 1, "none"
        self.peers = [0]  # Those that have the job's state.
        self.joiners: list[int] = []  # Those that wait for it.
        self.entered = False
        self.leaving = False  # Told to write a checkpoint and stop.
        self.alone = False  # It acts by itself for now, and nobody waits for it.
        self.refused = False  # It does not fit a job that is under way.
        self._label: Label = [0, 0]
        self._completed: Label | None = None
        self._admit_after: Label = []
        self._broken = False

    @property
    def leads(self) -> bool:
        return self.entered and self.peers[0] == self.rank

    @property
    def ranks(self) -> list[int]:
        """Those that share the work."""
        return [self.rank] if self.alone else self.peers

    @property
    def seat(self) -> tuple[int, int]:
        return len(self.ranks), self.ranks.index(self.rank)

    def begin_step(self, step: int) -> None:
        self._label = [step, 0]

    def report(self, **event: Any) -> None:
        if self.link:
            self.link.report(json.dumps({"generation": self.generation, **event}))

    def exit(self, cause: str, error: str = "") -> NoReturn:
        """Ends the process, without running the rest of the script."""
        self.report(exit={"cause": cause, "error": error})
        sys.stdout.flush()
        os._exit(0)

    def enter(self, first_state: Callable[[], bytes]) -> bytes:
        """Returns the state to begin from. Rank 0 makes it, if no rank has one yet."""
        state = None if self.link else first_state()
        while state is None:
            assert self.link
            try:
                self._regroup()
                if self.peers:
                    state = self.link.broadcast([self.peers[0], *self.joiners], b"")
                else:
                    own = first_state() if self.rank == 0 else b""
                    state = self.link.broadcast(self.joiners, own)
            except PeerLostError as lost:
                self._stall(lost)
        self._take_in_joiners()
        self.entered = True
        return state

    def admit(self, state: Callable[[], bytes]) -> None:
        """Between two steps, hands the state to the joiners."""
        # Some ranks may have passed an earlier gap before they learned of them.
        if not self.joiners or self._broken or (self._completed or []) < self._admit_after:
            return
        assert self.link
        try:
            if self.leads:
                self.link.broadcast([self.rank, *self.joiners], state())
            self._take_in_joiners()
        except PeerLostError as lost:
            self._stall(lost)

    def together(self, attempt: Callable[[], T]) -> T:
        """Calls `attempt` on every rank, as often as it takes for all to get through it."""
        if self.alone or not self.link:
            return attempt()
        held: list[T] = []
        while True:
            try:
                if (self._broken or self.link.over()) and self._regroup(holding=bool(held)):
                    break
                held = []
                held = [attempt()]
                self.gather("a barrier", None)
                break
            except PeerLostError as lost:
                self._stall(lost)
        self._completed, self._label = self._label, [self._label[0], self._label[1] + 1]
        return held[0]

    def check_generation(self) -> None:
        """Within an attempt, gives it up if it is in vain."""
        if self.link and len(self.ranks) > 1 and self.link.over():
            raise PeerLostError("the generation is over")

    def gather(self, doing: str, own: T) -> list[T]:
        """Within an attempt, returns each rank's `own`, which must fit JSON."""
        if not self.link or len(self.ranks) == 1:
            return [own]
        doing = f"{doing} at step {self._label[0]}"
        answers = [
            json.loads(text) for text in self.link.all_gather(self.peers, json.dumps([doing, own]))
        ]
        for rank, (theirs, _) in zip(self.peers, answers, strict=True):
            if theirs != answers[0][0]:
                raise Error(
                    f"rank {self.peers[0]} has reached {answers[0][0]}, but rank {rank} {theirs}. "
                    "Every rank must make the same calls to the job, in the same order."
                )
        return [value for _, value in answers]

    def _take_in_joiners(self) -> None:
        self.peers, self.joiners = sorted(self.peers + self.joiners), []

    def _stall(self, lost: PeerLostError) -> None:
        self._broken = True
        self.report(stalled=str(lost))

    def _regroup(self, holding: bool = False) -> bool:
        """Joins the next generation. Returns whether the result that this rank holds stands."""
        assert self.link
        order = json.loads(self.link.next_order())
        while "stop" not in order and order["assignment"]["world_size"] == 0:
            order = json.loads(self.link.next_order())
        if "stop" in order:
            self._prepare_to_leave(order["stop"]["generation"])
            return False
        seat = order["assignment"]
        self.rank, self.generation = seat["rank"], seat["generation"]
        self.transport = self.link.join()
        own = json.dumps(
            [self._label if self.entered else None, self._completed, holding, self._description]
        )
        answers = [
            json.loads(text) for text in self.link.all_gather(range(seat["world_size"]), own)
        ]

        front: Label = max((label for label, *_ in answers if label), default=[])
        passed = [completed for label, completed, *_ in answers if label == front]
        self.peers = [
            rank
            for rank, (label, _, holds, _) in enumerate(answers)
            if label == front or (holds and label in passed)
        ]
        if self.entered and self.rank not in self.peers:
            self.exit("crashed", "its script fell behind the others, and must start again")
        self._choose_joiners(
            [rank for rank, (label, *_) in enumerate(answers) if not label],
            [description for *_, description in answers],
        )
        self._admit_after, self._broken = front, False
        return self.entered and self._label != front

    def _prepare_to_leave(self, generation: int) -> None:
        if not self.entered or not (generation or self.leads):
            self.exit("stopped")
        self.generation = generation or self.generation
        self.peers, self.joiners = [self.rank], []
        self.leaving, self._broken = True, False

    def _choose_joiners(self, newcomers: list[int], descriptions: list[dict[str, str]]) -> None:
        first = self.peers[0] if self.peers else 0
        self.joiners = [rank for rank in newcomers if descriptions[rank] == descriptions[first]]
        for rank in newcomers:
            if rank not in self.joiners and (rank == self.rank or not self.peers):
                self.refused = bool(self.peers)
                raise Error(_difference(first, descriptions[first], rank, descriptions[rank]))


def _difference(first: int, ours: dict[str, str], other: int, theirs: dict[str, str]) -> str:
    key = next(key for key in ours | theirs if ours.get(key) != theirs.get(key))
    return (
        f"the ranks differ in {key}: {ours.get(key, 'absent')} on rank {first}, but "
        f"{theirs.get(key, 'absent')} on rank {other}. Every rank must build the same model and "
        "data set; seed whatever splits or generates the data."
    )
