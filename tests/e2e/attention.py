"""Attention in the many ways that people write it."""

import math

import torch
import transformers
from torch import nn
from torch.nn import functional

from architectures import Logits
from reference import export_with, write_job
from small_gpt import SmallGpt

SAMPLES, LENGTH, HEADS, CLASSES = 7, 10, 2, 5
LONG = 107  # Three blocks of queries, and no whole number of vectors.
SGD = {"lr": 0.01}
SPEC = {"optimizer": SGD, "global_batch": SAMPLES, "micro_batch": 3, "steps": 1}


class Layer(nn.Module):
    """One packed projection, `attend` on its heads, and a score for each position."""

    def __init__(self, attend, size=8, length=LENGTH):
        super().__init__()
        self.attend, self.size, self.length = attend, size, length
        self.project = nn.Linear(6, 3 * HEADS * size)
        self.merge = nn.Linear(HEADS * size, CLASSES)
        nn.init.normal_(self.project.weight, std=0.5)  # So that the shares are far from equal.

    def forward(self, x):
        parts = self.project(x).split(HEADS * self.size, dim=2)
        q, k, v = (part.view(-1, self.length, HEADS, self.size).transpose(1, 2) for part in parts)
        return self.merge(self.attend(q, k, v).transpose(1, 2).flatten(2))


def layer(attend, size=8, length=LENGTH):
    labels = torch.randint(0, CLASSES, (SAMPLES, length))
    return Layer(attend, size, length), [torch.randn(SAMPLES, length, 6)], labels


def sdpa(**options):
    return lambda q, k, v: functional.scaled_dot_product_attention(q, k, v, **options)


def by_hand(change, axis=-1):
    return lambda q, k, v: change(q @ k.transpose(2, 3) / math.sqrt(8)).softmax(axis) @ v


def later(diagonal=1):
    return torch.ones(LENGTH, LENGTH).triu(diagonal).bool()


def hide(mask, value=-math.inf):
    return by_hand(lambda scores: scores.masked_fill(mask, value))


def but_one(mask):
    mask[..., -1, 3] = True
    return mask


def reuses_shares(q, k, v):
    shares = (q @ k.transpose(2, 3) / 3).softmax(-1)
    return shares @ v + shares[..., :8]


def reuses_scores(q, k, v):
    scores = q @ k.transpose(2, 3) / 3
    return scores.softmax(-1) @ v + scores[..., :8] / 9


# What needs no mask but the causal one.
PLAIN = {
    "plain": sdpa(),
    "causal": sdpa(is_causal=True),
    "own_scale": sdpa(scale=0.2),
    "boolean_mask": sdpa(attn_mask=~later()),
    "filled": hide(later()),
    "added": by_hand(lambda scores: scores + later() * torch.finfo().min),
    "scaled_after_the_mask": by_hand(lambda scores: scores.masked_fill(later(), -math.inf) * 0.5),
    "other_order": lambda q, k, v: sdpa(is_causal=True)(v, q, k),
    "keys_as_values": lambda q, k, v: sdpa()(q, k, k) + v,
    "scaled_values": lambda q, k, v: sdpa()(q, k, v * 2),
    "fewer_keys": lambda q, k, v: sdpa()(q, k[:, :, 3:], v[:, :, :-3]),
    "one_head_of_keys": lambda q, k, v: sdpa()(q, k[:, :1].expand_as(q), v),
    "grouped_heads": lambda q, k, v: sdpa(is_causal=True)(
        q, *(x[:, 1:].repeat_interleave(HEADS, 1) for x in (k, v))
    ),
    "three_axes": lambda *qkv: sdpa()(*(x.flatten(0, 1) for x in qkv)).view(-1, HEADS, LENGTH, 8),
}
OTHERS = {
    "sees_one_ahead": hide(later(2)),
    "sees_only_ahead": hide(later().T),
    "window": hide(later() | later(4).T),
    "one_more_hidden": hide(but_one(later())),
    "one_head_differs": hide(torch.stack([later(), but_one(later())])),
    "filled_with_zero": hide(later(), 0.0),
    "weak_mask": by_hand(lambda scores: scores + later() * -2.0),
    "mask_scaled_away": by_hand(lambda scores: (scores * 1e9 + later() * -2e9) * 1e-9),
    "negative_scale": by_hand(lambda scores: scores * -1),
    "capped": by_hand(torch.tanh),
    "over_the_queries": by_hand(lambda scores: scores, -2),
    "causal_with_fewer_keys": lambda q, k, v: sdpa(is_causal=True)(q, k[:, :, 3:], v[:, :, 3:]),
    "reuses_shares": reuses_shares,
    "reuses_scores": reuses_scores,
}


