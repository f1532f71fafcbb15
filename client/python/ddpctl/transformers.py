"""Hugging Face's Trainer as `ddpctl run --exact` makes it, for a script that asks for it itself."""

from typing import Any

import transformers
import transformers.training_args

from ddpctl._alone import act_alone
from ddpctl._hf_process import adapt_arguments
from ddpctl._hf_trainer import adapt

__all__ = ["Seq2SeqTrainer", "Trainer"]

act_alone()
adapt_arguments(transformers.training_args)


class _Exact:
    def __init__(self, *arguments: Any, world_size: int | None = None, **named: Any) -> None:
        super().__init__(*arguments, **named)
        adapt(self, world_size)


class Trainer(_Exact, transformers.Trainer):
    """It also takes `world_size`: how many devices the batch size was written for."""


class Seq2SeqTrainer(_Exact, transformers.Seq2SeqTrainer):
    """It also takes `world_size`, as `Trainer` does."""
