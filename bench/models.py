"""Runs ResNet-18, a small GPT and MobileNetV2 beside PyTorch on the same two cores."""

import argparse
import json
import os
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

import ddpctl
from compare import ROOT, TORCHRUN, Figures, Runs, ask, print_rates, print_ratio, run_peer, spread
from torch_models import WORKS, Work

PEER = str(ROOT / "bench" / "torch_models.py")
PEERS = {
    "PyTorch, 2 threads": [PEER],
    "PyTorch, 2 threads, torch.compile": [PEER, "--compile"],
    "PyTorch DDP 2x1": [*TORCHRUN, PEER],
}
OURS = {"ddpctl, 1 worker x 2 threads": 1, "ddpctl, 2 workers x 1 thread": 2}


def write_job(work: Work, folder: Path) -> Path:
    inputs, labels = work.data(2 * work.batch)
    np.savez(folder / "data.npz", x=inputs.numpy(), y=labels.numpy())
    ddpctl.export(work.model(), inputs[:2], folder / "model.onnx")
    spec = {
        "model": "model.onnx",
        "data": {"train": {"inputs": "data.npz"}},
        "device": "cpu",
        "output": "out",
    }
    settings = {"optimizer": work.optimizer, "global_batch": work.batch, "steps": 2 * work.steps}
    (folder / "job.json").write_text(json.dumps(spec | settings))
    return folder / "job.json"


def run_ours(job: Path, workers: int) -> Figures:
    """Unlike the peer's, this time includes the first steps."""
    with tempfile.TemporaryDirectory() as output:
        result = ask("submit", job, f"--local={workers}", f"--set=output={output}")["result"]
    return {
        "samples_per_second": result["samples_per_second"],
        "megabytes": workers * result["peak_memory_bytes"] / 1e6,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="each runs every set-up once")
    parser.add_argument("--only", choices=WORKS, nargs="+", default=list(WORKS))
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    for name in options.only:
        runs: Runs = defaultdict(list)
        with tempfile.TemporaryDirectory() as folder:
            job = write_job(WORKS[name], Path(folder))
            for _ in range(options.rounds):
                for setup, workers in OURS.items():
                    runs[setup].append(run_ours(job, workers))
                for setup, arguments in PEERS.items():
                    runs[setup].append(run_peer([*arguments, name], WORKS[name].steps))
        print(f"\n## {name}")
        medians = print_rates(runs, ",.1f")
        for setup in OURS:
            print_ratio(runs, setup, max(PEERS, key=lambda peer: medians[peer]))
        for setup, figures in runs.items():
            print(
                f"peak memory, {setup}:",
                spread([run["megabytes"] for run in figures], ",.0f"),
                "MB",
                flush=True,
            )


if __name__ == "__main__":
    main()
