"""Keys the global generators of PyTorch, NumPy and Python by a place in the job."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import reduce
from typing import Any

import numpy as np
import torch

from ddpctl._core import mix_words
from ddpctl._references import search


class Use(IntEnum):
    SAMPLE = 1
    COLLATE = 2
    MICRO_BATCH = 3
    SCRIPT = 4
    EPOCH = 5
    EVALUATION = 6
    CHECK = 7
    ORDER = 8


def scripts_seed() -> int:
    """What the script gave to torch.manual_seed, or else 0. PyTorch's own seeds are far larger."""
    seed = torch.initial_seed()
    return seed if seed < 1 << 32 else 0


def seed_all(seed: int, *place: int) -> None:
    key = reduce(mix_words, place, seed)
    torch.default_generator.manual_seed(key)
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.manual_seed(key)
    np.random.seed(key >> 32)
    random.seed(key)


def generator_states() -> list[object]:
    """Those of the CPU. Two results are equal if nothing was drawn between them."""
    numpys: Any = np.random.get_state()
    return [
        torch.get_rng_state().numpy().tobytes(),
        numpys[1].tobytes(),
        numpys[2:],
        random.getstate(),
    ]


class PrivateGenerators:
    """The generators that some objects hold, such as a data set and its augmenter."""

    def __init__(self, *owners: Any) -> None:
        kinds = np.random.Generator | np.random.RandomState | random.Random | torch.Generator
        found = search([("", owner) for owner in owners], kinds, depth=8)
        unique = {id(each): each for _, each in found if not isinstance(each, random.SystemRandom)}
        self._generators = list(unique.values())

    def __bool__(self) -> bool:
        return bool(self._generators)

    def seed(self, seed: int, *place: int) -> None:
        for number, each in enumerate(self._generators):
            key = reduce(mix_words, (*place, number), seed)
            if isinstance(each, np.random.Generator):
                each.bit_generator.state = type(each.bit_generator)(key).state
            elif isinstance(each, torch.Generator):
                each.manual_seed(key)
            else:
                each.seed(key >> 32)

    def states(self) -> list[Any]:
        return list(map(state_of, self._generators))

    def load(self, states: list[Any]) -> None:
        for each, state in zip(self._generators, states, strict=True):
            if isinstance(each, np.random.Generator):
                each.bit_generator.state = state
            else:
                (each.setstate if isinstance(each, random.Random) else each.set_state)(state)

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """The script may draw from them too, and must not see which samples this rank has read."""
        states = self.states()
        try:
            yield
        finally:
            self.load(states)


def state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()
