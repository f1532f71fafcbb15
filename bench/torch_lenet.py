"""examples/lenet as a PyTorch script, alone or under torchrun, for timings with start-up."""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch._C._distributed_c10d import PrefixStore, TCPStore
from torch.nn import functional

from export import LeNet
from fashion import load_split

GLOBAL_BATCH = 256
EPOCHS = 1000


def join_on_own_core(rank: int, ranks: int) -> None:
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[rank % len(cores)]})
    # torchrun's store outlives a restart, and Gloo must not find the old addresses in it.
    shared = TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    store = PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], shared)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the samples' order")
    parser.add_argument(
        "--announce", action="store_true", help="rank 1 prints its pid after a step"
    )
    options = parser.parse_args()
    rank, ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    torch.set_num_threads(2 // ranks)
    torch.manual_seed(0)
    model: nn.Module = LeNet().to(memory_format=torch.channels_last)
    if ranks > 1:
        join_on_own_core(rank, ranks)
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9, fused=True)
    (images, labels), (test_images, test_labels) = load_split("train"), load_split("t10k")
    torch.manual_seed(options.seed)
    for epoch in range(EPOCHS):
        for step, batch in enumerate(torch.randperm(len(images)).split(GLOBAL_BATCH)):  # type: ignore[no-untyped-call]
            own = batch[rank::ranks]
            optimizer.zero_grad()
            torch.autograd.backward(
                functional.cross_entropy(model(images.index_select(0, own)), labels[own])
            )
            optimizer.step()
            if options.announce and (rank, epoch, step) == (1, 0, 0):
                print(os.getpid(), flush=True)
        if not options.announce:
            with torch.inference_mode():
                guesses = torch.cat(
                    [model(part).argmax(1) for part in test_images.split(GLOBAL_BATCH)]  # type: ignore[no-untyped-call]
                )
            accuracy = (guesses == test_labels).float().mean()
            print(f"validation after epoch {epoch + 1}: accuracy {accuracy:.2%}", flush=True)


if __name__ == "__main__":
    main()
