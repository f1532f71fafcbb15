"""One micro-batch's part in a batch's sums: its gradients, and what it did to the buffers."""

from collections.abc import Iterable

import torch

from ddpctl._buffers import Buffers
from ddpctl._core import Error
from ddpctl._replica import Replica
from ddpctl._tensors import widened

# By place among the parameters, and then the buffers. What no micro-batch touched is absent.
Sums = dict[int, torch.Tensor]


class Leaves:
    """For one call of `backward`."""

    def __init__(self, replica: Replica) -> None:
        self._replica, self._parameters = replica, replica.parameters
        self.buffers = Buffers(replica)
        self.sparse: set[int] = set()  # The parameters whose gradient came as a sparse tensor.

    def take_gradients(self, places: Iterable[int] | None = None) -> Sums:
        sums = {}
        for at in range(len(self._parameters)) if places is None else places:
            parameter, like = self._parameters[at], self._replica.layouts[at]
            gradient, parameter.grad = parameter.grad, None
            if gradient is None:
                continue
            if gradient.is_sparse:
                gradient = self._densify(at, gradient.coalesce())
            if gradient.stride() != like.stride():  # Ranks add up memory, not indices.
                gradient = torch.empty_like(like, device=gradient.device).copy_(gradient)
            sums[at] = widened(gradient)
        return sums

    def _densify(self, at: int, gradient: torch.Tensor) -> torch.Tensor:
        """Rows that are absent hold -0.0, and no others do. The sum keeps that difference."""
        if gradient.sparse_dim() != 1 or gradient.is_complex():
            raise Error(
                f"{self._replica.names[at]} has a sparse gradient of another form than an "
                "embedding's. Set sparse=False."
            )
        self.sparse.add(at)
        dense = torch.full_like(self._replica.layouts[at], -0.0, device=gradient.device)
        dense[gradient.indices()[0]] = gradient.values() + 0.0
        return dense

    def take_changes(self, weight: float, places: Iterable[int] | None = None) -> Sums:
        """Puts buffers back, and returns their changes times `weight`. By default, it finds out
        which have changed."""
        changes = self.buffers.take_changes(
            self.buffers.changed() if places is None else places, weight
        )
        return {at: widened(each) for at, each in changes.items()}

    def take_buffers(self) -> Sums:
        """Puts the buffers back, and returns the values of those that had changed."""
        return self.buffers.take_values()

    def like(self, at: int) -> torch.Tensor:
        """A tensor without values, with the form of that sum."""
        if at < len(self._parameters):
            return self._replica.sum_layouts[at]
        return widened(self.buffers.like(at))

    def apply(self, sums: Sums, replaced: Sums) -> None:
        """Adds a batch's sums to `.grad` and to the buffers, some of which are first replaced."""
        for at, parameter in enumerate(self._parameters):
            if (new := sums.get(at)) is not None:
                new = narrowed(new, parameter)
                add_to_gradient(parameter, _sparsify(new) if at in self.sparse else new)
        self.buffers.replace(replaced)
        self.buffers.add({at: each for at, each in sums.items() if at >= len(self._parameters)})


def backward(loss: object, count: float | torch.Tensor, scale: torch.Tensor | None) -> None:
    """Of the sum that `loss` is a mean of. A count that is a tensor is taken not to be 0."""
    if not isinstance(loss, torch.Tensor):
        raise Error("the function returned no loss. Return it as a tensor, not .item().")
    if not (loss.requires_grad and isinstance(count, torch.Tensor)) and not count:
        return
    if not loss.requires_grad:
        raise Error("the loss depends on no parameter that is trained. Check for no_grad.")
    loss = widened(loss)
    if isinstance(count, torch.Tensor):
        weight = count.detach().to(loss.device, loss.dtype, non_blocking=True).reshape(loss.shape)
    else:
        weight = torch.full_like(loss, count)
    torch.autograd.backward(loss, weight if scale is None else weight * scale)


def add_sums(left: Sums, right: Sums) -> Sums:
    """Uses both up."""
    if shared := [at for at in left if at in right]:
        torch._foreach_add_([left[at] for at in shared], [right[at] for at in shared])
    return right | left


def add_to_gradient(parameter: torch.Tensor, new: torch.Tensor) -> None:
    old = parameter.grad
    parameter.grad = new if old is None else new + old if old.is_sparse else old.add_(new)


def _sparsify(dense: torch.Tensor) -> torch.Tensor:
    absent = ((dense == 0) & dense.signbit()).reshape(len(dense), -1).all(1)
    rows = (~absent).nonzero()[:, 0]
    return torch.sparse_coo_tensor(
        rows[None], dense[rows], dense.shape, is_coalesced=True, check_invariants=False
    )


def narrowed(total: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    """A sum, as that parameter's gradient."""
    total = torch.view_as_complex(total) if parameter.is_complex() else total
    return total.to(parameter.device, parameter.dtype)
