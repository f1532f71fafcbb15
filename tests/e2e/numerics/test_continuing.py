"""Going on from a run: other rates, its checkpoints as weights, and its validation split."""

import onnx
import pytest
import torch
from torch import nn

import reference
from harness import ddpctl
from reference import export_with, weights_of, write_job

SGD = {"lr": 0.1, "momentum": 0.9}
SPEC = {"optimizer": SGD, "global_batch": 4, "micro_batch": 2, "steps": 4}


@pytest.fixture
def parts(tmp_path):
    model = nn.Sequential(nn.Conv2d(2, 20, 2), nn.Flatten(), nn.Linear(80, 3))
    x, y = torch.randn(12, 2, 3, 3), torch.randint(3, (12,))
    export_with("old", model, [x], tmp_path / "model.onnx")
    return model, [x], y


def test_a_resume_changes_the_rates_on_request_and_records_it(tmp_path, parts):
    model, inputs, labels = parts
    job = write_job(tmp_path, inputs, labels, schedule={"type": "linear"}, **SPEC)
    job.train_alone()
    output = job.output
    longer = {"output": output, "steps": 8, "optimizer.lr": 0.2}
    refusal = job.run(1, longer, ["--resume"]).stderr
    assert "schedule.steps was 4 and is now 8" in refusal
    assert "Add --reschedule" in refusal
    assert "seed was 0" in job.run(1, longer | {"seed": 1}, ["--reschedule"]).stderr
    assert "rescheduled after step 4" in job.run(2, longer, ["--reschedule"]).stdout
    idle = job.run(1, longer | {"steps": 9, "schedule.steps": 8}, ["--resume"])
    assert "the last 1 step would train at a rate of 0" in idle.stdout

    job.output = output
    (change,) = job.result()["plan"]["reschedules"]
    assert change["step"] == 4
    assert change["changes"] == ["optimizer.lr from 0.1 to 0.2", "schedule.steps from 4 to 8"]
    factors = [1 - n / 4 for n in range(4)] + [2 * (1 - n / 8) for n in range(4, 10)]
    assert [line["lr"] for line in job.metrics()] == pytest.approx([x / 10 for x in factors[:9]])
    optimizer = torch.optim.SGD(model.parameters(), **SGD)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factors.__getitem__)
    losses = reference.train(*parts, SPEC | {"steps": 9}, optimizer, scheduler=scheduler)
    reference.assert_agrees(job, model, losses)


@pytest.mark.parametrize("workers", [1, 2], ids=["whole", "in_shards"])
def test_a_checkpoint_serves_as_weights(tmp_path, cluster, parts, workers):
    _, inputs, labels = parts
    spec = SPEC | {"data": {"validation_split": 0.25}, "freeze": ["0.bias"]}
    job = write_job(tmp_path, inputs, labels, **spec)
    job.train(workers, {"shard_optimizer": True, "steps": 2})
    checkpoint = job.output / "checkpoints/step-000000002.ckpt"
    assert checkpoint.with_suffix(".shards").exists() == (workers > 1)
    expected, weights = job.train_alone({"steps": 2})["validation"], weights_of(job)
    for flags in ([], ["--weights", checkpoint], ["--split", "validation"]):
        score = job.use("evaluate", *flags)
        assert (score["samples"], score["loss"]) == (3, expected["loss"])
    assert job.use("predict", "--weights", checkpoint) == job.use("predict")

    cluster.start_workers("a")
    assert cluster.run(*job.arguments({"init": checkpoint, "optimizer.lr": 0})).returncode == 0
    assert job.result()["plan"]["warnings"] == []
    torch.testing.assert_close(weights_of(job), weights, rtol=0, atol=0)

    (job.output / "model.safetensors").unlink()
    assert (
        "step-000000004.ckpt"
        in ddpctl("evaluate", job.path, "--set", f"output={job.output}").stderr
    )
    checkpoint.write_bytes(checkpoint.read_bytes()[:-1])
    assert "its checksum is wrong" in job.refusal({"init": checkpoint})


def test_inspect_finds_external_data_beside_a_bare_name(tmp_path):
    export_with("old", nn.Linear(30, 30), [torch.zeros(2, 30)], tmp_path / "model.onnx")
    onnx.save(onnx.load(tmp_path / "model.onnx"), tmp_path / "m.onnx", save_as_external_data=True)
    assert "930 trained parameters" in ddpctl("inspect", "m.onnx", cwd=tmp_path).stdout
