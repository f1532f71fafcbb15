"""ddpctl.Job and ddpctl.Sampler in this process, beside plain PyTorch."""

import copy
import json
import pickle
from collections import defaultdict, deque

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import ddpctl
from ddpctl._snapshot import pack, unpack
from in_process import small, train

pytestmark = pytest.mark.usefixtures("in_process")


def test_it_trains_as_pytorch_does_on_whole_batches_with_masked_tokens():
    tokens = torch.randint(0, 7, (23, 6))
    data = TensorDataset(tokens, tokens.roll(1).masked_fill(torch.rand(23, 6) < 0.5, -100))
    data.tensors[1][3:6] = -100  # A whole micro-batch.
    models = [nn.Sequential(nn.Embedding(7, 5), nn.Linear(5, 7))]
    models.append(copy.deepcopy(models[0]))
    ours, theirs = (torch.optim.SGD(model.parameters(), 0.3, momentum=0.9) for model in models)

    def loss_of(batch, model=models[0]):
        return functional.cross_entropy(model(batch[0]).mT, batch[1]), (batch[1] >= 0).sum()

    job = ddpctl.Job(models[0], ours, data, global_batch=10, micro_batch=3, shuffle=False)
    for _ in job.epochs(2):
        for batch, whole in zip(job.batches(), DataLoader(data, 10), strict=True):
            ours.zero_grad()
            theirs.zero_grad()
            expected = loss_of(whole, models[1])[0]
            expected.backward()
            torch.testing.assert_close(job.backward(loss_of, batch), expected)
            ours.step()
            theirs.step()
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict())
    expected = loss_of(data.tensors, models[1])[0].item()
    assert job.evaluate(loss_of, data) == pytest.approx({"loss": expected})


def test_batch_norms_statistics_are_the_mean_over_micro_batches():
    data, norm = torch.randn(10, 3), nn.BatchNorm1d(3)
    copies = [copy.deepcopy(norm) for _ in range(3)]
    train(*small(data, norm, global_batch=10, micro_batch=4, shuffle=False), steps=1)
    for each, piece in zip(copies, data.split(4), strict=True):
        each(piece)
    expected = sum(
        share * each.running_var for share, each in zip((0.4, 0.4, 0.2), copies, strict=True)
    )
    torch.testing.assert_close(norm.running_var, expected)
    assert norm.num_batches_tracked == 1


def test_evaluation_sees_each_sample_once_and_restores_the_mode():
    job, model, _ = small()
    seen = []

    def function(numbers):
        assert not model.training
        seen.extend(numbers.tolist())
        return {"mean": numbers.double().mean()}

    assert job.evaluate(function, range(11), micro_batch=4) == {"mean": 5}
    assert seen == list(range(11))
    assert model.training


def test_augmentation_depends_on_seed_epoch_and_sample_alone():
    class Draws:
        def __len__(self):
            return 6

        def __getitem__(self, index):
            return torch.tensor([index, torch.rand(()), np.random.rand()], dtype=torch.float32)

    def draws(**settings):
        job, model, _ = small(Draws(), **settings)
        seen = set()
        for batch in job.steps(2 * job.steps_per_epoch):
            job.backward(lambda x: seen.update(map(tuple, x.tolist())) or model(x).sum(), batch)
        return seen

    assert len(draws()) == 12
    assert draws() == draws(global_batch=5, micro_batch=3, shuffle=False) != draws(seed=1)


class OwnGenerator(list):
    def __getitem__(self, _):
        return np.random.default_rng().random(3)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"dataset": DataLoader([1])}, "Give its data set"),
        ({"dataset": []}, "is empty"),
        ({"dataset": OwnGenerator([1])}, "two results for one sample"),
        ({"model": nn.DataParallel(nn.Linear(3, 2))}, "Give the plain model"),
        ({"model": nn.LazyLinear(2)}, "weight has no shape yet"),
        ({"global_batch": 2.5}, "global_batch is 2.5"),
        ({"global_batch": 11, "drop_last": True}, "leaves nothing to train on"),
        ({"resume": True}, "nothing to resume from"),
    ],
)
def test_a_job_that_cannot_be_exact_is_refused(settings, complaint):
    with pytest.raises(ddpctl.Error, match=complaint):
        small(**settings)


def test_a_loop_that_cannot_be_exact_is_refused():
    def refuses(complaint, loss_of):
        job, model, optimizer = small()
        with pytest.raises(RuntimeError, match=complaint):
            train(job, model, optimizer, loss_of=lambda x: loss_of(model(x)))

    refuses(
        "two gradients for one micro-batch", lambda y: y.sum() * np.random.default_rng().random()
    )
    refuses("deterministic implementation", lambda y: y.put(torch.tensor([0]), torch.ones(1)).sum())
    refuses(r"not one number \(shape \[1, 2\]\)", lambda y: y)
    refuses("not .item", lambda y: y.sum().item())

    job, model, optimizer = small()
    with pytest.raises(ddpctl.Error, match="in place of range"):
        next(job.batches())
    out_of_sight = [[[torch.optim.lr_scheduler.StepLR(optimizer, 1)]]]
    with pytest.raises(ddpctl.Error, match="has a StepLR"):
        train(job, model, optimizer)
    job.track(out_of_sight[0][0][0], {"odd": object()})
    with pytest.raises(ddpctl.Error, match=r"\['odd'\] is a object, which only pickle"):
        train(job, model, optimizer)


