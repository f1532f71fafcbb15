"""Writes an ONNX file that keeps all that training needs, and proves it."""

import os
import tempfile
from pathlib import Path

import onnx
from torch import nn

from ddpctl._export_caller import Caller, Example
from ddpctl._export_check import check_file
from ddpctl._export_file import model_proto


def export(
    model: nn.Module, example: Example, path: str | os.PathLike[str], *, check: bool = True
) -> None:
    """Writes `model` to `path`, ready for `ddpctl submit`.

    `example` is a batch: a tensor, a sequence of them, or a mapping of keyword arguments. The
    file takes any batch size; its other sizes are the example's. It holds the model in training
    and in evaluation mode, with all of its `state_dict`. The model may return a tensor, a tuple or
    a mapping, whose keys name the outputs. It is left as it was.

    Unless `check` is false, the engine and PyTorch each compute a step. If they differ, this raises
    `ddpctl.Error` and leaves `path` alone.
    """
    caller = Caller.of(model, example)
    path = Path(path).resolve()
    with tempfile.TemporaryDirectory(prefix=".export-", dir=path.parent) as folder:
        draft = Path(folder) / path.name
        onnx.save(model_proto(caller), draft, format="protobuf")
        if check:
            check_file(caller, draft)
        draft.replace(path)
