"""PyTorch scripts under ddpctl run, beside DDP, FSDP2, torchrun and torchft."""

import argparse
import itertools
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from cluster import BIN, CORES, Cluster, running
from compare import ROOT, TORCHRUN, Figures, Runs, print_rates, print_ratio, ratios, spread
from torch_script import SCRIPT_WORKS

SCRIPT = str(ROOT / "bench" / "torch_script.py")
OURS = [str(BIN / "ddpctl"), "run", "--local=2"]
THEIRS = [sys.executable, *TORCHRUN]
# torchft 0.2.0 fails with later versions of OpenTelemetry.
TORCHFT = ["torchft==0.2.0", "opentelemetry-sdk==1.39.*", "opentelemetry-exporter-otlp-proto-http"]

Commands = dict[str, list[str]]


def figures_of(command: list[str]) -> Figures:
    """The slowest rank's speed, and the fullest rank's memory."""
    done = subprocess.run(command, text=True, capture_output=True, check=False)
    if done.returncode != 0:
        sys.exit(done.stderr)
    ranks = list(map(json.loads, re.findall(r"figures (\{.*?\})", done.stderr)))
    return {
        "samples_per_second": min(each["samples_per_second"] for each in ranks),
        "megabytes": max(each.get("megabytes", 0) for each in ranks),
    }


def alternate(commands: Commands, rounds: int) -> Runs:
    runs: Runs = defaultdict(list)
    for _ in range(rounds):
        for name, command in commands.items():
            runs[name].append(figures_of(command))
    return runs


def race(title: str, commands: Commands, rounds: int) -> Runs:
    print(f"\n### {title}")
    runs = alternate(commands, rounds)
    print_rates(runs, ",.1f")
    print_ratio(runs, *commands)
    return runs


def print_memory(runs: Runs, ours: str, other: str) -> None:
    own, theirs = ([run["megabytes"] for run in runs[name]] for name in (ours, other))
    print(f"Memory: {ours} {spread(own, '.0f')} MB, {other} {spread(theirs, '.0f')} MB;", end=" ")
    print(f"{spread(ratios(own, theirs), '.2f')} times")


def speed(rounds: int) -> None:
    for name in ("lenet", "resnet18-32", "gpt"):
        race(name, {"ddpctl.Job": [*OURS, SCRIPT, name], "DDP": [*THEIRS, SCRIPT, name]}, rounds)


def exact(rounds: int) -> None:
    script = str(ROOT / "bench" / "trainer_script.py")
    for framework, name in itertools.product(("lightning", "transformers"), ("lenet", "gpt")):
        words = [script, framework, name]
        commands = {"--exact": [*OURS, "--exact", *words], "torchrun": [*THEIRS, *words]}
        race(f"{framework}, {name}", commands, rounds)


def world_size(rounds: int) -> None:
    for name in ("lenet", "resnet18-32", "gpt"):
        ours = [*OURS, "--world-size=2", SCRIPT, name]
        race(name, {"--world-size": ours, "torchrun": [*THEIRS, SCRIPT, name]}, rounds)


def link(rounds: int) -> None:
    """Two hosts, whose link takes as long for the sum as a step takes without a limit."""
    for name in ("resnet18-32", "gpt"):
        work = SCRIPT_WORKS[name]
        size = sum(each.nbytes for each in work.model().parameters())
        ddp = [*THEIRS, SCRIPT, name, f"--bucket-mb={size / 16 / 2**20}"]
        seconds = work.batch / figures_of([*OURS, SCRIPT, name])["samples_per_second"]
        bits = int(8 * size / seconds)
        with ExitStack() as stack:
            cluster = Cluster(stack, [])
            for core in CORES:
                flags = f"--coordinator={cluster.address}", f"--device=cpu:{core}", f"--host={core}"
                cluster.start("ddp-worker", "--quiet", "--allow-commands", *flags)
            ours = [*OURS[:2], f"--coordinator={cluster.address}", "--workers=2", "--no-ship"]
            # Both directions share the one queue.
            limit = f"tc qdisc add dev lo root tbf rate {2 * bits} burst 256kb latency 100ms"
            subprocess.run(limit.split(), check=True)
            stack.callback(subprocess.run, ["tc", "qdisc", "del", "dev", "lo", "root"], check=True)
            commands = {"ddpctl.Job": [*ours, SCRIPT, name], "DDP": ddp}
            race(f"{name} at {bits / 1e6:.0f} Mbit/s", commands, rounds)


