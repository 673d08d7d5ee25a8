"""Every kind of fused attention, as models write it. The tests and `scripts/check-cards` both use these."""

import math
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

# Finite in bf16, and it absorbs any score.
PENALTY = -1e30


class Sizes(NamedTuple):
    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    size: int
    value_size: int


class Places:
    """Vectors that broadcast to [batch, heads, queries, keys]."""

    def __init__(self, layer, batch):
        _, heads, queries, _ = layer.query.shape
        keys, device = layer.key.shape[2], layer.key.device
        self.layer, self.batch, self.keys = layer, batch, keys
        self.query = torch.arange(queries, device=device)[:, None]
        self.key = torch.arange(keys, device=device)
        self.head = torch.arange(heads, device=device)[:, None, None]
        self.causal = self.key <= self.query
        self.cut = batch["cut"][:, None, None, None]

    def window(self, width):
        return self.causal & (self.key > self.query - width)

    def documents(self):
        numbers = self.batch["starts"].cumsum(1)
        return numbers[:, None, : len(self.query), None] == numbers[:, None, None, : self.keys]


def masked(build):
    def attend(at):
        layer = at.layer
        return F.scaled_dot_product_attention(layer.query, layer.key, layer.value, build(at), enable_gqa=True)

    return attend


def spelled(change, has_sink=False):
    def attend(at):
        query, key, value = at.layer.query, at.layer.key, at.layer.value
        key, value = (
            heads[:, :, None].expand(-1, -1, query.shape[1] // key.shape[1], -1, -1).flatten(1, 2)
            for heads in (key, value)
        )
        scores = change(query @ key.mT * query.shape[-1] ** -0.5, at).float()
        if not has_sink:
            return scores.softmax(-1).to(value.dtype) @ value
        scores = torch.cat([scores, at.layer.per_query.expand(*scores.shape[:-1], 1)], -1)
        weights = (scores - scores.max(-1, keepdim=True).values).softmax(-1)
        return weights[..., :-1].to(value.dtype) @ value

    return attend


def penalty(visible):
    return torch.where(visible, 0.0, PENALTY)


def cap(scores):
    return 2 * (scores / 2).tanh()


def alibi(at):
    return (at.key - at.query) * 2.0 ** (-2.0 - at.head)


# The first batch has its cut at the end, so that padding on the left masks it whole.
KINDS = {
    "causal": masked(lambda at: at.causal),
    "window": masked(lambda at: at.window(at.keys // 3)),
    "band": masked(lambda at: (at.key >= at.query - at.keys // 4) & (at.key <= at.query + 5)),
    "chunks": masked(lambda at: at.causal & (at.key // 50 == at.query // 50)),
    "documents": masked(lambda at: at.causal & at.documents()),
    "left padding": masked(lambda at: at.causal & (at.key >= at.cut)),
    "right padding": masked(lambda at: at.key < at.cut),
    "prefix": masked(lambda at: at.causal | (at.key < at.cut)),
    "first keys and window": masked(lambda at: at.window(at.keys // 8) | (at.causal & (at.key < 3))),
    "padded documents in a window": masked(lambda at: at.window(at.keys // 4) & at.documents() & (at.key >= at.cut)),
    "scattered": masked(lambda at: at.batch["scattered"]),
    "penalty from the batch": masked(lambda at: at.batch["penalties"]),
    "alibi": masked(lambda at: torch.where(at.causal, alibi(at), -math.inf)),
    "learned bias": masked(lambda at: at.layer.per_score + penalty(at.key < at.cut)),
    "cap": spelled(lambda scores, at: cap(scores) + penalty(at.window(at.keys // 2))),
    "capped padding": spelled(lambda scores, at: cap(scores) + penalty(at.documents() & (at.key >= at.cut))),
    "filled padding": spelled(lambda scores, at: scores.masked_fill(~at.causal | (at.key < at.cut), PENALTY)),
    "sink": spelled(lambda scores, at: scores + penalty(at.causal), has_sink=True),
    "sink and padding": spelled(lambda scores, at: scores + penalty(at.window(40) & (at.key >= at.cut)), has_sink=True),
    "learned temperature": spelled(lambda scores, at: scores * at.layer.per_head + at.layer.per_score),
}


LARGE = [
    Sizes(3, 8, 2, 1100, 1100, 64, 64),
    Sizes(2, 4, 4, 515, 700, 128, 128),
    Sizes(3, 4, 1, 777, 777, 256, 256),
    Sizes(3, 3, 3, 333, 333, 192, 128),
    Sizes(2, 2, 1, 301, 301, 512, 512),
    Sizes(24, 12, 12, 131, 259, 40, 72),
]


def spread(shift=0):
    """Each of those sizes with some of the kinds."""
    return [(list(KINDS)[(number + shift) % len(LARGE) :: len(LARGE)], sizes) for number, sizes in enumerate(LARGE)]


class Layer(nn.Module):
    def __init__(self, kind, sizes):
        super().__init__()
        batch, heads, key_heads, queries, keys, size, value_size = sizes
        self.query = nn.Parameter(torch.randn(batch, heads, queries, size))
        self.key = nn.Parameter(torch.randn(batch, key_heads, keys, size))
        self.value = nn.Parameter(torch.randn(batch, key_heads, keys, value_size))
        if "sink" in kind:  # with one for each head, two errors would be too few numbers to compare
            self.per_query = nn.Parameter(torch.rand(heads, queries, 1) + 0.5)
        if "temperature" in kind:
            self.per_head = nn.Parameter(torch.rand(heads, 1, 1) + 0.5)
        if "learned" in kind:
            self.per_score = nn.Parameter(torch.randn(heads, queries, keys))


def loss_fn(model, batch):
    outputs = (KINDS[kind](Places(layer, batch)) for kind, layer in model.items())
    return sum((output * batch["weights"]).sum() for output in outputs)


def make_batch(sizes):
    batch, heads, _, queries, keys, _, value_size = sizes
    longest = max(queries, keys)
    cut = torch.cat([torch.tensor([keys]), torch.randint(1, keys // 2, (batch - 1,))])
    return {
        "weights": torch.randn(batch, heads, queries, value_size) / 512,  # fp16's first loss scale must not overflow
        "cut": cut,
        "starts": (torch.rand(batch, longest) < 4 / longest).long(),
        "scattered": torch.rand(1, heads, queries, keys) < 0.6,
        "penalties": penalty(torch.arange(keys) >= cut[:, None, None, None]),
    }


def build(kinds, sizes):
    return nn.ModuleDict({kind: Layer(kind, sizes) for kind in kinds}), loss_fn, make_batch(sizes)
