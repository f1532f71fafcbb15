"""Where a Lightning fit is, for a process that joins or resumes. Lightning's own checkpoints lose a
part of that in the middle of an epoch."""

import csv
import warnings
from pathlib import Path
from typing import Any

from torchmetrics import Metric

LOG_SETTINGS = ("prog_bar", "logger", "on_step", "on_epoch", "enable_graph", "add_dataloader_idx")


def is_lightnings(thing: Any) -> bool:
    return bool(thing.__module__.startswith(("lightning.", "pytorch_lightning.")))


class FitState:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._loop = trainer, trainer.fit_loop.epoch_loop
        self._metrics = [
            each for each in trainer.lightning_module.modules() if isinstance(each, Metric)
        ]
        # When max_steps cuts an epoch short, Lightning counts it as done. A longer run must not.
        self._cut_short: dict[str, Any] | None = None
        self._loaded: dict[str, Any] | None = None

    def after_round(self) -> None:
        if (
            self._trainer.global_step == self._trainer.max_steps
            and not self._loop.batch_progress.is_last_batch
        ):
            self._cut_short = self._place()

    def before_step(self) -> None:
        """The start of an epoch has reset what a state that was loaded before it says."""
        loaded, self._loaded, self._cut_short = self._loaded, None, None
        if loaded is not None and loaded["is_within_epoch"]:
            self._go_to(loaded)

    def _place(self) -> dict[str, Any]:
        epochs = self._trainer.fit_loop.epoch_progress.current
        return {
            "loops": self._trainer.fit_loop.state_dict(),
            "is_within_epoch": epochs.started > epochs.processed,
            "metrics": [
                {name: getattr(each, name) for name in (*each._defaults, "_update_count")}
                for each in self._metrics
            ],
            "sums": [
                _sum_of(each)
                for each in self._loop._results.values()
                if each.is_tensor and each.meta.on_epoch and not each.has_reset
            ],
        }

    def _go_to(self, place: dict[str, Any]) -> None:
        trainer, loop = self._trainer, self._loop
        trainer.fit_loop.load_state_dict(place["loops"])
        for each in (trainer.fit_loop, loop, loop.val_loop, loop.automatic_optimization):
            each.on_iteration_done()  # Or they would act as after Lightning's own checkpoint.
        for metric, state in zip(self._metrics, place["metrics"], strict=True):
            vars(metric).update(state, _computed=None)
        for arguments, sums in place["sums"]:
            loop._results.log(**arguments, batch_size=1, sync_dist_fn=trainer.strategy.reduce)
            vars(loop._results[f"{arguments['fx']}.{arguments['name']}"]).update(sums)
        if place["is_within_epoch"] and loop.batch_progress.current.ready > 0:
            trainer._logger_connector._first_loop_iter = False  # Or it would clear the sums.

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            "place": self._cut_short or self._place(),
            "should_stop": bool(trainer.should_stop),
            "monitored": dict(trainer.callback_metrics),
            "callbacks": [each.state_dict() for each in trainer.callbacks],
            "data": trainer.datamodule.state_dict() if trainer.datamodule else {},
            "folders": [each.dirpath and str(each.dirpath) for each in _checkpointers(trainer)],
            "versions": [getattr(each, "_version", None) for each in trainer.loggers],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainer, self._loaded = self._trainer, state["place"]
        if (
            trainer.global_step > 0
            or state["place"]["loops"]["epoch_progress"]["total"]["ready"] > 0
        ):
            self._go_to(state["place"])
        self._cut_short = state["place"]  # Until it has moved on.
        trainer.should_stop = state["should_stop"]
        trainer._logger_connector._callback_metrics.update(state["monitored"])
        for each, folder in zip(_checkpointers(trainer), state["folders"], strict=False):
            each.dirpath = folder
        for each, own in zip(trainer.callbacks, state["callbacks"], strict=False):
            if own:
                each.load_state_dict(own)
        if state["data"]:
            trainer.datamodule.load_state_dict(state["data"])
        for each, version in zip(trainer.loggers, state["versions"], strict=False):
            if version is not None and getattr(each, "_experiment", None) is None:
                each._version = version


def continue_logs(trainer: Any) -> None:
    """On a new main process. A CSVLogger would begin by removing its predecessor's file."""
    for logger in trainer.loggers:
        if type(logger).__name__ != "CSVLogger" or logger._experiment is not None:
            continue
        if (path := Path(logger.log_dir) / "metrics.csv").exists():
            text = path.read_text()
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                logger.experiment.metrics_keys = next(csv.reader(text.splitlines()), [])
            path.write_text(text)


def _checkpointers(trainer: Any) -> list[Any]:
    return [each for each in trainer.checkpoint_callbacks if hasattr(each, "dirpath")]


def _sum_of(result: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """How to log it anew, and what it has added up in this epoch."""
    meta = result.meta
    arguments = {name: getattr(meta, name) for name in ("fx", "name", *LOG_SETTINGS)}
    arguments |= {"reduce_fx": meta.reduce_fx.__name__, "rank_zero_only": meta.sync.rank_zero_only}
    sums = {name: getattr(result, name) for name in result._defaults}
    return arguments | {"value": result.value}, sums
