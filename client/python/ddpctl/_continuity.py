"""Finds out whether a process that joins or resumes goes on with the same computation."""

import itertools
import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ddpctl._dataflow import Dataflow, Key, Use
from ddpctl._references import script_frames
from ddpctl._variables import ITERATOR, Mark, Variable, Variables
from ddpctl._warnings import Warnings

# The first shows the loss function and the data, and the second one the update.
STEPS_COMPARED = 2
CURE = (
    "Work it out from job.step, batch.epoch or batch.index, or keep it in a dictionary that you "
    "give to job.track."
)


@dataclass
class Suspect:
    """A variable that has not the value that it had, and that training depends on."""

    name: str
    use: Use
    right: Mark  # If it has this by the first backward pass, the script has set it again in time.


class Continuity:
    def __init__(self, variables: Variables, warnings: Warnings) -> None:
        self._variables, self._warnings = variables, warnings
        self._suspects: dict[str, Suspect] = {}
        self._known_losses: dict[int, float | None] = {}

    def inspect(self, saved: dict[str, Any], *, begun: bool, ended: bool) -> None:
        """At the place where the variables were saved. The rest is as in Dataflow.follow."""
        found = self._variables.find()
        lost = self._variables.lost(saved, found)
        frames = script_frames()
        prefixes = [f"{frame.f_code.co_name}." for frame in frames]
        places = {path: _place(path, found, prefixes) for path in lost}
        keys = {path: place[1] for path, place in places.items() if place is not None}
        flow = Dataflow(
            {key: frozenset([path]) for path, key in keys.items()},
            {key for path, key in keys.items() if path in found and found[path].in_data},
        )
        flow.follow(frames, begun=begun, ended=ended)
        for path, use in sorted(flow.uses.items()):
            right, place = lost[path], places[path]
            if path in flow.counted:
                right = right + 1 if isinstance(right, int) else None
            elif path in flow.accumulated or right == ITERATOR:
                right = None
            self._suspects[path] = Suspect(place[0] if place else path, use, right)

    def settle(self) -> None:
        """Just before the first backward pass, or at the end."""
        if not self._suspects:
            return
        marks = self._variables.marks(self._variables.find())
        by_place: dict[str, list[Suspect]] = {}
        for path, each in self._suspects.items():
            if each.right is None or marks.get(path) != each.right:
                by_place.setdefault(each.use.place, []).append(each)
        self._suspects = {}
        for place, suspects in by_place.items():
            names = ", ".join(each.name for each in suspects[:3]) + " and more" * (
                len(suspects) > 3
            )
            self._warnings.spread(
                f"a process that joined or resumed has lost the value of {names}, which {place} "
                f"depends on. {CURE}",
                inexact=any(each.use.trains for each in suspects),
            )

    def recall(self, metrics: Path, lines: bytes) -> None:
        """`lines` are those of the saved state. The file may go on, with steps to be done again."""
        with suppress(OSError, ValueError), metrics.open("rb") as file:
            if file.read(len(lines)) == lines:
                # The first is the saved step's own, and the file's last may have been cut short.
                later = map(json.loads, list(itertools.islice(file, STEPS_COMPARED + 2))[1:-1])
                self._known_losses = {each["step"]: each.get("loss") for each in later}

    def compare_loss(self, step: int, loss: float) -> None:
        known = self._known_losses.pop(step, None)
        if known is not None and known != loss:
            self._known_losses = {}
            self._warnings.spread(
                f"step {step} had a loss of {known!r}, and has {loss!r} now that it is done again. "
                "Unless the script was edited, it depends on something that the checkpoint lacks. "
                "Give that to job.track.",
                inexact=True,
            )


def _place(path: str, found: dict[str, Variable], prefixes: list[str]) -> tuple[str, Key] | None:
    """A variable's name and key. One that this process lacks has them only if it is no part of
    another, which is then lost itself."""
    if each := found.get(path):
        return each.name, (id(each.owner), each.key) if each.depth else each.key
    name = next((path.removeprefix(each) for each in prefixes if path.startswith(each)), path)
    return (name, name) if name.isidentifier() else None
