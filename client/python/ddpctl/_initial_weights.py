"""Weights in safetensors files, which are read one tensor at a time."""

import os
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from ddpctl._core import Error
from ddpctl._tensors import placeholder_for


class InitialWeights:
    def __init__(self, path: str | os.PathLike[str] | None, model: nn.Module) -> None:
        """`path` is a file, or a folder of them as `save_pretrained` writes it."""
        stored = {} if path is None else _contents(Path(path))
        # Hugging Face stores a model without its head under shorter names.
        prefix = f"{getattr(model, 'base_model_prefix', '')}."
        self._places: dict[int, tuple[Path, str]] = {}  # By the tensor's id, so that ties count.
        tensors = model.state_dict(keep_vars=True)
        for name, tensor in tensors.items():
            if key := next(
                (each for each in (name, name.removeprefix(prefix)) if each in stored), ""
            ):
                file, shape = stored[key]
                if shape != list(tensor.shape):
                    raise Error(
                        f"init: {key} has the shape {shape} in {file}, and {list(tensor.shape)} in "
                        "the model. Build the model from that file's configuration."
                    )
                self._places[id(tensor)] = file, key
        if path is not None and not self._places:
            raise Error(
                f"init: {path} has none of the model's tensors, such as "
                f"{next(iter(tensors), '')}. Check the path."
            )
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if tensor.is_meta and not self.has(tensor):
                raise Error(
                    f"{name} is on the meta device, and init does not have it. Give init= a "
                    "safetensors file with it, or create it on the CPU, as "
                    "accelerate.init_empty_weights() does for buffers."
                )

    def has(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._places

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        file, key = self._places[id(tensor)]
        with safe_open(file, "pt") as opened:
            return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(opened.get_tensor(key))

    def prepare(self, model: nn.Module) -> None:
        """Fills the buffers, and takes the parameters off the meta device without filling them."""
        for buffer in filter(self.has, model.buffers()):
            torch.utils.swap_tensors(buffer, self.read(buffer))  # type: ignore[no-untyped-call]
        for each in (each for each in model.parameters() if each.is_meta):
            empty = placeholder_for(each, torch.device("cpu"))
            empty = nn.Parameter(empty, each.requires_grad)
            torch.utils.swap_tensors(each, empty)  # type: ignore[no-untyped-call]


def _contents(path: Path) -> dict[str, tuple[Path, list[int]]]:
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    contents: dict[str, tuple[Path, list[int]]] = {}
    for file in files:
        try:
            with safe_open(file, "pt") as opened:
                keys = opened.keys()
                contents |= {key: (file, opened.get_slice(key).get_shape()) for key in keys}
        except (OSError, SafetensorError) as error:
            raise Error(
                f"init: cannot read {file}: {error}. Give a safetensors file, or a folder of them, "
                "that every worker sees."
            ) from None
    return contents
