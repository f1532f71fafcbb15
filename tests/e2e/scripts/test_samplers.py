"""Batches that come from a script's own sampler."""

import copy

import pytest
import torch
from torch.utils.data import BatchSampler, DistributedSampler, WeightedRandomSampler

import ddpctl
from in_process import small, train

pytestmark = pytest.mark.usefixtures("in_process")

UNEVEN = [[9, 0, 1, 2, 3, 4, 5], [6], [7, 7, 8]]


def test_uneven_batches_train_as_in_plain_pytorch():
    data = torch.randn(10, 3, generator=torch.Generator().manual_seed(0))
    job, model, optimizer = small(data, global_batch=None, batch_sampler=UNEVEN)
    plain = copy.deepcopy(model)
    plain_optimizer = torch.optim.SGD(plain.parameters(), 0.1, momentum=0.9)
    train(job, model, optimizer, steps=6)
    for batch in UNEVEN * 2:
        plain_optimizer.zero_grad()
        plain(data[batch]).square().mean().backward()
        plain_optimizer.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def drawn(steps, own_generator, **settings):
    generator = torch.Generator() if own_generator else None
    sampler = WeightedRandomSampler([1] * 5 + [0] * 5, 18, generator=generator)
    job, model, optimizer = small(sampler=sampler, seed=3, **settings)
    batches = []
    for batch in job.steps(steps):
        job.backward(lambda x: model(x).mean(), batch)
        optimizer.step()
        batches.append(batch.samples)
    job.finish()
    return batches


@pytest.mark.parametrize("own_generator", [False, True])
def test_a_random_sampler_goes_on_where_it_stopped(tmp_path, own_generator):
    whole = drawn(10, own_generator)
    assert [len(each) for each in whole] == [4, 4, 4, 4, 2] * 2
    assert {sample for each in whole for sample in each} == set(range(5))
    assert whole[:5] != whole[5:]
    assert drawn(7, own_generator, output=tmp_path) == whole[:7]
    assert drawn(10, own_generator, output=tmp_path, resume=True) == whole[7:]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sampler": DistributedSampler(range(10), 2, 0)}, "one rank's share"),
        ({"sampler": iter(range(10))}, "may never end"),
        ({"sampler": [3, 10]}, "gave 10, but dataset has 10"),
        ({"sampler": [0.5]}, "whole numbers"),
        ({"sampler": [1], "drop_last": True}, "no batch"),
        ({"batch_sampler": BatchSampler(range(10), 2, False)}, "Remove sampler, global_batch"),
        ({"batch_sampler": [[1], []], "global_batch": None}, "a batch of 0"),
    ],
)
def test_a_bad_sampler_is_refused(settings, message):
    with pytest.raises(ddpctl.Error, match=message):
        small(**settings)


def test_an_epoch_with_another_number_of_batches_is_refused():
    batches = [[0, 1], [2, 3]]
    job, model, optimizer = small(global_batch=None, batch_sampler=batches)
    train(job, model, optimizer)
    batches.pop()
    with pytest.raises(ddpctl.Error, match="2 batches at first, and 1 in epoch 1"):
        train(job, model, optimizer, steps=4)
