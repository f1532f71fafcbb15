"""Calls a model as its owner would, and leaves no trace of that."""

import inspect
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

Example = torch.Tensor | Sequence[torch.Tensor] | Mapping[str, torch.Tensor]
Tensors = dict[str, torch.Tensor]


class Caller(nn.Module):
    """With `tapped`, the outputs begin with each module's result, in the order of their making."""

    def __init__(
        self, model: nn.Module, example: Tensors, by_keyword: bool, tapped: bool = False
    ) -> None:
        super().__init__()
        self.model, self.example, self.by_keyword, self.tapped = model, example, by_keyword, tapped

    @classmethod
    def of(cls, model: nn.Module, example: Example) -> "Caller":
        if isinstance(example, Mapping):
            names, tensors = list(example), list(example.values())
        else:
            tensors = [example] if isinstance(example, torch.Tensor) else list(example)
            arguments = inspect.signature(model.forward).parameters.values()
            names = [each.name for each in arguments if each.kind is each.POSITIONAL_OR_KEYWORD]
            names += [f"input{i}" for i in range(len(names), len(tensors))]
        if not tensors or not all(isinstance(x, torch.Tensor) and x.dim() for x in tensors):
            raise TypeError("the example must be tensors whose first dimension is the batch")
        # The exporter takes a size of 1 for a constant, and one tensor given twice for one input.
        tensors = [torch.cat([x.detach()] * (2 if len(x) == 1 else 1)) for x in tensors]
        caller = cls(model, dict(zip(names, tensors, strict=False)), isinstance(example, Mapping))
        if any(map(nn.parameter.is_lazy, model.state_dict(keep_vars=True).values())):
            with caller.in_mode(training=False), torch.no_grad():
                caller.outputs(*tensors)
        return caller

    def with_taps(self) -> "Caller":
        return Caller(self.model, self.example, self.by_keyword, tapped=True)

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.outputs(*inputs).values())

    def outputs(self, *inputs: torch.Tensor) -> Tensors:
        outputs: Tensors = {}
        with ExitStack() as hooks:
            for name, module in self.model.named_modules() if self.tapped else ():
                hooks.enter_context(module.register_forward_hook(partial(_tap, outputs, name)))
            if self.by_keyword:
                result = self.model(**dict(zip(self.example, inputs, strict=True)))
            else:
                result = self.model(*inputs)
        if not isinstance(result, Mapping):
            items = result if isinstance(result, tuple | list) else [result]
            result = {f"output{index or ''}": item for index, item in enumerate(items)}
        for name, item in result.items():
            if isinstance(item, torch.Tensor):
                outputs[f"{name}_out" if name in self.example else name] = item
        if not outputs:
            raise TypeError("the model returns no tensor; wrap it in a module that does")
        return outputs

    @contextmanager
    def in_mode(self, training: bool) -> Iterator[None]:
        """A training model keeps the modules that its owner has put in `eval()`."""
        modes = {module: module.training for module in self.model.modules()}
        if not (training and self.model.training and not all(modes.values())):
            self.model.train(training)
        try:
            yield
        finally:
            for module, mode in modes.items():
                module.training = mode

    @contextmanager
    def trying(self, training: bool) -> Iterator[Tensors]:
        """Gives a copy of the parameters and buffers, and undoes all changes at the end."""
        state = self.state()
        saved = {name: each.detach().clone() for name, each in state.items()}
        gradients = {each: each.grad for each in self.model.parameters()}
        tables: list[tuple[Any, Any]] = [
            (table, dict(table))
            for module in self.model.modules()
            for table in (vars(module), module._buffers, module._parameters)
        ]
        generators = random.getstate(), np.random.get_state()
        gpus = {each.device.index for each in state.values() if each.is_cuda}
        try:
            for parameter in gradients:
                parameter.grad = None
            with self.in_mode(training), torch.random.fork_rng(gpus), torch.enable_grad():
                yield saved
        finally:
            random.setstate(generators[0])
            np.random.set_state(generators[1])
            for table, content in tables:
                table.clear()
                table.update(content)
            for name, each in state.items():
                if each.shape != saved[name].shape:
                    each.data = saved[name]
                elif not each.equal(saved[name]):
                    each.data.copy_(saved[name])
            for parameter, gradient in gradients.items():
                parameter.grad = gradient

    def state(self) -> Tensors:
        return dict(self.model.named_parameters()) | dict(self.model.named_buffers())

    def describe(self, module_name: str) -> str:
        kind = type(dict(self.model.named_modules()).get(module_name, self.model)).__name__
        return f"the module {module_name} ({kind})" if module_name else f"the model ({kind})"


def tapped_module(output_name: str) -> str:
    return output_name.partition("@")[2]


def _tap(outputs: Tensors, name: str, _module: nn.Module, _inputs: Any, result: Any) -> None:
    for each in tree_leaves(result):
        if isinstance(each, torch.Tensor) and each.is_floating_point():
            outputs[f"{len(outputs)}@{name}"] = each.clone()


def backward_nodes(outputs: Tensors) -> set[Any]:
    """All of autograd's nodes that lie behind the outputs."""
    edge = torch.autograd.graph.get_gradient_edge
    waiting = [edge(each).node for each in outputs.values() if each.requires_grad]
    found = set(waiting)
    while waiting:
        for node, _ in waiting.pop().next_functions:
            if node is not None and node not in found:
                found.add(node)
                waiting.append(node)
    return found
