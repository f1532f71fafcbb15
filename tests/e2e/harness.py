"""Real processes and files for the end-to-end tests."""

import gzip
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import psutil
import pytest
import yaml

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(os.environ.get("DDP_BUILD", ROOT / "build")) / "bin"
STAND_IN = BIN.parent / "tests" / "cuda_stand_in"
LIBRARY = BIN.parent / "lib" / "libddp_cuda.so"
LENET = ROOT / "examples" / "lenet"
SCRIPTS = Path(__file__).parent / "programs"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
TORCHRUN += ["--local-addr=127.0.0.1", "--nproc-per-node=2"]
# Stretches the limits on waiting, for programs that a sanitizer slows down.
PATIENCE = int(os.environ.get("DDP_TEST_PATIENCE", "1"))
FOREVER = {"steps": 10**9}
SUMMARY = ("weights_digest", "train_loss", "test_loss", "test_accuracy", "steps", "samples")


def slow(*values):
    """A case that runs only in the matrix group."""
    return pytest.param(*values, marks=pytest.mark.matrix)


def quick_only(cases, *quick):
    return [each if each in quick else slow(each) for each in cases]


def wait_for(condition, what, timeout=30):
    deadline = time.monotonic() + timeout * PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.01)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def write_idx(path, array):
    code = {"uint8": 0x08, "int32": 0x0C, "float32": 0x0D}[array.dtype.name]
    content = bytes([0, 0, code, array.ndim]) + np.array(array.shape, ">u4").tobytes()
    content += array.astype(array.dtype.newbyteorder(">")).tobytes()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def ddpctl(*arguments, prefix=(), env=None, **options):
    return subprocess.run(
        [*prefix, BIN / "ddpctl", *map(str, arguments)],
        capture_output=True,
        text=True,
        env={**os.environ, **(env or {})},
        timeout=200 * PATIENCE,
        **options,
    )


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def summary(result):
    return {key: result[key] for key in SUMMARY}


class Job:
    """A job file, and a new output folder for each run of it."""

    def __init__(self, path, scratch):
        self.path, self.scratch, self.runs = path, scratch, 0
        self.output = None

    @classmethod
    def write(cls, folder, spec):
        (folder / "job.yaml").write_text(yaml.safe_dump(spec))
        return cls(folder / "job.yaml", folder)

    def arguments(self, settings=None):
        self.runs += 1
        self.output = self.scratch / f"out{self.runs}"
        arguments = ["submit", str(self.path)]
        for key, value in {"output": self.output, **(settings or {})}.items():
            arguments += ["--set", f"{key}={value}"]
        return arguments

    def run(self, workers=1, settings=None, flags=(), **options):
        return ddpctl(*self.arguments(settings), "--local", workers, *flags, **options)

    def train(self, *arguments, **options):
        done = self.run(*arguments, **options)
        assert done.returncode == 0, done.stderr
        return self.result()

    def try_alone(self, settings=None, device="cpu:1", trainer=BIN / "ddp-trainer"):
        """The engine without a cluster, which starts in a fraction of the time."""
        overrides = self.arguments(settings)[3::2]
        command = [trainer, "run", device, self.path, *overrides]
        return subprocess.run(command, capture_output=True, text=True, timeout=280 * PATIENCE)

    def train_alone(self, *arguments, **options):
        done = self.try_alone(*arguments, **options)
        assert done.returncode == 0, done.stderr
        return self.result()

    def refusal(self, settings=None):
        done = self.try_alone(settings)
        assert done.returncode == 1, done.stderr
        assert not self.output.exists()
        return done.stderr

    def use(self, command, *arguments):
        """Runs evaluate or predict on the latest result."""
        done = ddpctl(command, self.path, *arguments, "--set", f"output={self.output}", "--json")
        assert done.returncode == 0, done.stderr
        if command == "evaluate":
            return json.loads(done.stdout)
        return [json.loads(line) for line in done.stdout.splitlines()]

    def result(self):
        return json.loads((self.output / "result.json").read_text())

    def metrics(self, name="metrics.jsonl"):
        lines = (self.output / name).read_text().splitlines()
        return [json.loads(line) for line in lines]


