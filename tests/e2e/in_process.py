"""A small ddpctl.Job, in the test's own process."""

import json

import torch
from torch import nn

import ddpctl


def small(dataset=None, model=None, **settings):
    model = nn.Linear(3, 2) if model is None else model
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    dataset = torch.arange(30.0).view(10, 3) / 30 if dataset is None else dataset
    return (
        ddpctl.Job(model, optimizer, dataset, **{"global_batch": 4, **settings}),
        model,
        optimizer,
    )


def train(job, model, optimizer, steps=2, loss_of=None):
    for batch in job.steps(steps):
        optimizer.zero_grad()
        job.backward(loss_of or (lambda x: model(x).square().mean()), batch)
        optimizer.step()


def warnings_of(job, output):
    job.finish()
    return json.loads((output / "result.json").read_text())["plan"]["warnings"]
