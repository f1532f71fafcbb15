"""The Jobs of one command, which run one after another on the same workers."""

import json
import os
from collections.abc import Callable
from functools import cache
from typing import Any

from ddpctl import _core
from ddpctl._snapshot import unpack

Snapshot = Callable[[], tuple[int, str, bytes]]


class Command:
    def __init__(self, link: _core.Link | None) -> None:
        self.link = link
        self.job: dict[str, Any] = json.loads(link.job()) if link else {}
        self.number = 0  # Of the present Job.
        self.finish_present: Callable[[], None] | None = None
        self.previous_digest: str | None = None  # Of the weights that the Job before ended with.
        # What each earlier Job ended with, for a process that joins and runs the script's past.
        self.endings: list[bytes] = []
        self._session: _core.Session | None = None
        self._ahead: dict[str, Any] | None = None  # The state of a Job that is still to come.

    @property
    def starts_late(self) -> bool:
        return self.number == 0 and bool(self.job.get("attached"))

    def make_room(self) -> None:
        """Before a new Job."""
        if self.finish_present is not None:
            self.finish_present()
            self.finish_present, self.number = None, self.number + 1

    def open(
        self,
        settings: _core.Settings,
        description: dict[str, str],
        plan: dict[str, Any],
        balance_seconds: float,
    ) -> _core.Session:
        terms = settings, list(description.items()), json.dumps(plan), balance_seconds
        if self._session is None:
            self._session = _core.Session(self.link, *terms)
        else:
            self._session.begin_next_job(*terms)
        return self._session

    def enter(self, snapshot: Snapshot) -> dict[str, Any] | None:
        """The state to begin from, or None if the others have finished this Job."""
        assert self._session is not None
        state, self._ahead = self._ahead or unpack(*self._session.enter(snapshot)), None
        self.endings = list(map(bytes, state.pop("endings", []))) or self.endings
        if not self._session.is_behind:
            return state
        self._ahead = state
        return None


def present_command() -> Command:
    """Under plain `python`, each Job is by itself."""
    if name := os.environ.get("DDP_LINK"):
        return _linked(name, os.getpid())
    if os.environ.get("DDP_ADAPT") == "collectives":
        raise _core.Error(
            "--world-size without --exact starts processes that would each train alone. Add "
            "--exact, or remove it."
        )
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise _core.Error(
            "under torchrun, each process would train alone. Start it with ddpctl run."
        )
    return Command(None)


def has_link() -> bool:
    return _linked.cache_info().currsize > 0


@cache
def _linked(name: str, _process: int) -> Command:
    return Command(_core.Link(name))
