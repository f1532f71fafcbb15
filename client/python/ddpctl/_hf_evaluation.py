"""Shares a Trainer's evaluation among the ranks. Each then goes through all of the results in the
Trainer's own loop, and so gets the metrics of one device."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from transformers.trainer_pt_utils import find_batch_size

from ddpctl._driven_job import DrivenJob
from ddpctl._hf_records import recording_metrics, replay_metrics
from ddpctl._loader_order import Rounds
from ddpctl._shims import replaced
from ddpctl._tensors import map_tensors


class SharedEvaluation(Rounds):
    """Stands for the evaluation's loader, and reads a window of batches ahead."""

    def __init__(self, trainer: Any, job: DrivenJob, loader: Any, window: int) -> None:
        # Accelerate's wrapper would take a batch that is read ahead for the present one.
        super().__init__(getattr(loader, "base_dataloader", loader), 1)
        self._trainer, self._job, self._size = trainer, job, window
        self._predict = trainer.prediction_step
        self._preprocess = trainer.preprocess_logits_for_metrics
        self._window: list[Any] = []
        self._results = deque[Any]()
        self._done = 0
        self._rows: int | None = None

    def run(self, loop: Callable[[Any], Any]) -> Any:
        self._job.reseed()  # A collator may draw.
        changes = {"prediction_step": self._next_result, "preprocess_logits_for_metrics": None}
        with replaced(self._trainer, **changes, gather_function=self._without_padding):
            return loop(self)

    def __iter__(self) -> Iterator[Any]:
        batches = iter(self.loader)
        while window := list(itertools.islice(batches, self._size)):
            self._window = window
            for inputs in window:
                self._rows = find_batch_size(inputs)  # type: ignore[no-untyped-call]
                yield inputs

    def _without_padding(self, values: Any) -> Any:
        """The loop repeats a short batch's loss as often as a full one's."""
        is_short = self._rows is not None and self._rows < self._trainer.args.eval_batch_size
        return map_tensors(lambda each: each[: self._rows], values) if is_short else values

    def _next_result(self, model: Any, _inputs: Any, *more: Any, **named: Any) -> Any:
        def predict(inputs: Any) -> Any:
            with recording_metrics(self._trainer) as record:
                loss, logits, labels = self._predict(model, dict(inputs), *more, **named)
            if logits is not None and self._preprocess is not None:  # Before they travel.
                logits = self._preprocess(logits, labels)
            return (loss, logits, labels), record

        if not self._results:
            self._results += self._job.infer(predict, self._window, self._done)
            self._done += len(self._window)
        result, record = self._results.popleft()
        replay_metrics(self._trainer, record)
        return result
