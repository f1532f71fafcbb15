"""Has each optimizer update only the parameters that this rank keeps."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ddpctl._core import Error
from ddpctl._shards import Shards
from ddpctl._tensors import plain_tensors
from ddpctl._transports import Transports


class ShardedUpdate:
    def __init__(self, shards: Shards, transports: Transports) -> None:
        self._shards, self._transports = shards, transports
        self._places = {id(shards.replica.parameters[at]): at for at in shards.places}
        self._gradients: dict[int, torch.Tensor] = {}  # During a step.
        self._classes: list[tuple[torch.Tensor, type]] = []
        self._hooks = [
            hook
            for each in shards.replica.optimizers
            for hook in (
                each.register_step_pre_hook(self._before_step),
                each.register_step_post_hook(self._after_step),
                each.register_state_dict_pre_hook(self._before_state_dict),
            )
        ]

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _before_step(
        self, optimizer: Optimizer, arguments: tuple[Any, ...], named: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        shards = self._shards
        if closure := named.get("closure") or next(iter(arguments[1:]), None):
            with torch.enable_grad():
                loss = closure()
            arguments, named = (optimizer, lambda: loss), {}
        if shards.session.is_finished:
            raise Error(
                "the job is finished, and its optimizers' state is sharded. Make a new one."
            )
        shards.before_change()
        # On its way to the job's place, a script must not change what it has been given.
        held = set() if shards.session.is_alone else shards.held
        for parameter in (each for group in optimizer.param_groups for each in group["params"]):
            if (at := self._places.get(id(parameter))) is None or parameter.grad is None:
                continue
            with plain_tensors():
                self._gradients[at] = gradient = parameter.grad
                parameter.grad = gradient.detach() if at in held else None
            if at in held and shards.mode == "weights":  # The type decides which kernels it takes.
                self._classes.append((parameter, type(parameter)))
                parameter.__class__ = nn.Parameter
        return arguments, named

    def _after_step(self, *_: Any) -> None:
        shards, gradients, self._gradients = self._shards, self._gradients, {}
        for parameter, kind in self._classes:
            parameter.__class__ = kind
        self._classes.clear()
        with plain_tensors():
            for at, gradient in gradients.items():
                shards.replica.parameters[at].grad = gradient
        if shards.mode == "optimizer" and not shards.session.is_alone:
            shards.session.commit(lambda: self._spread(sorted(gradients)))

    def _spread(self, updated: list[int]) -> None:
        shards = self._shards
        shards.settle()
        if shards.ranks == 1:
            return
        peers = [each for each in range(shards.ranks) if each != shards.rank]
        values = [(shards.owners[at], shards.replica.parameters[at].data) for at in updated]
        sends = [(peer, each) for owner, each in values if owner == shards.rank for peer in peers]
        receives = [(owner, each) for owner, each in values if owner != shards.rank]
        transport = self._transports.present()
        transport.announce("optimizer.step")
        transport.finish(lambda: transport.exchange(sends, receives))

    def _before_state_dict(self, optimizer: Optimizer) -> None:
        if not self._shards.replica.hides_shards and len(self._shards.held) < len(self._places):
            raise Error(
                f"the {type(optimizer).__name__}'s state is sharded, so its state_dict would be "
                "only this rank's part. Leave it out: the job's own checkpoints have all of it."
            )
