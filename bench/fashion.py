"""Fashion-MNIST, from Debian's package."""

import gzip
import os
from pathlib import Path

import numpy as np
import torch


def read_split(split: str, most: int = 60_000) -> tuple[torch.Tensor, torch.Tensor]:
    """Images as bytes, and labels."""
    folder = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))

    def read(kind: str, header: int, size: int) -> torch.Tensor:
        with gzip.open(folder / f"{split}-{kind}-ubyte.gz") as file:
            return torch.tensor(
                np.frombuffer(file.read(header + most * size), np.uint8, offset=header)
            )

    return read("images-idx3", 16, 28 * 28).view(-1, 1, 28, 28), read("labels-idx1", 8, 1).long()


def load_split(split: str) -> tuple[torch.Tensor, torch.Tensor]:
    images, labels = read_split(split)
    return (images / 255 - 0.5) / 0.5, labels
