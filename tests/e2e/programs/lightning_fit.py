"""An ordinary Lightning script."""

import argparse
import json
from pathlib import Path

import lightning
import torch
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from pace import keep_pace
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("--batch", type=int, default=2)
parser.add_argument("--dropout", type=float, default=0)
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--settings", type=json.loads, default={})
options = parser.parse_args()


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        hidden = nn.Linear(6, 12), nn.Tanh(), nn.Dropout(options.dropout)
        self.layers = nn.Sequential(*hidden, nn.Linear(12, 3))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.history = []

    def on_after_batch_transfer(self, batch, _):
        return batch[0].mul_(2), batch[1]

    def training_step(self, batch, index):
        scores = self.layers(batch[0])
        loss = nn.functional.cross_entropy(scores, batch[1]) * (1 + index / 10)
        self.accuracy(scores, batch[1])
        self.log("loss", loss, on_epoch=True)
        self.log("accuracy", self.accuracy, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("validation", nn.functional.cross_entropy(self.layers(batch[0]), batch[1]))

    def on_train_batch_end(self, *_):
        keep_pace()

    def on_train_epoch_end(self):
        metrics = self.trainer.callback_metrics
        if self.trainer.is_last_batch:
            self.history.append(
                [float(metrics[name]) for name in ("loss_epoch", "accuracy", "validation")]
            )

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.2, momentum=0.5)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)]


lightning.seed_everything(3)
model = Classifier()
train, validation = (TensorDataset(torch.randn(n, 6), torch.randint(3, (n,))) for n in (62, 9))
trainer = lightning.Trainer(
    accelerator="cpu",
    max_steps=options.steps,
    accumulate_grad_batches=2,
    gradient_clip_val=0.8,
    log_every_n_steps=1,
    logger=CSVLogger(options.folder, flush_logs_every_n_steps=1),
    callbacks=[ModelCheckpoint(monitor="validation")],
    **options.settings,
)
trainer.fit(model, DataLoader(train, options.batch, shuffle=True), DataLoader(validation, 4))
trainer.save_checkpoint(options.folder / "last.ckpt")
if trainer.is_global_zero:
    (options.folder / "history.json").write_text(json.dumps(model.history))
