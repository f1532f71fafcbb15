"""One result from every instruction set, compiler and build of a numerics version."""

import re
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image

import stored_digests
from elastic import assert_undisturbed, await_training
from harness import BIN, FOREVER, LENET, ROOT, Job, ddpctl, slow
from mishaps import preload
from stored_digests import CASES, LARGE

ELASTIC = {**FOREVER, "workers": "{min: 1, max: 3}"}


def assert_stored(name, folder, **options):
    version, digest = stored_digests.compute(name, folder, **options)
    assert digest == stored_digests.stored(version).get(name), (
        "the bits have changed; CONTRIBUTING.md says how to raise the numerics version"
    )


def lacks(isa):
    return "which this processor lacks" in ddpctl("doctor", env={"DDP_CPU_ISA": isa}).stderr


def with_trainer(folder, content=None):
    """Another installation, whose trainer can be replaced."""
    folder.mkdir()
    for name in ("ddp-worker", "ddp-trainer"):
        shutil.copy(BIN / name, folder)
    if content is not None:
        replace_trainer(folder, content)
    return folder


def replace_trainer(folder, content):
    (folder / "ddp-trainer").unlink()
    (folder / "ddp-trainer").write_bytes(content)
    (folder / "ddp-trainer").chmod(0o755)


@pytest.fixture
def photos(tmp_path):
    """JPEG files in every common form."""
    random = np.random.default_rng(0)
    for number in range(12):
        path = tmp_path / f"images/{number % 2}/{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        picture = Image.fromarray(random.integers(0, 256, (41 + number, 57, 3), np.uint8))
        picture.save(path, subsampling=number % 3, progressive=number > 5, quality=40 + 5 * number)
    data = {"train": {"inputs": "images"}, "resize": 32, "crop": 28, "augment": {"flip": True}}
    spec = {"model": str(LENET / "lenet.onnx"), "data": data, "global_batch": 6, "steps": 4}
    return Job.write(tmp_path, spec | {"optimizer": {"lr": 0.01}, "output": "out"})


@pytest.mark.parametrize("name", CASES)
def test_the_stored_digest(tmp_path, name):
    assert_stored(name, tmp_path, device="cpu:2")


@pytest.mark.parametrize("large", [False, slow(True)])
@pytest.mark.parametrize("isa", ["AVX-512", "AVX2", "SSE4", "NEON", "scalar"])
def test_each_instruction_set_gives_the_stored_digests(tmp_path, monkeypatch, isa, large):
    if lacks(isa):
        pytest.skip(f"this processor lacks {isa}")
    monkeypatch.setenv("DDP_CPU_ISA", isa)
    for name in (each for each in CASES if (each in LARGE) == large):
        (tmp_path / name).mkdir()
        assert_stored(name, tmp_path / name)


@pytest.fixture(scope="module", params=["clang", "arm"])
def other_build(request):
    command = [ROOT / "scripts/build-portable", request.param]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


@pytest.mark.portability
@pytest.mark.xdist_group("portability")
@pytest.mark.parametrize("name", CASES)
def test_another_build_gives_the_stored_digest(tmp_path, other_build, name):
    assert_stored(name, tmp_path, device="cpu:2", trainer=other_build)


@pytest.mark.portability
@pytest.mark.xdist_group("portability")
@pytest.mark.parametrize("strategy", ["ddp", "model_parallel"])
def test_another_build_shares_a_job(cluster, photos, tmp_path, other_build, strategy):
    script = f'#!/bin/sh\nexec "{other_build}" "$@"\n'.encode()
    cluster.start_workers("usual")
    cluster.start_worker("other", "--threads=1", programs=with_trainer(tmp_path / "bin", script))
    settings = {"workers": 2, "strategy": strategy, "micro_batch": 2}
    ended = cluster.await_end(cluster.submit(photos, settings), 120)
    assert ended["exact"]
    assert ("NEON" in str(ended["members"])) == ("arm" in other_build)
    alone = photos.train_alone({"micro_batch": 2})
    assert ended["result"]["weights_digest"] == alone["weights_digest"]


def test_the_engine_calls_nothing_that_c_libraries_round_differently():
    imports = subprocess.check_output(["nm", "-Du", BIN / "ddp-trainer"], text=True)
    assert re.search(r" U fmodf?@", imports)
    inexact = "exp|exp2|exp10|expm1|log|log2|log10|log1p|pow|a?(sin|cos|tan)h?|sincos|atan2|erfc?"
    assert re.findall(rf" U (?:{inexact}|cbrt|hypot|[lt]gamma)[fl]?@.*", imports) == []


