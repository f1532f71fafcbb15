"""Jobs in an object store beside local ones. MinIO has one core, and ddpctl or curl the other."""

import argparse
import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import boto3
import numpy as np

from cluster import CORES
from compare import ROOT, ask, megabytes_of, ratios, spread
from works import WORKS

KEY = "benchmark"
SHARDS, SAMPLES = 8, 10_000


@contextmanager
def minio(folder: Path) -> Iterator[Any]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    os.environ.update(
        AWS_ENDPOINT_URL=f"http://{address}",
        AWS_ACCESS_KEY_ID=KEY,
        AWS_SECRET_ACCESS_KEY=KEY,
        AWS_REGION="us-east-1",
    )
    os.environ.update(
        MINIO_ROOT_USER=KEY, MINIO_ROOT_PASSWORD=KEY, MINIO_UPDATE="off", MINIO_BROWSER="off"
    )
    command = [
        "taskset",
        "-c",
        str(CORES[1]),
        "minio",
        "server",
        "--quiet",
        f"--address={address}",
        f"--certs-dir={folder}/certs",
        f"{folder}/objects",
    ]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            ready = ["curl", "-sf", "--retry", "5", "--retry-all-errors"]
            subprocess.run([*ready, f"http://{address}/minio/health/cluster"], check=True)
            client = boto3.client("s3")
            client.create_bucket(Bucket="bench")
            yield client
        finally:
            server.kill()


class Bench:
    def __init__(self, folder: Path, client: Any) -> None:
        self.folder, self.client, self.runs = folder, client, 0
        self.cache = folder / "cache"
        os.environ["DDP_CACHE"] = str(self.cache)
        self.jobs = {}
        for name in ("lenet", "resnet18-32"):
            (folder / name).mkdir()
            self.jobs[name] = WORKS[name].write_job(folder / name)
        client.upload_file(str(folder / "lenet/data.npz"), "bench", "data.npz")
        random = np.random.default_rng(0)
        for name, count in (("small", SAMPLES), ("large", 10 * SAMPLES)):
            for shard in range(SHARDS):
                np.savez(
                    folder / "shard.npz",
                    x=random.integers(0, 256, (count, 1, 28, 28), np.uint8),
                    y=np.arange(count) % 10,
                )
                client.upload_file(str(folder / "shard.npz"), "bench", f"{name}/{shard}.npz")

    def words(self, name: str, remote: bool, *settings: str) -> list[str]:
        self.runs += 1
        output = f"output={'s3://bench' if remote else self.folder}/out{self.runs}"
        return [
            "submit",
            str(self.jobs[name]),
            "--local=1",
            *(f"--set={each}" for each in (output, *settings)),
        ]

    def rate(self, name: str, remote: bool, *settings: str) -> float:
        return float(ask(*self.words(name, remote, *settings))["result"]["samples_per_second"])

    def seconds_until(self, data: str, is_there: Callable[[Path], bool]) -> tuple[float, float]:
        """Also the private memory of all the job's processes by then."""
        words = self.words(
            "lenet", False, f"data.train.inputs=s3://bench/{data}/*.npz", "steps=1000000"
        )
        start = time.perf_counter()
        with subprocess.Popen(
            [ROOT / "build/bin/ddpctl", *words],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        ) as client:
            while not is_there(self.folder / f"out{self.runs}"):
                if client.poll() is not None:
                    raise SystemExit("the job failed")
                time.sleep(0.01)
            seconds = time.perf_counter() - start
            megabytes = sum(megabytes_of(pid, "RssAnon") for pid in family(client.pid))
            client.terminate()
        return seconds, megabytes

    def start(self, data: str) -> tuple[float, float]:
        return self.seconds_until(data, lambda output: (output / "metrics.jsonl").exists())

    def stage(self) -> float:
        """From the cache's new entry on, which leaves out starting the coordinator and worker."""
        shutil.rmtree(self.cache, ignore_errors=True)
        os.sync()
        seen: list[float] = []

        def is_whole(_output: Path) -> bool:
            states = [each.read_text() for each in self.cache.glob("objects/*.state")]
            if states:
                seen.append(time.perf_counter())
            return any("whole" in each for each in states)

        self.seconds_until("large", is_whole)
        return seen[-1] - seen[0]

    def curl(self) -> float:
        shutil.rmtree(self.cache, ignore_errors=True)
        os.sync()
        signing = [
            "--aws-sigv4",
            "aws:amz:us-east-1:s3",
            "--user",
            f"{KEY}:{KEY}",
            "-H",
            "x-amz-content-sha256: UNSIGNED-PAYLOAD",
        ]
        url = f"{os.environ['AWS_ENDPOINT_URL']}/bench/large/[0-{SHARDS - 1}].npz"
        start = time.perf_counter()
        subprocess.run(
            [
                "curl",
                "-sf",
                "--parallel",
                "--no-progress-meter",
                "--create-dirs",
                *signing,
                url,
                "-o",
                f"{self.cache}/#1",
            ],
            check=True,
        )
        return time.perf_counter() - start


def family(pid: int) -> Iterator[int]:
    yield pid
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(FileNotFoundError):
            for child in listing.read_text().split():
                yield from family(int(child))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    os.sched_setaffinity(0, CORES[:1])

    def compare(
        title: str, first: Callable[[], float], second: Callable[[], float], count: int = rounds
    ) -> None:
        firsts, seconds = zip(*((first(), second()) for _ in range(count)), strict=True)
        print(f"| {title} | {spread(ratios(list(firsts), list(seconds)), '.2f')} |", flush=True)

    with tempfile.TemporaryDirectory() as name, minio(Path(name)) as client:
        bench = Bench(Path(name), client)
        print("| What | Ratio |\n|---|---|")
        compare("Staging, against curl's speed", bench.curl, bench.stage, 5 * rounds)
        for data in ("small", "large"):
            bench.start(data)
        compare(
            "A warm start's time, with ten times the data",
            lambda: bench.start("large")[0],
            lambda: bench.start("small")[0],
        )
        compare(
            "Its private memory", lambda: bench.start("large")[1], lambda: bench.start("small")[1]
        )
        compare(
            "LeNet from the store, against its local speed",
            lambda: bench.rate("lenet", True, "data.train.inputs=s3://bench/data.npz"),
            lambda: bench.rate("lenet", False),
        )
        steps = f"steps={int(32 * bench.rate('resnet18-32', False) / WORKS['resnet18-32'].batch)}"
        compare(
            "ResNet-18 with a checkpoint every 10 s, against none",
            lambda: bench.rate("resnet18-32", True, steps, "checkpoint.every_seconds=10"),
            lambda: bench.rate("resnet18-32", False, steps, "checkpoint.every_seconds=0"),
        )


if __name__ == "__main__":
    main()
