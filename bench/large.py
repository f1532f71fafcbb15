"""ResNet-50 and GPT-2, and every model in bf16, beside one peer after another."""

import argparse
import os
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch

from cluster import CORES
from compare import TORCHRUN
from peer import Peer
from training import TORCH, Run, loss_gap
from works import LARGE_WORKS, WORKS


def measure(name: str, precision: str) -> None:
    work = replace((WORKS | LARGE_WORKS)[name], precision=precision)
    eager = [TORCH, name, f"--precision={precision}"]
    if any(weight.ndim == 4 for weight in work.model().parameters()):
        eager.append("--channels-last")
    setups = {"eager": eager, "compile": [*eager, "--compile"], "DDP": [*TORCHRUN, *eager]}
    rows, gaps, memory = [], [], []
    with tempfile.TemporaryDirectory() as folder:
        job = work.write_job(Path(folder))
        for setup, words in setups.items():
            with ExitStack() as stack:
                peer = Peer(stack, words, work.batch)
                theirs = peer.run()
            ours = Run(job, "--local=1")  # Right after each peer, since the machine's speed drifts.
            gaps.append(loss_gap(work, setup, ours.losses, peer.losses))
            memory.append(theirs["megabytes"])
            rows.append((ours.rate / theirs["samples_per_second"], ours.rate, setup))
    ratio, rate, setup = min(rows)
    cells = [work.title, precision, f"{rate:,.3g}/s" if rate < 1000 else f"{rate:,.0f}/s"]
    cells += [f"{ratio:.2f}, {setup}", f"{ours.figures()['megabytes']:,.0f} MB"]
    print("|", " | ".join([*cells, f"{min(memory):,.0f} MB", f"{gaps[0]:.1%}"]), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=WORKS | LARGE_WORKS, nargs="+")
    parser.add_argument(
        "--precision", choices=["fp32", "bf16"], nargs="+", default=["fp32", "bf16"]
    )
    options = parser.parse_args()
    os.sched_setaffinity(0, CORES)
    os.environ["PYTHON_EXEC"] = sys.executable
    heading = [
        "Work",
        "Precision",
        "ddpctl",
        "Times the best peer",
        "Peak memory",
        "PyTorch's least",
        "Gap in loss",
    ]
    print("|", " | ".join(heading), "|\n" + "|---" * len(heading) + "|")
    for precision in options.precision:
        if precision == "bf16" and not torch.cpu._is_avx512_bf16_supported():
            print("\nThis processor has no bf16 instructions.")
            continue
        for name in options.only or (LARGE_WORKS if precision == "fp32" else WORKS | LARGE_WORKS):
            measure(name, precision)


if __name__ == "__main__":
    main()
