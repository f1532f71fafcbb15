"""Runs a function over a data set without gradients, shared among the ranks."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ddpctl import _core
from ddpctl._combined import gather_outputs
from ddpctl._modes import in_mode
from ddpctl._order import from_turns, split
from ddpctl._outcome import means_of, parts_of, weighted
from ddpctl._random import Use, seed_all
from ddpctl._references import modules_of, name_of, variables_of
from ddpctl._samples import Reader, load_all, own_share
from ddpctl._stream import Stream
from ddpctl._tensors import copy_to, join, map_tensors
from ddpctl._warnings import Warnings

NO_EPOCH = 1 << 63
MicroBatches = Iterator[tuple[int, Any, int]]  # Each with its number and its size.


@dataclass
class Inference:
    session: _core.Session
    warnings: Warnings
    function: Callable[[Any], Any]
    reader: Reader
    samples: int
    stream: Stream | None
    micro_batch: int
    models: list[nn.Module]
    device: torch.device
    loader_workers: int
    checks_collate: bool
    with_weights: Callable[[], AbstractContextManager[Any]]

    def evaluate(self) -> dict[str, float]:
        def attempt() -> tuple[dict[str, float], str]:
            before = _marks(self.function)
            with self.with_weights():
                metrics = [weighted(*parts_of(each, size)) for each, size in self._own_results()]
            changed = [
                name for name, mark in _marks(self.function).items() if before.get(name) != mark
            ]
            metrics, names = self.session.gather(
                f"job.evaluate with {self.samples} samples", metrics, "".join(changed[:1]).encode()
            )
            return means_of(self._in_order(metrics)), max(names).decode() if len(names) > 1 else ""

        means, collected = self._commit(attempt)
        if collected:
            self.warnings.give(
                f"{name_of(self.function)} changes the variable {collected}, but each rank runs it "
                "on only its share of the samples. Use job.predict to get the outputs for all of "
                "them.",
            )
        return dict(means)

    def predict(self) -> Any:
        def attempt() -> list[Any]:
            with self.with_weights():
                own = [
                    map_tensors(lambda each: each.to("cpu", copy=True), each)
                    for each, _ in self._own_results()
                ]
            activity = f"job.predict with {self.samples} samples"
            return self._in_order(gather_outputs(self.session, activity, own))

        return join(self._commit(attempt))

    def _check_collate(self, samples: list[int]) -> None:
        if self.checks_collate and self.reader.collate_is_random(samples):
            self.warnings.give(
                "the job's collate function is random, as MixUp is, and evaluation uses it too. "
                "Give job.evaluate or job.predict a collate of its own, such as "
                "torch.utils.data.default_collate."
            )
        self.checks_collate = False

    def _commit(self, attempt: Callable[[], Any]) -> Any:
        with in_mode([*self.models, *modules_of(self.function)], training=False), torch.no_grad():
            return self.session.commit(attempt)

    def _own_results(self) -> Iterator[tuple[Any, int]]:
        for number, data, size in (
            self._own_turns(self.stream) if self.stream else self._own_share()
        ):
            self.session.check_generation()
            seed_all(self.reader.seed, Use.EVALUATION, number)
            yield self.function(copy_to(self.device, data)), size

    def _own_share(self) -> MicroBatches:
        micro_batches = split(list(range(self.samples)), self.micro_batch)
        self._check_collate(micro_batches[0])
        share = own_share(self.session, len(micro_batches))
        requests = ((NO_EPOCH, micro_batches[number]) for number in share)
        for number, data in zip(
            share, load_all(self.reader, requests, self.loader_workers), strict=True
        ):
            yield number, data, len(micro_batches[number])

    def _own_turns(self, stream: Stream) -> MicroBatches:
        """Nobody knows how long a stream is, so the ranks take turns."""
        shares, place = self.session.shares(1)
        self.samples = 0
        stream.drain()  # What an attempt that was given up has left.
        for number in itertools.count():
            if not (samples := stream.samples(self.reader.seed, NO_EPOCH, number)):
                return
            self._check_collate(samples)
            self.samples += len(samples)
            if number % len(shares) == place:
                yield number, self.reader[NO_EPOCH, samples], len(samples)

    def _in_order(self, by_rank: list[Any]) -> list[Any]:
        return from_turns(by_rank, len(self.session.shares(1)[0])) if self.stream else by_rank


def _marks(function: Any) -> dict[str, object]:
    """For each of a function's variables, something that changes if it collects results there."""

    def mark(value: Any, inner: bool = False) -> object:
        if isinstance(value, dict) and not inner:
            return [mark(each, inner=True) for each in value.values()]
        if isinstance(value, list | set | dict):
            return len(value)
        if isinstance(value, torch.Tensor) and not value.is_inference():
            return id(value), value._version
        return repr(value) if isinstance(value, int | float) else None

    return {name: mark(value) for name, value in variables_of(function).items()}
