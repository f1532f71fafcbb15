"""Batches from an iterable data set.

Every rank reads all of it, and computes only its share. So each sample comes once, and all ranks
meet the end together.
"""

import copy
import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ddpctl._core import Error
from ddpctl._random import PrivateGenerators, Use, seed_all
from ddpctl._sample_digest import digest_of_samples
from ddpctl._snapshot import to_bytes

PROBED = 4  # Samples.


@dataclass
class Bookmark:
    """Where a batch begins. The states are the data set's own, if it has any."""

    epoch: int
    index: int
    state: Any
    state_at_epoch: Any
    digest: str  # Of that batch, which shows whether the place has been found again.


class Stream:
    """It holds one batch at a time, whose samples it gives out by their number in the epoch."""

    def __init__(self, dataset: Any, size: int, drop_last: bool, trains: bool = True) -> None:
        self.dataset, self._size, self._drop_last, self._trains = dataset, size, drop_last, trains
        self._has_state = trains and all(
            hasattr(dataset, name) for name in ("state_dict", "load_state_dict")
        )
        self._rewinds = True  # Whether `iter` begins at the start, wherever the last one stopped.
        self._at: tuple[int, int] | None = None  # The epoch and the index of `_held`.
        self._held: list[Any] = []
        self._samples: Iterator[Any] | None = None
        self._source, self._private = dataset, PrivateGenerators(dataset)
        self._state = self._state_at_epoch = None
        self._wanted: Bookmark | None = None

    def __getitem__(self, sample: int) -> Any:
        return self._held[sample % self._size]

    def samples(self, seed: int, epoch: int, index: int) -> list[int]:
        """None, once the epoch is over."""
        wanted, self._wanted = self._wanted, None
        if wanted is not None and (wanted.epoch, wanted.index) == (epoch, index):
            self._find(seed, wanted)
        elif self._at != (epoch, index):
            self._advance(seed, epoch, index)
        if len(self._held) < (self._size if self._drop_last else 1):
            if index == 0:
                raise Error(
                    f"dataset gave {len(self._held)} samples, which is no batch. Check its files, "
                    "and that it begins anew each time that it is iterated."
                )
            return []
        return list(range(index * self._size, index * self._size + len(self._held)))

    def probe(self, seed: int) -> str | None:
        """A digest of the first samples, or None if they are not the same each time."""

        def first() -> str:
            self._open(self.dataset, 0)
            return digest_of_samples(self._read(seed, 0, 0, PROBED))

        def first_and_back() -> str:
            digest = first()
            self.dataset.load_state_dict(copy.deepcopy(untouched))
            return digest

        untouched = self._own_state()
        digest = first()
        if digest == first():
            return digest
        if not self._has_state:
            return None
        self._rewinds = False
        self.dataset.load_state_dict(copy.deepcopy(untouched))
        return digest if digest == first_and_back() else None

    def drain(self) -> None:
        """One that keeps its place would otherwise go on from there."""
        deque(self._samples or (), maxlen=0)
        self._at = None

    def digest(self) -> str:
        return digest_of_samples(self._held)

    def bookmark(self, epoch: int, index: int) -> Bookmark:
        if self._wanted is not None:
            return self._wanted
        if self._at != (epoch, index):  # That epoch has not been opened.
            state = None if self._rewinds else self._own_state()
            return Bookmark(epoch, index, _storable(state), None, "")
        states = _storable(self._state), _storable(self._state_at_epoch)
        return Bookmark(epoch, index, *states, self.digest())

    def go_to(self, bookmark: Bookmark) -> None:
        """It reads nothing until that batch is asked for."""
        self._wanted = bookmark

    def _find(self, seed: int, wanted: Bookmark) -> None:
        def is_there() -> bool:
            return wanted.digest in ("", self.digest())

        if wanted.state is not None and (wanted.index > 0 or not self._rewinds):
            # A loaded state may stick, and spoil later passes over the script's own object.
            source = _twin(self.dataset) if self._rewinds else self.dataset
            self._open(source, wanted.epoch, wanted.state)
            self._state_at_epoch, self._state = wanted.state_at_epoch, wanted.state
            self._hold(seed, wanted.epoch, wanted.index)
            if is_there():
                return
        # Such as a shuffle buffer, which Hugging Face leaves out of its state.
        if wanted.state_at_epoch is not None:
            self.dataset.load_state_dict(copy.deepcopy(wanted.state_at_epoch))
        self._at = None
        self._advance(seed, wanted.epoch, wanted.index)
        if not is_there():
            raise Error(
                f"dataset gives other samples for batch {wanted.index} of epoch {wanted.epoch} "
                "than it gave before. Undo any change to it, and give it state_dict and "
                "load_state_dict if it remembers anything from one epoch to the next."
            )

    def _advance(self, seed: int, epoch: int, index: int) -> None:
        if self._at is None or self._at[0] != epoch or self._at[1] > index:
            self._open(self.dataset, epoch)
            self._state_at_epoch = None if self._rewinds else self._own_state()
        for at in range(0 if self._at is None else self._at[1] + 1, index + 1):
            self._state = self._own_state() if at == index else None
            self._hold(seed, epoch, at)

    def _open(self, source: Any, epoch: int, state: Any = None) -> None:
        if self._trains and hasattr(source, "set_epoch"):
            source.set_epoch(epoch)
        if state is not None:
            source.load_state_dict(copy.deepcopy(state))
        self._source, self._private = source, PrivateGenerators(source)
        self._at = self._samples = None

    def _hold(self, seed: int, epoch: int, index: int) -> None:
        self._held, self._at = self._read(seed, epoch, index, self._size), (epoch, index)

    def _read(self, seed: int, epoch: int, index: int, count: int) -> list[Any]:
        with self._private.borrowed():
            seed_all(seed, Use.ORDER, epoch, index)
            self._private.seed(seed, Use.ORDER, epoch, index)
            if self._samples is None:  # A chain stays at its end, whatever is within it.
                self._samples = itertools.chain(self._source)
            return list(itertools.islice(self._samples, count))

    def _own_state(self) -> Any:
        return copy.deepcopy(self._source.state_dict()) if self._has_state else None


def _twin(dataset: Any) -> Any:
    twin = copy.copy(dataset)
    twin.__dict__ = dict(vars(twin))  # Hugging Face's copies share theirs.
    return twin


def _storable(state: Any) -> Any:
    """Without a state, the place is found by reading up to it."""
    try:
        to_bytes(state, "the data set's state")
    except Error:
        return None
    return state
