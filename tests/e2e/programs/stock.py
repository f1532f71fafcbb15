"""Ordinary distributed scripts. Usage: stock.py ddp|fsdp|accelerate|lightning WEIGHTS"""

import copy
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

torch.manual_seed(0)
data = TensorDataset(torch.randn(64, 8), torch.randn(64, 2))
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2))
optimizer = torch.optim.Adam(model.parameters(), 0.01)


def ddp():
    dist.init_process_group("gloo")
    wrapped = nn.parallel.DistributedDataParallel(model)
    for x, y in DataLoader(data, 8, sampler=DistributedSampler(data)):
        optimizer.zero_grad()
        nn.functional.mse_loss(wrapped(x), y).backward()
        optimizer.step()
    return dist.get_world_size()


def fsdp():
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    sharded = copy.deepcopy(model)
    for each in (sharded[0], sharded[2], sharded):
        fully_shard(each)
    optimizer = torch.optim.SGD(sharded.parameters(), 0.1, momentum=0.9)
    for x, y in DataLoader(data, 4, sampler=DistributedSampler(data)):
        optimizer.zero_grad()
        nn.functional.mse_loss(sharded(x), y).backward()
        nn.utils.clip_grad_norm_(sharded.parameters(), 0.5)
        optimizer.step()
    whole = StateDictOptions(full_state_dict=True)
    model.load_state_dict(get_model_state_dict(sharded, options=whole))
    return dist.get_world_size()


def accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    wrapped, stepper, loader = accelerator.prepare(
        model, optimizer, DataLoader(data, 8, shuffle=True)
    )
    for x, y in loader:
        stepper.zero_grad()
        accelerator.backward(nn.functional.mse_loss(wrapped(x), y))
        stepper.step()
    return accelerator.num_processes


def lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return nn.functional.mse_loss(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return optimizer

    quiet = {"logger": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **quiet)
    trainer.fit(Module(), DataLoader(data, 8, shuffle=True))
    return trainer.world_size


assert globals()[sys.argv[1]]() == int(os.environ["WORLD_SIZE"]) > 1
if os.environ["RANK"] == "0":
    torch.save(model.state_dict(), sys.argv[2])
dist.barrier()
dist.destroy_process_group()
