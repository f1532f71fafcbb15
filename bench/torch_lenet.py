"""The peer: examples/lenet's job in PyTorch. Prints its speed as JSON.

The data is loaded and normalised beforehand, and the first steps are not timed.
"""

import argparse
import gzip
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch._C._distributed_c10d import PrefixStore, TCPStore
from torch.nn import functional

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples" / "lenet"))
from export import LeNet

DATA = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
GLOBAL_BATCH = 256
TRAINING_SAMPLES = 60_000
WARM_UP_STEPS = 20

Step = Callable[[torch.Tensor], torch.Tensor]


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
    parser.add_argument(
        "--announce", action="store_true", help="rank 1 prints its pid after a step"
    )
    parser.add_argument("--cuda", action="store_true")
    parser.add_argument("--cuda-graph", action="store_true", help="capture the whole step")
    return parser.parse_args()


def as_cuda_graph(step: Step, example: torch.Tensor) -> Step:
    batch = example.clone()
    stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step(batch)
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = step(batch)

    def replay(samples: torch.Tensor) -> torch.Tensor:
        batch.copy_(samples)
        graph.replay()
        return loss

    return replay


def make_step(options: argparse.Namespace, device: str, ranks: int) -> Step:
    model: nn.Module = LeNet().to(device)
    images, labels = (tensor.to(device) for tensor in load_split("train"))
    if options.channels_last:
        model = model.to(memory_format=torch.channels_last)
    if ranks > 1:
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9, fused=True)

    def loss_of(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(model(x), y)

    mode = "reduce-overhead" if options.cuda else None  # With CUDA graphs.
    compute = torch.compile(loss_of, mode=mode) if options.compile else loss_of

    def step(samples: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        loss = compute(images.index_select(0, samples), labels.index_select(0, samples))
        torch.autograd.backward(loss)
        optimizer.step()
        return loss.detach()

    return step


def join_on_own_core(rank: int, ranks: int) -> None:
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[rank]})
    # torchrun's store outlives a restart, and Gloo must not find the old addresses in it.
    shared = TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    store = PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], shared)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)


def main() -> None:
    options = parse_arguments()
    rank, ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    device = "cuda" if options.cuda else "cpu"
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    if options.cuda:
        torch.backends.cudnn.benchmark = True
    if ranks > 1:
        join_on_own_core(rank, ranks)
    order = torch.randperm(TRAINING_SAMPLES)[: TRAINING_SAMPLES // GLOBAL_BATCH * GLOBAL_BATCH]
    batches = order.view(-1, ranks, GLOBAL_BATCH // ranks)[:, rank].to(device).unbind()
    step = make_step(options, device, ranks)
    if options.cuda_graph:
        step = as_cuda_graph(step, batches[0])

    def train(steps: int) -> float:
        for number in range(steps):
            loss = step(batches[number % len(batches)])
        return loss.item()  # Waits for a GPU.

    train(1)
    if options.announce and rank == 1:
        print(os.getpid(), flush=True)
    train(WARM_UP_STEPS)
    start = time.perf_counter()
    loss = train(options.steps)
    rate = options.steps * GLOBAL_BATCH / (time.perf_counter() - start)
    if rank == 0:
        print(json.dumps({"samples_per_second": rate, "loss": loss}))
    if ranks > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
