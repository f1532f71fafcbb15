"""Less usual scripts, which ask for exactness themselves. Usage: by_hand.py KIND WORLD_SIZE FILE

With a world size of 0, it is the plain framework with twice the batch.
"""

import sys
import tempfile

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

kind, world_size, path = sys.argv[1], int(sys.argv[2]), sys.argv[3]
batch = 2 if world_size else 4
torch.manual_seed(0)
rows = torch.randint(2, 12, (22, 5))


class Stream(IterableDataset):
    def __iter__(self):
        return ({"input_ids": row, "labels": row.flip(0)} for row in rows)


def seq2seq():
    """A stream, a loss of its own, two calls of train, and generation."""
    import transformers

    base, more = transformers.Seq2SeqTrainer, {}
    if world_size:
        import ddpctl.transformers

        base, more = ddpctl.transformers.Seq2SeqTrainer, {"world_size": world_size}

    class Trainer(base):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            outputs = model(**inputs)
            loss = outputs.loss + outputs.logits.square().mean()
            return (loss, outputs) if return_outputs else loss

    sizes = {"vocab_size": 12, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, dropout_rate=0, decoder_start_token_id=0)
    model = transformers.T5ForConditionalGeneration(config)
    model.accepts_loss_kwargs = False
    arguments = transformers.Seq2SeqTrainingArguments(
        tempfile.mkdtemp(),
        per_device_train_batch_size=batch,
        per_device_eval_batch_size=3,
        max_steps=8,
        optim="sgd",
        learning_rate=0.1,
        save_strategy="no",
        predict_with_generate=True,
        generation_max_length=4,
        use_cpu=True,
    )
    trainer = Trainer(model, arguments, train_dataset=Stream(), **more)
    trainer.train()
    trainer.train()
    guesses = torch.tensor(trainer.predict(list(Stream())).predictions)
    return trainer.is_world_process_zero(), [dict(model.state_dict()), guesses]


def lightning():
    """A stream, a gradient scaler, a callback's average, and outputs for a hook."""
    import lightning
    from lightning.pytorch.callbacks import WeightAveraging
    from lightning.pytorch.plugins import MixedPrecision

    strategy, seen = "auto", []
    if world_size:
        import ddpctl.lightning as ours

        strategy = ours.Strategy(world_size=world_size)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(12, 12)

        def training_step(self, data):
            scores = self.table(data["input_ids"]).transpose(1, 2)
            return {
                "loss": nn.functional.cross_entropy(scores, data["labels"]),
                "x": data["labels"],
            }

        def on_train_batch_end(self, outputs, *_):
            seen.append(outputs["x"])

        def validation_step(self, _):
            seen.append(torch.tensor([[self.global_step] * 5]))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.5)

    scaler = torch.amp.GradScaler("cpu", growth_interval=3)
    trainer = lightning.Trainer(
        strategy=strategy,
        accelerator="cpu",
        max_epochs=3,
        accumulate_grad_batches=2,
        plugins=MixedPrecision("16-mixed", "cpu", scaler),
        callbacks=WeightAveraging(),
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(model := Module(), DataLoader(Stream(), batch), DataLoader([0]))
    return trainer.is_global_zero, [
        model.table.weight.detach(),
        torch.cat(seen),
        scaler.get_scale(),
    ]


is_main, result = globals()[kind]()
if is_main:
    torch.save(result, path)
