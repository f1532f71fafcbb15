"""Jobs whose files are in an object store."""

import io
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

import ddpctl as package
from elastic import PacedScript, await_training, step_of
from harness import FOREVER, ROOT, Job, contents, ddpctl, slow, summary, wait_for
from store import KEY, SECRET

pytestmark = pytest.mark.xdist_group("store")
OFTEN = {"checkpoint.every_steps": 25, "checkpoint.keep": 2}


@pytest.fixture
def stored(bucket, job):
    """The settings that take all of `job` from the bucket."""
    settings = {"model": bucket.put("lenet.onnx", job.scratch / "lenet.onnx")}
    for split in ("train", "test"):
        for key, name in (("inputs", f"{split}-x.gz"), ("labels", f"{split}-y")):
            settings[f"data.{split}.{key}"] = bucket.put(f"data/{name}", job.scratch / name)
    return settings | {"output": f"{bucket.url}/out"}


def start_host(cluster, name, bucket, scratch, *flags):
    """It shares nothing with another but the bucket."""
    own = scratch.with_name(f"{scratch.name}-{name}")
    roots = [f"--write-root={bucket.url}", *(f"--read-root={each}" for each in (ROOT, sys.prefix))]
    env = {"XDG_STATE_HOME": str(own / "state"), "DDP_CACHE": str(own / "cache")}
    cluster.start_worker(
        name, "--threads=1", "--host", name, "--allow-commands", *roots, *flags, env=env
    )


def lose(cluster, names):
    daemons = [psutil.Process(cluster.workers[name].pid) for name in names]
    for process in [*daemons, *(child for each in daemons for child in each.children(True))]:
        process.kill()
    for name in names:
        cluster.await_worker(name, ["lost"])


def stored_steps(bucket):
    if "out/.ddpctl.json" not in bucket.keys("out/.ddpctl"):
        return []
    return [
        int(each["step"])
        for each in json.loads(bucket.get("out/.ddpctl.json")).get("checkpoints", [])
    ]


def result_in(bucket, folder="out"):
    return json.loads(bucket.get(f"{folder}/result.json"))


