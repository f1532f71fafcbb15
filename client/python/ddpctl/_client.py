"""Submits and follows jobs."""

import json
import os
import subprocess
import tempfile
from collections.abc import Mapping
from typing import Any

from ddpctl._cli import PROGRAMS
from ddpctl._core import Error


class Client:
    """A coordinator: by default the one of `ddpctl`'s settings, which also give the token.

    Jobs and the cluster come back as `ddpctl status --json` prints them. A refusal raises `Error`.
    """

    def __init__(self, coordinator: str | None = None) -> None:
        self._flags = ["--json", *([f"--coordinator={coordinator}"] if coordinator else [])]

    def submit(
        self,
        job: str | os.PathLike[str] | Mapping[str, Any],
        overrides: Mapping[str, Any] | None = None,
    ) -> str:
        """Queues a job file, or a job given by its keys, and returns its id.

        `overrides` is like `--set`. Paths that are not in a file start from the current folder.
        """
        if isinstance(job, Mapping):
            with tempfile.NamedTemporaryFile("w", suffix=".json") as empty:
                print("{}", file=empty, flush=True)
                here = {"workdir": "."} if "command" in job else {}
                return self.submit(empty.name, {**here, **job, **(overrides or {})})
        settings = [f"--set={key}={_as_text(value)}" for key, value in (overrides or {}).items()]
        return str(self._ask("submit", "--detach", *settings, "--", os.fspath(job))["id"])

    def status(self, job_id: str | None = None) -> dict[str, Any]:
        """One job, or else the cluster."""
        return self._ask("status", *([] if job_id is None else ["--", job_id]))

    def wait(self, job_id: str, timeout: float | None = None) -> dict[str, Any]:
        """Returns the job once it has ended, whatever its `state`. May raise `TimeoutError`."""
        command = [str(PROGRAMS / "ddpctl"), *self._flags, "logs", "--follow", "--", job_id]
        nowhere = subprocess.DEVNULL
        try:
            log = subprocess.run(command, stdout=nowhere, stderr=subprocess.PIPE, timeout=timeout)
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"job {job_id} has not ended after {timeout} s") from None
        if log.returncode != 0:
            raise Error(log.stderr.decode().strip())
        return self.status(job_id)

    def cancel(self, job_id: str) -> dict[str, Any]:
        """Returns the job once it has stopped."""
        return self._ask("cancel", "--", job_id)

    def download(self, job_id: str, folder: str | os.PathLike[str]) -> dict[str, Any]:
        """Fetches an ended job's results. Returns the files' names, sizes and checksums."""
        return self._ask("download", "--", job_id, os.fspath(folder))

    def _ask(self, *words: str) -> dict[str, Any]:
        done = subprocess.run([PROGRAMS / "ddpctl", *self._flags, *words], capture_output=True)
        if not done.stdout:
            raise Error(done.stderr.decode().strip())
        answer: dict[str, Any] = json.loads(done.stdout)
        if list(answer) == ["error"]:
            raise Error(answer["error"])
        return answer


def _as_text(value: object) -> str:
    if isinstance(value, str | os.PathLike):
        return str(os.fspath(value))
    return json.dumps(value, ensure_ascii=False, default=os.fspath)
