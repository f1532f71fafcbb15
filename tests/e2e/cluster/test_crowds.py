"""Many jobs, and many people."""

import json
import os
import shutil
import signal
import subprocess
from collections import Counter
from contextlib import ExitStack

import grpc
import psutil
import pytest
import torch
from torch import nn

import oracle
from elastic import assert_undisturbed, await_training
from harness import BIN, FOREVER, Job, slow, summary, wait_for

SLEEP = ("--detach", "--no-ship", "--workdir=/usr", "--no-python", "sleep", 1000)


@pytest.mark.parametrize("count", [60, slow(500)])
def test_simultaneous_submits_all_arrive_once(empty_cluster, job, tmp_path, count):
    cluster = empty_cluster
    cluster.start_coordinator("--state", tmp_path / "state.db", stderr=subprocess.DEVNULL)
    # Each waits for the pipe to close, so that all start together.
    gate, opener = os.pipe()
    command = [
        "sh",
        "-c",
        'read _; exec "$@"',
        "-",
        BIN / "ddpctl",
        "--coordinator",
        cluster.address,
    ]
    clients = [
        cluster.spawn(
            [*command, *job.arguments({"name": f"n{number}"}), "--detach"],
            stdin=gate,
            stdout=subprocess.DEVNULL,
        )
        for number in range(count)
    ]
    os.close(gate), os.close(opener)
    assert Counter(client.wait(200) for client in clients) == {0: count}
    names = [each["spec"]["name"] for each in cluster.ask("jobs")["jobs"]]
    assert sorted(names) == sorted(f"n{number}" for number in range(count))


