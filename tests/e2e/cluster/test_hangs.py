"""A job that gets nowhere says which rank it waits for, and where that is."""

import re
from pathlib import Path

import pytest

from elastic import PacedScript, assert_undisturbed, await_training, step_of
from harness import FOREVER, ddpctl, slow, wait_for
from mishaps import hold_thread, preload


def await_stall(cluster, job_id, timeout=30):
    def find():
        events = cluster.get(f"/v1/events?job_id={job_id}")["events"]
        return next((each["text"] for each in events if "no progress" in each["text"]), None)

    return wait_for(find, "news of a stall", timeout)


@pytest.mark.parametrize("thread", ["first", "second"])
def test_the_engine_names_a_stuck_rank_and_replaces_it(cluster, job, thread):
    cluster.start_workers("a")
    cluster.start_worker("b", "--threads=2")
    job_id = cluster.submit(job, {**FOREVER, "workers": 2, "stall_timeout": 2})
    before = await_training(cluster, job_id, "ab")
    stacks = cluster.ask("stacks", job_id)["stacks"]
    assert [(each["rank"], each["worker"]) for each in stacks] == [(0, "a"), (1, "b")]
    assert re.search(r"last progress \S+ ago", cluster.run("status", job_id).stdout)

    survivor, stuck = cluster.trainer_of("a"), cluster.trainer_of("b")

    def nanoseconds(thread):
        return int(Path(f"/proc/{thread}/schedstat").read_text().split()[0])

    wait_for(lambda: nanoseconds(stuck.pid) > 5e8, "its threads to have worked")
    helper = max({each.id for each in stuck.threads()} - {stuck.pid}, key=nanoseconds)
    if not hold_thread(cluster, stuck.pid if thread == "first" else helper):
        pytest.skip("holding a thread needs root")
    stall = await_stall(cluster, job_id)
    assert re.search(
        r"for [23]\.\ds: rank 1 \(worker b on .*\) is at .*stopped.*others wait", stall
    )
    assert await_training(cluster, job_id, "ab", before)["plan"]["first_step"] >= step_of(before)
    assert (cluster.trainer_of("a") == survivor, cluster.trainer_of("b") == stuck) == (True, False)
    assert_undisturbed(cluster, job, job_id)


@pytest.mark.parametrize("limit", [2, slow(None)])
def test_a_script_is_replaced_only_if_it_set_a_limit(cluster, tmp_path, limit):
    for name in "ab":
        cluster.start_worker(name, "--allow-commands", "--threads=1")
    flags = ["--workers=2", f"--env=HANG={tmp_path}/hang"] + [
        f"--set=stall_timeout={limit}"
    ] * bool(limit)
    script = PacedScript(cluster, tmp_path, *flags)
    before = await_training(cluster, script.id, "ab")
    (tmp_path / "hang").touch()
    named = r"rank 1 \(worker b [^;]*loop.py\", line \d+ [^;]*(upload|over)[^;]*others wait"
    wait_for(lambda: re.search(named, cluster.run("logs", script.id).stdout), "its line", 60)
    if limit:
        await_training(cluster, script.id, "ab", before)
    else:
        shown = cluster.run("status", script.id).stdout
        assert ("stalled" in shown, "samples/s" in shown) == (True, False)
        (tmp_path / "hang.over").touch()
        after = cluster.await_job(script.id, lambda job: not job["stall"], "to go on")
        assert after["generation"] == before["generation"]
    script.finish()


UNEVEN = """
import sys, time
import torch, torch._dynamo, torch.distributed as dist  # Or DDP would, within the limit.
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
for _ in range(25):  # Without a word, and for longer than the limit.
    dist.barrier()
    time.sleep(0.2)
if sys.argv[1] == "lock" and dist.get_rank() == 1:
    sum(range(10**15))
for _ in range(4 - 3 * dist.get_rank()):
    model(torch.randn(5, 4)).sum().backward()
dist.barrier()
"""


