"""A strategy changes speed and memory, never the result."""

import json
import re
import shutil

import pytest
import torch
from torch import nn

import ddpctl
from elastic import assert_undisturbed, await_training
from harness import FOREVER, Job, slow, summary, wait_for
from reference import write_job
from small_gpt import CONTEXT, SmallGpt, read_text

STRATEGIES = {
    "ddp": {},
    "sharded ddp": {"shard_optimizer": True},
    "data_parallel": {"strategy": "data_parallel"},
    "model_parallel": {"strategy": "model_parallel"},
}
PIPELINE = STRATEGIES["model_parallel"]
ADAM = {"optimizer": "{type: adamw}", "clip_grad_norm": 0.3}


@pytest.fixture
def gpt(tmp_path):
    (tmp_path / "text.bin").write_bytes(read_text([])[:3000])
    ddpctl.export(SmallGpt(), torch.zeros(2, CONTEXT).long(), tmp_path / "gpt.onnx")
    files = {"inputs": "text.bin"}
    data = {"train": files, "test": files, "tokens": {"context": CONTEXT, "dtype": "uint8"}}
    spec = {"model": "gpt.onnx", "data": data, "global_batch": 7, "micro_batch": 2}
    return Job.write(tmp_path, spec | {"steps": 1, "output": "out"})


@pytest.fixture
def heavy(tmp_path):
    """Four layers of 1 MB, and little else."""
    model = nn.Sequential(*(nn.Sequential(nn.Linear(500, 500), nn.ReLU()) for _ in range(4)))
    inputs = torch.randn(40, 500)
    ddpctl.export(model, inputs[:2], tmp_path / "model.onnx")
    spec = {"optimizer": {"type": "adamw"}, "global_batch": 16, "micro_batch": 2, "steps": 4}
    return write_job(tmp_path, [inputs], torch.arange(40), **spec)


def status_of(job, workers, settings):
    done = job.run(workers, settings, ["--json"])
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def sizes(state, name):
    return [member["times"][name] for member in state["members"]]


@pytest.mark.parametrize(
    ("alias", "name"), [("parameter_server", "data_parallel"), ("Pipeline", "model_parallel")]
)
def test_a_strategy_has_two_names(job, alias, name):
    state = status_of(job, 2, {"strategy": alias, "steps": 1})
    assert state["spec"]["strategy"] == state["plan"]["strategy"] == name


@pytest.mark.parametrize("model", ["job", slow("gpt")])
def test_one_result_under_every_strategy_and_after_resuming_under_another(request, model):
    job, settings = request.getfixturevalue(model), ADAM | {"steps": 6}
    expected, metrics = summary(job.train(1, settings)), job.metrics()
    for name, strategy in STRATEGIES.items():
        for workers in (1, 2, 3, 4):
            result = job.train(workers, settings | strategy)
            assert result["plan"]["strategy"] == (name if workers > 1 else "ddp")
            assert (summary(result), job.metrics()) == (expected, metrics), (name, workers)
        shutil.rmtree(job.output)

    output = job.scratch / "relay"
    for steps, strategy in enumerate([*STRATEGIES.values(), PIPELINE | {"stages": 2}, {}], 1):
        changes = settings | strategy | {"steps": steps, "output": output}
        done = job.run(2 + steps % 3, changes, ["--resume"] if steps > 1 else [])
        assert done.returncode == 0, done.stderr
    job.output = output
    assert (summary(job.result()), job.metrics()) == (expected, metrics)


@pytest.mark.parametrize(
    ("workers", "stages", "starts"),
    [
        (2, "[conv*, fc*]", ["conv1.weight", "fc1.weight"]),
        (5, "[conv1 conv2 fc1, fc2 fc3]", ["conv1.weight", "fc2.weight"]),
        (3, "[conv1, fc1, fc3]", ["conv1.weight", "fc1.weight", "fc3.weight"]),
    ],
)
def test_stages_by_name_with_replicas_and_workers_left_over(job, workers, stages, starts):
    settings = {"freeze": "conv1", "data.validation_split": 0.2, "optimizer.lr": 0.3}
    settings |= {"evaluation": "{every_steps: 2, early_stopping: {patience: 2}}"}
    expected = job.train(1, settings)
    assert expected["validation"]["step"] < expected["steps"]
    result = job.train(workers, settings | PIPELINE | {"stages": stages})
    assert result["plan"]["stages"] == starts
    assert (summary(result), result["validation"]) == (summary(expected), expected["validation"])


