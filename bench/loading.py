"""An image folder through our loader and through PyTorch's DataLoader."""

import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader
from torchvision import datasets, io
from torchvision.transforms import v2

import ddpctl
from compare import Findings, Row, ratios
from training import Run

IMAGES, BATCH, EPOCHS = 1024, 64, 4
DECODERS: dict[str, tuple[Callable[[str], Any], list[Any]]] = {
    "Pillow": (datasets.folder.pil_loader, [v2.PILToTensor()]),
    "decode_image": (io.decode_image, []),
}


def write_photos(folder: Path) -> None:
    """Noise at several scales, in files of ImageNet's usual size: 500 by 375, about 100 kB."""
    random = np.random.default_rng(0)

    def layer(width: int) -> Any:
        noise = random.integers(0, 256, (width * 3 // 4, width, 3), np.uint8)
        return np.asarray(Image.fromarray(noise).resize((500, 375), Image.Resampling.BICUBIC))

    pictures = [Image.fromarray(sum(layer(w) // 4 for w in (8, 32, 128, 500))) for _ in range(16)]  # type: ignore[arg-type]
    for index in range(IMAGES):
        (kind := folder / str(index % 4)).mkdir(parents=True, exist_ok=True)
        pictures[index % len(pictures)].save(kind / f"{index}.jpg", quality=95)


def write_job(folder: Path) -> Path:
    """With next to no model."""
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 4))
    ddpctl.export(model, torch.zeros(2, 3, 224, 224), folder / "model.onnx")
    data = {"train": {"inputs": "photos"}, "resize": 256, "crop": 224}
    data |= {
        "augment": {"random_crop": True, "flip": True},
        "normalize": {"mean": [0.5], "std": [0.5]},
    }
    spec = {
        "model": "model.onnx",
        "data": data,
        "global_batch": BATCH,
        "epochs": EPOCHS,
        "output": "out",
    }
    (folder / "job.json").write_text(json.dumps(spec))
    return folder / "job.json"


def rate_of(loader: DataLoader[Any], epochs: int) -> float:
    start = time.perf_counter()
    for _ in range(epochs):
        for images, _labels in loader:
            images.float().sub_(127.5).div_(127.5)
    return epochs * IMAGES / (time.perf_counter() - start)


def measure(rounds: int) -> Findings:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_photos(folder / "photos")
        job, loaders = write_job(folder), {}
        for setup, (decode, last) in DECODERS.items():
            steps = v2.Compose(
                [v2.Resize(256), v2.RandomCrop(224), v2.RandomHorizontalFlip(), *last]
            )
            photos = datasets.ImageFolder(folder / "photos", steps, loader=decode)
            loaders[setup] = DataLoader(
                photos, BATCH, shuffle=True, num_workers=2, persistent_workers=True
            )
            rate_of(loaders[setup], 1)
        ours = []
        theirs: dict[str, list[float]] = {setup: [] for setup in loaders}
        for _ in range(rounds):
            ours.append(Run(job, "--local=1").rate)
            for setup, loader in loaders.items():
                theirs[setup].append(rate_of(loader, EPOCHS // 2))
    rate, best = max((median(rates), setup) for setup, rates in theirs.items())
    peer = f"{rate:,.0f}/s, DataLoader with {best}"
    return Findings(
        [
            Row(
                "Image-folder loading",
                f"{median(ours):,.0f}/s",
                peer,
                ratios(ours, theirs[best]),
                1.5,
            )
        ]
    )
