"""Each operator's gradient against PyTorch's, on seeded random shapes and on every back end."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as f

import reference
from harness import ddpctl
from reference import assert_agrees, export_with, squared_error, write_job

SPEC = {"loss": "mse", "optimizer": {"lr": 1}, "global_batch": 9, "micro_batch": 6, "steps": 1}


class Probe(nn.Module):
    """Adds a weight to the input, so that the gradient of the operator's input shows too."""

    def __init__(self, shape, operator):
        super().__init__()
        self.bias, self.weight = nn.Parameter(torch.randn(shape)), nn.Parameter(torch.randn(shape))
        self.operator = operator

    def forward(self, x):
        return self.apply_operator(x + self.bias)

    def apply_operator(self, x):
        if isinstance(self.operator, nn.Module):
            return self.operator(x)
        return self.operator(x, self.weight)


def unary(function):
    return lambda c, h, w: lambda x, _: function(x)


def binary(function):
    return lambda c, h, w: function


def shuffled(module):
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    return module


def flip(x):
    return x.transpose(-1, -2)


def attend(x, k):
    mask = (k[0] @ k[0].T > -1).detach()
    return f.scaled_dot_product_attention(x, x * k, x + 1, attn_mask=mask)


PLAIN = """relu relu6 gelu silu elu selu celu leaky_relu softplus softsign hardswish hardsigmoid
mish tanh sigmoid erf sin cos abs neg"""

