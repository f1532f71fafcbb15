"""Train PyTorch models with the same result on any number of workers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ddpctl._client import Client
    from ddpctl._core import Error
    from ddpctl._export import export
    from ddpctl._job import Job
    from ddpctl._prepare import prepare
    from ddpctl._sampler import Sampler
    from ddpctl._samples import Batch

__all__ = ["Batch", "Client", "Error", "Job", "Sampler", "export", "prepare"]

# Loaded on first use, so that the command line and the client do not wait for PyTorch.
_HOMES = {
    "Batch": "_samples",
    "Client": "_client",
    "Error": "_core",
    "Job": "_job",
    "Sampler": "_sampler",
    "export": "_export",
    "prepare": "_prepare",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'ddpctl' has no attribute {name!r}")
        return getattr(import_module(f"ddpctl.{_HOMES[name]}"), name)
