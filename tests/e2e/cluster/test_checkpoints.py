import os
import subprocess

import numpy as np
import pytest

from harness import contents, summary, write_idx

EVERY_5 = {"checkpoint.every_steps": 5}


def checkpoints(job):
    return sorted((job.output / "checkpoints").iterdir())


def resume(job, workers, settings):
    output = job.output
    done = job.run(workers, {**settings, "output": output}, ["--resume"])
    job.output = output
    return done


def test_resumes_mid_epoch_on_other_workers_and_for_longer(job):
    expected, metrics = summary(job.train(1, {"epochs": 6})), job.metrics()
    job.train(2, {"steps": 13})
    done = resume(job, 3, {"epochs": 6})
    assert "continuing after step 13" in done.stdout, done.stderr
    assert (summary(job.result()), job.metrics()) == (expected, metrics)


def test_keeps_the_latest_and_the_best(job):
    # At this rate the loss falls and then climbs again.
    job.train(
        1, {"steps": 400, "checkpoint.every_steps": 100, "checkpoint.keep": 1, "optimizer.lr": 0.1}
    )
    lines = job.metrics()

    def loss_before(step):
        return sum(line["loss"] * line["samples"] for line in lines[step - 5 : step])

    best = min((100, 200, 300, 400), key=loss_before)
    assert [path.name for path in checkpoints(job)] == [
        f"step-{step:09}.ckpt" for step in sorted({best, 400})
    ]


@pytest.mark.parametrize("damage", ["torn", "flipped", "empty"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(job, damage):
    expected = summary(job.train(1, {"steps": 20}))
    job.train(1, {"steps": 7})
    resume(job, 1, {"steps": 12})
    newest = checkpoints(job)[-1]
    content = bytearray(newest.read_bytes())
    content[len(content) // 2] ^= 1
    newest.write_bytes({"torn": newest.read_bytes()[:-9], "flipped": content, "empty": b""}[damage])
    done = resume(job, 2, {"steps": 20})
    assert f"warning: {newest} is damaged" in done.stdout
    assert "continuing after step 7" in done.stdout
    assert summary(job.result()) == expected


def test_resuming_a_changed_job_is_refused_with_the_difference(job, tmp_path):
    job.train(1, {"steps": 7})
    before = contents(job.output)
    error = resume(job, 1, {"optimizer.lr": 0.02, "seed": 4}).stderr
    assert "optimizer.lr was 0.01 and is now 0.02; seed was 0 and is now 4" in error
    assert "asks for only 5" in resume(job, 1, {"steps": 5}).stderr
    write_idx(tmp_path / "train-y", np.zeros(230, np.uint8))
    assert "data.train was checksum" in resume(job, 1, {}).stderr
    assert contents(job.output) == before
    assert "no sound checkpoint" in job.run(1, flags=["--resume"]).stderr


def test_a_full_disk_warns_and_spares_the_last_good_checkpoint(job, tmp_path):
    if os.geteuid() != 0:
        pytest.skip("mounting a small disk needs root")
    expected = summary(job.train(1, {"steps": 30}))
    disk = tmp_path / "disk"
    disk.mkdir()
    # Room for one checkpoint and the model, but not for two checkpoints beside it.
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=920k", "tmpfs", disk], check=True)
    try:
        assert job.run(1, {"steps": 10, "output": disk}).returncode == 0
        job.output = disk
        (good,) = checkpoints(job)
        content = good.read_bytes()
        done = resume(job, 1, {"steps": 30, **EVERY_5})
        assert "warning: no checkpoint of step" in done.stdout
        assert "No space left on device" in done.stdout
        assert summary(job.result()) == expected
        assert [path.read_bytes() for path in checkpoints(job)] == [content]
    finally:
        subprocess.run(["umount", disk], check=True)
