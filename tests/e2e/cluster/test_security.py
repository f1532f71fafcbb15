"""Tokens, roots and strangers. access_table.py has the roles of each RPC and route."""

import json
import os
import subprocess
import sys

import grpc
import psutil
import pytest

from harness import BIN, FOREVER, Job, contents, ddpctl
from secured import call


def refusal(program, *flags):
    done = subprocess.run(
        [BIN / program, *map(str, flags)], capture_output=True, text=True, timeout=30
    )
    assert done.returncode == 1
    return done.stderr


@pytest.mark.parametrize("flag", ["--listen", "--http"])
def test_an_open_coordinator_must_be_asked_for(flag):
    flags = {"--listen": "127.0.0.1:0", "--http": "off", flag: "0.0.0.0:0"}
    said = refusal("ddp-coordinator", *(f"{name}={value}" for name, value in flags.items()))
    assert "ddpctl init" in said
    assert "--insecure" in said


def test_init_keeps_secrets_private_and_overwrites_nothing(tmp_path):
    assert ddpctl("init", tmp_path, "--host", "head").returncode == 0
    first = contents(tmp_path)
    assert all(path.stat().st_mode & 0o77 == 0 for path in first if path.suffix != ".pem")
    assert ddpctl("init", tmp_path, "--host", "head").returncode == 0
    assert "is not for other" in ddpctl("init", tmp_path, "--host", "other").stderr
    assert contents(tmp_path) == first


def test_a_wrong_set_up_is_explained(secured, tmp_path):
    ddpctl("init", tmp_path / "other")
    ours, theirs = secured.access("user"), tmp_path / "other"
    cases = {
        (): "--ca",
        ours[:2]: "--token-file",
        ("--ca", theirs / "ca.pem", *ours[2:]): "ca.pem",
        (*ours[:2], "--token-file", theirs / "user.token"): "token",
    }
    for flags, words in cases.items():
        assert words in refusal("ddpctl", "--coordinator", secured.address, *flags, "status")
    assert "worker" in refusal("ddp-worker", "--coordinator", secured.address, *ours)


def test_jobs_belong_to_their_owner(secured, job):
    secured.add_token("other", "user")
    job_id = json.loads(secured.run("--json", *job.arguments(), "--detach", by="user").stdout)["id"]
    for command in (["cancel"], ["pause"], ["resume"], ["download"], ["scale", 2]):
        done = secured.run(command[0], job_id, *command[1:], by="other")
        assert done.returncode == 1
        assert "user" in done.stderr
    assert secured.run("pause", job_id, by="user").returncode == 0
    assert secured.run("cancel", job_id, by="admin").returncode == 0


def test_revoking_ends_streams_and_lasts(secured, tmp_path):
    def restart():
        secured.coordinator.kill()
        secured.coordinator.wait()
        secured.start_coordinator("--state", tmp_path / "db")

    restart()
    secured.add_token("kept", "viewer")
    secured.start_workers("a")
    with secured.fetch("/v1/watch") as stream:
        for name in ("viewer", "worker"):
            assert secured.run("token", "revoke", name).returncode == 0
        stream.read()
    assert secured.workers["a"].wait(30) == 1
    assert "admin" in secured.run("token", "revoke", "admin").stderr
    restart()
    assert [secured.run("status", by=name).returncode for name in ("viewer", "kept")] == [1, 0]
    stored = b"".join(
        path.read_bytes() for path in [*tmp_path.glob("db*"), secured.secrets / "tokens"]
    )
    assert not any(secured.token(name).encode() in stored for name in ("kept", "admin"))


def test_bad_messages_are_refused(secured):
    submit, token = "/ddp.v1.JobService/SubmitJob", secured.token("user")
    with secured.channel() as channel:
        assert (
            call(channel, submit, token, [bytes(49_000_000)]) == grpc.StatusCode.RESOURCE_EXHAUSTED
        )
        assert call(channel, submit, token, [b"\xff" * 100]) != grpc.StatusCode.OK
    assert secured.ask("jobs")["jobs"] == []


