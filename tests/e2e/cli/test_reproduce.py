"""ddpctl reproduce."""

import json
import shutil

import numpy as np
import pytest

from harness import ROOT, contents, ddpctl, write_idx

EVERY_FOUR = {"checkpoint": "{every_steps: 4, keep: 9}"}


def reproduce(output, *flags, **options):
    done = ddpctl("reproduce", output, "--json", *flags, **options)
    found = json.loads(done.stdout)
    assert done.returncode == (0 if found.get("same") else 1)
    return found


def stretch(found):
    assert found["same"], found
    return found["from_step"], found["to_step"]


@pytest.mark.parametrize(
    "settings",
    [{}, {"shard_optimizer": True, "freeze": "[conv1]"}, {"strategy": "model_parallel"}],
    ids=["whole", "shards", "pipeline"],
)
def test_each_stretch_of_a_run_on_other_workers(job, settings):
    result = job.train(2, EVERY_FOUR | settings)
    before = contents(job.output)
    last = reproduce(job.output)
    assert stretch(last) == (12, 15)
    assert last["weights_digest"] == result["weights_digest"]
    assert stretch(reproduce(job.output, "--from=0", env={"DDP_CPU_ISA": "scalar"})) == (0, 4)
    assert stretch(reproduce(job.output, "--from=8")) == (8, 12)
    assert "one of 0, 4, 8, 12:" in reproduce(job.output, "--from=15")["error"]
    assert contents(job.output) == before


def test_other_bits_are_found(job):
    job.train_alone(EVERY_FOUR | {"seed": 1})
    other = job.output
    job.train_alone(EVERY_FOUR)
    shutil.copy(other / "checkpoints/step-000000008.ckpt", job.output / "checkpoints")
    assert [reproduce(job.output, f"--from={step}")["same"] for step in (0, 4, 8, 12)] == [
        True,
        False,
        False,
        True,
    ]
    assert "not reproduced: steps 5 to 8" in ddpctl("reproduce", job.output, "--from=4").stdout


def test_downloaded_results_are_replayed_from_the_start(cluster, job, tmp_path):
    cluster.start_workers("a")
    stopping = {"data.validation_split": 0.2, "epochs": 9}
    stopping["evaluation"] = "{every_steps: 2, early_stopping: {patience: 2, min_delta: 1}}"
    ended = cluster.await_end(job_id := cluster.submit(job, stopping | {"workers": 1}))
    cluster.ask("download", job_id, tmp_path / "fetched")
    kept = ended["result"]["validation"]["step"]
    assert kept < ended["result"]["steps"]
    assert stretch(reproduce(tmp_path / "fetched")) == (0, kept)


def test_a_rescheduled_run(job):
    job.train(1, {"schedule": "{type: cosine}"})
    output = job.output
    longer = {"schedule": "{type: linear}", "optimizer.lr": 0.02, "epochs": 4, "output": output}
    assert job.run(1, longer, ["--reschedule"]).returncode == 0
    assert stretch(reproduce(output, "--from=0")) == (0, 15)
    shutil.rmtree(output / "checkpoints")
    assert stretch(reproduce(output)) == (0, 20)


def test_files_that_moved_or_changed(job, tmp_path_factory):
    job.train_alone()
    moved = tmp_path_factory.mktemp("moved") / "project"
    shutil.move(job.scratch, moved)
    output = moved / job.output.name
    assert "lenet.onnx" in reproduce(output)["error"]
    assert stretch(reproduce(output, "--job", moved / "job.yaml")) == (0, 15)
    write_idx(moved / "train-y", np.zeros(230, np.uint8))
    error = reproduce(output, "--job", moved / "job.yaml")["error"]
    assert error.startswith("data.train: ")
    assert "not what the run trained on" in error


def test_what_it_cannot_replay(tmp_path):
    assert "Give a finished run's output folder" in reproduce(tmp_path)["error"]
    (tmp_path / "result.json").write_text('{"steps": ')
    assert "result.json is damaged" in reproduce(tmp_path)["error"]
    assert "earlier release" in reproduce(ROOT / "tests/fixtures/e296b34/engine/finished")["error"]
