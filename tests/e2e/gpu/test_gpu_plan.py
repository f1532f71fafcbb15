"""`ddpctl doctor --plan`: the real cuDNN and NVRTC, for GPUs that are only described."""

import json
import re
import shutil
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from torch import nn

import ddpctl as package
from architectures import ARCHITECTURES, Logits
from harness import LENET, LIBRARY, ROOT, STAND_IN, ddpctl, quick_only
from models import MODELS
from oracle import prepare
from reference import export_with, write_job
from small_gpt import CONTEXT, SmallGpt
from works import GPU_WORKS

pytestmark = pytest.mark.skipif(not LIBRARY.exists(), reason="built without the CUDA toolkit")

GPUS = ("h100", "a100")
PRECISIONS = ("fp32", "tf32", "bf16")


def plan(path, gpu, *settings):
    done = ddpctl(
        "doctor", "--plan", path, "--gpu", gpu, "--json", *(f"--set={s}" for s in settings)
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


def assert_plans(path, *settings, gpus=("h100",)):
    """Returns the convolutions of each GPU and precision."""
    cases = list(product(gpus, PRECISIONS))
    with ThreadPoolExecutor() as pool:
        reports = list(pool.map(lambda c: plan(path, c[0], f"precision={c[1]}", *settings), cases))
    for (_, precision), report in zip(cases, reports, strict=True):
        assert report["warnings"] == []
        assert int(report["kernels"]) > 0
        for convolution in report["convolutions"]:
            assert convolution["engine"].startswith(("eng", "cuBLASLt"))
            assert convolution["problem"].endswith(precision)
    return {case: report["convolutions"] for case, report in zip(cases, reports, strict=True)}


def test_the_lenet_example():
    plans = assert_plans(LENET / "job.yaml", gpus=GPUS)
    # Two layers forward, both weights and one input backward, and the test's short micro-batch.
    assert {len(convolutions) for convolutions in plans.values()} == {7}
    assert plans["h100", "bf16"] != plans["a100", "bf16"]
    text = ddpctl("doctor", "--plan", LENET / "job.yaml").stdout
    assert text.startswith("NVIDIA H100")
    assert text.count("  engine eng") == 7
    assert "compiled at run time are hidden" in text


def test_a_steps_counts_follow_from_the_model(tmp_path):
    rows, width = 4096, 2048
    model = nn.Sequential(nn.Linear(width, width, bias=False), nn.Linear(width, width, bias=False))
    inputs, labels = torch.zeros(rows, width), torch.zeros(rows, dtype=torch.long)
    export_with("old", model, [inputs], tmp_path / "model.onnx")
    job = write_job(tmp_path, [inputs], labels, global_batch=rows, micro_batch=128, steps=1)

    def report(*settings):
        done = ddpctl("plan", job.path, "--gpu=h100", "--json", *(f"--set={s}" for s in settings))
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    small, whole = report(), report("precision=bf16", f"micro_batch={rows}")
    # Two products forward, two for the weights, and one for the second layer's input.
    assert small["step"]["flops"] == whole["step"]["flops"] == 5 * 2 * rows * width**2
    # Each product moves its two operands and its result, in at least two bytes a value.
    least = 5 * 2 * (2 * rows * width + width**2)
    assert least < whole["step"]["bytes_moved"] < 3 * least < small["step"]["bytes_moved"]
    assert 16 * int(whole["step"]["launches"]) < int(small["step"]["launches"])
    assert 3e-4 < whole["step"]["predicted_seconds"] < small["step"]["predicted_seconds"] / 5
    assert len(whole["notes"]) == 1

    text = ddpctl("plan", job.path, "--gpu=h100").stdout
    assert "is a prediction" in text
    assert "leaves the GPU's tensor cores unused" in text
    assert re.search("micro_batch is 128, .* Try 512", text)


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


@pytest.mark.matrix
def test_the_resnet_example(out):
    model = timm.create_model("resnet18", num_classes=2)
    package.export(model, torch.zeros(2, 3, 96, 96), out / "resnet18.onnx")
    for number in range(50):
        (out / f"images/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("L", (28, 28)).save(out / f"images/{number % 2}/{number}.png")
    assert_plans(shutil.copy(ROOT / "examples/resnet/job.yaml", out.parent), "init=")


def test_the_small_gpt_example(out):
    package.export(SmallGpt(), torch.zeros(2, CONTEXT, dtype=torch.long), out / "small_gpt.onnx")
    (out / "text.bin").write_bytes(bytes(CONTEXT * 300))
    assert_plans(shutil.copy(ROOT / "examples/gpt/job.yaml", out.parent))


@pytest.mark.matrix
def test_the_distilgpt2_example(out):
    """Its six layers are alike, so one has all of their kernels."""
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, use_cache=False))
    example = {"input_ids": torch.zeros(2, CONTEXT, dtype=torch.long)}
    package.export(model, example, out / "distilgpt2.onnx")
    np.zeros(CONTEXT * 400, np.uint16).tofile(out / "tokens.bin")
    assert_plans(shutil.copy(ROOT / "examples/gpt/distilgpt2.yaml", out.parent))


