"""The larger benchmarks' models, and the PyTorch peer that trains them from preloaded data."""

import argparse
import json
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from compare import megabytes_of
from small_gpt import CONTEXT, VOCABULARY, SmallGpt

WARM_UP_STEPS = 2


def vision(name: str) -> nn.Module:
    import torchvision  # Only here, so that it does not count toward the other peers' memory.

    model: nn.Module = torchvision.models.get_model(name, num_classes=10)
    return model


@dataclass
class Work:
    model: Callable[[], nn.Module]
    shape: tuple[int, ...]
    batch: int
    steps: int

    @property
    def is_text(self) -> bool:
        return len(self.shape) == 1

    def data(self, samples: int) -> tuple[torch.Tensor, torch.Tensor]:
        if self.is_text:
            tokens = torch.randint(0, VOCABULARY, (samples, CONTEXT + 1))
            return tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()
        return torch.randn(samples, *self.shape), torch.randint(0, 10, (samples,))

    @property
    def optimizer(self) -> dict[str, Any]:
        return {"type": "adamw", "lr": 1e-3} if self.is_text else {"lr": 0.01, "momentum": 0.9}

    def for_pytorch(self) -> tuple[Any, torch.optim.Optimizer]:
        """The model and its optimizer, in their fastest forms."""
        model: Any = self.model()
        if not self.is_text:
            model = model.to(memory_format=torch.channels_last)
        settings = self.optimizer
        kind = torch.optim.AdamW if settings.pop("type", None) else torch.optim.SGD
        return model, kind(model.parameters(), **settings, fused=True)


WORKS = {
    "resnet18-32": Work(lambda: vision("resnet18"), (3, 32, 32), 128, 14),
    "resnet18-224": Work(lambda: vision("resnet18"), (3, 224, 224), 16, 5),
    "gpt": Work(SmallGpt, (CONTEXT,), 16, 16),
    "mobilenet": Work(lambda: vision("mobilenet_v2"), (3, 224, 224), 16, 8),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=WORKS)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args()
    work, ranks = WORKS[options.work], int(os.environ.get("WORLD_SIZE", "1"))
    torch.set_num_threads(2 // ranks)
    torch.set_flush_denormal(True)
    model, optimizer = work.for_pytorch()
    inputs, labels = work.data(work.batch // ranks)
    if not work.is_text:
        inputs = inputs.contiguous(memory_format=torch.channels_last)
    if ranks > 1:
        os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[int(os.environ["RANK"])]})
        dist.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    if options.compile:
        model = torch.compile(model)
    for step in range(WARM_UP_STEPS + options.steps):
        if step == WARM_UP_STEPS:
            start = time.perf_counter()
        optimizer.zero_grad()
        functional.cross_entropy(model(inputs).flatten(0, -2), labels.flatten()).backward()  # type: ignore[no-untyped-call]
        optimizer.step()
    rate = options.steps * work.batch / (time.perf_counter() - start)
    # Not getrusage, whose figure includes the process that this one was forked from.
    megabytes = ranks * megabytes_of(os.getpid(), "VmHWM")
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps({"samples_per_second": rate, "megabytes": megabytes}))


if __name__ == "__main__":
    main()
