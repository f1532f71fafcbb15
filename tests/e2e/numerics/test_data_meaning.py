"""Data and losses that could be taken in two ways get the right one, or a message."""

import json
import re
import tracemalloc

import datasets
import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import ddpctl
import reference
from harness import Job
from patterns import Block
from reference import export_with, weights_of, write_job

SPEC = {"optimizer": {"lr": 0.1}, "global_batch": 4, "micro_batch": 4, "steps": 2}


def job_for(folder, model, example, train, data=None, **spec):
    export_with("old", model, example, folder / "model.onnx")
    data = {"train": train, **(data or {})}
    return Job.write(folder, {"model": "model.onnx", "data": data, "output": "out"} | SPEC | spec)


def echo(folder, example, train, **data):
    """`predict --raw` then shows the inputs, as the model gets them."""
    model = Block(
        lambda s, *inputs: torch.cat([x.flatten(1) for x in inputs], 1) * s.weight,
        weight=nn.Parameter(torch.ones(1)),
    )
    return job_for(folder, model, example, train, data, optimizer={"lr": 0}, shuffle=False)


def seen(job, *inputs):
    job.train_alone()
    lines = job.use("predict", *inputs, "--raw")
    return torch.tensor([line["outputs"][0]["values"] for line in lines])


def assert_trains_on(job, model, inputs, labels, settings=None, loss=reference.cross_entropy):
    assert job.train_alone({"shuffle": False} | (settings or {}))["plan"]["warnings"] == []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    reference.assert_agrees(
        job, model, reference.train(model, inputs, labels, SPEC, optimizer, loss)
    )


def test_every_image_of_bytes_is_scaled_but_a_mask_is_not(tmp_path):
    a, b = torch.randint(256, (2, 8, 2, 3), dtype=torch.uint8)
    mask = torch.randint(2, (8, 2, 3), dtype=torch.uint8)
    np.savez(tmp_path / "d.npz", x0=a, x1=b, x2=mask, y=np.zeros(8))
    normalize = {"mean": [0.1, 0.2], "std": 0.5}
    job = echo(tmp_path, [torch.zeros(2, 2, 3)] * 3, {"inputs": "d.npz"}, normalize=normalize)
    pair = [(x / 255 - torch.tensor([[0.1], [0.2]])) / 0.5 for x in (a, b)]
    expected = torch.cat([x.flatten(1) for x in (*pair, mask)], 1)
    torch.testing.assert_close(seen(job, tmp_path / "d.npz"), expected)


def language_model(vocabulary=20):
    return nn.Sequential(nn.Embedding(vocabulary, 4), nn.Linear(4, vocabulary))


def test_labels_that_copy_the_tokens_are_shifted_on_request(tmp_path):
    model, tokens = language_model(), torch.randint(20, (8, 6))
    labels = tokens.masked_fill(tokens == 3, -100)
    np.savez(tmp_path / "d.npz", input_ids=tokens, labels=labels)
    job = job_for(tmp_path, model, [tokens], {"inputs": "d.npz"})
    assert "Set loss_options.shift_labels: true" in job.refusal()
    job.train_alone({"loss_options.shift_labels": False})
    shifted = functional.pad(labels[:, 1:], (0, 1), value=-100)
    assert_trains_on(job, model, [tokens], shifted, {"loss_options.shift_labels": True})


