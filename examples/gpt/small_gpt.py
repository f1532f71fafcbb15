"""Writes the small GPT and its text into out/, beside this file."""

import argparse
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

import ddpctl

OUT = Path(__file__).parent / "out"
FORTUNES = Path("/usr/share/games/fortunes")
VOCABULARY, CONTEXT, WIDTH, HEADS, LAYERS = 256, 128, 256, 4, 4


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.project = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.merge = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = self.project(self.norm(x)).split(WIDTH, dim=2)
        q, k, v = (part.view(-1, CONTEXT, HEADS, WIDTH // HEADS).transpose(1, 2) for part in parts)
        heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.merge(heads.transpose(1, 2).flatten(2))
        return torch.add(x, self.mlp(x))


class SmallGpt(nn.Module):
    """Predicts the next byte."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH) / 50)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH))
        nn.init.normal_(self.tokens.weight, std=1 / 50)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return functional.linear(
            self.blocks(self.tokens(tokens) + self.positions), self.tokens.weight
        )


def read_text(paths: list[Path]) -> bytes:
    """Without paths, the quotations in Debian's fortunes package."""
    paths = paths or sorted(FORTUNES.glob("*.u8"))
    if not paths:
        raise SystemExit("give text files, or install Debian's fortunes package")
    return b"".join(path.read_bytes() for path in paths)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, nargs="*", help="default: Debian's fortunes")
    text = read_text(parser.parse_args().text)
    OUT.mkdir(exist_ok=True)
    (OUT / "text.bin").write_bytes(text)
    torch.manual_seed(0)
    ddpctl.export(SmallGpt(), torch.zeros(2, CONTEXT, dtype=torch.long), OUT / "small_gpt.onnx")


if __name__ == "__main__":
    main()
