"""Runs clang-tidy on every source file of a finished build, skipping what passed unchanged.

Nearly all of its time goes into the libraries' headers, so it gets a whole group of files at once.
The private names within a group must therefore differ.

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
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
KERNELS = "worker/engine/backend/cpu/kernels/"
# A file belongs to the first of these that its path begins with.
GROUPS = [
    r"tests/cuda_stand_in/(?!\w+_test|forked_ranks)\w+",  # Each stand-in is alone.
    "tests/|bench/",
    KERNELS,
    "worker/engine/backend/cuda/",
    "worker/engine/|worker/runtime/|client/python/",
    "coordinator/|client/",
    "",
]
# Highway would include each kernel once for every instruction set. Their code is of two kinds.
VECTOR_KINDS = [["-DHWY_COMPILE_ONLY_SCALAR"], ["-DHWY_COMPILE_ONLY_STATIC", "-march=native"]]


@dataclass
class Group:
    sources: set[Path] = field(default_factory=set)
    flags: set[str] = field(default_factory=set)
    inputs: set[Path] = field(default_factory=set)  # All that the compiler read for them.


@cache
def digest_of(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()


def included_files(build: Path) -> dict[str, list[Path]]:
    """What the compiler read for each object file, from Ninja's log."""
    listing = subprocess.check_output(["ninja", "-C", build, "-t", "deps"], text=True)
    blocks = (block.strip().splitlines() for block in listing.split("\n\n") if block.strip())
    return {head.split(":")[0]: [build / line.strip() for line in rest] for head, *rest in blocks}


def name_of_group(source: Path) -> str:
    path = str(source.relative_to(ROOT))
    pattern = next(each for each in GROUPS if re.match(each, path))
    return path if pattern == GROUPS[0] else pattern


def find_groups(build: Path) -> dict[str, Group]:
    includes, groups = included_files(build), defaultdict[str, Group](Group)
    for entry in json.loads((build / "compile_commands.json").read_text()):
        command, _, rest = entry["command"].partition(" -o ")
        if (output := rest.split()[0]) not in includes:  # Its target is built only on request.
            continue
        if "ddp_bundled_core" in output:  # The same sources, for a Python that may be gone.
            continue
        files = [entry["file"]]
        if "/Unity/" in entry["file"]:
            files = re.findall(r'#include "(.*)"', Path(entry["file"]).read_text())
        words = shlex.split(command.replace("-isystem ", "-isystem"))
        for source in (Path(each) for each in files if not Path(each).is_relative_to(build)):
            group = groups[name_of_group(source)]
            group.sources.add(source)
            group.flags |= {word for word in words if re.match("-[DI]|-isystem|-std|-W", word)}
            group.inputs.update(includes[output])
    return groups


def check(sources: set[Path], flags: list[str], stamp: Path) -> bool:
    with tempfile.NamedTemporaryFile("w", suffix=".cc") as joined:
        for number, source in enumerate(sorted(sources)):
            joined.write(
                f'#define main Main{number}\n#include "{source}"  // NOLINT\n#undef main\n'
            )
        joined.flush()
        command = ["clang-tidy", "--quiet", f"--config-file={ROOT / '.clang-tidy'}", joined.name]
        done = subprocess.run([*command, "--", *flags], capture_output=True, text=True)
    if done.returncode == 0:
        stamp.touch()
    else:
        print(done.stdout or done.stderr, flush=True)
    return done.returncode == 0


def main() -> None:
    build, stamps = Path(sys.argv[1]).resolve(), Path(sys.argv[2])
    stamps.mkdir(parents=True, exist_ok=True)
    setup = subprocess.check_output(["clang-tidy", "--version"]) + digest_of(ROOT / ".clang-tidy")
    pending = []
    for name, group in find_groups(build).items():
        for more in VECTOR_KINDS if name == KERNELS else [["-DHWY_COMPILE_ONLY_STATIC"]]:
            flags = [*sorted(group.flags, key=lambda flag: (flag[:5] == "-Wno-", flag)), *more]
            key = hashlib.sha256(setup + " ".join(flags).replace(str(ROOT), "").encode())
            key.update(b"".join(sorted(map(digest_of, group.inputs))))
            if not (stamp := stamps / key.hexdigest()).exists():
                pending.append((group.sources, flags, stamp))

    pending.sort(key=lambda run: -len(run[0]))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = list(pool.map(lambda run: check(*run), pending))
    print(f"clang-tidy: {len(passed)} runs, {passed.count(False)} with findings")
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
