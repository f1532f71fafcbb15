"""Each mistake gets one message before training starts, and nothing is written."""

import json
import os
import random
import socket
import subprocess

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import oracle
from harness import BIN, contents, ddpctl, write_idx
from models import Applying, Flattening


def refusal(job, settings=None):
    done = job.run(2, settings)
    assert done.returncode == 1
    assert done.stdout == ""
    (message,) = done.stderr.splitlines()
    assert not job.output.exists()
    return message


def test_misspelt_key(job):
    job.path.write_text("name: x\nglobal_bach: 3\n")
    assert (
        refusal(job)
        == f'error: {job.path}:2: unknown key "global_bach". Did you mean "global_batch"?'
    )


def test_missing_data_file(job, tmp_path):
    (tmp_path / "test-y").unlink()
    assert f"data.test.labels: {tmp_path}/test-y does not exist" in refusal(job)


def test_data_file_that_is_a_pipe(job, tmp_path):
    (tmp_path / "train-y").unlink()
    os.mkfifo(tmp_path / "train-y")
    assert "train-y is not a regular file" in refusal(job)


@pytest.mark.parametrize("name", ["train-x.gz", "test-y", "lenet.onnx"])
def test_truncated_file(job, tmp_path, name):
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-20])
    message = refusal(job)
    assert name in message
    assert "truncated" in message


def test_swapped_files(job, tmp_path):
    swapped = {
        "data.train.inputs": tmp_path / "train-y",
        "data.train.labels": tmp_path / "train-x.gz",
    }
    assert "look swapped" in refusal(job, swapped)


def test_unequal_counts(job, tmp_path):
    message = refusal(job, {"data.train.labels": tmp_path / "test-y"})
    assert "train-x.gz has 230 samples" in message
    assert "test-y has 75 labels" in message


@pytest.mark.parametrize("label", [10, -1])
def test_label_out_of_range(job, tmp_path, label):
    write_idx(tmp_path / "test-y", np.array([0] * 74 + [label], np.int32))
    assert f"test-y: sample 74 has the label {label}, but the model has 10 classes" in refusal(job)


@pytest.mark.parametrize(("name", "count"), [("train-x.gz", 230), ("test-x.gz", 75)])
def test_samples_of_another_shape(job, tmp_path, name, count):
    write_idx(tmp_path / name, np.zeros((count, 14, 56), np.uint8))
    message = refusal(job)
    assert name in message
    assert "[14, 56]" in message
    assert "28, 28]" in message


def test_view_that_mixes_samples(job, tmp_path):
    model = Flattening(lambda x: x.view(-1, 256))
    oracle.export(model, torch.zeros(1, 1, 10, 10), tmp_path / "lenet.onnx")
    proto = onnx.load(tmp_path / "lenet.onnx")
    for dimension in proto.graph.input[0].type.tensor_type.shape.dim[2:]:
        dimension.dim_param = "any"
    onnx.save(proto, tmp_path / "lenet.onnx")
    assert "Reshape node" in refusal(job)


def test_wrong_number_of_means(job):
    assert "data.normalize.mean has 3 values" in refusal(job, {"data.normalize.mean": [1, 2, 3]})


def test_lists_all_unsupported_operators(job, tmp_path):
    model = nn.Sequential(
        nn.Flatten(), Applying(torch.atan), nn.Linear(784, 10), Applying(torch.asin)
    )
    oracle.export(model, torch.zeros(1, 1, 28, 28), tmp_path / "lenet.onnx")
    listed = refusal(job).split("unsupported operators: ")[1].split(".")[0].split(", ")
    assert listed == ["Asin", "Atan"]


def test_weights_saved_by_torch_save(job, tmp_path):
    torch.save(nn.Linear(2, 2).state_dict(), tmp_path / "lenet.onnx")
    assert "is not an ONNX file" in refusal(job)


