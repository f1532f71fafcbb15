"""What ddpctl.export writes trains as in PyTorch, or the export says why it would not."""

import copy
import random

import onnx
import onnxruntime
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

import ddpctl
import reference
from harness import quick_only, slow
from patterns import FAITHFUL, NOISY, UNFAITHFUL, Block, Stack, samples
from reference import export_with, weights_of, write_job

# Decay shows a parameter that gets a gradient of zeros where PyTorch gives it none.
SGD = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}
SPEC = {"optimizer": SGD, "global_batch": 5, "micro_batch": 5, "steps": 3}


def export(folder, model, inputs, **options):
    ddpctl.export(model, [each[:2] for each in inputs], folder / "model.onnx", **options)


def assert_evaluates_alike(job, model, inputs):
    model = copy.deepcopy(model)
    model.load_state_dict(weights_of(job))
    expected = model.eval()(*inputs).detach()
    session = onnxruntime.InferenceSession(job.output / "model.onnx")
    feed = {port.name: x.numpy() for port, x in zip(session.get_inputs(), inputs, strict=True)}
    lines = job.use("predict", *(job.scratch / f"x{i}.npy" for i in range(len(inputs))), "--raw")
    for answer in session.run(None, feed)[0], [line["outputs"][0]["values"] for line in lines]:
        torch.testing.assert_close(torch.tensor(answer), expected, rtol=1e-4, atol=1e-4)


def assert_trains_alike(folder, model, inputs, labels, device="cpu:1"):
    """Against a plain loop on whole batches."""
    job, model = write_job(folder, inputs, labels, **SPEC), copy.deepcopy(model)
    assert job.train_alone(device=device)["plan"]["warnings"] == []
    optimizer = torch.optim.SGD(model.parameters(), **SGD)
    for batch in torch.arange(15).split(5):
        optimizer.zero_grad()
        functional.cross_entropy(model(*(x[batch] for x in inputs)), labels[batch]).backward()
        optimizer.step()
    torch.testing.assert_close(weights_of(job), dict(model.state_dict()), rtol=1e-4, atol=2e-5)
    assert_evaluates_alike(job, model, inputs)


@pytest.fixture(scope="module")
def all_patterns(tmp_path_factory):
    torch.manual_seed(0)
    model = Stack({name: make() for name, make in FAITHFUL.items()}, side_by_side=True)
    folder, (inputs, labels) = tmp_path_factory.mktemp("patterns"), samples(15)
    export(folder, model, inputs)
    return folder / "model.onnx", model, inputs, labels


@pytest.mark.xdist_group("gpus")
def test_every_pattern_trains_as_in_pytorch(tmp_path, device, all_patterns):
    file, *rest = all_patterns
    (tmp_path / "model.onnx").symlink_to(file)
    assert_trains_alike(tmp_path, *rest, device)


@pytest.mark.xdist_group("gpus")
def test_every_pattern_has_one_digest(tmp_path, all_patterns):
    file, _, inputs, labels = all_patterns
    onnx.checker.check_model(file)
    job = write_job(tmp_path, inputs, labels, **SPEC | {"model": str(file), "micro_batch": 2})
    results = [job.train_alone(), job.train(3), job.train(3, {"strategy": "model_parallel"})]
    assert len({each["weights_digest"] for each in results}) == 1


@pytest.mark.matrix
@pytest.mark.parametrize("name", FAITHFUL)
def test_a_pattern_by_itself(tmp_path, name):
    model, (inputs, labels) = Stack({name: FAITHFUL[name]()}), samples(15)
    export(tmp_path, model, [torch.zeros_like(each) for each in inputs])
    assert_trains_alike(tmp_path, model, inputs, labels)


@pytest.mark.parametrize("seed", quick_only(range(40), 1))
def test_a_random_model_trains_as_in_pytorch_or_is_refused(tmp_path, seed):
    generator = random.Random(seed)
    makers = FAITHFUL | {name: make for name, (make, _) in UNFAITHFUL.items()}
    names = generator.sample(sorted(makers), generator.randint(2, 4))
    torch.manual_seed(seed)
    model, (inputs, labels) = Stack({name: makers[name]() for name in names}), samples(15)
    for parameter in model.blocks.parameters():
        parameter.requires_grad_(generator.random() > 0.15)
    try:
        export(tmp_path, model, [x * generator.randint(0, 1) for x in inputs])
    except ddpctl.Error:
        if not UNFAITHFUL.keys() & names:
            raise
    else:
        assert_trains_alike(tmp_path, model, inputs, labels)


@pytest.mark.parametrize(
    "name", quick_only(UNFAITHFUL, "custom_backward", "written_buffer", "branch")
)
def test_a_difference_is_named(tmp_path, capfd, name):
    make, message = UNFAITHFUL[name]
    model, (inputs, _) = Stack({name: make()}), samples(2)
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    (tmp_path / "model.onnx").write_text("earlier")
    with pytest.raises(ddpctl.Error, match=f"{message}.*ddpctl run") as raised:
        export(tmp_path, model, [torch.zeros_like(each) for each in inputs])
    assert len(str(raised.value) + "".join(capfd.readouterr())) < 500
    assert [each.read_text() for each in tmp_path.iterdir()] == ["earlier"]
    torch.testing.assert_close(dict(model.state_dict()), dict(before), rtol=0, atol=0)
    assert torch.get_rng_state().equal(generator)
    assert all(each.grad is None for each in model.parameters())


