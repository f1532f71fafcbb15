"""One training loop, with DDP under torchrun or with ddpctl.Job under ddpctl run.

Each of two ranks has one core and one micro-batch. Rank 0 prints the speed as JSON.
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
from torch.nn import functional
from torch.utils.data import TensorDataset

import ddpctl
from torch_lenet import join_on_own_core
from works import WORKS

SCRIPT_WORKS = {
    "lenet": replace(WORKS["lenet"], steps=300),
    "resnet18-32": WORKS["resnet18-32"],
    "gpt": WORKS["gpt"],
}
WARM_UP_STEPS = 3


def loss_of(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
    return functional.cross_entropy(model(batch[0]).flatten(0, -2), batch[1].flatten())


def with_ddp(model: nn.Module, data: TensorDataset, batch: int) -> Iterator[None]:
    rank = int(os.environ["RANK"])
    join_on_own_core(rank, 2)
    model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    while True:
        for samples in torch.randperm(len(data)).view(-1, 2, batch // 2)[:, rank]:
            torch.autograd.backward(loss_of(model, [tensor[samples] for tensor in data.tensors]))
            yield


def with_job(model: nn.Module, optimizer: Any, data: TensorDataset, batch: int) -> Iterator[None]:
    job = ddpctl.Job(model, optimizer, data, global_batch=batch, micro_batch=batch // 2)
    for each in job.steps(10**9):
        job.backward(lambda piece: loss_of(model, piece), each)
        yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=SCRIPT_WORKS)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--announce", action="store_true", help="print each step's pid and time")
    options = parser.parse_args()
    work = SCRIPT_WORKS[options.work]
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    model, optimizer = work.for_pytorch()
    data = TensorDataset(*work.data())
    if "DDP_LINK" in os.environ:
        gradients = with_job(model, optimizer, data, work.batch)
    else:
        gradients = with_ddp(model, data, work.batch)
    for step in range(WARM_UP_STEPS + options.steps):
        if step == WARM_UP_STEPS:
            start = time.perf_counter()
        optimizer.zero_grad()
        next(gradients)
        optimizer.step()
        if options.announce:
            sys.stderr.write(f"finished {step} {os.getpid()} {time.time()}\n")
    if os.environ["RANK"] == "0":
        rate = options.steps * work.batch / (time.perf_counter() - start)
        print(json.dumps({"samples_per_second": rate}))


if __name__ == "__main__":
    main()
