"""Gives PyTorch the same stand-in for every random number as the engine's trial has."""

import math
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

UNIFORM = 0.5 - 2**-20  # The engine's kFixedDraw.
NORMAL = math.sqrt(-2 * math.log(1 - UNIFORM)) * math.cos(2 * math.pi * UNIFORM)


class FixedDraws(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.has_drawn = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        schema = func._schema.arguments
        given = {each.name: each.default_value for each in schema if each.has_default_value()}
        given |= {each.name: value for each, value in zip(schema, args, strict=False)} | kwargs
        name = func.overloadpacket.__name__.removesuffix("_like").rstrip("_")
        value = _value(name, given)
        result = func(*args, **kwargs)
        if name == "native_dropout" and given["train"]:
            value = 1 - given["p"] > UNIFORM
            result = args[0] * (value / (1 - given["p"]) if value else 0), result[1].fill_(value)
        elif value is not None:
            result.copy_(torch.as_tensor(value).expand_as(result))
        self.has_drawn |= value is not None
        return result


def _value(name: str, given: dict[str, Any]) -> Any:
    if name in ("rand", "uniform"):
        return given.get("from", 0) + (given.get("to", 1) - given.get("from", 0)) * UNIFORM
    if name in ("randn", "normal"):
        return given.get("mean", 0) + given.get("std", 1) * NORMAL
    if name == "randint":
        return math.floor(given.get("low", 0) + (given["high"] - given.get("low", 0)) * UNIFORM)
    if name == "bernoulli":
        return given.get("p", given["self"]) > UNIFORM
    if name == "exponential":
        return -math.log(UNIFORM) / given["lambd"]
    return None
