"""cuDNN's fused attention, in bf16: it agrees with PyTorch, and takes only what it can."""

import os
import re
from functools import partial

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import attention
import reference
from attention import DROPPED, MODELS, OTHERS, PADDED, PLAIN, SPEC, layer, padded, sdpa, small_gpt

job_for = partial(attention.job_for, precision="bf16")
# Of a parameter's gradient, in norm. bfloat16 rounds each operand by up to 0.004.
TOLERANCE = 0.03
# Their formulas are no bias, or their scores are needed elsewhere.
UNFUSED = {"filled_with_zero", "negative_scale", "capped", "over_the_queries", "after"}
UNFUSED |= {"reuses_shares", "reuses_scores"}


def assert_gradients_agree(job, model, inputs, labels):
    reference.assert_step_is_close(job, model, inputs, labels, SPEC, TOLERANCE)


def train_and_compare(job, monkeypatch, fused):
    """The stand-in can claim an older cuDNN. That changes the bits only of what was fused."""
    unfused = None
    if "DDP_STAND_IN_GPUS" in os.environ:
        with monkeypatch.context() as patch:
            patch.setenv("DDP_STAND_IN_CUDNN", "91800")
            unfused = job.train_alone(device="cuda:0")["weights_digest"]
    digest = job.train_alone(device="cuda:0")["weights_digest"]
    assert unfused is None or (digest != unfused) == fused


@pytest.mark.parametrize("name", PLAIN | OTHERS)
def test_constant_masks_and_formulas(tmp_path, gpus, monkeypatch, name):
    case = layer((PLAIN | OTHERS)[name])
    job = job_for(tmp_path, *case)
    train_and_compare(job, monkeypatch, name not in UNFUSED)
    assert_gradients_agree(job, *case)


@pytest.mark.parametrize(
    ("size", "length", "fused"),
    [(24, 2, True), (128, 67, True), (12, 10, False), (136, 10, False), (8, 1, False)],
)
def test_sizes_that_cudnn_lacks_stay_unfused(tmp_path, gpus, monkeypatch, size, length, fused):
    case = layer(sdpa(is_causal=True), size, length)
    job = job_for(tmp_path, *case)
    train_and_compare(job, monkeypatch, fused)
    assert_gradients_agree(job, *case)


@pytest.mark.parametrize("name", MODELS)
def test_whole_models_are_fused_and_agree_with_pytorch(tmp_path, gpus, monkeypatch, name):
    case = MODELS[name]()
    job = job_for(tmp_path, *case, "helper")
    train_and_compare(job, monkeypatch, True)
    assert_gradients_agree(job, *case)


@pytest.mark.parametrize("name", PADDED)
def test_masks_from_the_data(tmp_path, gpus, monkeypatch, name):
    case = padded(name)
    job = job_for(tmp_path, *case, "helper")
    train_and_compare(job, monkeypatch, name not in UNFUSED)
    assert_gradients_agree(job, *case)


@pytest.mark.parametrize("name", DROPPED)
def test_both_passes_drop_the_same_shares(tmp_path, gpus, monkeypatch, name):
    """Under the first step's draw, the loss then falls along the update as its size predicts."""
    model, *data = layer(DROPPED[name])
    job = job_for(tmp_path, model, *data, "helper")
    train_and_compare(job, monkeypatch, True)
    start, moved = model.state_dict(), reference.weights_of(job)
    start = {key: start[key] for key in moved}
    predicted = (
        sum((moved[key] - start[key]).square().sum() for key in moved) / SPEC["optimizer"]["lr"]
    )

    def loss_after(steps):
        save_file(
            {key: torch.lerp(start[key], moved[key], steps) for key in moved},
            tmp_path / "init.safetensors",
        )
        job.train_alone({"init": tmp_path / "init.safetensors"}, "cuda:0")
        return job.metrics()[0]["loss"]

    assert (loss_after(-20) - loss_after(20)) / 40 == pytest.approx(float(predicted), rel=0.04)


class Ones(nn.Module):
    """Equal shares of values that are all 1, so each result is the part that dropout kept."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(8))

    def forward(self, x):
        return sdpa(dropout_p=0.3)(x * self.scale, x * self.scale, x + self.scale)


def test_dropout_keeps_its_share_and_draws_anew(tmp_path, gpus, monkeypatch):
    keys, zeros = 32, torch.zeros(6, 8, 32, 8)
    job = job_for(tmp_path, Ones(), [zeros], zeros + 1, "helper", loss="mse")
    train_and_compare(job, monkeypatch, True)
    job.train_alone({"steps": 3, "optimizer.lr": 1e-9}, "cuda:0")
    losses = [line["loss"] for line in job.metrics()]
    assert losses == pytest.approx([0.3 / 0.7 / keys] * 3, rel=0.15)
    assert len({round(each, 6) for each in losses}) == 3


def test_memory_grows_in_proportion_to_the_context(tmp_path, stand_in):
    def needs(length, precision):
        job = job_for(tmp_path, *layer(PLAIN["causal"], length=length))
        refusal = job.try_alone({"precision": precision, "memory_limit": 1000}, "cuda:0").stderr
        return int(re.search(r"needs ([\d,]+) bytes", refusal)[1].replace(",", ""))

    assert needs(512, "bf16") < 2.05 * needs(256, "bf16")
    assert needs(512, "tf32") > 3 * needs(256, "tf32")


@pytest.mark.parametrize(
    "make", [small_gpt, lambda: layer(DROPPED["causal"])], ids=["gpt", "dropout"]
)
def test_one_digest_on_any_number_of_gpus(tmp_path, gpus, make):
    job = job_for(tmp_path, *make(), "helper")
    settings = {"device": "cuda", "steps": 3, "micro_batch": 2}
    results = [job.train(ranks, settings) for ranks in range(1, gpus + 1)]
    results.append(job.train(gpus, settings | {"strategy": "model_parallel"}))
    assert len({each["weights_digest"] for each in results}) == 1
