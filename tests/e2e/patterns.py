"""Everyday patterns of PyTorch models, as blocks that compose.

A block maps hidden vectors [batch, LENGTH, WIDTH] and tokens [batch, LENGTH] to such vectors.
"""

import random

import torch
from torch import nn
from torch.nn import functional as f

LENGTH, WIDTH, VOCABULARY, CLASSES = 4, 6, 7, 3


class Block(nn.Module):
    def __init__(self, function, buffers=None, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)
        for name, buffer in (buffers or {}).items():
            self.register_buffer(name, buffer)

    def forward(self, *inputs):
        return self.function(self, *inputs)


class Stack(nn.Module):
    """With `side_by_side`, no block's rounding reaches another."""

    def __init__(self, blocks, side_by_side=False):
        super().__init__()
        self.entries = nn.ModuleDict({name: linear() for name in blocks})
        self.blocks, self.side_by_side = nn.ModuleDict(blocks), side_by_side
        self.head = nn.Linear(LENGTH * WIDTH, CLASSES)

    def forward(self, x, ids):
        total = x
        for name, block in self.blocks.items():
            entry = self.entries[name](x if self.side_by_side else total)
            total = total + block(entry, ids).tanh() / len(self.blocks) ** 0.5
        return self.head(total.flatten(1))


def samples(count):
    tokens = torch.randint(VOCABULARY, (count, LENGTH))
    tokens[1] = 0  # All padding.
    return [torch.randn(count, LENGTH, WIDTH), tokens], torch.randint(CLASSES, (count,))


def linear():
    return nn.Linear(WIDTH, WIDTH)


def weight(*shape):
    return nn.Parameter(torch.randn(shape))


def plain(function):
    return lambda: Block(lambda _, h, ids: function(h, ids))


def on_hidden(function):
    return plain(lambda h, _: function(h))


def with_linear(function):
    return lambda: Block(lambda s, h, _: function(s.inner, h), inner=linear())


def looked_up(rows_of):
    return lambda: Block(lambda s, h, ids: h * s.table(rows_of(ids)), table=nn.Embedding(97, WIDTH))


def bag(mode, **options):
    return lambda: Block(
        lambda s, h, ids: h * s.bag(ids)[:, None],
        bag=nn.EmbeddingBag(VOCABULARY, WIDTH, mode=mode, **options),
    )


def recurrent(kind, width=WIDTH, **options):
    return lambda: Block(
        lambda s, h, _: s.layer(h)[0], layer=kind(WIDTH, width, batch_first=True, **options)
    )


def resized(size, **how):
    def function(h):
        large = f.interpolate(f.interpolate(h[:, None], (14, 14), mode="bilinear"), size, **how)
        weighted = (
            large
            * torch.arange(large.shape[-1]).cos()
            * torch.arange(large.shape[-2])[:, None].sin()
        )
        return h * weighted.mean((2, 3))[..., None] * 30

    return on_hidden(function)


def sampled(**how):
    def function(inner, h):
        grid = inner(h).unflatten(2, (3, 2))
        return f.grid_sample(h.unflatten(1, (2, 2)), grid * 1.5, **how).transpose(1, 2).flatten(2)

    return with_linear(function)


def scattered(reduce):
    def function(h, ids):
        places = (ids[..., None] % LENGTH).expand_as(h)
        return h.scatter_reduce(1, places, h.flip(2) * (ids[..., None] > 0), reduce)

    return plain(function)


def without_gradient(inner, h):
    with torch.no_grad():
        target = inner(h)
    return h * target


def assigned(h, ids):
    h = h.clone()
    h[:, :2] = 0
    h[:, 3, 1:4] = h[:, 2, :3] * 2
    h[torch.arange(len(h)), ids[:, 0] % LENGTH] += 1
    return h


def experts(inner, h):
    shares, chosen = inner(h).topk(2, -1)
    return h * torch.zeros_like(h).scatter(2, chosen, shares.softmax(-1))