def test_clients_wait_out_the_limits(cluster, job):
    queued = cluster.submit(job, {"workers": 9})
    cluster.start_workers("a")
    with grpc.insecure_channel(cluster.address, [("grpc.enable_http_proxy", 0)]) as channel:
        watch = channel.unary_stream("/ddp.v1.JobService/WatchJob")
        watchers = [watch(b"\n\x01" + queued.encode()) for _ in range(200)]
        for watcher in watchers:
            next(watcher)
        with ExitStack() as uploads:
            gate, opener = os.pipe()
            uploads.callback(os.close, opener)
            upload = channel.stream_unary("/ddp.v1.JobService/UploadModel")
            blocked = [upload.future(iter(lambda: os.read(gate, 1), b"")) for _ in range(17)]
            wait_for(lambda: any(each.done() for each in blocked), "the limit")
            command = [
                BIN / "ddpctl",
                "--coordinator",
                cluster.address,
                *job.arguments({"workers": 1}),
            ]
            client = cluster.spawn(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
            assert "busy" in client.stderr.readline()
        assert "weights digest" in client.communicate(timeout=60)[0]
        assert "submitted as" in cluster.run("logs", 2).stdout


@pytest.mark.parametrize("submitted", [False, True])
def test_ctrl_c_answers_while_the_coordinator_is_away(cluster, job, submitted):
    command = [BIN / "ddpctl", "--coordinator", cluster.address, *job.arguments()]
    if not submitted:
        cluster.coordinator.send_signal(signal.SIGSTOP)
    client = cluster.spawn(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    if submitted:
        assert "submitted" in client.stdout.readline()
        cluster.coordinator.send_signal(signal.SIGSTOP)
    wait_for(psutil.Process(client.pid).net_connections, "the client to dial")
    client.send_signal(signal.SIGINT)
    assert client.wait(8) == 128 + signal.SIGINT
    assert ("ddpctl cancel 1" in client.stderr.read()) == submitted


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("jobs", "megabytes"), [(12, 25), slow(40, 250)])
def test_logs_do_not_fill_the_coordinator(empty_cluster, tmp_path, jobs, megabytes):
    cluster = empty_cluster
    cluster.start_coordinator("--state", tmp_path / "state.db")
    for name in "abc":
        cluster.start_worker(name, "--allow-commands")
    noise = f"yes {'x' * 1700} | head -c {megabytes}000000; echo; echo the end"
    ids = [cluster.ask("run", *SLEEP[:4], "sh", "-c", noise)["id"] for _ in range(jobs)]
    assert {cluster.await_end(each, 300)["state"] for each in ids} == {"succeeded"}
    assert all("the end" in cluster.run("logs", each).stdout for each in (ids[0], ids[-1]))
    with open(f"/proc/{cluster.coordinator.pid}/status") as status:  # noqa: PTH123
        peak = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    print(f"{peak // 1000} MB")
    assert peak < 150_000


def test_a_killed_workers_copies_are_removed_and_a_live_ones_stay(cluster, job, tmp_path):
    def copies():
        return len(list((tmp_path / "state").rglob("lenet.onnx")))

    cluster.start_workers("a", "b")
    await_training(cluster, cluster.submit(job, {**FOREVER, "workers": 2}), "ab")
    cluster.workers["a"].kill()
    cluster.workers["a"].wait()
    assert copies() == 2
    cluster.ask("drain", cluster.start_worker("c", "--allow-commands")["name"], "--force")
    assert copies() == 1


def test_a_lack_of_host_memory_is_named_and_not_retried(cluster, job):
    wide = nn.Sequential(nn.Flatten(), nn.Linear(784, 12_000), nn.Linear(12_000, 10))
    oracle.export(wide, torch.zeros(1, 1, 28, 28), job.scratch / "lenet.onnx")
    cluster.start_workers("a")
    job_id = cluster.submit(job, {**FOREVER, "workers": 1, "checkpoint.every_steps": 5})
    cluster.await_progress(job_id)
    cluster.trainer_of("a").rlimit(psutil.RLIMIT_AS, (1, 1))
    ended = cluster.await_end(job_id)
    assert (ended["state"], ended["generation"]) == ("failed", 1)
    assert "ran out of host memory" in ended["error"]


def add_user(secured, name, *limits):
    (secured.secrets / f"{name}.token").write_text(
        secured.run("token", "create", name, *limits).stdout
    )


def test_a_token_limits_priority_and_workers(secured):
    add_user(secured, "ann", "--max-priority=1", "--max-workers=2")
    assert "ann" in secured.run("token", "list").stdout
    for name in "abc":
        secured.start_worker(name, "--allow-commands", "--read-root=/usr")
    assert "allows at most 1" in secured.run("run", "--set=priority=2", *SLEEP, by="ann").stderr
    assert "allows 2 workers" in secured.run("run", "--workers=3", *SLEEP, by="ann").stderr
    for workers in ("1-3", "1"):
        assert (
            secured.run(
                "run", "--set=priority=1", "--workers", workers, *SLEEP, by="ann"
            ).returncode
            == 0
        )
    secured.await_job(1, lambda job: len(job["members"]) == 2, "to take two")
    assert "token allows 2 workers" in secured.ask("status", 2)["waiting_for"]
    assert "allows 2 workers" in secured.run("scale", 1, 3, by="ann").stderr
    assert "belongs to" in secured.run("stacks", 1, by="user").stderr


@pytest.fixture
def shared_job(job, tmp_path_factory):
    """Away from the tokens, which no root may hold."""
    shared = tmp_path_factory.mktemp("shared")
    for path in job.scratch.iterdir():
        if path.is_file():
            shutil.copy(path, shared)
    return Job(shared / "job.yaml", shared)


def test_an_output_stays_its_owners(secured, shared_job):
    job, shared = shared_job, shared_job.scratch
    output = shared / "out"
    add_user(secured, "ann")
    secured.start_worker("a", "--write-root", shared)

    def submit(by, folder, *flags, epochs=4):
        return secured.run(
            *job.arguments({"output": folder, "workers": 1, "epochs": epochs}), *flags, by=by
        )

    assert submit("ann", output, epochs=3).returncode == 0
    before = (output / "result.json").read_text()
    (shared / "link").symlink_to(output)
    assert 'belongs to "ann"' in submit("user", output, "--resume").stderr
    assert "another user's job" in submit("user", shared / "link", "--resume").stderr
    assert "another user's job" in submit("user", output / "checkpoints/inside").stderr
    assert (output / "result.json").read_text() == before
    assert "continuing after step 15" in submit("ann", output, "--resume").stdout


def test_jobs_filters_and_cancel_takes_many(cluster, job):
    for name in ("sweep-1", "sweep-2", "other", "sweep-3"):
        cluster.submit(job, {"name": name})

    def ids(*arguments):
        return [each["id"] for each in cluster.ask(*arguments)["jobs"]]

    assert ids("jobs", "--name=sweep-*", "--last=2") == ["2", "4"]
    assert [each["id"] for each in cluster.get("/v1/jobs?name=o*")["jobs"]] == ["3"]
    done = cluster.run("cancel", 1, 99, 2)
    assert (done.returncode, done.stdout) == (1, "job 1 cancelled\njob 2 cancelled\n")
    assert 'no job "99"' in done.stderr
    assert "name the jobs" in cluster.run("cancel").stderr
    assert ids("cancel", "--name=sweep-*") == ["4"]
    assert ids("jobs", "--state=queued,running") == ["3"]
    assert ids("jobs", "--owner=nobody") == []


def test_a_backup_restores_jobs_results_and_tokens(secured, shared_job, tmp_path):
    def restart(state):
        secured.coordinator.kill()
        secured.coordinator.wait()
        secured.start_coordinator("--state", state, listen=secured.address)

    job = shared_job
    restart(tmp_path / "lost/state.db")
    add_user(secured, "ann")
    for name in "ab":
        secured.start_worker(name, "--threads=1", "--write-root", job.scratch)
    expected = summary(secured.await_end(secured.submit(job))["result"])
    job_id = secured.submit(job, {**FOREVER, "workers": 2})
    state = await_training(secured, job_id, "ab")
    secured.ask("backup", tmp_path / "backup")
    assert "exists already" in secured.run("backup", tmp_path / "backup").stderr
    for _ in range(4):  # The backup falls some generations behind the output.
        secured.trainer_of("b").kill()
        state = await_training(secured, job_id, "ab", state)

    restart(tmp_path / "backup/state.db")
    assert await_training(secured, job_id, "ab", state)["plan"]["first_step"] > 0
    assert secured.run("jobs", by="ann").returncode == 0
    secured.ask("download", 1, tmp_path / "fetched")
    assert summary(json.loads((tmp_path / "fetched/result.json").read_text())) == expected
    assert_undisturbed(secured, job, job_id)
