"""What the model gets from each kind of file, judged by NumPy, Pillow and torchvision."""

import gzip
import pickle
import random
import struct
import zlib
from itertools import pairwise, product

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision import datasets, transforms

from harness import Job, wait_for
from reference import export_with, weights_of


class Echo(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1))

    def forward(self, x):
        return x.flatten(1) * self.weight


class Imprint(nn.Module):
    """One step on one sample, at a rate of 1, leaves the sample and its labels in the weights."""

    def __init__(self, *shapes):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(shape) for shape in shapes)

    def forward(self, *inputs):
        return -sum((x * weight).sum() for x, weight in zip(inputs, self.weights, strict=True))


def echo_job(folder, shape, train, **data):
    export_with("old", Echo(), [torch.zeros(2, *shape)], folder / "model.onnx")
    spec = {"model": "model.onnx", "data": {"train": train, **data}, "optimizer": {"lr": 0}}
    return Job.write(folder, spec | {"global_batch": 3, "steps": 1, "output": "out"})


def seen(job, *inputs):
    lines = job.use("predict", *inputs, "--raw")
    return np.array([line["outputs"][0]["values"] for line in lines], np.float32)


def noise(shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


@pytest.fixture
def arrays(tmp_path):
    np.savez(tmp_path / "data.npz", x=noise((5, 2, 3, 4)), y=np.arange(5))
    return echo_job(tmp_path, (2, 3, 4), {"inputs": "data.npz"})


def test_every_usual_dtype_byte_order_and_memory_order(arrays, tmp_path):
    arrays.train_alone()
    values = noise((5, 2, 3, 4)).astype(int) % 100 - 30
    for code in [
        "?",
        "u1",
        "i1",
        *(
            order + kind
            for order in "<>"
            for kind in ("u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8")
        ),
    ]:
        stored = (abs(values) if "u" in code else values).astype(code)
        expected = stored.reshape(5, -1).astype(np.float32) / (255 if code == "u1" else 1)
        np.save(tmp_path / "c.npy", stored)
        np.savez_compressed(tmp_path / "f.npz", other=values, images=np.asfortranarray(stored))
        for name in ("c.npy", "f.npz"):
            np.testing.assert_array_equal(seen(arrays, tmp_path / name), expected, code)
    np.savez(tmp_path / "last.npz", a=values, b=values.transpose(0, 2, 3, 1).copy())
    np.testing.assert_array_equal(seen(arrays, f"{tmp_path}/last.npz#b"), values.reshape(5, -1))
    assert "Say which, as in last.npz#a" in arrays.refusal(
        {"data.train.inputs": tmp_path / "last.npz"}
    )


def test_arrays_that_are_refused(arrays, tmp_path):
    def refusal(name):
        return arrays.refusal(
            {"data.train.inputs": tmp_path / name, "data.train.labels": tmp_path / "data.npz"}
        )

    np.save(tmp_path / "objects.npy", np.array([{}, []], object))
    (tmp_path / "batch").write_bytes(pickle.dumps([1]))
    torch.save(torch.ones(3), tmp_path / "tensor.pt")
    for name in ("objects.npy", "batch", "tensor.pt"):
        assert "refused because loading" in refusal(name)
    np.save(tmp_path / "nan.npy", np.where(np.arange(120) == 50, np.nan, 1).reshape(5, 24))
    assert "nan.npy: sample 2 holds what is not a finite number" in refusal("nan.npy")
    np.save(tmp_path / "text.npy", np.array(["a", "b"]))
    assert "holds no plain numbers" in refusal("text.npy")
    with (tmp_path / "huge.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": (2**40, 2**40)}
        )
    assert "huge.npy is truncated" in refusal("huge.npy")


def test_npz_arrays_go_to_the_inputs_of_their_names(tmp_path):
    first, second = np.float32([[1, 2]]), np.float32([[3, 4, 5]])
    export_with(
        "old", Imprint(2, 3), [torch.zeros(2, 2), torch.zeros(2, 3)], tmp_path / "model.onnx"
    )
    np.savez(tmp_path / "data.npz", x1=second, x0=first)
    spec = {
        "model": "model.onnx",
        "data": {"train": {"inputs": "data.npz"}},
        "loss": "model",
        "optimizer": {"lr": 1},
    }
    job = Job.write(tmp_path, spec | {"global_batch": 1, "steps": 1, "output": "out"})
    job.train_alone()
    assert [each.tolist() for each in weights_of(job).values()] == [[1, 2], [3, 4, 5]]
    np.savez(tmp_path / "data.npz", x0=first)
    assert 'nothing for the model\'s input "x1"' in job.refusal()


