"""Lets a framework believe that its process trains alone. It only learns whether it is the main
one, which writes the files."""

import errno
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager


def act_alone() -> None:
    if "DDP_LINK" not in os.environ:
        return
    set_main(os.environ.get("RANK") == "0")  # One that starts late has no rank.
    for name in ("LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT"):
        os.environ.pop(name, None)
    os.environ["WORLD_SIZE"] = "1"


def is_main() -> bool:
    return os.environ.get("RANK", "0") == "0"


def set_main(leads: bool) -> None:
    os.environ["RANK"] = "0" if leads else "1"


def put_own_gpu_first() -> None:
    """So that "cuda" means this worker's. NCCL must still see the others."""
    kind, _, index = os.environ.get("DDP_DEVICE", "").partition(":")
    if kind == "cuda":
        gpus = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join([gpus.pop(int(index)), *gpus])
        os.environ["DDP_DEVICE"] = "cuda:0"


@contextmanager
def in_turn() -> Iterator[None]:
    """One of the host's processes at a time, so that the first one downloads for all."""
    if os.environ.get("DDP_HAS_TURN"):  # The lock is not reentrant.
        yield
        return
    # The lock is an abstract socket's name: workers need not share a folder that can be locked.
    with socket.socket(socket.AF_UNIX) as lock:
        os.register_at_fork(after_in_child=lock.close)
        while not _bind(lock, f"\0ddpctl-turn-{os.getuid()}"):
            time.sleep(0.05)
        os.environ["DDP_HAS_TURN"] = "1"
        try:
            yield
        finally:
            del os.environ["DDP_HAS_TURN"]


def _bind(lock: socket.socket, name: str) -> bool:
    try:
        lock.bind(name)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return False
    return True