def attention(additive):
    def function(h, ids):
        mask = (ids > 0)[:, None]
        if additive:
            mask = torch.zeros(mask.shape).masked_fill(~mask, -torch.inf)
        return f.scaled_dot_product_attention(h, h.flip(2), h, mask)

    return plain(function)


def pair(s, h, _):
    return (s.norm(h.transpose(1, 2)) * s.norm(h.transpose(1, 2).square())).transpose(1, 2)


def fixed_norm():
    norm = nn.BatchNorm1d(LENGTH).eval()
    norm.running_mean.normal_()
    return Block(lambda s, h, _: s.dropout(s.norm(h)), norm=norm, dropout=nn.Dropout().eval())


FAITHFUL = {
    "sliced": lambda: Block(lambda s, h, _: h + s.places[:, :LENGTH], places=weight(1, LENGTH, 1)),
    "cloned": lambda: Block(lambda s, h, _: h * s.gain.clone(), gain=weight(WIDTH)),
    "in_double": on_hidden(lambda h: h.double().softmax(-1).float()),
    "detach": on_hidden(lambda h: h * h.detach() + h.data),
    "straight_through": on_hidden(lambda h: h + (h.sign() - h).detach()),
    "no_grad": with_linear(without_gradient),
    "padding_idx": lambda: Block(
        lambda s, h, ids: h * (1 + s.table(ids)), table=nn.Embedding(VOCABULARY, WIDTH, 0)
    ),
    "norm_twice": lambda: Block(pair, norm=nn.BatchNorm1d(WIDTH, momentum=0.4)),
    "norm_in_eval": fixed_norm,
    "constants": lambda: Block(
        lambda s, h, _: h[..., s.order] * s.keep + s.code,
        {
            "code": torch.randn(WIDTH),
            "order": torch.randperm(WIDTH),
            "keep": torch.arange(WIDTH) > 0,
            "spare": torch.ones(3).half(),
        },
    ),
    "unused": lambda: Block(lambda s, h, _: h, spare=linear()),
    "mode": lambda: Block(lambda s, h, _: h * 2 if s.training else s.inner(h), inner=linear()),
    "norm_of_zero": plain(lambda h, ids: f.normalize(h * (ids > 1)[..., None], dim=2)),
    "other_norms": plain(
        lambda h, ids: h * (z := h * (ids > 1)[..., None]).norm(3, 2, True) + z.std(2, keepdim=True)
    ),
    "power_of_zero": lambda: Block(
        lambda s, h, _: h.relu() ** (2 + s.power.abs()), power=weight(1)
    ),
    "logsigmoid": on_hidden(lambda h: f.logsigmoid(h * 300) / 300),
    "masked_row": attention(additive=False),
    "added_mask": attention(additive=True),
    "ties": on_hidden(
        lambda h: h * (t := h + (h.sign() - h).detach()).amax(2, True) + t.max(1, True)[0]
    ),
    "corners": resized(None, scale_factor=0.9, mode="bilinear", align_corners=True),
    "nearest": resized((18, 22)),
    "nearest_exact": resized((9, 31), mode="nearest-exact"),
    "hash": looked_up(lambda ids: ((ids + 2**40) * 6364136223846793005 >> 7 ^ ids.cumsum(1)) % 97),
    "int32": looked_up(lambda ids: ((ids.int() + 3) * 1103515245 // 65536).long() % 97),
    "wide_sum": looked_up(
        lambda ids: (w := (ids << 45) + ids).sum(1, True) % 89 + (w == w.amax(1, True))
    ),
    "assigned": plain(assigned),
    "experts": with_linear(experts),
    "sort": on_hidden(lambda h: h.sort(1, descending=True)[0]),
    "one_hot": plain(lambda h, ids: h * f.one_hot(ids % WIDTH, WIDTH)),
    "index_add": plain(lambda h, ids: h.index_add(1, torch.tensor([0, 0, 2]), h[:, :3].square())),
    **{f"scatter_{name}": scattered(name) for name in ("sum", "prod", "amax")},
    "einsum": lambda: Block(
        lambda s, h, _: (
            torch.einsum("...i,oij,...j->...o", h, s.tensor / 6, h)
            * torch.einsum("bii->b", h[..., :LENGTH])[:, None, None]
        ),
        tensor=weight(WIDTH, WIDTH, WIDTH),
    ),
    "lstm": recurrent(nn.LSTM, WIDTH // 2, num_layers=2, bidirectional=True),
    "gru": recurrent(nn.GRU),
    "rnn": recurrent(nn.RNN, bias=False),
    "grid": sampled(align_corners=False),
    "grid_border": sampled(align_corners=True, padding_mode="border"),
    "grid_cubic": sampled(align_corners=False, mode="bicubic", padding_mode="reflection"),
    "bag_mean": bag("mean", padding_idx=0),
    "bag_max": bag("max"),
}


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.view_as(x)

    @staticmethod
    def backward(_, gradient):
        return -gradient


def averaged(s, h, _):
    if s.training:
        s.centre.lerp_(h.detach().mean((0, 1)), 0.5)
    return h - s.centre


def counting(s, h, _):
    s.calls = getattr(s, "calls", 0) + 1
    return h * min(s.calls / 10, 1)


def hooked(_, h, ids):
    if h.requires_grad and type(h) is torch.Tensor:
        h.register_hook(lambda gradient: gradient * 3)
    return h


# Each with what its refusal must say.
UNFAITHFUL = {
    "custom_backward": (on_hidden(Reversal.apply), "gradient of entries.*the backward of Reversal"),
    "written_buffer": (
        lambda: Block(averaged, {"centre": torch.zeros(WIDTH)}),
        "writes to blocks.written_buffer.centre",
    ),
    "hook": (lambda: Block(hooked), "gradient of entries.hook.*a hook"),
    "python_random": (
        on_hidden(lambda h: h * random.choice([1, 2])),
        r"blocks.python_random \(Block\).*numpy.random",
    ),
    "counter": (lambda: Block(counting), "blocks.counter.*from one call to the next"),
    "spectral_norm": (
        lambda: Block(
            lambda s, h, _: s.inner(h), inner=nn.utils.parametrizations.spectral_norm(linear())
        ),
        "writes to blocks.spectral_norm.inner",
    ),
    "branch": (
        on_hidden(lambda h: h if h.sum() > 0 else -h),
        r"blocks.branch \(Block\) at .*patterns.py:\d+: it chooses a branch",
    ),
    "unsupported": (
        on_hidden(torch.atan),
        r"blocks.unsupported \(Block\): unsupported operators: Atan",
    ),
    "untranslated": (
        on_hidden(lambda h: h.abs().lgamma()),
        r"blocks.untranslated \(Block\).*lgamma",
    ),
    "by_frequency": (
        lambda: Block(
            lambda s, h, ids: s.table(ids),
            table=nn.Embedding(VOCABULARY, WIDTH, scale_grad_by_freq=True),
        ),
        r"blocks.by_frequency.table \(Embedding\).*scale_grad_by_freq",
    ),
}


def in_training(function):
    return lambda: Block(lambda s, h, _: function(h) if s.training else h)


NOISY = {
    "attention_dropout": lambda: Block(
        lambda s, h, _: s.inner(h, h, h, need_weights=False)[0],
        inner=nn.MultiheadAttention(WIDTH, 2, 0.5, batch_first=True),
    ),
    "stochastic_depth": in_training(lambda h: h * (torch.rand(len(h), 1, 1) + 0.7).floor() / 0.7),
    "drop_path": in_training(lambda h: h * h.new_empty(len(h), 1, 1).bernoulli_(0.7)),
    "normal": in_training(lambda h: h + torch.randn_like(h)),
    "uniform": in_training(lambda h: h * torch.empty_like(h).uniform_(0.5, 2)),
    "randint": in_training(lambda h: h * torch.randint(1, 4, h.shape)),
    "gumbel": in_training(lambda h: f.gumbel_softmax(h, hard=True)),
    "lstm_dropout": recurrent(nn.LSTM, num_layers=2, dropout=0.4),
}