# Each makes an operator on [batch, c, h, w], where c is even. A function also gets a weight.
OPERATORS = {
    **{name: unary(getattr(f, name, None) or getattr(torch, name)) for name in PLAIN.split()},
    "gelu_tanh": unary(lambda x: f.gelu(x, approximate="tanh")),
    "exp_log_sqrt": unary(
        lambda x: (x / 3).exp() + (x * x + 1).log() + (x * x + 1).sqrt() + (x * x + 1).rsqrt()
    ),
    "powers": binary(lambda x, k: x**2 / 9 + x**3 / 30 + (x.abs() + 1) ** k.tanh()),
    "broadcast": binary(lambda x, k: (x - k[:, :1]) * k[0] / (k[:1, :, :1] ** 2 + 1) + k[0, 0, 0]),
    "max_min_clamp": binary(
        lambda x, k: torch.maximum(x, k) + torch.minimum(x, -k) + x.clamp(k - 1, k + 1)
    ),
    "where": binary(
        lambda x, k: torch.where((x > 0) & ~(k > 1), x, k).masked_fill(x < -1, 2) + x.floor()
    ),
    "remainder": binary(lambda x, k: torch.fmod(x, k * k + 1)),
    "sums": binary(
        lambda x, k: x.sum((1, 3))[:, None, :, None] / 9 + x.mean(2, keepdim=True) * k.mean()
    ),
    "extremes": unary(lambda x: x.amax((1, 2)) + x.amin(1).amin(1) + (x / 2).prod(2).mean(1)),
    "norms": unary(lambda x: x.norm(dim=1) + x.logsumexp(1) + x.var(1)),
    "cumsum": unary(lambda x: x.cumsum(2)),
    "softmax": unary(lambda x: x.softmax(-1) + x.softmax(1) + x.log_softmax(2)),
    "reshapes": binary(lambda x, k: x.permute(0, 3, 1, 2).flatten(1) * k.transpose(0, 1).flatten()),
    "slices": unary(
        lambda x: x[:, 1:, ::2, 1:-1].sum(1) + x[:, 0, ::2, 2:] * x.flip(3)[:, -1, ::2, :-2]
    ),
    "split_concat": binary(lambda x, k: torch.cat([*x.chunk(2, 1)[::-1], x, k.expand_as(x)], 1)),
    "repeat_triu": unary(lambda x: x.repeat(1, 1, 2, 1).triu(1)),
    "index": unary(lambda x: x[:, :, [2, 0, 2]]),
    "gather": binary(lambda x, k: x.gather(2, (x > k).long() + 1)),
    "embedding": binary(
        lambda x, k: f.embedding((x[:, 0] > 0).long() + (x[:, 1] > 1).long(), k[0])
    ),
    "pads": unary(
        lambda x: sum(f.pad(x, (2, 1, 0, 2), mode) for mode in ("constant", "reflect", "replicate"))
    ),
    "pixel_shuffle": unary(lambda x: f.pixel_shuffle(torch.cat([x, x * x / 4], 1), 2)),
    "matmul": binary(lambda x, k: (x @ flip(k) @ x + flip(flip(k) @ k @ flip(x)) / 3) / 30),
    "matvec": binary(lambda x, k: x @ k[0, 0] + k[:, 0, 0] @ x[..., 0].unsqueeze(1)),
    "attention": binary(attend),
    "causal_attention": binary(
        lambda x, k: f.scaled_dot_product_attention(x, x * k, x, is_causal=True)
    ),
    "linear": lambda c, h, w: nn.Sequential(
        nn.Linear(w, 300), nn.ReLU(), nn.Linear(300, 37, bias=False)
    ),
    "prelu": lambda c, h, w: nn.PReLU(c),
    "conv": lambda c, h, w: nn.Sequential(
        nn.Conv2d(c, 45, (3, 2), (2, 1), (1, 2)), nn.ReLU(), nn.Conv2d(45, 19, 3, 1, 2, 2)
    ),
    "conv_padded_widely": lambda c, h, w: nn.Conv2d(c, 17, 2, 3, 3),
    "conv_grouped": lambda c, h, w: nn.Conv2d(c, 6, 3, groups=2),
    "conv_depthwise": lambda c, h, w: nn.Conv2d(c, c, 3, 2, 1, groups=c),
    "conv_multiplier": lambda c, h, w: nn.Conv2d(c, 2 * c, 2, groups=c),
    "conv_transposed": lambda c, h, w: nn.Sequential(
        nn.ConvTranspose2d(c, 3, 3, 2, 1, 1), nn.ConvTranspose2d(3, 20, 2, 2)
    ),
    "conv_transposed_grouped": lambda c, h, w: nn.ConvTranspose2d(
        c, 4, 2, 1, 0, 1, groups=2, dilation=2
    ),
    "conv_3d": lambda c, h, w: nn.Sequential(
        nn.Unflatten(1, (2, c // 2)),
        nn.Conv3d(2, 3, 2, (1, 2, 1), 1),
        nn.MaxPool3d(2, 1),
        nn.ConvTranspose3d(3, 2, 2, 2),
    ),
    "max_pool": lambda c, h, w: nn.MaxPool2d(3, 2, 1, ceil_mode=True),
    "average_pool": lambda c, h, w: nn.Sequential(
        nn.AvgPool2d(3, 2, 1, ceil_mode=True), nn.AvgPool2d(2, 1, 1, count_include_pad=False)
    ),
    "global_pool": lambda c, h, w: nn.AdaptiveAvgPool2d(1),
    "nearest": lambda c, h, w: nn.Upsample(scale_factor=2),
    "bilinear": lambda c, h, w: nn.Upsample(size=(9, 4), mode="bilinear"),
    "bicubic": lambda c, h, w: nn.Upsample(scale_factor=2, mode="bicubic", align_corners=True),
    "batch_norm": lambda c, h, w: nn.Sequential(
        shuffled(nn.BatchNorm2d(c, momentum=0.3)), nn.ReLU6()
    ),
    "layer_norm": lambda c, h, w: shuffled(nn.LayerNorm((h, w))),
    "group_norm": lambda c, h, w: shuffled(nn.GroupNorm(2, c)),
    "instance_norm": lambda c, h, w: shuffled(nn.InstanceNorm2d(c, affine=True)),
}

# Those that became operators of their own in later opsets.
NEWEST = {
    "rms_norm": lambda c, h, w: shuffled(nn.RMSNorm(w)),
    **{name: OPERATORS[name] for name in ("attention", "causal_attention", "group_norm", "silu")},
}


def check(folder, device, make, seed, exporter, **options):
    pick = random.Random(seed).randint
    shape = (2 * pick(1, 10), pick(4, 7), pick(4, 19))
    model, x = Probe(shape, make(*shape)), torch.randn(9, *shape)
    targets = torch.randn_like(copy.deepcopy(model)(x))
    export_with(exporter, model, [x], folder / "model.onnx", **options)
    job = write_job(folder, [x], targets, **SPEC)
    job.train_alone(device=device)
    start = {name: each.detach().clone() for name, each in model.named_parameters()}
    losses = reference.train(
        model, [x], targets, SPEC, torch.optim.SGD(model.parameters(), 1), squared_error
    )
    assert_agrees(job, model, losses)
    # At a rate of 1 the change is the gradient, so this compares that on its own scale.
    for name, ours in reference.weights_of(job).items():
        if name in start and (gradient := model.get_parameter(name).grad) is not None:
            limit = 1e-4 * gradient.abs().max().item() + 3e-7
            torch.testing.assert_close(start[name] - ours, gradient, rtol=0, atol=limit)


@pytest.mark.parametrize("name", OPERATORS)
def test_gradient(tmp_path, device, name):
    for round_number in range(3 if device.startswith("cpu") else 1):
        (folder := tmp_path / str(round_number)).mkdir()
        opset = 20 if round_number != 1 or "attention" in name or name == "repeat_triu" else 13
        check(folder, device, OPERATORS[name], f"{name}{round_number}", "old", opset_version=opset)


class BetweenProducts(nn.Module):
    """In bf16, the operator then reads and writes tensors that are stored as bfloat16."""

    def __init__(self, probe, width, out_width):
        super().__init__()
        self.probe = probe
        self.first, self.last = nn.Parameter(torch.eye(width)), nn.Parameter(torch.eye(out_width))

    def forward(self, x):
        return self.probe.apply_operator(x @ self.first) @ self.last


@pytest.mark.parametrize("name", OPERATORS)
def test_gradient_in_bfloat16(tmp_path, device, name):
    shape = (16, 5, 8)
    x = torch.randn(9, *shape).bfloat16().float()  # So that rounding it tips no comparison.
    probe = Probe(shape, OPERATORS[name](*shape))
    targets = torch.randn_like(copy.deepcopy(probe)(x))
    model = BetweenProducts(probe, shape[-1], targets.shape[-1])
    export_with("old", model, [x], tmp_path / "model.onnx", opset_version=20)
    job = write_job(tmp_path, [x], targets, **SPEC, precision="bf16")
    job.train_alone(device=device)
    reference.assert_step_is_close(job, model, [x], targets, SPEC, 0.06, squared_error)


@pytest.mark.parametrize("isa", ["AVX-512", "SSE4", "NEON", "scalar"])
def test_gradients_on_other_instruction_sets(tmp_path, monkeypatch, isa):
    monkeypatch.setenv("DDP_CPU_ISA", isa)
    if "which this processor lacks" in ddpctl("doctor").stderr:
        pytest.skip(f"this processor lacks {isa}")
    for name, make in OPERATORS.items():
        (tmp_path / name).mkdir()
        check(tmp_path / name, "cpu:1", make, name, "old", opset_version=20)


@pytest.mark.parametrize("name", NEWEST)
def test_gradient_in_the_newest_opset(tmp_path, name):
    check(tmp_path, "cpu:1", NEWEST[name], name, "new", opset_version=24)


class Masked(nn.Module):
    """The gradient of its loss is the mask, summed over the batch."""

    def __init__(self, dropout):
        super().__init__()
        self.weight, self.dropout = nn.Parameter(torch.zeros(200, 50)), dropout

    def forward(self, x):
        return (self.dropout(x + self.weight)).sum() / len(x)


@pytest.mark.parametrize(
    "dropout", [nn.Dropout(0.25), nn.Dropout1d(0.25)], ids=["elements", "channels"]
)
def test_dropout_draws_anew_for_each_seed_step_and_micro_batch(tmp_path, device, dropout):
    x = torch.ones(2, 200, 50)
    export_with("helper", Masked(dropout), [x], tmp_path / "model.onnx")
    job = write_job(
        tmp_path,
        [x],
        None,
        loss="model",
        optimizer={"lr": 0.75},
        micro_batch=1,
        data={"test": {"inputs": "x0.npy"}},
    )

    def draws(**settings):
        job.train_alone({"global_batch": 1, "steps": 1, **settings}, device)
        return -reference.weights_of(job)["weight"] * settings.get("global_batch", 1)

    first = draws()
    assert first.unique().tolist() == pytest.approx([0, 1])
    spread = 0.02 if isinstance(dropout, nn.Dropout) else 0.12
    assert first.mean().item() == pytest.approx(0.75, abs=spread)
    # The forward pass saw the same mask, and evaluation sees none.
    assert job.metrics()[0]["loss"] == pytest.approx(first.sum().item() / 0.75, rel=1e-4)
    assert job.result()["test_loss"] == pytest.approx((1 - first).sum().item(), rel=1e-3)
    for other in (draws(seed=1), draws(steps=2) - first, draws(global_batch=2) - first):
        assert (first * other).mean().item() == pytest.approx(0.75**2, abs=spread)
