"""Tells the user where a job may not be what the script means."""

from ddpctl._core import Session


def warn(session: Session, text: str, *, on_every_rank: bool = True) -> None:
    """Once: in the log, in `ddpctl status` and in result.json."""
    if session.add_warning(text) and (session.leads or not on_every_rank):
        session.print_warning(text)
