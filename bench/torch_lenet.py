"""The peer: examples/lenet's job in PyTorch. Prints its speed as JSON.

The data is loaded and normalised beforehand, and the first steps are not timed.
"""

import argparse
import gzip
import json
import os
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples" / "lenet"))
from export import LeNet

DATA = Path("/usr/share/datasets/fashion-mnist")
GLOBAL_BATCH = 256
WARM_UP_STEPS = 20


def load_split(split: str) -> tuple[torch.Tensor, torch.Tensor]:
    def read(kind: str, header: int) -> torch.Tensor:
        content = gzip.decompress((DATA / f"{split}-{kind}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(content, np.uint8, offset=header))

    images = read("images-idx3", 16).view(-1, 1, 28, 28)
    return (images / 255 - 0.5) / 0.5, read("labels-idx1", 8).long()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--channels-last", action="store_true")
    parser.add_argument("--compile", action="store_true")
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    rank, ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    model: nn.Module = LeNet()
    images, labels = load_split("train")
    if options.channels_last:
        model = model.to(memory_format=torch.channels_last)
    if ranks > 1:
        os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[rank]})
        dist.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9, fused=True)

    def loss_of(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(model(x), y)

    compute = torch.compile(loss_of) if options.compile else loss_of
    order = torch.randperm(len(labels))
    batches = order[: len(order) // GLOBAL_BATCH * GLOBAL_BATCH].view(
        -1, ranks, GLOBAL_BATCH // ranks
    )
    for step in range(-WARM_UP_STEPS, options.steps):
        if step == 0:
            start = time.perf_counter()
        mine = batches[step % len(batches), rank]
        optimizer.zero_grad()
        loss = compute(images.index_select(0, mine), labels.index_select(0, mine))
        torch.autograd.backward(loss)
        optimizer.step()
    last_loss = loss.item()
    rate = options.steps * GLOBAL_BATCH / (time.perf_counter() - start)
    if rank == 0:
        print(json.dumps({"samples_per_second": rate, "loss": last_loss}))
    if ranks > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