def train(job, settings, *flags, workers=1, **options):
    done = job.run(workers, settings, flags, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def refusal(job, settings, *flags, **options):
    done = job.run(1, settings, flags, **options)
    assert done.returncode == 1, done.stderr
    return done.stderr


@pytest.mark.parametrize(
    ("failing", "settings"),
    [slow(0, {}), (0.2, {"shard_optimizer": "true"}), slow(0.2, {"strategy": "model_parallel"})],
)
def test_an_engine_job_outlives_all_its_workers(
    cluster, bucket, job, stored, tmp_path, failing, settings
):
    bucket.failing = failing
    for name in "ab":
        start_host(cluster, name, bucket, tmp_path)
    job_id = cluster.submit(job, stored | OFTEN | FOREVER | settings | {"workers": 2})
    state = await_training(cluster, job_id, "ab")
    step = max(wait_for(lambda: stored_steps(bucket), "a checkpoint"))
    lose(cluster, "ab")
    for name in "cd":
        start_host(cluster, name, bucket, tmp_path)
    assert await_training(cluster, job_id, "cd", state)["plan"]["first_step"] >= step
    cluster.ask("pause", job_id)
    cluster.ask("cancel", job_id)

    steps = {"steps": max(stored_steps(bucket)) + 3}
    done = cluster.run(*job.arguments(stored | steps | {"workers": 1}), "--resume")
    assert f"continuing after step {steps['steps'] - 3}" in done.stdout, done.stderr
    assert summary(result_in(bucket)) == summary(job.train(1, steps))
    assert bucket.get("out/model.safetensors") == (job.output / "model.safetensors").read_bytes()
    assert [
        json.loads(line) for line in bucket.get("out/metrics.jsonl").splitlines()
    ] == job.metrics()
    assert (bucket.faults > 5) == bool(failing)


@pytest.mark.parametrize("failing", [slow(0), 0.2])
def test_a_sharded_script_outlives_all_its_workers(cluster, bucket, tmp_path, failing):
    bucket.failing = failing
    for name in "ab":
        start_host(cluster, name, bucket, tmp_path, f"--read-root={tmp_path}")
    flags = ["--set=shard=weights", "--workers=2", "--set=checkpoint.every_steps=10"]
    script = PacedScript(cluster, tmp_path, f"--output={bucket.url}/out", *flags)
    state = await_training(cluster, script.id, "ab")
    step = max(wait_for(lambda: stored_steps(bucket), "a checkpoint"))
    lose(cluster, "ab")
    for name in "cd":
        start_host(cluster, name, bucket, tmp_path, f"--read-root={tmp_path}")
    assert await_training(cluster, script.id, "cd", state)["plan"]["first_step"] >= step
    script.finish()
    assert result_in(bucket)["weights_digest"] == script.digest


def test_training_goes_on_while_the_store_is_down(cluster, bucket, job, stored, tmp_path):
    start_host(cluster, "a", bucket, tmp_path)
    job_id = cluster.submit(job, stored | OFTEN | FOREVER)
    wait_for(lambda: stored_steps(bucket), "a checkpoint")
    bucket.before = lambda *_: "no answer"
    wait_for(lambda: "checkpoints are delayed" in cluster.run("logs", job_id).stdout, "a warning")
    stuck = max(stored_steps(bucket))
    cluster.await_job(job_id, lambda state: step_of(state) > stuck + 200, "to go on")
    bucket.before = lambda *_: None
    wait_for(lambda: max(stored_steps(bucket)) > stuck + 150, "a newer checkpoint")
    wait_for(lambda: "answers again" in cluster.run("logs", job_id).stdout, "word of it")


def test_a_checkpoint_that_is_not_whole_is_not_used(bucket, job, stored):
    sharded = {"shard_optimizer": "true", "checkpoint.keep": 3}
    train(job, stored | sharded | {"steps": 4}, workers=2)
    train(job, stored | sharded | {"steps": 8}, "--resume", workers=2)
    assert stored_steps(bucket) == [4, 8]
    shard = bucket.keys("out/checkpoints/step-")[-1]
    bucket.put(shard, bucket.get(shard)[:-1])
    said = train(job, stored | sharded | {"steps": 9}, "--resume", workers=2)
    assert "step 8 is damaged" in said
    assert "continuing after step 4" in said
    assert summary(result_in(bucket)) == summary(job.train(1, {"steps": 9}))


def test_an_output_is_not_overwritten_and_a_copied_folder_resumes(bucket, job, stored):
    job.train(1, {"steps": 4})
    for path in contents(job.output):
        bucket.put(f"out/{path.relative_to(job.output)}", path)
    assert "already holds another run" in refusal(job, stored)
    assert "continuing after step 4" in train(job, stored | {"steps": 7}, "--resume")
    assert summary(result_in(bucket)) == summary(job.train(1, {"steps": 7}))


def test_the_tools_and_init_read_a_stored_result(bucket, job, stored):
    train(job, stored | {"steps": 4})
    expected = job.train(1, {"steps": 4})
    weights = job.output / "model.safetensors"
    overrides = [f"--set={key}={value}" for key, value in stored.items()]
    scored = ddpctl("evaluate", job.path, *overrides, "--json")
    assert json.loads(scored.stdout) == job.use("evaluate"), scored.stderr
    assert ddpctl("inspect", f"{bucket.url}/out/model.onnx").returncode == 0
    replayed = ddpctl("reproduce", stored["output"])
    assert expected["weights_digest"] in replayed.stdout, replayed.stderr
    tuned = job.train(1, {"steps": 2, "init": f"{bucket.url}/out/model.safetensors"})
    assert summary(tuned) == summary(job.train(1, {"steps": 2, "init": weights}))


def test_odd_keys_in_a_listing_of_several_pages(bucket, tmp_path):
    package.export(
        torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(12, 3)),
        torch.zeros(2, 3, 2, 2),
        tmp_path / "m.onnx",
    )
    random = np.random.default_rng(0)
    images = tmp_path / "images"
    for number in range(1100):
        path = images / ("a+b c", "naïve 猫", "50%25&<x>=?~'")[number % 3] / f"{number} (1).png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 256, (2, 2, 3), np.uint8)).save(path)
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(
                lambda path: bucket.put(f"my data+/{path.relative_to(images)}", path),
                contents(images),
            )
        )
    bucket.put("my data+/empty/", b"")
    bucket.put("my data+2/0/other.png", b"no image")
    job = Job.write(
        tmp_path,
        {
            "model": "m.onnx",
            "data": {"train": {"inputs": "images"}},
            "global_batch": 100,
            "epochs": 1,
            "output": "out",
        },
    )
    remote = {"data.train.inputs": f"{bucket.url}/my data+"}
    assert job.train(1, remote)["weights_digest"] == job.train(1)["weights_digest"]
    assert any("continuation-token" in path for _, path in bucket.requests)


