"""Flags from the environment and from config files."""

import subprocess

import pytest

from harness import BIN, ddpctl


def test_a_flag_beats_the_environment_which_beats_the_file(cluster, tmp_path):
    (config := tmp_path / "worker.yaml").write_text("name: file\nhost: file\nthreads: 3\n")
    env = {"DDP_NAME": "environment", "DDP_HOST": "environment"}
    worker = cluster.start_worker("flag", "--config", config, env=env)
    assert worker["host"] == "environment"
    assert "3 threads" in worker["device"]["description"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_work_as_people_save_them(secured, tmp_path, encoding):
    (folder := tmp_path / "config/ddpctl").mkdir(parents=True)
    (folder / "my.token").write_text(secured.token("viewer") + "\n", encoding, newline="\r\n")
    text = f"# é\nCoordinator: {secured.address}\nCA: ../../secrets/ca.pem\ntoken_file: my.token\n"
    (folder / "config.yaml").write_text(text, encoding, newline="\r\n")
    done = ddpctl("workers")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("lissen: x", '"listen"'),
        ("keep-jobs: lots", "keep-jobs"),
        ("listen: [a, b]", "one value"),
        ("insecure: maybe", "insecure"),
        ("http: off\nhttp: off", "twice"),
        ("listen: [", "flag: value"),
        ("just words", "flag: value"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, text, words):
    (config := tmp_path / "c.yaml").write_text(text)
    command = [BIN / "ddp-coordinator", "--config", config]
    done = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert done.returncode == 1
    assert str(config) in done.stderr
    assert words in done.stderr


@pytest.mark.parametrize("name", ["ddpctl", "ddp-coordinator", "ddp-worker"])
def test_programs_tell_their_version(cluster, name):
    version = subprocess.check_output([BIN / name, "--version"], text=True)
    assert version.split()[-1] == cluster.get("/v1/status")["version"]
