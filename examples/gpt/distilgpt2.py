"""Writes distilbert/distilgpt2 and its tokens into out/, beside this file."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import ddpctl
from small_gpt import OUT, read_text

NAME, CONTEXT = "distilbert/distilgpt2", 128


def load(**settings: float) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(NAME, use_cache=False, **settings)


def write(model: torch.nn.Module, text: bytes, folder: Path) -> None:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(NAME)
    tokens = tokenizer.encode(text.decode(errors="replace"), verbose=False)
    folder.mkdir(exist_ok=True)
    np.array(tokens, np.uint16).tofile(folder / "tokens.bin")
    example = {"input_ids": torch.zeros(2, CONTEXT, dtype=torch.long)}
    ddpctl.export(model, example, folder / "distilgpt2.onnx")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, nargs="*", help="default: Debian's fortunes")
    write(load(), read_text(parser.parse_args().text), OUT)


if __name__ == "__main__":
    main()
