"""The example job, on all of Fashion-MNIST."""

import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from safetensors.torch import load_file

import oracle
from export import LeNet
from fashion import load_split
from harness import LENET, ROOT, summary


def test_trains_to_88_percent_and_pytorch_agrees_on_the_score(lenet):
    done = lenet.run(2)
    assert done.returncode == 0, done.stderr
    result = lenet.result()
    assert result["test_accuracy"] >= 0.88
    assert result["samples"] == 60_000 * result["steps"] // 235
    assert [line["step"] for line in lenet.metrics()] == list(range(1, result["steps"] + 1))
    assert (
        "global batch 256 = 2 workers \N{MULTIPLICATION SIGN} 4 micro-batches "
        "\N{MULTIPLICATION SIGN} 32; 235 steps an epoch, the last with 96 samples\n"
    ) in done.stdout
    printed = f"weights digest {result['weights_digest']}\n"
    assert printed in done.stdout
    assert printed in (ROOT / "README.md").read_text()

    model = LeNet()
    model.load_state_dict(load_file(lenet.output / "model.safetensors"))
    images, labels = load_split("t10k")
    loss, accuracy = oracle.evaluate(model, images, labels)
    assert result["test_loss"] == pytest.approx(loss, abs=1e-5)
    assert result["test_accuracy"] == pytest.approx(accuracy, abs=2.5e-4)

    trained = onnx.load(lenet.output / "model.onnx")
    onnx.checker.check_model(trained, full_check=True)
    (logits,) = ReferenceEvaluator(trained).run(None, {"images": images[:4].numpy()})
    np.testing.assert_allclose(logits, model(images[:4]).detach(), atol=1e-4)


def test_twenty_steps_match_pytorch(lenet):
    lenet.train(2, {"shuffle": False, "steps": 20, "optimizer": "{lr: 0.05, momentum: 0.9}"})
    tensors = onnx.load(LENET / "lenet.onnx").graph.initializer
    start = {t.name: torch.tensor(onnx.numpy_helper.to_array(t)) for t in tensors}
    model = LeNet()
    model.load_state_dict({name: start[name] for name in model.state_dict()})
    losses = oracle.train(model, *load_split("train"), 256, 20, lr=0.05, momentum=0.9)
    oracle.assert_same_weights(model, lenet.output, 1e-4)
    assert [line["loss"] for line in lenet.metrics()] == pytest.approx(losses, abs=1e-4)


def test_one_result_on_any_number_of_workers_and_threads(lenet):
    # Past the epoch's short last batch, whose 3 micro-batches leave workers idle.
    settings = {"steps": 240}
    expected = summary(lenet.train(1, settings, ["--threads", 1]))
    for workers, threads in ((1, 2), (2, 1), (2, 2), (3, 1), (4, 1), (7, 1)):
        assert summary(lenet.train(workers, settings, ["--threads", threads])) == expected
    other = lenet.train(2, {**settings, "seed": 2})
    assert other["weights_digest"] != expected["weights_digest"]
