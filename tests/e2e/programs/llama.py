"""A small Llama, with much of what makes sharding hard. It is slow while the file PACE exists."""

import argparse
import os
import time
from pathlib import Path

import accelerate
import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

import ddpctl

parser = argparse.ArgumentParser()
parser.add_argument("--shard")
parser.add_argument("--steps", type=int, default=12)
parser.add_argument("--init")
parser.add_argument("--save")
parser.add_argument("--output")
options = parser.parse_args()


def build():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "vocab_size": 40}
    config = LlamaConfig(
        num_hidden_layers=4, num_attention_heads=2, tie_word_embeddings=True, **sizes
    )
    config.attention_dropout, config.use_cache = 0.1, False
    return LlamaForCausalLM(config)


torch.manual_seed(0)
if options.init:
    with accelerate.init_empty_weights():
        model = build()
    model.tie_weights()
else:
    model = build()
    if options.steps == 0:
        model.save_pretrained(options.save)
        raise SystemExit
layers = model.model.layers
layers[0].mlp.requires_grad_(False)
layers[1].input_layernorm.requires_grad_(False)
model.activation_checkpointing_enable({"use_reentrant": False})
layers[2].gradient_checkpointing = False
model.register_buffer("mean_loss", torch.zeros(()))
temperature = nn.Parameter(torch.ones(()))

matrices = list(layers[3].mlp.parameters())
rest = [each for each in model.parameters() if all(each is not other for other in matrices)]
optimizers = [torch.optim.AdamW([*rest, temperature], 0.01), torch.optim.Adafactor(matrices)]
scheduler = torch.optim.lr_scheduler.StepLR(optimizers[0], 3, 0.9)
scaler = torch.amp.GradScaler("cpu", growth_interval=2)
tokens = torch.randint(40, (50, 9), generator=torch.Generator().manual_seed(1))
job = ddpctl.Job(
    model,
    optimizers,
    tokens,
    global_batch=14,
    micro_batch=2,
    shard=options.shard,
    init=options.init,
    output=options.output,
)


def loss_of(batch):
    with torch.autocast("cpu"):
        loss = model(batch, labels=batch).loss
        if batch[0, 0] % 3 == 0:  # So the ranks need other blocks, in another order.
            loss = loss + layers[3].mlp(model.model.embed_tokens(batch)).float().square().mean()
    if model.training:
        model.mean_loss.lerp_(loss.detach(), 0.1)
    return loss * temperature


for batch in job.steps(options.steps):
    job.backward(loss_of, batch, scaler=scaler)
    if job.step % 2 == 0:
        for each in optimizers:
            scaler.unscale_(each)
        job.log(norm=nn.utils.clip_grad_norm_(model.parameters(), 0.5))
        for each in optimizers:
            scaler.step(each)
        scaler.update()
        scheduler.step()
        model.zero_grad(set_to_none=job.step % 4 == 0)
        with torch.no_grad():
            model.model.norm.weight.clamp_(max=1.01)
            model.lm_head.weight[0] -= layers[0].self_attn.q_proj.weight.mean()
    if Path(os.environ.get("PACE", "none")).exists():
        time.sleep(float(os.environ.get("PACE_SECONDS", "0.2")))
print("digest", job.digest(), job.evaluate(loss_of, tokens[:9]))
if options.save:
    job.save(model.state_dict(), options.save)