class Cluster:
    """A coordinator and workers. `prefix` is a command that enters a network namespace."""

    def __init__(self):
        self.processes, self.workers = [], {}
        self.coordinator = self.address = self.http = None
        self.prefix = ()

    def spawn(self, command, env=None, **options):
        environment = {**os.environ, **(env or {})}
        process = subprocess.Popen(list(map(str, command)), env=environment, text=True, **options)
        self.processes.append(process)
        return process

    def start_coordinator(self, *flags, listen="127.0.0.1:0", prefix=(), **options):
        command = [*prefix, BIN / "ddp-coordinator", "--listen", listen, "--http", "127.0.0.1:0"]
        if prefix:  # Off loopback, but in a network of the test's own.
            command.append("--insecure")
        self.coordinator = self.spawn([*command, *flags], stdout=subprocess.PIPE, **options)
        addresses = json.loads(self.coordinator.stdout.readline())
        self.address, self.http, self.prefix = addresses["grpc"], addresses["http"], prefix

    def start_worker(self, name, *flags, prefix=(), wait=True, programs=BIN, **options):
        command = [*prefix, programs / "ddp-worker", "--coordinator", self.address, "--name", name]
        self.workers[name] = self.spawn([*command, *flags], **options)
        return self.await_worker(name) if wait else None

    def start_workers(self, *names, apart=False):
        for name in names:
            self.start_worker(
                name, "--threads", 1, *(("--host", name) if apart else ()), wait=False
            )
        for name in names:
            self.await_worker(name)

    def await_worker(self, name, states=("idle", "busy")):
        def find():
            workers = self.poll("/v1/status", "status")["workers"]
            return next((w for w in workers if w["name"] == name and w["state"] in states), None)

        return wait_for(find, f"worker {name} to be {states}")

    def run(self, *arguments):
        return ddpctl("--coordinator", self.address, *arguments, prefix=self.prefix)

    def ask(self, *arguments):
        done = self.run("--json", *arguments)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def poll(self, path, *arguments):
        """Over HTTP, which starts no process, unless that port is in another network."""
        if self.prefix:
            time.sleep(0.05)
            return self.ask(*arguments)
        with suppress(OSError), self.fetch(path) as response:
            if response.status == 200:
                return json.load(response)
        return self.ask(*arguments)  # The coordinator is away, or limits our requests.

    def submit(self, job, settings=None):
        return self.ask(*job.arguments(settings), "--detach")["id"]

    def await_job(self, job_id, condition, what, timeout=30):
        def find():
            job = self.poll(f"/v1/jobs/{job_id}", "status", job_id)
            return job if condition(job) else None

        return wait_for(find, f"job {job_id} {what}", timeout)

    def await_progress(self, job_id):
        return self.await_job(job_id, lambda job: "progress" in job, "to train")

    def await_end(self, job_id, timeout=30):
        return self.await_job(job_id, lambda job: "end_time" in job, "to end", timeout)

    def connect(self):
        return HTTPConnection(self.http, timeout=20)

    def fetch(self, path, headers=None, method="GET"):
        """The response, with its body still to be read."""
        connection = self.connect()
        connection.request(method, path, headers={"Connection": "close", **(headers or {})})
        return connection.getresponse()

    def get(self, path):
        with self.fetch(path) as response:
            body = json.load(response)
        assert response.status == 200, body
        return body

    def trainer_of(self, name):
        (trainer,) = psutil.Process(self.workers[name].pid).children()
        return trainer

    def close(self):
        for process in reversed(self.processes):
            process.kill()
        for process in self.processes:
            with suppress(ValueError):
                process.communicate()
