"""Under `exact`, stops a script that trains in a way that nothing adapts. Each of its workers would
train alone."""

import os
import sys
from typing import Any, NoReturn

from ddpctl._core import Error

WAYS = (
    "--exact adapts Hugging Face's Trainer and Lightning's Trainer. For a script with DDP, "
    "Accelerate or FSDP, give --world-size without --exact. For a loop of your own, use ddpctl.Job."
)


def refuse_other_training(torch: Any) -> None:
    def refuse_group(*_: Any, **__: Any) -> NoReturn:
        raise Error(f"the script creates a process group, but {WAYS}")

    def check_step(*_: Any) -> None:
        commands = sys.modules.get("ddpctl._command")
        if "DDP_LINK" in os.environ and not (commands and commands.has_link()):
            raise Error(f"the script trains outside a Trainer, but {WAYS}")

    torch.distributed.init_process_group = refuse_group
    sys.modules["torch.optim.optimizer"].register_optimizer_step_pre_hook(check_step)
