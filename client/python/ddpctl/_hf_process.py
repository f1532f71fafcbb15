"""Tells Hugging Face's libraries which device a process has, and whether it is the main one."""

import os
from contextlib import AbstractContextManager
from typing import Any

import accelerate
import torch

from ddpctl._alone import in_turn, is_main


def adapt_arguments(module: Any) -> None:
    arguments, own = module.TrainingArguments, os.environ.get("DDP_DEVICE", "cpu")
    if "DDP_LINK" not in os.environ:
        return
    if own != "cpu":
        os.environ["ACCELERATE_TORCH_DEVICE"] = own

    def device(self: Any) -> torch.device:
        chosen: torch.device = self._setup_devices
        return torch.device(own) if chosen.type == "cuda" and own != "cpu" else chosen

    def main_process_first(*_: Any, **__: Any) -> AbstractContextManager[None]:
        return in_turn()

    arguments.device = property(device)
    arguments.n_gpu = property(lambda self: int(self.device.type == "cuda"))
    arguments.process_index = arguments.local_process_index = property(lambda _: int(not is_main()))
    state: Any = accelerate.PartialState
    state.is_main_process = state.is_local_main_process = property(lambda _: is_main())
    arguments.main_process_first = main_process_first
    state.main_process_first = state.local_main_process_first = main_process_first
