import os
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import numpy as np
import pytest
import torch

from harness import LENET, LIBRARY, ROOT, STAND_IN, Cluster, Job, write_idx
from mishaps import Disk
from network import Network
from secured import SecuredCluster
from store import KEY, SECRET, Bucket, Minio

VISIBLE_GPUS = os.environ.get("CUDA_VISIBLE_DEVICES")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A GPU belongs to one worker on the whole host, so the tests that claim any run in turn."""
    for item in items:
        if {"gpus", "stand_in"} & set(item.fixturenames):
            item.add_marker(pytest.mark.xdist_group("gpus"))


@pytest.fixture(autouse=True, scope="session")
def environment():
    """Scripts get this Python and the built package. A test that wants GPUs asks for `all_gpus`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        patch.setenv("PYTHONPATH", str(ROOT / "build/python"))
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield


@pytest.fixture(autouse=True)
def own_home_folders(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("DDP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "aws"))
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")  # Never Amazon's.


@pytest.fixture
def all_gpus(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    if VISIBLE_GPUS is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", VISIBLE_GPUS)


@pytest.fixture
def stand_in(all_gpus, monkeypatch):
    if not LIBRARY.exists():
        pytest.skip("built without the CUDA toolkit")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("DDP_CUDA_LIBRARY", str(STAND_IN / "libddp_cuda_stand_in.so"))
    monkeypatch.setenv("DDP_STAND_IN_GPUS", "3")


@pytest.fixture(params=["stand_in", "real_gpu"])
def gpus(request, all_gpus):
    """How many ranks the tests may use."""
    if request.param == "stand_in":
        request.getfixturevalue("stand_in")
        return 3
    if not (LIBRARY.exists() and torch.cuda.is_available()):
        pytest.skip("this host has no GPU")
    return min(torch.cuda.device_count(), 3)


@pytest.fixture(params=["cpu", "stand_in", "real_gpu"])
def device(request, all_gpus):
    """Each back end, as ddp-trainer names it."""
    if request.param == "stand_in":
        request.getfixturevalue("stand_in")
    elif request.param == "real_gpu" and not (LIBRARY.exists() and torch.cuda.is_available()):
        pytest.skip("this host has no GPU")
    return "cpu:2" if request.param == "cpu" else "cuda:0"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def in_process(monkeypatch):
    """For a ddpctl.Job in this process, which changes PyTorch's settings."""
    threads = torch.get_num_threads()
    monkeypatch.setattr("atexit.register", lambda *_: None)
    yield
    torch.set_num_threads(threads)
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def lenet(tmp_path):
    """The example, on all of Fashion-MNIST."""
    return Job(LENET / "job.yaml", tmp_path)


@pytest.fixture
def job(tmp_path):
    """LeNet on a little random data. The last batch and its last micro-batch are short."""
    random = np.random.default_rng(0)
    data = {}
    for split, count in (("train", 230), ("test", 75)):
        write_idx(tmp_path / f"{split}-x.gz", random.integers(0, 256, (count, 28, 28), np.uint8))
        write_idx(tmp_path / f"{split}-y", random.integers(0, 10, count, np.uint8))
        data[split] = {"inputs": f"{split}-x.gz", "labels": f"{split}-y"}
    shutil.copy(LENET / "lenet.onnx", tmp_path)
    spec = {
        "model": "lenet.onnx",
        "data": data,
        "optimizer": {"lr": 0.01, "momentum": 0.9},
        "global_batch": 50,
        "micro_batch": 11,
        "epochs": 3,
        "output": "out",
    }
    return Job.write(tmp_path, spec)


@pytest.fixture
def empty_cluster():
    cluster = Cluster()
    yield cluster
    cluster.close()


@pytest.fixture
def cluster(empty_cluster):
    empty_cluster.start_coordinator()
    return empty_cluster


@pytest.fixture
def secured(tmp_path):
    cluster = SecuredCluster(tmp_path / "secrets")
    cluster.start_coordinator()
    yield cluster
    cluster.close()


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    minio = Minio(tmp_path_factory.mktemp("minio"))
    yield minio
    minio.close()


@pytest.fixture
def bucket(minio, monkeypatch):
    bucket = Bucket(minio, f"test-{uuid.uuid4().hex[:8]}")
    monkeypatch.setenv("AWS_ENDPOINT_URL", bucket.endpoint)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    yield bucket
    bucket.close()


@pytest.fixture
def disks(tmp_path):
    """Makes a small disk of that name."""
    made = []
    yield lambda name: made.append(Disk(tmp_path / name)) or made[-1]
    for disk in made:
        disk.close()


@pytest.fixture
def network():
    try:
        network = Network()
    except (subprocess.CalledProcessError, FileNotFoundError):
        pytest.skip("creating network namespaces needs root and iproute2")
    yield network
    network.close()