def test_a_cut_beside_batch_norm_changes_no_bit(tmp_path):
    """Without a cut, BatchNorm's sums run inside the convolutions' loops over samples."""
    layers = [nn.Conv2d(3, 40, 3), nn.BatchNorm2d(40), nn.ReLU(), nn.Conv2d(40, 8, 1)]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    inputs = torch.randn(8, 3, 33, 31)
    ddpctl.export(model, inputs[:2], tmp_path / "model.onnx")
    job = write_job(tmp_path, [inputs], torch.arange(8), global_batch=8, micro_batch=4, steps=3)
    cut = PIPELINE | {"stages": "['0', '1', '3']"}
    assert job.train(3, cut)["weights_digest"] == job.train(1)["weights_digest"]


def test_one_result_on_gpus(gpus, job):
    settings = ADAM | {"steps": 5, "device": "cuda"}
    results = [job.train(gpus, settings | strategy) for strategy in STRATEGIES.values()]
    assert all(summary(result) == summary(results[0]) for result in results)


@pytest.mark.parametrize("name", ["sharded ddp", "data_parallel", "model_parallel"])
def test_a_lost_piece_of_state_comes_from_the_last_checkpoint(cluster, job, name):
    cluster.start_workers("a", "b", "c")
    settings = FOREVER | STRATEGIES[name] | {"workers": "{min: 1, max: 3}"}
    job_id = cluster.submit(job, settings | {"checkpoint.every_steps": 997})
    wait_for(lambda: any(job.output.glob("checkpoints/*.ckpt")), "a checkpoint")
    before = await_training(cluster, job_id, ["a", "b", "c"])
    cluster.workers["a"].kill()
    after = await_training(cluster, job_id, ["b", "c"], before)
    assert after["plan"]["first_step"] % 997 == 0 < after["plan"]["first_step"]
    assert_undisturbed(cluster, job, job_id)


def test_a_damaged_shard_is_named_and_the_checkpoint_before_is_used(heavy):
    expected = heavy.train(1, {"steps": 6})["weights_digest"]
    sharded = STRATEGIES["sharded ddp"] | {"checkpoint": "{every_steps: 2, keep: 2}"}
    heavy.train(4, sharded)
    shards = list(heavy.output.glob("checkpoints/step-*4.shards/*"))
    assert [each.stat().st_size for each in shards] == pytest.approx([3e6] * 4, rel=0.1)
    shards[0].write_bytes(shards[0].read_bytes()[::-1])
    done = heavy.run(
        2, PIPELINE | {"steps": 6, "output": shards[0].parents[2]}, ["--resume", "--json"]
    )
    state = json.loads(done.stdout)
    assert f"no worker has a sound copy of {shards[0]}" in done.stderr
    assert (state["plan"]["first_step"], state["result"]["weights_digest"]) == (2, expected)


@pytest.mark.parametrize("lost", [0, slow(2)])
def test_shards_outlive_any_host_without_shared_storage(cluster, job, tmp_path_factory, lost):
    disks = {name: tmp_path_factory.mktemp(name) for name in "abc"}
    for name, disk in disks.items():  # The output is outside their roots, so each keeps its own.
        flags = "--threads=1", f"--host={name}", f"--read-root={job.scratch}"
        cluster.start_worker(name, *flags, env={"XDG_STATE_HOME": str(disk)})
    settings = ADAM | STRATEGIES["sharded ddp"] | {"steps": 3000}
    job_id = cluster.submit(
        job, settings | {"workers": "{min: 1, max: 3}", "checkpoint.every_steps": 200}
    )
    name = await_training(cluster, job_id, list("abc"))["members"][lost]["worker"]
    wait_for(lambda: all(any(each.rglob("*.ckpt")) for each in disks.values()), "a checkpoint")
    cluster.workers[name].kill()
    shutil.rmtree(disks[name], ignore_errors=True)
    ended = cluster.await_end(job_id)
    assert (ended["plan"]["workers"], ended["plan"]["first_step"] >= 200) == (2, True)
    assert ended["result"]["weights_digest"] == job.train(1, settings)["weights_digest"]


