"""The examples that download a model. Run them with: scripts/test -m pretrained"""

import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

import distilgpt2
import reference
from harness import ROOT, Job
from small_gpt import read_text

pytestmark = [pytest.mark.pretrained, pytest.mark.timeout(900)]


def test_distilgpt2_follows_pytorchs_loss_curve(tmp_path):
    model = distilgpt2.load(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    distilgpt2.write(model, read_text([])[:60_000], tmp_path / "out")
    job = Job(shutil.copy(ROOT / "examples/gpt/distilgpt2.yaml", tmp_path), tmp_path)
    spec = {"global_batch": 4, "micro_batch": 2, "steps": 12, "clip_grad_norm": 1}
    job.train_alone(spec | {"shuffle": False, "data.validation_split": 0.02}, "cpu:2")

    windows = (
        torch.tensor(np.fromfile(tmp_path / "out/tokens.bin", np.uint16)).long().unfold(0, 129, 128)
    )
    losses = reference.train(
        model.train(),
        [windows[:, :-1]],
        windows[:, 1:],
        spec,
        torch.optim.AdamW(model.parameters(), 5e-5),
        lambda output, labels: reference.cross_entropy(
            output.logits.flatten(0, 1), labels.flatten()
        ),
    )
    ours = [line["loss"] for line in job.metrics()]
    print("ours:", ours, "\nPyTorch:", losses)
    assert ours == pytest.approx(losses, rel=1e-4)
    model.load_state_dict(reference.weights_of(job))


def test_the_resnet_example_learns(tmp_path):
    command = [sys.executable, ROOT / "examples/resnet/prepare.py", "--out", tmp_path / "out"]
    subprocess.run(command, check=True)
    job = Job(shutil.copy(ROOT / "examples/resnet/job.yaml", tmp_path), tmp_path)
    assert job.train(2, {"epochs": 2})["validation"]["accuracy"] > 0.8
    guesses = [line["top"][0]["label"] for line in job.use("predict", tmp_path / "out/images/bag")]
    assert guesses.count("bag") > 0.9 * len(guesses)
