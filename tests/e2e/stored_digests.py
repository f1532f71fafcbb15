"""Short runs whose bits each numerics version stores. As a program, it adds those that are missing.

Their files are made of whole numbers, so that they are the same on every machine.
"""

import gzip
import hashlib
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import onnx
import yaml
from PIL import Image

from harness import LENET, ROOT, Job

FOLDER = ROOT / "tests/fixtures/numerics"
SEEDED = "seeded"
SAMPLES = 45
IN_BFLOAT16 = "_bf16"
CASES = ["example_lenet", *sorted(path.name.split(".")[0] for path in FOLDER.glob("*.onnx.gz"))]
CASES += [f"{name}{IN_BFLOAT16}" for name in ("bands", "gpt2", "mobilenet", "unet", "wide")]
# Without a fused multiply-add, or under emulation, each takes a minute.
LARGE = ["example_gpt", "example_resnet", "resnet"]

SGD = {"lr": 0.003, "momentum": 0.9, "weight_decay": 0.01, "nesterov": True}
SPEC = {
    "model": "model.onnx",
    "optimizer": {"type": "adamw", "lr": 0.003},
    "schedule": {"type": "cosine"},
    "clip_grad_norm": 0.5,
    # More samples than the widest vector has lanes, and then fewer than the narrowest.
    "global_batch": 22,
    "micro_batch": 19,
    "steps": 2,
    "output": "out",
}
OWN_SETTINGS = {
    "bands": {"global_batch": 2, "micro_batch": 1, "steps": 1},
    "operators": {"loss": "mse"},
    "random0": {"optimizer": SGD, "global_batch": 45, "micro_batch": 37},
    "resnet": {"optimizer": SGD, "global_batch": 13, "micro_batch": 11},
    "wide": {"schedule": {"type": "step", "every_steps": 1, "gamma": 0.7}},
    "winograd": {"loss_options": {"label_smoothing": 0.1}},
}


def draw(random, shape, count):
    if count:
        return random.randint(count, size=shape)
    return random.randint(-(2**15), 2**15, shape).astype(np.float32) / 2**15


def write_model(name, path, random):
    model = onnx.load_from_string(gzip.decompress((FOLDER / f"{name}.onnx.gz").read_bytes()))
    for tensor in model.graph.initializer:
        if tensor.doc_string == SEEDED:
            fan_in = int(np.prod(tensor.dims[1:]))
            tensor.raw_data = (
                draw(random, tensor.dims, 0) / 2 ** (fan_in.bit_length() // 2)
            ).tobytes()
    onnx.save(model, path)
    return json.loads(model.doc_string)


def example(name, folder, random):
    """Its own job file, on little data."""
    spec = yaml.safe_load((ROOT / "examples" / name / "job.yaml").read_text()) | {"steps": 2}
    for key in ("epochs", "init", "evaluation"):
        spec.pop(key, None)
    (folder / "out").mkdir()
    if name == "lenet":
        shutil.copy(LENET / "lenet.onnx", folder)
        del spec["data"]["test"]
        return spec | {"global_batch": 40}
    write_model(f"example_{name}", folder / spec["model"], random)
    if name == "gpt":
        draw(random, 26_000, 256).astype(np.uint8).tofile(folder / "out/text.bin")
        return spec | {"global_batch": 1}
    for number in range(6):
        path = folder / f"out/images/{number % 2}/{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = draw(random, (70 + 20 * number, 150, 3), 256)
        Image.fromarray(pixels.astype(np.uint8)).save(path)
    return spec | {"global_batch": 3, "micro_batch": 3}


def job_for(name, folder):
    random = np.random.RandomState(0)  # NumPy promises never to change this generator.
    if name.startswith("example_"):
        return Job.write(folder, example(name.removeprefix("example_"), folder, random))
    form = write_model(name, folder / "model.onnx", random)
    files = []
    for shape, count in form["inputs"] + [form["labels"]] * bool(form["labels"]):
        files.append(f"{len(files)}.npy")
        np.save(folder / files[-1], draw(random, (SAMPLES, *shape), count))
    spec = SPEC | {"data": {"train": {"inputs": files[:-1], "labels": files[-1]}}}
    return Job.write(
        folder, spec | ({} if form["labels"] else {"loss": "model"}) | OWN_SETTINGS.get(name, {})
    )


def compute(name, folder, **options):
    """The numerics version, and a digest of the weights and of all losses."""
    job = job_for(name.removesuffix(IN_BFLOAT16), folder)
    result = job.train_alone({"precision": "bf16"} if name.endswith(IN_BFLOAT16) else {}, **options)
    assert "failed probe" not in result["fingerprint"], (
        "kProbeDigest is out of date: " + result["fingerprint"]
    )
    figures = json.dumps([job.metrics(), result.get("validation", {}).get("loss")], sort_keys=True)
    digest = f"{result['weights_digest']} {hashlib.sha256(figures.encode()).hexdigest()[:8]}"
    return result["numerics_version"], digest


def file_of(version):
    return FOLDER / f"digests-{version}.json"


def stored(version):
    return json.loads(file_of(version).read_text()) if file_of(version).exists() else {}


if __name__ == "__main__":
    for case in CASES:
        with tempfile.TemporaryDirectory() as scratch:
            version, digest = compute(case, Path(scratch))
        digests = {case: digest} | stored(version)
        if digests[case] != digest:
            raise SystemExit(
                f"{case} has other bits than numerics {version} stored. Raise the version."
            )
        file_of(version).write_text(json.dumps(digests, indent=2, sort_keys=True) + "\n")
