"""Sharded scripts on real workers. They must end with the bits of the unsharded one."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file
from transformers import GPT2LMHeadModel, LlamaForCausalLM

from ddpctl import Error, Job, _shard_choice
from ddpctl._replica import Replica
from harness import ROOT, SCRIPTS, ddpctl, slow
from in_process import small, train, warnings_of

LLAMA, STEPS = SCRIPTS / "llama.py", 40
MODES = ["optimizer", "weights"]
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def unsharded():
    """Its last line."""
    return subprocess.check_output([sys.executable, LLAMA, f"--steps={STEPS}"], text=True).strip()


def run(workers, *words, steps=STEPS, flags=()):
    done = ddpctl("run", f"--local={workers}", *flags, LLAMA, f"--steps={steps}", *words)
    assert done.returncode == 0, done.stderr
    return done.stdout.removeprefix("[rank 0] ").strip(), done.stderr


@pytest.mark.matrix
@pytest.mark.parametrize("transport", ["host", "gloo"])
@pytest.mark.parametrize("workers", [1, 2, 3, 4])
@pytest.mark.parametrize("mode", MODES)
def test_any_number_of_workers_gives_one_digest(unsharded, mode, workers, transport):
    line, log = run(workers, f"--shard={mode}", flags=[f"--env=DDP_TRANSPORT={transport}"])
    assert line == unsharded
    assert "warning" not in log


@pytest.mark.matrix
def test_a_job_goes_from_the_meta_device_through_every_mode(tmp_path, unsharded):
    """The odd steps stop between two updates, so that gradients are part of the state."""
    first, output = tmp_path / "first", tmp_path / "out"
    subprocess.run([sys.executable, LLAMA, "--steps=0", f"--save={first}"], check=True)
    flags = ["--output", output, "--set=checkpoint.every_steps=4"]
    run(
        3, "--shard=weights", f"--init={first}", steps=7, flags=[*flags, "--env=DDP_TRANSPORT=gloo"]
    )
    flags.append("--resume")
    run(2, "--shard=optimizer", steps=13, flags=flags)

    shard = next(output.glob("checkpoints/step-*13.shards/*"))
    shard.write_bytes(shard.read_bytes()[:-9])
    _, log = run(1, steps=21, flags=flags)
    assert "of the checkpoint of step 13, which was skipped" in log
    assert "continuing after step 12" in log

    line, log = run(2, "--shard=weights", f"--save={tmp_path}/saved.pt", flags=flags)
    assert line == unsharded
    assert "warning" not in log
    stored = sorted(each.name[-9:].lstrip("0") for each in output.glob("checkpoints/*"))
    assert stored == ["36.ckpt", "36.shards", "40.ckpt", "40.shards"]
    saved, loaded = torch.load(tmp_path / "saved.pt"), LlamaForCausalLM.from_pretrained(output)
    del saved["mean_loss"]
    torch.testing.assert_close(loaded.state_dict(), saved, rtol=0, atol=0)


class Training:
    """Slowly, until `ends_with`. Each worker is a host with a disk of its own."""

    def __init__(self, cluster, folder, mode, names, *flags):
        self.cluster, self.folder, self.generation = cluster, folder, 0
        for name in names:
            self.start(name)
        (folder / "pace").touch()
        flags = ["--detach", f"--env=PACE={folder}/pace", *flags, LLAMA]
        words = [f"--shard={mode}", f"--steps={STEPS}", "--output=out"]
        self.id = cluster.ask("run", *flags, *words)["id"]

    def start(self, name):
        disk = {"XDG_STATE_HOME": str(self.folder / name)}
        self.cluster.start_worker(name, "--allow-commands", "--threads=1", "--host", name, env=disk)

    def log(self):
        return self.cluster.run("logs", self.id).stdout

    def until_it_trains(self, workers, steps=1):
        def trains(job):
            assert "end_time" not in job, self.log()
            plan = job.get("plan", {})
            is_new = plan.get("generation") == job["generation"] > self.generation
            done = job.get("progress", {}).get("step", 0) - plan.get("first_step", 0)
            return is_new and plan["workers"] == workers and done >= steps

        job = self.cluster.await_job(self.id, trains, f"to train on {workers}", timeout=120)
        self.generation = job["generation"]
        return job

    def ends_with(self, line):
        (self.folder / "pace").unlink()
        job = self.cluster.await_end(self.id, timeout=120)
        assert (job["state"], job["exact"]) == ("succeeded", True), self.log()
        assert line in self.log()
        return job


@pytest.mark.parametrize("mode", [slow("optimizer"), "weights"])
def test_a_lost_host_loses_no_checkpoint(cluster, tmp_path, unsharded, mode):
    job = Training(
        cluster, tmp_path, mode, "abc", "--workers=1-3", "--set=checkpoint.every_steps=3"
    )
    lost = job.until_it_trains(3, steps=6)["members"][0]["worker"]
    cluster.workers[lost].kill()
    shutil.rmtree(tmp_path / lost)
    assert job.ends_with(unsharded)["plan"]["first_step"] >= 3
    assert "a lost worker took its shards along" in job.log()


@pytest.mark.parametrize("mode", ["optimizer", slow("weights")])
def test_a_planned_leave_loses_nothing(cluster, tmp_path, unsharded, mode):
    job = Training(cluster, tmp_path, mode, "ab", "--workers=1-2")
    leaver = job.until_it_trains(2)["members"][0]["worker"]
    assert cluster.ask("pause", job.id)["state"] == "paused"
    paused_at = cluster.ask("status", job.id)["progress"]["step"]
    cluster.ask("resume", job.id)
    assert job.until_it_trains(2)["plan"]["first_step"] >= paused_at

    (stayer,) = set("ab") - {leaver}
    script = cluster.trainer_of(stayer).children()[0]
    cluster.ask("drain", leaver)
    job.until_it_trains(1)
    assert cluster.trainer_of(stayer).children()[0] == script
    job.ends_with(unsharded)
    assert "took its shards along" not in job.log()


@pytest.mark.matrix
@pytest.mark.parametrize("mode", ["optimizer", "weights"])
def test_a_worker_that_joins_gets_its_share(cluster, tmp_path, unsharded, mode):
    job = Training(cluster, tmp_path, mode, "a", "--workers=1-2", "--env=PACE_SECONDS=0.6")
    job.until_it_trains(1)
    job.start("b")
    job.until_it_trains(2)
    job.ends_with(unsharded)


@pytest.mark.parametrize(
    ("mode", "line", "message"),
    [
        ("optimizer", "optimizer.state_dict()", "state_dict would be only this rank's part"),
        ("weights", "job.leads and model.weight.sum()", "a use of weight, which is sharded,"),
    ],
)
def test_what_needs_another_ranks_shard_is_refused(tmp_path, mode, line, message):
    (tmp_path / "train.py").write_text(
        "import torch, ddpctl; model = torch.nn.Linear(2, 2)\n"
        "optimizer = torch.optim.Adam(model.parameters())\n"
        f"job = ddpctl.Job(model, optimizer, [0], global_batch=1, shard={mode!r})\n{line}"
    )
    job = json.loads(ddpctl("run", "--local=2", "--json", tmp_path / "train.py").stdout)
    assert message in job["error"]


def wide():
    """8 MB of weights."""
    return torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(8)))


@pytest.mark.parametrize(("room", "mode"), [(60, None), (42, "optimizer"), (30, "weights")])
def test_auto_takes_the_least_sharding_that_fits(monkeypatch, room, mode):
    model = wide()
    replica = Replica(model, torch.optim.SGD(model.parameters(), momentum=0.9), CPU, True)
    monkeypatch.setattr(_shard_choice, "_room", lambda *_: room * 1e6)
    chosen, reason = _shard_choice.choose_mode(replica, 4, None)
    assert chosen == mode
    assert "33.6 MB unsharded" in reason


def test_a_memory_limit_shards_and_warns_when_it_is_passed(tmp_path, capfd):
    job, model, optimizer = small(memory_limit="1MB", output=tmp_path)
    train(job, model, optimizer)
    assert 'shard="auto" takes "weights"' in capfd.readouterr().err
    assert "more than its memory_limit" in warnings_of(job, tmp_path)[0]


def test_what_cannot_be_sharded_is_named():
    model = wide()
    with pytest.raises(Error, match="cannot take the optimizer LBFGS"):
        Job(model, torch.optim.LBFGS(model.parameters()), [0], global_batch=1, shard="optimizer")
    model[3].compile()
    with pytest.raises(Error, match="cannot take 3, which is compiled"):
        small(model=model, shard="weights")
    model = torch.nn.Embedding(10, 2, sparse=True)
    with pytest.raises(Error, match="weight has a sparse gradient"):
        train(*small(torch.arange(10), model, shard="weights"))


def test_first_weights_that_do_not_fit_are_named(tmp_path):
    file = tmp_path / "model.safetensors"
    for content, message in [
        ({"weight": torch.ones(3, 3)}, r"weight has the shape \[3, 3\]"),
        ({"other": torch.ones(1)}, "has none of the model's tensors"),
        ({"weight": torch.ones(2, 3)}, "bias is on the meta device"),
    ]:
        save_file(content, file)
        with pytest.raises(Error, match=message):
            small(model=torch.nn.Linear(3, 2, device="meta"), init=tmp_path)
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(Error, match="init: cannot read"):
        small(init=file)


@pytest.mark.pretrained
@pytest.mark.timeout(900)
def test_distilgpt2_stays_under_a_limit_that_the_unsharded_job_exceeds(tmp_path):
    def fine_tune(name, *flags):
        words = ["--local=4", "--json", "--output", tmp_path / name, *flags]
        script = [ROOT / "examples/gpt/fine_tune.py", "--steps=3", *(["--unsharded"] * (not flags))]
        done = ddpctl("run", *words, *script)
        assert done.returncode == 0, done.stderr
        job = json.loads(done.stdout)
        return job["result"], [each["times"]["peak_resident_bytes"] for each in job["members"]]

    (sharded, peaks), (whole, whole_peaks) = (
        fine_tune("a", "--set=memory_limit=2.6GB"),
        fine_tune("b"),
    )
    print("peaks:", peaks, "unsharded:", whole_peaks)
    assert max(peaks) < 2.6e9 < min(whole_peaks)
    assert (sharded["weights_digest"], sharded["plan"]["warnings"]) == (whole["weights_digest"], [])
    assert not GPT2LMHeadModel.from_pretrained(tmp_path / "a", output_loading_info=True)[1][
        "missing_keys"
    ]