def fsdp(rounds: int) -> None:
    words = [SCRIPT, "wide-gpt", "--shard=weights"]
    commands = {"weights": [*OURS, *words], "FSDP2": [*THEIRS, *words]}
    print_memory(race("wide-gpt", commands, rounds), *commands)


def memory(rounds: int) -> None:
    """On four ranks."""
    plain = [*OURS[:2], "--local=4", SCRIPT, "wide-gpt", "--steps=1"]
    sharded = {mode: [*plain, f"--shard={mode}"] for mode in ("optimizer", "weights")}
    runs = alternate({"unsharded": plain} | sharded, rounds)
    for mode in sharded:
        print_memory(runs, mode, "unsharded")


def seconds_to_recover(log: Iterable[str]) -> float:
    """From killing a script to the end of a step that was begun after the kill."""
    found = (re.search(r"finished (\d+) (\d+) (\S+)", line) for line in log)
    steps = ((int(each[1]), int(each[2]), float(each[3])) for each in found if each)
    victim = next(pid for step, pid, _ in steps if step == 50)
    start = time.time()
    os.kill(victim, signal.SIGKILL)
    # The first to end after the kill may have had the victim's gradient already.
    ends = (end for _, _, end in steps if end > start)
    next(ends)
    return next(ends) - start


def recovery_under(launcher: list[str]) -> float:
    command = [*launcher, "--max-restarts=3", SCRIPT, "lenet", "--steps=100000", "--announce"]
    with subprocess.Popen(command, text=True, stderr=subprocess.PIPE) as process:
        seconds = seconds_to_recover(process.stderr or ())
        process.terminate()
        process.communicate()
    return seconds


def install_torchft() -> Path:
    """Apart from the other packages, and without a second PyTorch."""
    folder = ROOT / "build/torchft"
    if not folder.exists():
        install = [sys.executable, "-m", "pip", "install", "--quiet", f"--target={folder}"]
        subprocess.run([*install, *TORCHFT[1:]], check=True)
        subprocess.run([*install, "--no-deps", "--upgrade", TORCHFT[0]], check=True)
    return folder


def recovery_under_torchft() -> float:
    folder, (log, log_end) = install_torchft(), os.pipe()
    environment = os.environ | {
        "PYTHONPATH": f"{folder}:{os.environ['PYTHONPATH']}",
        "TORCHFT_LIGHTHOUSE": "http://localhost:29510",
        "WORLD_SIZE": "2",
    }
    lighthouse = [sys.executable, folder / "bin/torchft_lighthouse", "--bind=127.0.0.1:29510"]
    lighthouse += ["--min_replicas=1", "--heartbeat_timeout_ms=500", "--quorum_tick_ms=10"]
    with ExitStack() as stack:
        stack.enter_context(running(*lighthouse, env=environment, stderr=subprocess.DEVNULL))
        for rank in "01":
            command = sys.executable, ROOT / "bench/torchft_script.py"
            quiet = {"stdout": subprocess.DEVNULL, "stderr": log_end}
            stack.enter_context(running(*command, env=environment | {"RANK": rank}, **quiet))
        os.close(log_end)
        return seconds_to_recover(stack.enter_context(os.fdopen(log)))


def recovery(rounds: int) -> None:
    runs = [
        (recovery_under(OURS), recovery_under_torchft(), recovery_under(THEIRS))
        for _ in range(rounds)
    ]
    ours, *others = map(list, zip(*runs, strict=True))
    print("ddpctl.Job:", spread(ours, ".3f"), "s")
    for name, theirs in zip(("torchft", "torchrun"), others, strict=True):
        print(
            f"{name}: {spread(theirs, '.2f')} s, {spread(ratios(theirs, ours), '.1f')} times ours"
        )


def isolate() -> None:
    """Goes on in a network of its own, whose loopback can be limited and which nobody can reach."""
    if "DDP_BENCH_ISOLATED" not in os.environ:
        install_torchft()
        os.environ["DDP_BENCH_ISOLATED"] = "1"
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", "--uts", *sys.orig_argv])
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    socket.sethostname("localhost")


def main() -> None:
    parts = {
        part.__name__: part for part in (speed, exact, world_size, link, fsdp, memory, recovery)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=parts, nargs="+", default=list(parts))
    options = parser.parse_args()
    isolate()
    os.sched_setaffinity(0, CORES)
    os.environ |= {"PYTHON_EXEC": sys.executable, "GLOO_SOCKET_IFNAME": "lo"}
    for name in options.only:
        print(f"\n## {name}", flush=True)
        parts[name](options.rounds)


if __name__ == "__main__":
    main()
