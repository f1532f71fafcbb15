"""Finds out where a script runs, and readies PyTorch for it."""

import json
import os
import platform
import re
import uuid
from pathlib import Path
from typing import Any

import torch

from ddpctl._core import Error, Settings

USUAL_CHECKPOINTS = {"every_seconds": 60, "keep": 2}


def choose_device(wanted: torch.device | str | None) -> torch.device:
    usual = os.environ.get("DDP_DEVICE") or ("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(wanted or usual)
    if device.type not in ("cpu", "cuda"):
        raise Error(f"device is {device}. Use cpu or cuda, or leave it to the worker.")
    if device.type == "cpu":
        return torch.device("cpu")
    # Workers must not all take the GPU that the script names.
    device = torch.device(usual) if usual.startswith("cuda:") else device
    device = torch.device("cuda", device.index or 0)
    torch.cuda.set_device(device)
    return device


def choose_settings(
    job: dict[str, Any],
    number: int,
    output: str | os.PathLike[str] | None,
    resume: bool,
    math: dict[str, str],
    fingerprint: str,
) -> Settings:
    """The job's own settings go before the script's. `number` counts the command's Jobs."""
    spec = job.get("spec", {})
    if output and not spec.get("output") and os.fspath(output).startswith("s3:/"):
        raise Error(
            "only a worker reaches an object store. Give that output to ddpctl run, as --output."
        )
    path = spec.get("output") or (Path(output).absolute() if output else "")
    if number > 0 and spec.get("output"):
        path = Path(path) / f"job-{number + 1}"
    resume = bool(spec.get("resume") or resume)
    if resume and not path and number == 0:
        raise Error("there is nothing to resume from. Give the earlier run's output.")
    checkpoints = json.dumps(spec.get("checkpoint", USUAL_CHECKPOINTS))
    run_id = job.get("run_id", uuid.uuid4().hex) + (f".{number + 1}" if number else "")
    owner = job.get("owner", "")
    return Settings(
        run_id, os.fsencode(path), resume, checkpoints, math, fingerprint, owner, number + 1
    )


def make_deterministic() -> None:
    """PyTorch then raises an error at an operator that has no deterministic kernel."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark = False


def fingerprint_of(device: torch.device) -> str:
    """PyTorch's CPU kernels are chosen by the processor's model, and split sums by thread."""
    if device.type == "cuda":
        hardware = f"{torch.cuda.get_device_name(device)}, cuDNN {torch.backends.cudnn.version()}"  # type: ignore[no-untyped-call]
    else:
        model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        name = model[1] if model else platform.machine()
        hardware = f"{name}, {torch.backends.cpu.get_cpu_capability()}"
    return f"PyTorch {torch.__version__}, {hardware}, threads={torch.get_num_threads()}"
