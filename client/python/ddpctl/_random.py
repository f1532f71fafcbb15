"""Keys the global generators of PyTorch, NumPy and Python by a place in the job."""

import random
from enum import IntEnum
from functools import reduce
from typing import Any

import numpy as np
import torch

from ddpctl._core import mix_words


class Use(IntEnum):
    SAMPLE = 1
    COLLATE = 2
    MICRO_BATCH = 3
    SCRIPT = 4
    EPOCH = 5
    EVALUATION = 6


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
