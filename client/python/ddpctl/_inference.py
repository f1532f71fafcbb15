"""Runs a function over a data set without gradients, shared among the ranks."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ddpctl import _core
from ddpctl._combined import gather_outputs
from ddpctl._modes import in_mode
from ddpctl._order import split
from ddpctl._outcome import means_of, parts_of, weighted
from ddpctl._random import Use, seed_all
from ddpctl._references import modules_of, name_of, variables_of
from ddpctl._samples import Reader, load_all, own_share
from ddpctl._tensors import copy_to, join, map_tensors
from ddpctl._warnings import warn

NO_EPOCH = 1 << 63


@dataclass
class Inference:
    session: _core.Session
    function: Callable[[Any], Any]
    reader: Reader
    samples: int
    micro_batch: int
    models: list[nn.Module]
    device: torch.device
    loader_workers: int

    def evaluate(self) -> dict[str, float]:
        def attempt() -> tuple[dict[str, float], str]:
            before = _marks(self.function)
            metrics = [weighted(*parts_of(outcome, size)) for outcome, size in self._own_results()]
            changed = [
                name for name, mark in _marks(self.function).items() if before.get(name) != mark
            ]
            metrics, names = self.session.gather(
                f"job.evaluate with {self.samples} samples", metrics, "".join(changed[:1]).encode()
            )
            return means_of(metrics), max(names).decode() if len(names) > 1 else ""

        means, collected = self._commit(attempt)
        if collected:
            warn(
                self.session,
                f"{name_of(self.function)} changes the variable {collected}, but each rank runs it "
                "on only its share of the samples. Use job.predict to get the outputs for all of "
                "them.",
            )
        return dict(means)

    def predict(self) -> Any:
        def attempt() -> list[Any]:
            own = [
                map_tensors(lambda each: each.to("cpu", copy=True), each)
                for each, _ in self._own_results()
            ]
            return gather_outputs(self.session, f"job.predict with {self.samples} samples", own)

        return join(self._commit(attempt))

    def warn_of_random_collate(self) -> None:
        with suppress(Exception):  # The real attempt will raise it, with its proper traceback.
            if self.reader.collate_is_random(list(range(min(self.samples, self.micro_batch)))):
                warn(
                    self.session,
                    "the job's collate function is random, as MixUp is, and evaluation uses it "
                    "too. Give job.evaluate or job.predict a collate of its own, such as "
                    "torch.utils.data.default_collate.",
                )

    def _commit(self, attempt: Callable[[], Any]) -> Any:
        with in_mode([*self.models, *modules_of(self.function)], training=False), torch.no_grad():
            return self.session.commit(attempt)

    def _own_results(self) -> Iterator[tuple[Any, int]]:
        micro_batches = split(list(range(self.samples)), self.micro_batch)
        share = own_share(self.session, len(micro_batches))
        requests = ((NO_EPOCH, micro_batches[number]) for number in share)
        for number, data in zip(
            share, load_all(self.reader, requests, self.loader_workers), strict=True
        ):
            self.session.check_generation()
            seed_all(self.reader.seed, Use.EVALUATION, number)
            yield self.function(copy_to(self.device, data)), len(micro_batches[number])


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
