"""torch_script.py's LeNet as one of torchft's replica groups. It announces each step, for ever."""

import os
from datetime import timedelta

import torch
import torchft
from torch._C._distributed_c10d import TCPStore
from torch.utils.data import TensorDataset

from torch_script import RANK, SCRIPT_WORKS, announce, own_gradients


def main() -> None:
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[RANK]})
    torch.set_num_threads(1)
    work = SCRIPT_WORKS["lenet"]
    model, optimizer = work.for_pytorch()
    store = TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(timeout=timedelta(seconds=10)),
        state_dict=lambda: (model.state_dict(), optimizer.state_dict()),
        load_state_dict=lambda state: (
            model.load_state_dict(state[0]),
            optimizer.load_state_dict(state[1]),
        ),
        min_replica_size=1,
        replica_id=str(RANK),
        rank=0,
        world_size=1,
        store_addr="localhost",
        store_port=store.port,
    )
    wrapped = torchft.DistributedDataParallel(manager, model)
    gradients = own_gradients(wrapped, TensorDataset(*work.data()), work.batch)
    committing = torchft.Optimizer(manager, optimizer)
    together = 0  # Steps since both groups have been there.
    while True:
        before = manager.current_step()
        committing.zero_grad()
        next(gradients)
        committing.step()
        if manager.current_step() > before and (together or manager.num_participants() == 2):
            announce(together := together + 1)


if __name__ == "__main__":
    main()
