"""The CPU's fused attention: it agrees with PyTorch under any mask, and never stores the scores."""

import math
import re

import pytest
import torch
from torch import nn

import reference
from attention import (
    DROPPED,
    HEADS,
    LENGTH,
    LONG,
    MODELS,
    OTHERS,
    PADDED,
    PLAIN,
    SPEC,
    by_hand,
    job_for,
    later,
    layer,
    padded,
    sdpa,
)

TOLERANCE = 2e-4  # Of a parameter's change, in norm.
STORED = {"over_the_queries", "reuses_shares", "reuses_scores"}


def train(job, **settings):
    """Returns whether all attention was fused."""
    kernels = {each["name"] for each in job.train_alone({"profile": True} | settings)["profile"]}
    assert ("attention gradient" in kernels) != ("softmax gradient" in kernels)
    return "attention gradient" in kernels


def check(folder, case, fused=True, exporter="old"):
    job = job_for(folder, *case, exporter)
    assert train(job) == fused
    reference.assert_step_is_close(job, *case, SPEC, TOLERANCE)


@pytest.mark.parametrize("name", PLAIN | OTHERS)
def test_constant_masks_and_formulas(tmp_path, name):
    check(tmp_path, layer((PLAIN | OTHERS)[name]), name not in STORED)


@pytest.mark.parametrize("name", MODELS)
def test_whole_models(tmp_path, name):
    check(tmp_path, MODELS[name](), exporter="helper")


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("size", "length"), [(1, 2), (13, LONG), (136, 49)])
def test_any_size(tmp_path, size, length, causal):
    check(tmp_path, layer(sdpa(is_causal=causal), size, length))


def test_values_of_another_size(tmp_path):
    def attend(q, k, v):
        return sdpa(is_causal=True)(q[..., :3], k[..., 2:5], v)

    check(tmp_path, layer(attend, 20, LONG))


def test_shares_that_do_not_stay_zero_reach_the_later_positions(tmp_path):
    def attend(q, k, v):
        return ((q @ k.transpose(2, 3)).masked_fill(later(), -math.inf).softmax(-1) + 0.1) @ v

    check(tmp_path, layer(attend))


@pytest.mark.parametrize("name", PADDED)
def test_masks_from_the_data(tmp_path, name):
    check(tmp_path, padded(name), exporter="helper")


def test_a_trained_bias_gets_its_gradient(tmp_path):
    model, *data = layer(by_hand(lambda scores: scores + model.bias))
    model.bias = nn.Parameter(torch.randn(HEADS, LENGTH, LENGTH))
    check(tmp_path, (model, *data), fused=False)


@pytest.mark.parametrize("name", DROPPED)
def test_dropout_drops_what_it_does_unfused(tmp_path, name):
    """The export compares the fused layer with PyTorch, under a fixed draw."""
    model, *data = layer(DROPPED[name], length=LONG)
    job = job_for(tmp_path, model, *data, "helper")
    assert train(job)
    fused = reference.weights_of(job)
    assert not train(job, strategy="auto", mix_fingerprints=True)
    for key, weights in reference.weights_of(job).items():
        change = weights - model.state_dict()[key]
        assert (weights - fused[key]).norm() <= TOLERANCE * change.norm()


def test_memory_grows_in_proportion_to_the_context(tmp_path):
    def needs(length):
        job = job_for(tmp_path, *layer(DROPPED["causal"], length=length), "helper")
        refusal = job.try_alone({"memory_limit": 1000}).stderr
        return int(re.search(r"needs ([\d,]+) bytes", refusal)[1].replace(",", ""))

    assert needs(1024) < 2.05 * needs(512)
