"""The face of the package."""

import atexit
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, SupportsFloat

import torch

from ddpctl import _core, _setup
from ddpctl._checks import (
    LARGEST_BATCH,
    LARGEST_SEED,
    is_stream,
    length_of,
    memory_size,
    one_of,
    whole_number,
)
from ddpctl._combined import Combine
from ddpctl._command import present_command
from ddpctl._fidelity import Fidelity
from ddpctl._files import write_durably
from ddpctl._gradients import Gradients, Work
from ddpctl._inference import Inference
from ddpctl._initial_weights import InitialWeights
from ddpctl._leaf import Leaves, Sums
from ddpctl._model_file import model_file
from ddpctl._order import Order
from ddpctl._outcome import Outcome, number
from ddpctl._random import Use, scripts_seed, seed_all
from ddpctl._references import Named, code_of
from ddpctl._replica import Models, Optimizers, Replica, as_one
from ddpctl._sampled import sampled_batches
from ddpctl._samples import Batch, Collate, Feed, Reader
from ddpctl._shard_choice import check_shardable
from ddpctl._sharded_gradients import ShardedGradients
from ddpctl._sharding import Sharding, Wishes
from ddpctl._stream import Stream
from ddpctl._tensors import copy_to
from ddpctl._train_loop import Batches, TrainLoop
from ddpctl._transports import Transports, choose_library
from ddpctl._warnings import Warnings

