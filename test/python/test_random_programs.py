"""Seeded random programs exercise fusion, indexing, stages and recomputation in ways that no model does.

QUIPC_RANDOM_PROGRAMS sets how many run, or their seeds as FIRST:END.
"""

import math
import os
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import quipc
from quipc._engine.compiler import run_compiler

SIZES = (1, 2, 3, 4, 5, 8, 12, 16, 33, 64)
MOST_ELEMENTS = 40_000
SEEDS = range(*map(int, os.environ.get("QUIPC_RANDOM_PROGRAMS", "6").split(":")))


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


def scale_in_place(x, dim, start):
    x = x.clone()
    x.narrow(dim, start, x.shape[dim] - start).mul_(0.5)
    return x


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
        lambda: x.flip(dims),
        lambda: x.roll(start, dim),
        lambda: F.pad(x, (rng.randrange(3), rng.randrange(3)), value=0.5),
        lambda: F.layer_norm(x, x.shape[dim:], eps=0.5),
        lambda: torch.cat(x.split(start + 1, dim)[::-1][:3], dim),
        lambda: scale_in_place(x, dim, start),
        lambda: x @ fit(other, torch.empty(x.shape[-1], 8), rng).expand(x.shape[-1], 8) / x.shape[-1],
    ]
    return rng.choice(ops)()


class Block(nn.Module):
    """Reads any value so far, so values skip stages, and may share a weight with an earlier block."""

    def __init__(self, rng, earlier, ops):
        super().__init__()
        self.seed, self.ops = rng.random(), ops
        self.weight = nn.Parameter(torch.randn(rng.choices(SIZES, k=rng.randint(1, 3)), dtype=torch.float64))
        self.weight.requires_grad_(not earlier or rng.random() < 0.8)
        self.shared = rng.choice(earlier).weight if earlier and rng.random() < 0.5 else None

    def forward(self, stream, values, loss):
        rng = random.Random(self.seed)
        weights = [weight for weight in (self.weight, self.shared) if weight is not None]
        # A stage can start where a weight meets the batch.
        stream = stream * (1 + fit(self.weight, stream, rng).tanh() / 2)
        values = [*values, *weights, stream]
        for _ in range(self.ops):
            result = apply_random_op(rng.choice(values[-5:]), rng.choice(values), rng)
            if result.numel() <= MOST_ELEMENTS and result.dim() <= 5:
                values.append(result)
        loss = loss + sum(value.sin().mean() for value in [*weights, *values[-3::2]])
        return stream + fit(values[-1], stream, rng).sin(), values, loss


class RandomProgram(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.blocks = nn.ModuleList()
        for _ in range(4):
            self.blocks.append(Block(rng, list(self.blocks), rng.randint(3, 10)))

    def forward(self, batch):
        stream, values, loss = batch, [batch], 0
        for block in self.blocks:
            stream, values, loss = block(stream, values, loss)
        return loss + stream.cos().mean()


def choose_options(rng, seed, device, model):
    """Six seeds in a row meet each number of stages, with and without a budget."""
    stages = (1, 2, rng.randint(3, 4))[seed % 3]
    starts = [0, *sorted(rng.sample(range(1, 4), stages - 1))]
    placement = {f"blocks.{block}": stage for stage, block in enumerate(starts)}
    # The partitioner does not cut at a frozen vector.
    has_few_cuts = sum(block.weight.requires_grad for block in model.blocks) < stages
    return {
        "devices": [device] * stages,
        "placement": placement if stages > 1 and (rng.random() < 0.5 or has_few_cuts) else None,
        "micro_batches": rng.choice((1, 1, 2, 3)),
    }


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.usefixtures("buffers_alone")
def test_a_random_program_matches_pytorch(device, seed):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    model = RandomProgram(rng).to(device)
    options = choose_options(rng, seed, device, model)
    batch = torch.randn(options["micro_batches"] * rng.choice(SIZES), 16, dtype=torch.float64, device=device)
    trainable = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    loss = sum(map(model, batch.chunk(options["micro_batches"])))
    expected = dict(zip(trainable, torch.autograd.grad(loss, list(trainable.values())), strict=True))
    updated = {name: weight.detach() - 0.5 * expected[name] for name, weight in trainable.items()}

    def compile_step(budget):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        settings = {"precision": "fp32", "accumulate": "sum", "memory_budget": budget}
        settings["host_budget"] = ("1GiB", 0, 4096, 0)[seed // 2 % 4]
        return quipc.compile(model, nn.Module.__call__, batch, optimizer, **settings, **options)

    budget = None
    if seed % 2:
        with pytest.raises(quipc.MemoryBudgetError) as refusal:
            compile_step(1)
        budget = int(refusal.value.least_bytes * rng.choice((1, 1, 1.02, 1.1)))
    trainer = compile_step(budget)
    assert all(plan.total_bytes <= (budget or math.inf) for plan in trainer.plan.devices)
    torch.testing.assert_close(trainer.gradients(batch), expected, rtol=1e-9, atol=1e-11)
    assert trainer.step(batch).loss == pytest.approx(loss.item(), rel=1e-10)
    torch.testing.assert_close(trainable, updated, rtol=1e-9, atol=1e-11)


def test_a_random_program_on_a_split_batch_is_right_or_refused():
    def program(seed):
        def loss_fn(weights, x):
            rng, x = random.Random(seed), x * weights[0]
            for _ in range(3):
                x = apply_random_op(x, weights[0], rng)
            return x.sin().mean() + x.cos().sum() / 7

        return loss_fn

    compiled = 0
    for seed in SEEDS:
        torch.manual_seed(seed)
        weights, loss_fn = nn.ParameterList([torch.randn(3, 4, dtype=torch.float64)]), program(seed)
        batch, optimizer = torch.randn(12, 3, 4, dtype=torch.float64), torch.optim.SGD(weights.parameters())
        try:
            trainer = quipc.compile(weights, loss_fn, batch, optimizer, devices=["cpu"], micro_batches=2 + seed % 3)
            for rows in (batch, batch[: 7 + seed % 4]):
                (expected,) = torch.autograd.grad(loss_fn(weights, rows), weights[0])
                torch.testing.assert_close(trainer.gradients(rows)["0"], expected, rtol=1e-9, atol=1e-11)
                compiled += 1
        except quipc.Error as error:
            if "cannot give the unsplit batch's result" not in str(error):
                raise
    assert compiled


@pytest.mark.parametrize("seed", [37, 71, 141, *SEEDS[::3]])
def test_a_random_program_compiles_for_a_gpu_without_one(seed, tmp_path):
    """The first seeds sum long columns of 8-byte numbers."""
    torch.manual_seed(seed)
    rng = random.Random(seed)
    model = RandomProgram(rng)
    choose_options(rng, seed, "cpu", model)
    batch = torch.randn(rng.choice(SIZES), 16, dtype=torch.float64)
    quipc.export(model, nn.Module.__call__, batch, tmp_path / "model.pt2", precision="fp32")
    artifact, _ = run_compiler(tmp_path / "model.pt2", ["--target=cuda", "--ptx=false"])
    assert b"-arch sm_90" in artifact
