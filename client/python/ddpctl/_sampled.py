"""An order of samples that comes from one of the script's own samplers."""

import operator
from typing import Any, Protocol, runtime_checkable

import torch
from torch.utils.data import BatchSampler, DistributedSampler

from ddpctl._checks import LARGEST_BATCH
from ddpctl._core import Error
from ddpctl._random import PrivateGenerators, Use, seed_all
from ddpctl._tensors import digest_of


class Cut(list[int]):
    """A batch's samples, with micro-batches of their own."""

    def __init__(self, parts: list[list[int]]) -> None:
        super().__init__(each for part in parts for each in part)
        self.parts = parts


@runtime_checkable
class Sampled(Protocol):
    steps_per_epoch: int
    sizes: list[int]
    digest: str

    def samples(self, seed: int, epoch: int, index: int, /) -> list[int]: ...


class SampledBatches:
    """Every rank draws the whole epoch, with random numbers that the seed and the epoch decide."""

    def __init__(self, batch_sampler: Any, length: int) -> None:
        self._batch_sampler, self._length = batch_sampler, length
        self._samplers: list[Any] = [batch_sampler, getattr(batch_sampler, "sampler", None)]
        refuse_distributed(self._samplers)
        self._key: tuple[int, int] | None = None  # The seed and the epoch of `_batches`.
        self._batches = self._draw(0, 0)
        self.steps_per_epoch = len(self._batches)
        self.sizes = [len(each) for each in self._batches]  # Of that first draw.
        self.digest = digest_of(("", torch.tensor(each)) for each in self._batches)

    def samples(self, seed: int, epoch: int, index: int) -> list[int]:
        if self._key != (seed, epoch):
            batches = self._draw(seed, epoch)
            if len(batches) != self.steps_per_epoch:
                raise Error(
                    f"the sampler gave {self.steps_per_epoch} batches at first, and {len(batches)} "
                    f"in epoch {epoch}. Have it give the same number in every epoch."
                )
            self._key, self._batches = (seed, epoch), batches
        return self._batches[index]

    def _draw(self, seed: int, epoch: int) -> list[list[int]]:
        for each in self._samplers:
            if hasattr(each, "set_epoch"):
                each.set_epoch(epoch)
        private = PrivateGenerators(self._batch_sampler)
        with private.borrowed():
            seed_all(seed, Use.ORDER, epoch)
            private.seed(seed, Use.ORDER, epoch)
            batches = [checked_samples(batch, self._length) for batch in self._batch_sampler]
        if not batches:
            raise Error("the sampler gave no batch. Check its length, global_batch and drop_last.")
        return batches


def checked_samples(batch: Any, length: int) -> list[int]:
    try:
        samples = [operator.index(each) for each in batch]
    except TypeError:
        raise Error("sampler must give whole numbers, and batch_sampler lists of them.") from None
    if not 0 < len(samples) <= LARGEST_BATCH:
        raise Error(
            f"the sampler gave a batch of {len(samples)} samples. Keep it from 1 to "
            f"{LARGEST_BATCH:,}."
        )
    for each in (min(samples), max(samples)):
        if not 0 <= each < length:
            raise Error(
                f"the sampler gave {each}, but dataset has {length} samples. Make it for "
                "this data set."
            )
    return samples


def refuse_distributed(samplers: list[Any]) -> None:
    if any(isinstance(each, DistributedSampler) and each.num_replicas > 1 for each in samplers):
        raise Error(
            "a DistributedSampler gives one rank's share, but the job shares each batch out "
            "itself. Remove it."
        )


def sampled_batches(
    sampler: Any, batch_sampler: Any, length: int, global_batch: int | None, drop_last: bool
) -> Sampled | None:
    if isinstance(batch_sampler, Sampled):
        return batch_sampler
    if batch_sampler is not None and (sampler is not None or global_batch is not None or drop_last):
        raise Error(
            "batch_sampler decides the batches by itself. Remove sampler, global_batch and "
            "drop_last."
        )
    given = sampler if batch_sampler is None else batch_sampler
    if given is None:
        return None
    if not hasattr(given, "__len__"):
        raise Error(f"the sampler ({type(given).__name__}) may never end. Give it a __len__.")
    if batch_sampler is None:
        assert global_batch is not None
        batch_sampler = BatchSampler(sampler, global_batch, drop_last)
    return SampledBatches(batch_sampler, length)
