"""A stock Lightning or Hugging Face script on two ranks, under torchrun or ddpctl run --exact."""

import argparse
import json
import os
import sys
import tempfile
import time
from typing import Any

import torch
from torch.utils.data import DataLoader, TensorDataset

from torch_script import SCRIPT_WORKS, WARM_UP_STEPS, loss_of
from works import Work

ends: list[float] = []  # Of the steps.


def with_lightning(work: Work, steps: int, device: str) -> torch.nn.Module:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model, self.optimizer = work.for_pytorch(device)

        def training_step(self, batch: Any) -> torch.Tensor:
            self.log("loss", loss := loss_of(self.model, batch))
            return loss

        def on_train_batch_end(self, *_: Any) -> None:
            ends.append(time.perf_counter())

        def configure_optimizers(self) -> Any:
            return self.optimizer

    trainer = lightning.Trainer(
        accelerator=device,
        devices=int(os.environ.get("WORLD_SIZE", "1")),
        max_steps=steps,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(Module(), DataLoader(TensorDataset(*work.data()), work.batch // 2, shuffle=True))
    return trainer.lightning_module


def with_transformers(work: Work, steps: int, device: str) -> torch.nn.Module:
    import transformers

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    class Trainer(transformers.Trainer):
        def compute_loss(self, model: Any, inputs: Any, *_: Any, **__: Any) -> torch.Tensor:
            return loss_of(model, [inputs["x"], inputs["y"]])

    model, optimizer = work.for_pytorch(device)
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=work.batch // 2,
            max_steps=steps,
            use_cpu=device == "cpu",
            ddp_find_unused_parameters=False,
            remove_unused_columns=False,
            save_strategy="no",
            disable_tqdm=True,
        )
        data: Any = [{"x": x, "y": y} for x, y in zip(*work.data(), strict=True)]
        Trainer(
            model, arguments, train_dataset=data, callbacks=[Clock()], optimizers=(optimizer, None)
        ).train()
    return model  # type: ignore[no-any-return]


def main() -> None:
    frameworks = {"lightning": with_lightning, "transformers": with_transformers}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", choices=frameworks)
    parser.add_argument("work", choices=SCRIPT_WORKS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int)
    options = parser.parse_args()
    work = SCRIPT_WORKS[options.work]
    steps = options.steps or work.steps
    if len(cores := sorted(os.sched_getaffinity(0))) == 2:
        os.sched_setaffinity(0, {cores[int(os.environ.get("RANK", "0"))]})
    torch.set_flush_denormal(True)
    model = frameworks[options.framework](work, WARM_UP_STEPS + steps, options.device)
    figures = {"samples_per_second": steps * work.batch / (ends[-1] - ends[WARM_UP_STEPS - 1])}
    figures["checksum"] = sum(
        float(each.detach().double().square().sum()) for each in model.parameters()
    )
    sys.stderr.write(f"figures {json.dumps(figures)}\n")


if __name__ == "__main__":
    main()
