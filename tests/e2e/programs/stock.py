"""Three ordinary distributed scripts. Usage: stock.py ddp|accelerate|lightning WEIGHTS"""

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


assert globals()[sys.argv[1]]() == 2
if os.environ["RANK"] == "0":
    torch.save(model.state_dict(), sys.argv[2])
dist.barrier()
dist.destroy_process_group()
