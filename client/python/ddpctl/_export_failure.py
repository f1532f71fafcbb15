"""Turns the exporter's pages of errors into a few lines about the user's module."""

import re
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import fx, nn

from ddpctl._core import Error
from ddpctl._export_caller import Caller

WAY_OUT = "Change that, or train the model with ddpctl run, which needs no export."


def explain(caller: Caller, error: Exception, training: bool) -> Error:
    names = {module: name for name, module in caller.model.named_modules()}
    module, place, chain = "", "", list(_causes(error))
    for frame, line in (each for link in chain for each in traceback.walk_tb(link.__traceback__)):
        own, node = frame.f_locals.get("self"), frame.f_locals.get("node")
        if isinstance(own, nn.Module) and own in names:
            module = names[own]
        if isinstance(node, fx.Node) and node.meta.get("nn_module_stack"):
            module = module_of(node)
        if not _is_ours(frame.f_code.co_filename) and not _is_library(frame.f_code.co_filename):
            place = f" at {frame.f_code.co_filename}:{line}"
    return Error(
        f"cannot export {caller.describe(module)}{place}"
        f"{'' if training else ' in evaluation mode'}: {_reason(chain[-1])}. {WAY_OUT}"
    )


def module_of(node: fx.Node) -> str:
    paths: list[str] = [path for path, _ in node.meta["nn_module_stack"].values()]
    return module_among(paths)


def module_among(paths: list[str]) -> str:
    """The innermost of the user's, under the name that it has without the Caller around it."""
    own = [path for path in paths if path.startswith("model.")]
    return own[-1].removeprefix("model.") if own else ""


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _is_ours(file: str) -> bool:
    return Path(file).parent == Path(__file__).parent


def _is_library(file: str) -> bool:
    inside_torch = Path(file).is_relative_to(Path(torch.__file__).parent)
    return inside_torch or bool(
        re.search(r"^<|/(onnxscript|onnx_ir|sympy|python[\d.]+/[^/]+$)", file)
    )


def _reason(error: BaseException) -> str:
    if "DataDependent" in type(error).__name__:
        return "it chooses a branch or a shape by the values in a tensor"
    first = (str(error).strip().splitlines() or [type(error).__name__])[0]
    return (
        re.sub(r"<OpOverload\(op='(.*?)'.*?>", r"\1", first)[:300].split(". Failure")[0].rstrip(".")
    )
