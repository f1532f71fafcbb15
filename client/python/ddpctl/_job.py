"""The face of the package."""

import atexit
import json
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, SupportsFloat

import torch

from ddpctl import _core, _setup
from ddpctl._checks import LARGEST_BATCH, LARGEST_SEED, length_of, whole_number
from ddpctl._gradients import Gradients, Work
from ddpctl._modes import in_mode
from ddpctl._outcome import Outcome, means_of, number, parts_of, weighted
from ddpctl._random import Use, seed_all
from ddpctl._replica import Models, Optimizers, Replica
from ddpctl._samples import Batch, Collate, Feed, Reader, load_all, own_share
from ddpctl._snapshot import pack_weights
from ddpctl._tensors import copy_to
from ddpctl._train_loop import TrainLoop

USUAL_MICRO_BATCHES = 4
# Of work that is measured before the shares may change. A change restarts the loader subprocesses.
BALANCE_SECONDS, BALANCE_SECONDS_WITH_LOADERS = 0.25, 5.0
NO_EPOCH = 1 << 63


class Job:
    """Makes a single-device training loop run on any number of workers, with one result.

        job = ddpctl.Job(model, optimizer, dataset, global_batch=256)
        for epoch in job.epochs(10):
            for batch in job.batches():
                optimizer.zero_grad()
                loss = job.backward(loss_of, batch)
                optimizer.step()

    Every rank runs the whole script and gets the same answers from the job.

    Args:
        model: A module, or a list or dictionary of them. It is moved to `device`, not wrapped.
        optimizer: An optimizer, or a list of them.
        dataset: Anything with `__len__` and `__getitem__`.
        global_batch: Samples a step, over all workers together.
        micro_batch: Samples that are computed at once; by default a quarter of the batch. It is
            part of the math, and a worker takes whole micro-batches.
        seed: Decides the orders, dropout and augmentation. The job seeds the global generators.
        shuffle: Whether each epoch has a new order.
        drop_last: Whether to skip an epoch's short last batch.
        collate: As a DataLoader's `collate_fn`.
        loader_workers: Subprocesses that read ahead, for each rank.
        threads: PyTorch's threads on a CPU. They are part of the math.
        device: By default the worker's; without one, a GPU if there is any.
        output: The folder for checkpoints and results, unless the command line gives one.
        resume: Whether to continue from the checkpoints in `output`.
        exact: False lets through what would make the result depend on the workers.
    """

    def __init__(
        self,
        model: Models,
        optimizer: Optimizers,
        dataset: Any,
        *,
        global_batch: int,
        micro_batch: int | None = None,
        seed: int = 0,
        shuffle: bool = True,
        drop_last: bool = False,
        collate: Collate | None = None,
        loader_workers: int = 0,
        threads: int = 1,
        device: torch.device | str | None = None,
        output: str | os.PathLike[str] | None = None,
        resume: bool = False,
        exact: bool = True,
    ) -> None:
        samples = length_of(dataset)
        global_batch = whole_number("global_batch", global_batch, 1, LARGEST_BATCH)
        size = -(-global_batch // USUAL_MICRO_BATCHES) if micro_batch is None else micro_batch
        self._micro_batch = whole_number("micro_batch", size, 1)
        self._seed = whole_number("seed", seed, 0, LARGEST_SEED)
        self._loader_workers = whole_number("loader_workers", loader_workers, 0, 1024)
        self._collate, self._exact = collate, exact
        schedule = _core.Schedule(samples, global_batch, self._seed, shuffle, drop_last)
        self.steps_per_epoch = schedule.steps_per_epoch
        self.device = _setup.choose_device(device)
        torch.set_num_threads(whole_number("threads", threads, 1, 1024))
        if exact:
            _setup.make_deterministic()
        self._replica = Replica(model, optimizer, self.device)
        reader = Reader(dataset, collate, self._seed)

        batches = {"global_batch": global_batch, "micro_batch": self._micro_batch}
        order = {"seed": self._seed, "shuffle": shuffle, "drop_last": drop_last}
        data = {"the data set's length": samples, "the data's digest": self._probe(reader)}
        math = {key: str(value) for key, value in (batches | order | data).items()}
        plan = batches | {
            "train_samples": samples,
            "steps_per_epoch": self.steps_per_epoch,
            "last_batch": len(schedule.samples(0, self.steps_per_epoch - 1)),
            "parameters": sum(each.numel() for each in self._replica.parameters),
            "mixed_history": not exact,
        }
        self._join(reader, schedule, math | self._replica.describe(), plan, output, resume)

    def _probe(self, reader: Reader) -> str:
        digest = reader.probe() if self._exact else "unknown"
        if self._exact and reader.probe() != digest:
            raise _core.Error(
                "dataset gave two results for one sample. It must draw only from the global "
                "generators of torch, numpy and random. Or pass exact=False."
            )
        return digest

    def _join(
        self,
        reader: Reader,
        schedule: _core.Schedule,
        math: dict[str, str],
        plan: dict[str, Any],
        output: str | os.PathLike[str] | None,
        resume: bool,
    ) -> None:
        link, job = _setup.connect()
        fingerprint = _setup.fingerprint_of(self.device)
        description = math | self._replica.describe_layout()
        if self._exact and not job.get("spec", {}).get("mix_fingerprints"):
            description["their fingerprint"] = fingerprint
        self._session = session = _core.Session(
            link,
            _setup.choose_settings(job, output, resume, math, fingerprint),
            list(description.items()),
            json.dumps(plan),
            BALANCE_SECONDS_WITH_LOADERS if self._loader_workers else BALANCE_SECONDS,
        )
        self._feed = Feed(reader, schedule, self._micro_batch, self._loader_workers, session)
        self._loop = TrainLoop(self._replica, session, schedule, self._seed, fingerprint)
        self._gradients = Gradients(self._replica, session, self._feed)
        self._finished = False
        if link or session.has_output:
            atexit.register(self._at_exit, os.getpid())
        # One that starts late enters at its loop, so that the others train on until then.
        starts_late = bool(job.get("attached"))
        session.set_alone(starts_late)
        self._loop.reseed() if starts_late else self._loop.enter()

    @property
    def step(self) -> int:
        """The number of batches that the loop has been given."""
        return self._loop.at.step

    @property
    def is_main_process(self) -> bool:
        """True on one rank, for things that should happen once. It moves as workers come and go."""
        return self._session.leads and not self._loop.repeats

    @property
    def leads(self) -> bool:
        """Another name for `is_main_process`."""
        return self.is_main_process

    def track(self, *objects: Any) -> None:
        """Has checkpoints and new workers get these too: dictionaries, or objects with
        `state_dict` and `load_state_dict`, such as schedulers and gradient scalers."""
        for each in objects:
            if not isinstance(each, dict) and not hasattr(each, "load_state_dict"):
                raise _core.Error(
                    f"a {type(each).__name__} cannot be tracked. Put it in a dictionary."
                )
            self._replica.tracked.append(each)

    def epochs(self, count: int) -> Iterator[int]:
        """The epochs from the job's present one to before `count`."""
        return self._loop.epochs(whole_number("the count of epochs", count, 0, 10**9))

    def batches(self) -> Iterator[Batch]:
        """What is left of the present epoch."""
        return self._loop.batches()

    def steps(self, count: int) -> Iterator[Batch]:
        """Batches, across epochs, until the job has had `count`."""
        return self._loop.steps(whole_number("the count of steps", count, 0, 10**12))

    def backward(
        self, loss_of: Callable[[Any], Outcome], batch: Batch, *, scaler: Any = None
    ) -> torch.Tensor:
        """Does what `loss_of(data).backward()` does for the whole batch, and returns the loss.

        `loss_of` gets one micro-batch, on `device`. It returns its mean loss; or `(loss, count)`,
        if that is a mean over `count` tokens and not over the samples; or a dictionary with
        "loss", perhaps "count", and other means to log. It may run more than once for a
        micro-batch, and on any rank. `scaler` is a `torch.amp.GradScaler`.
        """
        if batch is not self._loop.batch:
            raise _core.Error("job.backward takes the batch that the job's loop gave last.")
        place = self._loop.next_call()
        self._replica.check_parameters()
        if scaler is not None and not any(scaler is each for each in self._replica.tracked):
            raise _core.Error("the scaler would be lost with a worker. Call job.track(scaler).")
        if not self._loop.has_loss and not self._loop.carries_gradients:
            self._loop.carries_gradients = any(
                each.grad is not None for each in self._replica.parameters
            )

        def prepare(index: int) -> Any:
            data = copy_to(self.device, self._feed.get(batch, index))
            seed_all(self._seed, Use.MICRO_BATCH, *place, index)
            return data

        size = self._micro_batch
        sizes = [min(size, len(batch) - first) for first in range(0, len(batch), size)]
        scale = None if scaler is None else scaler.scale(torch.ones((), device=self.device))
        work = Work(loss_of, sizes, prepare, scale, audit=self._exact and self.step == 1)
        result = self._gradients.compute(work)
        self._session.add_loss(result.means["loss"])
        self._session.log([each for each in result.means.items() if each[0] != "loss"])
        self._loop.has_loss = True
        self._loop.checkpoint_is_due |= result.checkpoint_is_due
        self._loop.reseed()
        return torch.tensor(result.means["loss"])

    def evaluate(
        self,
        function: Callable[[Any], Outcome],
        dataset: Any,
        *,
        name: str = "validation",
        micro_batch: int | None = None,
    ) -> dict[str, float]:
        """The means of what `function` returns over `dataset`, each sample counted once.

        The ranks share the work, in evaluation mode and without gradients. The means are also
        logged, with `name` in front. The checkpoint with the lowest "validation_loss" is kept.
        """
        samples = range(length_of(dataset))
        size = (
            self._micro_batch
            if micro_batch is None
            else whole_number("micro_batch", micro_batch, 1)
        )
        reader = Reader(dataset, self._collate, self._seed)

        def attempt() -> dict[str, float]:
            share = own_share(self._session, -(-len(samples) // size))
            requests = ((NO_EPOCH, list(samples[index * size :][:size])) for index in share)
            metrics = []
            for index, data in zip(
                share, load_all(reader, requests, self._loader_workers), strict=True
            ):
                self._session.check_generation()
                seed_all(self._seed, Use.EVALUATION, index)
                outcome = function(copy_to(self.device, data))
                metrics.append(weighted(*parts_of(outcome, len(samples[index * size :][:size]))))
            return means_of(
                self._session.gather(f"job.evaluate with {len(samples)} samples", metrics)
            )

        with in_mode(self._replica.model, training=False), torch.no_grad():
            means = self._session.commit(attempt)
        self.log(**{f"{name}_{key}": value for key, value in means.items()})
        if name == "validation" and "loss" in means:
            self._loop.validated(means["loss"])
        self._loop.next_call()
        self._loop.reseed()
        return means

    def log(self, **values: SupportsFloat) -> None:
        """Shows numbers in `ddpctl status`, and adds them to the step's line in metrics.jsonl."""
        self._session.log([(name, number(value)) for name, value in values.items()])

    def save(self, content: Any, path: str | os.PathLike[str]) -> None:
        """`torch.save` on one rank, whole or not at all. Every rank calls it."""

        def attempt() -> None:
            self._session.gather("job.save", [])
            if self.is_main_process:
                draft = Path(f"{os.fspath(path)}.{os.getpid()}.draft")
                try:
                    torch.save(content, draft)
                    draft.replace(path)
                finally:
                    draft.unlink(missing_ok=True)

        self._session.commit(attempt)

    def digest(self) -> str:
        """Of the models' weights and buffers. It is equal for runs that were the same."""
        return self._replica.digest()

    def finish(self) -> None:
        """Compares the ranks' weights and writes the results. It happens by itself at exit."""
        if self._finished:
            return
        self._loop.reach_the_end()
        self._loop.compare_replicas("the end of the script")
        self._session.finish(self.digest(), lambda: pack_weights(self._replica.tensors()))
        self._finished = True

    def _at_exit(self, pid: int) -> None:
        if os.getpid() != pid:
            return None
        if failure := getattr(sys, "last_value", None):
            return self._fail(failure)
        try:
            self.finish()
        except Exception as error:  # An exception here would not change the exit status.
            traceback.print_exc()
            self._fail(error)
            sys.stdout.flush()
            os._exit(1)
        return None

    def _fail(self, error: BaseException) -> None:
        self._session.fail(f"{type(error).__name__}: {error}".encode(errors="replace"))
