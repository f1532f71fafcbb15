"""Operators and their gradients, judged by PyTorch."""

import re

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from harness import summary
from models import MODELS, Flattening, classifier
from oracle import assert_matches, prepare


@pytest.mark.parametrize("name", MODELS)
def test_model_matches_pytorch_and_is_exact(tmp_path, name):
    model, shape = MODELS[name]()
    job, losses = prepare(tmp_path, model, shape)
    expected = summary(job.train(1, flags=["--threads", 2]))
    assert_matches(job, model, losses)
    assert summary(job.train(3)) == expected


@pytest.mark.parametrize("isa", ["AVX-512", "AVX2", "SSE4", "NEON", "scalar"])
@pytest.mark.parametrize("name", ["branching", "wide", "winograd", "random0"])
def test_instruction_set_matches_pytorch(tmp_path, name, isa):
    model, shape = MODELS[name]()
    job, losses = prepare(tmp_path, model, shape)
    done = job.run(env={"DDP_CPU_ISA": isa})
    if "which this processor lacks" in done.stderr:
        pytest.skip(f"this processor lacks {isa}")
    assert f"CPU ({isa}," in done.stdout, done.stderr
    assert_matches(job, model, losses)


def test_a_profile_counts_pytorchs_flops_and_changes_no_bit(tmp_path):
    model, shape = MODELS["winograd"]()
    job, _ = prepare(tmp_path, model, shape)
    plain = job.train()
    done = job.run(flags=["--profile"])
    result = job.result()
    assert not plain.get("profile")
    assert summary(result) == summary(plain)
    assert re.search(r"Winograd conv weight gradient +[\d.]+", done.stdout)
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, *shape)).sum().backward()
    flops = sum(kernel.get("flops", 0) for kernel in result["profile"])
    assert flops == pytest.approx(counter.get_total_flops() * result["samples"])


FLATTENINGS = {
    "view_any_batch": lambda x: x.view(-1, 256),
    "view_own_batch": lambda x: x.view(x.size(0), -1),
    "flatten": lambda x: torch.flatten(x, 1),
}


@pytest.mark.parametrize("dynamic", [False, True], ids=["baked_batch", "dynamic_batch"])
@pytest.mark.parametrize("dynamo", [False, True], ids=["old_exporter", "new_exporter"])
@pytest.mark.parametrize("flatten", FLATTENINGS)
def test_every_way_of_flattening_and_exporting(tmp_path, flatten, dynamo, dynamic):
    model = Flattening(FLATTENINGS[flatten])
    job, losses = prepare(tmp_path, model, (1, 10, 10), dynamo=dynamo, dynamic=dynamic)
    job.train()
    assert_matches(job, model, losses)


@pytest.mark.parametrize(
    "sgd", [{"lr": 0.1}, {"lr": 0.05, "momentum": 0.8, "weight_decay": 0.1, "nesterov": True}]
)
def test_sgd_options_on_float_data(tmp_path, sgd):
    model, shape = MODELS["mlp"]()
    job, losses = prepare(tmp_path, model, shape, sgd, floats=True)
    job.train()
    assert_matches(job, model, losses)


@pytest.mark.parametrize("width", [13, 4000])
def test_linear_layer_that_arrives_as_a_transposed_matmul(tmp_path, width):
    model, shape = classifier((7,), nn.Linear(7, 40), nn.ReLU(), nn.Linear(40, width, bias=False))
    job, _ = prepare(tmp_path, model, shape)
    job.train()
    ours = load_file(job.output / "model.safetensors")
    (renamed,) = set(ours) - set(model.state_dict())
    torch.testing.assert_close(ours[renamed].T, model[2].weight.data, rtol=0, atol=2e-5)
    torch.testing.assert_close(ours["0.weight"], model[0].weight.data, rtol=0, atol=2e-5)
