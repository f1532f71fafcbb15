"""Times a rank's own work, which on a GPU ends later than the call that queued it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._on_gpu, self._pauses = device.type == "cuda", 0.0
        self._start = self._end = self._now()

    @contextmanager
    def paused(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._pauses += time.perf_counter() - start

    def stop(self) -> None:
        self._end = self._now()

    def read(self) -> tuple[float, float]:
        """The seconds of work, and when it ended. Call it after waiting for the device."""
        (start, first), (end, last) = self._start, self._end
        if self._on_gpu and last.query():
            end = max(end, start + first.elapsed_time(last) / 1000)
        return end - start - self._pauses, end

    def _now(self) -> tuple[float, Any]:
        event = torch.cuda.Event(enable_timing=True) if self._on_gpu else None  # type: ignore[no-untyped-call]
        if event is not None:
            event.record()
        return time.perf_counter(), event
