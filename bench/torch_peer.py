"""The PyTorch peer, alone or under torchrun. Its data is loaded and normalised beforehand."""

import argparse
import fcntl
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from peer import serve
from torch_lenet import join_on_own_core
from works import GPU_WORKS, LARGE_WORKS

Step = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def as_cuda_graph(step: Step, *examples: torch.Tensor) -> Step:
    inputs, labels = (example.clone() for example in examples)
    stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step(inputs, labels)
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = step(inputs, labels)

    def replay(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        inputs.copy_(x)
        labels.copy_(y)
        graph.replay()
        return loss.clone()

    return replay


def choose_algorithms_alone(loss_of: Callable[[], torch.Tensor]) -> None:
    """Peers start together, and cuDNN chooses by timing, so they take turns at their first pass."""
    with Path(__file__).open() as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        torch.autograd.backward(loss_of())
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


def shared_orders(rank: int) -> Iterator[int]:
    while True:
        order = torch.tensor(int(sys.stdin.readline() or 0) if rank == 0 else 0)
        dist.broadcast(order, 0)
        if order == 0:
            return
        yield int(order)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    works = GPU_WORKS | LARGE_WORKS
    parser.add_argument("work", choices=works)
    for flag in ("--channels-last", "--compile", "--cuda", "--cuda-graph"):
        parser.add_argument(flag, action="store_true")
    parser.add_argument("--precision", choices=["fp32", "bf16"], help="default: the work's own")
    options = parser.parse_args()
    rank, ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    work, device = works[options.work], "cuda" if options.cuda else "cpu"
    torch.set_num_threads(2 // ranks)
    torch.set_flush_denormal(True)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False
    model, optimizer = work.for_pytorch(device, options.channels_last)
    inputs, labels = (tensor.to(device) for tensor in work.data())
    if options.channels_last and not work.is_text:
        inputs = inputs.contiguous(memory_format=torch.channels_last)
    share = work.batch // ranks
    batches = list(zip(inputs.split(share), labels.split(share), strict=True))[rank::ranks]  # type: ignore[no-untyped-call]
    if ranks > 1:
        join_on_own_core(rank, ranks)
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)

    autocasts = (options.precision or work.precision) == "bf16"

    def loss_of(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, autocasts, cache_enabled=False):
            return functional.cross_entropy(model(x).flatten(0, -2), y.flatten())

    if options.cuda:
        choose_algorithms_alone(lambda: loss_of(*batches[0]))

    mode = "reduce-overhead" if options.cuda else None  # With CUDA graphs.
    compute = torch.compile(loss_of, mode=mode) if options.compile else loss_of

    def train(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        loss = compute(x, y)
        torch.autograd.backward(loss)
        optimizer.step()
        return loss.detach().clone()

    step = as_cuda_graph(train, *batches[0]) if options.cuda_graph else train
    if options.cuda:
        torch.cuda.empty_cache()  # The other peers share the GPU.
    orders = shared_orders(rank) if ranks > 1 else sys.stdin
    serve(lambda number: step(*batches[number % len(batches)]), orders, rank == 0)
    if ranks > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
