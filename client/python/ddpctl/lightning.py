"""Importing this lets Lightning's Trainer take strategy="ddpctl", or `Strategy(world_size=8)`."""

import sys
from importlib import import_module
from importlib.util import find_spec

from ddpctl._alone import act_alone
from ddpctl._lightning_strategy import register

__all__ = ["Strategy"]

act_alone()
_is_standalone = "pytorch_lightning" in sys.modules or find_spec("lightning") is None
Strategy = register(import_module("pytorch_lightning" if _is_standalone else "lightning.pytorch"))
