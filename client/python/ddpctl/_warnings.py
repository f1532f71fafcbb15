"""Tells the user where a job may not be what the script means."""

import json
from collections.abc import Iterable

from ddpctl._core import Session


class Warnings:
    """Each is given once: in the log, in `ddpctl status` and in result.json."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._unsent: list[tuple[str, bool]] = []

    def give(self, text: str, *, inexact: bool = False) -> None:
        """Every rank has seen it. With `inexact`, the result depends on the workers."""
        if self._record(text, inexact) and self._session.leads:
            self._session.print_warning(text)

    def spread(self, text: str, *, inexact: bool = False) -> None:
        """Perhaps only this rank has seen it. The others hear of it with the next `news`."""
        if self._record(text, inexact):
            self._session.print_warning(text)
            self._unsent.append((text, inexact))

    def news(self) -> bytes:
        return json.dumps(self._unsent).encode() if self._unsent else b""

    def hear(self, all_news: Iterable[bytes]) -> None:
        """Once the exchange is committed. It takes this rank's own news too."""
        for news in filter(None, all_news):
            for text, inexact in json.loads(news):
                self._record(text, inexact)
                self._unsent = [each for each in self._unsent if each[0] != text]

    def _record(self, text: str, inexact: bool) -> bool:
        self._session.mixed_history |= inexact
        return self._session.add_warning(text)
