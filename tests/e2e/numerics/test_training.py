"""Optimizers, schedules, losses, validation, init and freeze, judged by PyTorch."""

import json
import math
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn, optim
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import reference
from architectures import vit
from harness import ddpctl, summary
from oracle import export
from reference import (
    assert_agrees,
    cross_entropy,
    export_with,
    squared_error,
    weights_of,
    write_job,
)

SPEC = {"global_batch": 16, "micro_batch": 6, "steps": 9}
SAMPLES = 40


@pytest.fixture
def model():
    return nn.Sequential(
        nn.Linear(7, 70), nn.BatchNorm1d(70), nn.Tanh(), nn.Linear(70, 70), nn.Linear(70, 6)
    )


@pytest.fixture
def x():
    return torch.randn(SAMPLES, 7)


@pytest.fixture
def y(x):
    return x[:, :6].argmax(1)


@pytest.fixture
def make_job(tmp_path, model, x, y):
    def make(labels=y, **spec):
        model[0].bias = None  # Its gradient is only rounding, which Adam would blow up.
        export_with("old", model, [x], tmp_path / "model.onnx")
        return write_job(tmp_path, [x], labels, **SPEC | spec)

    return make


OPTIMIZERS = {
    "adam": (optim.Adam, {"lr": 0.01, "weight_decay": 0.1}),
    "adamw": (optim.AdamW, {}),
    "AdamW": (optim.AdamW, {"lr": 0.02, "betas": [0.8, 0.95], "eps": 1e-3, "weight_decay": 0.3}),
    "sgd": (optim.SGD, {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.01}),
}


