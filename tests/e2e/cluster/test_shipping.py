"""Models and results on their way through the coordinator."""

import hashlib
import shutil
import stat
from pathlib import Path

import onnx
import pytest

from harness import summary, wait_for


def test_a_job_needs_no_shared_model_or_output(secured, job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = job.train()
    (data := tmp_path / "data").mkdir()
    for path in [*tmp_path.glob("*-x.gz"), *tmp_path.glob("*-y")]:
        shutil.move(path, data)
    model = onnx.load(tmp_path / "lenet.onnx")
    onnx.save(model, tmp_path / "lenet.onnx", save_as_external_data=True, location="weights.bin")
    settings = {
        f"data.{s}": f"{{inputs: data/{s}-x.gz, labels: data/{s}-y}}" for s in ("train", "test")
    }
    for name in "ab":
        secured.start_worker(name, "--threads", 1, "--read-root", data)

    done = secured.run(*job.arguments({**settings, "workers": 2}), by="user")
    assert done.returncode == 0, done.stderr
    assert summary(job.result()) == summary(expected)

    for file in secured.ask("download", 1, tmp_path / "again")["files"]:
        content = (tmp_path / "again" / file["name"]).read_bytes()
        assert hashlib.sha256(content).hexdigest() == file["sha256"]
        assert content == (job.output / file["name"]).read_bytes()

    (tmp_path / "again/model.onnx").write_text("mine")
    assert "another run's" in secured.run("download", 1, tmp_path / "again").stderr
    assert (tmp_path / "again/model.onnx").read_text() == "mine"


def test_missing_data_is_found_before_training(cluster, job):
    cluster.start_workers("a")
    done = cluster.run(*job.arguments({"data.test.labels": "/nowhere/labels"}))
    assert "data.test.labels: /nowhere/labels" in done.stderr
    assert "shared storage" in done.stderr
    assert not job.output.exists()


def test_download_says_why_there_is_nothing(cluster, job, tmp_path):
    job_id = cluster.submit(job, {"ship": "false"})
    assert "has not ended" in cluster.run("download", job_id, tmp_path / "to").stderr
    cluster.start_workers("a")
    cluster.await_end(job_id)
    assert "ship: false" in cluster.run("download", job_id, tmp_path / "to").stderr
    assert not (tmp_path / "to").exists()


def test_an_upload_must_fit_the_coordinator(empty_cluster, job):
    empty_cluster.start_coordinator("--keep-bytes", "50KB")
    assert "--keep-bytes" in empty_cluster.run(*job.arguments()).stderr
    assert empty_cluster.ask("jobs")["jobs"] == []


@pytest.mark.matrix
def test_results_may_be_larger_than_an_upload(empty_cluster, tmp_path):
    empty_cluster.start_coordinator("--state", tmp_path / "state.db")
    empty_cluster.start_worker("a", "--allow-commands", env={"XDG_STATE_HOME": str(tmp_path)})
    (tmp_path / "code").mkdir()
    (tmp_path / "code/train.py").write_text(
        "import torch, ddpctl; model = torch.nn.Linear(2, 2)\n"
        "ddpctl.Job(model, torch.optim.SGD(model.parameters()), [0], global_batch=1)\n"
        f"open('{tmp_path}/out/large', 'w').truncate(4_600_000_000)"
    )
    done = empty_cluster.run("run", "--output", tmp_path / "out", tmp_path / "code/train.py")
    assert done.returncode == 0, done.stderr
    empty_cluster.ask("download", 1, tmp_path / "fetched")
    assert (tmp_path / "fetched/large").stat().st_size == 4_600_000_000
    shutil.rmtree(tmp_path)


def test_a_shipped_folder_is_guarded_by_locks_that_nfs_shares(cluster, tmp_path):
    """NFS passes on a lock only if it is on a regular file that is open for writing."""
    (tmp_path / "code").mkdir()
    cluster.start_worker("a", "--allow-commands")
    command = ["--workdir", tmp_path / "code", "--no-python", "sh", "-c", "echo begun; sleep 999"]
    job_id = cluster.ask("run", "--detach", *command)["id"]
    wait_for(lambda: "begun" in cluster.run("logs", job_id).stdout, "the command")
    process = Path(f"/proc/{cluster.trainer_of('a').pid}")
    held = [
        process / "fd" / each.name
        for each in process.glob("fdinfo/*")
        if "FLOCK" in each.read_text()
    ]
    (lock,) = (
        each for each in held if "/work/" in str(each.readlink()).removeprefix(str(tmp_path))
    )
    assert lock.is_file()
    assert lock.lstat().st_mode & stat.S_IWUSR
