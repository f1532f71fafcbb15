"""One of the runs of `ddpctl check`: the script, with a Job that records a few steps and stops."""

import json
import os
import random
import runpy
import signal
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

import ddpctl
from ddpctl._check import Trial
from ddpctl._combined import Combine
from ddpctl._job import Job
from ddpctl._random import Use
from ddpctl._samples import Batch
from ddpctl._tensors import copy_to, digest_of, tensors_in
from ddpctl._train_loop import Batches
from ddpctl._whole_batch import Comparison, WholeBatch

CHECKPOINT_PATIENCE = 600  # Seconds.


class TrialJob(Job):
    trial: ClassVar[Trial]

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        settings["resume"] = False
        super().__init__(*arguments, **settings)
        self._record(device=self.device.type)
        # A few steps must not replace the model that the script once trained.
        save = torch.save
        torch.save = lambda content, f, *more, **named: (
            None if isinstance(f, str | os.PathLike) else save(content, f, *more, **named)
        )

    def save(self, content: Any, path: str | os.PathLike[str]) -> None:
        pass

    def batches(self) -> Batches:
        batches = super().batches()
        return Batches(self._watched(batches), batches.length)

    def steps(self, count: int) -> Iterator[Batch]:
        return self._watched(super().steps(count))

    def _watched(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        for batch in batches:
            self._record_tensors(self.step - 1, ends_epoch=batch.index == 0)
            if self.step > self.trial.steps:
                self._stop()
            self._loop.checkpoint_is_due |= self.step == self.trial.checkpoint_after
            if self.step == self.trial.kill_at:
                self._sharding.complete_checkpoint()
                self._die_once()
            yield batch

    def _die_once(self) -> None:
        folder = Path(self.trial.folder)
        if (folder / "killed").exists():
            return
        (folder / "killed").touch()
        name = f"out/checkpoints/step-*{self.trial.checkpoint_after}.ckpt"
        deadline = time.monotonic() + CHECKPOINT_PATIENCE
        while not any(folder.glob(name)):
            if time.monotonic() > deadline:
                raise ddpctl.Error(
                    f"no checkpoint appeared in {folder}. Set TMPDIR to a larger disk."
                )
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)

    def backward(
        self,
        loss_of: Callable[[Any], Any],
        batch: Batch,
        *,
        scaler: Any = None,
        combine: Combine | None = None,
    ) -> torch.Tensor:
        whole = None
        if self.trial.on_whole_batches and self._sharding.weights is not None:
            self._record(step=self.step, whole=asdict(Comparison(excuse="the weights are sharded")))
        elif self.trial.on_whole_batches and batch is self._loop.batch:
            try:
                whole = self._whole_batch(loss_of, batch, scaler, combine or (lambda loss: loss))
            except Exception as error:  # Such as too little memory.
                excuse = f"a whole batch gave {type(error).__name__}: {error}".splitlines()[0]
                self._record(step=self.step, whole=asdict(Comparison(excuse=excuse)))
        loss = super().backward(loss_of, batch, scaler=scaler, combine=combine)
        if whole is not None:
            self._record(step=self.step, whole=asdict(whole.compare()))
        return loss

    def _whole_batch(
        self, loss_of: Callable[[Any], Any], batch: Batch, scaler: Any, combine: Combine
    ) -> WholeBatch:
        data = copy_to(self.device, self._reader.read(batch.epoch, batch.samples, (Use.CHECK,)))
        scale = None if scaler is None else scaler.scale(torch.ones((), device=self.device))
        whole = WholeBatch(self._replica, lambda: combine(loss_of(data)), scale)
        if self._reader.collate_is_random(batch.samples):
            whole.excuse = "collate draws random numbers"
        return whole

    def _finish(self) -> bool:
        self._record_tensors(self.step, ends_epoch=True)
        return self._stop()

    def _stop(self) -> bool:
        super()._finish()
        os._exit(0)

    def _record_tensors(self, step: int, ends_epoch: bool) -> None:
        digests = {name: digest_of([("", each)]) for name, each in self._replica.tensors().items()}
        for entry in self._replica.companions.state()["found"]:
            for key, value in entry["state"].items():
                tensors = (("", each) for each in tensors_in(value))
                digests[f"{entry['names'][0]}.{key}"] = digest_of(tensors)
        self._record(step=step, ends_epoch=ends_epoch, digests=digests)

    def _record(self, **record: Any) -> None:
        if self.is_main_process or "device" in record:
            with self.trial.records.open("a") as file:
                file.write(json.dumps(record) + "\n")


def main() -> None:
    _, trial, *sys.argv = sys.argv
    TrialJob.trial = Trial(**json.loads(trial))
    ddpctl.Job = TrialJob  # type: ignore[misc]
    # So that all runs of an unseeded script begin with the same weights.
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)
    sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
    runpy.run_path(sys.argv[0], run_name="__main__")
