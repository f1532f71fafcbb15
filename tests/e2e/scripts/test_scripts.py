"""Scripts with a ddpctl.Job, on real workers."""

import difflib
import json
import re
import signal
import subprocess
import sys

import pytest
import safetensors.torch
import torch

from harness import ROOT, SCRIPTS, ddpctl, slow, wait_for

VAE = ROOT / "examples" / "vae"
AWKWARD = [SCRIPTS / "awkward.py", "40"]
SMALL = """
import os, torch, ddpctl
rank = int(os.environ.get("RANK", 9))
model = torch.nn.Linear(3, {width})
optimizer = torch.optim.SGD(model.parameters(), 0.1)
job = ddpctl.Job(model, optimizer, torch.ones({length}, 3), global_batch=4)
for batch in job.steps(6):
    job.backward(lambda x: model(x).square().mean(), batch)
    optimizer.step()
    {extra}
"""


# Its loss function is slow on the worker that has SLOW set. The file FAULT damages one rank, once.
UNEVEN = """
import os, pathlib, sys, time, torch, ddpctl
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
job = ddpctl.Job(model, optimizer, torch.randn(50, 3), global_batch=24, micro_batch=2)
fault = pathlib.Path(os.environ.get("FAULT", "none"))

def loss_of(x):
    time.sleep(float(os.environ.get("SLOW", 0)))
    return model(x).square().mean()

for batch in job.steps(30):
    optimizer.zero_grad()
    job.backward(loss_of, batch)
    optimizer.step()
    if job.step == 13 and os.environ.get("RANK") == "1" and fault.exists():
        fault.unlink()
        model[0].bias.data[0] += 1
print(job.digest())
"""


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """That script, and its digest under plain python."""
    path = tmp_path_factory.mktemp("uneven") / "train.py"
    path.write_text(UNEVEN)
    return path, plain(path).strip()


def plain(*words, cwd=None):
    command = [sys.executable, *map(str, words)]
    return subprocess.check_output(command, text=True, cwd=cwd)


@pytest.fixture(scope="module")
def alone():
    """The awkward script's last line under plain python: its digest, and an evaluation."""
    return plain(*AWKWARD).strip()


def start(cluster, *names, **options):
    for name in names:
        cluster.start_worker(name, "--allow-commands", "--threads", 1, **options)


def await_training(cluster, job_id, workers, after=0):
    def trains(job):
        assert job["state"] != "failed", cluster.run("logs", job_id).stdout
        plan = job.get("plan", {})
        current = plan.get("generation") == job["generation"] > after and plan["workers"] == workers
        return current and job.get("progress", {}).get("step", 0) > max(plan["first_step"], 4)

    return cluster.await_job(job_id, trains, f"to train on {workers}", timeout=60)


def script_of(cluster, name):
    return cluster.trainer_of(name).children()[0]


