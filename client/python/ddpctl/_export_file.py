"""Puts a model's two modes and its state_dict into one ONNX model.

The graph is that of training. Evaluation is a function that reads the same initializers.
"""

import ast
import logging
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from io import StringIO

import onnx
import onnxscript
import torch
from onnx import helper

from ddpctl._export_caller import Caller, backward_nodes
from ddpctl._export_failure import explain, module_among
from ddpctl._export_rewrites import DOMAIN, rewrite
from ddpctl._export_trace import trace

# The engine reads it: a line for each tensor, with its kind and names between tabs.
RECORD_KEY = "ddpctl.tensors.v2"
EVALUATION = "evaluation."


def model_proto(caller: Caller) -> onnx.ModelProto:
    state = caller.model.state_dict(keep_vars=True)
    aliases: dict[torch.Tensor, list[str]] = defaultdict(list)
    for name, each in state.items():
        if isinstance(each, torch.Tensor):
            aliases[each].append(name)
    stored_as = _stored_names(caller, aliases)
    proto, reached = _convert(caller, stored_as, training=True)
    evaluation, _ = _convert(caller, stored_as, training=False)
    _add_evaluation(proto, evaluation)
    _add_stop_gradient(proto)

    present = {tensor.name for tensor in proto.graph.initializer}
    lines = []
    for tensor, names in aliases.items():
        if names[0] not in present:
            stored = onnxscript.ir.tensor(tensor.detach().cpu().contiguous(), name=names[0])
            proto.graph.initializer.append(onnxscript.ir.serde.serialize_tensor(stored))
        kind = "frozen" if isinstance(tensor, torch.nn.Parameter) else "buffer"
        lines.append("\t".join(["trained" if tensor in reached else kind, *names]))
    proto.metadata_props.add(key=RECORD_KEY, value="\n".join(lines))
    return proto


def _stored_names(caller: Caller, aliases: dict[torch.Tensor, list[str]]) -> dict[str, str]:
    """By each name that the exporter may give a tensor of the state_dict."""
    named = [
        *caller.named_parameters(remove_duplicate=False),
        *caller.named_buffers(remove_duplicate=False),
    ]
    return {name: aliases[each][0] for name, each in named if each in aliases}


def _convert(
    caller: Caller, stored_as: dict[str, str], training: bool
) -> tuple[onnx.ModelProto, set[torch.Tensor]]:
    """Also gives the parameters that a gradient reaches."""
    example = tuple(caller.example.values())
    with caller.trying(training), torch.set_grad_enabled(training):
        outputs = caller.outputs(*(each.clone() for each in example))
        leaves = {getattr(node, "variable", None) for node in backward_nodes(outputs)}
        names = list(outputs)
        del outputs
    with caller.trying(training), _quiet():
        try:
            program = trace(caller, example)
            rewrite(program, training)
            converted = torch.onnx.export(
                program,
                input_names=list(caller.example),
                output_names=names,
                dynamo=True,
                optimize=False,  # It would fold BatchNorm, merge weights and drop zero biases.
                verbose=False,
            )
            assert converted is not None
            proto = converted.model_proto
        except Exception as error:
            raise explain(caller, error, training) from None
    _rename(proto.graph, stored_as, "" if training else EVALUATION)
    return proto, {each for each in caller.parameters() if each in leaves}


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of every library that is not installed, and prints what it fails on."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), redirect_stderr(StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)


def _rename(graph: onnx.GraphProto, stored_as: dict[str, str], prefix: str) -> None:
    """Names tensors as state_dict does, and nodes by their modules.

    It drops the exporter's notes, which hold the paths of the user's source files.
    """
    ports = {value.name for value in (*graph.input, *graph.output)}
    taken = set(stored_as.values())
    made = {name for node in graph.node for name in node.output if name}
    renamed = {name: f"{name}.value" for name in (made | ports) & taken}
    kept = {}
    for tensor in graph.initializer:
        renamed[tensor.name] = stored_as.get(tensor.name, f"{prefix}constant.{tensor.name}")
        kept[renamed[tensor.name]] = tensor
    for index in reversed(range(len(graph.initializer))):
        if kept[renamed[graph.initializer[index].name]].name != graph.initializer[index].name:
            del graph.initializer[index]
    for index, node in enumerate(graph.node):
        node.input[:] = [renamed.get(name, name) for name in node.input]
        node.output[:] = [renamed.get(name, name) for name in node.output]
        notes = {each.key: each.value for each in node.metadata_props}
        scopes = ast.literal_eval(notes.get("pkg.torch.onnx.name_scopes", "[]"))
        node.name = f"{module_among(scopes)}/{node.op_type}_{index}"
        del node.metadata_props[:]
    for values in (graph.initializer, graph.value_info, graph.input, graph.output):
        for value in values:
            value.name = renamed.get(value.name, value.name)
            del value.metadata_props[:]
    del graph.metadata_props[:]


def _add_stop_gradient(proto: onnx.ModelProto) -> None:
    """The engine knows it by name. Other runtimes need a definition."""
    standard = [each for each in proto.opset_import if not each.domain]
    body = [helper.make_node("Identity", ["x"], ["y"])]
    proto.functions.append(
        helper.make_function(DOMAIN, "StopGradient", ["x"], ["y"], body, standard)
    )
    if all(each.domain != DOMAIN for each in proto.opset_import):
        proto.opset_import.append(helper.make_opsetid(DOMAIN, 1))


def _add_evaluation(proto: onnx.ModelProto, evaluation: onnx.ModelProto) -> None:
    graph = evaluation.graph
    present = {tensor.name for tensor in proto.graph.initializer}
    proto.graph.initializer.extend(each for each in graph.initializer if each.name not in present)
    inputs = [each.name for each in (*graph.input, *graph.initializer)]
    outputs = [each.name for each in graph.output]
    proto.functions.append(
        helper.make_function(
            DOMAIN, "Evaluation", inputs, outputs, graph.node, evaluation.opset_import
        )
    )
    for output in graph.output:
        output.name = EVALUATION + output.name
        proto.graph.value_info.append(output)
