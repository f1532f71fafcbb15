"""Writes safetensors one tensor at a time and without copies, which the library cannot."""

import json
import struct
from collections.abc import Callable, Iterator, Mapping

import safetensors.torch
import torch


def model_file(
    tensors: Mapping[str, torch.Tensor], values_of: Callable[[torch.Tensor], torch.Tensor]
) -> Iterator[memoryview]:
    header: dict[str, object] = {"__metadata__": {"format": "pt", "ddp_format_version": "1"}}
    # The widest first, so that each is aligned.
    names, offset = sorted(tensors, key=lambda name: (-tensors[name].element_size(), name)), 0
    for name in names:
        each, end = tensors[name], offset + tensors[name].numel() * tensors[name].element_size()
        form = {
            "dtype": _name_of(each.dtype),
            "shape": list(each.shape),
            "data_offsets": [offset, end],
        }
        # torch.compile puts that into the names, and the plain model would refuse them.
        header[name.replace("_orig_mod.", "")], offset = form, end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    yield memoryview(struct.pack("<Q", len(text)) + text)
    for name in names:
        flat = values_of(tensors[name]).detach().cpu().contiguous().view(-1)
        yield flat.view(torch.uint8).numpy().data


def _name_of(dtype: torch.dtype) -> str:
    sample = safetensors.torch.save({"x": torch.empty(0, dtype=dtype)})
    return str(json.loads(sample[8:])["x"]["dtype"])
