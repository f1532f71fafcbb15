"""Each kind of fault and resize on its own. They all end with the undisturbed run's bits."""

import re
import signal
import sqlite3
import struct
import subprocess
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch import nn

import oracle
from elastic import assert_undisturbed, await_training, ranks
from harness import BIN, FOREVER, wait_for, write_idx

ELASTIC = {**FOREVER, "workers": "{min: 1, max: 3}"}


@pytest.mark.parametrize("apart", [False, True], ids=["shared_memory", "tcp"])
@pytest.mark.parametrize("victim", ["a", "c"])
def test_survivors_keep_their_processes_and_a_new_trainer_joins(cluster, job, victim, apart):
    cluster.start_workers("a", "b", "c", apart=apart)
    job_id = cluster.submit(job, ELASTIC)
    before = await_training(cluster, job_id, "abc")
    survivor = cluster.trainer_of("b")
    cluster.trainer_of(victim).kill()
    rejoined = await_training(cluster, job_id, "abc", {"generation": before["generation"] + 1})
    assert rejoined["plan"]["first_step"] >= before["progress"]["step"]
    cluster.workers[victim].kill()
    await_training(cluster, job_id, set("abc") - {victim})
    assert cluster.trainer_of("b") == survivor
    log = cluster.run("logs", job_id).stdout
    assert re.search(f"worker {victim} .* failed: its trainer was killed by signal 9", log)
    assert re.search(f"worker {victim} .* is lost: its connection closed", log)
    assert_undisturbed(cluster, job, job_id)


@pytest.mark.parametrize("what", ["worker", "trainer"])
def test_a_frozen_rank_0_is_replaced_and_can_no_longer_write(empty_cluster, job, what):
    cluster = empty_cluster
    cluster.start_coordinator("--heartbeat-timeout", 1.5)
    cluster.start_workers("a", "b")
    job_id = cluster.submit(job, {**ELASTIC, "checkpoint.every_steps": 10})
    before = await_training(cluster, job_id, "ab")
    frozen = [
        cluster.trainer_of("a"),
        *([psutil.Process(cluster.workers["a"].pid)] * (what == "worker")),
    ]
    for process in frozen:
        process.send_signal(signal.SIGSTOP)
    if what == "worker":
        await_training(cluster, job_id, "b")
        for process in frozen:
            process.send_signal(signal.SIGCONT)
    assert ranks(await_training(cluster, job_id, "ab", before)) == ["b", "a"]
    assert_undisturbed(cluster, job, job_id)


def test_scale_drain_pause_and_waiting(cluster, job):
    cluster.start_workers("a", "b", "c")
    job_id = cluster.submit(job, {**FOREVER, "workers": 2})
    await_training(cluster, job_id, "ab")
    assert cluster.ask("drain", "a")["state"] == "drained"
    await_training(cluster, job_id, "bc")
    cluster.ask("scale", job_id, 3)
    waiting = cluster.await_job(job_id, lambda state: state["state"] == "waiting", "to wait")
    assert waiting["waiting_for"] == "3 workers; the cluster has 2"
    cluster.ask("drain", "--undo", "a")
    await_training(cluster, job_id, "abc")
    wait_for(lambda: "% computing" in cluster.run("status", job_id).stdout, "each rank's times")
    cluster.ask("scale", job_id, "1-1")
    before = await_training(cluster, job_id, "b")
    assert cluster.ask("pause", job_id)["state"] == "paused"
    assert {worker["state"] for worker in cluster.ask("workers")["workers"]} == {"idle"}
    cluster.ask("resume", job_id)
    assert await_training(cluster, job_id, "a")["plan"]["first_step"] >= before["progress"]["step"]
    assert_undisturbed(cluster, job, job_id)


def test_the_last_worker_checkpoints_when_it_is_terminated(cluster, job):
    cluster.start_workers("a", "b")
    job_id = cluster.submit(job, ELASTIC)
    before = await_training(cluster, job_id, "ab")
    for name in "ab":
        cluster.workers[name].terminate()
    assert [cluster.workers[name].wait(20) for name in "ab"] == [0, 0]
    cluster.start_workers("c")
    assert await_training(cluster, job_id, "c")["plan"]["first_step"] >= before["progress"]["step"]
    assert_undisturbed(cluster, job, job_id)


