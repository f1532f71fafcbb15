"""Runs as each Python of a job's command starts. ddp-launcher has a copy of this file, and reads
what it writes beside itself. It must work in any Python 3, with or without the ddpctl package."""

from __future__ import annotations

import _thread
import atexit
import faulthandler
import importlib.util
import os
import signal
import sys
import time

FOLDER = os.path.dirname(__file__)
STACK_SIGNAL = signal.SIGRTMAX - 3
LOOK_SECONDS = 0.25


def run_the_hidden_one() -> None:
    sys.path.remove(FOLDER)
    own = sys.modules.pop("sitecustomize")
    if importlib.util.find_spec("sitecustomize"):
        importlib.import_module("sitecustomize")
    sys.modules.setdefault("sitecustomize", own)


def adapt_libraries() -> None:
    if not importlib.util.find_spec("torch"):  # It is some helper of the script's.
        return
    try:
        importlib.import_module("ddpctl._startup")
    except ImportError as error:
        print(
            f"exact and world_size need this version's ddpctl package in {sys.executable}: "
            f"{error}. Install it there.",
            file=sys.stderr,
            flush=True,
        )
        os._exit(1)


def count_collectives() -> int:
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    groups = list(c10d._world.pg_map) if c10d else []
    return sum(group._get_sequence_number_for_group() for group in groups)


def describe_threads(main: int) -> str:
    """As faulthandler does, and with each line's text."""
    import linecache

    frames = sys._current_frames()
    del frames[_thread.get_ident()]
    lines = []
    for thread in sorted(frames, key=main.__ne__):
        lines.append(f"Thread {thread:#x} (most recent call first):")
        frame = frames.get(thread)
        while frame is not None:
            file, number = frame.f_code.co_filename, frame.f_lineno
            text = linecache.getline(file, number or 0).strip()
            lines.append(f'  File "{file}", line {number} in {frame.f_code.co_name}: {text}')
            frame = frame.f_back
    return "\n".join(lines)


class Reporter:
    """A thread of its own is safe while the script runs. The signal is for a script that keeps the
    interpreter's lock."""

    def __init__(self) -> None:
        self._stem = os.path.join(FOLDER, str(os.getpid()))
        self._process, self._main, self._count = os.getpid(), _thread.get_ident(), 0
        self._busy = _thread.allocate_lock()
        dump = os.open(f"{self._stem}.dump", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        faulthandler.register(STACK_SIGNAL, dump, all_threads=False)
        atexit.register(self._close)
        # Before 3.11.6, a thread that first runs as the interpreter ends crashes the process.
        starting = _thread.allocate_lock()
        starting.acquire()
        _thread.start_new_thread(self._serve, (starting,))
        starting.acquire()

    def _serve(self, starting: _thread.LockType) -> None:
        starting.release()
        while True:
            time.sleep(LOOK_SECONDS)
            with self._busy:
                for look in (self._answer, self._report_collectives):
                    try:  # noqa: SIM105
                        look()
                    except Exception:  # Half an import, or a full disk, must not reach the script.
                        pass

    def _answer(self) -> None:
        os.unlink(f"{self._stem}.ask")
        self._write("stack", describe_threads(self._main))

    def _report_collectives(self) -> None:
        count = count_collectives()
        if count != self._count:
            self._count = count
            self._write("count", str(count))

    def _write(self, kind: str, text: str) -> None:
        with open(f"{self._stem}.draft", "w", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)
        os.rename(f"{self._stem}.draft", f"{self._stem}.{kind}")

    def _close(self) -> None:
        """A thread that is inside PyTorch as the interpreter ends would abort the process."""
        if os.getpid() == self._process:
            self._busy.acquire(timeout=1)
            for kind in ("dump", "count"):
                if os.path.exists(f"{self._stem}.{kind}"):
                    os.unlink(f"{self._stem}.{kind}")


run_the_hidden_one()
if os.access(FOLDER, os.W_OK):
    Reporter()
if "DDP_ADAPT" in os.environ:
    adapt_libraries()
