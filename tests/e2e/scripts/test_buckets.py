"""Gradients that travel during the backward pass. Over Gloo, these are the lines that NCCL runs."""

import json
import subprocess
import sys

import pytest

from harness import SCRIPTS, ddpctl, slow

SURPRISING = SCRIPTS / "surprising.py"


def report_in(text):
    return json.loads(text[text.index("{") : text.index("}") + 1])


@pytest.fixture(scope="module")
def alone():
    return report_in(subprocess.check_output([sys.executable, SURPRISING, "exact"], text=True))


def test_one_worker_trains_as_pytorch_does_and_waits_once(alone):
    assert alone["error"] < 1e-5
    assert [each for each in alone["quiet"] if each != "first layer"] == ["tolist"]


def test_over_gloo_a_step_overlaps_waits_once_and_keeps_the_digest(alone):
    done = ddpctl("run", "--local=3", "--env=DDP_TRANSPORT=gloo", SURPRISING, "exact")
    report = report_in(done.stdout)
    assert report["digest"] == alone["digest"], done.stderr
    assert done.stderr.count("threads at exit: ['MainThread']") == 3
    *earlier, last = report["quiet"]
    assert (set(earlier), last) == ({"first layer", "_start_next"}, "tolist")
    assert "first layer" in earlier[earlier.index("_start_next") :]


def test_between_hosts_our_own_transports_overlap_too(cluster, alone):
    for name, host in zip("abc", "xxy", strict=True):
        cluster.start_worker(name, "--allow-commands", "--host", host)
    done = cluster.run("run", "--workers=3", SURPRISING, "exact")
    report = report_in(done.stdout)
    assert "shared memory + tcp" in done.stderr
    assert report["digest"] == alone["digest"]
    assert "first layer" in report["quiet"][report["quiet"].index("_start_next") :]


@pytest.mark.parametrize("transport", ["host", slow("gloo")])
def test_a_fast_reduction_is_right_and_not_exact(transport):
    done = ddpctl("run", "--local=3", f"--env=DDP_TRANSPORT={transport}", SURPRISING, "fast")
    assert report_in(done.stdout)["error"] < 1e-5
    assert "not exact" in done.stderr


@pytest.mark.matrix
def test_ranks_in_different_calls_get_an_error_over_gloo(tmp_path):
    text = SURPRISING.read_text().replace(
        "    seen.clear()\n", "    if job.step == 4 and job.leads: job.evaluate(torch.sum, rows)\n"
    )
    (tmp_path / "train.py").write_text(text)
    done = ddpctl("run", "--local=2", "--env=DDP_TRANSPORT=gloo", tmp_path / "train.py", "exact")
    assert "job.evaluate with 20 samples at step 4, but rank 1 job.backward" in done.stderr
