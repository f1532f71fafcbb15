"""A LoRA fine-tune of distilgpt2 with TRL. Usage: sft_lora.py FOLDER BATCH DROPOUT"""

import sys

import datasets
import peft
import transformers
import trl

folder, batch, dropout = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])
NAME = "distilbert/distilgpt2"
transformers.set_seed(0)
drops = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
model = transformers.AutoModelForCausalLM.from_pretrained(NAME, **drops)
lines = [f"{n} times {n % 7} is {n * (n % 7)}{', I think' * (n % 3)}." for n in range(50)]
data = datasets.Dataset.from_dict({"text": lines})
settings = trl.SFTConfig(
    folder,
    per_device_train_batch_size=batch,
    per_device_eval_batch_size=2,
    max_steps=20,
    optim="sgd",
    learning_rate=0.05,
    logging_steps=10,
    save_strategy="no",
    bf16=False,
    use_cpu=True,
)
trainer = trl.SFTTrainer(
    model,
    settings,
    train_dataset=data,
    eval_dataset=data.select(range(5)),
    peft_config=peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=dropout, fan_in_fan_out=True),
)
trainer.train()
trainer.evaluate()
trainer.save_model()
trainer.save_state()
