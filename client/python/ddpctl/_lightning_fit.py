"""Takes Lightning's fit loop through a DrivenJob's steps."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_only

from ddpctl._core import Error
from ddpctl._driven_job import DrivenJob, Framework
from ddpctl._lightning_records import Recorder
from ddpctl._lightning_state import FitState, continue_logs, is_lightnings
from ddpctl._loader_order import Rounds
from ddpctl._plain_state import PlainState
from ddpctl._references import code_of
from ddpctl._shims import install, replaced
from ddpctl._tensors import copy_to, tensors_in

TESTED = "2.6"
CPU = torch.device("cpu")
WITHOUT_EXACT = "Change that, or give --world-size without --exact."


class TrainingRounds(Rounds):
    def __iter__(self) -> Iterator[Any]:
        """Lightning reads ahead in a loader without a length, which must not move a stream."""
        return super().__iter__() if _is_sized(self.loader) else itertools.repeat(None)


class Fit:
    """It also serves as the loop's fetcher, with `done` and `__next__`."""

    def __init__(self, trainer: Any, world_size: int) -> None:
        self._trainer, self._world_size = trainer, world_size
        self._loop = loop = trainer.fit_loop.epoch_loop
        self.job: DrivenJob | None = None
        self.is_computing = self.done = self._trains = False
        self._rounds = deque[list[int]]()  # Those of the step that are still to come.
        self._step_rounds: list[list[int]] = []
        self._replays = deque[list[tuple[int, float, Any]]]()
        self._shown: list[tuple[int, int]] = []
        self._fit = install(
            trainer.fit_loop, on_advance_start=self._begin_epoch, on_run_end=self._close
        )
        self._epoch = install(loop, advance=self._advance, on_advance_end=self._after_round)
        # Lightning clears the gradients after training_step, which here has made the new ones.
        self._optimization = install(
            loop.automatic_optimization, _optimizer_zero_grad=lambda *_: None
        )
        self._module_hooks = install(trainer.strategy, batch_to_device=self._show)

    def _check_supported(self) -> None:
        trainer, module = self._trainer, self._trainer.lightning_module
        problems = {
            "automatic_optimization is off": not module.automatic_optimization,
            "there are several training loaders": len(trainer.fit_loop._combined_loader.flattened)
            > 1,
            "reload_dataloaders_every_n_epochs is set": trainer.reload_dataloaders_every_n_epochs,
            "val_check_interval is a time": getattr(trainer, "_val_check_time_interval", None),
            "training_step takes dataloader_iter": "DataLoaderIter"
            in type(trainer.fit_loop._data_fetcher).__name__,
        }
        for problem in filter(problems.get, problems):
            raise Error(f"{problem}, which cannot be made exact. {WITHOUT_EXACT}")

    def open(self) -> None:
        self._check_supported()
        trainer, module = self._trainer, self._trainer.lightning_module
        loader = trainer.fit_loop._combined_loader.flattened[0].loader
        self._accumulation = trainer.accumulate_grad_batches
        self._state, self._recorder = FitState(trainer), Recorder(trainer)
        self._was_main = trainer.is_global_zero
        callbacks = [each for each in trainer.callbacks if not is_lightnings(each)]
        kept = [self._state, *map(PlainState, (module, *callbacks))]
        kept += [each.scheduler for each in trainer.lr_scheduler_configs]
        kept += filter(None, [getattr(trainer.precision_plugin, "scaler", None)])
        package = type(trainer.fit_loop).__module__.partition(".")[0]
        framework = Framework(
            {package: TESTED},
            [],
            self._world_size,
            self._accumulation,
            lambda epoch: _set_epoch(loader, epoch),
            kept,
            [(f"callbacks[{at}]", each) for at, each in enumerate(trainer.callbacks)],
            self._on_lead,
        )
        self.job = None  # Nothing that Lightning does meanwhile is for the previous one.
        self.job = DrivenJob(
            module, trainer.optimizers, loader, trainer.strategy.root_device, framework
        )
        is_endless = trainer.max_steps == -1 and not math.isfinite(trainer.num_training_batches)
        self._trains = self.job.open(-1 if is_endless else trainer.estimated_stepping_batches)

    def _on_lead(self, leads: bool) -> None:
        rank_zero_only.rank = int(not leads)  # type: ignore[attr-defined]
        if leads and not self._was_main:
            self._was_main = True
            continue_logs(self._trainer)

    def _begin_epoch(self) -> None:
        if not self._trains:
            raise StopIteration
        self._rounds.clear()
        self._fit.on_advance_start()

    def _close(self) -> None:
        assert self.job is not None
        self.job.close()
        self._fit.on_run_end()

    def _advance(self, _fetcher: Any) -> None:
        trainer, job = self._trainer, self.job
        assert job is not None
        if trainer.accumulate_grad_batches != self._accumulation:
            raise Error(f"accumulate_grad_batches has changed during training. {WITHOUT_EXACT}")
        if not self._rounds:
            self._state.before_step()
            index = self._loop.batch_progress.current.ready // self._accumulation
            limit = trainer.num_training_batches
            self._step_rounds = job.begin_step(
                trainer.current_epoch, index, int(limit) if math.isfinite(limit) else None
            )
            self._state.before_step()
            self._rounds += self._step_rounds
            self._replays.clear()
        if not self._rounds:
            raise StopIteration
        self._epoch.advance(self)

    def _after_round(self, fetcher: Any) -> None:
        self._epoch.on_advance_end(fetcher)
        self._state.after_round()

    def __next__(self) -> tuple[Any, int, int]:
        assert self.job is not None
        self._rounds.popleft()
        index = self._loop.batch_progress.current.ready
        is_short = not self._rounds and len(self._step_rounds) < self._accumulation
        self.done = is_short or index + 1 >= self._trainer.num_training_batches
        if not self._replays:
            self._batch = self.job.some_micro_batch()
        # Hooks may change it in place, and a later round needs it too.
        return copy_to(CPU, self._batch) if self._rounds else self._batch, index, 0

    def _show(self, *arguments: Any, **named: Any) -> Any:
        batch = self._module_hooks.batch_to_device(*arguments, **named)
        if self._trainer.training and not self.is_computing:
            self._shown = _marks(batch)
        return batch

    def training_step(self, own_step: Callable[..., Any], batch: Any, *index: int) -> Any:
        assert self.job is not None
        if _marks(batch) != self._shown:
            raise Error(
                "on_train_batch_start changes the batch, but the job reads each micro-batch by "
                "itself. Do that in on_after_batch_transfer or in training_step."
            )
        if not self._replays:
            with replaced(self, is_computing=True):
                self._train(own_step, takes_index=bool(index))
        if not self._rounds and not _is_sized(self._trainer.train_dataloader):
            self._loop.batch_progress.is_last_batch |= self.job.is_at_epochs_end()
        return self._recorder.replay(self._replays.popleft())

    def _train(self, own_step: Callable[..., Any], takes_index: bool) -> None:
        trainer, module, plugin = (
            self._trainer,
            self._trainer.lightning_module,
            self._trainer.precision_plugin,
        )
        first, optimizer = self._loop.batch_idx, trainer.optimizers[0]
        scaler = getattr(plugin, "scaler", None)
        self._optimization._optimizer_zero_grad(first, optimizer)

        def step(data: Any, number: int | None, factor: float) -> tuple[torch.Tensor, Any]:
            data = module._on_before_batch_transfer(plugin.convert_input(data), dataloader_idx=0)
            data = trainer.strategy.batch_to_device(data, dataloader_idx=0)
            index = [first + (number or 0) // self._world_size] * takes_index
            loss, record = self._recorder.record(lambda: own_step(data, *index))
            if loss is None:
                return torch.zeros(()), record
            if number is not None:
                scaled = loss.float() * factor
                plugin.backward(scaler.scale(scaled) if scaler else scaled, module, optimizer)
            return loss.detach(), record

        rounds = self._step_rounds
        weights = [size / sum(each) / self._accumulation for each in rounds for size in each]
        assert self.job is not None
        results = iter(self.job.train(step, code_of(module.training_step), weights, scaler))  # type: ignore[arg-type]
        self._replays += ([(size, *next(results)) for size in each] for each in rounds)

    def after_validation(self) -> None:
        trainer, order = self._trainer, self.job and self.job.loader_order
        if order and trainer.state.fn == "fit" and not trainer.sanity_checking:
            loaders = self._loop.val_loop._combined_loader.flattened
            order.skip_seeds(sum(map(_draws_a_seed, loaders)))


def _draws_a_seed(loader: Any) -> bool:
    return getattr(loader, "generator", True) is None and not loader.persistent_workers


def _marks(batch: Any) -> list[tuple[int, int]]:
    return [(id(each), 0 if each.is_inference() else each._version) for each in tensors_in(batch)]


def _is_sized(loader: Any) -> bool:
    try:
        return len(loader) >= 0
    except (TypeError, NotImplementedError):
        return False


def _set_epoch(loader: Any, epoch: int) -> None:
    for each in (loader.sampler, getattr(loader.batch_sampler, "sampler", None)):
        if hasattr(each, "set_epoch"):
            each.set_epoch(epoch)  # type: ignore[union-attr]
