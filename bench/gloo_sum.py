"""Under torchrun: prints the seconds of Gloo's all-reduce of each size."""

import os
import sys
import time
from statistics import median

import torch
import torch.distributed as dist

from torch_lenet import join_on_own_core


def main() -> None:
    rank = int(os.environ["RANK"])
    join_on_own_core(rank, 2)
    for size in map(int, sys.argv[1:]):
        values, count, means = torch.zeros(size // 4), max(1, min(100_000_000 // size, 100)), []
        for _ in range(6):
            start = time.perf_counter()
            for _ in range(count):
                dist.all_reduce(values)
            means.append((time.perf_counter() - start) / count)
        if rank == 0:
            print(median(means[1:]))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