@pytest.mark.parametrize("clip", [{}, {"clip_grad_norm": 0.7}], ids=["plain", "clipped"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer_with_groups(make_job, model, x, y, device, name, clip):
    kind, options = OPTIMIZERS[name]
    groups = [{"match": ["*.bias", "1"], "weight_decay": 0}, {"match": "4.*", "lr": 0.003}]
    job = make_job(optimizer={"type": name, "groups": groups, **options}, **clip)
    job.train_alone(device=device)
    undecayed = [*model[1].parameters(), model[3].bias, model[4].bias]
    groups = [{"params": undecayed, "weight_decay": 0}, {"params": [model[4].weight], "lr": 0.003}]
    optimizer = kind([*groups, {"params": [model[0].weight, model[3].weight]}], **options)
    assert_agrees(job, model, reference.train(model, [x], y, SPEC | clip, optimizer), 1e-4)


SCHEDULES = [
    ({"warmup_steps": 3}, lambda o: transformers.get_constant_schedule_with_warmup(o, 3)),
    (
        {"type": "cosine", "warmup_steps": 2},
        lambda o: transformers.get_cosine_schedule_with_warmup(o, 2, 9),
    ),
    (
        {"type": "linear", "warmup_steps": 2, "steps": 7},
        lambda o: transformers.get_linear_schedule_with_warmup(o, 2, 7),
    ),
    (
        {"type": "cosine", "final_factor": 0.2},
        lambda o: optim.lr_scheduler.CosineAnnealingLR(o, 9, 0.02),
    ),
    ({"type": "step", "every_steps": 4}, lambda o: optim.lr_scheduler.StepLR(o, 4)),
    (
        {"type": "step", "every_epochs": 1, "gamma": 0.5},
        lambda o: optim.lr_scheduler.StepLR(o, 3, 0.5),
    ),
]


@pytest.mark.parametrize(("schedule", "scheduler"), SCHEDULES)
def test_schedule(make_job, model, x, y, schedule, scheduler):
    job = make_job(optimizer={"lr": 0.1}, schedule=schedule)
    job.train_alone()
    optimizer = optim.SGD(model.parameters(), 0.1)
    assert_agrees(
        job, model, reference.train(model, [x], y, SPEC, optimizer, scheduler=scheduler(optimizer))
    )


def binary_cross_entropy(logits, targets):
    return functional.binary_cross_entropy_with_logits(
        logits, targets, reduction="sum"
    ), targets.numel()


@pytest.mark.parametrize("loss", ["cross_entropy", "mse", "bce"])
def test_loss(make_job, model, x, y, device, loss):
    spec, labels, function = (
        {},
        torch.rand(SAMPLES, 6),
        squared_error if loss == "mse" else binary_cross_entropy,
    )
    if loss == "cross_entropy":
        weights = [0.5, 1, 2, 3, 0, 1]
        spec = {
            "loss_options": {"label_smoothing": 0.2, "class_weights": weights, "ignore_index": 9}
        }
        labels = y.masked_fill(torch.arange(SAMPLES) % 16 < 7, 9)  # All of one micro-batch too.
        function = partial(
            cross_entropy, label_smoothing=0.2, weight=torch.tensor(weights), ignore_index=9
        )
    job = make_job(labels, loss=loss, optimizer={"lr": 0.1}, **spec)
    job.train_alone(device=device)
    assert_agrees(
        job,
        model,
        reference.train(model, [x], labels, SPEC, optim.SGD(model.parameters(), 0.1), function),
    )


class Scoring(nn.Module):
    """Two inputs, several outputs, a tied weight, and a buffer that must not train."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(11, 8), nn.Linear(8, 11, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("scale", torch.rand(8) / 3)

    def forward(self, tokens, labels):
        logits = self.head(self.embedding(tokens) * self.scale)
        loss = functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return {"logits": logits, "loss": loss, "count": (labels != -100).sum()}


def test_a_loss_that_the_model_outputs_is_weighted_by_its_count(tmp_path, device):
    model, tokens = Scoring(), torch.randint(0, 11, (SAMPLES, 5))
    labels = tokens.roll(1, 1).masked_fill(torch.rand(SAMPLES, 5) < 0.4, -100)
    export_with("helper", model, [tokens, labels], tmp_path / "model.onnx")
    job = write_job(tmp_path, [tokens], labels, loss="model", optimizer={"lr": 0.5}, **SPEC)
    assert 'the output "logits"' in job.refusal()
    job.train_alone({"loss_options.output": "loss"}, device)
    optimizer = optim.SGD(model.parameters(), 0.5)
    losses = reference.train(
        model,
        [tokens, labels],
        labels,
        SPEC,
        optimizer,
        lambda out, y: cross_entropy(out["logits"], y),
    )
    assert_agrees(job, model, losses)
    assert set(weights_of(job)) == set(model.state_dict())


def test_frozen_layers_keep_their_weights_and_statistics(make_job, model, x, y):
    job = make_job(optimizer={"type": "adamw", "lr": 0.01}, freeze=["0", "1.*"])
    assert job.train_alone()["plan"]["frozen_parameters"] == 9 * 70
    model[:2].requires_grad_(False).eval()
    assert_agrees(
        job,
        model,
        reference.train(model, [x], y, SPEC, optim.AdamW(model[2:].parameters(), 0.01)),
        1e-4,
    )
    assert 'the pattern "7.*", which fits none' in job.refusal({"freeze": "7.*"})
    assert "nothing to train" in job.refusal({"freeze": "*"})
    assert 'the pattern "bais"' in job.refusal({"optimizer.groups": "[{match: bais, lr: 1}]"})


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_init_loads_what_fits_and_names_the_rest(make_job, model, tmp_path, dtype):
    job = make_job(optimizer={"lr": 0}, init="start.safetensors", freeze="1")
    given = {name: torch.rand(each.shape).to(dtype) for name, each in model.state_dict().items()}
    given["4.weight"] = torch.rand(1000, 70)
    save_file(
        {f"backbone.{name}": each for name, each in given.items()}, tmp_path / "start.safetensors"
    )
    (warning,) = job.train_alone()["plan"]["warnings"]
    assert "nothing of the same shape for 4.weight." in warning
    for name, ours in weights_of(job).items():
        assert ours.equal(model[4].weight if name == "4.weight" else given[name].float()), name
    save_file({"other": torch.ones(1)}, tmp_path / "start.safetensors")
    assert "has no tensor with the name and shape" in job.refusal()
    torch.save(given, tmp_path / "start.safetensors")
    assert "start.safetensors: it is no safetensors file" in job.refusal()


def test_evaluate_and_predict_use_the_trained_model(make_job, model, x, y, tmp_path):
    files = {"inputs": "x0.npy", "labels": "y.npy"}
    job = make_job(optimizer={"lr": 0.05}, data={"test": files}, evaluation={"top_k": 2})
    result = job.train_alone()
    model.load_state_dict(weights_of(job))
    logits = model.eval()(x).detach()
    loss, (best, classes) = functional.cross_entropy(logits, y).item(), logits.softmax(1).topk(2)
    expected = {"samples": SAMPLES, "loss": loss, "perplexity": math.exp(loss), "top_k": 2}
    expected |= {
        "accuracy": (classes[:, 0] == y).sum().item() / SAMPLES,
        "top_k_accuracy": (classes == y[:, None]).sum().item() / SAMPLES,
    }
    assert result["test"] == pytest.approx(expected | {"step": 9})
    assert job.use("evaluate") == result["test"] | {"step": 0}
    guesses = [line["top"] for line in job.use("predict", tmp_path / "x0.npy")]
    assert [[guess["index"] for guess in line] for line in guesses] == classes.tolist()
    torch.testing.assert_close(
        torch.tensor([[guess["probability"] for guess in line] for line in guesses]), best
    )
    assert "Train the job first" in ddpctl("evaluate", job.path).stderr


def test_early_stopping_ends_with_the_best_weights_through_a_resume(make_job, x, y, tmp_path):
    np.save(tmp_path / "noisy.npy", np.where(np.arange(SAMPLES) % 3, y, 0))
    files = {"inputs": "x0.npy", "labels": "noisy.npy"}
    job = make_job(
        optimizer={"type": "adam", "lr": 0.003},
        steps=500,
        data={"validation": files, "test": dict(files)},
        evaluation={"every_steps": 2, "early_stopping": {"patience": 4}},
    )
    result = job.train(2)
    lines = job.metrics("validation.jsonl")
    best = min(lines, key=lambda line: line["loss"])
    assert [line["step"] for line in lines] == list(range(2, best["step"] + 9, 2))
    assert (result["stopped_early"], result["steps"]) == (True, best["step"] + 8)
    assert result["validation"] == result["test"] == best
    assert (job.output / f"checkpoints/step-{best['step']:09}.ckpt").exists()
    assert job.train_alone({"steps": best["step"]})["weights_digest"] == result["weights_digest"]

    job.train_alone({"steps": best["step"] + 3})
    output = job.output
    job.run(3, {"output": output}, flags=["--resume"])
    job.output = output
    assert summary(job.result()) == summary(result)
    assert job.metrics("validation.jsonl") == lines


def test_a_joiner_gets_adams_state_and_the_validations(make_job, cluster):
    job = make_job(
        optimizer={"type": "adam"},
        steps=30_000,
        data={"validation_split": 0.2},
        shuffle=True,
        evaluation={"every_steps": 500, "early_stopping": {"patience": 1000}},
    )
    expected = job.train_alone()["weights_digest"], job.metrics("validation.jsonl")
    cluster.start_workers("a")
    job_id = cluster.submit(job, {"workers": "{min: 1, max: 2}"})
    cluster.await_job(
        job_id, lambda job: job.get("progress", {}).get("step", 0) > 500, "to validate"
    )
    cluster.start_workers("b")
    cluster.await_job(job_id, lambda job: job["plan"]["workers"] == 2, "to grow")
    cluster.workers["a"].kill()
    assert cluster.await_end(job_id, timeout=120)["state"] == "succeeded"
    assert (job.result()["weights_digest"], job.metrics("validation.jsonl")) == expected


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"optimizer": "{type: adam, momentum: 0.9}"}, "optimizer.momentum is for sgd"),
        ({"optimizer": "{type: adam, betas: [0.9, 1]}"}, "optimizer.betas must be two numbers"),
        ({"schedule.type": "step"}, "needs either every_steps or every_epochs"),
        ({"schedule.type": "cosin"}, 'Did you mean "cosine"?'),
        ({"evaluation.every_steps": 3}, "evaluation needs validation data"),
        ({"loss_options.class_weights": [1, 2]}, "has 2 values, but the model has 6 classes"),
        ({"loss_options.output": "logit"}, 'has no output "logit"'),
        ({"loss": "mse"}, "This loss needs a label for each output"),
        ({"data.validation_split": 0.001}, "leaves one side without any"),
        ({"data.augment.flip": True}, "which are no images"),
        ({"data.train.labels": ""}, "data.train.labels is missing"),
    ],
)
def test_settings_that_do_not_go_together(make_job, settings, complaint):
    assert complaint in make_job().refusal(settings)


def inspect(path, *flags):
    return json.loads(ddpctl("inspect", path, "--json", *flags).stdout)


def test_inspect_counts_as_pytorch_does(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(144, 5))
    model[0].requires_grad_(False)
    export_with("helper", model, [torch.zeros(1, 3, 8, 8)], tmp_path / "m.onnx")
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 3, 8, 8)).sum().backward()
    report = inspect(tmp_path / "m.onnx")
    assert report["training_flops"] == counter.get_total_flops()
    assert (report["trained_parameters"], report["frozen_parameters"]) == (8 + 725, 112)
    assert report["inputs"] == [{"name": "input", "shape": [-1, 3, 8, 8], "kind": "float"}]
    assert report["outputs"][0]["shape"] == [-1, 5]
    assert report["warnings"] == []
    assert "1.running_var   statistic  [4]" in ddpctl("inspect", tmp_path / "m.onnx").stdout


@pytest.mark.parametrize("dynamo", [False, True], ids=["old_exporter", "new_exporter"])
def test_a_file_exported_for_inference_gets_a_warning(tmp_path, dynamo):
    x = torch.randn(4, 3, 5, 5)
    export(
        nn.Sequential(nn.Conv2d(3, 4, 5), nn.BatchNorm2d(4), nn.Flatten()),
        x,
        tmp_path / "model.onnx",
        dynamo,
    )
    job = write_job(tmp_path, [x], torch.arange(4), global_batch=4, steps=1)
    assert (
        "BatchNorm is folded into the convolutions. Export it with ddpctl.export("
        in job.run().stdout
    )
    export(vit(0.1)[0], torch.randn(4, 3, 12, 12), tmp_path / "model.onnx", dynamo, dynamic=False)
    assert any("no active dropout" in each for each in inspect(tmp_path / "model.onnx")["warnings"])
