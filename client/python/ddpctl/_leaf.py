"""One micro-batch's part in a batch's sums: its gradients, and what it did to the buffers."""

import torch

from ddpctl._core import Error
from ddpctl._replica import Replica

# By place among the parameters, and then the buffers. What no micro-batch touched is absent.
Sums = dict[int, torch.Tensor]


class Leaves:
    """For one call of `backward`. Each micro-batch starts from the buffers as they are now."""

    def __init__(self, replica: Replica) -> None:
        self._replica, self._parameters = replica, replica.parameters
        self._before = [getattr(*place).detach().clone() for place in replica.buffers]
        self.sparse: set[int] = set()  # The parameters whose gradient came as a sparse tensor.

    def take_gradients(self) -> Sums:
        sums = {}
        for at, parameter in enumerate(self._parameters):
            gradient, parameter.grad = parameter.grad, None
            if gradient is None:
                continue
            if gradient.is_sparse:
                gradient = self._densify(at, gradient.coalesce())
            if gradient.stride() != parameter.stride():  # Ranks add up memory, not indices.
                gradient = torch.empty_like(parameter, requires_grad=False).copy_(gradient)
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
        dense = torch.full_like(self._parameters[at], -0.0, requires_grad=False)
        dense[gradient.indices()[0]] = gradient.values() + 0.0
        return dense

    def take_changes(self, weight: float) -> Sums:
        """Puts the buffers back, and returns their changes times `weight`."""
        sums = {}
        for at, changed in self.take_buffers().items():
            before = self._before[at - len(self._parameters)]
            change = torch.where(changed == before, 0, _as_inexact(changed) - _origin(before))
            sums[at] = widened(change.contiguous().mul_(weight))
        return sums

    def take_buffers(self) -> Sums:
        """Puts the buffers back, and returns the values of those that had changed."""
        changed = {}
        places = zip(self._replica.buffers, self._before, strict=True)
        for at, ((owner, name), before) in enumerate(places, len(self._parameters)):
            now = getattr(owner, name).data
            if now.shape != before.shape:
                raise Error(
                    f"the buffer {name} of a {type(owner).__name__} changed its shape. If "
                    "it is a cache, register it with persistent=False."
                )
            if not torch.equal(now, before):
                changed[at] = now.clone()
                now.copy_(before)
        return changed

    def nothing(self, at: int) -> torch.Tensor:
        """Adding -0.0 changes no number, not even the sign of a zero."""
        if at < len(self._parameters):
            like = self._parameters[at].detach()
        else:
            like = _as_inexact(self._before[at - len(self._parameters)]).contiguous()
        return widened(torch.empty_like(like, device="cpu")).fill_(-0.0)

    def apply(self, sums: Sums, replaced: Sums) -> None:
        """Adds a batch's sums to `.grad` and to the buffers, some of which are first replaced."""
        for at, parameter in enumerate(self._parameters):
            if (new := sums.get(at)) is None:
                continue
            new = (torch.view_as_complex(new) if parameter.is_complex() else new).to(parameter)
            add_to_gradient(parameter, _sparsify(new) if at in self.sparse else new)
        for at, place in enumerate(self._replica.buffers, len(self._parameters)):
            if at in replaced:
                getattr(*place).data.copy_(replaced[at])
            if at in sums:
                _add_to_buffer(getattr(*place).data, sums[at])


def backward(loss: object, count: float, scale: torch.Tensor | None) -> None:
    """Of the sum that `loss` is a mean of."""
    if not isinstance(loss, torch.Tensor):
        raise Error("the function returned no loss. Return it as a tensor, not .item().")
    if not count:
        return
    if not loss.requires_grad:
        raise Error("the loss depends on no parameter that is trained. Check for no_grad.")
    loss = widened(loss)
    weight = torch.full_like(loss, count)
    torch.autograd.backward(loss, weight if scale is None else weight * scale)


def add_to_gradient(parameter: torch.Tensor, new: torch.Tensor) -> None:
    old = parameter.grad
    parameter.grad = new if old is None else new + old if old.is_sparse else old.add_(new)


def _sparsify(dense: torch.Tensor) -> torch.Tensor:
    absent = ((dense == 0) & dense.signbit()).reshape(len(dense), -1).all(1)
    rows = (~absent).nonzero()[:, 0]
    return torch.sparse_coo_tensor(
        rows[None], dense[rows], dense.shape, is_coalesced=True, check_invariants=False
    )


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """As float32 or float64, in which sums are made."""
    if tensor.dtype is torch.float32 or tensor.dtype is torch.float64:
        return tensor
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor.float()


def _as_inexact(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.is_floating_point() or tensor.is_complex() else tensor.double()


def _origin(buffer: torch.Tensor) -> torch.Tensor:
    """What changes are measured from. An observer's minimum begins at infinity."""
    return _as_inexact(buffer).nan_to_num(0.0, 0.0, 0.0)


def _add_to_buffer(buffer: torch.Tensor, change: torch.Tensor) -> None:
    change = change.to(buffer.device)
    if buffer.is_complex():
        buffer += torch.view_as_complex(change)
    elif buffer.is_floating_point():
        # -0.0 or 0.0 is what no micro-batch changed.
        buffer.copy_(torch.where(buffer.isfinite() | (change == 0), buffer + change, change))
    else:
        buffer.copy_((buffer + change).round())
