"""Refusals of bad arguments."""

import operator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from ddpctl._core import Error

LARGEST_BATCH = 1 << 24
LARGEST_SEED = (1 << 64) - 1


def whole_number(name: str, value: Any, least: int, most: int = 1 << 62) -> int:
    if not hasattr(value, "__index__") or not least <= value <= most:
        span = f", {least} or more" if most == 1 << 62 else f" from {least} to {most:,}"
        raise Error(f"{name} is {value!r}. Use a whole number{span}.")
    return operator.index(value)


def length_of(dataset: Any) -> int:
    if isinstance(dataset, DataLoader):
        raise Error("dataset is a DataLoader. Give its data set: loader.dataset.")
    indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if isinstance(dataset, IterableDataset) or not indexed:
        raise Error(
            f"dataset ({type(dataset).__name__}) cannot be read in any order, so its batches would "
            "depend on the workers. Give one with __len__ and __getitem__."
        )
    if len(dataset) == 0:
        raise Error("dataset is empty. Check its files.")
    return len(dataset)
