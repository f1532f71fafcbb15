"""What faults cost: a freeze, a straggler, checkpoints, a crowd."""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from cluster import CORES, Cluster, running
from compare import ROOT, Runs, megabytes_of, print_rates, print_ratio, spread


def our_recovery(stop: signal.Signals) -> float:
    """From stopping rank 1's daemon and trainer to the survivor's next finished step."""
    with ExitStack() as stack:
        cluster = Cluster(stack, CORES)
        job = cluster.submit("--detach", "--set=epochs=1000")["id"]
        log = cluster.start(
            "ddpctl", "logs", "-f", "--json", job, f"--coordinator={cluster.address}"
        )
        assert log.stdout is not None
        lines = map(json.loads, log.stdout)
        next(line for line in lines if line["text"].startswith("epoch 1"))
        daemon = int(cluster.ask("status", job)["members"][1]["worker"].rsplit("-", 1)[1])
        trainer = int(Path(f"/proc/{daemon}/task/{daemon}/children").read_text())
        start = time.time()
        os.kill(trainer, stop)
        os.kill(daemon, stop)
        return float(
            next(line["time"] for line in lines if "training again" in line["text"]) - start
        )


def torchrun_recovery() -> float:
    """The restarted script reloads its data, but is spared loading a checkpoint."""
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--max-restarts=3"]
    command += ["--local-addr=127.0.0.1", "--nproc-per-node=2", str(ROOT / "bench/torch_lenet.py")]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    with running(
        *command, "--announce", stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment
    ) as agent:
        assert agent.stdout is not None
        victim = int(agent.stdout.readline())
        start = time.time()
        os.kill(victim, signal.SIGKILL)
        restarted = agent.stdout.readline()
        seconds = time.time() - start
        agent.terminate()
        agent.wait()
    if not restarted:
        sys.exit("torchrun did not recover")
    return seconds


def freeze(_rounds: int) -> None:
    print(f"freeze to the next step: {our_recovery(signal.SIGSTOP):.2f} s")


def rate(cores: list[int], *settings: str) -> dict[str, float]:
    with ExitStack() as stack:
        result = Cluster(stack, cores).submit(*(f"--set={each}" for each in settings))["result"]
    return {"samples_per_second": result["samples_per_second"]}


def straggler(rounds: int) -> None:
    """A busy loop takes half of the second core throughout."""
    runs: Runs = defaultdict(list)
    job = ("micro_batch=16", "global_batch=1024")
    with running("taskset", "-c", CORES[1], sys.executable, "-c", "while True: pass"):
        for _ in range(rounds):
            fast, slow = rate(CORES[:1], *job, "epochs=2"), rate(CORES[1:], *job, "epochs=1")
            runs["the fast worker alone"].append(fast)
            runs["the slow worker alone"].append(slow)
            runs["their sum"].append({key: fast[key] + slow[key] for key in fast})
            runs["both"].append(rate(CORES, *job, "epochs=6"))
    print_rates(runs)
    print_ratio(runs, "both", "their sum")


def checkpoints(rounds: int) -> None:
    """One every 10 s is lost in the noise, so this writes 100 times as many."""
    runs: Runs = defaultdict(list)
    for _ in range(rounds):
        runs["none"].append(rate(CORES, "epochs=4", "checkpoint.every_seconds=0"))
        runs["every 30 steps"].append(rate(CORES, "epochs=4", "checkpoint.every_steps=30"))
    print_rates(runs)
    print_ratio(runs, "every 30 steps", "none")


def crowd(rounds: int) -> None:
    for count in (100, 300, 1000):
        seconds, megabytes = [], []
        for _ in range(rounds):
            with ExitStack() as stack:
                cluster = Cluster(stack, [])
                seconds.append(cluster.add_light_workers(count))
                megabytes.append(megabytes_of(cluster.coordinator.pid, "VmHWM"))
        print(f"{count} workers: {spread(seconds, '.2f')} s, {spread(megabytes, '.0f')} MB")


def main() -> None:
    parts = {part.__name__: part for part in (freeze, straggler, checkpoints, crowd)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=parts, nargs="+", default=list(parts))
    options = parser.parse_args()
    os.sched_setaffinity(0, CORES)
    for name in options.only:
        print(f"\n## {name}", flush=True)
        parts[name](options.rounds)


if __name__ == "__main__":
    main()
