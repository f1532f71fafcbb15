"""A pipeline beside one worker, and ddpctl plan's predictions beside measured runs."""

import argparse
import os
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

from torch import nn

from compare import Figures, Runs, ask, print_rates, print_ratio, spread
from works import WORKS, Work

STRATEGIES = {
    "ddp": "strategy=ddp",
    "sharded ddp": "shard_optimizer=true",
    "data_parallel": "strategy=data_parallel",
    "model_parallel": "strategy=model_parallel",
}
MICRO_BATCHES = 8


def mlp() -> nn.Module:
    hidden = (nn.Sequential(nn.Linear(1024, 1024), nn.ReLU()) for _ in range(6))
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(1024, 10))


MODELS = {
    "gpt": WORKS["gpt"],
    "resnet18-32": WORKS["resnet18-32"],
    "mlp": Work("MLP", mlp, (1, 32, 32), 512, 10),
}


def measure(job: Path, workers: int, *settings: str) -> Figures:
    with tempfile.TemporaryDirectory() as output:
        state = ask(
            "submit", job, f"--local={workers}", "--threads=1", f"--set=output={output}", *settings
        )
    ranks, result = [member["times"] for member in state["members"]], state["result"]
    return {
        "samples_per_second": result["samples_per_second"],
        "step_seconds": result["train_seconds"] / result["steps"],
        "planned_bytes": max(rank["planned_bytes"] for rank in ranks),
        "peak_resident_bytes": max(
            result["peak_memory_bytes"], *(rank["peak_resident_bytes"] for rank in ranks)
        ),
        "last_resident_bytes": ranks[-1]["peak_resident_bytes"],
    }


def peaks(job: Path, workers: int, steps: int, *settings: str) -> Figures:
    """A long job copies its state between steps, which a short one does only when it is told to."""
    figures = measure(job, workers, f"--set=checkpoint.every_steps={steps // 2 - 1}", *settings)
    return {key: value for key, value in figures.items() if key.endswith("resident_bytes")}


def report(runs: Runs, predictions: Runs) -> None:
    print_rates(runs, ",.1f")
    print_ratio(runs, "model_parallel", "one worker")
    alone, staged = runs["one worker"][0], runs["model_parallel"][0]
    for key, what in (
        ("planned_bytes", "device memory"),
        ("peak_resident_bytes", "rank 0's process"),
    ):
        print(f"a stage's {what}: {staged[key] / alone[key]:.2f} of one worker's")
    print(f"rank 1's process: {staged['last_resident_bytes'] / alone['peak_resident_bytes']:.2f}")
    print("\n| Strategy | Step time, predicted over measured | Process memory |\n|---|---|---|")
    for name in STRATEGIES:
        pairs = list(zip(predictions[name], runs[name], strict=True))
        times = spread([a["step_seconds"] / b["step_seconds"] for a, b in pairs], ".2f")
        key = "peak_resident_bytes"
        print(
            f"| {name} | {times} | {statistics.median(a[key] / b[key] for a, b in pairs):.2f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=MODELS, nargs="+", default=list(MODELS))
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    for name in options.only:
        work = MODELS[name]
        settings = [f"--set=micro_batch={work.batch // MICRO_BATCHES}", f"--set=steps={work.steps}"]
        runs: Runs = defaultdict(list)
        predictions: Runs = defaultdict(list)
        with tempfile.TemporaryDirectory() as folder:
            job = work.write_job(Path(folder))
            setups = {setup: (2, f"--set={setting}") for setup, setting in STRATEGIES.items()}
            setups["one worker"] = (1, "--set=strategy=ddp")
            memory = {
                setup: peaks(job, workers, work.steps, strategy, *settings)
                for setup, (workers, strategy) in setups.items()
            }
            for _ in range(options.rounds):
                for each in ask("plan", job, "--local=2", *settings)["setups"][0]["predictions"]:
                    predictions[each["strategy"]].append(each)
                for setup, (workers, strategy) in setups.items():
                    runs[setup].append(measure(job, workers, strategy, *settings) | memory[setup])
        print(f"\n## {name}")
        report(runs, predictions)


if __name__ == "__main__":
    main()