def test_csv_columns_go_by_name_and_classes_keep_theirs(tmp_path):
    (tmp_path / "a.csv").write_text("id,low,kind,high\n7,1,rose,2\n8,3,iris,4\n9,oops,iris,6\n")
    (tmp_path / "b.csv.gz").write_bytes(gzip.compress(b"high;low\n0,5;-1\n"))
    job = echo_job(tmp_path, (2,), {"inputs": "a.csv"}, csv={"labels": "kind", "ignore": ["id"]})
    assert 'a.csv:4: the column "low" holds "oops"' in job.refusal()
    assert job.train_alone({"data.on_bad_sample": "skip"})["plan"]["skipped_samples"] == 1
    assert seen(job, tmp_path / "b.csv.gz").tolist() == [[-1, 0.5]]
    assert [guess["label"] for guess in job.use("predict", tmp_path / "b.csv.gz")[0]["top"]] == [
        "rose",
        "iris",
    ]


def test_a_misspelt_class_is_shown_among_the_others(tmp_path):
    (tmp_path / "a.csv").write_text("a,b,label\n1,2,cat\n3,4,dog\n5,6,Cat\n")
    refusal = echo_job(tmp_path, (2,), {"inputs": "a.csv"}).refusal()
    assert "a.csv has 3 classes, but the model has 2" in refusal
    assert '"Cat", "cat", "dog"' in refusal


@pytest.mark.parametrize("label_bytes", [1, 2], ids=["cifar10", "cifar100"])
def test_cifar_parts_are_joined(tmp_path, label_bytes):
    records = noise((7, label_bytes + 3072))
    records[:4].tofile(tmp_path / "data_batch_1.bin")
    records[4:].tofile(tmp_path / "data_batch_2.bin")
    files = {"inputs": ["data_batch_1.bin", "data_batch_2.bin"]}
    job = echo_job(tmp_path, (3, 32, 32), files, test=dict(files))
    pixels, labels = (
        torch.tensor(records[:, label_bytes:]) / 255,
        torch.tensor(records[:, label_bytes - 1]),
    )
    assert job.train_alone()["test_loss"] == pytest.approx(
        nn.functional.cross_entropy(pixels, labels).item()
    )
    np.testing.assert_array_equal(seen(job), pixels)


@pytest.mark.parametrize("dtype", ["uint16", "uint8", "npy"])
def test_token_windows_predict_the_next_token(tmp_path, dtype):
    model, tokens = nn.Embedding(20, 20), torch.randint(0, 20, (103,))
    export_with("old", model, [tokens[:16].view(2, 8)], tmp_path / "model.onnx")
    with (tmp_path / "tokens.bin").open("wb") as file:
        np.save(file, tokens.numpy()) if dtype == "npy" else tokens.numpy().astype(dtype).tofile(
            file
        )
    options = {"context": 8, "stride": 5} | ({} if dtype == "npy" else {"dtype": dtype})
    data = {"train": {"inputs": "tokens.bin"}, "tokens": options, "validation_split": 0.2}
    spec = {
        "model": "model.onnx",
        "data": data,
        "optimizer": {"lr": 0},
        "global_batch": 6,
        "epochs": 1,
    }
    job = Job.write(tmp_path, spec | {"output": "out"})
    result, windows = job.train_alone(), tokens.unfold(0, 9, 5)
    losses = nn.functional.cross_entropy(
        model(windows[:, :-1]).mT, windows[:, 1:], reduction="none"
    )
    # The window that overlaps the first held-back one is in neither part.
    assert result["train_loss"] == pytest.approx(losses[:14].mean().item())
    assert result["validation"]["perplexity"] == pytest.approx(
        losses[15:].mean().exp().item(), rel=1e-5
    )
    if dtype == "uint16":
        assert "Check the tokenizer and data.tokens.dtype" in job.refusal(
            {"data.tokens.dtype": "uint8", "data.train.inputs": tmp_path / "model.onnx"}
        )


