"""What the leading rank tells the world: progress, metrics, checkpoints and the result."""

import json
import math
import resource
import sys
import threading
import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import safetensors.torch
import torch

from ddpctl import _core
from ddpctl._snapshot import Snapshot, pack
from ddpctl._team import Team

REPORT_SECONDS = 0.2
RESULT_FORMAT = 1


@dataclass
class Output:
    path: str | None
    resume: bool
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    every_seconds: float = 60
    every_steps: int = 0
    keep: int = 2


@dataclass
class History:
    """Every rank keeps it, so that any can write metrics.jsonl from its start."""

    lines: bytearray = field(default_factory=bytearray)
    latest: dict[str, Any] = field(default_factory=dict)  # The line that is still open.
    metrics: dict[str, float] = field(default_factory=dict)  # The last value of each.
    samples: int = 0
    seconds: float = 0.0
    epoch_loss: float = 0.0
    epoch_samples: int = 0


class Journal:
    def __init__(
        self,
        team: Team,
        output: Output,
        math: dict[str, str],
        plan: dict[str, Any],
        fingerprint: str,
    ) -> None:
        self._team, self.output, self._math, self.plan = team, output, math, plan
        self.history, self.fingerprint = History(), fingerprint
        self._folder: _core.OutputFolder | None = None
        self._written = 0
        self._writing_for: int | None = None  # A generation.
        self._announced: object = None
        self._writer: threading.Thread | None = None
        self._times: list[list[float]] = []
        self._losses: list[float] = []  # Since the last report.
        self._next_report = 0.0
        self._clock = self._checkpoint_time = time.monotonic()
        self._warned = ""

    def state(self) -> dict[str, Any]:
        return asdict(self.history)

    def load(self, state: dict[str, Any]) -> None:
        self.history, self._clock = History(**state), time.monotonic()
        self._writing_for = None

    def warn(self, text: str) -> None:
        if text != self._warned:
            print(f"warning: {text}", file=sys.stderr)
        self._warned = text

    def saved_state(self) -> bytes | None:
        path = self.output.path
        ours = path is not None and _core.OutputFolder.belongs_to(path, self.output.run_id)
        if path is None or not (ours or self.output.resume):
            return None
        found = _core.read_checkpoint(path, self._math, self.warn)
        if found is None and not ours:
            raise _core.Error(
                f"output: {path} has no sound checkpoint to resume from. Check the path, or start "
                "without resuming."
            )
        return pack(*found) if found else None

    def follow_team(self) -> None:
        """Takes the output over, or lets go of it, as the lead moves."""
        team, output = self._team, self.output
        generation = team.generation if team.leads else None
        if generation != self._writing_for or not team.leads:
            self._writing_for, self._folder, self._written = generation, None, 0
            if team.leads and output.path is not None:
                self.await_checkpoint()
                try:
                    self._folder = _core.OutputFolder(
                        output.path, output.run_id, team.generation, output.resume
                    )
                except _core.PeerLostError:
                    return  # A later generation has it, and this rank will hear of that.
            self._next_report = 0
        news = (generation, len(team.peers), self.plan.get("total_steps"))
        # A plan tells the coordinator that all ranks have the state.
        if team.leads and news[2] and not team.joiners and news != self._announced:
            self._announced, self._times = news, []
            step = self.history.latest.get("step", 0)
            self.plan |= {
                "workers": len(team.peers),
                "transport": team.transport,
                "generation": generation,
                "first_step": step,
            }
            team.report(plan=self.plan)

    def begin_step(self, step: int, epoch: int, samples: int) -> None:
        history = self.history
        if history.latest.get("epoch") != epoch + 1:
            history.epoch_loss, history.epoch_samples = 0.0, 0
        self._close_line()
        history.latest = {"step": step, "epoch": epoch + 1, "samples": samples}
        history.samples += samples
        history.epoch_samples += samples
        self._count_time()

    def begin_loop(self, total_steps: int) -> None:
        self.plan["total_steps"], self._clock = total_steps, time.monotonic()
        self.follow_team()

    def _count_time(self) -> None:
        now = time.monotonic()
        self.history.seconds, self._clock = self.history.seconds + now - self._clock, now

    def _close_line(self) -> None:
        if self.history.latest and self.output.path is not None:
            line = {
                key: each if math.isfinite(each) else None
                for key, each in self.history.latest.items()
            }
            self.history.lines += json.dumps(line, separators=(",", ":")).encode() + b"\n"

    def record(self, means: dict[str, float], times: list[list[float]], seconds: float) -> None:
        """After each backward pass. A step's loss is the sum of theirs."""
        history, loss = self.history, means["loss"]
        history.latest["loss"] = history.latest.get("loss", 0.0) + loss
        history.epoch_loss += loss * history.latest["samples"]
        self.note({name: value for name, value in means.items() if name != "loss"})
        self._count_time()
        self.follow_team()
        if not self._team.leads:
            return
        if len(self._times) != len(times):
            self._times = [[0.0] * 4 for _ in times]
        for total, (computing, loading, pieces) in zip(self._times, times, strict=True):
            waiting = max(seconds - computing - loading, 0)
            total[:] = total[0] + computing, total[1] + loading, total[2] + waiting, pieces
        self._losses.append(loss)
        if time.monotonic() >= self._next_report:
            self.report()

    def note(self, values: Mapping[str, float]) -> None:
        self.history.metrics.update(values)
        if self.history.latest:
            self.history.latest = {**self.history.latest, **values}

    def report(self) -> None:
        history, latest = self.history, self.history.latest
        if not (self._team.leads and latest):
            return
        self._next_report = time.monotonic() + REPORT_SECONDS
        losses, self._losses = self._losses or [latest.get("loss", 0.0)], []
        left = max(self.plan["total_steps"] - latest["step"], 0)
        keys = ("compute_seconds", "load_seconds", "wait_seconds", "micro_batches")
        self._team.report(
            times={"ranks": [dict(zip(keys, each, strict=True)) for each in self._times]}
        )
        self._team.report(
            progress={
                "step": latest["step"],
                "epoch": latest["epoch"],
                "loss": _for_protobuf(sum(losses) / len(losses)),
                "samples_per_second": history.samples / history.seconds,
                "seconds_left": left * history.seconds / latest["step"],
                "metrics": {name: _for_protobuf(value) for name, value in history.metrics.items()},
            }
        )
        self._or_warn(self._write_metrics)

    def _write_metrics(self) -> None:
        if self._folder:
            self._folder.append_metrics(bytes(self.history.lines[self._written :]))
            self._written = len(self.history.lines)

    def _or_warn(self, write: Callable[[], None]) -> None:
        try:
            write()
        except _core.Error as error:
            self.warn(str(error))
        except _core.PeerLostError:
            pass

    def checkpoint_is_due(self, step: int) -> bool:
        steps, seconds = self.output.every_steps, self.output.every_seconds
        if self._folder is None or step == 0:
            return False
        if steps and step % steps == 0:
            return True
        idle = not (self._writer and self._writer.is_alive())
        return idle and 0 < seconds <= time.monotonic() - self._checkpoint_time

    def checkpoint(self, step: int, snapshot: Callable[[], Snapshot]) -> None:
        """Waits only for the copy. Another thread writes it."""
        folder, path = self._folder, self.output.path
        if folder is None or path is None:
            return
        self.await_checkpoint()
        taken = snapshot()

        def write() -> None:
            header = json.dumps({"steps": step, "script_state": taken.outline})
            folder.write_checkpoint(header, self._math, taken.values())
            for old in sorted(each for each in _core.list_checkpoints(path) if each <= step)[
                : -self.output.keep
            ]:
                folder.remove_checkpoint(old)

        self._writer = threading.Thread(target=self._or_warn, args=[write])
        self._writer.start()
        self._checkpoint_time = time.monotonic()

    def await_checkpoint(self) -> None:
        if self._writer:
            self._writer.join()

    def result(self, **more: Any) -> dict[str, Any]:
        history = self.history
        return {
            "format_version": RESULT_FORMAT,
            "steps": history.latest.get("step", 0),
            "samples": history.samples,
            "train_seconds": history.seconds,
            "samples_per_second": history.samples / (history.seconds or 1),
            "train_loss": _for_protobuf(history.epoch_loss / (history.epoch_samples or 1)),
            "plan": self.plan,
            "fingerprint": self.fingerprint,
            "peak_memory_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
            **more,
        }

    def write_end(self, result: dict[str, Any], weights: Mapping[str, torch.Tensor] | None) -> None:
        self.await_checkpoint()
        if self._folder is None:
            return
        if weights is not None:
            copies = {
                name: each.detach().to("cpu", copy=True).contiguous()
                for name, each in weights.items()
            }
            notes = {"format": "pt", "ddp_format_version": "1"}
            self._folder.write("model.safetensors", safetensors.torch.save(copies, notes))
        closed = len(self.history.lines)
        self._close_line()
        self._write_metrics()
        del self.history.lines[closed:]
        self._folder.write_result(json.dumps(result))


def _for_protobuf(value: float) -> float | str:
    return value if math.isfinite(value) else json.dumps(value)
