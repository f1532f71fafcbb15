"""Finds out whether cutting a batch into micro-batches changes what a script computes.

It runs the function on one micro-batch, and again on two parts of it. If those agree, so do the
whole batch and its micro-batches. Every rank does the same, by itself.
"""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from ddpctl import _core
from ddpctl._leaf import Leaves, Sums
from ddpctl._modes import in_mode
from ddpctl._order import Order
from ddpctl._outcome import parts_of
from ddpctl._random import Use, seed_all
from ddpctl._references import code_of, modules_of, name_of
from ddpctl._replica import Replica
from ddpctl._samples import Batch, Reader
from ddpctl._tensors import copy_to
from ddpctl._warnings import Warnings

TRIES = 4  # Micro-batches, since some show no difference by chance.
DRAWS = 4  # Of the random numbers, once a difference has shown.
TIMES_THE_NOISE = 3
# Relative differences that rounding can explain, in float32 and with fewer bits.
ROUNDING, COARSE_ROUNDING = 1e-3, 5e-2
SKETCH = 4096  # Values that stand for one tensor.

Function = Callable[[Any], Any]
Sketch = Callable[[torch.Tensor], torch.Tensor]
# Takes a micro-batch and its size. Returns its weight in a mean, and what it measured.
Measure = Callable[[Any, int], tuple[float, torch.Tensor]]


class Rounding:
    def __init__(self) -> None:
        self.tolerance = ROUNDING
        # Only the innermost hooks run, so those of sharded weights must be called from here.
        self.pack: Callable[[torch.Tensor], Any] = torch.Tensor.detach
        self.unpack: Callable[[Any], torch.Tensor] = lambda tensor: tensor

    def watch(self) -> torch.autograd.graph.saved_tensors_hooks:
        """What the backward pass needs shows its type here. A GPU may also use TF32."""

        def note(tensor: torch.Tensor) -> Any:
            if tensor.is_floating_point() and (tensor.element_size() < 4 or tensor.is_cuda):
                self.tolerance = COARSE_ROUNDING
            return self.pack(tensor)

        return torch.autograd.graph.saved_tensors_hooks(note, self.unpack)


