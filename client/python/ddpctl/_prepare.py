"""Writes any data set as an NPZ file that the engine maps."""

import os
import struct
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, IterableDataset

from ddpctl._core import Error

LABELS = ("labels", "label", "y", "targets", "target")
# These can be joined into one run, since they say nothing more than the tokens do.
TOKEN_FIELDS = {"input_ids", "attention_mask", "token_type_ids", "special_tokens_mask"}
BLOCK_BYTES = 1 << 20
ALIGNMENT = 64


def prepare(dataset: Any, path: str | os.PathLike[str]) -> None:
    """Writes the samples of `dataset` to the file `path`, which a job then names as its `inputs`.

    It takes PyTorch's and Hugging Face's data sets and any iterable, one sample at a time.
    A sample is a tensor, a tuple that ends with the label, or a mapping whose keys are the model's
    input names and `labels`. Text is left out. `input_ids` of unequal lengths and without labels
    are joined into one run, for `data.tokens`.
    """
    path = Path(path).resolve()
    if path.is_dir():
        raise Error(f"{path} is a folder. Give the path of a file, such as {path / 'train.npz'}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(prefix=".prepare-", dir=path.parent) as folder,
        ExitStack() as files,
    ):
        fields: dict[str, _Field] = {}
        for index, sample in enumerate(_samples(dataset)):
            values = _named(sample)
            if index == 0:
                fields = {
                    name: _Field(name, files.enter_context(tempfile.TemporaryFile(dir=folder)))
                    for name in _numeric(values)
                }
            for name, field in fields.items():
                field.append(values.get(name), index, may_join=_are_tokens(fields))
        if not fields:
            raise Error("the data set has no samples.")
        if any(field.is_ragged for field in fields.values()):
            fields = {name: field for name, field in fields.items() if name in ("input_ids", "x")}
        draft = Path(folder) / "draft"
        with draft.open("wb") as file, zipfile.ZipFile(file, "w") as archive:
            for name, field in fields.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    field.write_npy(member, file.tell())
        draft.replace(path)


def _samples(dataset: Any) -> Iterator[Any]:
    if isinstance(dataset, str | os.PathLike):
        raise Error(f"give a data set, not the path {dataset}. datasets.load_dataset reads files.")
    if isinstance(dataset, DataLoader):
        raise Error("give the loader's data set, since a job makes its own batches.")
    if isinstance(dataset, Mapping):
        raise Error(f"give one data set, not a mapping with {', '.join(map(str, dataset))}.")
    if isinstance(dataset, IterableDataset) or hasattr(dataset, "__iter__"):
        return (sample for sample in dataset)
    return (dataset[index] for index in range(len(dataset)))


def _named(sample: Any) -> dict[str, Any]:
    if isinstance(sample, Mapping):
        return dict(sample)
    is_row = isinstance(sample, list) and all(isinstance(x, int | float) for x in sample)
    if not isinstance(sample, tuple | list) or is_row:
        return {"x": sample}
    if len(sample) == 1:
        return _named(sample[0])
    *inputs, label = sample
    if len(inputs) == 1 and isinstance(inputs[0], Mapping):
        return {**inputs[0], "labels": label}
    if len(inputs) == 1 and isinstance(inputs[0], tuple):
        inputs = list(inputs[0])
    names = ["x"] if len(inputs) == 1 else [f"input{i}" for i in range(len(inputs))]
    return {**dict(zip(names, inputs, strict=True)), "labels": label}


def _is_text(value: Any) -> bool:
    if isinstance(value, list | tuple) and value:
        return _is_text(value[0])
    return isinstance(value, str | bytes)


def _numeric(values: dict[str, Any]) -> list[str]:
    texts = [name for name, value in values.items() if _is_text(value)]
    if named := [name for name in texts if name.lower() in LABELS]:
        raise Error(
            f"{named[0]} holds names, such as {values[named[0]]!r}. Number the classes alike in "
            "all splits, as Hugging Face's class_encode_column does."
        )
    names = [name for name in values if name not in texts]
    if all(name.lower() in LABELS for name in names) and (texts or not names):
        raise Error(f"the inputs are text ({', '.join(texts)}). Tokenise them first.")
    return names


def _are_tokens(fields: Mapping[str, Any]) -> bool:
    return set(fields) == {"x"} or ("input_ids" in fields and set(fields) <= TOKEN_FIELDS)


def _as_array(value: Any) -> NDArray[Any]:
    if isinstance(value, torch.Tensor):
        tensor = value.detach().cpu()
        return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy()
    if hasattr(value, "getbands"):  # One of Pillow's images. A palette holds no colours itself.
        is_plain = value.mode in ("L", "I", "I;16", "F", "RGB")
        return np.asarray(value if is_plain else value.convert("RGB"))
    array = np.asarray(value)
    # Python's numbers are wider than a model's, or than tokens need.
    if isinstance(value, np.ndarray | np.generic) or array.dtype.kind not in "if":
        return array
    if array.dtype.kind == "f":
        return array.astype(np.float32)
    return array.astype(np.int32) if np.abs(array).max(initial=0) < 2**31 else array


class _Field:
    """One value of each sample, in a file. Its type widens when a later sample needs that."""

    def __init__(self, name: str, file: IO[bytes]) -> None:
        self.name, self.file = name, file
        self.shape: tuple[int, ...] = ()
        self.count = 0
        self.is_ragged = False
        self.runs: list[tuple[np.dtype[Any], int]] = []  # Each type, and where it ends.

    def append(self, value: Any, index: int, may_join: bool) -> None:
        where = f"{self.name} of sample {index}"
        try:
            array = _as_array(value)
        except (ValueError, TypeError):
            array = np.asarray(None)
        if array.dtype.kind not in "biuf":
            raise Error(f"{where} is no array of numbers, but {value!r:.60}. Repair or remove it.")
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise Error(f"{where} holds NaN or infinity. Repair or remove it.")
        if self.count == 0:
            self.shape = array.shape
        if array.shape != self.shape:
            is_run = array.ndim == len(self.shape) == 1 and (
                array.dtype.kind in "iu" or not array.size
            )
            if not (may_join and is_run):
                raise Error(
                    f"{where} has the shape {list(array.shape)}, and that of sample 0 has "
                    f"{list(self.shape)}. Give all one size: resize images, and tokenise with "
                    'padding="max_length" and truncation=True.'
                )
            self.is_ragged = True
        self.count += 1
        if not array.size:
            return
        dtype = np.result_type(array.dtype, *(run[0] for run in self.runs[-1:]))
        self.file.write(array.astype(dtype).tobytes())
        if self.runs and self.runs[-1][0] == dtype:
            self.runs.pop()
        self.runs.append((dtype, self.file.tell()))

    def _blocks(self) -> Iterator[NDArray[Any]]:
        self.file.seek(0)
        for dtype, end in self.runs:
            while left := end - self.file.tell():
                yield np.frombuffer(self.file.read(min(left, BLOCK_BYTES)), dtype)

    def write_npy(self, to: IO[bytes], offset: int) -> None:
        """The header's padding aligns the values, which lie `offset` bytes into their file."""
        dtype = self.runs[-1][0] if self.runs else np.dtype(np.int32)
        total = sum(map(len, self._blocks())) if self.is_ragged else 0
        shape = (total,) if self.is_ragged else (self.count, *self.shape)
        header = str({"descr": dtype.str, "fortran_order": False, "shape": shape})
        header += " " * (-(offset + 11 + len(header)) % ALIGNMENT) + "\n"
        to.write(b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header.encode())
        for block in self._blocks():
            to.write(block.astype(dtype).tobytes())
