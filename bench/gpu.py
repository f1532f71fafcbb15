"""Checks the CUDA back end on cuda:0, then times the benchmark's models beside PyTorch.

It is the GPU bundle's entry point, and needs NVIDIA's libraries and PyTorch; to time, also
torchvision, onnx and onnxscript.
"""

import argparse
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from compare import ROOT, Runs, print_rates, print_ratio
from peer import Peer

PEER = [str(ROOT / "bench/torch_peer.py"), "--cuda", "--channels-last"]
PEERS = {
    "PyTorch eager": PEER,
    "PyTorch, torch.compile with CUDA graphs": [*PEER, "--compile"],
    "PyTorch, the step as one CUDA graph": [*PEER, "--cuda-graph"],
}
LENET = ROOT / "examples/lenet/job.yaml"
LONGER = 30  # Than on a CPU.


class Engine:
    """ddp-trainer, from a bundle or from a build."""

    def __init__(self) -> None:
        in_bundle = (ROOT / "bin").exists()
        self.program = (ROOT if in_bundle else ROOT / "build") / "bin" / "ddp-trainer"
        self.environment = dict(os.environ)
        self.settings: list[str] = []
        if not in_bundle:
            return
        # PyTorch's wheels bring NVIDIA's libraries, where the host may have none of its own.
        wheels = sorted(Path(sysconfig.get_path("purelib")).glob("nvidia/*/lib"))
        folders = [ROOT / "lib", *wheels, *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
        self.environment["LD_LIBRARY_PATH"] = ":".join(map(str, folders))
        os.environ["FASHION_MNIST"] = str(ROOT / "data")
        for key, split in (("train", "train"), ("test", "t10k")):
            self.settings.append(f"data.{key}.inputs={ROOT}/data/{split}-images-idx3-ubyte.gz")
            self.settings.append(f"data.{key}.labels={ROOT}/data/{split}-labels-idx1-ubyte.gz")

    def run(self, *arguments: str) -> None:
        done = subprocess.run([self.program, *arguments], env=self.environment, check=False)
        if done.returncode != 0:
            sys.exit(f"FAILED: ddp-trainer {' '.join(arguments[:2])}")

    def train(self, device: str, job: Path, *settings: str) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as output:
            self.run("run", device, str(job), f"output={output}", *settings)
            result: dict[str, Any] = json.loads((Path(output) / "result.json").read_text())
        return result


def check(engine: Engine, precisions: list[str], settings: list[str]) -> None:
    engine.run("self-test", "cuda:0")
    expected = engine.train("cpu:2", LENET, *settings)["test_loss"]
    for precision in precisions:
        first, second = (
            engine.train("cuda:0", LENET, f"precision={precision}", *settings) for _ in "12"
        )
        digests = first["weights_digest"], second["weights_digest"]
        print(
            f"LeNet {precision}: test loss {first['test_loss']:.5f} (CPU {expected:.5f})", *digests
        )
        if digests[0] != digests[1]:
            sys.exit("FAILED: two runs gave different weights")
        if abs(first["test_loss"] - expected) > (1e-3 if precision == "fp32" else 0.05):
            sys.exit("FAILED: the loss differs from the CPU's")
    print("checks passed on:", first["fingerprint"])


def benchmark(engine: Engine, rounds: int) -> None:
    folders = [
        str(ROOT / name) for name in ("examples/gpt", "examples/lenet", "python", "build/python")
    ]
    sys.path += folders
    os.environ["PYTHONPATH"] = ":".join(folders)
    from works import WORKS

    for name, work in WORKS.items():
        ours = {"ddpctl": [], "ddpctl, one micro-batch": [f"micro_batch={work.batch}"]}
        runs: Runs = defaultdict(list)
        with ExitStack() as stack:
            job = work.write_job(Path(stack.enter_context(tempfile.TemporaryDirectory())))
            peers = {
                setup: Peer(stack, [*words, name], work.batch) for setup, words in PEERS.items()
            }
            for _ in range(rounds):
                for setup, settings in ours.items():
                    runs[setup].append(
                        engine.train("cuda:0", job, f"steps={LONGER * work.steps}", *settings)
                    )
                for setup, peer in peers.items():
                    runs[setup].append(peer.run())
        print(f"\n## {work.title}, in fp32")
        medians = print_rates(runs)
        for setup in ours:
            print_ratio(runs, setup, max(PEERS, key=medians.__getitem__))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="of the benchmark; 0 only checks")
    parser.add_argument("--precisions", nargs="+", default=["fp32", "tf32", "bf16"])
    parser.add_argument("--set", action="append", default=[], help="KEY=VALUE for the checked job")
    options = parser.parse_args()
    engine = Engine()
    check(engine, options.precisions, ["steps=20", *engine.settings, *options.set])
    if options.rounds > 0:
        benchmark(engine, options.rounds)


if __name__ == "__main__":
    main()