@pytest.mark.parametrize(
    ("fault", "flags", "expected"),
    [
        (
            "uneven",
            [],
            r"wait for each other: rank 0 .*line 12 .*backward.*; rank 1 .*line 13 .*barrier",
        ),
        ("lock", [], r"s: rank 1 [^;]*line 10 [^;]*others wait"),
        slow("lock", ["--world-size=2"], r"s: rank 1 [^;]*line 10 [^;]*others wait"),
    ],
)
def test_an_unchanged_script(tmp_path, fault, flags, expected):
    (tmp_path / "uneven.py").write_text(UNEVEN)
    limits = ["--set=stall_timeout=3", "--max-restarts=0"]
    done = ddpctl("run", "--local=2", *flags, *limits, tmp_path / "uneven.py", fault)
    assert done.returncode == 1
    assert re.search(f"error: no progress for .*{expected}", done.stderr), done.stderr


def test_stacks_of_a_command_that_is_no_python_and_of_one_inside_it(cluster, tmp_path):
    cluster.start_worker("a", "--allow-commands")
    (tmp_path / "inner.py").write_text("import time\ndef nap():\n    time.sleep(1000)\nnap()\n")
    for command, place in (
        ("sleep 1000", "gives no Python stack"),
        ("python3 inner.py; true", "line 3 in nap"),
    ):
        flags = ["--detach", "--no-ship", "--workdir", tmp_path, "--no-python"]
        job_id = cluster.ask("run", *flags, "sh", "-c", command)["id"]
        wait_for(lambda: place in cluster.run("stacks", job_id).stdout, place)  # noqa: B023
        cluster.ask("cancel", job_id)
    assert "was cancelled" in cluster.run("stacks", job_id).stderr


# As on a busy host, a new thread waits long for a core. It gets one before the process is gone.
LATE_THREAD = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <semaphore.h>
#include <time.h>
#include <unistd.h>
static void* (*routine)(void*);
static sem_t ending;
static void* late(void* argument) {
  sem_timedwait(&ending, &(struct timespec){time(NULL) + 2});
  return routine(argument);
}
int pthread_create(pthread_t* thread, const pthread_attr_t* how, void* (*run)(void*), void* on) {
  routine = run;
  return ((typeof(&pthread_create))dlsym(RTLD_NEXT, "pthread_create"))(thread, how, late, on);
}
__attribute__((destructor)) static void end(void) { sem_post(&ending), usleep(200000); }
"""


def test_a_script_that_ends_before_its_watcher_has_run(cluster, tmp_path):
    cluster.start_worker("a", "--allow-commands")
    env = preload(tmp_path, LATE_THREAD) | {"PYTHONMALLOC": "debug"}
    command = ["env", *(f"{name}={value}" for name, value in env.items()), "python3", "-c", "0"]
    done = cluster.run("run", "--no-ship", "--workdir", tmp_path, "--no-python", *command)
    assert done.returncode == 0, done.stderr


def test_a_cut_between_two_trainers(empty_cluster, network, job):
    cluster, hosts = empty_cluster, {name: network.add_host()[0] for name in "abc"}
    listen, prefix = f"{network.hub_address}:7470", network.enter(network.hub)
    cluster.start_coordinator("--heartbeat-timeout=4", listen=listen, prefix=prefix)
    for name, host in hosts.items():
        cluster.start_worker(name, "--threads=1", "--host", name, prefix=network.enter(host))
    job_id = cluster.submit(job, {**FOREVER, "workers": "{min: 1, max: 3}"})
    before = await_training(cluster, job_id, "abc")
    network.set_cut(hosts["a"], hosts["c"], True)
    assert await_training(cluster, job_id, "ab")["plan"]["first_step"] >= step_of(before)
    assert re.search(
        r"no packets between ranks 0 and 2. The job does without c",
        cluster.run("logs", job_id).stdout,
    )
    network.set_cut(hosts["a"], hosts["c"], False)
    await_training(cluster, job_id, "abc")
    assert_undisturbed(cluster, job, job_id)
