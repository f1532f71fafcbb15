"""A job's order of samples, for any DataLoader."""

from collections.abc import Iterator
from typing import Any

from ddpctl import _core
from ddpctl._checks import LARGEST_BATCH, LARGEST_SEED, length_of, whole_number


class Sampler:
    """A `batch_sampler` that yields one rank's share of each global batch.

    Each sample comes once an epoch, in the order that a job with this seed has. To resume, on any
    number of ranks, call `set_step` with the steps done so far; a loader's prefetching cannot
    upset that count.
    """

    def __init__(
        self,
        dataset: Any,
        global_batch: int,
        *,
        seed: int = 0,
        shuffle: bool = True,
        drop_last: bool = False,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        samples = length_of(dataset)
        batch = whole_number("global_batch", global_batch, 1, LARGEST_BATCH)
        seed = whole_number("seed", seed, 0, LARGEST_SEED)
        self._world_size = whole_number("world_size", world_size, 1)
        self._rank = whole_number("rank", rank, 0, world_size - 1)
        self._schedule = _core.Schedule(samples, batch, seed, shuffle, drop_last)
        self.steps_per_epoch = self._schedule.steps_per_epoch
        smallest = len(self._schedule.samples(0, self.steps_per_epoch - 1))
        if smallest < world_size:
            raise _core.Error(
                f"an epoch's last batch has {smallest} samples, too few for {world_size} ranks. "
                "Change global_batch, or set drop_last."
            )
        self.epoch = self._first = 0

    def set_step(self, steps: int) -> None:
        """Continues after this many steps. `epoch` is then the one that they end in."""
        self.epoch, self._first = divmod(whole_number("steps", steps, 0), self.steps_per_epoch)

    def set_epoch(self, epoch: int) -> None:
        """Call it before each epoch. The one that `set_step` chose keeps its place."""
        if epoch != self.epoch:
            self.epoch, self._first = whole_number("epoch", epoch, 0), 0

    def __len__(self) -> int:
        return self.steps_per_epoch - self._first

    def __iter__(self) -> Iterator[list[int]]:
        epoch = self.epoch
        for index in range(self._first, self.steps_per_epoch):
            samples = self._schedule.samples(epoch, index)
            first, end = _core.even_share(len(samples), self._world_size, self._rank)
            yield samples[first:end]
