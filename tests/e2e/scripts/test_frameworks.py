"""Stock Trainer and Lightning scripts under --exact. A plain run on one process is the judge."""

import csv
import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from harness import SCRIPTS, ddpctl, slow

PROGRAMS = {"trainer": SCRIPTS / "hf_trainer.py", "lightning": SCRIPTS / "lightning_fit.py"}
EXACT = ["--exact", "--world-size=3"]
NOISY = "--dropout=0.2"
both = pytest.mark.parametrize("kind", PROGRAMS)


def run(workers, *words, flags=EXACT):
    done = ddpctl("run", f"--local={workers}", *flags, *words)
    assert done.returncode == 0, done.stderr
    return done


def plain(*words):
    subprocess.run([sys.executable, *words], check=True, capture_output=True)


def outcome(kind, folder):
    """The weights, and what the script logged."""
    if kind == "lightning":
        weights = torch.load(folder / "last.ckpt", weights_only=False)["state_dict"]
        return dict(weights), json.loads((folder / "history.json").read_text())
    state = json.loads((folder / "trainer_state.json").read_text())
    keys = (
        "step",
        "loss",
        "grad_norm",
        "learning_rate",
        "eval_loss",
        "eval_accuracy",
        "eval_rows",
        "train_loss",
    )
    log = [{key: line[key] for key in keys if key in line} for line in state["log_history"]]
    return load_file(folder / "model.safetensors"), log


def assert_alike(kind, ours, theirs, tolerance=0):
    torch.testing.assert_close(
        outcome(kind, ours), outcome(kind, theirs), rtol=tolerance, atol=tolerance
    )


def files(folder):
    return sorted(each.relative_to(folder) for each in folder.rglob("*"))


@both
def test_it_trains_what_one_process_would(kind, tmp_path):
    """An epoch ends with a short step, and that with a short micro-batch."""
    plain(PROGRAMS[kind], tmp_path / "plain", "--batch=9")
    done = run(2, PROGRAMS[kind], tmp_path / "ours", "--batch=3")
    assert_alike(kind, tmp_path / "ours", tmp_path / "plain", 1e-5)
    assert files(tmp_path / "ours") == files(tmp_path / "plain")
    assert "warning:" not in done.stderr


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """Gives the folder of a run on one worker."""
    folder = tmp_path_factory.mktemp("alone")

    def of(kind):
        if not (folder / kind).exists():
            run(1, PROGRAMS[kind], folder / kind, NOISY)
        return folder / kind

    return of


@pytest.mark.parametrize("kind", [slow("trainer"), "lightning"])
def test_the_main_process_is_killed_and_joins_again(kind, alone, cluster, tmp_path):
    for name in "ab":
        cluster.start_worker(name, "--allow-commands")
    (pace := tmp_path / "pace").touch()
    flags = ["--detach", "--no-ship", "--workers=1-2", f"--env=PACE={pace}", *EXACT]
    script = PROGRAMS[kind], tmp_path / "out", NOISY
    job = cluster.ask("run", *flags, *script)["id"]

    def trains(state):
        assert "end_time" not in state, cluster.run("logs", job).stdout
        return state.get("progress", {}).get("step", 0) >= 2

    leader, other = (
        each["worker"] for each in cluster.await_job(job, trains, "to train", 90)["members"]
    )
    survivor = cluster.trainer_of(other).children()[0]
    cluster.trainer_of(leader).children()[0].kill()
    cluster.await_job(
        job, lambda state: trains(state) and state["plan"]["workers"] == 1, "to go on"
    )
    # It waits in the middle of an epoch, so that the joiner has something left to do.
    pace.write_text("hold")
    cluster.await_job(
        job, lambda state: trains(state) and len(state.get("members", [])) == 2, "a join", 90
    )
    assert survivor.is_running()
    pace.unlink()
    ended, log = cluster.await_end(job, 90), cluster.run("logs", job).stdout
    assert (ended["state"], ended["exact"], ended["plan"]["workers"]) == ("succeeded", True, 2), log
    assert_alike(kind, tmp_path / "out", alone(kind))
    if kind == "lightning":
        (path,) = (tmp_path / "out").rglob("metrics.csv")
        with path.open() as file:
            steps = [int(row["step"]) for row in csv.DictReader(file) if row["loss_step"]]
        assert (steps[0], steps[-1], len(set(steps))) == (0, 19, len(steps))