def test_training_goes_on_without_the_coordinator_which_then_adopts_it(
    empty_cluster, job, tmp_path
):
    cluster, state = empty_cluster, ("--state", tmp_path / "state.db")
    cluster.start_coordinator(*state)
    cluster.start_workers("a", "b")
    queued = cluster.submit(job, {"workers": 9})
    job_id = cluster.submit(job, ELASTIC)
    before = await_training(cluster, job_id, "ab")
    trainers = [cluster.trainer_of(name) for name in "ab"]

    twin = [BIN / "ddp-coordinator", "--listen", ":0", "--http", ":0", *state]
    assert (
        "another coordinator is using"
        in subprocess.run(twin, capture_output=True, text=True, timeout=20).stderr
    )
    cluster.coordinator.kill()
    cluster.coordinator.wait()
    lines = lambda: (job.output / "metrics.jsonl").read_text().count("\n")  # noqa: E731
    enough = lines() + 500
    wait_for(lambda: lines() > enough, "steps without a coordinator")

    cluster.start_coordinator(*state, listen=cluster.address)
    await_training(cluster, job_id, "ab", before)
    assert [cluster.trainer_of(name) for name in "ab"] == trainers
    assert cluster.ask("status", queued)["state"] == "queued"
    assert_undisturbed(cluster, job, job_id)


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("CREATE TABLE mine (x)", "another program's database"),
        (f"PRAGMA application_id = {0x44445043}; PRAGMA user_version = 99", "from a later ddpctl"),
    ],
)
def test_a_foreign_database_is_left_alone(tmp_path, sql, message):
    path = tmp_path / "state.db"
    with closing(sqlite3.connect(path)) as database:
        database.executescript(sql)
    before = path.read_bytes()
    command = [BIN / "ddp-coordinator", "--listen", ":0", "--http", ":0", "--state", path]
    assert message in subprocess.run(command, capture_output=True, text=True, timeout=20).stderr
    assert path.read_bytes() == before


def overwrite(trainer, old, new):
    """Changes bytes in the huge-page mappings that hold a trainer's weights and data."""
    trainer.suspend()
    mappings = re.findall(
        r"^(\w+)-(\w+) rw-p.*?^VmFlags:([^\n]*)",
        Path(f"/proc/{trainer.pid}/smaps").read_text(),
        re.S | re.M,
    )
    found = 0
    with Path(f"/proc/{trainer.pid}/mem").open("r+b", buffering=0) as memory:
        for start, end in [(int(a, 16), int(b, 16)) for a, b, flags in mappings if " hg" in flags]:
            memory.seek(start)
            for match in re.finditer(re.escape(old), memory.read(end - start)):
                memory.seek(start + match.start())
                found += memory.write(new) > 0
    trainer.resume()
    assert found


@pytest.mark.parametrize(("fault", "size"), [("weight", 3), ("arithmetic", 3), ("arithmetic", 2)])
def test_silent_corruption_is_traced_to_its_worker_and_undone(cluster, job, tmp_path, fault, size):
    # The first pixel is always 0, so its weights never change and can be found in memory.
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 10))
    model[1].weight.data[0, 0] = 0.123456
    oracle.export(model, torch.zeros(1, 1, 28, 28), tmp_path / "lenet.onnx")
    images = np.random.default_rng(0).integers(0, 256, (230, 28, 28), np.uint8)
    images[:, 0, :8] = list(b"\0pattern")
    write_idx(tmp_path / "train-x.gz", images)
    checks = {"checkpoint.every_seconds": 0.2} if fault == "weight" else {"verify": 0.01}

    cluster.start_workers("a", "b", "c")
    job_id = cluster.submit(job, {**FOREVER, **checks, "workers": f"{{min: 2, max: {size}}}"})
    await_training(cluster, job_id, "abc"[:size])
    if fault == "weight":
        overwrite(cluster.trainer_of("a"), struct.pack("f", 0.123456), struct.pack("f", 0.25))
    else:  # Its gradients go wrong, while all replicas stay equal.
        overwrite(cluster.trainer_of("a"), b"pattern", b"pattErn")
    cluster.await_worker("a", ["quarantined"])
    await_training(cluster, job_id, "bc")
    log = cluster.run("logs", job_id).stdout
    assert ("it takes a third worker" in log) == (size == 2)
    assert log.count("is outvoted and quarantined") == 1
    assert_undisturbed(cluster, job, job_id)


def test_micro_batches_move_away_from_a_slow_worker(cluster, job):
    cluster.start_workers("fast")
    cluster.start_worker("slow", "--threads", 1, env={"DDP_CPU_ISA": "scalar"})
    job_id = cluster.submit(job, {**FOREVER, "workers": 2, "micro_batch": 8})

    def shares(state):
        return {m["worker"]: m.get("times", {}).get("micro_batches", 0) for m in state["members"]}

    cluster.await_job(job_id, lambda state: shares(state).get("fast", 0) >= 5, "to rebalance")
