"""Seeded random programs exercise fusion, indexing and recomputation in ways that no model does.

QUIPC_RANDOM_PROGRAMS sets how many run.
"""

import math
import os
import random

import pytest
import torch
from torch import nn

import quipc

SIZES = (1, 2, 3, 4, 5, 8, 12, 16, 33, 64)
MOST_ELEMENTS = 40_000


def factorize(size, rng):
    shape = []
    for _ in range(rng.randint(0, 3)):
        shape.append(rng.choice([divisor for divisor in range(1, min(size, 70) + 1) if size % divisor == 0]))
        size //= shape[-1]
    shape.insert(rng.randint(0, len(shape)), size)
    return shape


def fit(other, like, rng):
    """Some of `other`'s elements, in a shape that broadcasts with `like`."""
    shape = [size if rng.random() < 0.8 else 1 for size in like.shape]
    count = math.prod(shape)
    return other.flatten().repeat(-(-count // other.numel()))[:count].reshape(shape)


def apply_random_op(x, other, rng):
    dim = rng.randrange(x.dim())
    size = x.shape[dim]
    dims = rng.sample(range(x.dim()), rng.randint(1, x.dim()))
    start = rng.randrange(size)
    ops = [
        lambda: x.reshape(factorize(x.numel(), rng)),
        lambda: x.permute(rng.sample(range(x.dim()), x.dim())),
        lambda: x[(slice(None),) * dim + (slice(start, None, rng.randint(1, 3)),)],
        lambda: x.unsqueeze(dim).expand(*x.shape[:dim], rng.choice(SIZES[:5]), *x.shape[dim:]),
        lambda: torch.cat([x.narrow(dim, start, size - start).sin(), x, fit(other, x, rng).expand_as(x)], dim),
        lambda: x.index_select(dim, torch.arange(size + 2, device=x.device) * 7 % size),
        lambda: x + fit(other, x, rng),
        lambda: x * fit(other, x, rng).tanh(),
        lambda: torch.where(fit(other, x, rng) > 0.123, x, x.cos()),
        lambda: x.tanh() * x.sigmoid(),
        lambda: x.mean(dims, keepdim=True),
        lambda: x - x.mean(dims, keepdim=True) * 0.5,
        lambda: x + x.logsumexp(dim, keepdim=True) * 0.1,
        lambda: x.softmax(dim) * x,
        lambda: x * (x.square().mean(-1, keepdim=True) + 1).rsqrt(),
        lambda: x.cumsum(dim) / size,
        lambda: x @ fit(other, torch.empty(x.shape[-1], 8), rng).expand(x.shape[-1], 8) / x.shape[-1],
    ]
    return rng.choice(ops)()


class RandomProgram(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.seed, rng = seed, random.Random(seed)
        shapes = [rng.choices(SIZES, k=rng.randint(1, 3)) for _ in range(4)]
        self.weights = nn.ParameterList(torch.randn(shape, dtype=torch.float64) for shape in shapes)

    def forward(self, batch):
        rng = random.Random(self.seed)
        values = [*self.weights, batch]
        for _ in range(30):
            result = apply_random_op(rng.choice(values[-5:]), rng.choice(values), rng)
            if result.numel() <= MOST_ELEMENTS and result.dim() <= 5:
                values.append(result)
        return sum(value.sin().mean() for value in [*self.weights, *values[5::4], *values[-3:]])


@pytest.mark.parametrize("seed", range(int(os.environ.get("QUIPC_RANDOM_PROGRAMS", "4"))))
def test_a_random_program_matches_pytorch(device, seed):
    torch.manual_seed(seed)
    model, batch = RandomProgram(seed).to(device), torch.randn(12, 16, dtype=torch.float64, device=device)
    loss = model(batch)
    expected = torch.autograd.grad(loss, list(model.parameters()))

    def compile_step(budget):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
        return quipc.compile(
            model, nn.Module.__call__, batch, optimizer, precision="fp32", devices=[device], memory_budget=budget
        )

    budget = None
    if seed % 2:
        with pytest.raises(quipc.MemoryBudgetError) as refusal:
            compile_step(1)
        budget = refusal.value.least_bytes
    trainer = compile_step(budget)
    torch.testing.assert_close(list(trainer.gradients(batch).values()), list(expected), rtol=1e-9, atol=1e-11)
    assert trainer.step(batch).loss == pytest.approx(loss.item(), rel=1e-10)