@both
@pytest.mark.matrix
@pytest.mark.parametrize("shard", ["", "optimizer", "weights"])
def test_it_resumes_on_another_number_of_workers(kind, shard, alone, tmp_path):
    flags = [*EXACT, "--output", tmp_path / "job", f"--set=shard={shard}"]
    script = PROGRAMS[kind], tmp_path / "out", NOISY
    run(3, *script, "--steps=10", flags=flags)
    run(2, *script, flags=[*flags, "--resume"])
    torch.testing.assert_close(
        outcome(kind, tmp_path / "out")[0], outcome(kind, alone(kind))[0], rtol=0, atol=0
    )


@pytest.mark.matrix
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (
            "trainer",
            {
                "bf16": True,
                "activation_checkpointing": True,
                "optim": "adamw_torch",
                "learning_rate": 0.01,
            },
        ),
        (
            "trainer",
            {"torch_compile": True},
        ),
        ("trainer", {"dataloader_num_workers": 1, "train_sampling_strategy": "group_by_length"}),
        (
            "lightning",
            {"precision": "bf16-mixed", "limit_train_batches": 5, "val_check_interval": 2},
        ),
    ],
)
def test_settings_keep_it_exact(kind, settings, tmp_path):
    for workers in "12":
        run(
            workers,
            PROGRAMS[kind],
            tmp_path / workers,
            NOISY,
            "--steps=6",
            f"--settings={json.dumps(settings)}",
        )
    assert_alike(kind, tmp_path / "1", tmp_path / "2")


@pytest.mark.parametrize(
    ("flags", "text", "message"),
    [
        (["--exact"], "", "without training in Hugging Face's Trainer"),
        (["--exact"], "import torch; torch.distributed.init_process_group()", "without --exact"),
        (["--exact"], "import torch; torch.optim.SGD([torch.ones(1)]).step()", "outside a Trainer"),
        (["--exact", "--set=workers={min: 1, max: 2}"], "", "world_size is missing"),
        (["--world-size=1", "--set=workers=2"], "", "world_size has only 1 rank"),
    ],
)
def test_what_cannot_be_made_exact_is_told(tmp_path, flags, text, message):
    (tmp_path / "train.py").write_text(text)
    done = ddpctl(
        "run", "--local=2" if len(flags) > 1 else "--local=1", *flags, tmp_path / "train.py"
    )
    assert done.returncode == 1
    assert message in done.stderr


@pytest.mark.matrix
@pytest.mark.parametrize("kind", ["seq2seq", "lightning"])
def test_a_script_may_ask_for_it_itself(kind, tmp_path):
    plain(SCRIPTS / "by_hand.py", kind, "0", tmp_path / "plain")
    run(2, SCRIPTS / "by_hand.py", kind, "2", tmp_path / "ours", flags=[])
    ours, theirs = (torch.load(tmp_path / each) for each in ("ours", "plain"))
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-5)


@pytest.mark.pretrained
@pytest.mark.timeout(900)
def test_a_lora_fine_tune_with_trl(tmp_path):
    def result(name):
        log = json.loads((tmp_path / name / "trainer_state.json").read_text())["log_history"]
        counts = [
            [line.get(key, 0) for key in ("loss", "num_tokens", "eval_loss", "eval_entropy")]
            for line in log
        ]
        return load_file(tmp_path / name / "adapter_model.safetensors"), counts

    script = SCRIPTS / "sft_lora.py"
    plain(script, tmp_path / "plain", "3", "0")
    run(2, script, tmp_path / "quiet", 1, 0)
    torch.testing.assert_close(result("quiet"), result("plain"), rtol=1e-5, atol=1e-5)
    for workers in "13":
        run(workers, script, tmp_path / workers, 1, 0.1)
    torch.testing.assert_close(result("1"), result("3"), rtol=0, atol=0)


TAKES_A_TURN = """
import os, sys
from ddpctl._alone import in_turn

print("asks", flush=True)
with in_turn(), in_turn(), open(sys.argv[2], "x"):
    if os.fork() == 0:  # As a pool's process does, it outlives the turn.
        os.read(int(sys.argv[1]), 1)
        os._exit(0)
    print("has it", flush=True)
    input()
    os.remove(sys.argv[2])
"""


def test_the_processes_of_a_host_prepare_data_in_turn(tmp_path):
    held, release = os.pipe()
    command = [sys.executable, "-c", TAKES_A_TURN, str(held), tmp_path / "download"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "pass_fds": [held], "text": True}
    with subprocess.Popen(command, **pipes) as first:
        assert [first.stdout.readline() for _ in "12"] == ["asks\n", "has it\n"]
        with subprocess.Popen(command, **pipes) as second:
            assert second.stdout.readline() == "asks\n"
            for each in (first, second):
                print(file=each.stdin, flush=True)
            assert (first.wait(), second.wait()) == (0, 0)
    os.close(release)
    os.close(held)
