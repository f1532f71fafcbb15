"""Runs clang-tidy on every source file of a finished build, skipping those that passed unchanged.

Most of its time goes into the libraries' headers, so it gets several files at once.

Usage: tidy.py BUILD_FOLDER CACHE_FOLDER
"""

import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


FILES_AT_ONCE = 12
# What a line that is not indented defines.
DEFINITION = re.compile(
    r"^(?:class |struct |using |enum class )(\w+)|^\w[^(=\n]*[ &*](\w+)(?:\[\])?(?:\(| =)", re.M
)


@dataclass
class Source:
    path: Path
    flags: list[str]
    stamp: Path

    def __post_init__(self) -> None:
        text = self.path.read_text()
        self.names = {first or second for first, second in DEFINITION.findall(text)}
        self.includes_itself = "foreach_target.h" in text


def batches_of(sources: list[Source]) -> list[list[Source]]:
    """Files that share their flags, and none of their private names."""

    def fits(source: Source, other: Source) -> bool:
        apart = source.includes_itself or other.includes_itself or source.names & other.names
        return source.flags == other.flags and not apart

    batches: list[list[Source]] = []
    for source in sources:
        for batch in batches:
            if len(batch) < FILES_AT_ONCE and all(fits(source, other) for other in batch):
                batch.append(source)
                break
        else:
            batches.append([source])
    return sorted(batches, key=len, reverse=True)


@cache
def digest_of(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()


def included_files(build: Path) -> dict[str, list[Path]]:
    """What the compiler read for each object file, from Ninja's log."""
    listing = subprocess.check_output(["ninja", "-C", build, "-t", "deps"], text=True)
    blocks = (block.strip().splitlines() for block in listing.split("\n\n") if block.strip())
    return {head.split(":")[0]: [build / line.strip() for line in rest] for head, *rest in blocks}


def check(batch: list[Source]) -> bool:
    with tempfile.NamedTemporaryFile("w", suffix=".cc") as joined:
        joined.writelines(f'#include "{source.path}"  // NOLINT\n' for source in batch)
        joined.flush()
        file = joined.name if len(batch) > 1 else str(batch[0].path)
        command = ["clang-tidy", "--quiet", f"--config-file={ROOT / '.clang-tidy'}", file]
        done = subprocess.run([*command, "--", *batch[0].flags], capture_output=True, text=True)
    if len(batch) > 1 and "clang-diagnostic-error" in done.stdout:  # Two names clash after all.
        return check(batch[::2]) & check(batch[1::2])
    if done.returncode != 0:
        print(done.stdout or done.stderr, flush=True)
        return False
    for source in batch:
        source.stamp.touch()
    return True


def main() -> None:
    build, stamps = Path(sys.argv[1]).resolve(), Path(sys.argv[2])
    stamps.mkdir(parents=True, exist_ok=True)
    includes = included_files(build)
    setup = subprocess.check_output(["clang-tidy", "--version"]) + digest_of(ROOT / ".clang-tidy")
    pending = []
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source, command = Path(entry["file"]), entry["command"]
        if source.is_relative_to(build) or source.suffix != ".cc":
            continue
        key = hashlib.sha256(setup + command.replace(str(ROOT), "").encode())
        for path in includes[command.split(" -o ")[1].split()[0]]:
            key.update(digest_of(path))
        if not (stamp := stamps / key.hexdigest()).exists():
            flags = shlex.split(command.split(" -o ")[0])[1:]
            pending.append(
                Source(source, [flag for flag in flags if flag[:2] not in ("-O", "-f")], stamp)
            )

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = list(pool.map(check, batches_of(pending)))
    failures = passed.count(False)
    print(f"clang-tidy: {len(pending)} files in {len(passed)} runs, {failures} with findings")
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
