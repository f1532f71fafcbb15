"""Refusals of bad arguments."""

import operator
from collections.abc import Iterable, Iterator, Sized
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from ddpctl._core import Error, parse_bytes

LARGEST_BATCH = 1 << 24
LARGEST_SEED = (1 << 64) - 1


def whole_number(name: str, value: Any, least: int, most: int = 1 << 62) -> int:
    if not hasattr(value, "__index__") or not least <= value <= most:
        span = f", {least} or more" if most == 1 << 62 else f" from {least} to {most:,}"
        raise Error(f"{name} is {value!r}. Use a whole number{span}.")
    return operator.index(value)


def memory_size(limit: int | str | None) -> int | None:
    size = parse_bytes(limit) if isinstance(limit, str) else limit
    if limit is not None and not (isinstance(size, int) and size >= 1000):
        raise Error(f'memory_limit is {limit!r}. Use a size such as "8GB".')
    return size


def one_of(name: str, value: Any, *choices: Any) -> Any:
    if value not in choices:
        raise Error(f"{name} is {value!r}. Use {' or '.join(map(repr, choices))}.")
    return value


def is_stream(dataset: Any) -> bool:
    """Otherwise it can be read in any order."""
    if isinstance(dataset, DataLoader):
        raise Error("dataset is a DataLoader. Give its data set: loader.dataset.")
    indexed = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
    if indexed and not isinstance(dataset, IterableDataset):
        if len(dataset) == 0:
            raise Error("dataset is empty. Check its files.")
        return False
    if isinstance(dataset, IterableDataset):
        return True
    if isinstance(dataset, Iterator) or not isinstance(dataset, Iterable):
        raise Error(
            f"dataset ({type(dataset).__name__}) cannot be read a second time, as a new epoch or a "
            "new worker needs. Give one with __len__ and __getitem__, or with __iter__."
        )
    return True


def length_of(dataset: Any) -> int:
    """It is 0 for a stream that does not know."""
    try:
        return len(dataset)
    except (TypeError, NotImplementedError):
        return 0
