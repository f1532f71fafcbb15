"""What the check adds to the time of ddpctl.export."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torchvision
from torch import nn

import ddpctl
from small_gpt import CONTEXT, SmallGpt

MODELS: dict[str, Callable[[], tuple[nn.Module, torch.Tensor]]] = {
    "Small GPT": lambda: (SmallGpt(), torch.randint(256, (2, CONTEXT))),
    "ResNet-50 at 224²": lambda: (torchvision.models.resnet50(), torch.randn(2, 3, 224, 224)),
}


def seconds(model: nn.Module, example: torch.Tensor, check: bool) -> float:
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        ddpctl.export(model, example, Path(folder) / "model.onnx", check=check)
        return time.perf_counter() - start


def main() -> None:
    seconds(nn.Linear(2, 2), torch.randn(2, 2), check=True)  # The exporter imports much.
    print("| Model | Without the check | With it | Ratio |\n|---|---|---|---|")
    for name, make in MODELS.items():
        model, example = make()
        plain, checked = (seconds(model, example, check) for check in (False, True))
        print(f"| {name} | {plain:.1f} s | {checked:.1f} s | {checked / plain:.2f} |")


if __name__ == "__main__":
    main()
