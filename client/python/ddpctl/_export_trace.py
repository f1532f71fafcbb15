"""Records a model's operators with torch.export, for any batch size where that can be."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.overrides import TorchFunctionMode

from ddpctl._export_recurrent import recurrent_layers


def trace(model: nn.Module, example: tuple[Tensor, ...]) -> ExportedProgram:
    substitutes = _Substitutes()

    def export(batch: Any, strict: bool = False) -> ExportedProgram:
        shapes = (tuple({0: batch} for _ in example),) if batch else None
        # The search for einsum's best order would take the batch size as a plain number.
        with substitutes, torch.backends.opt_einsum.flags(enabled=False):
            inputs = tuple(map(torch.clone, example))  # An attempt leaves marks on them.
            return torch.export.export(model, inputs, dynamic_shapes=shapes, strict=strict)

    with suppress(Exception):
        return export(Dim.DYNAMIC)
    if substitutes.callers_of_len:
        with suppress(Exception), _shadowing_len(substitutes.callers_of_len):
            return export(Dim.DYNAMIC)
    with suppress(Exception):  # Dynamo keeps more sizes open, but its errors say less.
        return export(Dim.DYNAMIC, strict=True)
    return export(None)  # The engine rewrites a graph with a fixed batch size, if it can.


class _Substitutes(TorchFunctionMode):
    def __init__(self) -> None:
        self.callers_of_len: dict[str, dict[str, Any]] = {}  # Modules' globals.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0].detach()  # torch.export cannot follow `data`.
        if func is Tensor.__len__ and not torch.compiler.is_dynamo_compiling():
            for frame, _ in traceback.walk_stack(None):
                name = frame.f_globals.get("__name__", "")
                if name.partition(".")[0] not in ("torch", "ddpctl"):
                    self.callers_of_len[name] = frame.f_globals
                    break
        return recurrent_layers(func, args) or func(*args, **kwargs or {})


@contextmanager
def _shadowing_len(modules: dict[str, dict[str, Any]]) -> Iterator[None]:
    """Python's own len(x) turns the batch size into a plain number."""
    shadowed = [names for names in modules.values() if "len" not in names]
    for names in shadowed:
        names["len"] = lambda x: x.shape[0] if isinstance(x, Tensor) else len(x)
    try:
        yield
    finally:
        for names in shadowed:
            del names["len"]