def test_large_objects_travel_in_parts(bucket, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(3000, 3000), torch.nn.Linear(3000, 2))
    package.export(model, torch.zeros(2, 3000), tmp_path / "m.onnx", check=False)
    for path in tmp_path.glob("m.onnx*"):
        bucket.put(f"models/{path.name}", path)
    np.savez(tmp_path / "d.npz", x=np.ones((4, 3000), np.float32), y=np.arange(4) % 2)
    job = Job.write(
        tmp_path,
        {
            "model": "m.onnx",
            "data": {"train": {"inputs": "d.npz"}},
            "global_batch": 4,
            "steps": 1,
            "output": "out",
        },
    )
    completed = set()

    def lose_first_completion(method, path):
        if method == "POST" and "uploadId" in path and path not in completed:
            return completed.add(path) or "lost answer"
        return None

    bucket.before = lose_first_completion
    train(job, {"model": f"{bucket.url}/models/m.onnx", "output": f"{bucket.url}/out"})
    job.train()
    assert bucket.get("out/model.safetensors") == (job.output / "model.safetensors").read_bytes()
    assert len(completed) >= 2
    assert "Uploads" not in bucket.minio.client.list_multipart_uploads(Bucket=bucket.name)


def downloads(bucket):
    return [path for method, path in bucket.requests if method == "GET" and "/data/" in path]


def test_a_hosts_workers_fetch_the_data_once_until_it_changes(bucket, job, stored):
    data = {key: value for key, value in stored.items() if key.startswith("data")}
    expected = summary(job.train())
    assert summary(job.train(2, data)) == summary(job.train(1, data)) == expected
    assert len(downloads(bucket)) == 4
    labels = job.scratch / "train-y"
    labels.write_bytes(labels.read_bytes()[:8] + labels.read_bytes()[:7:-1])
    bucket.put("data/train-y", labels)
    assert summary(job.train(1, data)) == summary(job.train()) != expected
    assert len(downloads(bucket)) == 5


def test_an_object_that_changes_under_a_job_is_an_error(cluster, bucket, job, stored, tmp_path):
    labels = (job.scratch / "train-y").read_bytes()
    other = labels[:8] + labels[:7:-1]

    def swap(method, path):
        if method == "GET" and path.endswith("train-y"):
            bucket.put("data/train-y", other)

    bucket.before = swap
    assert f"{bucket.url}/data/train-y: it has changed" in refusal(job, stored)
    bucket.before = lambda *_: None
    start_host(cluster, "a", bucket, tmp_path)
    job_id = cluster.submit(job, stored | OFTEN | FOREVER)
    wait_for(lambda: stored_steps(bucket), "a checkpoint")
    bucket.put("data/train-y", labels)
    lose(cluster, "a")
    start_host(cluster, "b", bucket, tmp_path)
    ended = cluster.await_end(job_id)
    assert ended["state"] == "failed"
    assert "finds other objects" in ended["error"]


def test_the_cache_stays_within_its_bound(bucket, job, tmp_path):
    def data(name, count):
        arrays = io.BytesIO()
        np.savez(arrays, x=np.zeros((count, 1, 28, 28), np.uint8), y=np.arange(count) % 10)
        return {
            "data.train": f"{{inputs: '{bucket.put(f'data/{name}.npz', arrays.getvalue())}'}}",
            "data.test": "",
            "steps": 1,
        }

    small = {"env": {"DDP_CACHE_BYTES": "2MB"}}
    for name in "abaca":
        train(job, data(name, 1000), **small)
    assert [path[-5] for path in downloads(bucket)] == ["a", "b", "c"]
    assert sorted(path.stem for path in (tmp_path / "cache").rglob("*.npz")) == ["a", "c"]
    assert "Raise the worker's --cache-bytes" in refusal(job, data("d", 3000), **small)


