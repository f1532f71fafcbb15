"""`precision: bf16` on CPUs: close to PyTorch's autocast, and as exact as float32."""

import argparse
import re
from pathlib import Path
from statistics import mean

import pytest
import torch
from torch import nn

import reference
from architectures import ARCHITECTURES
from harness import slow
from reference import export_with, write_job
from small_gpt import SmallGpt

SPEC = {"optimizer": {"lr": 0.01}, "global_batch": 7, "micro_batch": 3, "steps": 1}


class Autocast(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        with torch.autocast("cpu", torch.bfloat16):
            return self.model(*inputs).float()


def job_for(folder, model, inputs, labels, exporter="old", **spec):
    export_with(exporter, model, inputs, folder / "model.onnx")
    return write_job(folder, inputs, labels, **(SPEC | spec), precision="bf16")


# With odd sizes, runs that start within a pair, and depths of several blocks.
PRODUCTS = {
    "linear": lambda: ((5, 37), nn.Linear(37, 71)),
    "deep": lambda: ((3, 1601), nn.Linear(1601, 275)),
    "wide": lambda: ((201, 3), nn.Linear(3, 1555)),
    "stem": lambda: ((3, 21, 18), nn.Conv2d(3, 33, 7, 2, 3)),
    "grouped": lambda: ((63, 6, 5), nn.Conv2d(63, 57, (2, 3), (2, 1), (3, 1), groups=3)),
    "deep_convolution": lambda: ((211, 4, 3), nn.Conv2d(211, 193, 3, padding=1)),
    "bands": lambda: ((19, 91, 90), nn.Conv2d(19, 23, 3, 1, 1)),
}


class Shifted(nn.Module):
    """Its layer needs all three of its products."""

    def __init__(self, shape, layer):
        super().__init__()
        self.shift, self.layer = nn.Parameter(torch.zeros(shape)), layer

    def forward(self, x):
        return self.layer(x + self.shift)


@pytest.mark.parametrize("name", PRODUCTS)
def test_each_product_rounds_its_operands_and_no_more(tmp_path, name):
    shape, layer = PRODUCTS[name]()
    model, x = Shifted(shape, layer), torch.randn(7, *shape)
    targets = torch.randn_like(model(x))
    spec = SPEC | {"optimizer": {"lr": 1}}
    job = job_for(tmp_path, model, [x], targets, **spec, loss="mse")
    assert (
        job.train_alone({"precision": "fp32"})["fingerprint"] + ", bf16"
        == job.train_alone()["fingerprint"]
    )
    reference.assert_step_is_close(job, model, [x], targets, spec, 0.008, reference.squared_error)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_whole_models_err_no_more_than_autocast_and_have_one_digest(tmp_path, name):
    model, inputs, labels = ARCHITECTURES[name](0.0)
    job = job_for(tmp_path, model, inputs, labels, "helper")
    exact = job.train_alone({"precision": "fp32"})["weights_digest"]
    expected = reference.weights_of(job)
    runs = [(1, {}), (2, {}), (3, {}), (3, {"strategy": "model_parallel"})]
    (digest,) = {job.train(*run)["weights_digest"] for run in runs}
    assert digest != exact

    reference.train(
        Autocast(model), inputs, labels, SPEC, torch.optim.SGD(model.parameters(), 0.01)
    )

    def error(weights):
        return sum(
            (weights[key] - each).float().square().sum() for key, each in expected.items()
        ).sqrt()

    assert error(reference.weights_of(job)) < 1.5 * error(model.state_dict())


@pytest.mark.parametrize("width", [32, slow(128)])
def test_the_loss_after_200_steps_is_that_of_autocast(tmp_path, width):
    text = torch.tensor(list(Path(argparse.__file__).read_bytes()[: 800 * 17])).view(800, 17)
    inputs, labels = [text[:, :-1].contiguous()], text[:, 1:].contiguous()
    model = SmallGpt(context=16, width=width, heads=2, layers=1)
    settings = {"lr": 0.003, "weight_decay": 0.01}
    spec = {
        "optimizer": {"type": "adamw", **settings},
        "global_batch": 8,
        "micro_batch": 4,
        "steps": 200,
    }
    job = job_for(tmp_path, model, inputs, labels, "helper", **spec)
    assert len({job.train(workers)["weights_digest"] for workers in (1, 2, 3)}) == 1
    theirs = reference.train(
        Autocast(model), inputs, labels, spec, torch.optim.AdamW(model.parameters(), **settings)
    )
    assert theirs[-1] < theirs[0] / 2
    assert mean(line["loss"] for line in job.metrics()[-10:]) == pytest.approx(
        mean(theirs[-10:]), rel=0.02
    )


def test_activations_take_about_half_the_memory(tmp_path):
    model = nn.Sequential(*(each for _ in range(9) for each in (nn.Linear(16, 16), nn.GELU())))
    x = torch.randn(7, 4096, 16)
    job = job_for(tmp_path, model, [x], torch.randint(16, (7, 4096)))

    def needs(precision):
        refusal = job.try_alone({"memory_limit": 1000, "precision": precision}).stderr
        return int(re.search(r"needs ([\d,]+) bytes", refusal)[1].replace(",", ""))

    assert needs("bf16") < 0.6 * needs("fp32")
