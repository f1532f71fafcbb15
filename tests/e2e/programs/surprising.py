"""It does the same for some steps, and then what its earlier steps gave no sign of.

It prints its digest, how far it is from plain PyTorch, and what it saw of a quiet step.
"""

import atexit
import copy
import json
import sys
import threading
from unittest import mock

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import ddpctl
import ddpctl._buckets
from ddpctl._buckets import Buckets

ddpctl._buckets.SMALLEST_BYTES = 1
QUIET = 3


@atexit.register  # Before the job's hook, so it runs after that.
def list_threads():
    print("threads at exit:", [each.name for each in threading.enumerate()], file=sys.stderr)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.rare, self.last = (nn.Linear(4, 4) for _ in range(3))
        self.register_buffer("mean", torch.zeros(4))
        self.register_buffer("late", torch.zeros(4))

    def forward(self, x, step):
        hidden = self.first(x)
        self.mean.lerp_(hidden.detach().mean(0), 0.1)
        if step == 5:
            hidden = self.rare(hidden)
        if step >= 7:
            self.late.lerp_(x.mean(0), 0.5)
        for _ in range(2):  # A reentrant checkpoint gives its parameters a gradient each time.
            hidden = (
                checkpoint(self.last, hidden, use_reentrant=True)
                if step >= 11
                else self.last(hidden)
            )
        counted = x[:, 0] >= (0.5 if step == 9 else 0)
        return (hidden.square().sum(1) * counted).sum() / counted.sum(), counted.sum()


class Watch(TorchDispatchMode):
    """Lists the operators that would wait for a GPU, or copy from it."""

    def __torch_dispatch__(self, operator, types, arguments=(), named=None):
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags):
            seen.append(str(operator))
        return operator(*arguments, **named or {})


def noting(owner, name):
    method = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *a, **k: seen.append(name) or method(*a, **k))


torch.manual_seed(0)
rows, seen = torch.rand(20, 4).sort(0).values, []
net = Net()
plain = copy.deepcopy(net)
optimizers = [torch.optim.SGD(each.parameters(), 0.05, momentum=0.9) for each in (net, plain)]
job = ddpctl.Job(
    net,
    optimizers[0],
    list(rows),
    global_batch=20,
    micro_batch=4,
    shuffle=False,
    reduction=sys.argv[1],
)
net.first.bias.register_hook(lambda _: seen.append("first layer"))
for batch in job.steps(13):
    for each in optimizers:
        each.zero_grad()
    seen.clear()
    with (
        Watch(),
        noting(Buckets, "_start_next"),
        noting(torch.Tensor, "tolist"),
        noting(torch.Tensor, "cpu"),
    ):
        job.backward(lambda x: net(x, job.step), batch)
    if job.step == QUIET:
        quiet = list(seen)
    plain(rows, job.step)[0].backward()
    for each in optimizers:
        each.step()
pairs = zip(net.state_dict().values(), plain.state_dict().values(), strict=True)
error = max((ours - theirs).abs().max().item() for ours, theirs in pairs)
print(json.dumps({"digest": job.digest(), "error": error, "quiet": quiet}))