def test_tokens_are_not_shifted_twice_for_a_model_that_shifts(tmp_path):
    class Shifting(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = language_model()

        def forward(self, input_ids, labels):
            return functional.cross_entropy(self.inner(input_ids)[:, :-1].mT, labels[:, 1:])

    model, tokens = Shifting(), torch.randint(20, (25,))
    np.save(tmp_path / "t.npy", tokens)
    windows = tokens[:24].view(4, 6)
    ddpctl.export(model, (windows, windows), tmp_path / "model.onnx")
    data = {"train": {"inputs": "t.npy"}, "tokens": {"context": 6}}
    job = Job.write(tmp_path, {"model": "model.onnx", "data": data, "loss": "model"} | SPEC)
    assert "shift their labels again" in job.train_alone()["plan"]["warnings"][0]
    assert job.train_alone({"loss_options.shift_labels": False})["plan"]["warnings"] == []
    assert job.metrics()[0]["loss"] == pytest.approx(model(windows, windows).item())


@pytest.mark.parametrize(
    ("content", "tokens", "message"),
    [
        (b'{"text": "a line"}\n' * 8, True, "JSON text"),
        (b'{"a": 1, "label": 2}\n' * 8, False, "JSON text"),
        ("Ein schöner Text.\n".encode() * 8, True, "is text, not uint16"),
        ("Some text.\n".encode("utf-16") * 8, True, "is text, not uint16"),
        (b"PAR1" + bytes(60), True, "Parquet"),
        (b"PAR1" + bytes(60), False, "Parquet"),
        (b"\x89HDF\r\n" + bytes(60), False, "HDF5"),
    ],
)
def test_other_formats_point_to_prepare(tmp_path, content, tokens, message):
    (tmp_path / "data").write_bytes(content)
    data = {"tokens": {"context": 4}} if tokens else {}
    job = job_for(tmp_path, language_model(), [torch.zeros(2, 4).long()], {"inputs": "data"}, data)
    assert message in (said := job.refusal())
    assert "ddpctl.prepare" in said


@pytest.mark.parametrize(
    ("text", "outcome"),
    [
        ("a;b;label\n1,5;3.250;0\n", r'"3.250" at .*t.csv:2 may count thousands'),
        ("a;b;label\n1,250;7;0\n2;0.5;1\n", r'"1,250" at .*t.csv:2 may count thousands'),
        ("Title,,\n,,\na,b,label\n1,2,0\n", 'Its columns are "Title", "", ""'),
        ("a,b,c,label\n1,2,3,0\n", 'The input columns are "a", "b", "c"'),
        ("a;b;label\n1,5;3,250;0\n", [1.5, 3.25]),
        ("a;b;label\n1.5;3.250;0\n", [1.5, 3.25]),
        ("a;b;label\n1,5;0.250;0\n", [1.5, 0.25]),
    ],
)
def test_csv_cells_and_columns(tmp_path, text, outcome):
    (tmp_path / "t.csv").write_text(text)
    job = echo(tmp_path, [torch.zeros(2, 2)], {"inputs": "t.csv"})
    if isinstance(outcome, list):
        assert seen(job, tmp_path / "t.csv").tolist() == [outcome]
    else:
        assert re.search(outcome, job.refusal())


def test_names_that_are_not_utf8_train_and_evaluate(tmp_path):
    (tmp_path / "t.csv").write_text("Länge,Lünge,label\n1,0,süß\n0,1,säß\n", "cp1252")
    (tmp_path / "u.csv").write_text("Lünge,Länge,label\n1,0,säß\n", "cp1252")
    job = echo(tmp_path, [torch.zeros(2, 2)], {"inputs": "t.csv"})
    assert seen(job, tmp_path / "u.csv").tolist() == [[0, 1]]
    assert job.use("evaluate", tmp_path / "t.csv")["accuracy"] == 0


def test_large_integers_in_a_csv_file_stay_exact(tmp_path):
    ids = torch.randint(2**62, (8, 1))
    (tmp_path / "t.csv").write_text(
        "id,y\n" + "".join(f"{n},{n % 3}\n" for n in ids[:, 0].tolist())
    )
    model = Block(lambda s, x: s.table(x[:, 0] % 11), table=nn.Embedding(11, 3))
    assert_trains_on(
        job_for(tmp_path, model, [ids], {"inputs": "t.csv"}), model, [ids], ids[:, 0] % 3
    )


def save_images(folder, names, ending="png", **options):
    pixels = np.random.default_rng(0).integers(0, 256, (len(names), 6, 5, 3), np.uint8)
    for name, each in zip(names, pixels, strict=True):
        (folder / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(each).save(folder / name / f"0.{ending}", **options)
    return [np.asarray(Image.open(folder / name / f"0.{ending}")) for name in names]


def test_splits_are_not_classes(tmp_path):
    save_images(tmp_path, ["all/train/cat", "all/val/cat", "some/train", "some/tram", "some/bus"])
    job = echo(tmp_path, [torch.zeros(2, 3, 6, 5)], {"inputs": "all"})
    assert 'subfolders "train", "val", which look like splits' in job.refusal()
    job.train_alone({"data.train.inputs": tmp_path / "some"})


@pytest.mark.parametrize("lossless", [True, False])
def test_webp_folders_in_shards_for_a_model_with_channels_last(tmp_path, lossless):
    images = save_images(tmp_path, ["p1/b", "p2/a"], "webp", lossless=lossless)
    mean = [0.1, 0.2, 0.3]
    job = echo(tmp_path, [torch.zeros(2, 6, 5, 3)], {"inputs": "p?"}, normalize={"mean": mean})
    expected = torch.tensor(np.stack(images)) / 255 - torch.tensor(mean)
    torch.testing.assert_close(seen(job, tmp_path / "p?"), expected.flatten(1))
    first_loss = functional.cross_entropy(expected.flatten(1), torch.tensor([1, 0]))
    assert job.metrics()[0]["loss"] == pytest.approx(first_loss.item())


def test_a_flip_mirrors_columns_with_channels_last(tmp_path):
    image = torch.rand(1, 4, 4, 3)
    model = Block(lambda s, x: x + s.weight, weight=nn.Parameter(torch.zeros(4, 4, 3)))
    export_with("old", model, [image.repeat(2, 1, 1, 1)], tmp_path / "model.onnx")
    spec = {"loss": "mse", "optimizer": {"lr": 24}, "global_batch": 1, "steps": 1}
    job = write_job(tmp_path, [image], image * 2, data={"augment": {"flip": True}}, **spec)
    mirrored = set()
    for seed in range(6):
        job.train_alone({"seed": seed})
        learned = weights_of(job)["weight"]
        mirrored.add(flipped := not learned.allclose(image[0]))
        torch.testing.assert_close(learned, image[0].flip(1) if flipped else image[0])
    assert mirrored == {False, True}


def test_the_class_axis_is_asked_for_when_two_fit(tmp_path):
    model, x, y = nn.Conv1d(2, 5, 1), torch.randn(8, 2, 5), torch.randint(5, (8, 5))
    export_with("old", model, [x], tmp_path / "model.onnx")
    job = write_job(tmp_path, [x], y, **SPEC)
    assert "Set loss_options.class_axis" in job.refusal()

    def loss(logits, labels):
        return reference.cross_entropy(logits.mT, labels)

    assert_trains_on(job, model, [x], y, {"loss_options.class_axis": 1}, loss)
    export_with("old", nn.Linear(2, 5), [x.mT], tmp_path / "model.onnx")
    (warning,) = write_job(tmp_path, [x.mT], y, **SPEC).train_alone()["plan"]["warnings"]
    assert "Axis 2 is taken" in warning


@pytest.mark.parametrize(
    ("last", "loss", "labels"),
    [(nn.Softmax(1), "cross_entropy", (8,)), (nn.Sigmoid(), "binary_cross_entropy", (8, 2))],
)
def test_a_second_softmax_or_sigmoid_gets_a_warning(tmp_path, last, loss, labels):
    x = torch.randn(8, 2)
    export_with("old", nn.Sequential(nn.Linear(2, 2), last), [x], tmp_path / "model.onnx")
    job = write_job(tmp_path, [x], torch.randint(2, labels), loss=loss, **SPEC)
    assert "applies a second one" in job.train_alone()["plan"]["warnings"][0]


@pytest.mark.parametrize(
    ("loss", "changes"),
    [
        (lambda h: h.square().mean(), False),
        (lambda h: h.square().sum(), True),
        (lambda h: (h @ h.T).logsumexp(1).mean(), True),
        (lambda h: h.relu().sum() / (h > 0).sum(), True),
    ],
    ids=["mean", "sum", "contrastive", "masked"],
)
def test_an_own_loss_that_micro_batches_change_gets_a_warning(tmp_path, loss, changes):
    x = torch.randn(8, 2)
    model = Block(lambda s, x: loss(s.inner(x)), inner=nn.Linear(2, 9))
    export_with("old", model, [x], tmp_path / "model.onnx")
    job = write_job(tmp_path, [x], None, loss="model", **SPEC)
    assert job.train_alone()["plan"]["warnings"] == []
    said = "".join(job.train_alone({"micro_batch": 2})["plan"]["warnings"])
    assert ("micro-batches change that loss" in said) == changes


def test_shards_give_what_one_file_gives(tmp_path):
    folder = tmp_path / "run[1]"
    folder.mkdir()
    x, y = np.random.default_rng(0).integers(0, 9, (9, 2)), np.arange(9) % 2
    np.savez(folder / "whole.npz", x=x, y=y)
    for n, rows in enumerate(np.split(np.arange(9), [2, 7])):
        np.save(folder / f"x{n}.npy", x[rows].astype(["<f4", ">i2", "<f8"][n]))
        np.save(folder / f"y{n}.npy", y[rows])
        np.savez(folder / f"part{n}.npz", x=x[rows], y=y[rows])
        lines = [
            f"{'no' if c == 0 else 'yes'},{a},{b}\n"
            for (a, b), c in zip(x[rows], y[rows], strict=True)
        ]
        (folder / f"{n}.csv").write_text("label,a,b\n" + "".join(lines))
    job = job_for(folder, nn.Linear(2, 2), [torch.zeros(2, 2)], {"inputs": "whole.npz"})
    expected = job.train_alone()["weights_digest"]

    def with_files(**files):
        spec = {"model": "model.onnx", "data": {"train": files}} | SPEC
        job.path.write_text(json.dumps(spec))
        return job

    for files in (
        {"inputs": "part*.npz"},
        {"inputs": "part?.npz#x", "labels": "part?.npz#y"},
        {"inputs": ["x0.npy", "x[12].npy"], "labels": ["y0.npy", "y1.npy", "y2.npy"]},
        {"inputs": "*.csv"},
    ):
        assert with_files(**files).train_alone()["weights_digest"] == expected
    assert with_files(inputs="x*.npy", labels="y*.npy").train()["weights_digest"] == expected
    out_of_step = with_files(inputs="x*.npy", labels=["y1.npy", "y0.npy", "y2.npy"])
    assert "x0.npy has 2 samples, but" in out_of_step.refusal()
    assert "z*.npy" in with_files(inputs="z*.npy").refusal()


def test_prepare_takes_a_pytorch_data_set(tmp_path):
    a, b, y = torch.randn(8, 2), torch.randint(5, (8,)), torch.randint(3, (8,))
    ddpctl.prepare(TensorDataset(a, b, y), tmp_path / "data")
    model = Block(lambda s, a, b: s.a(a) + s.b(b), a=nn.Linear(2, 3), b=nn.Embedding(5, 3))
    assert_trains_on(job_for(tmp_path, model, [a, b], {"inputs": "data"}), model, [a, b], y)


def test_prepare_takes_parquet_and_jsonl(tmp_path):
    rows = [{"features": [n, n / 2 if n > 3 else n], "note": "x", "label": n % 2} for n in range(8)]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "d.parquet")
    loaded = datasets.Dataset.from_parquet(
        str(tmp_path / "d.parquet"), cache_dir=tmp_path / "cache"
    )
    x, y = torch.tensor([row["features"] for row in rows]), torch.arange(8) % 2
    for name, source in (("parquet", loaded), ("jsonl", map(json.loads, map(json.dumps, rows)))):
        ddpctl.prepare(source, tmp_path / name / "d.npz")
        model = nn.Linear(2, 2)
        assert_trains_on(job_for(tmp_path / name, model, [x], {"inputs": "d.npz"}), model, [x], y)


def test_prepare_joins_tokenised_text(tmp_path):
    model, tokens = language_model(), torch.randint(20, (33,))
    rows = [
        {"input_ids": x.tolist(), "attention_mask": [1] * len(x)} for x in tokens.split([9, 0, 24])
    ]
    ddpctl.prepare(rows, tmp_path / "text.npz")
    x, y = tokens[:-1].view(8, 4), tokens[1:].view(8, 4)
    job = job_for(tmp_path, model, [x], {"inputs": "text.npz"}, {"tokens": {"context": 4}})
    assert_trains_on(job, model, [x], y)


def test_prepare_holds_one_sample_at_a_time(tmp_path):
    prepare = ddpctl.prepare
    tracemalloc.start()
    prepare(((np.full(50_000, n, np.float32), n) for n in range(200)), tmp_path / "d.npz")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e6 < 40e6 < (tmp_path / "d.npz").stat().st_size
    assert np.load(tmp_path / "d.npz")["x"][:, -1].tolist() == list(range(200))


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([], "no samples"),
        ([{"text": "a", "label": 0}], "inputs are text"),
        ([([1.0], "cat")], "labels holds names"),
        ([([1, 2], 0), ([1], 1)], r"x of sample 1 has the shape \[1\]"),
        ([{"x": 1, "y": 0}, {"x": None, "y": 1}], "x of sample 1 is no array of numbers"),
        ({"train": [], "test": []}, "train, test"),
    ],
)
def test_prepare_names_what_it_cannot_take(tmp_path, samples, message):
    with pytest.raises(ddpctl.Error, match=message):
        ddpctl.prepare(samples, tmp_path / "d.npz")
    assert not list(tmp_path.iterdir())
