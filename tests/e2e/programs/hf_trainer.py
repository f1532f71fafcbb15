"""An ordinary Trainer script."""

import argparse
import json
from pathlib import Path

import torch
import transformers
from pace import keep_pace

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("--batch", type=int, default=2)
parser.add_argument("--dropout", type=float, default=0)
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--settings", type=json.loads, default={})
options = parser.parse_args()

transformers.set_seed(3)
drops = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], options.dropout)
model = transformers.GPT2LMHeadModel(
    transformers.GPT2Config(vocab_size=30, n_embd=16, n_layer=2, n_head=2, **drops)
)
texts = [{"input_ids": torch.randint(1, 30, (3 + at % 7,))} for at in range(75)]


def collate(rows):
    ids = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    return {"input_ids": ids, "labels": ids.masked_fill(ids == 0, -100)}


def metrics_of(result):
    labels = result.label_ids[:, 1:]
    right = (result.predictions[:, :-1] == labels)[labels != -100]
    return {"accuracy": right.mean(), "rows": len(labels)}


class Shrink(transformers.TrainerCallback):
    """It changes the weights by something that it counts itself."""

    calls = 0

    def on_step_end(self, args, state, control, model, **_):
        self.calls += 1
        with torch.no_grad():
            model.transformer.ln_f.weight.mul_(1 - 0.001 * self.calls)
        keep_pace()


settings = {
    "per_device_train_batch_size": options.batch,
    "per_device_eval_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "max_steps": options.steps,
    "optim": "sgd",
    "learning_rate": 0.5,
    "lr_scheduler_type": "constant_with_warmup",
    "warmup_steps": 4,
    "max_grad_norm": 0.7,
    "logging_steps": 2,
    "eval_strategy": "steps",
    "eval_steps": 5,
    "save_steps": 5,
    "save_total_limit": 2,
    "load_best_model_at_end": True,
    "use_cpu": True,
    "disable_tqdm": False,
}
trainer = transformers.Trainer(
    model,
    transformers.TrainingArguments(options.folder, **settings | options.settings),
    data_collator=collate,
    train_dataset=texts[:62],
    eval_dataset=texts[62:],
    compute_metrics=metrics_of,
    preprocess_logits_for_metrics=lambda logits, _: logits.argmax(-1),
    callbacks=[Shrink(), transformers.EarlyStoppingCallback(9)],
)
trainer.train()
trainer.evaluate()
trainer.save_model()
trainer.save_state()
