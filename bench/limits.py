"""What the cores can do at most."""

import json
import subprocess

from compare import ROOT, Figures


def measure_limits() -> Figures:
    """In a second, on two threads: `flops`, and `bytes` that a sum in memory reads and writes."""
    figures: Figures = json.loads(subprocess.check_output(ROOT / "build/bench/ddp-limits"))
    return figures
