"""A standing coordinator and workers."""

import json
import os
import socket
import subprocess
from http.client import HTTPConnection

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from harness import BIN, FOREVER


def test_workers_and_coordinator_start_in_any_order(empty_cluster, job):
    cluster = empty_cluster
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        cluster.address = f"127.0.0.1:{probe.getsockname()[1]}"
    cluster.start_worker("early", wait=False, stderr=subprocess.PIPE)
    assert any("no answer" in line for line in cluster.workers["early"].stderr)
    cluster.start_coordinator(listen=cluster.address)
    cluster.await_worker("early")

    job_id = cluster.submit(job, {"workers": 2})
    assert cluster.ask("status", job_id)["waiting_for"] == "2 workers; the cluster has 1"
    cluster.start_worker("late")
    assert cluster.await_end(job_id)["state"] == "succeeded"

    cluster.coordinator.terminate()
    assert cluster.coordinator.wait(20) == 0
    cluster.start_coordinator(listen=cluster.address)
    assert cluster.await_worker("late")["state"] == "idle"


def test_queue_cancel_and_logs(cluster, job):
    cluster.start_workers("a", "b")
    first = cluster.submit(job, {**FOREVER, "name": "endless"})
    first_output = job.output
    cluster.await_progress(first)
    second = cluster.submit(job, {"workers": 2})
    assert [entry["state"] for entry in cluster.ask("jobs")["jobs"]] == ["running", "queued"]
    assert "workers: 1 busy, 1 idle" in cluster.run("status").stdout
    assert "endless" in cluster.run("jobs").stdout
    assert "rank 0: a" in cluster.run("status", first).stdout
    assert "generation 1 on 1 worker" in cluster.run("logs", first).stdout

    assert cluster.ask("cancel", first)["state"] == "cancelled"
    assert json.loads((first_output / "result.json").read_text())["state"] == "cancelled"
    lines = cluster.run("logs", "--follow", "--json", second).stdout.splitlines()
    texts = [json.loads(line)["text"] for line in lines]
    assert sum(text.startswith("epoch ") for text in texts) == 3
    assert texts[-1] == "succeeded"
    assert "already succeeded" in cluster.run("cancel", second).stderr
    assert 'no job "99"' in cluster.run("logs", 99).stderr


def test_two_jobs_cannot_share_an_output(cluster, job, tmp_path):
    cluster.start_workers("a", "b")
    ids = [cluster.submit(job, {"output": tmp_path / "one"}) for _ in range(2)]
    assert sorted(cluster.await_end(job_id)["state"] for job_id in ids) == ["failed", "succeeded"]


def test_http_status_on_loopback(cluster, job):
    cluster.start_workers("a")
    name = 'a "quoted" <name>'
    cluster.await_end(cluster.submit(job, {"name": name}))
    web = HTTPConnection(cluster.http)
    web.request("GET", "/v1/status")
    response = web.getresponse()
    assert response.getheader("Content-Type") == "application/json"
    status = json.load(response)
    assert status["workers"][0]["name"] == "a"
    assert status["jobs"] == cluster.ask("jobs")["jobs"]
    assert status["jobs"][0]["spec"]["name"] == name
    web.request("GET", "/other")
    assert web.getresponse().status == 404
    web.close()


def test_listens_on_loopback_by_default(network, empty_cluster):

    host, _ = network.add_host()
    process = empty_cluster.spawn(
        [*network.enter(host), BIN / "ddp-coordinator"], stdout=subprocess.PIPE
    )
    assert json.loads(process.stdout.readline()) == {
        "grpc": "127.0.0.1:7470",
        "http": "127.0.0.1:7471",
    }
    sockets = subprocess.check_output([*network.enter(host), "ss", "-Hltn"], text=True).splitlines()
    assert len(sockets) == 2
    assert all("127.0.0.1" in line for line in sockets)


def test_grpc_health_and_reflection(cluster):
    with grpc.insecure_channel(cluster.address, [("grpc.enable_http_proxy", 0)]) as channel:
        request = health_pb2.HealthCheckRequest(service="ddp.v1.JobService")
        assert (
            health_pb2_grpc.HealthStub(channel).Check(request).status
            == health_pb2.HealthCheckResponse.SERVING
        )
        reflection = ProtoReflectionDescriptorDatabase(channel)
        assert {"ddp.v1.ClusterService", "ddp.v1.WorkerService"} <= set(reflection.get_services())
        service = reflection.FindFileContainingSymbol("ddp.v1.JobService").service[0]
        assert "WatchJob" in [method.name for method in service.method]


def test_worker_flags(cluster):
    core = min(os.sched_getaffinity(0))
    pinned = cluster.start_worker("pinned", "--device", f"cpu:{core}", "--advertise", "127.0.0.9")
    assert pinned["address"] == "127.0.0.9"
    assert "1 thread)" in pinned["device"]["description"]
    assert os.sched_getaffinity(pinned["pid"]) == {core}
    confined = cluster.start_worker("confined", prefix=["taskset", "-c", core])
    assert confined["address"] == "127.0.0.1"
    assert "1 thread)" in confined["device"]["description"]
