"""ddpctl check."""

import json

import pytest

from harness import ROOT, ddpctl, slow

SCRIPT = """
import os, torch, ddpctl
model = torch.nn.Linear(3, 2)
model.register_buffer("top", torch.zeros(()))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
job = ddpctl.Job(model, optimizer, torch.randn(64, 3), global_batch=8)

def loss_of(x):
    {loss}

for i, batch in enumerate(job.steps(1000)):
    job.backward(loss_of, batch)
    torch.save(model.state_dict(), "best.pt")
    if {updates}:
        optimizer.step()
        optimizer.zero_grad()
"""


def check(folder, **parts):
    (folder / "train.py").write_text(SCRIPT.format(**parts))
    done = ddpctl("check", "--json", "train.py", cwd=folder)
    report = json.loads(done.stdout)
    assert done.returncode == (not report["passed"]), done.stderr
    return report, [f"{each['result']}: {each['detail']}" for each in report["checks"]]


@pytest.mark.parametrize(
    ("words", "whole"),
    [
        (["clip/towers.py"], "agrees"),
        slow(
            ["vae/train.py", "--samples=1000"], "ruled out  the loss function draws random numbers"
        ),
    ],
    ids=["clip", "vae"],
)
def test_the_examples_pass(tmp_path, words, whole):
    done = ddpctl("check", ROOT / "examples" / words[0], *words[1:], cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    _, first, *others = done.stdout.splitlines()
    assert f"whole batches in PyTorch  {whole}" in first
    assert ["agrees     bit for bit" in each for each in others] == [True, True]
    assert not list(tmp_path.glob("*.pt"))


def test_it_names_a_sum_and_a_counter_and_leaves_the_scripts_model_alone(tmp_path):
    (tmp_path / "best.pt").write_text("trained")
    report, rows = check(tmp_path, loss="return model(x).square().sum() / 50", updates="i % 2")
    assert rows == [
        "differs: the gradient of weight, by 75.0% in step 1",
        "agrees: bit for bit",
        "differs: weight, after step 8",
    ]
    assert "has lost the value of i, which train.py:15" in report["warnings"][-1]
    assert (tmp_path / "best.pt").read_text() == "trained"


@pytest.mark.matrix
def test_it_names_a_buffer_and_what_depends_on_the_rank(tmp_path):
    loss = "model.top.clamp_(min=x.max()); return model(x).mean() * (1 + int(os.getenv('RANK', 0)))"
    report, rows = check(tmp_path, loss=loss, updates=True)
    assert rows[0].startswith("differs: the buffer Linear.top")
    assert rows[1:] == ["differs: weight, after step 1", "agrees: bit for bit"]
    assert not report["passed"]


@pytest.mark.parametrize(
    ("script", "message"),
    [(None, "cannot read train.py"), ("", "creates no ddpctl.Job"), ("1 / 0", "ZeroDivisionError")],
)
def test_a_script_that_cannot_be_checked_gets_an_error(tmp_path, script, message):
    if script is not None:
        (tmp_path / "train.py").write_text(script)
    done = ddpctl("check", "train.py", cwd=tmp_path)
    assert done.returncode == 1
    assert message in done.stderr.splitlines()[-1]
