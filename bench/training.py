"""Training speed and memory beside every peer, and what exactness costs."""

import json
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import mean, median
from typing import Any

from compare import ROOT, TORCHRUN, Figures, Findings, Row, Runs, ask, rates_of, ratios, spread
from limits import measure_limits
from peer import WARM_UP_STEPS, Peer
from works import WORKS, Work

TORCH = str(ROOT / "bench/torch_peer.py")
TARGETS = {
    "lenet": 5,
    "mlp": 1.25,
    "resnet18-32": 2,
    "resnet18-224": 1.4,
    "mobilenet": 2.5,
    "gpt": 1.25,
}
LOCAL = {"1 worker": ["--local=1"], "2 workers": ["--local=2"]}
COMPARED_STEPS = 100
HOPELESS = 0.6  # A peer this far behind the best one in the first round runs no others.


def peers_of(name: str) -> dict[str, list[str]]:
    has_convolutions = any(weight.ndim == 4 for weight in WORKS[name].model().parameters())
    best = [TORCH, name, *(["--channels-last"] if has_convolutions else [])]
    peers = {"eager": [TORCH, name], "channels-last": best, "compile": [*best, "--compile"]}
    if not has_convolutions:
        del peers["channels-last"]
    return peers | {"DDP": [*TORCHRUN, *best], "JAX": [str(ROOT / "bench/jax_peer.py"), name]}


class Run:
    """A job on a private cluster. Like a peer's, its first steps are not timed."""

    def __init__(self, job: Path, *flags: str) -> None:
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder)
            self.job = ask(
                "submit", job, "--trace", "--set=device=cpu", f"--set=output={output}", *flags
            )
            lines = (output / "metrics.jsonl").read_text().splitlines()
            events = json.loads((output / "trace.json").read_text())["traceEvents"]
        self.result: dict[str, Any] = self.job["result"]
        self.losses = [json.loads(line)["loss"] for line in lines]
        steps = [event for event in events if event["name"] == "step" and event["pid"] == 1]
        timed = steps[WARM_UP_STEPS:]
        self.rate: float = (
            self.job["plan"]["global_batch"] * len(timed) / sum(e["dur"] for e in timed) * 1e6
        )

    def figures(self) -> Figures:
        peak = self.result["peak_memory_bytes"] * len(self.job["members"])
        return {"samples_per_second": self.rate, "megabytes": peak / 1e6}


def loss_gap(work: Work, peer: str, ours: list[float], theirs: list[float]) -> float:
    """Of the means over the later half of the steps that both took."""
    count = min(len(ours), len(theirs), COMPARED_STEPS)
    gap = abs(mean(theirs[count // 2 : count]) / mean(ours[count // 2 : count]) - 1)
    # BatchNorm's statistics are a micro-batch's here, and a DDP rank reports only its own samples.
    is_loose = peer == "DDP" or any(True for _ in work.model().buffers())
    if gap > (0.15 if is_loose else 0.01 if work.precision == "fp32" else 0.02):
        sys.exit(f"{work.title}: {peer} reached another loss:\n{theirs[:count]}\n{ours[:count]}")
    return gap


def race(name: str, job: Path, rounds: int) -> tuple[Runs, float]:
    """Also returns the largest gap between our loss and a peer's."""
    work = WORKS[name]
    runs: Runs = defaultdict(list)
    fast = ["--local=2", "--set=reduction=fast", f"--set=micro_batch={work.batch // 2}"]
    with ExitStack() as stack:
        peers = {setup: Peer(stack, words, work.batch) for setup, words in peers_of(name).items()}
        rivals = list(peers)
        for _ in range(rounds):
            for setup, flags in {"inexact": fast, **LOCAL}.items():
                runs[setup].append((ours := Run(job, *flags)).figures())
            for setup in rivals:
                runs[setup].append(peers[setup].run())
            best = max(rates_of(runs, setup)[0] for setup in rivals)
            rivals = [setup for setup in rivals if rates_of(runs, setup)[0] > HOPELESS * best]
        return runs, max(loss_gap(work, setup, ours.losses, peers[setup].losses) for setup in peers)


def rate_text(rate: float) -> str:
    return f"{rate:,.0f}" if rate > 100 else f"{rate:.1f}"


def describe_profile(kernels: list[dict[str, Any]]) -> str:
    total, parts = sum(kernel["seconds"] for kernel in kernels), []
    for kernel in kernels:
        if kernel["seconds"] >= 0.035 * total:
            speed = f" ({kernel['flops'] / kernel['seconds'] / 1e9:.0f})" if kernel["flops"] else ""
            parts.append(f"{kernel['name']} {kernel['seconds'] / total:.0%}{speed}")
    return ", ".join(parts)


def measure(name: str, rounds: int) -> Findings:
    work = WORKS[name]
    with tempfile.TemporaryDirectory() as folder:
        job = work.write_job(Path(folder))
        runs, gap = race(name, job, rounds)
        profiled = Run(job, "--local=1", "--profile").result
    rates = {setup: median(rates_of(runs, setup)) for setup in runs}
    memory = {setup: [run["megabytes"] for run in runs[setup]] for setup in runs}
    ours, peer = max(LOCAL, key=rates.__getitem__), max(peers_of(name), key=rates.__getitem__)
    flops = sum(kernel["flops"] for kernel in profiled["profile"]) / profiled["samples"]
    share = rates[ours] * flops / measure_limits()["flops"]
    speed = ratios(rates_of(runs, ours), rates_of(runs, peer))
    # The JAX peer also loads PyTorch, which would count against it.
    leanest = min(max(memory[setup]) for setup in peers_of(name) if setup != "JAX")
    own_memory = memory["1 worker"]
    exactness = ratios(rates_of(runs, "2 workers"), rates_of(runs, "inexact"))
    setups = [*LOCAL, "eager", "channels-last", "compile", "DDP", "JAX"]
    columns = ["Model", *setups, "Largest gap in loss"]
    cells = [rate_text(rates[setup]) if setup in rates else "" for setup in setups]
    findings = Findings(
        [
            Row(
                work.title,
                f"{rate_text(rates[ours])}/s",
                f"{rate_text(rates[peer])}/s, {peer}",
                speed,
                TARGETS[name],
                f"{share:.0%}",
            )
        ]
    )
    short = work.title.partition(",")[0]
    findings.tables = {
        "setups": [columns, [short, *cells, f"{gap:.1%}"]],
        "costs": [
            [
                "Model",
                "Peak memory",
                "PyTorch's least",
                "Ratio",
                "`micro_batch`",
                "Price of exactness",
            ],
            [
                short,
                f"{median(own_memory):.0f} MB",
                f"{leanest:,.0f} MB",
                f"{median(own_memory) / leanest:.2f}",
                str(profiled["plan"]["micro_batch"]),
                spread([1 - each for each in exactness], ".0%"),
            ],
        ],
        "profiles": [
            ["Model", "Share of the time (GFLOP/s a core)"],
            [short, describe_profile(profiled["profile"])],
        ],
    }
    return findings
