"""Runs as Python starts, in a job with `exact` or `world_size`. It adapts libraries as they are
imported, and imports none itself."""

import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ddpctl._alone import act_alone, put_own_gpu_first

# For each library's module, the function of ours that takes it.
ADAPTERS = {
    "trainers": {
        "torch": "_unadapted:refuse_other_training",
        "transformers.training_args": "_hf_process:adapt_arguments",
        "transformers.trainer": "_hf_trainer:adapt_class",
        "lightning.pytorch": "_lightning_strategy:adapt_package",
        "pytorch_lightning": "_lightning_strategy:adapt_package",
    },
    "collectives": {"torch": "_backend:stand_in"},
}


class AfterImport:
    def __init__(self, adapters: dict[str, str]) -> None:
        self._adapters, self._searching = adapters, set[str]()

    def find_spec(
        self, name: str, _path: Sequence[str] | None, _target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._adapters or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.remove(name)
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_adapt(module: ModuleType) -> None:
                execute(module)
                home, function = self._adapters[name].split(":")
                getattr(import_module(f"ddpctl.{home}"), function)(module)

            loader.exec_module = execute_and_adapt
        return spec


if os.environ.get("DDP_ADAPT") == "trainers":
    put_own_gpu_first()
    act_alone()
sys.meta_path.insert(0, AfterImport(ADAPTERS.get(os.environ.get("DDP_ADAPT", ""), {})))
