"""`ddpctl check`: runs a few steps of a script in three ways, and says which of them agree."""

import json
import signal
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

WHOLE, WORKERS, KILL = "whole batches in PyTorch", "two workers", "a kill and a resume"
AT_START = "before step 1; try torch.set_num_threads(1) at the top of the script"
STEPS_REDONE = 3  # Between the checkpoint and the kill.


@dataclass
class Trial:
    folder: str
    steps: int
    on_whole_batches: bool = False
    checkpoint_after: int = -1
    kill_at: int = -1

    @property
    def records(self) -> Path:
        return Path(self.folder) / "records.jsonl"


@dataclass
class Run:
    error: str
    warnings: list[str]
    records: list[dict[str, Any]]

    def by_step(self, key: str) -> dict[int, Any]:
        """Of a step that was done twice, the later record."""
        return {each["step"]: each[key] for each in self.records if key in each}


@dataclass
class Row:
    check: str
    result: str  # "agrees", "differs", "fails" or "ruled out".
    detail: str


class CheckError(Exception):
    pass


class Checker:
    def __init__(self, ddpctl: str, words: list[str], folder: Path) -> None:
        self._ddpctl, self._words, self._folder = ddpctl, words, folder
        self._flags: list[str] = []
        self.warnings: dict[str, None] = {}
        self.steps = 0

    def check(self, steps: int) -> list[Row]:
        trial = Trial("", steps)
        # This goes first, because a host with one GPU gives two workers its CPU.
        shared = self._run("shared", 2, trial)
        if shared.records:
            self._flags = [f"--set=device={shared.records[0]['device']}"]
        elif not shared.error:
            raise CheckError(f"{self._words[0]} creates no ddpctl.Job. See docs/pytorch.md.")
        alone = self._run("alone", 1, replace(trial, on_whole_batches=True))
        if alone.error:
            raise CheckError(alone.error)
        self.steps = max(alone.by_step("digests"), default=0)
        if not alone.by_step("whole"):
            raise CheckError(f"{self._words[0]} never calls job.backward. See docs/pytorch.md.")
        return [_judge_whole(alone), _judge_bits(WORKERS, alone, shared), self._kill(trial, alone)]

    def _kill(self, trial: Trial, alone: Run) -> Row:
        if self.steps < 2:
            return Row(KILL, "ruled out", "the script has only one step")
        # An even step, or an epoch's end, would hide a counter that starts over.
        ends, middle = alone.by_step("ends_epoch"), self.steps // 2
        step = min(
            range(1, self.steps), key=lambda at: (ends[at], at % 2 == 0, abs(at - middle - 0.25))
        )
        kill_at = min(step + STEPS_REDONE + 1, self.steps)
        killed = self._run("killed", 1, replace(trial, checkpoint_after=step, kill_at=kill_at))
        return _judge_bits(KILL, alone, killed)

    def _run(self, name: str, workers: int, trial: Trial) -> Run:
        (folder := self._folder / name).mkdir()
        trial = replace(trial, folder=str(folder))
        command = [self._ddpctl, "run", "--json", f"--local={workers}", f"--output={folder}/out"]
        command += [*self._flags, "--no-python", sys.executable]
        command += ["-c", "from ddpctl._trial import main; main()", json.dumps(asdict(trial))]
        done = subprocess.run(
            [*command, *self._words], capture_output=True, text=True, errors="replace", check=False
        )
        job = json.loads(done.stdout or "{}")
        lines = trial.records.read_text().splitlines() if trial.records.exists() else []
        error = (job.get("error") or done.stderr.strip() or "it failed") if done.returncode else ""
        if error and trial.on_whole_batches:
            print(done.stderr.rpartition("\nerror: ")[0], file=sys.stderr)  # The traceback.
        run = Run(error, job.get("plan", {}).get("warnings", []), list(map(json.loads, lines)))
        self.warnings |= dict.fromkeys(run.warnings)
        return run


def _judge_whole(run: Run) -> Row:
    calls = [(each["step"], each["whole"]) for each in run.records if "whole" in each]
    for step, call in calls:
        if call["differs"] and not call["excuse"]:
            return Row(
                WHOLE, "differs", f"{call['differs']}, by {call['error']:.1%} in step {step}"
            )
    if excuse := next((call["excuse"] for _, call in calls if call["excuse"]), None):
        return Row(WHOLE, "ruled out", excuse)
    error = max(call["error"] for _, call in calls)
    return Row(WHOLE, "agrees", f"within {error:.0e}" if error else "bit for bit")


def _judge_bits(check: str, reference: Run, run: Run) -> Row:
    theirs = run.by_step("digests")
    for step, digests in sorted(reference.by_step("digests").items()):
        if step not in theirs and not run.error:
            return Row(check, "differs", f"it ended before step {step}")
        for name, digest in digests.items() if step in theirs else ():
            if theirs[step].get(name) != digest:
                when = f"after step {step}" if step else AT_START
                return Row(check, "differs", f"{name}, {when}")
    return Row(check, "fails", run.error) if run.error else Row(check, "agrees", "bit for bit")


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def main(ddpctl: str, steps: str, style: str, *words: str) -> int:
    try:
        with tempfile.TemporaryDirectory(prefix="ddpctl-check-") as folder:
            checker = Checker(ddpctl, list(words), Path(folder))
            rows = checker.check(int(steps))
    except CheckError as error:
        print("error:", _printable(str(error)), file=sys.stderr)
        if style == "json":
            print(json.dumps({"error": str(error)}))
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    passed = not checker.warnings and all(row.result in ("agrees", "ruled out") for row in rows)
    if style == "json":
        checks, warnings = list(map(asdict, rows)), list(checker.warnings)
        print(
            json.dumps(
                {"passed": passed, "steps": checker.steps, "checks": checks, "warnings": warnings}
            )
        )
    else:
        print(f"One worker, for {checker.steps} step{'s' * (checker.steps != 1)}, compared with:")
        for row in rows:
            print(f"  {row.check:<{len(WHOLE)}}  {row.result:<9}  {_printable(row.detail)}")
        for text in checker.warnings:
            print("warning:", text)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