def test_external_data_outside_the_models_folder(job, tmp_path):
    (tmp_path / "inner").mkdir()
    model = onnx.load(tmp_path / "lenet.onnx")
    onnx.save(model, tmp_path / "inner/m.onnx", save_as_external_data=True, location="m.data")
    (tmp_path / "inner/m.data").rename(tmp_path / "m.data")
    assert "m.data does not exist" in refusal(job, {"model": tmp_path / "inner/m.onnx"})
    (tmp_path / "inner/m.data").symlink_to(tmp_path / "m.data")
    assert "inside the model's folder" in refusal(job, {"model": tmp_path / "inner/m.onnx"})


def test_a_model_with_odd_attributes_never_crashes_a_trainer(job, tmp_path, cluster):
    cluster.start_workers("a")
    original, pick = onnx.load(tmp_path / "lenet.onnx"), random.Random(0)
    outcomes = set()
    for _ in range(60):
        model = onnx.ModelProto()
        model.CopyFrom(original)
        lists = [a.ints for node in model.graph.node for a in node.attribute if a.ints]
        lists += [tensor.dims for tensor in model.graph.initializer]
        target = pick.choice(lists + [node.input for node in model.graph.node])
        index = pick.randrange(len(target))
        if isinstance(target[index], str):
            target[index] = pick.choice(pick.choice(model.graph.node).input)
        elif pick.random() < 0.2:
            del target[index]
        else:
            target[index] = pick.choice([-1, 0, 1, 2, 3, 40, 2**16, 2**62])
        onnx.save(model, tmp_path / "lenet.onnx")
        done = json.loads(cluster.run(*job.arguments({"steps": 1}), "--json").stdout)
        assert done["state"] == "succeeded" or done["error"].startswith(("model: ", "data.")), done
        outcomes.add(done["state"])
    assert outcomes == {"succeeded", "failed"}


def test_unwritable_output(job, tmp_path):
    message = refusal(job, {"output": tmp_path / "train-y" / "out"})
    assert f"output: cannot write to {tmp_path}/train-y/out" in message


def test_output_of_another_run_is_left_alone(job):
    job.train()
    earlier = job.output
    before = contents(earlier)
    assert "already holds another run" in refusal(job, {"output": earlier, "seed": 5})
    assert contents(earlier) == before


def test_cuda_without_a_gpu(job):
    done = job.run(1, {"device": "cuda"}, env={"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode == 1
    assert "device is cuda, but" in done.stderr


def test_a_nan_loss_stops_the_job_and_names_the_step(job):
    done = job.run(2, {"optimizer.lr": "1e30"})
    result = job.result()
    assert done.returncode == 1
    assert done.stderr.startswith(f"error: the loss is NaN at step {result['steps'] + 1}.")
    assert result["state"] == "failed"
    assert len(job.metrics()) == result["steps"] >= 1
    assert not (job.output / "model.safetensors").exists()


def test_a_last_step_that_diverges_is_no_success(job):
    done = job.run(1, {"optimizer.lr": "1e30", "steps": 1})
    assert done.returncode == 1
    assert "after step 1" in done.stderr


def test_no_room_for_the_model(job):
    done = job.run(prefix=["prlimit", "--fsize=100000"])
    assert done.returncode == 1
    assert "cannot write" in done.stderr
    assert job.result()["state"] == "failed"
    left = {path.name for path in contents(job.output) if "tfevents" not in path.name}
    assert left == {"metrics.jsonl", "result.json"}


@pytest.mark.parametrize("flag", ["--listen", "--http"])
def test_port_in_use(cluster, flag):
    taken = cluster.address if flag == "--listen" else cluster.http
    other = "--http" if flag == "--listen" else "--listen"
    command = [BIN / "ddp-coordinator", flag, taken, other, "127.0.0.1:0"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=20)
    assert done.returncode == 1
    (message,) = done.stderr.splitlines()
    assert (
        f"cannot listen on {taken}: Address already in use. Choose another address with {flag}"
        in message
    )


def test_no_coordinator(job):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        done = ddpctl(*job.arguments(), "--json", env={"DDP_COORDINATOR": address})
    assert done.returncode == 1
    assert f"no coordinator answers at {address}" in json.loads(done.stdout)["error"]
    assert len(done.stderr.splitlines()) == 1
