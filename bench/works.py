"""The benchmarks' models and data. Every side starts from the same weights and samples."""

import argparse
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import ddpctl
from export import LeNet
from fashion import read_split
from small_gpt import CONTEXT, SmallGpt

MAX_BATCHES = 64


def vision(name: str) -> nn.Module:
    import torchvision  # Only here, so that it does not count toward the other peers' memory.

    model: nn.Module = torchvision.models.get_model(name, num_classes=10)
    return model


def mlp() -> nn.Module:
    hidden = (nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU())
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(512, 10))


@dataclass
class Work:
    title: str
    architecture: Callable[[], nn.Module]
    shape: tuple[int, ...]
    batch: int
    steps: int
    rate: float = 0.02
    precision: str = "fp32"

    @property
    def is_text(self) -> bool:
        return len(self.shape) == 1

    @property
    def optimizer(self) -> dict[str, Any]:
        if self.is_text:
            return {"type": "adamw", "lr": 1e-3, "weight_decay": 0.01}
        return {"lr": self.rate, "momentum": 0.9}

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        return self.architecture()

    def stored_data(self) -> tuple[torch.Tensor, torch.Tensor]:
        """A module of Python's as text, or Fashion-MNIST stretched to the model's size."""
        samples = self.batch * min(self.steps, MAX_BATCHES)
        if self.is_text:
            characters = np.fromfile(argparse.__file__, np.uint8)
            text = np.resize(characters, (samples, self.shape[0] + 1))
            tokens = torch.tensor(text).long()
            return tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()
        images, labels = read_split("train", samples)
        images = functional.interpolate(images, self.shape[1:]).expand(-1, *self.shape)
        return images.contiguous(), labels

    def data(self) -> tuple[torch.Tensor, torch.Tensor]:
        inputs, labels = self.stored_data()
        return inputs if self.is_text else inputs.float().div_(255).sub_(0.5).div_(0.5), labels

    def for_pytorch(
        self, device: str = "cpu", channels_last: bool = True
    ) -> tuple[Any, torch.optim.Optimizer]:
        model: Any = self.model().to(device)
        if channels_last:
            model = model.to(memory_format=torch.channels_last)
        return model, self.optimizer_for(model, device)

    def optimizer_for(self, model: nn.Module, device: str = "cpu") -> torch.optim.Optimizer:
        settings = self.optimizer
        kind = torch.optim.AdamW if settings.pop("type", None) else torch.optim.SGD
        if self.is_text:
            settings["capturable"] = device == "cuda"
        return kind(model.parameters(), **settings, fused=True)

    def write_job(self, folder: Path) -> Path:
        inputs, labels = self.stored_data()
        np.savez(folder / "data.npz", x=inputs.numpy(), y=labels.numpy())
        ddpctl.export(
            self.model(), inputs[:2] if self.is_text else inputs[:2].float(), folder / "model.onnx"
        )
        data: dict[str, Any] = {"train": {"inputs": "data.npz"}}
        if not self.is_text:
            data["normalize"] = {"mean": [0.5], "std": [0.5]}
        spec = {"model": "model.onnx", "data": data, "output": "out", "shuffle": False}
        settings = {"optimizer": self.optimizer, "global_batch": self.batch, "steps": self.steps}
        settings["precision"] = self.precision
        (folder / "job.json").write_text(json.dumps(spec | settings))
        return folder / "job.json"


WORKS = {
    "lenet": Work("LeNet, batch 256", LeNet, (1, 28, 28), 256, 1000),
    "mlp": Work("MLP 784-512-512-10, batch 256", mlp, (1, 28, 28), 256, 600),
    "resnet18-32": Work(
        "ResNet-18 at 32², batch 128", lambda: vision("resnet18"), (3, 32, 32), 128, 20, 0.002
    ),
    "resnet18-224": Work(
        "ResNet-18 at 224², batch 16", lambda: vision("resnet18"), (3, 224, 224), 16, 7, 0.001
    ),
    "mobilenet": Work(
        "MobileNetV2 at 224², batch 16",
        lambda: vision("mobilenet_v2"),
        (3, 224, 224),
        16,
        12,
        0.001,
    ),
    "gpt": Work("Small GPT, batch 16", SmallGpt, (CONTEXT,), 16, 16),
}

GPT2 = partial(SmallGpt, vocabulary=50_257, context=1024, width=768, heads=12, layers=12)
RESNET50 = partial(vision, "resnet50")

# Their peers do not fit into memory together.
LARGE_WORKS = {
    "resnet50-cpu": Work("ResNet-50 at 224², batch 16", RESNET50, (3, 224, 224), 16, 5, 0.001),
    "gpt2-cpu": Work("GPT-2's size (124M), batch 2 of 1,024 tokens", GPT2, (1024,), 2, 3),
}

# Sizes that only a GPU trains in a benchmark's time.
GPU_WORKS = {
    "resnet50": Work(
        "ResNet-50 at 224², batch 256",
        RESNET50,
        (3, 224, 224),
        256,
        4,
        0.001,
        "bf16",
    ),
    "gpt2": Work(
        "GPT-2's size (124M), batch 16 of 1,024 tokens",
        GPT2,
        (1024,),
        16,
        4,
        precision="bf16",
    ),
    **WORKS,
}
