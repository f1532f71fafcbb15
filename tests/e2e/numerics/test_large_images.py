"""Images that a CPU takes in bands of rows, with the BatchNorms in the same loop."""

import random

import pytest
import torch
from torch import nn

import reference
from harness import slow
from reference import export_with, write_job

SPEC = {"optimizer": {"lr": 0.01}, "global_batch": 4, "micro_batch": 1, "steps": 1}


def convolutions(seed):
    """A smooth activation, or none, so that rounding tips nothing."""
    pick, layers, channels = random.Random(seed), [], 3
    for kind in (
        "full",
        "depthwise",
        "pointwise",
        pick.choice(["depthwise", "full", "transposed"]),
    ):
        out = channels if kind == "depthwise" else pick.choice([24, 35, 40])
        kernel = 1 if kind == "pointwise" else pick.choice([2, 3, 3, 5])
        stride = pick.choice([1, 2, 3]) if len(layers) > 3 else 1
        if kind == "transposed":
            layers.append(nn.ConvTranspose2d(channels, out, kernel, min(stride, 2)))
        else:
            padding, dilation = pick.randint(0, kernel), pick.choice([1, 1, 2])
            groups = channels if kind == "depthwise" else 1
            layers.append(
                nn.Conv2d(channels, out, kernel, stride, padding, dilation, groups, bias=False)
            )
        layers += pick.choice([[nn.BatchNorm2d(out)]] * 3 + [[nn.Identity()], [nn.Tanh()]])
        channels = out
    return nn.Sequential(*layers), (3, pick.randint(90, 130), pick.randint(70, 100))


@pytest.mark.parametrize("seed", [*range(6), *map(slow, range(6, 40))])
def test_bands_agree_with_pytorch_wherever_a_pipeline_is_cut(tmp_path, seed):
    model, shape = convolutions(seed)
    for (
        name,
        each,
    ) in model.named_parameters():  # Or the next BatchNorm would leave them no gradient.
        each.requires_grad_(each.dim() > 1 or name.startswith("7."))
        if each.dim() == 1:
            nn.init.uniform_(each, 0.5, 1.5)
    x = torch.randn(4, *shape)
    export_with("helper", model, [x], tmp_path / "model.onnx")
    with torch.no_grad():
        targets = torch.randn_like(model.eval()(x))
    spec = SPEC | {"micro_batch": 1 + seed % 2, "optimizer": {"lr": 10}}
    job = write_job(tmp_path, [x], targets, **spec, loss="mse")
    for precision in ("bf16", "fp32"):
        piped = job.train(3, {"strategy": "model_parallel", "precision": precision})
        assert (
            job.train_alone({"precision": precision})["weights_digest"] == piped["weights_digest"]
        )
    reference.assert_step_is_close(
        job, model.train(), [x], targets, spec, 1e-3, reference.squared_error
    )
