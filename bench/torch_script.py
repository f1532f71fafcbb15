"""One training loop: with DDP or FSDP2 under torchrun, or with ddpctl.Job under ddpctl run.

Each rank has one thread and one micro-batch. It prints its speed, and the memory that training
added to its process.
"""

import argparse
import json
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional
from torch.utils.data import TensorDataset

import ddpctl
from compare import megabytes_of
from small_gpt import CONTEXT, Block, SmallGpt
from torch_lenet import join_on_own_core
from works import WORKS, Work

SCRIPT_WORKS = {
    "lenet": replace(WORKS["lenet"], steps=300),
    "resnet18-32": WORKS["resnet18-32"],
    "gpt": WORKS["gpt"],
    "wide-gpt": Work("GPT of 57M", lambda: SmallGpt(width=768, layers=8), (CONTEXT,), 4, 6),
}
WARM_UP_STEPS = 3
RANK, RANKS = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))


def loss_of(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
    return functional.cross_entropy(model(batch[0]).flatten(0, -2), batch[1].flatten())


def own_gradients(model: nn.Module, data: TensorDataset, batch: int) -> Iterator[None]:
    while True:
        for samples in torch.randperm(len(data)).view(-1, RANKS, batch // RANKS)[:, RANK]:
            torch.autograd.backward(loss_of(model, [tensor[samples] for tensor in data.tensors]))
            yield


def with_pytorch(
    work: Work, data: TensorDataset, options: argparse.Namespace
) -> tuple[Any, Iterator[None]]:
    join_on_own_core(RANK, RANKS)
    model = work.model() if options.shard else work.for_pytorch()[0]
    if options.shard:
        mesh = init_device_mesh("cpu", (RANKS,))
        for each in (*(each for each in model.modules() if isinstance(each, Block)), model):
            fully_shard(each, mesh=mesh)
    else:
        model = nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=True, bucket_cap_mb=options.bucket_mb
        )
    return work.optimizer_for(model), own_gradients(model, data, work.batch)


def with_job(
    work: Work, data: TensorDataset, options: argparse.Namespace
) -> tuple[Any, Iterator[None]]:
    model, optimizer = work.for_pytorch()
    job = ddpctl.Job(
        model,
        optimizer,
        data,
        global_batch=work.batch,
        micro_batch=work.batch // RANKS,
        shard=options.shard,
    )

    def gradients() -> Iterator[None]:
        for each in job.steps(10**9):
            job.backward(lambda piece: loss_of(model, piece), each)
            yield

    return optimizer, gradients()


def announce(step: int) -> None:
    sys.stderr.write(f"finished {step} {os.getpid()} {time.time()}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=SCRIPT_WORKS)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--shard", help="under torchrun, any value means FSDP2")
    parser.add_argument("--bucket-mb", type=float, help="DDP's")
    parser.add_argument("--announce", action="store_true", help="print each step's pid and time")
    options = parser.parse_args()
    work = SCRIPT_WORKS[options.work]
    steps = options.steps or work.steps
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    data = TensorDataset(*work.data())
    torch.optim.SGD([torch.zeros(1)])  # The first one imports much.
    before = megabytes_of(os.getpid(), "VmRSS")
    start_training = with_job if "DDP_LINK" in os.environ else with_pytorch
    optimizer, gradients = start_training(work, data, options)
    for step in range(WARM_UP_STEPS + steps):
        if step == WARM_UP_STEPS:
            start = time.perf_counter()
        optimizer.zero_grad()
        next(gradients)
        optimizer.step()
        if options.announce:
            announce(step)
    figures = {"samples_per_second": steps * work.batch / (time.perf_counter() - start)}
    figures["megabytes"] = megabytes_of(os.getpid(), "VmHWM") - before
    sys.stderr.write(f"figures {json.dumps(figures)}\n")


if __name__ == "__main__":
    main()
