"""The bundle that scripts/gpu-check builds, rehearsed in a clean folder on the stand-in."""

import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from harness import BIN, ROOT, program

ARCHIVE = BIN.parent / "ddp-gpu-check.tar.gz"
# All that the bundle asks of its host's Python.
HOST_PACKAGES = ["torch==2.11.*", "torchvision", "onnx", "onnxscript"]


def build(folder, python):
    environment = {**os.environ, "DDP_BUNDLE_PYTHON": str(python)}
    subprocess.run([ROOT / "scripts/gpu-check", BIN.parent], check=True, env=environment)
    assert ARCHIVE.stat().st_size < 60 * 2**20
    with tarfile.open(ARCHIVE) as bundle:
        assert not [name for name in bundle.getnames() if re.search("stand_in|libcudnn", name)]
    subprocess.run(["tar", "-xzf", ARCHIVE], cwd=folder, check=True)


def rehearse(folder, python, *flags, **variables):
    """Returns the exit status, and each part's verdict from the report."""
    environment = {
        "PATH": f"{Path(python).parent}:/usr/bin:/bin",
        "HOME": str(folder),
        "DDP_CUDA_LIBRARY": os.environ["DDP_CUDA_LIBRARY"],
    }
    command = ["ddp-gpu-check/run", "--rehearse", *flags]
    done = subprocess.run(command, cwd=folder, env=environment | variables)
    report = (folder / "gpu-report.md").read_text()
    assert report.startswith("# A rehearsal, on no GPU")
    return done.returncode, re.findall(r"^## .*: (passed|FAILED) in", report, re.MULTILINE)


@pytest.mark.packaging
def test_each_part_survives_the_failures_of_others(stand_in, tmp_path):
    build(tmp_path, sys.executable)
    parts = ["--parts", "kernels", "lenet", "nccl", "script"]
    broken = rehearse(tmp_path, sys.executable, *parts, DDP_STAND_IN_FAULT_AT="1")
    assert broken == (1, ["FAILED", "FAILED", "FAILED", "passed"])
    # Only a graph with transfers hangs, and of these parts only NCCL's has one.
    parts = ["--minutes=0.4", "--parts", "nccl", "lenet"]
    hung = rehearse(tmp_path, sys.executable, *parts, DDP_STAND_IN_HANG_AT="1")
    assert hung == (1, ["FAILED", "passed"])


@pytest.mark.packaging
@pytest.mark.timeout(1500)
def test_every_part_passes_with_only_what_the_host_promises(stand_in, tmp_path):
    host = tmp_path / "host"
    create = [program("micromamba"), "create", "-qy", "-c", "conda-forge", "--prefix", host]
    subprocess.run([*create, "python=3.12", "pip"], check=True)
    python = host / "bin/python3"
    subprocess.run(
        [python, "-m", "pip", "install", "-q", "--no-cache-dir", *HOST_PACKAGES], check=True
    )
    build(tmp_path, python)
    assert rehearse(tmp_path, python) == (0, ["passed"] * 10)
