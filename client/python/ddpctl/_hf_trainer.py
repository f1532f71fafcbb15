"""Makes one Hugging Face Trainer train as a DrivenJob."""

import functools
import sys
from collections import deque
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import torch
from torch.optim import Optimizer

from ddpctl._alone import is_main
from ddpctl._core import Error
from ddpctl._driven_job import DrivenJob, Framework, world_size_of
from ddpctl._hf_evaluation import SharedEvaluation
from ddpctl._hf_records import recording_metrics, replay_metrics
from ddpctl._hf_saving import Saving
from ddpctl._loader_order import Rounds
from ddpctl._plain_state import PlainState
from ddpctl._references import code_of
from ddpctl._shims import install, replaced

TESTED = {"transformers": "5.27"}
WITHOUT_EXACT = "Remove it, or give --world-size without --exact."
USE_SHARD = "Remove it, and give ddpctl run --set shard=weights."
REFUSED = {
    "deepspeed": USE_SHARD,
    "fsdp": USE_SHARD,
    "parallelism_config": WITHOUT_EXACT,
    "auto_find_batch_size": "Remove it, and choose the batch size yourself.",
    "enable_jit_checkpoint": "Remove it: with --output, the job saves itself before it stops.",
}
ZERO_FLAGS = ("is_world_process_zero", "is_local_process_zero")


def adapt_class(module: Any) -> None:
    create = module.Trainer.__init__

    @functools.wraps(create)
    def create_and_adapt(trainer: Any, *arguments: Any, **named: Any) -> None:
        create(trainer, *arguments, **named)
        adapt(trainer, None)

    module.Trainer.__init__ = create_and_adapt


def adapt(trainer: Any, world_size: int | None) -> None:
    if "_ddpctl" not in vars(trainer):
        trainer._ddpctl = Adapter(trainer, world_size_of(world_size))


def check_supported(trainer: Any, trial: Any) -> None:
    arguments = trainer.args
    problems = {name: cure for name, cure in REFUSED.items() if getattr(arguments, name, None)}
    if getattr(arguments, "train_sampling_strategy", "") == "batch_rebalance":
        problems["batch_rebalance"] = "Use group_by_length."
    if "lomo" in str(arguments.optim).lower() or "layerwise" in str(arguments.optim).lower():
        problems["an optimizer that updates during the backward pass"] = "Choose another optim."
    if trainer.is_model_parallel:
        problems["a device_map over several devices"] = USE_SHARD
    if trial is not None:
        problems["hyperparameter_search"] = "Run each trial with a command of its own."
    for name, cure in problems.items():
        raise Error(f"{name} cannot be made exact. {cure}")


