"""What the benchmarks share: running ddpctl, and medians and ratios."""

import json
import statistics
import subprocess
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
TORCHRUN += ["--nproc-per-node=2"]

Figures = dict[str, float]
Runs = dict[str, list[Figures]]


def ask(*words: object) -> Any:
    """Runs ddpctl, and returns its JSON."""
    command = [str(ROOT / "build/bin/ddpctl"), *map(str, words), "--json"]
    return json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))


def megabytes_of(pid: int, field: str) -> float:
    """A field of the process's status, such as VmHWM."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split(f"{field}:")[1].split()[0]) * 1024 / 1e6


def spread(values: list[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def rates_of(runs: Runs, name: str) -> list[float]:
    return [run["samples_per_second"] for run in runs[name]]


def print_rates(runs: Runs, form: str = ",.0f") -> dict[str, float]:
    """Returns each set-up's median."""
    print("| Set-up | Samples a second: median (range) |\n|---|---|")
    for name in runs:
        print(f"| {name} | {spread(rates_of(runs, name), form)} |")
    print()
    return {name: statistics.median(rates_of(runs, name)) for name in runs}


def print_ratio(runs: Runs, ours: str, other: str, form: str = ".2f") -> None:
    """Ratios are taken within a round, since a shared machine's speed drifts."""
    each = ratios(rates_of(runs, ours), rates_of(runs, other))
    print(f"{ours} against {other}: {spread(each, form)} times")


def ratios(ours: list[float], theirs: list[float]) -> list[float]:
    return [a / b for a, b in zip(ours, theirs, strict=True)]


@dataclass
class Row:
    """A comparison with the best peer. Each ratio is one round's, and higher is better."""

    title: str
    ours: str
    peer: str
    ratios: list[float]
    target: float | None
    share_of_limit: str = ""


@dataclass
class Findings:
    rows: list[Row] = field(default_factory=list)
    # Markdown tables by their name in docs/performance.md, as the heading and then the rows.
    tables: dict[str, list[list[str]]] = field(default_factory=dict)
