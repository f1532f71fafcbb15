"""The batches of a script's own DataLoader, in the order that it would give them on one device."""

import random
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from ddpctl._core import Error
from ddpctl._random import PrivateGenerators
from ddpctl._sampled import Cut, checked_samples, refuse_distributed


class Rounds:
    """Stands for a loader in a framework. A round is one batch for each of `world_size` devices."""

    def __init__(self, loader: Any, world_size: int) -> None:
        self.loader, self.world_size = loader, world_size

    def __len__(self) -> int:
        return -(-len(self.loader) // self.world_size)

    def __iter__(self) -> Iterator[Any]:
        yield from self.loader  # Only for a script that looks. The job reads the data itself.

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("loader"), name)


class LoaderOrder:
    """A loader shuffles with the global generators, which the job reseeds. So this keeps a copy of
    them that only the loaders advance, and a new process goes through all earlier epochs."""

    def __init__(
        self, loader: DataLoader[Any], per_step: int, set_epoch: Callable[[int], None]
    ) -> None:
        self._loader, self._per_step, self._set_epoch = loader, per_step, set_epoch
        samplers = [loader.batch_sampler, getattr(loader.batch_sampler, "sampler", loader.sampler)]
        refuse_distributed(samplers)
        self._private = PrivateGenerators(*samplers, loader.generator)
        self._first = [_global_states(), self._private.states()]
        self._present = self._first[0]
        self._gaps = Counter[int]()  # By epoch, the seeds that other loaders have drawn.
        self._epoch, self._batches = -1, list[list[int]]()

        self._samples, self._length = len(loader.dataset), len(loader)  # type: ignore[arg-type]
        if self._length == 0:
            raise Error("the training loader gives no batch. Check its data set and drop_last.")
        size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
        self.micro_batch: int = size or -(-self._samples // self._length)
        total, whole = (
            min(self._samples, self._length * self.micro_batch),
            per_step * self.micro_batch,
        )
        self.steps_per_epoch = -(-self._length // per_step)
        self.sizes = [whole] * (self.steps_per_epoch - 1) + [(total - 1) % whole + 1]
        self.digest = f"{self._length} batches from a {type(samplers[1]).__name__}"

    def samples(self, _seed: int, epoch: int, index: int) -> list[int]:
        while self._epoch < epoch:
            self._draw_next_epoch()
        return Cut(self._batches[index * self._per_step : (index + 1) * self._per_step])

    def skip_seeds(self, count: int) -> None:
        """Each pass over a loader draws one, a validation's too."""
        self._gaps[self._epoch] += count

    def _draw_next_epoch(self) -> None:
        loader, outer = self._loader, _global_states()
        if self._epoch < 0:
            self._present = self._first[0]
            self._private.load(self._first[1])
        _load_global_states(self._present)
        for _ in range(self._gaps[self._epoch]):
            _draw_seed(None)
        self._epoch += 1
        self._set_epoch(self._epoch)
        if self._epoch == 0 or not loader.persistent_workers:
            _draw_seed(loader.generator)
        batches = loader.batch_sampler or ([each] for each in loader.sampler)
        self._batches = [checked_samples(each, self._samples) for each in batches]
        self._present = _global_states()
        _load_global_states(outer)
        if len(self._batches) != self._length:
            raise Error(
                f"the training loader has a length of {self._length}, but gave "
                f"{len(self._batches)} batches in epoch {self._epoch}. Have it give that many "
                "in every epoch."
            )

    def state_dict(self) -> dict[str, Any]:
        return {"first": self._first, "gaps": self._gaps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._first, self._gaps = state["first"], state["gaps"]


def _draw_seed(generator: torch.Generator | None) -> None:
    torch.empty((), dtype=torch.int64).random_(generator=generator)


def _global_states() -> list[Any]:
    return [torch.get_rng_state(), np.random.get_state(), random.getstate()]


def _load_global_states(states: list[Any]) -> None:
    torch.set_rng_state(states[0])
    np.random.set_state(states[1])
    random.setstate(states[2])