@pytest.mark.matrix
def test_the_check_can_be_skipped(tmp_path):
    model, (inputs, labels) = Stack({"a": UNFAITHFUL["custom_backward"][0]()}), samples(15)
    export(tmp_path, model, inputs, check=False)
    assert write_job(tmp_path, inputs, labels, **SPEC).train_alone()["steps"] == 3


@pytest.mark.matrix
def test_a_batch_size_that_python_has_baked_in_is_traced_to_its_module(tmp_path):
    scaled = Block(lambda _, h, ids: h / sum(1 for _ in range(len(h))))
    with pytest.raises(ddpctl.Error, match=r"output differs, from the module blocks.b \(Block\)"):
        export(tmp_path, Stack({"a": FAITHFUL["cloned"](), "b": scaled}), samples(2)[0])


@pytest.mark.parametrize("names", [list(NOISY), *(slow([name]) for name in NOISY)], ids="+".join)
def test_noise_is_on_in_training_and_off_in_evaluation(tmp_path, names):
    model, (inputs, labels) = Stack({name: NOISY[name]() for name in names}, True), samples(15)
    export(tmp_path, model.eval(), inputs)
    job = write_job(tmp_path, inputs, labels, **SPEC | {"steps": 1, "optimizer": {"lr": 1}})
    results = []
    for seed in (0, 1):
        job.train_alone({"seed": seed})
        results.append(weights_of(job))
    assert_evaluates_alike(job, model, inputs)
    assert not results[0]["head.weight"].allclose(results[1]["head.weight"], atol=1e-4)


@pytest.mark.matrix
def test_normal_draws_have_their_moments(tmp_path, device):
    model = Block(
        lambda s, x: (s.w * torch.randn_like(x)).sum(), w=nn.Parameter(torch.zeros(40000))
    )
    inputs = [torch.ones(2, 40000)]
    export(tmp_path, model, inputs)
    job = write_job(
        tmp_path, inputs, None, loss="model", optimizer={"lr": 1}, global_batch=1, steps=1
    )
    job.train_alone(device=device)
    draws = weights_of(job)["w"]
    assert [(draws**n).mean().item() for n in (1, 2, 3, 4)] == pytest.approx([0, 1, 0, 3], abs=0.12)


def test_init_sets_buffers_and_ids_are_exact(tmp_path):
    model = Block(
        lambda s, ids: s.table((ids + s.offset) % 1000).sum(1) * s.gain,
        {"offset": torch.tensor(0), "gain": torch.ones(3)},
        table=nn.Embedding(1000, 3),
    )
    inputs, labels = [torch.randint(-(2**62), 2**62, (15, 2))], torch.randint(3, (15,))
    export(tmp_path, model, inputs)
    model.offset += 2**40 + 1
    model.gain *= 0.5
    save_file(model.state_dict() | {"gain": model.gain.half()}, tmp_path / "init.safetensors")
    job = write_job(tmp_path, inputs, labels, init="init.safetensors", **SPEC)
    job.train_alone()
    losses = reference.train(
        model, inputs, labels, SPEC, torch.optim.SGD(model.parameters(), **SGD)
    )
    reference.assert_agrees(job, model, losses)
    assert weights_of(job).keys() == model.state_dict().keys()
    assert_evaluates_alike(job, model, inputs)

    job.train_alone({"model": job.output / "model.onnx"})
    assert "is a job's result" in job.result()["plan"]["warnings"][0]


@pytest.mark.matrix
def test_the_newer_exporters_own_files_keep_these_patterns(tmp_path):
    names = (
        "sliced",
        "cloned",
        "in_double",
        "norm_twice",
        "norm_of_zero",
        "corners",
        "nearest",
        "gru",
    )
    model, (inputs, labels) = Stack({name: FAITHFUL[name]() for name in names}, True), samples(15)
    export_with("new", model, inputs, tmp_path / "model.onnx")
    job = write_job(tmp_path, inputs, labels, **SPEC)
    job.train_alone()
    losses = reference.train(
        model, inputs, labels, SPEC, torch.optim.SGD(model.parameters(), **SGD)
    )
    reference.assert_agrees(job, model, losses)


@pytest.mark.matrix
@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_recorded_parameter_that_would_not_train_is_named(tmp_path, version):
    model, (inputs, labels) = Stack({"a": FAITHFUL["sliced"]()}), samples(15)
    export(tmp_path, model, inputs)
    proto = onnx.load(tmp_path / "model.onnx")
    reader = next(node for node in proto.graph.node if "blocks.a.places" in node.input)
    reader.op_type, reader.domain = (
        ("Identity", "") if version == "v1" else ("StopGradient", "ddpctl")
    )
    del reader.input[1:]
    proto.metadata_props[-1].key = f"ddpctl.tensors.{version}"
    onnx.save(proto, tmp_path / "model.onnx")
    (warning,) = write_job(tmp_path, inputs, labels, **SPEC).train_alone()["plan"]["warnings"]
    assert 'no gradient reaches the parameter "blocks.a.places"' in warning
