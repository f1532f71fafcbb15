"""ResNet-50 and GPT-2 on two cores, beside one peer after another."""

import argparse
import os
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from cluster import CORES
from compare import TORCHRUN
from peer import Peer
from training import TORCH, Run, loss_gap
from works import LARGE_WORKS


def measure(name: str) -> None:
    work = LARGE_WORKS[name]
    with tempfile.TemporaryDirectory() as folder:
        ours = Run(work.write_job(Path(folder)), "--local=1")
    own = ours.figures()
    print(f"| {work.title} | ddpctl | {ours.rate:.3g} | | {own['megabytes']:,.0f} MB | |")
    eager = [TORCH, name, *([] if work.is_text else ["--channels-last"])]
    peers = {"eager": eager, "compile": [*eager, "--compile"], "DDP": [*TORCHRUN, *eager]}
    for setup, words in peers.items():
        with ExitStack() as stack:
            peer = Peer(stack, words, work.batch)
            theirs = peer.run()
        loss_gap(work, setup, ours.losses, peer.losses)
        rate, megabytes = theirs["samples_per_second"], theirs["megabytes"]
        cells = [f"{rate:.3g}", f"{ours.rate / rate:.2f}", f"{megabytes:,.0f} MB"]
        print("| |", " | ".join([setup, *cells, f"{own['megabytes'] / megabytes:.2f}"]), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=LARGE_WORKS, nargs="+", default=list(LARGE_WORKS))
    names = parser.parse_args().only
    os.sched_setaffinity(0, CORES)
    os.environ["PYTHON_EXEC"] = sys.executable
    print("| Work | Set-up | Samples a second | Ours, times that | Memory | Ours, times that |")
    print("|---" * 6 + "|")
    for name in names:
        measure(name)


if __name__ == "__main__":
    main()