def picture(height, width, seed):
    return Image.fromarray(noise((height // 3, width // 3, 3), seed)).resize(
        (width, height), Image.BICUBIC
    )


@pytest.fixture
def photos(tmp_path):
    """Every kind of image, and what else lies around in such folders."""
    kinds = {
        "cat/plain.jpg": ("RGB", {}),
        "cat/UPPER.JPEG": ("RGB", {"progressive": True}),
        "cat/grey.jpg": ("L", {}),
        "cat/print.jpg": ("CMYK", {}),
        "cat/older/really a png.jpg": ("RGB", {"format": "PNG"}),
        "dög/alpha.PNG": ("RGBA", {}),
        "dög/bits.png": ("1", {}),
        "dög/grey.png": ("LA", {}),
        "dög/palette.png": ("P", {"transparency": 3}),
        "dög/small palette.png": ("P", {"bits": 4}),
    }
    for seed, (name, (mode, options)) in enumerate(kinds.items()):
        (path := tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        picture(9 + 5 * seed, 50 - 3 * seed, seed).convert(mode).save(path, **options)
    expected = datasets.ImageFolder(tmp_path / "photos")
    for name in (
        "README.txt",
        "cat/Thumbs.db",
        "cat/._plain.jpg",
        ".ipynb_checkpoints/a.png",
        "__MACOSX/b.png",
    ):
        (path := tmp_path / "photos" / name).parent.mkdir(exist_ok=True)
        path.write_text("not an image")
    (tmp_path / "photos/cat/loop").symlink_to(".")
    return expected


CROP = transforms.CenterCrop((14, 12))
FRAMINGS = [
    ({}, 3, [transforms.Resize((14, 12))]),
    ({"resize": 17}, 3, [transforms.Resize(17), CROP]),
    ({"resize": [5, 7], "crop": [14, 12]}, 3, [transforms.Resize((5, 7)), CROP]),
    ({"crop": [14, 12]}, 3, [CROP]),
    ({"resize": [14, 12]}, 1, [transforms.Grayscale(), transforms.Resize((14, 12))]),
]


@pytest.mark.filterwarnings("ignore:Palette images")
@pytest.mark.parametrize(("framing", "channels", "steps"), FRAMINGS)
def test_an_image_folder_gives_what_torchvision_gives(tmp_path, photos, framing, channels, steps):
    job = echo_job(
        tmp_path, (channels, 14, 12), {"inputs": "photos"}, test={"inputs": "photos"}, **framing
    )
    result = job.train_alone()
    photos.transform = transforms.Compose([*steps, transforms.ToTensor()])
    pixels = torch.stack([image for image, _ in photos]).flatten(1)
    assert [line["sample"] for line in job.use("predict")] == [path for path, _ in photos.samples]
    difference = abs(seen(job) - pixels.numpy()) * 255
    assert difference.max() < 1.01
    assert difference.mean() < 0.1
    loss = nn.functional.cross_entropy(pixels, torch.tensor(photos.targets))
    assert result["test_loss"] == pytest.approx(loss.item(), rel=1e-3)


@pytest.mark.parametrize("crop", [(1, 1), (2, 3), (9, 16), (20, 33)])
def test_a_crop_of_a_jpeg_has_the_pixels_of_the_whole(tmp_path, crop):
    """Only the crop is decoded, wherever its edges lie among the blocks."""
    (folder := tmp_path / "photos/all").mkdir(parents=True)
    for width, subsampling, progressive in product(range(34, 100), range(3), (False, True)):
        Image.fromarray(noise((width // 2 + 5, width, 3), width)).save(
            folder / f"{width}-{subsampling}-{progressive}.jpg",
            subsampling=subsampling,
            progressive=progressive,
        )
    files = {"inputs": "photos"}
    job = echo_job(tmp_path, (3, *crop), files, test=files, crop=list(crop))
    job.train_alone()
    steps = transforms.Compose([transforms.CenterCrop(crop), transforms.PILToTensor()])
    pixels = torch.stack([image for image, _ in datasets.ImageFolder(folder.parent, steps)])
    np.testing.assert_array_equal((seen(job) * 255).round(), pixels.flatten(1))


def test_a_broken_image_is_named_or_skipped_exactly(tmp_path, photos):
    job = echo_job(
        tmp_path,
        (3, 8, 8),
        {"inputs": "photos"},
        resize=10,
        augment={"random_crop": True, "flip": True},
    )
    settings = {"optimizer.lr": 0.1, "steps": 8, "micro_batch": 1}
    expected = job.train_alone(settings)["weights_digest"]
    sound = (tmp_path / "photos/cat/plain.jpg").read_bytes()
    (tmp_path / "photos/cat/cut.jpg").write_bytes(sound[:-40])
    assert "cat/cut.jpg cannot be read: Premature end of JPEG file" in job.refusal()
    (tmp_path / "photos/cat/cut.jpg").write_bytes(b"")
    header = b"IHDR" + struct.pack(">IIBBBBB", 900_000, 900_000, 8, 2, 0, 0, 0)
    bomb = (
        b"\x89PNG\r\n\x1a\n\0\0\0\r"
        + header
        + struct.pack(">I", zlib.crc32(header))
        + b"\0\0\0\0IDAT"
    )
    (tmp_path / "photos/cat/bomb.png").write_bytes(bomb)
    assert "pixels; the limit is 100,000,000" in job.refusal()
    for workers in (1, 3):
        done = job.run(workers, settings | {"data.on_bad_sample": "skip"})
        assert "warning: data.train: skipped 2 bad samples" in done.stdout
        assert job.result()["weights_digest"] == expected


def test_damaged_images_never_crash_the_reader(tmp_path, photos):
    pick, sound = random.Random(0), [path for path, _ in photos.samples]
    for number in range(1500):
        content = bytearray((tmp_path / pick.choice(sound)).read_bytes())
        for _ in range(pick.randint(1, 4)):
            content[pick.randrange(len(content))] = pick.choice([0, 1, 8, 255, pick.randrange(256)])
        (tmp_path / f"photos/cat/{number}.png").write_bytes(content)
    job = echo_job(tmp_path, (3, 8, 8), {"inputs": "photos"}, on_bad_sample="skip")
    plan = job.train_alone({"epochs": 1})["plan"]
    assert plan["skipped_samples"] + plan["train_samples"] == 1510
    assert min(plan["skipped_samples"], plan["train_samples"]) > 100


def test_augmentation_moves_an_image_and_its_mask_together(tmp_path):
    image = np.arange(1, 31, dtype=np.float32).reshape(1, 1, 5, 6)
    np.savez(tmp_path / "data.npz", x=image, y=image[0].astype(np.int64))
    export_with(
        "old",
        Imprint((1, 5, 6), (5, 6)),
        [torch.zeros(2, 1, 5, 6), torch.zeros(2, 5, 6)],
        tmp_path / "model.onnx",
    )
    data = {"train": {"inputs": "data.npz"}, "augment": {"padding": 1, "flip": True}}
    spec = {
        "model": "model.onnx",
        "data": data,
        "loss": "model",
        "optimizer": {"lr": 1},
        "global_batch": 1,
    }
    job = Job.write(tmp_path, spec | {"steps": 1, "output": "out"})
    padded = np.pad(image[0, 0], 1)
    crops = [
        padded[i : i + 5, j : j + 6][:, ::way].tolist()
        for i in range(3)
        for j in range(3)
        for way in (1, -1)
    ]

    def imprint(**settings):
        job.train_alone(settings)
        picture, mask = weights_of(job).values()
        assert picture[0].equal(mask)
        return mask

    assert len({crops.index(imprint(seed=seed).tolist()) for seed in range(110)}) == len(crops)
    epochs = [imprint(steps=steps) for steps in range(1, 7)]
    assert len({crops.index((b - a).tolist()) for a, b in pairwise(epochs)}) > 1


def test_workers_that_see_other_images_are_refused(tmp_path, photos, cluster):
    job = echo_job(tmp_path, (3, 8, 8), {"inputs": "photos"})
    cluster.start_workers("a")
    job_id = cluster.submit(job, {"steps": 10**9, "workers": "{min: 1, max: 2}"})
    cluster.await_progress(job_id)
    picture(9, 9, 77).save(tmp_path / "photos/cat/added.png")
    cluster.start_workers("b")
    wait_for(
        lambda: "other model or data" in cluster.run("logs", job_id).stdout,
        "the fingerprints to be compared",
    )
    assert cluster.ask("status", job_id)["plan"]["workers"] == 1