def test_unlike_processors_share_a_job_through_a_kill(cluster, job):
    sets = {"a": "", "b": "NEON" if lacks("SSE4") else "SSE4", "c": "scalar"}
    for name, isa in sets.items():
        cluster.start_worker(name, "--threads=1", env={"DDP_CPU_ISA": isa})
    job_id = cluster.submit(job, ELASTIC)
    before = await_training(cluster, job_id, "abc")
    assert len({member["device"] for member in before["members"]}) > 1
    cluster.workers["a"].kill()
    assert await_training(cluster, job_id, "bc")["exact"]
    assert_undisturbed(cluster, job, job_id)


def test_a_worker_that_fails_the_probe_is_turned_away(cluster, job, tmp_path):
    source = "#include <fenv.h>\n__attribute__((constructor)) void f() { fesetround(FE_UPWARD); }"
    env = preload(tmp_path, source)
    cluster.start_worker("odd", "--threads=1", env=env)
    job_id = cluster.submit(job, ELASTIC)
    complaint = "worker odd computes other bits than it should"
    assert complaint in cluster.ask("status", job_id)["waiting_for"]
    cluster.start_workers("sound")
    assert await_training(cluster, job_id, ["sound"])["exact"]
    assert f"turned away: {complaint}" in cluster.run("logs", job_id).stdout
    done = job.run(env=env)
    assert (done.returncode, "computes other bits" in done.stderr) == (1, True)
    assert "failed probe" in job.train(1, {"mix_fingerprints": True}, env=env)["fingerprint"]


def test_a_trainer_that_was_replaced_under_its_worker(cluster, job, tmp_path):
    program = (BIN / "ddp-trainer").read_bytes()
    folder = with_trainer(tmp_path / "bin")
    cluster.start_workers("a")
    cluster.start_worker("b", "--threads=1", programs=folder)
    replace_trainer(folder, program + b"another build")
    job_id = cluster.submit(job, ELASTIC)
    assert await_training(cluster, job_id, "ab")["exact"]

    replace_trainer(folder, re.sub(rb"numerics \d", b"numerics 0", program))
    cluster.trainer_of("b").kill()
    cluster.await_job(
        job_id, lambda _: "turned away" in cluster.run("logs", job_id).stdout, "to refuse b"
    )
    assert 'worker b has the fingerprint "cpu, numerics 0' in cluster.run("logs", job_id).stdout
    assert await_training(cluster, job_id, "a")["exact"]
    assert "numerics 0" in cluster.await_worker("b", ["idle"])["device"]["fingerprint"]
    assert_undisturbed(cluster, job, job_id)


def test_a_new_job_takes_the_version_of_a_replaced_trainer(cluster, job, tmp_path):
    folder = with_trainer(tmp_path / "bin")
    cluster.start_worker("a", programs=folder)
    program = (BIN / "ddp-trainer").read_bytes()
    replace_trainer(folder, re.sub(rb"numerics \d", b"numerics 0", program))
    ended = cluster.await_end(cluster.submit(job, {"workers": 1}))
    assert (ended["exact"], "numerics 0" in ended["result"]["fingerprint"]) == (True, True)


# As libjpeg's other builds and versions may, it upsamples the colours in another way.
OTHER_DECODER = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <jpeglib.h>
boolean jpeg_start_decompress(j_decompress_ptr jpeg) {
  jpeg->do_fancy_upsampling = FALSE;
  return ((boolean (*)(j_decompress_ptr))dlsym(RTLD_NEXT, "jpeg_start_decompress"))(jpeg);
}
"""


def test_the_jpeg_decoder_is_part_of_the_fingerprint(cluster, photos, tmp_path):
    env = preload(tmp_path, OTHER_DECODER)
    results = [photos.train(env=each) for each in (env, {"JSIMD_FORCENONE": "1"}, {})]
    other, plain, usual = ((each["fingerprint"], each["weights_digest"]) for each in results)
    assert plain == usual
    assert other[0] != usual[0]
    assert other[1] != usual[1]
    longer = photos.run(1, {"steps": 6, "output": photos.output}, ["--resume"], env=env)
    assert "its history is mixed" in longer.stdout

    cluster.start_workers("a")
    job_id = cluster.submit(photos, ELASTIC)
    cluster.await_progress(job_id)
    cluster.start_worker("b", env=env)
    cluster.await_job(
        job_id,
        lambda _: re.search("worker b .* other pixels", cluster.run("logs", job_id).stdout),
        "to refuse b",
    )
    assert await_training(cluster, job_id, "a")["exact"]
