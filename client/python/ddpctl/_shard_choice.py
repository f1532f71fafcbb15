"""What can be sharded, and how much of that a device's memory calls for."""

import os
import resource
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn
from torch.optim import Optimizer

from ddpctl import _core
from ddpctl._partition import assign_owners, blocks_of
from ddpctl._replica import Replica
from ddpctl._shards import MODES
from ddpctl._tensors import tensors_in

ROOM_FOR_ACTIVATIONS = 0.25  # Of the memory that is there for training.


def check_shardable(replica: Replica, mode: str | None) -> None:
    if problem := next(_problems(replica, mode), ""):
        raise _core.Error(f'shard="{mode}" cannot take {problem}')


def _problems(replica: Replica, mode: str | None) -> Iterator[str]:
    for optimizer in replica.optimizers if mode else ():
        is_pytorchs = type(optimizer).step.__module__.startswith("torch.optim.")
        if not is_pytorchs or isinstance(optimizer, torch.optim.LBFGS):
            yield (
                f"the optimizer {type(optimizer).__name__}, which may look at all parameters "
                "together. Use another one from torch.optim."
            )
    if mode != "weights":
        return
    for name, each in replica.model.named_parameters():
        if type(each) is not nn.Parameter or each.layout != torch.strided:
            yield f'{name}, which is no plain parameter. Use shard="optimizer".'
    for name, each in replica.model.named_modules():
        if (
            isinstance(each, torch.jit.ScriptModule)
            or hasattr(each, "_orig_mod")
            or each._compiled_call_impl
        ):
            yield f'{name or "the model"}, which is compiled. Use shard="optimizer".'


def choose_mode(replica: Replica, ranks: int, limit: int | None) -> tuple[str | None, str]:
    """The least sharding that fits on this rank's device, and why."""
    room = (1 - ROOM_FOR_ACTIVATIONS) * _room(replica, limit)
    needs = {mode: _need(replica, mode, ranks) for mode in MODES}
    mode = next((each for each in MODES if needs[each] <= room), MODES[-1])
    whole, optimizer, weights = (_core.format_bytes(each) for each in needs.values())
    return mode, (
        f'a rank\'s state would take {whole} unsharded, {optimizer} with "optimizer" and {weights} '
        f'with "weights", and there is room for {_core.format_bytes(max(int(room), 0))}'
    )


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _room(replica: Replica, limit: int | None) -> int:
    if replica.device.type == "cuda":
        used, free = torch.cuda.memory_reserved(), torch.cuda.mem_get_info()[0]
    else:
        page = os.sysconf("SC_PAGE_SIZE")
        used = int(Path("/proc/self/statm").read_text().split()[1]) * page
        available = Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0]
        free = int(available) * 1024 // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    here = (each for each in replica.parameters if each.device == replica.device)
    return min(free, free if limit is None else limit - used) + sum(
        each.untyped_storage().nbytes() for each in here
    )


def _need(replica: Replica, mode: str | None, ranks: int) -> int:
    sizes = [each.nbytes for each in replica.layouts]
    gradients = [
        size * each.requires_grad for size, each in zip(sizes, replica.parameters, strict=True)
    ]
    slots = max(map(_slots, replica.optimizers), default=0)
    if mode is None:  # A micro-batch's gradient is made beside the sum so far.
        return sum(sizes) + (2 + slots) * sum(gradients)
    if mode == "optimizer":
        return (
            sum(sizes) + 2 * sum(gradients) + _fullest([slots * each for each in gradients], ranks)
        )
    block = max(sum(sizes[at] for at in each) for each in blocks_of(replica.names, sizes))
    own = [size + (1 + slots) * gradient for size, gradient in zip(sizes, gradients, strict=True)]
    return _fullest(own, ranks) + 4 * block


def _fullest(costs: list[int], ranks: int) -> int:
    owners = assign_owners(costs, list(range(ranks)))
    return max(
        sum(cost for cost, owner in zip(costs, owners, strict=True) if owner == rank)
        for rank in range(ranks)
    )


def _slots(optimizer: Optimizer) -> int:
    """How many values it keeps for each weight, as a step on a small one shows."""
    weight = nn.Parameter(torch.ones(32, 32))
    weight.grad = torch.ones_like(weight)
    try:
        small = type(optimizer)([weight])  # type: ignore[call-arg]
        settings = optimizer.param_groups[0] | {"fused": False, "capturable": False}
        small.param_groups[0] |= {
            key: each for key, each in settings.items() if not key.startswith("param")
        }
        small.step()
    except Exception:  # One that takes other arguments counts as Adam.
        return 2
    return sum(each.numel() for each in tensors_in(small.state[weight])) // weight.numel()
