"""What a script's process gets, and proves, when it joins the others in the middle."""

import json
import re
import subprocess
import sys

import pytest
from safetensors.torch import load_file

from harness import ddpctl, slow

# `rejoin()` kills the leading rank once, and has the others go slowly until it is back.
START = """
import os, pathlib, time, torch, ddpctl
from torch.utils.data import IterableDataset, WeightedRandomSampler
torch.manual_seed(0)
killed, back = pathlib.Path("killed"), pathlib.Path("back")
is_new = killed.exists()

def rejoin(job):
    if "DDP_LINK" not in os.environ:
        return
    if is_new:
        back.touch()
    elif job.step == 3 and job.is_main_process and not killed.exists():
        killed.touch()
        os.kill(os.getpid(), 9)
    elif job.step > 3 and not back.exists():
        time.sleep(0.5)

def fresh(width=3):
    model = torch.nn.Linear(width, 1)
    return model, torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
"""

FOLDS = """
class Noise(IterableDataset):
    def __iter__(self):
        return (torch.randn(3) for _ in range(43))

rows, scores = torch.randn(30, 4), []
folds = [
    (2, {"dataset": rows[:, :2]}),
    (4, {"dataset": rows, "sampler": WeightedRandomSampler(torch.arange(30.0), 20)}),
    (3, {"dataset": Noise()}),
]
for number, (width, data) in enumerate(folds):
    model, optimizer = fresh(width)
    job = ddpctl.Job(model, optimizer, global_batch=8, **data)
    for batch in job.steps(200 if number == int(os.environ["FOLD"]) else 9):
        if number == int(os.environ["FOLD"]):
            rejoin(job)
        optimizer.zero_grad()
        job.backward(lambda x: (model(x) - 1).square().mean(), batch)
        optimizer.step()
    outputs = job.predict(model, data["dataset"], micro_batch=4)
    scores.append((job.digest(), outputs.cumsum(0).sum().item()))
with open("scores", "a") as file:
    file.write(f"{scores}\\n")
"""

HIDDEN = """
model, optimizer = fresh()
model.weights = [1.0]
job = ddpctl.Job(model, optimizer, torch.randn(16, 3), global_batch=8)
for batch in job.steps(200):
    rejoin(job)
    if job.step == 2:
        model.weights[0] = 0.5
    optimizer.zero_grad()
    job.backward(lambda x: model(x).square().mean() * model.weights[0], batch)
    optimizer.step()
"""


def run(folder, script, *flags):
    (folder / "train.py").write_text(START + script)
    done = ddpctl("run", "--local=2", "--json", *flags, "train.py", cwd=folder)
    return json.loads(done.stdout), done.stderr


@pytest.mark.parametrize("fold", [1, slow(2)], ids=["sampler", "stream"])
def test_several_jobs_are_exact_through_a_kill_and_a_resume(tmp_path, monkeypatch, fold):
    monkeypatch.setenv("FOLD", str(fold))
    subprocess.run([sys.executable, "-c", START + FOLDS], cwd=tmp_path, check=True)
    job, log = run(tmp_path, FOLDS, "--output=out")
    assert (job["state"], job["exact"], job["plan"]["warnings"]) == ("succeeded", True, []), log
    assert (tmp_path / "back").exists()
    job, log = run(tmp_path, FOLDS, "--output=out", "--resume")
    assert (job["state"], job["plan"]["warnings"]) == ("succeeded", []), log
    assert job["plan"]["first_step"] == job["result"]["steps"]

    expected, *ranks = (tmp_path / "scores").read_text().splitlines()
    assert ranks == [expected] * 4
    folders = [tmp_path / "out" / name for name in ("", "job-2", "job-3")]
    digests = re.findall(r"'(\w+)'", expected)
    for folder, width, digest in zip(folders, (2, 4, 3), digests, strict=True):
        assert json.loads((folder / "result.json").read_text())["weights_digest"] == digest
        assert load_file(folder / "model.safetensors")["weight"].shape == (1, width)


def test_a_joiner_that_computes_another_loss_is_found_out(tmp_path):
    job, log = run(tmp_path, HIDDEN)
    (told,) = job["plan"]["warnings"]
    assert "gives two ranks different results for one micro-batch" in told
    assert f"warning: {told}" in log
    assert not job["exact"]


def test_jobs_that_take_turns_are_refused(tmp_path):
    script = "jobs = [ddpctl.Job(*fresh(), [0], global_batch=1) for _ in 'ab']\n"
    job, _ = run(tmp_path, script + "next(jobs[0].steps(1))")
    assert "train one after another" in job["error"]


def test_later_jobs_results_come_through_the_coordinator(cluster, tmp_path):
    (tmp_path / "own").mkdir()
    script = "for width in (2, 5): ddpctl.Job(*fresh(width), [0], global_batch=1)"
    (tmp_path / "own/train.py").write_text(START + script)
    cluster.start_worker("a", "--allow-commands")
    done = cluster.run("run", "--output", tmp_path / "out", tmp_path / "own/train.py")
    assert f"model: {tmp_path}/out/job-2/model.safetensors" in done.stderr
    cluster.ask("download", 1, tmp_path / "copy")
    assert load_file(tmp_path / "copy/job-2/model.safetensors")["weight"].shape == (1, 5)
