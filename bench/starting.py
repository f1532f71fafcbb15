"""Timings that include start-up: to an accuracy, an empty launch, and a recovery."""

import re
import signal
import subprocess
import sys
import tempfile
import time
from statistics import median

from cluster import BIN, JOB, running
from compare import ROOT, TORCHRUN, Findings, Row, ratios
from faults import our_recovery, torchrun_recovery

ACCURACY = 88
VALIDATED = r"validation after .* accuracy ([\d.]+)%"
TEST_SET = "/usr/share/datasets/fashion-mnist/t10k"


def until_accurate(*command: object) -> tuple[float, int]:
    """The seconds and the epochs. Both sides evaluate after each."""
    start = time.perf_counter()
    with running(*command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout is not None
        found = (re.search(VALIDATED, line) for line in process.stdout)
        accuracies = (float(match[1]) for match in found if match)
        epochs = next(count for count, value in enumerate(accuracies, 1) if value >= ACCURACY)
        seconds = time.perf_counter() - start
        process.terminate()
        process.communicate()
    return seconds, epochs


def row_of(
    title: str, peer: str, ours: list[float], theirs: list[float], target: float | None
) -> Row:
    return Row(
        title,
        f"{median(ours):.3g} s",
        f"{median(theirs):.3g} s, {peer}",
        ratios(theirs, ours),
        target,
    )


def accuracy(rounds: int) -> Findings:
    validation = (
        f"{{inputs: {TEST_SET}-images-idx3-ubyte.gz, labels: {TEST_SET}-labels-idx1-ubyte.gz}}"
    )
    ours, theirs = [], []
    for seed in range(rounds):
        with tempfile.TemporaryDirectory() as output:
            settings = [
                f"output={output}",
                f"seed={seed}",
                f"data.validation={validation}",
                "epochs=100",
                "device=cpu",
            ]
            ours.append(
                until_accurate(
                    BIN / "ddpctl",
                    "submit",
                    JOB,
                    "--local=2",
                    *(f"--set={each}" for each in settings),
                )
            )
        theirs.append(
            until_accurate(sys.executable, ROOT / "bench/torch_lenet.py", f"--seed={seed}")
        )
    row = row_of(
        f"LeNet, command to {ACCURACY}%",
        "channels-last",
        [s for s, _ in ours],
        [s for s, _ in theirs],
        6,
    )
    row.ours += f", {median(epochs for _, epochs in ours):.0f} epochs"
    row.peer += f", {median(epochs for _, epochs in theirs):.0f} epochs"
    return Findings([row])


def launch_and_recovery(rounds: int) -> Findings:
    def launch(*command: str) -> float:
        start = time.perf_counter()
        subprocess.run([*command, empty.name], check=True, capture_output=True)
        return time.perf_counter() - start

    with tempfile.NamedTemporaryFile(suffix=".py") as empty:
        launches = [
            (launch(f"{BIN}/ddpctl", "run", "--local=2"), launch(sys.executable, *TORCHRUN))
            for _ in range(rounds)
        ]
    recoveries = [(our_recovery(signal.SIGKILL), torchrun_recovery()) for _ in range(rounds)]
    parts = {
        "An empty script on two ranks": launches,
        "From `kill -9` to the next step": recoveries,
    }
    return Findings(
        [
            row_of(title, "torchrun", [a for a, _ in pairs], [b for _, b in pairs], None)
            for title, pairs in parts.items()
        ]
    )
