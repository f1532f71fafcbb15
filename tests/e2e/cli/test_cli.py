import json
import os
import pty
import signal
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from harness import BIN, FOREVER, ddpctl, is_gone, wait_for


@pytest.mark.parametrize(
    "command", ["submit", "status", "jobs", "workers", "logs", "cancel", "doctor"]
)
def test_help(command):
    assert command in ddpctl("--help").stdout
    done = ddpctl(command, "--help")
    assert done.returncode == 0
    assert "--json" in done.stdout


def test_usage_errors(job):
    assert ddpctl().returncode == 2
    assert ddpctl("sumbit").returncode == 2
    assert "--local takes auto or a number" in job.run(0).stderr
    assert "--detach" in json.loads(job.run(flags=["--detach", "--json"]).stdout)["error"]
    assert "--local starts 1" in job.run(1, {"workers": 2}).stderr


def test_piped_output_is_plain_lines(job):
    done = job.run(2)
    assert done.stderr == ""
    assert "\x1b" not in done.stdout
    assert "device: 2 \N{MULTIPLICATION SIGN} CPU (" in done.stdout
    assert f"model: {job.output}/model.safetensors" in done.stdout


def test_each_validation_is_shown(job):
    shown = job.run(2, {"data.validation_split": 0.2}).stdout
    scores = job.metrics("validation.jsonl")
    assert len(scores) == 3
    for score in scores:
        assert shown.count(f"validation after step {score['step']}: loss {score['loss']:.4f}") == 1


def test_json_output_is_one_object(job):
    printed = json.loads(job.run(flags=["--json"]).stdout)
    assert printed["state"] == "succeeded"
    assert printed["result"] == job.result()
    assert (printed["result"]["steps"], printed["result"]["samples"]) == (15, 690)


def test_a_terminal_gets_a_bar(job):
    ours, theirs = pty.openpty()
    command = [BIN / "ddpctl", *job.arguments({"epochs": 300}), "--local", "1"]
    with subprocess.Popen(command, stdout=theirs, env={**os.environ, "TERM": "xterm"}) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while block := os.read(ours, 4096):
                shown += block
    os.close(ours)
    assert process.returncode == 0
    assert b"[#" in shown
    assert b" left\r\x1b[K" in shown


def test_proxy_variables_do_not_capture_local_calls(job):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{unused.getsockname()[1]}"
        names = ("http_proxy", "https_proxy", "grpc_proxy")
        result = job.train(2, env={**dict.fromkeys(names, proxy), "no_proxy": ""})
    assert result["state"] == "succeeded"


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_stopping_a_local_run_leaves_nothing(job, empty_cluster, stop):
    shared_before = set(Path("/dev/shm").iterdir())
    command = [BIN / "ddpctl", *job.arguments(FOREVER), "--local", 3]
    process = empty_cluster.spawn(command, stdout=subprocess.PIPE, start_new_session=True)
    assert any(line.startswith("step ") for line in process.stdout)
    family = psutil.Process(process.pid).children(recursive=True)
    assert len(family) == 7

    os.killpg(process.pid, stop)
    assert process.wait(20) == (-stop if stop == signal.SIGKILL else 128 + stop)
    wait_for(lambda: all(map(is_gone, family)), "every process to end", timeout=10)
    assert set(Path("/dev/shm").iterdir()) <= shared_before
    if stop != signal.SIGKILL:
        assert job.result()["state"] == "cancelled"


@pytest.mark.parametrize("command", ["evaluate", "predict", "plan"])
def test_lost_output_is_an_error_unless_the_reader_left(job, command):
    job.train_alone()
    words = [BIN / "ddpctl", command, job.path, "--set", f"output={job.output}"]
    words += ["--local=1"] if command == "plan" else []
    with Path("/dev/full").open("w") as full:
        done = subprocess.run(words, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1
    assert "cannot write to standard output" in done.stderr

    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as unread:
        done = subprocess.run(words, stdout=unread, stderr=subprocess.PIPE, text=True)
    assert done.returncode in (0, -signal.SIGPIPE)
    assert done.stderr == ""
