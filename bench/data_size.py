"""Start-up time and private memory with each kind of data, and with ten times as much."""

import gzip
import io
import json
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

import ddpctl
from compare import ROOT, megabytes_of

SAMPLES, SIDE, CONTEXT = 5000, 32, 1024
RANDOM = np.random.default_rng(0)


def pixels(count: int) -> Any:
    return RANDOM.integers(0, 256, (count, 3, SIDE, SIDE), np.uint8)


def write_npz(folder: Path, count: int) -> str:
    np.savez(folder / "data.npz", x=pixels(count), y=np.arange(count) % 10)
    return "data.npz"


def write_csv(folder: Path, count: int) -> str:
    header = ",".join(f"p{i}" for i in range(3 * SIDE * SIDE))
    row = ",".join(map(str, pixels(1).flatten() % 2))
    with gzip.open(folder / "data.csv.gz", "wt", compresslevel=1) as file:
        file.write(f"{header},label\n")
        file.writelines(f"{row},{i % 10}\n" for i in range(count))
    return "data.csv.gz"


def write_images(folder: Path, count: int) -> str:
    encoded = io.BytesIO()
    Image.fromarray(pixels(1)[0].transpose(1, 2, 0)).save(encoded, "JPEG")
    for i in range(count):
        (folder / f"images/{i % 10}").mkdir(parents=True, exist_ok=True)
        (folder / f"images/{i % 10}/{i}.jpg").write_bytes(encoded.getvalue())
    return "images"


def write_tokens(folder: Path, count: int) -> str:
    RANDOM.integers(0, 10, count * CONTEXT + 1, np.uint16).tofile(folder / "tokens.bin")
    return "tokens.bin"


def measure(write: Callable[[Path, int], str], count: int) -> tuple[float, float]:
    """Seconds to the first step, and the most anonymous memory from the start to 2 s after it."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        data: dict[str, Any] = {"train": {"inputs": write(folder, count)}}
        if write is write_tokens:
            data["tokens"] = {"context": CONTEXT}
            ddpctl.export(nn.Embedding(10, 10), torch.zeros(2, CONTEXT).long(), folder / "m.onnx")
        else:
            model = nn.Sequential(nn.Flatten(), nn.Linear(3 * SIDE * SIDE, 10))
            ddpctl.export(model, torch.zeros(2, 3, SIDE, SIDE), folder / "m.onnx")
        spec = {
            "model": "m.onnx",
            "data": data,
            "global_batch": 256,
            "steps": 10**9,
            "output": "out",
        }
        (folder / "job.json").write_text(json.dumps(spec))
        command = [str(ROOT / "build/bin/ddp-trainer"), "run", "cpu:1", str(folder / "job.json")]
        start, ready, megabytes = time.perf_counter(), 0.0, 0.0
        with subprocess.Popen(command) as trainer:
            while not ready or time.perf_counter() < ready + 2:
                if trainer.poll() is not None:
                    raise SystemExit("the trainer failed")
                megabytes = max(megabytes, megabytes_of(trainer.pid, "RssAnon"))
                if not ready and (folder / "out/metrics.jsonl").exists():
                    ready = time.perf_counter()
                time.sleep(0.005)
            trainer.kill()
    return ready - start, megabytes


def main() -> None:
    print(f"| Data | Start-up, {SAMPLES:,} samples | 10x | Private memory | 10x |")
    print("|---|---|---|---|---|")
    for write in (write_npz, write_csv, write_images, write_tokens):
        (seconds, megabytes), (more_seconds, more_megabytes) = (
            measure(write, n) for n in (SAMPLES, 10 * SAMPLES)
        )
        kind = write.__name__.removeprefix("write_")
        times = f"{seconds:.2f} s | {more_seconds:.2f} s"
        print(f"| {kind} | {times} | {megabytes:.0f} MB | {more_megabytes:.0f} MB |")


if __name__ == "__main__":
    main()
