"""Puts our functions in the place of one object's methods. Unlike a subclass, that also comes
before the script's own overrides."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from ddpctl._core import Error


def install(target: Any, **shims: Any) -> Any:
    """Returns what it had before, under the same names."""
    if missing := [name for name in shims if not hasattr(target, name)]:
        raise Error(
            f"this version's {type(target).__name__} has no {missing[0]}, which ddpctl needs. "
            "Install a version that docs/frameworks.md lists, or use --world-size without --exact."
        )
    originals = SimpleNamespace(**{name: getattr(target, name) for name in shims})
    vars(target).update(shims)
    return originals


@contextmanager
def replaced(target: Any, **values: Any) -> Iterator[None]:
    own = vars(target)
    earlier = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            own.pop(name, None)
        own.update(earlier)