@pytest.mark.timeout(900)  # The export checks a whole step of GPT-2.
@pytest.mark.parametrize("name", quick_only(GPU_WORKS, "mlp"))
def test_benchmarks(tmp_path, name):
    work = GPU_WORKS[name]
    gpus = GPUS if name == "resnet50" else GPUS[:1]
    plans = assert_plans(work.write_job(tmp_path), f"micro_batch={work.batch}", gpus=gpus)
    for (_, precision), convolutions in plans.items():
        last_resorts = [each["problem"] for each in convolutions if each["last_resort"]]
        # Without tensor cores, cuDNN has nothing better for a few of the others, in any layout.
        assert [each for each in last_resorts if precision != "fp32" or "data" in each] == []


@pytest.mark.parametrize("name", quick_only(ARCHITECTURES, "unet"))
def test_architectures(tmp_path, name):
    model, inputs, labels = ARCHITECTURES[name](0.2)
    export_with("helper", model, inputs, tmp_path / "model.onnx")
    assert_plans(write_job(tmp_path, inputs, labels, global_batch=11, micro_batch=11, steps=1).path)


@pytest.mark.parametrize(
    "name", quick_only(["one_dimension", "same_padding", "branching", "random1"], "same_padding")
)
def test_odd_convolutions(tmp_path, name):
    job, _ = prepare(tmp_path, *MODELS[name]())
    assert all(assert_plans(job.path, gpus=GPUS).values())


@pytest.mark.parametrize("gpu", quick_only(GPUS, "h100"))
@pytest.mark.parametrize("kind", ["attention", "causal attention"])
def test_with_a_driver_cudnn_compiles_our_attention(tmp_path, monkeypatch, kind, gpu):
    if kind == "attention":
        model = nn.TransformerEncoderLayer(48, 2, 24, 0.0, batch_first=True)
        inputs, labels = torch.randn(3, 197, 48), torch.zeros(3, 197, dtype=torch.long)
    else:
        model = SmallGpt(layers=1)
        inputs, labels = torch.randint(9, (2, 3, CONTEXT))
    export_with("helper", model, [inputs], tmp_path / "model.onnx")
    job = write_job(tmp_path, [inputs], labels, global_batch=3, micro_batch=3, steps=1)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(STAND_IN / "driver"), prepend=":")
    problems = [each["problem"] for each in plan(job.path, gpu, "precision=bf16")["attention"]]
    assert [each.split(",")[0] for each in problems] == [kind, f"{kind} gradient"]


@pytest.mark.parametrize("gpu", quick_only(GPUS, "h100"))
@pytest.mark.parametrize("family", ["llama", "bert"])
def test_cudnn_compiles_masks_dropout_and_grouped_heads(tmp_path, monkeypatch, family, gpu):
    sizes = {"vocab_size": 53, "hidden_size": 128, "intermediate_size": 24, "use_cache": False}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 4}
    if family == "llama":
        config = transformers.LlamaConfig(**sizes, num_key_value_heads=2, attention_dropout=0.1)
        model = transformers.LlamaForCausalLM(config)
    else:
        model = transformers.BertForMaskedLM(transformers.BertConfig(**sizes))
    tokens = torch.randint(53, (3, 67))
    inputs = [tokens, (tokens > 9).long()]
    export_with("helper", Logits(model), inputs, tmp_path / "model.onnx")
    job = write_job(tmp_path, inputs, tokens.roll(1, 1), global_batch=3, micro_batch=3, steps=1)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(STAND_IN / "driver"), prepend=":")
    problems = [each["problem"] for each in plan(job.path, gpu, "precision=bf16")["attention"]]
    assert [each.split(",")[0] for each in problems] == ["attention", "attention gradient"]
    for problem in problems:
        assert re.search(r"keeping 0\.[89].*, 3x1x67x67 by", problem)
        assert ("3x2x67x32" in problem) == (family == "llama")


def test_what_cudnn_refuses_is_named(stand_in, job):
    done = ddpctl("doctor", "--plan", job.path, env={"DDP_STAND_IN_NO_ENGINES": "1"})
    assert done.returncode == 1
    assert "convolution of 11x1x28x28 by 6x1x5x5" in done.stdout
    assert "REFUSED: cuDNN has no deterministic engine" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--gpu", "h100"], "--gpu requires --plan"),
        (["--plan", LENET / "job.yaml", "--gpu", "v100"], "v100 not in {h100,a100}"),
        (["--plan", "missing.yaml"], "missing.yaml"),
        (["--plan", LENET / "job.yaml", "--set", "model=missing.onnx"], "missing.onnx"),
    ],
)
def test_bad_input(arguments, complaint):
    done = ddpctl("doctor", *arguments)
    assert done.returncode != 0
    assert complaint in done.stderr


def test_the_library_has_code_for_every_gpu_from_ampere_on():
    cache = (LIBRARY.parents[1] / "CMakeCache.txt").read_text()
    nvcc = re.search(r"^NVCC:\w+=(.*)", cache, re.MULTILINE)[1]
    known = re.findall(r"\d+", subprocess.check_output([nvcc, "--list-gpu-code"], text=True))
    wanted = {number for number in map(int, known) if number >= 80}

    content, found = LIBRARY.read_bytes(), set()
    for fatbin in re.finditer(struct.pack("<IHH", 0xBA55ED50, 1, 16), content):
        at = fatbin.end() + 8
        end = at + struct.unpack_from("<Q", content, fatbin.end())[0]
        while at < end:
            kind, header, size, architecture = struct.unpack_from("<H2xIQ12xI", content, at)
            found.add(({1: "ptx", 2: "machine code"}[kind], architecture))
            at += header + size
    assert found == {("ptx", max(wanted))} | {("machine code", number) for number in wanted}