USUAL_MICRO_BATCHES = 4
# Of work that is measured before the shares may change. A change restarts the loader subprocesses.
BALANCE_SECONDS, BALANCE_SECONDS_WITH_LOADERS = 0.25, 5.0
TWO_RESULTS = (
    "dataset gave two results for one sample. It must draw only from the global generators of "
    "torch, numpy and random, or from generators that it keeps. Or pass exact=False."
)
TWO_STREAMS = (
    "dataset began with other samples when it was iterated again. Seed whatever shuffles it, and "
    "give it state_dict and load_state_dict if it keeps its place. Or pass exact=False."
)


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
        dataset: Anything with `__len__` and `__getitem__`; or with `__iter__`, which every rank
            then reads whole, in its own order and without subprocesses.
        global_batch: Samples a step, over all workers together.
        micro_batch: Samples that are computed at once; by default a quarter of the batch. It is
            part of the math, and a worker takes whole micro-batches.
        seed: Decides the orders, dropout and augmentation. By default it is what the script gave to
            `torch.manual_seed`, or else 0. The job seeds the global generators.
        shuffle: Whether each epoch has a new order.
        drop_last: Whether to skip an epoch's short last batch.
        sampler: As a DataLoader's, in place of `shuffle`.
        batch_sampler: As a DataLoader's, in place of `global_batch` too. It gives global batches.
        collate: As a DataLoader's `collate_fn`.
        loader_workers: Subprocesses that read ahead, for each rank.
        threads: PyTorch's threads on a CPU. They are part of the math.
        device: By default the worker's; without one, a GPU if there is any.
        output: The folder for checkpoints and results, unless the command line gives one.
        resume: Whether to continue from the checkpoints in `output`.
        shard: "optimizer" shares out the optimizers' state, "weights" also the weights and
            gradients, and "auto" as little as fits. None of them changes the result.
        init: A safetensors file, or a folder of them, with the first weights. The model may then
            be on the meta device.
        memory_limit: For each rank, such as "8GB". With it, `shard` is "auto" by default.
        reduction: "fast" leaves the sum to the library's all-reduce, which gives up exactness.
        exact: False lets through what would make the result depend on the workers.
    """

    # For a framework's adapter.
    _roots: Sequence[Named] = ()
    _libraries = ""
    _math: Mapping[str, str] = {}

    def __init__(
        self,
        model: Models,
        optimizer: Optimizers,
        dataset: Any,
        *,
        global_batch: int | None = None,
        micro_batch: int | None = None,
        seed: int | None = None,
        shuffle: bool = True,
        drop_last: bool = False,
        sampler: Any = None,
        batch_sampler: Any = None,
        collate: Collate | None = None,
        loader_workers: int = 0,
        threads: int = 1,
        device: torch.device | str | None = None,
        output: str | os.PathLike[str] | None = None,
        resume: bool = False,
        exact: bool = True,
        reduction: str = "exact",
        shard: str | None = None,
        init: str | os.PathLike[str] | None = None,
        memory_limit: int | str | None = None,
    ) -> None:
        self._command = present_command()
        streams, samples = is_stream(dataset), length_of(dataset)
        if streams and (sampler is not None or batch_sampler is not None):
            raise _core.Error("dataset is iterable, and has its own order. Remove the sampler.")
        if batch_sampler is None:
            global_batch = whole_number("global_batch", global_batch, 1, LARGEST_BATCH)
        own_seed = scripts_seed() if seed is None else whole_number("seed", seed, 0, LARGEST_SEED)
        sampled = sampled_batches(sampler, batch_sampler, samples, global_batch, drop_last)
        global_batch = global_batch or max(sampled.sizes if sampled else ())
        stream = Stream(dataset, global_batch, drop_last) if streams else None
        size = -(-global_batch // USUAL_MICRO_BATCHES) if micro_batch is None else micro_batch
        self._order = order = Order(
            samples,
            global_batch,
            whole_number("micro_batch", size, 1),
            shuffle,
            drop_last,
            own_seed,
            seed_is_given=seed is not None,
            sampled=sampled,
            stream=stream,
        )
        self._loader_workers = whole_number("loader_workers", loader_workers, 0, 1024)
        self._collate, self._exact = collate, exact
        self._in_tree = one_of("reduction", reduction, "exact", "fast") == "exact"
        self._command.make_room()
        self.device = _setup.choose_device(device)
        torch.set_num_threads(whole_number("threads", threads, 1, 1024))
        if exact:
            _setup.make_deterministic()
        spec = self._command.job.get("spec", {})
        limit, shard = (
            memory_size(spec.get("memory_limit") or memory_limit),
            spec.get("shard") or shard,
        )
        shard = one_of("shard", shard or (limit and "auto"), None, "optimizer", "weights", "auto")
        first_weights = InitialWeights(init, model := as_one(model))
        first_weights.prepare(model)
        self._wishes = Wishes(shard, first_weights, bool(shard or init), limit)
        self._replica = Replica(
            model, optimizer, self.device, not self._wishes.starts_apart, self._roots
        )
        check_shardable(self._replica, None if shard == "auto" else shard)
        self._reader = reader = Reader(stream or dataset, collate, order.stated_seed)
        digests = self._probe(reader)
        reader.seed = order.seed

        batches = {"global_batch": global_batch, "micro_batch": order.micro_batch}
        shuffling = {"seed": order.stated_seed, "shuffle": shuffle, "drop_last": drop_last}
        data = {
            "the data set's length": samples,
            "the data's digest": digests[0],
            "the samples' digest": digests[1],
        }
        if sampled:
            data["the sampler's digest"] = sampled.digest
        math = {key: str(value) for key, value in (batches | shuffling | data).items()}
        plan = batches | {
            "train_samples": samples,
            "steps_per_epoch": order.steps_per_epoch,
            "last_batch": order.sizes(order.steps_per_epoch)[-1],
            "parameters": sum(each.numel() for each in self._replica.parameters),
            "mixed_history": digests[1] == "unknown" or not self._in_tree,
        }
        self._before_joining()
        self._join(reader, math | dict(self._math) | self._replica.describe(), plan, output, resume)
        if exact and digests[1] == "unknown":
            self._warnings.give(TWO_RESULTS)

    def _before_joining(self) -> None:
        pass

    def _adjust(self, work: Work) -> Work:
        return work

    def _probe(self, reader: Reader) -> tuple[str, str]:
        if not self._exact:
            return "unknown", "unknown"
        if self._order.stream:
            if (digest := self._order.stream.probe(reader.seed)) is None:
                raise _core.Error(TWO_STREAMS)
            return digest, digest
        first, second = reader.probe(), reader.probe()
        if first[0] != second[0]:
            raise _core.Error(TWO_RESULTS)
        return first[0], first[1] if first == second else "unknown"

    def _join(
        self,
        reader: Reader,
        math: dict[str, str],
        plan: dict[str, Any],
        output: str | os.PathLike[str] | None,
        resume: bool,
    ) -> None:
        command, job = self._command, self._command.job
        fingerprint = _setup.fingerprint_of(self.device) + self._libraries
        description = math | self._replica.describe_layout()
        library = choose_library(self.device)
        description |= {
            "the transport": library or "host",
            "the reduction": str(self._in_tree),
            "shard": str(self._wishes.mode),
        }
        if self._exact and not job.get("spec", {}).get("mix_fingerprints"):
            description["their fingerprint"] = fingerprint
        self._session = session = command.open(
            _setup.choose_settings(job, command.number, output, resume, math, fingerprint),
            description,
            plan | {"job_number": command.number + 1, "transport": library},
            BALANCE_SECONDS_WITH_LOADERS if self._loader_workers else BALANCE_SECONDS,
        )
        self._warnings = warnings = Warnings(session)
        loaders = 0 if self._order.stream else self._loader_workers
        self._feed = Feed(reader, self._order, loaders, session)
        self._transports = Transports(session, self.device, library)
        self._sharding = Sharding(self._replica, session, self._transports, warnings, self._wishes)
        self._loop = TrainLoop(
            self._replica,
            command,
            session,
            self._order,
            reader,
            fingerprint,
            warnings,
            self._sharding,
            self._exact,
        )
        parts = self._replica, session, self._feed, warnings, self._transports, self._in_tree
        self._gradients = Gradients(*parts)
        self._fidelity = Fidelity(self._replica, reader, self._order, session, warnings)
        self._scaler: Any = None
        self._final_digest: str | None = None
        if command.link:
            command.finish_present = self._retire
        self._exit_hook = partial(self._at_exit, os.getpid())
        if command.link or session.output:
            atexit.register(self._exit_hook)
        # One that starts late enters at its loop, so that the others train on until then.
        waits = command.starts_late and not self._wishes.starts_apart
        session.set_alone(waits)
        self._loop.reseed() if waits else self._loop.enter()
        if (weights := self._sharding.weights) is not None:
            self._gradients = sharded = ShardedGradients(self._sharding.shards, weights, *parts)
            self._feed.takes_turns, self._fidelity.sketch_gradients = True, sharded.sketch_gradients
            rounding = self._fidelity.rounding
            rounding.pack, rounding.unpack = weights.lending.pack, weights.lending.unpack

    @property
    def steps_per_epoch(self) -> int:
        """For an iterable data set, it follows from the length that it claims."""
        if not self._order.steps_per_epoch:
            raise _core.Error("dataset has no length, so nobody knows the steps of an epoch.")
        return self._order.steps_per_epoch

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
        `state_dict` and `load_state_dict`, which the job cannot find by itself."""
        for each in objects:
            if not isinstance(each, dict) and not hasattr(each, "load_state_dict"):
                raise _core.Error(
                    f"a {type(each).__name__} cannot be tracked. Put it in a dictionary."
                )
            self._replica.tracked.append(each)

    def epochs(self, count: int) -> Iterator[int]:
        """The epochs from the job's present one to before `count`."""
        return self._loop.epochs(whole_number("the count of epochs", count, 0, 10**9))

    def batches(self) -> Batches:
        """What is left of the present epoch."""
        return self._loop.batches()

    def steps(self, count: int) -> Iterator[Batch]:
        """Batches, across epochs, until the job has had `count`."""
        return self._loop.steps(whole_number("the count of steps", count, 0, 10**12))

    def backward(
        self,
        loss_of: Callable[[Any], Any],
        batch: Batch,
        *,
        scaler: Any = None,
        combine: Combine | None = None,
    ) -> torch.Tensor:
        """Does what `loss_of(data).backward()` does for the whole batch, and returns the loss.

        `loss_of` gets one micro-batch, on `device`. It returns its mean loss; or `(loss, count)`,
        if that is a mean over `count` tokens and not over the samples; or a dictionary with
        "loss", perhaps "count", and other means to log. It may run more than once for a
        micro-batch, and on any rank. `scaler` is a `torch.amp.GradScaler`.

        With `combine`, `loss_of` returns the micro-batch's features: a tensor with a row for each
        sample, or a tuple or dictionary of such. `combine` gets those of the whole batch, and
        returns the loss. That is for losses that compare samples with each other.
        """
        if batch is not self._loop.batch:
            raise _core.Error("job.backward takes the batch that the job's loop gave last.")
        place = self._loop.next_call()
        self._replica.check_parameters()
        self._loop.settle()
        if scaler is not None and scaler is not self._scaler:
            if not self._replica.keeps(scaler):
                raise _core.Error("the scaler would be lost with a worker. Call job.track(scaler).")
            self._scaler = scaler
        if not self._loop.has_loss and not self._loop.carries_gradients:
            self._loop.carries_gradients = any(
                each.grad is not None for each in self._replica.parameters
            )

        work = Work(
            loss_of,
            combine,
            sizes=list(map(len, self._order.split(batch.samples))),
            load=lambda index: copy_to(self.device, self._feed.get(batch, index)),
            borrow=lambda index: copy_to(self.device, self._feed.borrow(batch, index)),
            seed=lambda index: seed_all(self._order.seed, Use.MICRO_BATCH, *place, index),
            scale=None if scaler is None else scaler.scale(torch.ones((), device=self.device)),
            exact=self._exact,
            is_first_step=self.step == 1,
            audit=self._fidelity.is_new(code_of(loss_of)) or self.step == 1,
        )
        work = self._adjust(work)
        is_plain_loss = combine is None and not work.differentiates

        def inspect(leaves: Leaves, sums: Sums) -> None:
            if self._exact and not self._replica.written:
                self._fidelity.check(
                    loss_of, is_plain_loss, batch, leaves, sums, self._loop.last_step
                )
            for name in self._replica.strangers() if work.audit else ():
                self._warnings.give(
                    f"the optimizer {name} has parameters that the job was not given, so their "
                    "gradients are not the batch's. Give ddpctl.Job a list of all optimizers.",
                )

        result = self._gradients.compute(work, inspect)
        self._loop.add_loss(result.means["loss"])
        self._session.log([each for each in result.means.items() if each[0] != "loss"])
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
        collate: Collate | None = None,
    ) -> dict[str, float]:
        """The means of what `function` returns over `dataset`, each sample counted once.

        The ranks share the work, in evaluation mode and without gradients. The means are also
        logged, with `name` in front. The checkpoint with the lowest "validation_loss" is kept.
        `micro_batch` and `collate` are the job's by default.
        """
        means = self._inference(function, dataset, micro_batch, collate).evaluate()
        self.log(**{f"{name}_{key}": value for key, value in means.items()})
        if name == "validation" and "loss" in means:
            self._loop.validated(means["loss"])
        self._loop.next_call()
        self._loop.reseed()
        return means

    def predict(
        self,
        function: Callable[[Any], Any],
        dataset: Any,
        *,
        micro_batch: int | None = None,
        collate: Collate | None = None,
    ) -> Any:
        """What `function` returns for all of `dataset`, joined in order, on the host of every rank.

        It returns a tensor with a row for each sample, a list with an item for each, or a tuple or
        dictionary of those. It is run as in `evaluate`.
        """
        outputs = self._inference(function, dataset, micro_batch, collate).predict()
        self._loop.next_call()
        self._loop.reseed()
        return outputs

    def _inference(
        self,
        function: Callable[[Any], Any],
        dataset: Any,
        micro_batch: int | None,
        collate: Collate | None,
    ) -> Inference:
        size = self._order.micro_batch if micro_batch is None else micro_batch
        size = whole_number("micro_batch", size, 1)
        stream = (
            Stream(dataset, size, drop_last=False, trains=False) if is_stream(dataset) else None
        )
        inherits_collate = collate is None and self._collate is not None
        return Inference(
            self._session,
            self._warnings,
            function,
            Reader(stream or dataset, collate or self._collate, self._order.seed),
            length_of(dataset),
            stream,
            size,
            [self._replica.model],
            self.device,
            self._loader_workers,
            checks_collate=inherits_collate and self._fidelity.is_new("collate"),
            with_weights=self._sharding.weights.for_inference
            if self._sharding.weights
            else nullcontext,
        )

    def log(self, **values: SupportsFloat) -> None:
        """Shows numbers in `ddpctl status`, and adds them to the step's line in metrics.jsonl."""
        self._session.log([(name, number(value)) for name, value in values.items()])

    def save(self, content: Any, path: str | os.PathLike[str]) -> None:
        """`torch.save` on one rank, whole or not at all. Every rank calls it."""

        def attempt() -> None:
            self._session.gather("job.save", [], b"")
            whole = self._sharding.whole_on_first_rank(content)
            if self.is_main_process:
                write_durably(Path(path), lambda file: torch.save(whole, file))

        self._session.commit(attempt)

    def digest(self) -> str:
        """Of the models' weights and buffers. It is equal for runs that were the same."""
        if self._final_digest is not None and self._sharding.weights is not None:
            return self._final_digest
        return self._replica.digest()

    def finish(self) -> None:
        """Compares the ranks' weights and writes the results. It happens by itself at exit, and
        under `ddpctl run` when the next job is created."""
        if self._finish() and self._command.link:
            self._loop.keep_ending()

    def _finish(self) -> bool:
        """Returns whether there was anything to do."""
        self._loop.enter()
        if self._final_digest is not None or self._loop.is_past:
            return False
        self._loop.reach_the_end()
        self._loop.compare_replicas("the end of the script")
        self._command.previous_digest = digest = self.digest()
        if self._sharding.weights is not None and self._session.output:
            self._sharding.write_model()
        self._session.finish(digest, self._model_files)
        self._final_digest = digest
        self._sharding.end()
        self._transports.close()
        return True

    def _model_files(self) -> dict[str, list[bytes]]:
        """Those that are still to be written, in pieces."""
        files = {}
        if self._sharding.weights is None:
            files["model.safetensors"] = list(
                map(bytes, model_file(self._replica.tensors(), lambda each: each))
            )
        # With it, Hugging Face's from_pretrained takes the output folder.
        if describe := getattr(
            getattr(self._replica.model, "config", None), "to_json_string", None
        ):
            files["config.json"] = [describe().encode()]
        return files

    def _retire(self) -> None:
        if self._sharding.mode == "weights":
            raise _core.Error(
                'a job with shard="weights" must be its command\'s last. Run the next one with a '
                "command of its own, and give it this one's output as init."
            )
        self.finish()
        atexit.unregister(self._exit_hook)

    def _at_exit(self, pid: int) -> None:
        if os.getpid() != pid:
            return None
        # At a prompt or in a notebook, an error ends only its cell.
        failure = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        if failure is not None and failure.__traceback__ is not None:
            return self._fail(failure)
        try:
            if self._finish():
                self._session.fail_if_exit_status_is_bad()
        except Exception as error:  # An exception here would not change the exit status.
            traceback.print_exc()
            self._fail(error)
            sys.stdout.flush()
            os._exit(1)
        return None

    def _fail(self, error: BaseException) -> None:
        self._session.fail(f"{type(error).__name__}: {error}".encode(errors="replace"))
        self._transports.close()
