"""A stock DDP script that trains LeNet for a few steps. Each rank prints a checksum."""

import json
import os
import sys

import torch
from torch import distributed
from torch.nn import functional

from export import LeNet
from fashion import read_split

BATCH, STEPS = 16, 10


def main() -> None:
    device, rank = sys.argv[1], int(os.environ["RANK"])
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl")
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(LeNet().to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    ranks = distributed.get_world_size()
    pixels, labels = read_split("train", BATCH * STEPS * ranks)
    for own in torch.arange(len(labels)).view(STEPS, ranks, BATCH)[:, rank]:
        optimizer.zero_grad()
        scores = model(pixels[own].to(device) / 255)
        torch.autograd.backward(functional.cross_entropy(scores, labels[own].to(device)))
        optimizer.step()
    checksum = sum(float(each.detach().double().square().sum()) for each in model.parameters())
    sys.stderr.write(f"figures {json.dumps({'checksum': checksum})}\n")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
