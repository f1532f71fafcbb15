"""The Strategy with which Lightning trains as a DrivenJob. Lightning comes as two packages, so the
class is made for each."""

import functools
import os
import pickle
from collections import OrderedDict
from typing import Any, cast

import torch
from lightning_utilities.core.rank_zero import rank_zero_only

from ddpctl._alone import in_turn, is_main
from ddpctl._core import Error
from ddpctl._driven_job import DrivenJob, world_size_of
from ddpctl._lightning_fit import WITHOUT_EXACT, Fit, TrainingRounds
from ddpctl._shims import install

NAME = "ddpctl"


class ExactStrategy:
    lightning_module: Any

    def __init__(self, world_size: int | None = None) -> None:
        self._single.__init__()
        self._devices = world_size_of(world_size)
        self._fit: Fit | None = None

    @property
    def _single(self) -> Any:
        """As SingleDeviceStrategy."""
        return cast(Any, super())

    @property
    def _job(self) -> DrivenJob | None:
        """The job, if a call now is one that all of its ranks make."""
        job = self._fit and self._fit.job
        return job if job and job.has_peers and not self._is_in_micro_batch else None

    @property
    def _is_in_micro_batch(self) -> bool:
        return self._fit is not None and self._fit.is_computing

    @property
    def is_global_zero(self) -> bool:
        return is_main()

    @property
    def global_rank(self) -> int:
        return int(not is_main())

    @global_rank.setter
    def global_rank(self, _: int) -> None:
        pass

    def setup(self, trainer: Any) -> None:
        if trainer.state.fn == "fit" and self._fit is None:
            self._fit = Fit(trainer, self._devices)
        self._single.setup(trainer)

    def process_dataloader(self, loader: Any) -> Any:
        trains = self.lightning_module.trainer.training and not isinstance(loader, TrainingRounds)
        return TrainingRounds(loader, self._devices) if trains else loader

    def on_train_start(self) -> None:
        assert self._fit is not None
        self._fit.open()

    def training_step(self, *arguments: Any) -> Any:
        assert self._fit is not None
        return self._fit.training_step(self._single.training_step, *arguments)

    def backward(self, loss: torch.Tensor, _optimizer: Any) -> torch.Tensor:
        """The gradient is there already, so only the hooks are left."""
        plugin = self._single.precision_plugin
        plugin.post_backward(
            plugin.pre_backward(loss, self.lightning_module), self.lightning_module
        )
        return loss

    def _infer(self, step: Any, *arguments: Any) -> Any:
        job = self._job
        return job.with_weights(lambda: step(*arguments)) if job else step(*arguments)

    def validation_step(self, *arguments: Any) -> Any:
        return self._infer(self._single.validation_step, *arguments)

    def test_step(self, *arguments: Any) -> Any:
        return self._infer(self._single.test_step, *arguments)

    def predict_step(self, *arguments: Any) -> Any:
        return self._infer(self._single.predict_step, *arguments)

    def on_validation_end(self) -> None:
        if self._fit is not None:
            self._fit.after_validation()

    def all_gather(self, tensor: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        if self._is_in_micro_batch:
            raise Error(
                f"training_step calls all_gather, but sees one micro-batch. {WITHOUT_EXACT}"
            )
        return tensor

    def broadcast(self, value: Any, src: int = 0) -> Any:
        """For what only the main process can know, such as the time or its files."""
        packed = self._job and self._job.once(lambda _: pickle.dumps(value))
        return pickle.loads(packed) if packed else value

    def barrier(self, *_: Any, **__: Any) -> None:
        self.broadcast(None)

    def optimizer_state(self, optimizer: Any) -> Any:
        job = self._job
        return {} if job and job.shard else self._single.optimizer_state(optimizer)

    def save_checkpoint(self, checkpoint: dict[str, Any], *more: Any, **named: Any) -> None:
        def write(weights: Any) -> None:
            whole = checkpoint | {"state_dict": OrderedDict(weights)} if weights else checkpoint
            self._single.save_checkpoint(whole, *more, **named)

        if (job := self._job) is None:
            return write(None)
        if job.shard:  # Lightning then says that it is of the weights only.
            checkpoint.pop("optimizer_states", None)
        job.once(write, checkpoint["state_dict"] if job.shard == "weights" else None)
        return None

    def model_to_device(self) -> None:
        if not self._keeps_shards:
            self._single.model_to_device()

    def teardown(self) -> None:
        if not self._keeps_shards:
            self._single.teardown()

    @property
    def _keeps_shards(self) -> bool:
        return bool(self._fit and self._fit.job and self._fit.job.shard)


def adapt_package(package: Any) -> None:
    register(package).is_forced = True


@functools.cache
def register(package: Any) -> Any:
    base = package.strategies.SingleDeviceStrategy
    kind: Any = type("Strategy", (ExactStrategy, base), {"strategy_name": NAME, "is_forced": False})
    package.strategies.StrategyRegistry.register(NAME, kind, description="Exact and elastic")
    rank_zero_only.rank = int(not is_main())  # type: ignore[attr-defined]
    create = package.Trainer.__init__

    @functools.wraps(create)
    def create_and_adapt(trainer: Any, **settings: Any) -> None:
        strategy = settings.get("strategy", "auto")
        if not (kind.is_forced or strategy == NAME or isinstance(strategy, kind)):
            return create(trainer, **settings)  # type: ignore[no-any-return]
        _check_settings(settings)
        own = strategy if isinstance(strategy, kind) else kind()
        create(trainer, **settings | {"strategy": own, "devices": 1, "num_nodes": 1})
        if isinstance(trainer.accelerator, package.accelerators.CUDAAccelerator):
            device = os.environ.get("DDP_DEVICE", "cpu")
            own.root_device = torch.device("cuda:0" if device == "cpu" else device)
        prepare: Any = install(
            trainer._data_connector, prepare_data=lambda: _in_turn(prepare.prepare_data)
        )
        return None

    package.Trainer.__init__ = create_and_adapt
    return kind


def _in_turn(function: Any) -> None:
    with in_turn():
        function()


def _check_settings(settings: dict[str, Any]) -> None:
    strategy = settings.get("strategy", "auto")
    name = (strategy if isinstance(strategy, str) else type(strategy).__name__).lower()
    if any(each in name for each in ("fsdp", "deepspeed", "modelparallel")):
        raise Error(
            f"the strategy {name} cannot be made exact. Remove it, and give ddpctl run --set "
            "shard=weights."
        )
    if settings.get("sync_batchnorm"):
        raise Error("sync_batchnorm cannot be made exact. Remove it, or use GroupNorm.")
