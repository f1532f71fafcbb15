"""Which samples each step and each micro-batch takes."""

from dataclasses import dataclass, field
from typing import TypeVar

from ddpctl import _core
from ddpctl._sampled import Cut, Sampled
from ddpctl._stream import Stream

T = TypeVar("T")


@dataclass
class Order:
    length: int  # Of a stream, it is only what it claims, or 0.
    global_batch: int
    micro_batch: int
    shuffle: bool
    drop_last: bool
    seed: int
    seed_is_given: bool  # Otherwise it is the script's own, and yields to that of a saved state.
    sampled: Sampled | None
    stream: Stream | None
    _schedule: _core.Schedule = field(init=False)

    def __post_init__(self) -> None:
        self._schedule = _core.Schedule(
            self.length or 1,
            self.global_batch,
            self.seed,
            self.shuffle,
            self.drop_last and not self.stream,
        )

    @property
    def stated_seed(self) -> int:
        """The one that ranks and checkpoints compare."""
        return self.seed if self.seed_is_given else 0

    def follow(self, seed: int | None) -> None:
        """Takes a saved state's seed. Older checkpoints have only the stated one."""
        seed = self.stated_seed if seed is None else seed
        if self.seed_is_given and seed != self.seed:
            raise _core.Error(
                f"the job has changed: seed was {seed} and is now {self.seed}. Undo that, or start "
                "afresh in another output."
            )
        self.seed = seed
        self.__post_init__()

    @property
    def steps_per_epoch(self) -> int:
        if self.stream:
            return (
                self.length + (0 if self.drop_last else self.global_batch - 1)
            ) // self.global_batch
        return (self.sampled or self._schedule).steps_per_epoch

    def has(self, epoch: int, index: int) -> bool:
        return bool(self.samples(epoch, index)) if self.stream else index < self.steps_per_epoch

    def samples(self, epoch: int, index: int) -> list[int]:
        if self.stream:
            return self.stream.samples(self.seed, epoch, index)
        if self.sampled:
            return self.sampled.samples(self.seed, epoch, index)
        return self._schedule.samples(epoch, index)

    def sizes(self, steps: int) -> list[int]:
        """Those that the first epoch's batches have within these steps. The last one's is last."""
        if self.stream:
            return [self.global_batch]
        if self.sampled:
            return self.sampled.sizes[:steps]
        return [len(self.samples(0, index)) for index in (0, min(steps, self.steps_per_epoch) - 1)]

    def split(self, samples: list[int]) -> list[list[int]]:
        return samples.parts if isinstance(samples, Cut) else split(samples, self.micro_batch)


def from_turns(by_rank: list[T], ranks: int) -> list[T]:
    """Puts in order what the ranks did in turns, and then listed one rank after another."""
    numbers = sorted(range(len(by_rank)), key=lambda number: number % ranks)
    return [by_rank[at] for at in sorted(range(len(by_rank)), key=numbers.__getitem__)]


def split(samples: list[int], size: int) -> list[list[int]]:
    return [samples[first : first + size] for first in range(0, len(samples), size)]
