"""All that makes a model hard for DDP, in one script. It is slow while the file PACE exists."""

import os
import random
import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import ddpctl
import ddpctl._buckets

ddpctl._buckets.SMALLEST_BYTES = 1  # So that a model this small has several.


class Noisy(torch.utils.data.Dataset):
    def __init__(self, length):
        self.rows = torch.randn(length, 2, 4, 4, generator=torch.Generator().manual_seed(1))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        image = self.rows[index] + torch.randn(()) * random.random() * float(np.random.rand())
        return {
            "image": image,
            "tokens": torch.tensor([index % 5, index % 3, -100 + index % 2 * 101]),
        }


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Flatten(), nn.Dropout())
        self.table, self.head = nn.Embedding(5, 12), nn.Linear(12, 5, bias=False)
        self.head.weight = self.table.weight
        self.rare, self.unused = nn.Linear(12, 12), nn.Linear(2, 2)
        self.frozen = nn.Linear(12, 12).requires_grad_(False)
        self.wide = nn.Parameter(torch.ones((), dtype=torch.float64))
        self.narrow = nn.Parameter(torch.ones(12, dtype=torch.bfloat16))
        self.register_buffer("mean", torch.zeros(12))

    def features(self, image):
        features = self.frozen(self.stem(image.mul_(0.5))) * self.narrow
        if self.training:
            self.mean = 0.9 * self.mean + 0.1 * features.detach().mean(0)
        return self.rare(features) if random.random() < 0.2 else features

    def forward(self, data):
        hidden = self.features(data["image"])[:, None] + self.table(data["tokens"].clamp(0))
        return {"nested": [self.head(hidden) * self.wide, "text"]}


torch.manual_seed(int(os.environ.get("RANK", "0")))
net, critic = Net().to(memory_format=torch.channels_last), nn.Linear(12, 1)
temperature = torch.zeros((), requires_grad=True)
main = torch.optim.AdamW(net.parameters(), 0.01)
second = torch.optim.SGD([*critic.parameters(), temperature], 0.01, momentum=0.9)
job = ddpctl.Job(
    {"net": net, "critic": critic},
    [main, second],
    Noisy(45),
    global_batch=14,
    micro_batch=3,
    seed=5,
    loader_workers=int(os.environ.get("LOADERS", "0")),
)
scheduler = torch.optim.lr_scheduler.MultiStepLR(main, [3, 20, 50], 0.5)
scaler, memory = torch.amp.GradScaler("cpu", growth_interval=7), {"smoothed": 0.0}
job.track(scheduler, scaler, memory)


def token_loss(data):
    with torch.autocast("cpu"):
        logits = net(data)["nested"][0]
    loss = functional.cross_entropy(logits.flatten(0, 1).float(), data["tokens"].flatten())
    return {"loss": loss, "count": (data["tokens"] >= 0).sum(), "size": logits.abs().mean()}


def critic_loss(data):
    return (critic(net.features(data["image"]).detach()) - temperature - target).square().mean()


job.evaluate(token_loss, Noisy(7))
for batch in job.steps(3):  # Its gradients accumulate.
    job.backward(token_loss, batch)
main.step()
net.frozen.bias.requires_grad_()
for epoch in job.epochs(int(sys.argv[1])):
    scheduler.step()
    for batch in job.batches():
        main.zero_grad()
        loss = job.backward(token_loss, batch, scaler=scaler)
        scaler.unscale_(main)
        nn.utils.clip_grad_norm_(net.parameters(), 1)
        scaler.step(main)
        scaler.update()
        memory["smoothed"] = 0.5 * memory["smoothed"] + 0.5 * loss.item()
        target = memory["smoothed"] + torch.rand(())
        job.backward(critic_loss, batch)
        if job.step % 3 == 0:
            second.step()
            second.zero_grad()
        if Path(os.environ.get("PACE", "none")).exists():
            time.sleep(0.25)
    if epoch % 5 == 0:
        job.evaluate(token_loss, Noisy(7))
assert net.unused.weight.grad is None
print("digest", job.digest(), job.evaluate(token_loss, Noisy(11), name="test"))