class Fidelity:
    def __init__(
        self,
        replica: Replica,
        reader: Reader,
        order: Order,
        session: _core.Session,
        warnings: Warnings,
    ) -> None:
        self._replica, self._reader, self._order, self._session = replica, reader, order, session
        self._warnings = warnings
        self._checked: set[object] = set()
        self._norms = [each for each in replica.model.modules() if isinstance(each, _BatchNorm)]
        self.rounding = Rounding()
        self.sketch_gradients: Callable[[torch.Tensor, Sketch], list[torch.Tensor]]
        self.sketch_gradients = self._sketch_gradients

    def _sketch_gradients(self, loss: torch.Tensor, sketch: Sketch) -> list[torch.Tensor]:
        trained = [each for each in self._replica.parameters if each.requires_grad]
        return list(map(sketch, torch.autograd.grad(loss, trained, materialize_grads=True)))

    def is_new(self, key: object) -> bool:
        new = key not in self._checked
        self._checked.add(key)
        return new

    def check(
        self,
        function: Function,
        is_loss: bool,
        batch: Batch,
        leaves: Leaves,
        sums: Sums,
        last_step: int,
    ) -> None:
        """Looks at each function once, and at each buffer when it first changes."""
        if len(batch) <= self._order.micro_batch:
            return
        if self.is_new((code_of(function), is_loss)):
            self._check_norms(function, batch, leaves, last_step)
            if is_loss:
                self._check_loss(function, batch, leaves)
        first = len(self._replica.parameters)
        for at, (owner, name) in enumerate(self._replica.buffers, first):
            if at in sums and self.is_new(at) and not isinstance(owner, _BatchNorm):
                self._check_buffer(function, batch, leaves, at, f"{type(owner).__name__}.{name}")

    def _check_norms(
        self, function: Function, batch: Batch, leaves: Leaves, last_step: int
    ) -> None:
        if not any(each.training for each in self._norms) or not self.is_new("norms"):
            return
        order = self._order
        if self._session.leads:
            print(
                "note: BatchNorm takes its statistics over one micro-batch, of "
                f"{order.micro_batch} samples, and not over the whole batch of "
                f"{order.global_batch}.",
                file=sys.stderr,
            )
        for size in sorted(set(order.sizes(last_step))):
            if size % order.micro_batch != 1:
                continue
            try:
                with torch.no_grad():
                    function(self._read(batch.epoch, batch.samples[:1], 0))
            except ValueError as error:
                if "more than 1 value per channel" in str(error):
                    raise _core.Error(
                        f"a batch of {size} samples ends in a micro-batch of one, for which "
                        "BatchNorm has no statistics. Choose another micro_batch"
                        + (", or set drop_last." if size < order.global_batch else ".")
                    ) from None
            finally:
                leaves.take_buffers()

    def _check_loss(self, function: Function, batch: Batch, leaves: Leaves) -> None:
        if not all(each.track_running_stats for each in self._norms):
            return  # Even in evaluation mode, it would look at the other samples.

        def gradient(data: Any, size: int) -> tuple[float, torch.Tensor]:
            count, values = parts_of(function(data), size)
            if not count:
                return 0, torch.zeros(())
            return count, torch.cat(self.sketch_gradients(values["loss"], _sketch))

        if self._differs(gradient, [self._replica.model, *modules_of(function)], batch, leaves):
            self._warnings.give(
                f"{name_of(function)} is not a mean over its samples, so its micro-batches do not "
                "add up to the whole batch's gradient. If it is a sum, return the mean. If it is "
                "a mean over tokens or class weights, return (loss, count). If it compares "
                "samples with each other, use job.backward(features_of, batch, combine=loss_of).",
            )

    def _check_buffer(
        self, function: Function, batch: Batch, leaves: Leaves, at: int, name: str
    ) -> None:
        def change(data: Any, size: int) -> tuple[float, torch.Tensor]:
            with torch.no_grad():
                function(data)
            return size, leaves.take_changes(1, [at])[at].cpu().double().flatten()

        noisy = [
            each
            for each in self._replica.model.modules()
            if isinstance(each, _BatchNorm | _DropoutNd)
        ]
        if self._differs(change, noisy, batch, leaves):
            self._warnings.give(
                f"the buffer {name} is not a running mean, but a step gives it the mean of its "
                "micro-batches' changes. Update it in the function that you give to job.backward "
                "as combine, which sees the whole batch, or outside the loss function.",
            )

    def _differs(
        self, measure: Measure, quiet: Iterable[nn.Module], batch: Batch, leaves: Leaves
    ) -> bool:
        """`quiet` are put into evaluation mode."""
        candidates = [each for each in self._order.split(batch.samples)[:TRIES] if len(each) > 1]
        try:
            with in_mode(quiet, training=False), self.rounding.watch():
                return any(
                    self._differs_on(measure, batch.epoch, each, leaves) for each in candidates
                )
        except (
            Exception
        ):  # It cannot run in this mode or at these sizes, which the job never needs.
            return False
        finally:
            leaves.take_buffers()

    def _differs_on(self, measure: Measure, epoch: int, samples: list[int], leaves: Leaves) -> bool:
        cut = len(samples) // (2 if len(samples) < 6 else 3)
        joined, apart = [], []
        for draw in range(DRAWS):
            results = []
            for part in (samples, samples[:cut], samples[cut:]):
                results.append(measure(self._read(epoch, part, draw), len(part)))
                leaves.take_buffers()
            (_, whole), *parts = results
            total = sum(count for count, _ in parts) or 1
            joined.append(whole)
            apart.append(sum((each * (count / total) for count, each in parts), torch.zeros(())))
            if not whole.isfinite().all():
                return False
            size = max(float(each.norm()) for _, each in results)
            if (whole - apart[-1]).norm() <= self.rounding.tolerance * size:
                return False
        gap = min(float((whole - parts).norm()) for whole, parts in zip(joined, apart, strict=True))
        noise = max(float((each - draws[0]).norm()) for draws in (joined, apart) for each in draws)
        return gap > TIMES_THE_NOISE * noise

    def _read(self, epoch: int, samples: list[int], draw: int) -> Any:
        data = copy_to(self._replica.device, self._reader.read(epoch, samples, (Use.CHECK, draw)))
        seed_all(self._order.seed, Use.CHECK, draw)
        return data


def _sketch(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.to_dense().flatten()
    picks = flat[:: len(flat) // SKETCH | 1]
    return (picks.real if picks.is_complex() else picks).to("cpu", torch.float64, copy=True)
