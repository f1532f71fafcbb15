"""Every collective on four ranks, against sums that each rank works out by itself."""

from functools import reduce

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

dist.init_process_group("nccl")
rank, ranks = dist.get_rank(), range(dist.get_world_size())


def values_of(rank, count):
    return torch.randn(count, generator=torch.Generator().manual_seed(rank)) * 10**rank


def in_order(members, count, operation=torch.add):
    return reduce(operation, (values_of(each, count) for each in members))


for count in (0, 3, 100_003):
    for op, expected in [
        (ReduceOp.SUM, in_order(ranks, count)),
        (ReduceOp.AVG, in_order(ranks, count) / 4),
        (ReduceOp.MAX, in_order(ranks, count, torch.maximum)),
    ]:
        dist.all_reduce(own := values_of(rank, count), op, async_op=True).wait()
        assert own.equal(expected)

dist.all_reduce(own := values_of(rank, 6).view(2, 3).T)
assert own.equal(in_order(ranks, 6).view(2, 3).T)
dist.reduce(own := values_of(rank, 5), 2)
assert own.equal(in_order(ranks, 5) if rank == 2 else values_of(rank, 5))
dist.reduce_scatter_tensor(part := torch.empty(2), own := values_of(rank, 8))
assert part.equal(in_order(ranks, 8).view(4, 2)[rank])
assert own.equal(values_of(rank, 8))
dist.all_gather_into_tensor(whole := torch.empty(8), part)
assert whole.equal(in_order(ranks, 8))
dist.broadcast(own := values_of(rank, 4).bfloat16(), 3)
assert own.equal(values_of(3, 4).bfloat16())
dist.all_to_all_single(
    got := torch.empty(10), torch.full([4 * rank + 4], 1.0 * rank), [1, 2, 3, 4], [rank + 1] * 4
)
assert got.tolist() == [0, 1, 1, 2, 2, 2, 3, 3, 3, 3]

dist.all_gather_object(names := [None] * 4, "x" * rank)
assert names == ["", "x", "xx", "xxx"]
dist.gather_object(rank, names if rank == 1 else None, 1)
dist.scatter_object_list(own := [None], names, 1)
assert own == [rank]

for members in ([0, 2, 3], [1]):
    group = dist.new_group(members)
    if rank in members:
        dist.all_reduce(own := values_of(rank, 7), group=group)
        assert own.equal(in_order(members, 7))

got = torch.empty(3)
ring = [
    dist.P2POp(dist.isend, values_of(rank, 3), (rank + 1) % 4),
    dist.P2POp(dist.irecv, got, (rank - 1) % 4),
]
for work in dist.batch_isend_irecv(ring):
    work.wait()
assert got.equal(values_of((rank - 1) % 4, 3))
dist.barrier()
print("all well on", torch.get_num_threads(), "thread")
dist.destroy_process_group()