def check_end(cluster, job_id, output, alone):
    job = cluster.await_end(job_id, timeout=90)
    log = cluster.run("logs", job_id).stdout
    assert job["state"] == "succeeded", log
    assert job["result"]["weights_digest"] == alone.split()[1]
    assert job["exact"]
    assert alone in log
    lines = (output / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == list(range(1, 161))


def test_the_vae_differs_from_its_original_by_six_lines(tmp_path):
    single, ours = ((VAE / name).read_text().splitlines() for name in ("single.py", "train.py"))
    changes = [line[0] for line in difflib.ndiff(single, ours)]
    assert 0 < changes.count("-") <= changes.count("+") <= 6
    losses = re.findall(r"loss (.*)", plain(VAE / "single.py", "--samples=2000", cwd=tmp_path))
    assert float(losses[-1]) < float(losses[0])


@pytest.mark.matrix
def test_the_vae_gives_one_result_anywhere(cluster, tmp_path):
    words = [VAE / "train.py", "--samples=3001", "--epochs=4"]
    losses = re.findall(r"loss (.*)", plain(*words, cwd=tmp_path))
    assert float(losses[-1]) < 0.8 * float(losses[0])
    expected = torch.load(tmp_path / "vae.pt")
    digests = set()
    for workers in (2, 3):
        (tmp_path / "vae.pt").unlink()
        done = ddpctl("run", "--local", workers, *words, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        assert re.findall(r"loss (.*)", done.stdout) == losses
        torch.testing.assert_close(torch.load(tmp_path / "vae.pt"), expected, rtol=0, atol=0)
        digests.update(re.findall(r"weights digest (.*)", done.stderr))

    start(cluster, "a", "b")
    job_id = cluster.ask("run", "--detach", "--workers=1-2", "--output", tmp_path / "out", *words)[
        "id"
    ]
    cluster.await_job(job_id, lambda job: "progress" in job, "to train", timeout=60)
    cluster.workers["a"].kill()
    job = cluster.await_end(job_id)
    assert (job["state"], job["generation"]) == ("succeeded", 2)
    assert digests == {job["result"]["weights_digest"]}
    weights = safetensors.torch.load_file(tmp_path / "out/model.safetensors")
    torch.testing.assert_close(weights, dict(expected), rtol=0, atol=0)


@pytest.mark.parametrize(("transport", "shown"), [("host", "shared memory"), slow("gloo", "Gloo")])
def test_an_awkward_script_is_exact_with_loader_processes(alone, transport, shown):
    done = ddpctl(
        "run", "--local=3", "--env=LOADERS=1", f"--env=DDP_TRANSPORT={transport}", *AWKWARD
    )
    assert f"gradients travel over {shown}" in done.stderr
    assert done.stdout == f"[rank 0] {alone}\n", done.stderr


def test_it_regroups_without_restarting_python(empty_cluster, tmp_path, alone):
    cluster, pace = empty_cluster, tmp_path / "pace"
    cluster.start_coordinator("--heartbeat-timeout", 3, "--state", tmp_path / "db")
    start(cluster, "a", "b")
    pace.touch()
    flags = ["--detach", "--workers=1-3", f"--env=PACE={pace}", "--output", tmp_path / "out"]
    job_id = cluster.ask("run", *flags, *AWKWARD)["id"]
    job = await_training(cluster, job_id, 2)
    survivor = script_of(cluster, "b")

    script_of(cluster, "a").kill()
    cluster.start_worker("c", "--allow-commands", "--host", "elsewhere")
    job = await_training(cluster, job_id, 3, job["generation"])
    assert job["plan"]["transport"] == "shared memory + tcp"
    assert {"size", "validation_loss"} <= set(job["progress"]["metrics"])
    assert "validation_loss" in cluster.run("status", job_id).stdout

    cluster.coordinator.kill()
    cluster.coordinator.wait()
    cluster.start_coordinator(
        "--heartbeat-timeout", 3, "--state", tmp_path / "db", listen=cluster.address
    )
    job = await_training(cluster, job_id, 3, job["generation"])
    script_of(cluster, "c").send_signal(signal.SIGSTOP)
    await_training(cluster, job_id, 2, job["generation"])
    assert script_of(cluster, "b") == survivor

    cluster.workers["b"].kill()  # What is left has only the state that it was handed.
    pace.unlink()
    check_end(cluster, job_id, tmp_path / "out", alone)


def test_it_continues_from_checkpoints(cluster, tmp_path, alone):
    pace, output = tmp_path / "pace", tmp_path / "out"
    start(cluster, "a")
    pace.touch()
    flags = [f"--env=PACE={pace}", "--output", output, "--set=checkpoint.every_steps=7"]
    job_id = cluster.ask("run", "--detach", *flags, AWKWARD[0], "9")["id"]
    await_training(cluster, job_id, 1)
    assert cluster.ask("pause", job_id)["state"] == "paused"
    pace.unlink()
    cluster.ask("resume", job_id)
    job = cluster.await_end(job_id, timeout=60)
    assert (job["state"], job["result"]["steps"]) == ("succeeded", 36)
    assert job["plan"]["first_step"] > 4

    *_, older, newest = sorted((output / "checkpoints").iterdir())
    newest.write_bytes(newest.read_bytes()[:-40])
    start(cluster, "b")
    job_id = cluster.ask("run", "--detach", "--resume", "--workers=2", *flags, *AWKWARD)["id"]
    check_end(cluster, job_id, output, alone)
    assert f"{newest.name} is damaged" in cluster.run("logs", job_id).stdout
    assert cluster.ask("status", job_id)["plan"]["first_step"] == int(older.stem[5:])


def test_the_clip_example_trains_as_pytorch_does_with_one_digest(tmp_path):
    """It also predicts, which must give every rank all of the outputs."""
    words = [ROOT / "examples/clip/towers.py", "--steps=20"]
    expected = plain(*words, "--plain", cwd=tmp_path)
    weights = torch.load(tmp_path / "clip.pt")
    digests = set()
    for workers in (1, 2, 3):
        (tmp_path / "clip.pt").unlink()
        done = ddpctl("run", "--local", workers, *words, cwd=tmp_path)
        assert done.stdout.replace("[rank 0] ", "") == expected, done.stderr
        assert "warning" not in done.stderr
        torch.testing.assert_close(torch.load(tmp_path / "clip.pt"), weights, rtol=0, atol=1e-5)
        digests.update(re.findall(r"weights digest (.*)", done.stderr))
    assert len(digests) == 1


def test_warnings_reach_the_log_once_and_the_status(tmp_path):
    collect = "job.evaluate(lambda x: kept.append(x) or x.mean(), torch.ones(4))"
    text = SMALL.format(width=2, length=8, extra=f"kept = []; {collect}")
    (tmp_path / "train.py").write_text(
        text.replace("square().mean()", "square().sum()").replace("=4)", "=8)")
    )
    done = ddpctl("run", "--local=2", "--json", tmp_path / "train.py")
    first, second = told = json.loads(done.stdout)["plan"]["warnings"]
    assert first.startswith("the lambda (train.py:8) is not a mean")
    assert "changes the variable kept" in second
    assert re.findall("warning: (.*)", done.stderr) == told


def test_a_slow_rank_is_relieved_and_the_digest_stays(cluster, uneven):
    script, digest = uneven
    start(cluster, "fast")
    start(cluster, "slow", env={"SLOW": "0.05"})
    job = cluster.await_end(cluster.ask("run", "--detach", "--workers=2", script)["id"], 90)
    shares = {each["worker"]: each["times"]["micro_batches"] for each in job["members"]}
    assert shares["slow"] <= 3
    assert shares["slow"] + shares["fast"] == 12
    assert job["result"]["weights_digest"] == digest


def test_ranks_that_come_to_differ_go_back_to_a_sound_checkpoint(tmp_path, uneven):
    script, digest = uneven
    (fault := tmp_path / "fault").touch()
    flags = [f"--env=FAULT={fault}", "--output", tmp_path / "out", "--set=checkpoint.every_steps=5"]
    done = ddpctl("run", "--local=2", "--json", *flags, script)
    assert "0.bias differs between ranks 0 and 1 after step 15" in done.stderr
    job = json.loads(done.stdout)
    assert "going back to the last checkpoint" in done.stderr
    # The first rank to return may take some steps before the other joins it.
    assert job["state"] == "succeeded", done.stderr
    assert job["plan"]["first_step"] >= 10
    assert job["result"]["weights_digest"] == digest


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (
            {"width": "2 + rank"},
            "tensor weight: float32 [2, 3] on rank 0, but float32 [3, 3] on rank 1",
        ),
        slow({"length": "8 + rank"}, "the data set's length: 8 on rank 0, but 9 on rank 1"),
        ({"extra": "model.bias.data += rank"}, "bias differs between ranks 0 and 1 after step 1"),
        (
            {"extra": "if rank and job.step == 3: break"},
            "but rank 1 the end of the script at step 3",
        ),
        slow(
            {
                "extra": "model.register_forward_pre_hook("
                "lambda *_: model.bias.detach().fill_(rank) is None or None)"
            },
            "writes to the parameter bias",
        ),
        slow({"extra": "assert not rank, 'only here'"}, "AssertionError: only here"),
    ],
    ids=["model", "data", "update", "calls", "forward", "exception"],
)
def test_ranks_that_differ_are_told_how(tmp_path, change, complaint):
    text = SMALL.format(**{"width": 2, "length": 8, "extra": "", **change})
    (tmp_path / "train.py").write_text(text)
    done = ddpctl("run", "--local", 2, tmp_path / "train.py")
    assert done.returncode == 1
    assert complaint in done.stderr.splitlines()[-1]
    assert done.stderr.count("Traceback") == 1


def test_a_joiner_that_differs_is_turned_away(cluster, tmp_path):
    is_open = f"lambda _: int(os.path.exists('{tmp_path}/go'))"
    wait = f"while job.step == 2 and not job.evaluate({is_open}, [0])['loss']: pass"
    (tmp_path / "own").mkdir()
    (tmp_path / "own/train.py").write_text(
        SMALL.format(width=2, length="int(os.environ['LENGTH'])", extra=wait)
    )
    start(cluster, "a", env={"LENGTH": "8"})
    job_id = cluster.ask("run", "--detach", "--workers=1-2", tmp_path / "own/train.py")["id"]
    cluster.await_progress(job_id)
    start(cluster, "b", env={"LENGTH": "9"})
    refusal = r"giving up on worker b: .* length: 8 on rank 0, but 9 on rank 1"
    wait_for(lambda: re.search(refusal, cluster.run("logs", job_id).stdout), "the refusal")
    (tmp_path / "go").touch()
    assert cluster.await_end(job_id)["state"] == "succeeded"