def field(number, content):
    return bytes([number << 3 | 2, len(content)]) + content


@pytest.mark.parametrize(
    "chunk",
    [
        field(1, b"../escape") + field(2, b"x"),
        field(1, b"model") + field(2, b"x") + field(3, b"0" * 64) + b"\x20\x01",
        field(1, b"model") + field(2, b"x"),
    ],
    ids=["outside", "checksum", "cut off"],
)
def test_a_damaged_upload_is_refused(secured, chunk):
    with secured.channel() as channel:
        code = call(channel, "/ddp.v1.JobService/UploadModel", secured.token("user"), [chunk])
    assert code in (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.DATA_LOSS)


def test_jobs_keep_to_the_roots(secured, job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data, runs, outside = tmp_path / "data", tmp_path / "runs", tmp_path / "outside"
    for folder in (data, runs, outside):
        folder.mkdir()
    for name in ("train-x.gz", "train-y", "test-x.gz", "test-y"):
        (data / name).write_bytes((tmp_path / name).read_bytes())
    (data / "link").symlink_to(tmp_path / "train-y")
    (runs / "link").symlink_to(outside)
    secured.start_worker("a", "--threads", 1, "--read-root", data, "--write-root", runs)
    inside = {
        f"data.{s}": f"{{inputs: data/{s}-x.gz, labels: data/{s}-y}}" for s in ("train", "test")
    }
    escapes = [
        ("data.train.labels", "train-y"),
        ("data.train.labels", "data/../train-y"),
        ("data.train.labels", "data/link"),
        ("output", "runs/link/out"),
    ]
    for key, path in escapes:
        error = secured.await_end(secured.submit(job, {**inside, key: path}))["error"]
        assert f"{key}: " in error
        assert "outside the folders" in error
    assert not list(outside.iterdir())
    assert secured.run(*job.arguments({**inside, "output": "runs/out"})).returncode == 0
    assert (runs / "out/model.onnx").exists()


PRYING = """
import os, sys
print(dict(os.environ))
for path, mode in zip(sys.argv[1::2], sys.argv[2::2]):
    try:
        open(path, mode).close()
        print("opened", path)
    except PermissionError:
        print("denied", path)
"""


def test_a_command_gets_no_token_and_no_other_files(secured, tmp_path):
    (work := tmp_path / "work").mkdir()
    (work / "pry.py").write_text(PRYING)
    token, log = secured.token("worker"), tmp_path / "worker.log"
    with log.open("w") as output:
        flags = ("--allow-commands", "--read-root", work, "--read-root", sys.prefix)
        unprivileged = ("setpriv", "--bounding-set=-all") if os.geteuid() == 0 else ()
        secured.start_worker(
            "a", *flags, prefix=unprivileged, env={"DDP_TOKEN": token}, stderr=output
        )
    if "no Landlock" in log.read_text():
        pytest.skip("this kernel has no Landlock")
    tries = {secured.secrets / "worker.token": "r", tmp_path / "new": "w", work / "pry.py": "a"}
    tries[f"/proc/{secured.workers['a'].pid}/environ"] = "r"
    command = ["python3", "pry.py", *(str(word) for pair in tries.items() for word in pair)]
    done = secured.run("submit", Job.write(work, {"command": command, "env": {"KEY": "mine"}}).path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("denied") == len(tries)
    assert "'KEY': 'mine'" in done.stdout
    assert token not in done.stdout + done.stderr + log.read_text()
    assert secured.ask("status", 1)["spec"]["env"] == {"KEY": "(hidden)"}


def test_trainers_stop_listening_once_they_are_joined(cluster, job):
    cluster.start_workers("a", "b", apart=True)
    cluster.await_progress(cluster.submit(job, {**FOREVER, "workers": 2}))
    sockets = [s for name in "ab" for s in cluster.trainer_of(name).net_connections("tcp")]
    assert [s.status for s in sockets] == [psutil.CONN_ESTABLISHED] * 2
