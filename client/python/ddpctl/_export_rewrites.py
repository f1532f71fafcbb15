"""Replaces the operators of which PyTorch's ONNX exporter would lose something."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

aten = torch.ops.aten
DOMAIN = "ddpctl"


def rewrite(program: torch.export.ExportedProgram, training: bool) -> None:
    """The exporter traces the program once more, and so runs the functions that this puts in."""
    rules = _VALUE_RULES | (_GRADIENT_RULES if training else {})
    for module in program.graph_module.modules():
        assert isinstance(module, fx.GraphModule)
        for node in list(module.graph.nodes):
            if node.target is torch.ops.higher_order.wrap_with_set_grad_enabled:
                for result in list(node.users) if training and not node.args[0] else ():
                    _stop_after(result)
            elif rule := rules.get(node.target):
                arguments = _all_arguments(node)
                if rule is _embedding_bag:
                    arguments.insert(0, _step_of(arguments[2]))
                node.target, node.args, node.kwargs = _bound(rule, node.target), (*arguments,), {}
        module.recompile()


def _all_arguments(node: Any) -> list[Any]:
    later = node.target._schema.arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(each.name, each.default_value) for each in later)]


def _step_of(offsets: Any) -> int | None:
    evenly = offsets.target is aten.arange.start_step and offsets.args[0] == 0
    return offsets.args[2] if evenly and isinstance(offsets.args[2], int) else None


def _bound(rule: Callable[..., Any], original: Any) -> Callable[..., Any]:
    def replacement(*arguments: Any) -> Any:
        return rule(original, *arguments)

    return replacement


def _stopped(x: Any) -> Any:
    if not (isinstance(x, Tensor) and x.is_floating_point()):
        return x
    operator = f"{DOMAIN}::StopGradient"
    return torch.onnx.ops.symbolic(operator, [x.detach()], dtype=x.dtype, shape=x.shape, version=1)


def _stop_after(node: fx.Node) -> None:
    with node.graph.inserting_after(node):
        stopped = node.graph.call_function(_stopped, (node,))
    stopped.meta = dict(node.meta)
    node.replace_all_uses_with(stopped, lambda user: user is not stopped)


def _embedding(
    original: Any, weight: Tensor, indices: Tensor, padding: int, by_frequency: bool, _sparse: bool
) -> Tensor:
    if by_frequency:
        raise NotImplementedError("the engine does not have scale_grad_by_freq")
    rows: Tensor = original(weight, indices)
    if padding < 0:
        return rows
    return torch.where((indices == padding)[..., None], _stopped(rows), rows)


def _embedding_bag(
    _original: Any,
    bag_size: int | None,
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    by_frequency: bool,
    mode: int,
    _sparse: bool,
    factors: Tensor | None,
    with_last_offset: bool,
    padding: int | None = None,
) -> tuple[Tensor, ...]:
    rows = _embedding(aten.embedding.default, weight, indices, -1, by_frequency, False)
    if factors is not None:
        rows = rows * factors[:, None]
    counted = indices != (-1 if padding is None else padding)
    if bag_size and not with_last_offset:
        rows, counted = rows.reshape(-1, bag_size, rows.shape[1]), counted.reshape(-1, bag_size)
    else:
        begun = offsets[:, None] <= torch.arange(indices.shape[0], device=offsets.device)
        ended = torch.cat([begun[1:], torch.zeros_like(begun[:1])])
        counted = (counted & begun & ~ended)[: -1 if with_last_offset else None]
    counted = counted[..., None]
    if mode == 2:
        largest, _ = _extreme(torch.argmax, torch.where(counted, rows, -math.inf), 1, False)
        bags = torch.where(counted.any(1), largest, 0.0)
    else:
        bags = torch.where(counted, rows, 0.0).sum(1)
    if mode == 1:
        bags = bags / counted.to(bags.dtype).sum(1).clamp(min=1)
    return bags, offsets, offsets, offsets  # The others serve only PyTorch's own backward pass.


def _batch_norm(original: Any, x: Tensor, *arguments: Any) -> Any:
    """The engine would track the statistics of a BatchNorm in `eval()` too."""
    scale, bias, mean, variance, training, _, epsilon, _ = arguments
    if training:
        return original(x, *arguments)
    mean, factor = _stopped(mean), (_stopped(variance) + epsilon).rsqrt()
    factor = factor if scale is None else factor * scale
    shift = -mean * factor if bias is None else bias - mean * factor
    shape = -1, *[1] * (x.dim() - 2)
    return x * factor.reshape(shape) + shift.reshape(shape)


def _attention(original: Any, q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> Any:
    """A row that is masked throughout attends to nothing."""
    mask, dropout, causal, scale, grouped = arguments
    if mask is None:
        return original(q, k, v, None, dropout, causal, scale=scale, enable_gqa=grouped)
    if grouped:
        k, v = (each.repeat_interleave(q.shape[-3] // each.shape[-3], -3) for each in (k, v))
    scores = q @ k.transpose(-1, -2) * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = torch.where(mask, scores, -math.inf) if mask.dtype is torch.bool else scores + mask
    shares = scores.softmax(-1)
    shares = torch.where(shares.isnan(), 0.0, shares)
    return (torch.dropout(shares, dropout, True) if dropout else shares) @ v


def _extreme(find: Any, x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    """Of those that tie, the first gets all of the gradient."""
    place = find(x, dim, keepdim=True)
    value = x.gather(dim, place)
    return (value, place) if keepdim else (value.squeeze(dim), place.squeeze(dim))


def _nearest(
    centre: float, original: Any, x: Tensor, sizes: Sequence[int] | None, scales: Any
) -> Any:
    """Runtimes round differently, so the file gets PyTorch's choice of pixels."""
    whole = original(x, sizes, scales)
    pairs = list(zip(x.shape[2:], whole.shape[2:], strict=True))
    if not centre and all(new in (old, 2 * old, 4 * old) for old, new in pairs):
        return whole
    for axis, (old, new) in enumerate(pairs):
        step = float(np.float32(1 / scales[axis] if scales else int(old) / int(new)))
        places = (torch.arange(new, dtype=torch.float32, device=x.device) + centre) * step
        x = x.index_select(2 + axis, places.floor().long().clamp(max=old - 1))
    return x


