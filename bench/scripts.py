"""PyTorch scripts under ddpctl run, beside torchrun and DDP: speed, recovery and launch."""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections import defaultdict

from compare import ROOT, TORCHRUN, Runs, print_rates, print_ratio, spread
from torch_script import SCRIPT_WORKS

SCRIPT = str(ROOT / "bench" / "torch_script.py")
OURS = [str(ROOT / "build/bin/ddpctl"), "run", "--local=2"]
THEIRS = [sys.executable, *TORCHRUN]
LAUNCHERS = {"ddpctl.Job": OURS, "torchrun and DDP": THEIRS}


def speed(rounds: int) -> None:
    for name, work in SCRIPT_WORKS.items():
        runs: Runs = defaultdict(list)
        for _ in range(rounds):
            for setup, launcher in LAUNCHERS.items():
                command = [*launcher, SCRIPT, name, f"--steps={work.steps}"]
                output = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)
                runs[setup].append(json.loads(output[output.rindex("{") :]))
        print(f"\n### {name}")
        print_rates(runs, ",.1f")
        print_ratio(runs, *LAUNCHERS)


def seconds_to_recover(launcher: list[str]) -> float:
    """From killing a script to the end of a step that was begun after the kill."""
    command = [*launcher, "--max-restarts=3", SCRIPT, "lenet", "--steps=100000", "--announce"]
    with subprocess.Popen(command, text=True, stderr=subprocess.PIPE) as process:
        assert process.stderr is not None
        found = (re.search(r"finished (\d+) (\d+) (\S+)", line) for line in process.stderr)
        steps = ((int(each[1]), int(each[2]), float(each[3])) for each in found if each)
        victim = next(pid for step, pid, _ in steps if step == 50)
        start = time.time()
        os.kill(victim, signal.SIGKILL)
        # The first to end after the kill may have had the victim's gradient already.
        ends = (end for _, _, end in steps if end > start)
        next(ends)
        seconds = next(ends) - start
        process.terminate()
        process.communicate()
    return seconds


def recovery(rounds: int) -> None:
    pairs = [(seconds_to_recover(OURS), seconds_to_recover(THEIRS)) for _ in range(rounds)]
    print("ddpctl.Job:", spread([a for a, _ in pairs], ".3f"), "s")
    print("torchrun:", spread([b for _, b in pairs], ".2f"), "s")
    print("ddpctl is sooner by", spread([b / a for a, b in pairs], ".0f"), "times")


def main() -> None:
    parts = {part.__name__: part for part in (speed, recovery)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=parts, nargs="+", default=list(parts))
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    os.environ |= {"PYTHON_EXEC": sys.executable, "GLOO_SOCKET_IFNAME": "lo"}
    for name in options.only:
        print(f"\n## {name}", flush=True)
        parts[name](options.rounds)


if __name__ == "__main__":
    main()
