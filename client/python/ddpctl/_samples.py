"""Reads micro-batches, so that augmentation depends on the seed, the epoch and the sample alone."""

import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate

from ddpctl import _core
from ddpctl._order import Order
from ddpctl._random import PrivateGenerators, Use, generator_states, seed_all
from ddpctl._references import attributes_of
from ddpctl._sample_digest import digest_of_samples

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
        self._dataset, self._collate, self.seed = dataset, collate, seed
        self._draws = False
        self.start_worker: Callable[[int], None] | None = None  # As a DataLoader's worker_init_fn.
        self.find_generators()

    def sources(self) -> list[Any]:
        """The data set, those that it wraps, and `collate`."""
        found = [self._dataset]
        for each in found:
            parts = attributes_of(each)
            found += [parts["dataset"]] if "dataset" in parts else parts.get("datasets", [])
        return found + [self._collate] * (self._collate is not None)

    def find_generators(self) -> None:
        self._private = PrivateGenerators(self._dataset, self._collate)
        self._draws |= bool(self._private)

    def __getitem__(self, request: Request) -> Any:
        epoch, samples = request
        return self.read(epoch, samples, (Use.COLLATE, epoch, samples[0]))

    def read(self, epoch: int, samples: list[int], collate_key: tuple[int, ...]) -> Any:
        if type(self._dataset) is TensorDataset and self._collate is None:
            rows = torch.from_numpy(np.array(samples))
            return [each.index_select(0, rows.to(each.device)) for each in self._dataset.tensors]
        with self._private.borrowed():
            items = self._items(epoch, samples)
            self._seed_all(*collate_key)
            return (self._collate or default_collate)(items)

    def _seed_all(self, *place: int) -> None:
        seed_all(self.seed, *place)
        self._private.seed(self.seed, *place)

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
        self._seed_all(Use.SAMPLE, epoch, sample)
        return self._dataset[sample]

    def probe(self) -> tuple[str, str]:
        """Both kinds of digest, of a few samples."""
        last = len(self._dataset) - 1
        with self._private.borrowed():
            items = [self._keyed(0, last * third // 3) for third in range(4)]
        return digest_of_samples(items, thorough=False), digest_of_samples(items)

    def collate_is_random(self, samples: list[int]) -> bool:
        draws = (self.read(0, samples, (Use.CHECK, draw)) for draw in range(3))
        return len(set(map(digest_of_samples, draws))) > 1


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
        worker_init_fn=functools.partial(_start_worker, reader),
        generator=torch.Generator(),
    )
    return iter(loader)


def _start_worker(reader: Reader, number: int) -> None:
    if "DDP_LINK" in os.environ:  # It must outlive Slurm's SIGTERM until the job has saved.
        _core.obey_only_parent()
    if reader.start_worker is not None:
        reader.start_worker(number)


def _same(data: Any) -> Any:
    return data


class Feed:
    """The training data. Loader subprocesses read ahead, on the guess that the shares stay. Like a
    DataLoader's, they start anew in each epoch, and so see what the script did to the data set."""

    def __init__(self, reader: Reader, order: Order, workers: int, session: _core.Session) -> None:
        self._reader, self._order, self._workers, self._session = reader, order, workers, session
        self._epoch: int | None = None
        self._expected: Iterator[Request] = iter(())
        self._loading: Iterator[Any] = iter(())
        self.takes_turns = False  # Otherwise a rank's micro-batches follow one another.
        self.starts = 0  # Of the subprocesses, which takes long.

    def get(self, batch: Batch, number: int) -> Any:
        if number not in batch._loaded:
            request = batch.epoch, self._order.split(batch.samples)[number]
            batch._loaded[number] = self._load(request, batch)
        return batch._loaded[number]

    def borrow(self, batch: Batch, number: int) -> Any:
        """Without disturbing the subprocesses."""
        return self._reader[batch.epoch, self._order.split(batch.samples)[number]]

    def _load(self, request: Request, batch: Batch) -> Any:
        if self._epoch != batch.epoch:
            self._epoch = batch.epoch
            self._reader.find_generators()
        if self._workers == 0:
            return self._reader[request]
        if next(self._expected, None) != request:
            upcoming = itertools.dropwhile(request.__ne__, self._requests(batch))
            self._expected, requests = itertools.tee(upcoming)
            self._loading = load_all(self._reader, requests, self._workers)
            self.starts += 1
            next(self._expected)
        return next(self._loading)

    def _requests(self, start: Batch) -> Iterator[Request]:
        for index in range(start.index, self._order.steps_per_epoch):
            micro_batches = self._order.split(self._order.samples(start.epoch, index))
            shares, place = self._session.shares(len(micro_batches))
            turns = range(place, len(micro_batches), len(shares))
            for number in turns if self.takes_turns else range(*shares[place]):
                yield start.epoch, micro_batches[number]


def own_share(session: _core.Session, micro_batches: int) -> range:
    shares, place = session.shares(micro_batches)
    return range(*shares[place])