def _exponential(_original: Any, x: Tensor, rate: float, _generator: Any) -> Tensor:
    # A draw of exactly 0 would be infinite as Gumbel noise.
    return x.copy_(-(torch.rand_like(x).clamp(min=2**-25)).log() / rate)


_VALUE_RULES: dict[Any, Callable[..., Any]] = {
    aten.embedding_bag.default: _embedding_bag,
    aten.embedding_bag.padding_idx: _embedding_bag,
    aten.exponential_.default: _exponential,
    aten.uniform_.default: lambda _, x, low, high, _generator: x.copy_(
        torch.rand_like(x) * (high - low) + low
    ),
    aten.log_sigmoid.default: lambda _, x: -torch.nn.functional.softplus(-x),
    aten.scaled_dot_product_attention.default: _attention,
    **{getattr(aten, f"upsample_nearest{n}d").vec: partial(_nearest, 0) for n in (1, 2, 3)},
    **{
        getattr(aten, f"_upsample_nearest_exact{n}d").vec: partial(_nearest, 0.5) for n in (1, 2, 3)
    },
}

_GRADIENT_RULES: dict[Any, Callable[..., Any]] = {
    aten.batch_norm.default: _batch_norm,
    aten.detach.default: lambda _, x: _stopped(x),
    aten.detach_.default: lambda _, x: _stopped(x),
    aten.embedding.default: _embedding,
    aten.max.dim: lambda _, *arguments: _extreme(torch.argmax, *arguments),
    aten.min.dim: lambda _, *arguments: _extreme(torch.argmin, *arguments),
}
