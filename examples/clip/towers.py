"""Two towers learn to match the left and right halves of Fashion-MNIST's images, as CLIP's match
images and texts. The loss compares each sample with every other in the batch."""

import argparse
import gzip
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import ddpctl

IMAGES = Path("/usr/share/datasets/fashion-mnist/t10k-images-idx3-ubyte.gz")
BATCH, HELD_BACK = 250, 250
Pair = tuple[torch.Tensor, torch.Tensor]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--plain", action="store_true", help="train on whole batches, without ddpctl")
options = parser.parse_args()


class Towers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.left, self.right = (
            nn.Sequential(nn.Flatten(), nn.Linear(392, 128), nn.GELU(), nn.Linear(128, 32))
            for _ in range(2)
        )
        self.log_scale = nn.Parameter(torch.tensor(2.0))


def features_of(batch: Pair) -> Pair:
    return functional.normalize(model.left(batch[0])), functional.normalize(model.right(batch[1]))


def loss_of(features: Pair) -> torch.Tensor:
    scores = features[0] @ features[1].T * model.log_scale.exp()
    partners = torch.arange(len(scores), device=scores.device)
    return (
        functional.cross_entropy(scores, partners) + functional.cross_entropy(scores.T, partners)
    ) / 2


pixels = np.frombuffer(gzip.decompress(IMAGES.read_bytes()), np.uint8, offset=16)
images = torch.tensor(pixels).view(-1, 28, 28) / 255 - 0.3
train, test = (
    TensorDataset(*part.chunk(2, 2)) for part in (images[HELD_BACK:], images[:HELD_BACK])
)
torch.manual_seed(0)
model = Towers()
optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)

if options.plain:
    for step in range(options.steps):
        first = step * BATCH % len(train)
        lefts, rights = train[first : first + BATCH]
        optimizer.zero_grad()
        torch.autograd.backward(loss_of(features_of((lefts, rights))))
        optimizer.step()
    lefts, rights = features_of((test.tensors[0], test.tensors[1]))
    torch.save(model.state_dict(), "clip.pt")
else:
    job = ddpctl.Job(model, optimizer, train, global_batch=BATCH, micro_batch=50, shuffle=False)
    for batch in job.steps(options.steps):
        optimizer.zero_grad()
        job.backward(features_of, batch, combine=loss_of)
        optimizer.step()
    lefts, rights = job.predict(features_of, test)
    job.save(model.state_dict(), "clip.pt")

found = (lefts @ rights.T).argmax(1) == torch.arange(HELD_BACK)
print(f"{found.sum()} of {HELD_BACK} unseen left halves find their right half")
