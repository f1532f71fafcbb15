"""cuDNN's fused attention, in bf16: it agrees with PyTorch, and takes only what it can."""

import os
import re
from functools import partial

import pytest
from torch.nn import functional

import attention
import reference
from attention import MODELS, OTHERS, PLAIN, SPEC, later, layer, sdpa, small_gpt

job_for = partial(attention.job_for, precision="bf16")
# Of a parameter's gradient, in norm. bfloat16 rounds each operand by up to 0.004.
TOLERANCE = 0.03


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
def test_only_plain_and_causal_attention_is_fused(tmp_path, gpus, monkeypatch, name):
    case = layer((PLAIN | OTHERS)[name])
    job = job_for(tmp_path, *case)
    train_and_compare(job, monkeypatch, name in PLAIN)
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


def test_dropout_stays_unfused(tmp_path, stand_in, monkeypatch):
    case = layer(lambda q, k, v: functional.dropout((q @ k.mT).softmax(-1), 0.3) @ v)
    job = job_for(tmp_path, *case, "helper")
    train_and_compare(job, monkeypatch, False)


def test_a_mask_from_the_data_stays_unfused(tmp_path, gpus, monkeypatch):
    case = layer(lambda q, k, v: sdpa(attn_mask=(v[..., :1] * 0 + 1) * later() * -1e9)(q, k, v))
    job = job_for(tmp_path, *case)
    train_and_compare(job, monkeypatch, False)
    assert_gradients_agree(job, *case)


def test_a_cpu_gives_the_same_bits_whatever_the_precision(tmp_path):
    job = job_for(tmp_path, *layer(PLAIN["causal"]))
    digests = {job.train_alone({"precision": each})["weights_digest"] for each in ("bf16", "fp32")}
    assert len(digests) == 1


def test_memory_grows_in_proportion_to_the_context(tmp_path, stand_in):
    def needs(length, precision):
        job = job_for(tmp_path, *layer(PLAIN["causal"], length=length))
        refusal = job.try_alone({"precision": precision, "memory_limit": 1000}, "cuda:0").stderr
        return int(re.search(r"needs ([\d,]+) bytes", refusal)[1].replace(",", ""))

    assert needs(512, "bf16") < 2.05 * needs(256, "bf16")
    assert needs(512, "tf32") > 3 * needs(256, "tf32")


def test_one_digest_on_any_number_of_gpus(tmp_path, gpus):
    model, inputs, labels = small_gpt()
    job = job_for(tmp_path, model, inputs, labels, "helper")
    settings = {"device": "cuda", "steps": 3, "micro_batch": 2}
    results = [job.train(ranks, settings) for ranks in range(1, gpus + 1)]
    results.append(job.train(gpus, settings | {"strategy": "model_parallel"}))
    assert len({each["weights_digest"] for each in results}) == 1
