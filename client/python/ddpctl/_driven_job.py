"""A Job whose loop is a framework's.

The framework sees one device with the script's own accumulation. At the first round of a step, the
ranks compute all of the step's micro-batches. Each round then only replays what those recorded, on
every rank alike. So the framework's counters, schedules and callbacks cannot see the workers.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from importlib.metadata import version
from types import CodeType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, default_collate

from ddpctl._alone import set_main
from ddpctl._combined import gather_outputs
from ddpctl._command import present_command
from ddpctl._core import Error
from ddpctl._gradients import Work
from ddpctl._job import Job
from ddpctl._loader_order import LoaderOrder
from ddpctl._random import Use, seed_all
from ddpctl._references import Named
from ddpctl._sampled import Cut
from ddpctl._samples import Batch, own_share
from ddpctl._tensors import copy_to, map_tensors
from ddpctl._train_loop import UNKNOWN

T = TypeVar("T")
# Takes a micro-batch, its number and a factor for its loss, and does both passes. It returns that
# loss, without the factor, and what is to be replayed. Without a number, it is only a trial.
Step = Callable[[Any, int | None, float], tuple[torch.Tensor, Any]]


@dataclass
class Framework:
    tested: dict[str, str]  # By package, the release that the adapter was written against.
    others: list[str]  # Packages that also decide the math, if they are installed.
    world_size: int
    accumulation: int
    set_epoch: Callable[[int], None]
    kept: list[Any]  # As for Job.track.
    roots: list[Named]  # Where else to look for modules, such as a callback's average.
    on_lead: Callable[[bool], None]


class MicroBatch(NamedTuple):
    number: int
    data: Any


def world_size_of(given: int | None) -> int:
    spec = present_command().job.get("spec", {}) if "DDP_ADAPT" not in os.environ else {}
    workers = spec.get("workers", {"min": 1, "max": 1})
    if size := int(os.environ.get("DDP_WORLD_SIZE", "0")) or given:
        return size
    if workers["min"] != workers["max"]:
        raise Error(
            "the job's workers may change, so say how many devices the batch size was written for: "
            "with world_size= in the script, or with ddpctl run --exact --world-size."
        )
    return int(workers["max"])


class DrivenJob(Job):
    def __init__(
        self,
        model: nn.Module,
        optimizer: Any,
        loader: Any,
        device: torch.device,
        framework: Framework,
    ) -> None:
        if not isinstance(loader, DataLoader):
            raise Error(
                f"the training loader is a {type(loader).__name__}, and the job can share out only "
                "one DataLoader. Give it that, or use --world-size without --exact."
            )
        self._framework, self._loader, self._led = framework, loader, False
        self._roots = framework.roots
        packages = [*framework.tested, *framework.others]
        self._libraries = "".join(f", {name} {version(name)}" for name in packages)
        per_step = framework.world_size * framework.accumulation
        self.loader_order: LoaderOrder | None = None
        if isinstance(loader.dataset, IterableDataset):
            size = loader.batch_size or 1
            batches: dict[str, Any] = {"global_batch": size * per_step, "micro_batch": size}
        else:
            self.loader_order = order = LoaderOrder(loader, per_step, framework.set_epoch)
            batches = {"batch_sampler": order, "micro_batch": order.micro_batch}
        variables = present_command().job.get("spec", {}).get("env", {})
        super().__init__(
            model,
            optimizer,
            loader.dataset,
            **batches,
            collate=_collate_of(loader),
            loader_workers=loader.num_workers,
            threads=int(variables.get("OMP_NUM_THREADS", 1)),
            device=device,
        )
        self._number = self._command.number
        self._loop.checks_script = False
        for name, tested in framework.tested.items():
            if not version(name).startswith(f"{tested}."):
                self._warnings.give(
                    f"ddpctl was tested with {name} {tested}, and this is {version(name)}. Install "
                    f'"{name}=={tested}.*", or compare a short run with a plain one.'
                )

    def _before_joining(self) -> None:
        self._reader.start_worker = self._loader.worker_init_fn
        self.track(*self._framework.kept, *filter(None, [self.loader_order]))
        self._math = {"world_size": str(self._framework.world_size)}

    @property
    def shard(self) -> str | None:
        return self._sharding.mode

    @property
    def has_peers(self) -> bool:
        """Whether a call now is one that all ranks make together."""
        is_present = self._number == self._command.number and self._final_digest is None
        return is_present and not self._session.is_alone

    def note(self, text: str) -> None:
        self._warnings.give(text)

    def follow_lead(self) -> None:
        if self._led != (leads := self.is_main_process) or not self._led:
            self._led = leads
            set_main(leads)
            self._framework.on_lead(leads)

    def open(self, last_step: float) -> bool:
        """Returns whether there is still training to do."""
        trains = self._loop.open(int(last_step) if 0 <= last_step < UNKNOWN else UNKNOWN)
        self.follow_lead()
        return trains

    @property
    def position(self) -> tuple[int, int]:
        """The epoch and the index of the next step."""
        return self._loop.at.epoch, self._loop.at.index

    def close(self) -> None:
        if not self._loop.is_past:
            self._loop.close()
        self.follow_lead()

    def begin_step(self, epoch: int, index: int, most_rounds: int | None = None) -> list[list[int]]:
        """For each of its rounds, the micro-batches' sizes. A process that has joined is put at
        the job's place, whatever it asks for."""
        batch, width = self._loop.batch_at(epoch, index), self._framework.world_size
        self.follow_lead()
        if batch is None:
            return []
        parts = self._order.split(batch.samples)
        if self._order.stream and self._loader.drop_last:
            parts = [each for each in parts if len(each) == self._order.micro_batch]
        if most_rounds is not None:
            parts = parts[: (most_rounds - batch.index * self._framework.accumulation) * width]
        batch.samples, sizes = Cut(parts), list(map(len, parts))
        return [sizes[first : first + width] for first in range(0, len(sizes), width)]

    def is_at_epochs_end(self) -> bool:
        """Once the step is computed, since a stream holds only one."""
        has_more = self._order.has(*self.position)
        self._loop.reseed()
        return not has_more

    @property
    def _batch(self) -> Batch:
        assert self._loop.batch is not None
        return self._loop.batch

    def _own_numbers(self, count: int) -> Sequence[int]:
        shares, place = self._session.shares(count)
        turns = range(place, count, len(shares))
        return turns if self._feed.takes_turns else own_share(self._session, count)

    def some_micro_batch(self) -> Any:
        """One that this rank has to read anyway."""
        own = self._own_numbers(len(self._order.split(self._batch.samples)))
        data = self._feed.get(self._batch, own[0]) if own else self._feed.borrow(self._batch, 0)
        self._loop.reseed()
        return copy_to(torch.device("cpu"), data)

    def of_each_micro_batch(self, function: Callable[[Any], T]) -> list[T]:
        count = len(self._order.split(self._batch.samples))
        return self._share(lambda number: function(self._feed.get(self._batch, number)), count)

    def infer(self, function: Callable[[Any], T], items: list[Any], first: int) -> list[T]:
        """Every rank has the `items`, and gets all results. `first` counts the earlier ones."""

        def one(number: int) -> T:
            seed_all(self._order.seed, Use.EVALUATION, first + number)
            return function(items[number])

        return self._share(one, len(items), self._lent)

    def with_weights(self, function: Callable[[], T]) -> T:
        """Every rank runs it, and needs all of the model for that."""

        def attempt() -> T:
            with self._lent():
                return function()

        return self._session.commit(attempt) if self.shard == "weights" else function()

    def _lent(self) -> AbstractContextManager[Any]:
        return self._sharding.weights.for_inference() if self._sharding.weights else nullcontext()

    def _share(
        self,
        function: Callable[[int], T],
        count: int,
        context: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> list[T]:
        def attempt() -> dict[int, T]:
            with context():
                own = [(number, function(number)) for number in self._own_numbers(count)]
            return dict(gather_outputs(self._session, "a Trainer's batch", own))

        results = self._session.commit(attempt)
        self.reseed()
        return [results[number] for number in range(count)]

    def reseed(self) -> None:
        self._loop.next_call()
        self._loop.reseed()
        self.follow_lead()

    def train(
        self, step: Step, code: CodeType, weights: list[float], scaler: Any
    ) -> list[tuple[float, Any]]:
        """Leaves in `.grad` the gradient of the losses times their `weights`. Returns each one's
        loss and record. `code` is the script's own, for messages."""
        records: dict[int, tuple[Any, Any]] = {}

        def loss_of(given: Any) -> Any:
            if not isinstance(given, MicroBatch):
                return step(given, None, 1)[0]
            factor = weights[given.number] * len(weights)  # The job takes their mean.
            records[given.number] = record = step(given.data, given.number, factor)
            return record[0].float() * factor, 1

        def share_records() -> None:
            own = map_tensors(_as_number, list(records.items()))
            records.update(gather_outputs(self._session, "a Trainer's step", own))

        if scaler is not None:  # A rank without a micro-batch must have it ready too.
            scaler.scale(torch.ones((), device=self.device))
        self._share_records = share_records
        self.backward(_NamedAfter(loss_of, code), self._batch)
        self.follow_lead()
        return [records[number] for number in range(len(weights))]

    def _adjust(self, work: Work) -> Work:
        batch = self._batch  # Its place is also known after a framework's own resume.
        return replace(
            work,
            load=lambda number: MicroBatch(number, work.load(number)),
            borrow=lambda number: MicroBatch(number, work.borrow(number)),
            seed=lambda number: seed_all(
                self._order.seed, Use.MICRO_BATCH, batch.epoch, batch.index, number
            ),
            differentiates=True,
            conclude=self._share_records,
        )

    def once(self, action: Callable[[Any], T], content: Any = None) -> T | None:
        """All ranks call it, and get what `action` returned on the main one. If that is lost
        meanwhile, the next one does it. `action` gets `content` with whole tensors."""

        def attempt() -> Any:
            self._session.gather("a Trainer's saving", [], b"")
            whole = self._sharding.whole_on_first_rank(content)
            self.follow_lead()
            own = [action(whole)] if self.is_main_process else []
            return next(iter(gather_outputs(self._session, "a Trainer's saving", own)), None)

        result: T | None = self._session.commit(attempt)
        self.reseed()
        return result

    def _model_files(self) -> dict[str, list[bytes]]:
        self.follow_lead()  # The main process may have been lost after the script's last call.
        return super()._model_files()


class _NamedAfter:
    def __init__(self, function: Callable[[Any], Any], code: CodeType) -> None:
        self._function, self.__code__ = function, code

    def __call__(self, data: Any) -> Any:
        return self._function(data)


def _as_number(value: Any) -> Any:
    return value.item() if isinstance(value, torch.Tensor) and value.ndim == 0 else value


def _collate_of(loader: DataLoader[Any]) -> Callable[[list[Any]], Any] | None:
    collate: Any = loader.collate_fn
    if loader.batch_sampler is None:  # Its data set gives whole batches.
        return lambda items: collate(items[0])
    return None if collate is default_collate else collate
