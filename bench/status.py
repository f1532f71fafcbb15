"""How quickly a crowded coordinator answers, and what watchers cost a job."""

import argparse
import json
import os
import socket
import statistics
import time
from collections import defaultdict
from contextlib import ExitStack
from http.client import HTTPConnection
from threading import Thread

from cluster import CORES, Cluster
from compare import Runs, print_rates, print_ratio

WATCHERS = 20


def latencies(cluster: Cluster, path: str, count: int = 1000) -> None:
    connection, milliseconds = HTTPConnection(cluster.http), []
    for _ in range(count):
        time.sleep(0.005)  # Within the limit on requests.
        start = time.perf_counter()
        connection.request("GET", path)
        response = connection.getresponse()
        body = response.read()
        milliseconds.append(1000 * (time.perf_counter() - start))
        assert response.status == 200, body
    cuts = statistics.quantiles(milliseconds, n=100)
    print(f"| `{path}` | {len(body) / 1000:.0f} kB | {cuts[49]:.1f} ms | {cuts[98]:.1f} ms |")


def read_stream(link: socket.socket) -> None:
    while link.recv(1 << 20):
        pass


def watch(stack: ExitStack, cluster: Cluster, path: str) -> None:
    host, port = cluster.http.split(":")
    link = stack.enter_context(socket.create_connection((host, int(port))))
    link.sendall(f"GET {path} HTTP/1.1\r\n\r\n".encode())
    assert link.recv(12) == b"HTTP/1.1 200"
    reader = Thread(target=read_stream, args=(link,))
    reader.start()
    stack.callback(reader.join)
    stack.callback(link.shutdown, socket.SHUT_RD)


def speed(cluster: Cluster, job: str, watchers: int) -> float:
    """Samples a second over a few seconds."""

    def position() -> tuple[float, int]:
        connection = HTTPConnection(cluster.http)
        connection.request("GET", f"/v1/jobs/{job}")
        progress = json.load(connection.getresponse())["progress"]
        return progress["step"] / progress["samples_per_second"], progress["step"]

    with ExitStack() as stack:
        for index in range(watchers):
            watch(stack, cluster, "/v1/watch" if index % 2 else f"/v1/jobs/{job}/watch")
        begin = position()
        time.sleep(2)
        end = position()
    return (end[1] - begin[1]) / (end[0] - begin[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    options = parser.parse_args()
    os.sched_setaffinity(0, CORES)
    with ExitStack() as stack:
        cluster = Cluster(stack, [])
        cluster.add_light_workers(1000, past_jobs=10_000)
        status = cluster.ask("status")
        print(len(status["workers"]), "workers; jobs:", status["job_counts"])
        print("| Path | Size | Median | p99 |\n|---|---|---|---|")
        for path in ("/v1/status", "/v1/jobs?newest_first=true", "/v1/jobs/5000", "/metrics"):
            latencies(cluster, path)

        cluster.add_workers(CORES)
        job = cluster.submit("--detach", "--set=epochs=100000")["id"]
        while "progress" not in cluster.ask("status", job):
            time.sleep(0.1)
        runs: Runs = defaultdict(list)
        for index in range(options.rounds):
            for watchers in (0, WATCHERS)[:: 1 if index % 2 else -1]:
                runs[f"{watchers} watchers"].append(
                    {"samples_per_second": speed(cluster, job, watchers)}
                )
        print_rates(runs)
        print_ratio(runs, f"{WATCHERS} watchers", "0 watchers", ".3f")


if __name__ == "__main__":
    main()
