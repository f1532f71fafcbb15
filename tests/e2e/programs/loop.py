"""A small ddpctl.Job of that many steps. While the file HANG exists, rank 1 hangs once."""

import os
import sys
import time
from pathlib import Path

import torch

import ddpctl

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
job = ddpctl.Job(
    model,
    optimizer,
    list(torch.randn(4000, 8)),
    global_batch=8,
    micro_batch=2,
    loader_workers=int(os.environ.get("LOADERS", "0")),
)
hang, pace = (Path(os.environ.get(name, "none")) for name in ("HANG", "PACE"))
for batch in job.steps(int(sys.argv[1])):
    optimizer.zero_grad()
    job.backward(lambda rows: (model(rows) - rows[:, :1]).square().mean(), batch)
    optimizer.step()
    job.log(norm=model[0].weight.norm())
    if pace.exists():
        time.sleep(0.05)
    if os.environ.get("RANK") == "1" and hang.exists():
        hang.unlink()
        while not Path(f"{hang}.over").exists():
            time.sleep(0.01)  # The upload.
print("digest", job.digest())