@pytest.mark.parametrize(
    ("settings", "env", "words"),
    [
        ({"output": "s3://no-such-bucket/out"}, {}, 'there is no bucket "no-such-bucket"'),
        ({"model": "s3://no-such-bucket/m.onnx"}, {}, "model: s3://no-such-bucket"),
        (
            {"data.train.labels": "BUCKET/data/nothing"},
            {},
            "data.train.labels: BUCKET/data/nothing names no object",
        ),
        ({"data.train.labels": "BUCKET/lenet.onnx"}, {}, "BUCKET/lenet.onnx"),
        ({"output": "s3://"}, {}, "output"),
        ({"model": "BUCKET/../other/m.onnx"}, {}, "model"),
        ({}, {"AWS_SECRET_ACCESS_KEY": "a-wrong-secret"}, "refused the access key"),
        ({}, {"AWS_SESSION_TOKEN": "a-wrong-token"}, "refused the access key"),
        ({}, {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "without credentials"),
        ({}, {"AWS_ENDPOINT_URL": "localhost:9000"}, "AWS_ENDPOINT_URL must begin with http"),
        slow({}, {"AWS_ENDPOINT_URL": "http://127.0.0.1:1"}, "cannot reach http://127.0.0.1:1"),
    ],
)
def test_what_is_wrong_is_named_before_training(bucket, job, stored, settings, env, words):
    settings = {key: value.replace("BUCKET", bucket.url) for key, value in settings.items()}
    done = job.run(1, stored | settings, env=env)
    assert done.returncode in (1, 2)
    assert words.replace("BUCKET", bucket.url) in done.stderr
    assert "a-wrong" not in done.stderr
    assert not bucket.keys("out/checkpoints")


def credentials(section="default", end="\n"):
    lines = [
        "# Mine",
        f"[{section}]",
        f"aws_access_key_id = {KEY}",
        f"aws_secret_access_key={SECRET}",
    ]
    return "".join(line + end for line in lines)


@pytest.mark.parametrize(
    ("content", "profile"),
    [
        (credentials().encode(), ""),
        (credentials("work", "\r\n").encode("utf-8-sig"), "work"),
        (credentials().encode("utf-16"), ""),
    ],
)
def test_the_shared_credentials_file(bucket, job, stored, tmp_path, content, profile):
    (tmp_path / "aws").write_bytes(content)
    train(
        job,
        stored | {"steps": 1},
        env={"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": "", "AWS_PROFILE": profile},
    )
    assert result_in(bucket)["steps"] == 1


def test_a_workers_credentials_reach_no_job_and_its_roots_hold(
    empty_cluster, bucket, job, stored, tmp_path, tmp_path_factory, monkeypatch, capfd
):
    cluster = empty_cluster
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    (file := tmp_path_factory.mktemp("secret") / "credentials").write_text(credentials())
    cluster.start_coordinator("--state", tmp_path / "db/state.db")
    roots = [
        f"--read-root={bucket.url}/data",
        f"--read-root={bucket.url}/lenet.onnx",
        f"--write-root={bucket.url}/out",
    ]
    cluster.start_worker("a", "--allow-commands", f"--s3-credentials={file}", *roots)
    assert cluster.run(*job.arguments(stored | {"steps": 1})).returncode == 0
    for key, path in (("output", "data/out"), ("output", "out2"), ("model", "database/m.onnx")):
        done = cluster.run(*job.arguments(stored | {key: f"{bucket.url}/{path}"}))
        assert f"{key}: {bucket.url}/{path} is outside" in done.stderr
    (tmp_path / "code").mkdir()
    peek = cluster.run(
        "run", "--workdir", tmp_path / "code", "--no-python", "sh", "-c", f"env; cat {file}"
    )
    assert "Permission denied" in peek.stdout + peek.stderr
    kept = b"".join(contents(tmp_path / "db").values()).decode(errors="replace")
    assert SECRET not in peek.stdout + peek.stderr + kept + "".join(capfd.readouterr())


def test_staging_shows_its_progress(cluster, bucket, job, stored, tmp_path):
    start_host(cluster, "a", bucket, tmp_path)
    bucket.before = lambda method, path: (
        "SlowDown" if method == "GET" and "train-x" in path else None
    )
    job_id = cluster.submit(job, stored)
    state = cluster.await_job(
        job_id, lambda state: "train-x" in str(state.get("staging")), "to stage"
    )
    assert int(state["staging"]["total_bytes"]) == (job.scratch / "train-x.gz").stat().st_size
    assert stored["data.train.inputs"] in cluster.run("status", job_id).stdout
    bucket.before = lambda *_: None
    ended = cluster.await_end(job_id)
    assert (ended["state"], ended.get("staging")) == ("succeeded", None)
