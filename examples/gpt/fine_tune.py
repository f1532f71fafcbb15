"""Fine-tunes distilbert/distilgpt2 in PyTorch, with each rank holding only a part of it."""

import argparse
from pathlib import Path
from typing import Any

import accelerate
import huggingface_hub
import torch
import transformers

import ddpctl
from distilgpt2 import CONTEXT, NAME
from small_gpt import read_text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, nargs="*", help="default: Debian's fortunes")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--unsharded", action="store_true", help="to compare")
    options = parser.parse_args()
    shard = None if options.unsharded else "weights"

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(NAME)
    text = read_text(options.text).decode(errors="replace")
    tokens = [each for line in text.splitlines(True) for each in tokenizer.encode(line)]
    windows = torch.tensor(tokens).unfold(0, CONTEXT, CONTEXT)

    config = transformers.AutoConfig.from_pretrained(NAME, use_cache=False)
    with accelerate.init_empty_weights():  # The job reads each rank's share from the file.
        model: Any = transformers.GPT2LMHeadModel(config)
    model.tie_weights()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    weights = huggingface_hub.hf_hub_download(NAME, "model.safetensors")
    job = ddpctl.Job(model, optimizer, windows, global_batch=4, init=weights, shard=shard)

    for batch in job.steps(options.steps):
        optimizer.zero_grad()
        loss = job.backward(lambda ids: model(ids, labels=ids), batch)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        print(f"step {job.step}: loss {loss:.3f}")


if __name__ == "__main__":
    main()
