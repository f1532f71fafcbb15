"""Compares a call of `Job.backward` with plain PyTorch on the whole batch, at the same weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.module import register_module_forward_hook

from ddpctl._fidelity import Rounding
from ddpctl._leaf import Leaves, Sums, backward
from ddpctl._outcome import parts_of
from ddpctl._random import generator_states
from ddpctl._replica import Replica

# A gradient this much smaller than the largest may be all rounding, as a bias before a norm is.
NEGLIGIBLE = 1e-2


@dataclass
class Comparison:
    error: float = 0.0  # The largest, relative to its tensor.
    differs: str = ""  # The first tensor that does.
    excuse: str = ""  # Why they cannot be expected to agree.


class WholeBatch:
    def __init__(
        self, replica: Replica, loss_of: Callable[[], Any], scale: torch.Tensor | None
    ) -> None:
        """Runs `loss_of`, and leaves the model as it was."""
        self._replica, self._rounding, self.excuse = replica, Rounding(), ""
        earlier = [each.grad for each in replica.parameters]
        self._before = {at: each.clone() for at, each in self._present().items()}
        leaves, generators = Leaves(replica), self._generators()
        try:
            for each in replica.parameters:
                each.grad = None
            with register_module_forward_hook(self._note_norm), self._rounding.watch():
                count, values = parts_of(loss_of(), 1)
                backward(values.get("loss"), 1 if count else 0, scale)
            self._changes = {
                at: each.grad.to_dense()
                for at, each in enumerate(replica.parameters)
                if each.grad is not None
            }
        finally:
            buffers = leaves.take_buffers()
            for each, old in zip(replica.parameters, earlier, strict=True):
                each.grad = old
        self._changes |= {at: self._change(at, each) for at, each in buffers.items()}
        if self._generators() != generators:
            self.excuse = self.excuse or "the loss function draws random numbers"

    def compare(self) -> Comparison:
        """With what has happened to the gradients and the buffers since."""
        replica, result = self._replica, Comparison()
        names = [f"the gradient of {name}" for name in replica.names]
        names += [f"the buffer {type(owner).__name__}.{name}" for owner, name in replica.buffers]
        theirs = {at: _plain(each) for at, each in self._changes.items()}
        ours = {at: self._change(at, each) for at, each in self._present().items()}
        gradients = [each for at, each in theirs.items() if at < len(replica.parameters)]
        floor = NEGLIGIBLE * max((float(each.norm()) for each in gradients), default=0.0)
        zero = torch.zeros(())
        for at in sorted(ours.keys() | theirs.keys()):
            own, right = ours.get(at, zero), theirs.get(at, zero)
            # What it was added to has rounded it too.
            size = NEGLIGIBLE * float(_plain(self._before.get(at, zero)).norm())
            size = max(size, float(right.norm()), floor * (at < len(replica.parameters)))
            error = float((own - right).norm()) / (size or 1)
            if error > self._rounding.tolerance:
                return Comparison(error, names[at], self.excuse)
            result.error = max(result.error, error)
        return result

    def _present(self) -> Sums:
        gradients = [each.grad for each in self._replica.parameters]
        tensors = enumerate([*gradients, *(getattr(*place) for place in self._replica.buffers)])
        return {at: each.detach().to_dense() for at, each in tensors if each is not None}

    def _change(self, at: int, now: torch.Tensor) -> torch.Tensor:
        return _plain(now) - _plain(self._before.get(at, torch.zeros(())))

    def _generators(self) -> list[object]:
        on_gpu = self._replica.device.type == "cuda"
        return [*generator_states(), torch.cuda.get_rng_state().tolist() if on_gpu else None]

    def _note_norm(self, module: nn.Module, *_: Any) -> None:
        if isinstance(module, _BatchNorm) and (module.training or not module.track_running_stats):
            self.excuse = "BatchNorm sees one micro-batch at a time"


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return real.cpu().double().nan_to_num(0.0, 0.0, 0.0)
