"""Writes recurrent layers as ONNX's operators.

PyTorch's exporter would trace every step of the sequence, and lose the dropout between layers.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# The operator, where ONNX's gates lie among PyTorch's, and further attributes.
CELLS: dict[Any, tuple[str, list[int], dict[str, Any]]] = {
    torch.lstm: ("LSTM", [0, 3, 1, 2], {}),
    torch.gru: ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    torch.rnn_tanh: ("RNN", [0], {}),
    torch.rnn_relu: ("RNN", [0], {"activations": ["Relu"]}),
}


def recurrent_layers(function: Any, arguments: Sequence[Any]) -> tuple[Tensor, ...] | None:
    """None for other functions, for packed sequences and for an LSTM with a projection."""
    if function not in CELLS or len(arguments) != 9 or not isinstance(arguments[3], bool):
        return None
    x, first, weights, biased, layers, dropout, training, both_ways, batch_first = arguments
    ways, each = 2 if both_ways else 1, 4 if biased else 2
    if len(weights) != layers * ways * each:
        return None
    states = [first] if isinstance(first, Tensor) else first
    x, lasts = x.transpose(0, 1) if batch_first else x, []
    for layer in range(layers):
        if layer and dropout and training:
            x = torch.dropout(x, dropout, True)
        own = range(layer * ways, (layer + 1) * ways)
        by_kind = [[weights[way * each + kind] for way in own] for kind in range(each)]
        x, *last = _layer(function, x, by_kind, [part[own.start : own.stop] for part in states])
        lasts.append(last)
    return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*lasts, strict=True))


def _layer(
    function: Any, x: Tensor, by_kind: list[list[Tensor]], states: list[Tensor]
) -> list[Tensor]:
    operator, order, attributes = CELLS[function]
    ways, _, width = states[0].shape
    stacked = [torch.stack(tensors) for tensors in by_kind]
    weight, recurrence, *biases = (
        torch.cat([each[:, gate * width : (gate + 1) * width] for gate in order], 1)
        for each in stacked
    )
    settings = {name: x * ways if isinstance(x, list) else x for name, x in attributes.items()}
    settings |= {"hidden_size": width, "direction": "forward" if ways == 1 else "bidirectional"}
    outputs, *last = torch.onnx.ops.symbolic_multi_out(
        operator,
        [x, weight, recurrence, torch.cat(biases, 1) if biases else None, None, *states],
        settings,
        dtypes=[x.dtype] * (1 + len(states)),
        shapes=[[x.shape[0], ways, x.shape[1], width], *(state.shape for state in states)],
    )
    return [outputs.transpose(1, 2).flatten(2), *last]
