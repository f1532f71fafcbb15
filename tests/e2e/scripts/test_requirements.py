"""A job's own Python environment, from an index of the test's own."""

import functools
import os
import sys
import threading
import zipfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from harness import ROOT, ddpctl

SCRIPT = "import sys, greeting\nprint('has', greeting.VERSION, 'in', sys.prefix)\n"


class Index:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        self.server = ThreadingHTTPServer(
            ("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=folder)
        )
        threading.Thread(target=self.server.serve_forever, args=[0.01], daemon=True).start()

    def publish(self, name, version, padding=0):
        (self.folder / name).mkdir(exist_ok=True)
        with zipfile.ZipFile(
            self.folder / name / f"{name}-{version}-py3-none-any.whl", "w"
        ) as wheel:
            wheel.writestr(f"{name}.py", f"VERSION = '{version}'\n#{'x' * padding}\n")
            info = f"{name}-{version}.dist-info"
            wheel.writestr(
                f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
            )
            wheel.writestr(
                f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
            )
            wheel.writestr(f"{info}/RECORD", "")


@pytest.fixture
def index(tmp_path, monkeypatch):
    index = Index(tmp_path / "index")
    for name in ("numpy", "safetensors", "greeting"):
        index.publish(name, "1.0")
    monkeypatch.setenv("UV_DEFAULT_INDEX", f"http://127.0.0.1:{index.server.server_port}")
    monkeypatch.setenv("UV_NO_CACHE", "1")
    (tmp_path / "code").mkdir()
    monkeypatch.chdir(tmp_path / "code")
    (tmp_path / "code/hello.py").write_text(SCRIPT)
    (tmp_path / "code/needs.txt").write_text("greeting>=1\n")
    yield index
    index.server.shutdown()


def run(*flags, **options):
    return ddpctl("run", "--requirements=needs.txt", "--local=1", *flags, "hello.py", **options)


def environments(cache):
    return sorted((cache / "environments").glob("*/venv"))


def test_a_host_builds_it_once(index, cluster, tmp_path):
    for name in "ab":
        cluster.start_worker(
            name, "--allow-commands", f"--read-root={sys.prefix}", f"--read-root={ROOT}"
        )
    said = [
        cluster.run("run", "--workers=2", "--requirements=needs.txt", "hello.py") for _ in range(2)
    ]
    (built,) = environments(tmp_path / "cache")
    assert [each.stdout.count(f"has 1.0 in {built}") for each in said] == [2, 2], said[0].stderr
    assert [(each.stdout + each.stderr).count("building") for each in said] == [1, 0]


def test_versions_are_resolved_once_for_the_job(index, cluster):
    job_id = cluster.ask("run", "--detach", "--requirements=needs.txt", "hello.py")["id"]
    index.publish("greeting", "2.0")
    cluster.start_worker("late", "--allow-commands")
    assert cluster.await_end(job_id)["state"] == "succeeded"
    assert "has 1.0" in cluster.run("logs", job_id).stdout
    assert "has 2.0" in cluster.run("run", "--requirements=needs.txt", "hello.py").stdout


def test_the_workers_own_package_is_in_it(index, tmp_path):
    assert run().returncode == 0
    (built,) = environments(tmp_path / "cache")
    assert list(built.glob("lib/*/site-packages/ddpctl/_core*"))


def test_the_oldest_makes_room(index, tmp_path):
    for version in ("2.0", "3.0", "4.0"):
        index.publish("greeting", version, padding=1_000_000)
        assert f"has {version}" in run(env={"DDP_CACHE_BYTES": "2.5MB"}).stdout
    assert len(environments(tmp_path / "cache")) == 2


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows(index, tmp_path, encoding):
    (tmp_path / "code/needs.txt").write_bytes("# Grüße\r\ngreeting==1.0 \r\n".encode(encoding))
    assert "has 1.0" in run().stdout


@pytest.mark.parametrize(
    ("text", "words"),
    [("greeting==9", "greeting==9"), ("greeting=1", "needs.txt"), (None, "needs.txt")],
)
def test_a_bad_file_is_named(index, tmp_path, text, words):
    path = tmp_path / "code/needs.txt"
    path.write_text(text) if text else path.unlink()
    done = run()
    assert done.returncode != 0
    assert "requirements: " in done.stderr
    assert words in done.stderr


def test_a_worker_without_uv_says_so(index, cluster):
    cluster.start_worker("bare", "--allow-commands", env={"PATH": os.defpath})
    assert (
        "no uv on the worker's PATH"
        in cluster.run("run", "--requirements=needs.txt", "hello.py").stderr
    )