def test_resuming_needs_no_pickle_and_the_same_job(tmp_path, monkeypatch):
    def run(steps, **settings):
        torch.manual_seed(0)
        job, model, optimizer = small(**settings)
        train(job, model, optimizer, steps)
        job.finish()
        return job.digest()

    for name in ("load", "loads", "Unpickler"):
        monkeypatch.delattr(pickle, name)
    run(4, output=tmp_path)
    assert run(9, output=tmp_path, resume=True) == run(9) != run(4)
    assert json.loads((tmp_path / "result.json").read_text())["samples"] == 30
    with pytest.raises(ddpctl.Error, match="already holds another run"):
        run(9, output=tmp_path)
    with pytest.raises(ddpctl.Error, match="seed was 0 and is now 1"):
        run(9, output=tmp_path, resume=True, seed=1)
    with pytest.raises(ddpctl.Error, match="the checkpoint has 9 steps"):
        run(5, output=tmp_path, resume=True)


def test_the_checkpoint_with_the_best_validation_is_kept(tmp_path):
    def run(losses, **settings):
        job, model, optimizer = small(output=tmp_path, **settings)
        for batch in job.steps(len(losses)):
            job.backward(lambda x: model(x).square().mean(), batch)
            optimizer.step()
            job.evaluate(lambda _: torch.tensor(losses[job.step - 1]), [0])
        job.finish()
        assert job.is_main_process
        assert job.leads
        return sorted(int(path.stem[5:]) for path in (tmp_path / "checkpoints").iterdir())

    losses = [5.0, 4.0, 1.0, float("nan"), 3.0, 2.0, 2.0, 0.5, 2.0]
    assert run(losses[:5]) == [3, 5]
    assert run(losses[:6], resume=True) == [3, 5, 6]
    assert run(losses[:7], resume=True) == [3, 6, 7]
    assert run(losses, resume=True) == [8, 9]


def test_metrics_keep_their_names_their_order_and_every_digit(tmp_path):
    job, model, _ = small(output=tmp_path)
    for batch in job.steps(2):
        for _ in range(2):
            job.backward(lambda x: {"loss": model(x).sum() * 0 + 0.25, 'é "\n': 3}, batch)
        job.log(third=1 / 3, gone=float("inf"))
    job.finish()
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    values = {"samples": 4, "loss": 0.5, 'é "\n': 3, "third": 1 / 3, "gone": None}
    assert [list(line.items()) for line in lines] == [
        [("step", step), ("epoch", 1), *values.items()] for step in (1, 2)
    ]


def test_a_snapshot_keeps_types_and_layouts():
    tensor = torch.randn(2, 3, 4, 5, dtype=torch.cfloat).contiguous(
        memory_format=torch.channels_last
    )
    state = {1: (2.5, [None, "a"], {3}), "inf": float("inf"), "empty": bytearray()}
    back = unpack(*pack({"plain": state, "tensor": tensor, "array": np.arange(3), "tied": tensor}))
    assert back["plain"] == state
    assert back["array"].tolist() == [0, 1, 2]
    for name in ("tensor", "tied"):
        torch.testing.assert_close(back[name], tensor, rtol=0, atol=0, check_stride=True)


def test_tracked_values_keep_their_types():
    state = [np.float32(0.1), np.int8(3), b"\xff", deque([1], 5), defaultdict(list, a=[2])]
    back = unpack(*pack({"state": state}))["state"]
    assert back == state
    assert list(map(type, back)) == list(map(type, state))
    assert (back[3].maxlen, back[4]["new"]) == (5, [])


def test_the_sampler_resumes_on_any_number_of_ranks():
    def batches(world_size, step=0):
        ranks = []
        for rank in range(world_size):
            sampler = ddpctl.Sampler(range(23), 10, seed=3, rank=rank, world_size=world_size)
            sampler.set_step(step)
            ranks.append([])
            for epoch in range(sampler.epoch, 2):
                sampler.set_epoch(epoch)
                ranks[-1] += DataLoader(range(23), batch_sampler=sampler)
        return [torch.cat(shares).tolist() for shares in zip(*ranks, strict=True)]

    whole = batches(1)
    first, second = (np.concatenate(epoch).tolist() for epoch in (whole[:3], whole[3:]))
    assert sorted(first) == sorted(second) == list(range(23))
    assert first != second
    assert batches(3, step=2) == whole[2:]
    job, *_ = small(range(23), global_batch=10, seed=3)
    assert [batch.samples for batch in job.steps(6)] == whole
    with pytest.raises(ddpctl.Error, match="too few for 4 ranks"):
        batches(4)
