"""Writes a ResNet-18, its pretrained weights and an image folder into out/, beside this file."""

import argparse
import gzip
import shutil
from pathlib import Path

import numpy as np
import timm
import torch
from huggingface_hub import hf_hub_download
from PIL import Image

import ddpctl

NAME, SIDE, IMAGES = "resnet18.a1_in1k", 96, 2000
FASHION = Path("/usr/share/datasets/fashion-mnist")
CLASSES = [
    "t-shirt",
    "trouser",
    "pullover",
    "dress",
    "coat",
    "sandal",
    "shirt",
    "sneaker",
    "bag",
    "boot",
]


def write_images(folder: Path) -> None:
    """A few of Fashion-MNIST's, as a stand-in for your own."""
    pixels = np.frombuffer(
        gzip.decompress((FASHION / "t10k-images-idx3-ubyte.gz").read_bytes()), np.uint8, offset=16
    )
    labels = gzip.decompress((FASHION / "t10k-labels-idx1-ubyte.gz").read_bytes())[8:]
    for number, image in enumerate(pixels.reshape(-1, 28, 28)[:IMAGES]):
        path = folder / CLASSES[labels[number]] / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--classes", type=int, default=len(CLASSES))
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "out")
    options = parser.parse_args()
    write_images(options.out / "images")
    shutil.copyfile(
        hf_hub_download(f"timm/{NAME}", "model.safetensors"), options.out / "pretrained.safetensors"
    )
    torch.manual_seed(0)
    model = timm.create_model(NAME, num_classes=options.classes)
    ddpctl.export(model, torch.zeros(2, 3, SIDE, SIDE), options.out / "resnet18.onnx")


if __name__ == "__main__":
    main()
