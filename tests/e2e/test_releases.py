"""What each release stored still opens, and what it offered is still there.

tests/fixtures/record.py made the files, with that release's own build. Never edit them.
"""

import hashlib
import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

import interface
from harness import ROOT, Job, ddpctl

RELEASES = sorted(path.parent for path in ROOT.glob("tests/fixtures/*/interface.txt"))
# Another processor or build rounds differently.
TOLERANCE = 1e-4
# These describe the run, not its result.
OF_THE_RUN = {"fingerprint", "weights_digest", "train_seconds", "samples_per_second", "plan"}
OF_THE_RUN |= {"peak_memory_bytes"}


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "release")


def assert_includes(now, then, where=""):
    """Later releases may add keys."""
    if isinstance(then, dict):
        for key, value in then.items():
            assert key in now, f"{where}.{key}"
            assert_includes(now[key], value, f"{where}.{key}")
    elif isinstance(then, list):
        assert len(now) == len(then), where
        for index, pair in enumerate(zip(now, then, strict=True)):
            assert_includes(*pair, f"{where}[{index}]")
    else:
        assert now == (pytest.approx(then, rel=TOLERANCE) if isinstance(then, float) else then), (
            where
        )


def assert_ends_as_it_did(folder):
    now, then = folder / "interrupted", folder / "finished"
    weights = (load_file(each / "model.safetensors") for each in (now, then))
    torch.testing.assert_close(*weights, rtol=TOLERANCE, atol=TOLERANCE)
    for name in (path.name for path in then.glob("*.jsonl")):
        lines = (
            list(map(json.loads, (each / name).read_text().splitlines())) for each in (now, then)
        )
        assert_includes(*lines, name)
    result, released = (json.loads((each / "result.json").read_text()) for each in (now, then))
    assert result["plan"]["first_step"] == 5
    assert set(result) >= set(released)
    assert set(result["plan"]) >= set(released["plan"])
    assert_includes(result, {key: released[key] for key in set(released) - OF_THE_RUN})


def test_there_is_a_release():
    assert RELEASES


def test_its_flags_routes_protos_and_python_api_remain(release):
    released = set((release / "interface.txt").read_text().splitlines())
    # The default once overrode the script's torch.manual_seed, so that every seed gave one run.
    released = {
        line.replace("Job.__init__ keyword seed = 0", "Job.__init__ keyword seed = None")
        for line in released
    }
    assert interface.missing(released, interface.describe(ROOT)) == []


def test_an_argument_may_become_optional_but_not_required():
    strict = {"python f requires a b", "python f 0 a", "python f 1 b"}
    lenient = {"python f requires a", "python f 0 a", "python f 1 b = 1"}
    assert interface.missing(strict, lenient) == []
    assert interface.missing(lenient, strict) == ["python f 1 b = 1", "python f requires a"]


def test_the_engine_continues_its_checkpoint(release):
    folder = release / "engine"
    output = f"--set=output={folder}/interrupted"
    done = ddpctl("submit", folder / "job.yaml", "--local=1", "--resume", output)
    assert done.returncode == 0, done.stderr
    assert "not exact: its history is mixed" in done.stdout
    assert_ends_as_it_did(folder)


def test_a_script_continues_its_checkpoint(release):
    folder = release / "script"
    done = ddpctl("run", "--local=1", "--resume", "--output=interrupted", "train.py", cwd=folder)
    assert done.returncode == 0, done.stderr
    printed = json.loads(re.search(r"\[\d\..*\]", done.stdout)[0])
    assert_includes(printed, json.loads((folder / "printed.json").read_text()))
    assert_ends_as_it_did(folder)


def test_its_export_record_and_its_weights_are_read(release):
    folder = release / "engine"
    report = json.loads(ddpctl("inspect", folder / "model.onnx", "--json").stdout)
    assert [each["name"] for each in report["parameters"] if each["kind"] == "frozen"] == ["5.bias"]
    job = Job(folder / "job.yaml", folder)
    job.train_alone({"init": folder / "finished/model.safetensors", "freeze": "[0, 6]", "steps": 1})
    weights, released = (
        load_file(each / "model.safetensors") for each in (job.output, folder / "finished")
    )
    for name in ("0.weight", "6.weight", "8.weight"):  # The last two are tied.
        assert torch.equal(weights[name], released[name])


@pytest.fixture
def upgraded(release, secured):
    """Today's coordinator on the release's databases and tokens."""
    secured.coordinator.terminate()
    secured.coordinator.wait()
    folder = release / "coordinator"
    for path in (folder / "tokens", *folder.glob("*.token")):
        shutil.copyfile(path, secured.secrets / path.name)
    secured.start_coordinator("--state", folder / "state.db", "--keep-days=36500")
    return secured


def test_its_jobs_results_and_tokens_are_remembered(release, upgraded, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    answers = json.loads((release / "coordinator/answers.json").read_text())
    for question, answer in answers.items():
        assert_includes(upgraded.ask(*question.split()), answer, question)
    for file in answers["download 1"]["files"]:
        content = (tmp_path / "job-1" / file["name"]).read_bytes()
        assert hashlib.sha256(content).hexdigest() == file["sha256"]
    assert upgraded.run("logs", 1).stdout == (release / "coordinator/log.txt").read_text()
    admitted = {name: upgraded.run("jobs", by=name).returncode == 0 for name in ("added", "user")}
    assert admitted == {"added": True, "user": False}


def test_its_waiting_jobs_run_with_the_files_that_it_kept(upgraded):
    upgraded.start_worker("drained", wait=False)
    upgraded.await_worker("drained", ["drained"])
    upgraded.start_worker(
        "new", "--allow-commands", "--read-root=/usr/share/datasets", env={"PATH": "/usr/bin"}
    )
    assert [upgraded.await_end(job)["state"] for job in (2, 3)] == ["succeeded"] * 2
    assert "hello from the shipped folder" in upgraded.run("logs", 3).stdout