class Adapter:
    def __init__(self, trainer: Any, world_size: int) -> None:
        self._trainer, self._world_size = trainer, world_size
        self._job: DrivenJob | None = None
        self._trains = self._was_main = False
        self._start = self._next = (0, 0)  # An epoch, and a step within it.
        self._rounds: list[list[int]] = []
        self._replays = deque[list[tuple[float, Any]]]()  # By round, weighted losses and records.
        self._saving = Saving(trainer, lambda: self._job)
        self._own: Any = install(
            trainer,
            get_train_dataloader=lambda: Rounds(self._own.get_train_dataloader(), world_size),
            get_total_train_batch_size=lambda arguments: (
                world_size * self._own.get_total_train_batch_size(arguments)
            ),
            _init_training_state=self._init_training_state,
            _run_epoch=self._run_epoch,
            _finalize_training=self._finalize_training,
            get_resumed_dataloader=lambda loader, *_: loader,
            _load_rng_state=lambda _: None,
            get_batch_samples=self._begin_step,
            training_step=self._training_step,
            floating_point_ops=lambda inputs: self._own.floating_point_ops(inputs) if inputs else 0,
            _track_num_input_tokens=lambda _: None,
            evaluation_loop=self._evaluation_loop,
        )

    def _init_training_state(self, *arguments: Any) -> tuple[int, int]:
        """Where the job is may differ from the Trainer's own checkpoint, so all epochs come by."""
        check_supported(self._trainer, trial=arguments[-1])
        epoch, rounds = self._own._init_training_state(*arguments)
        self._job, self._was_main = None, is_main()
        self._start = epoch, rounds // self._trainer.args.gradient_accumulation_steps
        return 0, 0

    def _open(self, rounds: Rounds) -> DrivenJob:
        trainer, loader = self._trainer, rounds.loader
        optimizer = trainer.optimizer
        while isinstance(getattr(optimizer, "optimizer", None), Optimizer):
            optimizer = optimizer.optimizer
        callbacks = [
            each
            for each in trainer.callback_handler.callbacks
            if not _reports(each) or type(each).__name__ == "EarlyStoppingCallback"
        ]
        kept = [
            *(PlainState(each, ZERO_FLAGS) for each in (trainer, trainer.state, *callbacks)),
            Control(trainer),
            trainer.lr_scheduler,
            *filter(None, [trainer.accelerator.scaler]),
        ]
        framework = Framework(
            TESTED,
            [
                "accelerate",
                *(name for name in ("peft", "trl") if name in sys.modules and find_spec(name)),
            ],
            self._world_size,
            trainer.args.gradient_accumulation_steps,
            lambda epoch: _set_epoch(loader, epoch),
            kept,
            [
                ("trainer", trainer),
                *((f"callbacks[{at}]", each) for at, each in enumerate(callbacks)),
            ],
            self._on_lead,
        )
        plain = getattr(loader, "base_dataloader", loader)
        self._job = job = DrivenJob(trainer.model, optimizer, plain, trainer.args.device, framework)
        self._trains = job.open(trainer.state.max_steps)
        if job.step > 0:
            self._start = job.position
        return job

    def _on_lead(self, leads: bool) -> None:
        trainer = self._trainer
        vars(trainer.state).update(dict.fromkeys(ZERO_FLAGS, leads))
        if leads and not self._was_main:
            self._was_main = True
            # Progress bars and experiment trackers start only on the main process.
            for each in filter(_reports, trainer.callback_handler.callbacks):
                if hasattr(each, "_initialized"):
                    each._initialized = False
                each.on_train_begin(
                    trainer.args, trainer.state, trainer.control, model=trainer.model
                )
            self._saving.take_over()

    def _run_epoch(self, **given: Any) -> None:
        trainer, epoch = self._trainer, given["epoch"]
        if self._job is None:
            self._open(given["train_dataloader"])
        if not self._trains or trainer.state.global_step >= trainer.state.max_steps:
            trainer.control.should_training_stop = True
        if trainer.control.should_training_stop or epoch < self._start[0]:
            return
        self._next = _, index = max(self._start, (epoch, 0))
        given |= {
            "epochs_trained": epoch,
            "steps_trained_in_current_epoch": index * trainer.args.gradient_accumulation_steps,
            "resume_from_checkpoint": "the job's" if index else None,
        }
        with replaced(trainer.args, ignore_data_skip=False):
            self._own._run_epoch(**given)

    def _finalize_training(self, *arguments: Any) -> Any:
        if self._job is not None:
            self._job.close()
        return self._own._finalize_training(*arguments)

    def _begin_step(self, _: Iterator[Any], _count: int, device: torch.device) -> tuple[Any, Any]:
        """Its rounds, without data, and the number of its tokens."""
        assert self._job is not None
        self._rounds = self._job.begin_step(*self._next)
        self._next = self._job.position
        self._saving.skipped.clear()
        self._replays.clear()
        if not self._rounds:
            return [], None

        def count(data: Any) -> Any:
            items = self._own.get_batch_samples(iter([data]), 1, torch.device("cpu"))[1]
            return items if items is None else float(items)

        counts = self._job.of_each_micro_batch(count) if self._may_count_items() else [None]
        total = None if None in counts else torch.tensor(sum(counts), device=device)
        return [{}] * len(self._rounds), total

    def _may_count_items(self) -> bool:
        """If not, the ranks need not wait for each other before the step."""
        trainer = self._trainer
        counters = self._own.get_batch_samples, trainer._get_num_items_in_batch
        files = [getattr(code_of(each), "co_filename", "") for each in counters]
        is_stock = all(each.endswith("/transformers/trainer.py") for each in files)
        return bool(trainer.model_accepts_loss_kwargs or trainer.compute_loss_func or not is_stock)

    def _training_step(self, model: Any, _inputs: Any, items: Any = None) -> torch.Tensor:
        trainer = self._trainer
        if not self._replays:
            self._train(model, items)
        results = self._replays.popleft()
        for _, (flos, tokens, metrics) in results:
            trainer.current_flos += flos
            trainer.state.num_input_tokens_seen += tokens
            replay_metrics(trainer, metrics)
        return torch.tensor(sum(loss for loss, _ in results), device=trainer.args.device)

    def _train(self, model: Any, items: Any) -> None:
        trainer, accelerator = self._trainer, self._trainer.accelerator
        backward = accelerator.backward

        def step(data: Any, number: int | None, factor: float) -> tuple[torch.Tensor, Any]:
            def scaled_backward(loss: torch.Tensor, **named: Any) -> None:
                if number is not None:
                    backward(loss.float() * factor, **named)

            with replaced(trainer.state, num_input_tokens_seen=0):
                self._own._track_num_input_tokens(data)
                counts = (
                    float(self._own.floating_point_ops(data)),
                    trainer.state.num_input_tokens_seen,
                )
            with (
                replaced(accelerator, backward=scaled_backward),
                recording_metrics(trainer) as metrics,
            ):
                loss = self._own.training_step(model, data, items)
            return loss.detach(), (*counts, metrics)

        # A round counts as one batch of all its samples. A loss over `items` is a part already.
        is_part = getattr(trainer, "loss_is_scaled_for_ga", None)
        if is_part is None:
            takes_items = trainer.model_accepts_loss_kwargs and items is not None
            is_part = takes_items or trainer.compute_loss_func is not None
        is_part = is_part and items is not None
        weights = [1 if is_part else size / sum(each) for each in self._rounds for size in each]
        assert self._job is not None
        model.train()
        if callable(getattr(trainer.optimizer, "train", None)):
            trainer.optimizer.train()
        results = self._job.train(step, code_of(trainer.compute_loss), weights, accelerator.scaler)  # type: ignore[arg-type]
        weighted = (
            (loss * weight, record) for (loss, record), weight in zip(results, weights, strict=True)
        )
        self._replays += ([next(weighted) for _ in each] for each in self._rounds)

    def _evaluation_loop(self, dataloader: Any, *more: Any, **named: Any) -> Any:
        def loop(loader: Any) -> Any:
            return self._own.evaluation_loop(loader, *more, **named)

        job = self._job
        if job is None or not job.has_peers or self._trainer.args.batch_eval_metrics:
            return loop(dataloader)
        return SharedEvaluation(self._trainer, job, dataloader, 2 * self._world_size).run(loop)


class Control:
    """Whether the training has been stopped, other than by running out of steps."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def state_dict(self) -> dict[str, Any]:
        state, flags = self._trainer.state, dict(vars(self._trainer.control))
        flags["should_training_stop"] &= state.global_step < state.max_steps
        return flags

    def load_state_dict(self, flags: dict[str, Any]) -> None:
        vars(self._trainer.control).update(flags)


def _reports(callback: Any) -> bool:
    """Whether it is one of Hugging Face's own, which keep things of their process."""
    return type(callback).__module__.startswith("transformers.")


def _set_epoch(loader: Any, epoch: int) -> None:
    sampler = getattr(loader, "batch_sampler", None)
    for each in (loader, sampler, getattr(sampler, "sampler", None)):
        if hasattr(each, "set_epoch"):
            each.set_epoch(epoch)  # type: ignore[union-attr]
