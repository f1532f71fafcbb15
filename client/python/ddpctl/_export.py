"""Writes an ONNX file that keeps all that training needs."""

import inspect
import logging
import os
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import onnx
import torch
from torch import nn

from ddpctl._modes import in_mode

Example = torch.Tensor | Sequence[torch.Tensor] | Mapping[str, torch.Tensor]

# The engine reads it: a line for each parameter, with its kind and names between tabs.
RECORD_KEY = "ddpctl.tensors.v1"
WRAPPED = "model."


def export(model: nn.Module, example: Example, path: str | os.PathLike[str]) -> None:
    """Writes `model` to `path`, ready for `ddpctl submit`.

    `example` is a batch: a tensor, a sequence of them, or a mapping of keyword arguments. The
    file takes any batch size; its other sizes are the example's. It keeps dropout, BatchNorm,
    the names of `state_dict`, tied weights and `requires_grad=False`. The model may return a
    tensor, a tuple or a mapping, whose keys name the outputs. It is left as it was.
    """
    names, tensors = _inputs_of(model, example)
    # The exporter takes a size of 1 for a constant.
    tensors = [torch.cat([each, each]) if len(each) == 1 else each for each in tensors]
    wrapper = _TensorsOnly(model, names if isinstance(example, Mapping) else None)
    with in_mode([model], training=False), torch.no_grad():
        output_names = list(wrapper.named_outputs(*tensors))
    with in_mode([model], training=True), _quiet():
        program = torch.onnx.export(
            wrapper.train(),
            tuple(tensors),
            input_names=names,
            output_names=[f"{name}_out" if name in names else name for name in output_names],
            dynamic_shapes=(tuple({0: torch.export.Dim.DYNAMIC} for _ in tensors),),
            dynamo=True,
            optimize=False,  # It would fold BatchNorm, merge equal weights and drop zero biases.
            verbose=False,
        )
    assert program is not None
    proto = program.model_proto
    _unwrap_names(proto.graph)
    _record_parameters(model, proto)
    onnx.save(proto, os.fspath(path))


class _TensorsOnly(nn.Module):
    """Calls a model as its owner would, and keeps the tensors among what it returns."""

    def __init__(self, model: nn.Module, keywords: list[str] | None) -> None:
        super().__init__()
        self.model, self.keywords = model, keywords

    def named_outputs(self, *inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        result: Any
        if self.keywords is None:
            result = self.model(*inputs)
        else:
            result = self.model(**dict(zip(self.keywords, inputs, strict=True)))
        if not isinstance(result, Mapping):
            items = result if isinstance(result, tuple | list) else [result]
            result = {f"output{index or ''}": item for index, item in enumerate(items)}
        outputs = {name: item for name, item in result.items() if isinstance(item, torch.Tensor)}
        if not outputs:
            raise TypeError("the model returns no tensor; wrap it in a module that does")
        return outputs

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.named_outputs(*inputs).values())


def _inputs_of(model: nn.Module, example: Example) -> tuple[list[str], list[torch.Tensor]]:
    if isinstance(example, Mapping):
        names, tensors = list(example), list(example.values())
    else:
        tensors = [example] if isinstance(example, torch.Tensor) else list(example)
        arguments = inspect.signature(model.forward).parameters.values()
        names = [each.name for each in arguments if each.kind is each.POSITIONAL_OR_KEYWORD]
        names = [*names, *(f"input{i}" for i in range(len(names), len(tensors)))][: len(tensors)]
    if not tensors or not all(isinstance(each, torch.Tensor) and each.dim() for each in tensors):
        raise TypeError("the example must be tensors whose first dimension is the batch")
    return names, tensors


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of training mode, and of every library that is not installed."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)


def _unwrap_names(graph: onnx.GraphProto) -> None:
    """Also drops the exporter's notes, which hold the paths of the user's source files."""
    taken = {name for node in graph.node for name in (*node.input, *node.output)}
    renamed = {each.name: each.name.removeprefix(WRAPPED) for each in graph.initializer}
    for name in set(renamed.values()) & taken - set(renamed):
        renamed[name] = f"{name}.value"
    for node in graph.node:
        node.input[:] = [renamed.get(name, name) for name in node.input]
        node.output[:] = [renamed.get(name, name) for name in node.output]
        del node.metadata_props[:]
    for values in (graph.initializer, graph.value_info, graph.input, graph.output):
        for value in values:
            value.name = renamed.get(value.name, value.name)
    del graph.metadata_props[:]


def _record_parameters(model: nn.Module, proto: onnx.ModelProto) -> None:
    stored = {tensor.name for tensor in proto.graph.initializer}
    names_of: dict[nn.Parameter, list[str]] = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names_of[parameter].append(name)
    lines = []
    for parameter, names in names_of.items():
        names.sort(key=lambda name: name not in stored)
        lines.append("\t".join(["trained" if parameter.requires_grad else "frozen", *names]))
    proto.metadata_props.add(key=RECORD_KEY, value="\n".join(lines))
