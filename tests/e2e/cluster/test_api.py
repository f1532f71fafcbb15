"""The status API, against its OpenAPI file and its limits."""

import json
import os
import socket
import sqlite3
from contextlib import ExitStack, closing

import pytest
from jsonschema import Draft202012Validator
from openapi_spec_validator import validate

from harness import FOREVER, ROOT, wait_for

OPENAPI = ROOT / "docs/openapi.json"


def events_of(response):
    return (json.loads(line[5:]) for line in response if line.startswith(b"data:"))


def all_pages(cluster, path, key):
    page = cluster.get(path)
    items = page[key]
    while token := page["next_page_token"]:
        page = cluster.get(f"{path}&page_token={token}")
        items += page[key]
    return items


def test_the_openapi_file_describes_the_server(cluster, job):
    if os.environ.get("DDP_UPDATE_DOCS"):
        OPENAPI.write_bytes(cluster.fetch("/v1/openapi.json").read())
    document = json.loads(OPENAPI.read_text())
    validate(document)
    assert cluster.get("/v1/openapi.json") == document
    cluster.start_workers("a", "b")
    ended = cluster.await_end(cluster.submit(job, {"workers": 2}))
    running = cluster.await_progress(cluster.submit(job, FOREVER))
    for path, item in document["paths"].items():
        ((kind, content),) = item["get"]["responses"]["200"]["content"].items()
        judge = Draft202012Validator({**content["schema"], "components": document["components"]})
        for job_id in (ended["id"], running["id"]):
            with cluster.fetch(path.format(id=job_id)) as response:
                assert (response.status, response.headers["content-type"]) == (200, kind)
                if content["schema"]:
                    streams = kind == "text/event-stream"
                    judge.validate(next(events_of(response)) if streams else json.load(response))


def test_lists_come_in_pages(cluster, job):
    cluster.start_workers("a", "b", "c")
    ids = [cluster.await_end(cluster.submit(job))["id"] for _ in range(5)]
    lists = {"jobs": "jobs", "workers": "workers", "events": "events", "jobs/1/logs": "lines"}
    for path, key in lists.items():

        def steady(items):
            return [{**item, "last_seen_time": 0} for item in items]

        whole = steady(cluster.get(f"/v1/{path}")[key])
        assert len(whole) > 2
        assert steady(all_pages(cluster, f"/v1/{path}?page_size=2", key)) == whole
    newest = all_pages(cluster, "/v1/jobs?page_size=2&newest_first=true", "jobs")
    assert [one["id"] for one in newest] == ids[::-1]
    assert cluster.get("/v1/jobs?state=failed")["jobs"] == []


def test_a_stream_follows_a_job_to_its_end(cluster, job):
    job_id = cluster.submit(job)
    with cluster.fetch(f"/v1/jobs/{job_id}/watch") as response:
        updates = events_of(response)
        first = next(updates)
        cluster.start_workers("a")
        seen = [first, *updates]
    assert (first["job"]["state"], seen[-1]["job"]["state"]) == ("queued", "succeeded")
    assert [line for one in seen for line in one["log"]] == cluster.get("/v1/jobs/1/logs")["lines"]


def test_history_is_bounded_and_outlives_a_restart(empty_cluster, job, tmp_path):
    cluster, flags = empty_cluster, ("--state", tmp_path / "db", "--keep-jobs", 2)
    cluster.start_coordinator(*flags)
    cluster.start_workers("a")
    for _ in range(4):
        cluster.await_end(cluster.submit(job))
    wait_for(
        lambda: [one["id"] for one in cluster.get("/v1/jobs")["jobs"]] == ["3", "4"], "a sweep"
    )
    paths = ("/v1/jobs", "/v1/jobs/4/metrics", "/v1/events?job_id=4")
    before = [cluster.get(path) for path in paths]
    assert cluster.run("download", 4, tmp_path / "first").returncode == 0
    cluster.coordinator.kill()
    cluster.coordinator.wait()
    cluster.start_coordinator(*flags)
    assert [cluster.get(path) for path in paths] == before
    assert cluster.run("download", 4, tmp_path / "second").returncode == 0