@pytest.mark.parametrize(
    "settings", [STRATEGIES["data_parallel"], PIPELINE | {"stages": 2}], ids=["owner", "replicas"]
)
def test_survivors_that_have_all_pieces_need_no_checkpoint(cluster, job, settings):
    cluster.start_workers("a", "b", "c", "d")
    job_id = cluster.submit(job, FOREVER | settings | {"workers": "{min: 1, max: 4}"})
    state = await_training(cluster, job_id, list("abcd"))
    # Now and then a kill finds the survivors a step apart, and they rightly go back.
    for _ in range(8):
        cluster.trainer_of(state["members"][3]["worker"]).kill()
        reached = state["progress"]["step"]
        state = await_training(cluster, job_id, list("abcd"), state)
        log = cluster.run("logs", job_id).stdout.rpartition("failed")[2]
        if "going back" not in log:
            break
        # Until the next report, the progress is still that from before they went back.
        shown = state["progress"]
        state = cluster.await_job(job_id, lambda now, old=shown: now["progress"] != old, "to go on")
    assert state["plan"]["first_step"] >= reached
    cluster.ask("scale", job_id, 1)
    await_training(cluster, job_id, ["a"], state)
    assert_undisturbed(cluster, job, job_id)


def least_bytes(job, workers):
    refusal = job.run(workers, {"memory_limit": 1000}).stderr
    return int(re.search(r"needs ([\d,]+) bytes", refusal)[1].replace(",", ""))


def test_weights_are_packed_once_a_step_only_if_there_is_room(heavy):
    def train(settings):
        result = heavy.train_alone(settings | {"profile": True})
        return "pack weights" in {each["name"] for each in result["profile"]}, result[
            "weights_digest"
        ]

    packs, digest = train({})
    assert packs
    assert train({"memory_limit": least_bytes(heavy, 1)}) == (False, digest)


def test_a_model_that_is_too_large_for_ddp_trains_in_stages(heavy):
    whole = status_of(heavy, 1, {})
    limit = {"memory_limit": int(0.8 * least_bytes(heavy, 2))}
    done = heavy.run(2, limit)
    assert done.returncode == 1
    assert re.search(r"needs [\d,]+ bytes, and [\d,]+ are its memory_limit", done.stderr)
    assert "with strategy: model_parallel, stages: 2 on 2 workers" in done.stderr
    for strategy in ("model_parallel", "auto"):
        state = status_of(heavy, 2, limit | {"strategy": strategy})
        assert max(sizes(state, "planned_bytes")) <= limit["memory_limit"]
        assert state["result"]["weights_digest"] == whole["result"]["weights_digest"]
    assert "simplest that fits" in state["plan"]["strategy_reason"]
    assert status_of(heavy, 2, {"strategy": "auto"})["plan"]["strategy"] == "ddp"
    assert (
        "no strategy: the least is"
        in heavy.run(2, {"strategy": "auto", "memory_limit": "2MB"}).stderr
    )


def test_sharded_workers_each_hold_a_quarter_of_the_optimizers_state(heavy):
    (whole,) = sizes(status_of(heavy, 1, {}), "optimizer_bytes")
    assert whole == pytest.approx(2 * 4 * 4 * 500 * 501, rel=0.001)
    shards = sizes(status_of(heavy, 4, STRATEGIES["sharded ddp"]), "optimizer_bytes")
    assert sum(shards) == whole
    assert shards == pytest.approx([whole / 4] * 4, rel=0.02)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"stages": "[conv*, head]"}, 'pattern "head", which fits none of the 10 parameters'),
        (
            {"stages": "[conv1 fc3, fc1]"},
            'cycle: "fc3.weight" is in stage 1 (conv1 fc3), but needs',
        ),
        ({"stages": "[fc*, conv*]"}, "With stages: 2, they would begin at conv1.weight"),
        ({"stages": 3}, "at most 2 workers. Give it 3 workers, or set stages: 2"),
        ({"stages": "conv1"}, "a list with an entry for each stage"),
        ({"shard_optimizer": True}, "shard_optimizer is for strategy: ddp"),
        ({"verify": 0.1}, "verify needs workers that each hold all"),
        ({"memory_limit": 20}, "with its unit"),
    ],
)
def test_a_plan_that_cannot_work_is_explained(job, settings, complaint):
    done = job.run(2, PIPELINE | settings)
    assert done.returncode == 1
    assert complaint in done.stderr
    assert not job.output.exists()
