"""The model and its data. Nothing here knows of ddpctl."""

import gzip
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.distributions import Bernoulli, Distribution, Independent, Normal
from torch.utils.data import TensorDataset

IMAGES = Path("/usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz")
PIXELS, HIDDEN, LATENT = 28 * 28, 256, 16


def fashion_mnist(samples: int) -> TensorDataset:
    """In black and white."""
    with gzip.open(IMAGES) as file:
        pixels = np.frombuffer(file.read(16 + samples * PIXELS), np.uint8, offset=16)
    return TensorDataset(torch.tensor(pixels > 127).float().view(-1, PIXELS))


def two_layers(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, outputs))


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = two_layers(PIXELS, 2 * LATENT)

    def forward(self, image: torch.Tensor) -> Distribution:
        mean, spread = self.layers(image).chunk(2, dim=1)
        return Independent(Normal(mean, nn.functional.softplus(spread) + 1e-4), 1)


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = two_layers(LATENT, PIXELS)

    def forward(self, code: torch.Tensor) -> Distribution:
        return Independent(Bernoulli(logits=self.layers(code)), 1)


class VAE(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.decoder = Encoder(), Decoder()
        self.centre = nn.Parameter(torch.zeros(LATENT))

    def prior(self) -> Distribution:
        return Independent(Normal(self.centre, 1), 1)

    def forward(self, image: torch.Tensor) -> tuple[Distribution, Distribution]:
        posterior = self.encoder(image)
        return posterior, self.decoder(posterior.rsample())
