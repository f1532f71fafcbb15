"""Runs examples/lenet beside PyTorch on the same two cores, and prints the ratios."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from compare import (
    ROOT,
    STEPS_AN_EPOCH,
    TORCHRUN,
    Figures,
    print_rates,
    print_ratio,
    run_peer,
    spread,
)

ONE_PROCESS = [str(ROOT / "bench" / "torch_lenet.py"), "--threads", "2"]
DDP = [*TORCHRUN, ONE_PROCESS[0]]
PEERS = {
    "PyTorch, 2 threads": ONE_PROCESS,
    "PyTorch, 2 threads, channels-last": [*ONE_PROCESS, "--channels-last"],
    "PyTorch, 2 threads, torch.compile": [*ONE_PROCESS, "--compile"],
    "PyTorch DDP 2x1": DDP,
    "PyTorch DDP 2x1, channels-last": [*DDP, "--channels-last"],
}
TWO_WORKERS, ONE_WORKER = "ddpctl, 2 workers x 1 thread", "ddpctl, 1 worker x 1 thread"
OURS = {ONE_WORKER: (1, 1), TWO_WORKERS: (2, 1), "ddpctl, 1 worker x 2 threads": (1, 2)}
UNRELATED = "ddpctl, 2 unrelated one-core jobs, added up"


def run_ours(ddpctl: Path, workers: int, threads: int, core: int | None = None) -> Figures:
    epochs = 2 * workers * threads  # Every run takes about the same few seconds.
    with tempfile.TemporaryDirectory() as output:
        command = [] if core is None else ["taskset", "-c", str(core)]
        command += [str(ddpctl), "submit", str(ROOT / "examples/lenet/job.yaml")]
        command += [f"--local={workers}", f"--threads={threads}", "--set", "device=cpu"]
        command += ["--set", f"epochs={epochs}", "--set", f"output={output}"]
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout is not None
            seen = [time.perf_counter() for line in process.stdout if line.startswith("step ")]
        if process.returncode != 0:
            sys.exit("ddpctl failed")
        result = json.loads((Path(output) / "result.json").read_text())
    return {
        "samples_per_second": result["samples_per_second"],
        "first_step": seen[0] - start,
        "megabytes": result["peak_memory_bytes"] / 1e6,
    }


def run_unrelated(ddpctl: Path, cores: list[int]) -> Figures:
    """The most that these cores give: a separate job on each, which never waits for the other."""
    with ThreadPoolExecutor(len(cores)) as pool:
        runs = pool.map(lambda core: run_ours(ddpctl, 1, 1, core), cores)
        return {"samples_per_second": sum(run["samples_per_second"] for run in runs)}


def report(runs: dict[str, list[Figures]]) -> None:
    medians = print_rates(runs)
    for other in (max(PEERS, key=lambda name: medians[name]), ONE_WORKER, UNRELATED):
        print_ratio(runs, TWO_WORKERS, other)
    print(
        "submit to first step:",
        spread([run["first_step"] for run in runs[TWO_WORKERS]], ".2f"),
        "s",
    )
    print(
        "peak memory of rank 0:",
        spread([run["megabytes"] for run in runs[TWO_WORKERS]], ".0f"),
        "MB",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="each runs every set-up once")
    parser.add_argument("--ddpctl", type=Path, default=ROOT / "build/bin/ddpctl")
    options = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2:
        sys.exit("this benchmark needs two cores")
    os.sched_setaffinity(0, cores)

    runs: dict[str, list[Figures]] = defaultdict(list)
    for number in range(options.rounds):
        print(f"round {number + 1} of {options.rounds}", file=sys.stderr)
        for name, (workers, threads) in OURS.items():
            runs[name].append(run_ours(options.ddpctl, workers, threads))
        runs[UNRELATED].append(run_unrelated(options.ddpctl, cores))
        for name, arguments in PEERS.items():
            runs[name].append(run_peer(arguments, STEPS_AN_EPOCH))
    report(runs)


if __name__ == "__main__":
    main()