class Padded(Layer):
    """`attend` also gets the keys that each sample has."""

    def __init__(self, attend):
        super().__init__(lambda *qkv: attend(*qkv, self.real), length=LONG)

    def forward(self, x, real):
        self.real = real[:, None, None] != 0
        return super().forward(x)


def causal_and(real):
    return real & torch.ones(LONG, LONG).tril().bool()


PADDED = {
    "boolean": lambda q, k, v, real: sdpa(attn_mask=causal_and(real))(q, k, v),
    "filled": lambda q, k, v, real: by_hand(lambda s: s.masked_fill(~real, -1e9))(q, k, v),
    "added": lambda q, k, v, real: by_hand(lambda s: s + ~real * -9.0)(q, k, v),
    "after": lambda q, k, v, real: (q @ k.mT / 3).softmax(-1) * real @ v,
}


def padded(name):
    """Some rows are hidden whole, which each way of masking treats differently."""
    real = (torch.rand(SAMPLES, LONG) < 0.7).long()
    real[2] = 0
    inputs = [torch.randn(SAMPLES, LONG, 6), real]
    return Padded(PADDED[name]), inputs, torch.randint(CLASSES, (SAMPLES, LONG))


DROPPED = {
    "by_hand": lambda q, k, v: functional.dropout((q @ k.mT / 3).softmax(-1), 0.3) @ v,
    "causal": sdpa(is_causal=True, dropout_p=0.3),
}


def tokens_for(model, length=LENGTH):
    tokens = torch.randint(0, 53, (SAMPLES, length))
    return model, [tokens], tokens.roll(-1, 1)


class Unpadded(Logits):
    def forward(self, input_ids):
        return self.inner(input_ids=input_ids).logits


def small_gpt():
    return tokens_for(SmallGpt(context=LENGTH, width=32, layers=2))


def gpt2(implementation="sdpa"):
    config = transformers.GPT2Config(
        vocab_size=53,
        n_positions=16,
        n_embd=16,
        n_layer=2,
        n_head=HEADS,
        use_cache=False,
        initializer_range=0.2,
        attn_implementation=implementation,
        **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0),
        **dict.fromkeys(("bos_token_id", "eos_token_id"), 0),
    )
    return tokens_for(Unpadded(transformers.GPT2LMHeadModel(config)))


def llama():
    config = transformers.LlamaConfig(
        vocab_size=53,
        hidden_size=32,
        intermediate_size=24,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        use_cache=False,
        initializer_range=0.2,
    )
    return tokens_for(Unpadded(transformers.LlamaForCausalLM(config)))


def encoder():
    """torch.nn's attention, as torchvision's ViT uses it. It puts the positions first."""
    model = nn.TransformerEncoderLayer(16, HEADS, 24, 0.0, "gelu", batch_first=True)
    return model, [torch.randn(SAMPLES, LENGTH, 16)], torch.randint(0, 16, (SAMPLES, LENGTH))


MODELS = {
    "small_gpt": small_gpt,
    "gpt2": gpt2,
    "gpt2_eager": lambda: gpt2("eager"),
    "llama": llama,
    "encoder": encoder,
}


def job_for(folder, model, inputs, labels, exporter="old", **spec):
    export_with(exporter, model, inputs, folder / "model.onnx")
    return write_job(folder, inputs, labels, **SPEC, **spec)
