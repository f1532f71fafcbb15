"""Has a Trainer's files written once, by whichever process is the main one at the time."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ddpctl._alone import is_main
from ddpctl._core import Error
from ddpctl._driven_job import DrivenJob
from ddpctl._shims import install, replaced


class Saving:
    def __init__(self, trainer: Any, job: Callable[[], DrivenJob | None]) -> None:
        self._trainer, self._job = trainer, job
        self._is_inside = False
        # What the main process should have saved since the last step, in case it is lost.
        self.skipped: list[Callable[[], None]] = []
        self._own = install(
            trainer,
            _save_checkpoint=self._save_checkpoint,
            save_model=self._save_model,
            _load_best_model=self._load_best_model,
        )

    def take_over(self) -> None:
        while self.skipped:
            self.skipped.pop(0)()

    def _once(self, job: DrivenJob, save: Callable[[], None]) -> None:
        trainer = self._trainer

        def write(weights: Any) -> Any:
            with ExitStack() as stack:
                stack.enter_context(replaced(self, _is_inside=True))
                if job.shard:
                    stack.enter_context(replaced(trainer.args, save_only_model=True))
                if weights is not None:
                    stack.enter_context(replaced(trainer.model, state_dict=lambda: dict(weights)))
                save()
            return trainer.state.best_model_checkpoint

        weights = trainer.model.state_dict() if job.shard == "weights" else None
        trainer.state.best_model_checkpoint = job.once(write, weights)

    def _save_checkpoint(self, *arguments: Any, **named: Any) -> None:
        save = partial(self._own._save_checkpoint, *arguments, **named)
        self._trainer.store_flos()
        if (job := self._job()) is not None and job.has_peers:
            self._once(job, save)
        elif is_main():
            save()

    def _save_model(self, *arguments: Any, **named: Any) -> None:
        """A script may call it on the main process alone, unless the weights are sharded."""
        save, job = partial(self._own.save_model, *arguments, **named), self._job()
        if job is not None and job.has_peers and job.shard == "weights" and not self._is_inside:
            self._once(job, save)
        elif is_main():
            save()
        elif job is not None and job.has_peers:
            self.skipped.append(save)

    def _load_best_model(self) -> None:
        model, job = self._trainer.model, self._job()

        def load(_: None = None) -> dict[str, torch.Tensor]:
            if not Path(folder := self._trainer.state.best_model_checkpoint).is_dir():
                raise Error(
                    f"the best checkpoint, {folder}, is not on this host. Put output_dir on "
                    "storage that all workers share."
                )
            self._own._load_best_model()
            frozen = {name for name, each in model.named_parameters() if not each.requires_grad}
            return {name: each for name, each in model.state_dict().items() if name not in frozen}

        if job is None or not job.has_peers or job.shard == "weights":
            load()
        else:
            model.load_state_dict(job.once(load), strict=False)