def test_a_database_of_schema_1_opens(empty_cluster, job, tmp_path):
    cluster, state = empty_cluster, tmp_path / "db"
    cluster.start_coordinator("--state", state)
    queued = cluster.ask("status", cluster.submit(job, {"ship": "false"}))
    cluster.coordinator.terminate()
    cluster.coordinator.wait()
    with closing(sqlite3.connect(state)) as database:
        database.executescript(
            "DROP TABLE tokens; ALTER TABLE folders_to_move RENAME TO folders; "
            "PRAGMA user_version = 1"
        )
    cluster.start_coordinator("--state", state)
    assert cluster.ask("status", queued["id"])["spec"] == queued["spec"]
    cluster.start_workers("a")
    assert cluster.await_end(queued["id"])["state"] == "succeeded"


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [
        ("/v1/jobs?pagesize=1", 400, "page_size"),
        ("/v1/jobs?page_size=many", 400, "page_size"),
        ("/v1/jobs?page_size=-1", 400, "page_size"),
        ("/v1/jobs?page_token=x", 400, "page_token"),
        ("/v1/jobs?state=%ff%00", 400, "state"),
        ("/v1/jobs/%3Cb%3E%ff", 404, "job"),
        ("/../../etc/passwd", 404, "openapi.json"),
    ],
)
def test_a_wrong_request_is_told_why(cluster, path, status, words):
    with cluster.fetch(path) as response:
        assert (response.status, response.headers["content-type"]) == (status, "application/json")
        assert words in json.load(response)["error"]


def test_other_sites_cannot_use_a_loopback_coordinator(cluster):
    for headers in ({"Origin": "https://example.com"}, {"Origin": "null"}, {"Host": "example.com"}):
        assert cluster.fetch("/v1/status", headers).status == 403
    assert cluster.fetch("/v1/status", {"Origin": f"http://{cluster.http}"}).status == 200
    # All that a page can send to the gRPC port is HTTP/1.
    with dial(cluster.address) as link:
        link.sendall(
            b"POST /ddp.v1.JobService/ListJobs HTTP/1.1\r\nContent-Length: 5\r\n\r\n" + bytes(5)
        )
        assert not link.recv(100).startswith(b"HTTP/1.1 200")


def dial(address):
    host, port = address.split(":")
    return socket.create_connection((host, int(port)), timeout=20)


def test_abuse_is_refused_while_training_goes_on(cluster, job):
    cluster.start_workers("a")
    before = cluster.await_progress(cluster.submit(job, FOREVER))
    refused = {
        b"POST /v1/jobs HTTP/1.1\r\n\r\n": b"405",
        b"GET /v1/jobs HTTP/1.1\r\nContent-Length: 9999999999\r\n\r\n": b"413",
        b"GET /" + b"x" * 17_000 + b" HTTP/1.1\r\n\r\n": b"431",
        b"\x00\xff nonsense\r\n\r\n": b"400",
    }
    for request, status in refused.items():
        with dial(cluster.http) as link:
            link.sendall(request)
            assert link.recv(100).split()[1] == status

    with ExitStack() as stack:
        slow = [stack.enter_context(dial(cluster.http)) for _ in range(100)]
        for link in slow:
            link.sendall(b"GET /v1/st")
        assert cluster.get("/v1/jobs/1")["state"] == "running"
        assert all(link.recv(100) == b"" for link in slow)

    with closing(cluster.connect()) as connection:

        def status_of_one():
            # The cheapest answer, so that even a slow host can pass the limit.
            connection.request("GET", "/nothing")
            with connection.getresponse() as response:
                return response.read() and response.status

        assert 429 in (status_of_one() for _ in range(20_000))

    step = before["progress"]["step"]
    after = cluster.await_job("1", lambda now: now["progress"]["step"] > step, "to go on")
    assert after["generation"] == before["generation"]
