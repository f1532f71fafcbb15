"""A script gets the math that it wrote, or is told. PyTorch on the whole batch is the judge."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset
from transformers.modeling_outputs import CausalLMOutput

import ddpctl
from in_process import small, train, warnings_of

pytestmark = pytest.mark.usefixtures("in_process")
WEIGHTS = torch.tensor([0.4, 1.0, 2.5])


def overlap(scores, labels):
    first = scores.softmax(1)[:, 0]
    return -(first * (labels == 0)).sum() / (first.sum() + (labels == 0).sum())


def masked(scores, labels):
    return functional.cross_entropy(scores, labels, ignore_index=0)


def in_bfloat16(scores, labels):
    with torch.autocast("cpu"):
        return functional.cross_entropy(scores @ torch.ones(3, 3).tril(), labels)


LOSSES = {
    "mean": (functional.cross_entropy, True),
    "bfloat16": (in_bfloat16, True),
    "noisy": (lambda s, y: functional.cross_entropy(s + torch.randn_like(s), y), True),
    "sometimes": (lambda s, y: functional.cross_entropy(s, y) * torch.randint(1, 3, ()), True),
    "counted tokens": (lambda s, y: (masked(s, y), (y > 0).sum()), True),
    "counted weights": (
        lambda s, y: (functional.cross_entropy(s, y, WEIGHTS), WEIGHTS[y].sum()),
        True,
    ),
    "sum": (lambda s, y: functional.cross_entropy(s, y, reduction="sum"), False),
    "noisy sum": (lambda s, y: (s + torch.randn_like(s) / 50 - y[:, None]).square().sum(), False),
    "tokens": (masked, False),
    "weights": (lambda s, y: functional.cross_entropy(s, y, WEIGHTS), False),
    "overlap": (overlap, False),
    "pairs": (lambda s, _: functional.cross_entropy(s @ s.T, torch.arange(len(s))), False),
    "root": (lambda s, y: (s - y[:, None]).square().mean().sqrt(), False),
}


@pytest.mark.parametrize("name", LOSSES)
def test_only_a_loss_that_is_no_mean_gets_a_warning(tmp_path, capfd, name):
    loss, is_right = LOSSES[name]
    for seed in range(8):
        torch.manual_seed(seed)
        data = TensorDataset(torch.randn(48, 5), torch.randint(3, (48,)))
        model = nn.Sequential(nn.Linear(5, 9), nn.BatchNorm1d(9), nn.Dropout(), nn.Linear(9, 3))
        job, model, optimizer = small(data, model, global_batch=48, output=tmp_path / str(seed))
        train(job, model, optimizer, 2, lambda batch, model=model: loss(model(batch[0]), batch[1]))
        told = warnings_of(job, tmp_path / str(seed))
        assert ["is not a mean over its samples" in each for each in told] == (
            [] if is_right else [True]
        )
        printed = capfd.readouterr().err
        assert (printed.count("warning: "), printed.count("note: BatchNorm")) == (len(told), 1)


class Recording(nn.Linear):
    def __init__(self, first, update):
        super().__init__(3, 2)
        self.register_buffer("kept", torch.tensor(first))
        self.update = update

    def forward(self, x):
        self.kept.copy_(self.update(self.kept, x))
        return super().forward(x)


@pytest.mark.parametrize(
    ("first", "update", "is_right"),
    [
        (0.0, lambda kept, x: 0.9 * kept + 0.1 * x.mean(), True),
        (0, lambda kept, _: kept + 1, True),
        (0, lambda kept, x: kept + len(x), False),
        (0.0, lambda kept, x: kept.maximum(x.max()), False),
        (float("inf"), lambda kept, x: kept.minimum(x.min()), False),
    ],
    ids=["mean", "calls", "samples", "maximum", "minimum"],
)
def test_only_a_buffer_that_is_no_running_mean_gets_a_warning(tmp_path, first, update, is_right):
    job, model, optimizer = small(
        torch.rand(16, 3), Recording(first, update), global_batch=16, output=tmp_path
    )
    train(job, model, optimizer)
    told = warnings_of(job, tmp_path)
    assert ["the buffer Recording.kept" in each for each in told] == ([] if is_right else [True])


def test_a_forward_pass_that_writes_to_a_parameter_is_named(tmp_path):
    class Centred(nn.Linear):
        def forward(self, x):
            self.bias.data.fill_(x.mean())
            return super().forward(x)

    cases = [
        (nn.Embedding(9, 4, max_norm=0.1), torch.arange(9), "weight"),
        (Centred(3, 2), torch.rand(9, 3), "bias"),
    ]
    for model, data, name in cases:
        job, model, optimizer = small(data, model, output=tmp_path / name)
        train(job, model, optimizer)
        (told,) = warnings_of(job, tmp_path / name)
        assert f"writes to the parameter {name}" in told


def test_a_forward_pass_outside_the_function_is_explained():
    job, model, optimizer = small()
    shared = model(torch.ones(3)).square()
    with pytest.raises(ddpctl.Error, match="Move that forward pass into the function"):
        train(job, model, optimizer, loss_of=lambda x: (shared * x.mean()).sum())


def test_a_micro_batch_of_one_is_refused_before_batch_norm_meets_it():
    job, model, optimizer = small(
        torch.rand(13, 3), nn.BatchNorm1d(3), global_batch=8, micro_batch=4
    )
    with pytest.raises(ddpctl.Error, match=r"batch of 5 samples .* micro_batch, or set drop_last"):
        train(job, model, optimizer)
    assert job.step == 1
    train(*small(torch.rand(13, 3, 2), nn.BatchNorm1d(3), global_batch=8, micro_batch=4))


class Contrastive(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(4, 3), nn.Linear(2, 3)
        self.temperature = nn.Parameter(torch.ones(()))
        self.register_buffer("queue", torch.zeros(5, 3))

    def features(self, batch):
        return {"pair": (self.left(batch[0]), self.right(batch[1])), "labels": batch[2]}

    def loss(self, features):
        left, right = features["pair"]
        scores = left @ torch.cat([right, self.queue.clone()]).T * self.temperature
        self.queue.copy_(right[-5:].detach())
        return functional.cross_entropy(scores, features["labels"])


def test_combine_gives_the_whole_batchs_gradient_and_buffers():
    data = TensorDataset(torch.randn(14, 4), torch.randn(14, 2), torch.arange(14))
    job, ours, optimizer = small(data, Contrastive(), global_batch=14, shuffle=False)
    theirs = copy.deepcopy(ours)
    plain = torch.optim.SGD(theirs.parameters(), 0.1, momentum=0.9)
    for batch in job.steps(20):
        optimizer.zero_grad()
        plain.zero_grad()
        expected = theirs.loss(theirs.features(data.tensors))
        expected.backward()
        torch.testing.assert_close(job.backward(ours.features, batch, combine=ours.loss), expected)
        optimizer.step()
        plain.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-5)


def test_sparse_gradients_name_the_rows_that_pytorch_names():
    tokens = torch.tensor([1, 7, 7, 2, 4, 4, 0, 9])
    scale = (tokens != 2).float()[:, None]  # That row is used, and its gradient is zero.
    ours = nn.Embedding(12, 3, sparse=True)
    theirs = copy.deepcopy(ours)
    adams = [torch.optim.SparseAdam(each.parameters(), 0.1) for each in (ours, theirs)]
    job = ddpctl.Job(ours, adams[0], TensorDataset(tokens, scale), global_batch=8)
    for batch in job.steps(3):
        job.backward(lambda b: (ours(b[0]) * b[1]).square().mean(), batch)
        (theirs(tokens) * scale).square().mean().backward()
        torch.testing.assert_close(ours.weight.grad.coalesce(), theirs.weight.grad.coalesce())
        for each in adams:
            each.step()
    torch.testing.assert_close(ours.weight, theirs.weight)


def test_a_model_output_is_an_outcome():
    job, model, _ = small()
    for batch in job.steps(1):
        loss = job.backward(lambda x: CausalLMOutput(model(x).sum() * 0 + 2, model(x)), batch)
    assert loss == 2


def test_an_optimizer_whose_gradients_are_not_summed_is_named(tmp_path):
    job, model, optimizer = small(output=tmp_path)
    head = nn.Linear(2, 1)
    forgotten = torch.optim.SGD(head.parameters(), 0.1)
    train(job, model, optimizer, loss_of=lambda x: head(model(x)).mean())
    forgotten.step()
    (told,) = warnings_of(job, tmp_path)
    assert "forgotten has parameters that the job was not given" in told


def test_a_later_function_with_state_of_its_own_does_not_cost_the_earlier_steps(tmp_path):
    job, model, optimizer = small(output=tmp_path, micro_batch=4)
    train(job, model, optimizer)
    calls = itertools.count(1)
    train(job, model, optimizer, 3, lambda x: model(x).mean() * next(calls))
    (told,) = warnings_of(job, tmp_path)
    assert "two gradients for one micro-batch" in told


def test_a_last_batch_that_the_loop_never_reaches_is_not_refused():
    model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
    job, model, optimizer = small(torch.randn(11, 3), model, micro_batch=2)
    train(job, model, optimizer, steps=2)
    assert model[1].num_batches_tracked == 2
