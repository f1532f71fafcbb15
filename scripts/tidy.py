"""Runs clang-tidy on every source file of a finished build, skipping those that passed unchanged.

Usage: tidy.py BUILD_FOLDER CACHE_FOLDER
"""

import hashlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


@cache
def digest_of(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()


def included_files(build: Path) -> dict[str, list[Path]]:
    """What the compiler read for each object file, from Ninja's log."""
    listing = subprocess.check_output(["ninja", "-C", build, "-t", "deps"], text=True)
    blocks = (block.strip().splitlines() for block in listing.split("\n\n") if block.strip())
    return {head.split(":")[0]: [build / line.strip() for line in rest] for head, *rest in blocks}


def check(source: str, build: Path, stamp: Path) -> bool:
    command = ["clang-tidy", "--quiet", "-p", str(build), source]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode == 0:
        stamp.touch()
    else:
        print(done.stdout or done.stderr, flush=True)
    return done.returncode == 0


def main() -> None:
    build, stamps = Path(sys.argv[1]).resolve(), Path(sys.argv[2])
    stamps.mkdir(parents=True, exist_ok=True)
    includes = included_files(build)
    setup = subprocess.check_output(["clang-tidy", "--version"]) + digest_of(ROOT / ".clang-tidy")
    pending: dict[str, Path] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source, command = Path(entry["file"]), entry["command"]
        if source.is_relative_to(build) or source.suffix != ".cc":
            continue
        key = hashlib.sha256(setup + command.replace(str(ROOT), "").encode())
        for path in includes[command.split(" -o ")[1].split()[0]]:
            key.update(digest_of(path))
        if not (stamp := stamps / key.hexdigest()).exists():
            pending[str(source)] = stamp

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = list(pool.map(lambda source: check(source, build, pending[source]), pending))
    print(f"clang-tidy: {len(passed)} files checked, {passed.count(False)} with findings")
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
