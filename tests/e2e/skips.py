"""Fails a test that skips for a reason which this host does not explain."""

import os
import re
import shutil
from pathlib import Path

import pytest
import torch

HAS_NVCC = bool(shutil.which("nvcc")) or Path("/usr/local/cuda/bin/nvcc").exists()
# Each reason, and whether it is expected here. A missing program never is.
REASONS = {
    "this host has no GPU": not torch.cuda.is_available(),
    "this needs three GPUs": torch.cuda.device_count() < 3,
    "built without the CUDA toolkit": not HAS_NVCC,
    ".* needs root.*": os.geteuid() != 0,
    "this processor lacks .*": True,
    "this kernel has no Landlock": True,
    "the stand-in would take minutes.*": True,
}


def pytest_addoption(parser):
    parser.addoption("--strict-skips", action="store_true", help="fail on an unexpected skip")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("strict_skips"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if not any(expected and re.fullmatch(text, reason) for text, expected in REASONS.items()):
            report.outcome, report.longrepr = "failed", f"skipped unexpectedly: {reason}"
    return report
