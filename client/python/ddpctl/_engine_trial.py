"""One step of an exported file in the engine, through `ddp-trainer trial`."""

import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from ddpctl._cli import PROGRAMS
from ddpctl._core import Error
from ddpctl._export_caller import Tensors


@dataclass
class EngineStep:
    training: Tensors
    evaluation: Tensors
    # A running statistic has its change there, times the number of samples.
    gradients: Tensors
    random_modes: list[str]


def try_in_engine(
    file: Path, inputs: list[torch.Tensor], factors: list[torch.Tensor], weights: Tensors
) -> EngineStep:
    """The loss is the sum of each output times its `factors`. `weights` replace the file's."""
    with tempfile.TemporaryDirectory(dir=file.parent) as name:
        folder = Path(name)
        for index, each in enumerate(inputs):
            np.save(folder / f"input{index}.npy", each.cpu().numpy())
        for index, each in enumerate(factors):
            np.save(folder / f"factors{index}.npy", each.reshape(1, -1).cpu().numpy())
        save_file(weights, folder / "init.safetensors")
        command = [str(PROGRAMS / "ddp-trainer"), "trial", str(file), name]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            said = done.stderr.strip().removeprefix(f"model: {file}: ")
            raise Error(said or f"it ended with the status {done.returncode}.")
        training, evaluation, gradients = (
            load_file(folder / f"{part}.safetensors")
            for part in ("training", "evaluation", "gradients")
        )
    return EngineStep(training, evaluation, gradients, done.stdout.split())
