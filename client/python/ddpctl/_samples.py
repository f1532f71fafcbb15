"""Reads micro-batches, so that augmentation depends on the seed, the epoch and the sample alone."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate

from ddpctl import _core
from ddpctl._random import Use, generator_states, seed_all
from ddpctl._tensors import digest_of

Collate = Callable[[list[Any]], Any]
Request = tuple[int, list[int]]  # An epoch, and a micro-batch's samples.


@dataclass(eq=False)
class Batch:
    """One step's global batch. It holds no data: `Job.backward` loads each rank's share."""

    epoch: int
    index: int
    samples: list[int] = field(repr=False)
    _loaded: dict[int, Any] = field(default_factory=dict, repr=False)

    def __len__(self) -> int:
        return len(self.samples)

    def __iter__(self) -> NoReturn:
        raise TypeError(
            "a ddpctl.Batch holds no data. Unpack the micro-batch inside the function that you "
            "give to job.backward(function, batch)."
        )


class Reader(Dataset[Any]):
    """Turns a request into a micro-batch, here or in a loader's subprocess."""

    def __init__(self, dataset: Any, collate: Collate | None, seed: int) -> None:
        self._dataset, self._collate, self._seed = dataset, collate, seed
        self._draws = False

    def __getitem__(self, request: Request) -> Any:
        epoch, samples = request
        if type(self._dataset) is TensorDataset and self._collate is None:
            return [tensor[torch.tensor(samples)] for tensor in self._dataset.tensors]
        items = self._items(epoch, samples)
        seed_all(self._seed, Use.COLLATE, epoch, samples[0])
        return (self._collate or default_collate)(items)

    def _items(self, epoch: int, samples: list[int]) -> list[Any]:
        # Seeding for each sample is slow, and changes nothing where no random number is drawn.
        if not self._draws:
            before = generator_states()
            if many := getattr(self._dataset, "__getitems__", None):
                items = many(samples)
            else:
                items = [self._dataset[sample] for sample in samples]
            self._draws = generator_states() != before
        return [self._keyed(epoch, sample) for sample in samples] if self._draws else items

    def _keyed(self, epoch: int, sample: int) -> Any:
        seed_all(self._seed, Use.SAMPLE, epoch, sample)
        return self._dataset[sample]

    def probe(self) -> str:
        """A digest of a few samples."""
        last = len(self._dataset) - 1
        items = [self._keyed(0, last * third // 3) for third in range(4)]
        return digest_of(_contents(items))


def _contents(data: Any) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(data, torch.Tensor):
        yield "", data
    elif isinstance(data, list | tuple | dict):
        for item in data.values() if isinstance(data, dict) else data:
            yield from _contents(item)
    elif isinstance(data, str | int | float | bytes):
        yield repr(data), torch.empty(0)
    elif isinstance(data, np.ndarray | np.generic) and not data.dtype.hasobject:
        yield "", torch.tensor(np.frombuffer(data.tobytes(), np.uint8))


def load_all(reader: Reader, requests: Iterable[Request], workers: int) -> Iterator[Any]:
    if workers == 0:
        return map(reader.__getitem__, requests)
    # With a generator of its own, the loader draws nothing from the global one.
    loader = DataLoader(
        reader,
        None,
        sampler=requests,
        num_workers=workers,
        collate_fn=_same,
        generator=torch.Generator(),
    )
    return iter(loader)


def _same(data: Any) -> Any:
    return data


class Feed:
    """The training data. Loader subprocesses read ahead, on the guess that the shares stay."""

    def __init__(
        self,
        reader: Reader,
        schedule: _core.Schedule,
        micro_batch: int,
        workers: int,
        session: _core.Session,
    ) -> None:
        self._reader, self._schedule, self._session = reader, schedule, session
        self._micro_batch, self._workers = micro_batch, workers
        self._expected: Iterator[Request] = iter(())
        self._loading: Iterator[Any] = iter(())
        self.starts = 0  # Of the subprocesses, which takes long.

    def get(self, batch: Batch, number: int) -> Any:
        if number not in batch._loaded:
            request = self._request(batch.epoch, batch.samples, number)
            batch._loaded[number] = self._load(request, batch)
        return batch._loaded[number]

    def _load(self, request: Request, batch: Batch) -> Any:
        if self._workers == 0:
            return self._reader[request]
        if next(self._expected, None) != request:
            upcoming = itertools.dropwhile(request.__ne__, self._requests(batch))
            self._expected, requests = itertools.tee(upcoming)
            self._loading = load_all(self._reader, requests, self._workers)
            self.starts += 1
            next(self._expected)
        return next(self._loading)

    def _request(self, epoch: int, samples: list[int], number: int) -> Request:
        return epoch, samples[number * self._micro_batch : (number + 1) * self._micro_batch]

    def _requests(self, start: Batch) -> Iterator[Request]:
        length = self._schedule.steps_per_epoch
        # Taken now: with the shares of some later time, this rank might find no more to read.
        shares = {}
        for index in (0, length - 1):
            size = len(self._schedule.samples(0, index))
            shares[size] = own_share(self._session, -(-size // self._micro_batch))
        for step in itertools.count(start.epoch * length + start.index):
            samples = self._schedule.samples(*divmod(step, length))
            for number in shares[len(samples)]:
                yield self._request(step // length, samples, number)


def own_share(session: _core.Session, micro_batches: int) -> range:
    shares, place = session.shares(micro_batches)
    return range(*shares[place])
