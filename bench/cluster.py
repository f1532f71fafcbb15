"""A cluster of real processes for the benchmarks."""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from compare import ROOT, ask

BIN = ROOT / "build" / "bin"
JOB = str(ROOT / "examples/lenet/job.yaml")
CORES = sorted(os.sched_getaffinity(0))[:2]


@contextmanager
def running(*command: object, **options: Any) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(list(map(str, command)), text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


class Cluster:
    """A coordinator with its database on disk, and a one-core worker for each of `cores`."""

    def __init__(self, stack: ExitStack, cores: list[int]) -> None:
        self.stack, self.jobs = stack, 0
        self.folder = stack.enter_context(tempfile.TemporaryDirectory())
        flags = ["--quiet", "--listen=:0", "--http=:0", f"--state={self.folder}/state.db"]
        self.coordinator = self.start("ddp-coordinator", *flags)
        assert self.coordinator.stdout is not None
        addresses = json.loads(self.coordinator.stdout.readline())
        self.address, self.http = addresses["grpc"], addresses["http"]
        self.add_workers(cores)

    def add_workers(self, cores: list[int]) -> None:
        count = len(self.ask("workers")["workers"]) + len(cores)
        for core in cores:
            self.start(
                "ddp-worker", "--quiet", f"--coordinator={self.address}", f"--device=cpu:{core}"
            )
        while len(self.ask("workers")["workers"]) < count:
            time.sleep(0.02)

    def add_light_workers(self, count: int, past_jobs: int = 0) -> float:
        """Workers without trainers. Returns the seconds until all have met in one job."""
        crowd = self.start("../bench/ddp-light-workers", self.address, str(count), str(past_jobs))
        assert crowd.stdout is not None
        return float(crowd.stdout.readline())

    def start(self, program: str, *flags: str) -> subprocess.Popen[str]:
        return self.stack.enter_context(running(BIN / program, *flags, stdout=subprocess.PIPE))

    def ask(self, *words: str) -> Any:
        return ask(*words, f"--coordinator={self.address}")

    def submit(self, *words: str) -> Any:
        self.jobs += 1
        workers = "workers={min: 1, max: 2}"
        return self.ask(
            "submit", JOB, f"--set=output={self.folder}/{self.jobs}", f"--set={workers}", *words
        )
