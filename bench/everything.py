"""Runs ddpctl beside every peer on two cores, and writes docs/performance.md's tables and chart.

Each part's findings are kept in build/, so --only repeats some and leaves the others.
"""

import argparse
import json
import os
import re
import sys
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from pathlib import Path

import loading
import report
import scaling
import starting
import sums
import training
from cluster import CORES
from compare import ROOT, Findings, Row, ask
from limits import measure_limits
from works import WORKS

KEPT = ROOT / "build/findings"


def machine(_rounds: int) -> Findings:
    limits = measure_limits()
    model = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [""]
    cells = [model[0], ask("doctor")["cpu"]["description"], f"{limits['flops'] / 1e9:.0f} GFLOP/s"]
    cells += [f"{limits['bytes'] / 1e9:.0f} GB/s", version("torch"), version("jax")]
    return Findings(
        tables={"machine": [["Processor", "Device", "Peak", "Memory", "PyTorch", "JAX"], cells]}
    )


PARTS: dict[str, Callable[[int], Findings]] = {
    "machine": machine,
    **{name: partial(training.measure, name) for name in WORKS},
    "accuracy": starting.accuracy,
    # These three take seconds a round, and swing with where the host puts the two cores.
    "workers": lambda rounds: scaling.speed(3 * rounds),
    "sums": lambda rounds: sums.measure(3 * rounds),
    "loading": lambda rounds: loading.measure(3 * rounds),
    "launch": starting.launch_and_recovery,
    "traffic": scaling.traffic,
}


def load(name: str) -> Findings:
    kept = json.loads((KEPT / f"{name}.json").read_text())
    return Findings([Row(**row) for row in kept["rows"]], kept["tables"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="each runs every set-up once")
    parser.add_argument("--only", choices=PARTS, nargs="*", default=list(PARTS))
    options = parser.parse_args()
    if len(CORES) < 2:
        sys.exit("this benchmark needs two cores")
    os.sched_setaffinity(0, CORES)
    os.environ["PYTHON_EXEC"] = sys.executable
    KEPT.mkdir(exist_ok=True)
    for name in options.only:
        findings = PARTS[name](options.rounds)
        (KEPT / f"{name}.json").write_text(json.dumps(asdict(findings)))
        print(
            *report.tables_of([findings]).values(),
            *report.missed_targets(findings),
            sep="\n",
            flush=True,
        )
    if missing := [name for name in PARTS if not (KEPT / f"{name}.json").exists()]:
        print("the page is written once these have run too:", *missing)
    else:
        report.write([load(name) for name in PARTS])


if __name__ == "__main__":
    main()
