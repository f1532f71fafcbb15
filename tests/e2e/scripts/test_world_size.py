"""A fixed number of processes, on any number of workers."""

import os
import subprocess
import sys

import pytest
import torch

from harness import SCRIPTS, TORCHRUN, ddpctl, slow, wait_for


@pytest.mark.parametrize("transport", ["host", slow("gloo")])
def test_every_collective_adds_in_the_order_of_the_ranks(transport):
    done = ddpctl(
        "run",
        "--world-size=4",
        "--local=1",
        f"--env=DDP_TRANSPORT={transport}",
        SCRIPTS / "collectives.py",
    )
    expected = [f"[rank {rank}] all well on 1 thread" for rank in range(4)]
    assert sorted(done.stdout.splitlines()) == expected, done.stderr


@pytest.mark.matrix
def test_the_collectives_work_between_hosts(cluster):
    for name in "ab":
        cluster.start_worker(name, "--allow-commands", "--host", name)
    done = cluster.run(
        "run", "--world-size=4", "--workers=2", "--no-ship", SCRIPTS / "collectives.py"
    )
    assert done.stdout.count("all well") == 4, done.stderr


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("kind", "counts"),
    [
        ("fsdp", [3]),
        *(slow(each, [1, 2, 3, 4]) for each in ("ddp", "accelerate", "fsdp")),
    ],
)
def test_a_stock_script_gives_one_result_close_to_torchruns(tmp_path, kind, counts):
    command = [*TORCHRUN, "--nproc-per-node=4", SCRIPTS / "stock.py", kind, tmp_path / "theirs"]
    subprocess.run(command, check=True, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"})
    results = []
    for workers in counts:
        done = ddpctl(
            "run",
            "--world-size=4",
            f"--local={workers}",
            SCRIPTS / "stock.py",
            kind,
            tmp_path / "ours",
        )
        assert done.returncode == 0, done.stderr
        results.append(torch.load(tmp_path / "ours"))
    torch.testing.assert_close(results[0], torch.load(tmp_path / "theirs"))
    torch.testing.assert_close(results, results[:1] * len(counts), rtol=0, atol=0)


def test_after_a_loss_all_ranks_start_again_on_the_workers_that_are_left(cluster, tmp_path):
    for name in "ab":
        cluster.start_worker(name, "--allow-commands")
    (tmp_path / "script.py").write_text(
        "import os, time; e = os.environ; n = e['TORCHELASTIC_RESTART_COUNT']\n"
        "print('of', e['WORLD_SIZE'], 'locally', e['LOCAL_RANK'], 'try', n)\n"
        "n == '0' and time.sleep(100)"
    )
    job = cluster.ask(
        "run", "--detach", "--no-ship", "--world-size=3", "--workers=1-9", tmp_path / "script.py"
    )["id"]
    wait_for(lambda: cluster.run("logs", job).stdout.count("try 0") == 3, "all to start")
    cluster.workers["a"].kill()
    assert cluster.await_end(job)["state"] == "succeeded"
    log = cluster.run("logs", job).stdout
    assert all(f"[rank {rank}] of 3 locally {rank} try 1" in log for rank in range(3))


def test_the_rank_that_fails_is_named_and_is_not_started_again(tmp_path):
    (tmp_path / "script.py").write_text(
        "import os, time\nif os.environ['RANK'] == '3': raise ValueError('mine')\ntime.sleep(100)"
    )
    done = ddpctl("run", "--world-size=4", "--local=2", tmp_path / "script.py")
    assert done.stderr.count("[rank 3] ValueError: mine") == 1
    assert (done.returncode, "restart" in done.stderr) == (1, False)


def test_ranks_in_different_calls_get_an_error(tmp_path):
    (tmp_path / "script.py").write_text(
        "import torch, torch.distributed as d; d.init_process_group()\n"
        "d.all_reduce(torch.ones(1 + d.get_rank()))"
    )
    done = ddpctl("run", "--world-size=2", "--local=1", tmp_path / "script.py")
    assert "calls something else" in done.stderr


def test_a_python_without_the_package_is_told(tmp_path):
    done = ddpctl(
        "run",
        "--world-size=1",
        "--local=1",
        "--env=PYTHONPATH=/nowhere",
        "--no-python",
        sys.executable,
        "-c",
        "",
    )
    assert "need this version's ddpctl package" in done.stderr
