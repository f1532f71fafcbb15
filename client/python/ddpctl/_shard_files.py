"""A checkpoint in shards. docs/fault-tolerance.md describes the format.

Each rank writes its own file, under a name that nobody else uses. The checkpoint exists once the
manifest, which has the index of those files, has been written.
"""

import hashlib
import os
import threading
import uuid
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch

from ddpctl import _core
from ddpctl._files import write_durably
from ddpctl._shards import Part, Shards
from ddpctl._snapshot import from_bytes, to_chunks

Index = dict[str, list[Any]]  # By parameter: its file, offset, length and digest.


def folder_of(session: _core.Session, step: int) -> Path:
    return Path(os.fsdecode(session.output)) / f"checkpoints/step-{step:09d}.shards"


def read_part(folder: Path, entry: list[Any]) -> bytes | None:
    """As `to_bytes` packed it, or nothing if it is damaged."""
    name, offset, length, digest = entry
    try:
        with (folder / Path(name).name).open("rb") as file:
            file.seek(offset)
            content = file.read(length)
    except OSError:
        return None
    return content if hashlib.sha256(content).hexdigest() == digest else None


def unpack_part(content: bytes) -> Part:
    return dict(from_bytes(content))


class ShardWriter:
    """For one checkpoint. It writes from the live tensors while the next step computes."""

    def __init__(self, shards: Shards, step: int, with_gradients: bool) -> None:
        self._shards, self._folder = shards, folder_of(shards.session, step)
        self._step, self._name = step, f"{uuid.uuid4().hex}.shard"
        self._has_read, self._index = threading.Event(), Future[Index]()
        parts = {
            shards.replica.names[at]: shards.part(at, with_gradients) for at in sorted(shards.held)
        }
        if shards.mode != "weights":  # The script can change these unseen.
            for part in parts.values():
                part |= {
                    key: part[key].clone() for key in ("value", "gradient") if part[key] is not None
                }
        if shards.replica.device.type == "cuda":
            torch.cuda.synchronize()
        shards.before_change = self._await_reading
        threading.Thread(target=self._write, args=(parts,), daemon=True).start()

    def _await_reading(self) -> None:
        self._has_read.wait()

    def _write(self, parts: dict[str, Part]) -> None:
        index: Index = {}

        def records() -> Iterator[memoryview]:
            offset = 0
            for name in list(parts):
                first, digest = offset, hashlib.sha256()
                for chunk in to_chunks(parts.pop(name), name):
                    digest.update(chunk)
                    offset += len(chunk)
                    yield chunk
                index[name] = [self._name, first, offset - first, digest.hexdigest()]
            self._has_read.set()

        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            write_durably(self._folder / self._name, lambda file: file.writelines(records()))
            self._index.set_result(index)
        except Exception as error:
            self._index.set_exception(error)
        finally:
            self._has_read.set()

    def complete(self) -> Index | str:
        """Within an attempt, the whole index, or else what went wrong."""
        failure = self._index.exception()
        indexes = self._shards.tell(
            "a checkpoint", f"{failure}" if failure else self._index.result()
        )
        if problem := next((each for each in indexes if isinstance(each, str)), ""):
            return problem
        index = {name: entry for each in indexes for name, entry in each.items()}
        if len(index) < len(self._shards.places):
            return "a worker left before it had written its shard"
        return self._shards.session.copy_shards(self._step, self._name) or index

    def discard(self) -> None:
        (self._folder / self._name).unlink(missing_ok=True)
