"""Trains LeNet through ddpctl.Job, and again in plain PyTorch on whole batches.

It prints the job's device and digest, and the largest difference between the two models.
"""

import argparse
import json
import os
from typing import Any

import torch
from torch.nn import functional
from torch.utils.data import TensorDataset

import ddpctl
from export import LeNet
from fashion import read_split

BATCH, STEPS = 64, 10


def start(device: torch.device | str = "cpu") -> tuple[LeNet, torch.optim.Optimizer]:
    torch.manual_seed(0)
    model = LeNet().to(device)
    return model, torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device")
    parser.add_argument("--shard")
    options = parser.parse_args()
    if torch.cuda.device_count() == 1:  # NCCL lets ranks share a GPU if it takes them for hosts.
        os.environ |= {"NCCL_HOSTID": str(os.getpid()), "NCCL_SOCKET_IFNAME": "lo"}
    torch.backends.cudnn.allow_tf32 = False
    pixels, labels = read_split("train", BATCH * STEPS)
    data = TensorDataset(pixels / 255, labels)
    model, optimizer = start()

    def loss_of(batch: Any) -> torch.Tensor:
        return functional.cross_entropy(model(batch[0]), batch[1])

    job = ddpctl.Job(
        model,
        optimizer,
        data,
        global_batch=BATCH,
        shuffle=False,
        device=options.device,
        shard=options.shard,
    )
    for batch in job.steps(STEPS):
        optimizer.zero_grad()
        job.backward(loss_of, batch)
        optimizer.step()

    plain, optimizer = start(job.device)
    for first in range(0, len(data), BATCH):
        x, y = (tensor[first : first + BATCH].to(job.device) for tensor in data.tensors)
        optimizer.zero_grad()
        torch.autograd.backward(functional.cross_entropy(plain(x), y))
        optimizer.step()
    pairs = zip(model.parameters(), plain.parameters(), strict=True)
    difference = max(float((a - b).detach().abs().max()) for a, b in pairs)
    print(json.dumps({"device": job.device.type, "digest": job.digest(), "difference": difference}))


if __name__ == "__main__":
    main()
