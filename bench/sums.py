"""The exact sum beside Open MPI's and Gloo's all-reduce, on two ranks."""

import os
import subprocess
import sys
from statistics import median

from compare import ROOT, TORCHRUN, Findings, Row, ratios
from limits import measure_limits

SIZES = {"4 KB": 4096, "64 KB": 2**16, "1 MB": 2**20, "16 MB": 2**24, "100 MB": 10**8}
PROGRAMS = ROOT / "build/bench"
COMMANDS = {
    "Ours, in one host": [f"{PROGRAMS}/ddp-exact-sum", "shm"],
    "Open MPI": [
        "mpirun",
        "--allow-run-as-root",
        "--bind-to",
        "core",
        "-n",
        "2",
        f"{PROGRAMS}/ddp-mpi-sum",
    ],
    "Ours, over TCP": [f"{PROGRAMS}/ddp-exact-sum", "tcp"],
    "Gloo": [sys.executable, *TORCHRUN, str(ROOT / "bench/gloo_sum.py")],
}
TARGETS = [
    ("Ours, in one host", "Open MPI", 1.2),
    ("Ours, in one host", "Gloo", 3),
    ("Ours, over TCP", "Gloo", 1),
]


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.3g} µs" if seconds < 999e-6 else f"{seconds * 1e3:.3g} ms"


def measure(rounds: int) -> Findings:
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    seconds: dict[str, dict[str, list[float]]] = {
        name: {size: [] for size in SIZES} for name in COMMANDS
    }
    for _ in range(rounds):
        for name, command in COMMANDS.items():
            output = subprocess.check_output([*command, *map(str, SIZES.values())], env=environment)
            for size, figure in zip(SIZES, output.split(), strict=True):
                seconds[name][size].append(float(figure))
    table = [
        [size, *(duration(median(seconds[name][size])) for name in COMMANDS)] for size in SIZES
    ]
    findings = Findings(tables={"sums": [["Size", *COMMANDS], *table]})
    bandwidth = measure_limits()["bytes"]
    for ours, peer, target in TARGETS:
        gains = {size: ratios(seconds[peer][size], seconds[ours][size]) for size in SIZES}
        _, worst = min((median(gain), size) for size, gain in gains.items())
        own, theirs = (duration(median(seconds[name][worst])) for name in (ours, peer))
        # Each of the two ranks must at least read and write its vector.
        share = 4 * SIZES["100 MB"] / median(seconds[ours]["100 MB"]) / bandwidth
        title = f"Sum {ours.removeprefix('Ours, ')} beside {peer}, at its worst: {worst}"
        findings.rows.append(
            Row(title, own, theirs, gains[worst], target, f"{share:.0%} at 100 MB")
        )
    return findings
