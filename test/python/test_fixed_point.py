"""On sm_90, large products with E8P12 weights run in whole numbers. Every row must be as exact as it is in bf16."""

import math

import pytest
import torch
from torch import nn
from transformers import LlamaConfig

import eager
from quipc._quant.ops import EncodedMatrix, hadamard
from quipc._quant.quip_model import random_model

pytestmark = eager.ON_HOPPER

# None fills its last tile.
ROWS, WIDTH, INNER = 4300, 2752, 4480


class Sandwiches(nn.Module):
    """The rows are a parameter, so each has a gradient of its own."""

    def __init__(self, rows):
        super().__init__()
        self.rows = nn.Parameter(rows)
        self.up, self.down = (
            nn.Buffer(torch.randint(-(2**63), 2**63 - 1, (outputs, inputs // 32)))
            for outputs, inputs in ((INNER, WIDTH), (WIDTH, INNER))
        )

    def forward(self, factor):
        dtype = torch.bfloat16 if self.rows.dtype == torch.float32 else self.rows.dtype
        x = self.rows * factor
        for codes in (self.up, self.down):
            matrix = EncodedMatrix([codes], "e8p12", len(codes), x.shape[1], [])
            x = hadamard(matrix.linear(hadamard(x.to(dtype), True)), False).to(x.dtype) / 64
        return x.square().sum()


def awkward_rows():
    rows = torch.randn(ROWS, WIDTH) * torch.logspace(-25, 12, ROWS)[torch.randperm(ROWS), None]
    rows[:4] = torch.randn(4, WIDTH)
    rows[0] = 0
    rows[1, 0] = 1e4  # transformed, it is nearly constant
    rows[2] = hadamard(torch.eye(WIDTH)[7] * 300, False) + rows[2] / 10  # transformed, it has an outlier
    rows[3] = 1
    return rows


def errors_by_row(actual, exact):
    return (actual.double() - exact).norm(dim=1) / exact.norm(dim=1)


def count_fixed_point_products(trainer, batch):
    return sum("fixed-point" in kernel.name for kernel in trainer.profile(batch).kernels)


def test_each_row_is_as_exact_as_in_bf16():
    model, one = Sandwiches(awkward_rows()).cuda(), torch.ones(1)
    own = eager.twin(model, "cuda")
    trainer = eager.compile_step(own, Sandwiches.__call__, one, "cuda", eager.sgd(own, 0.0), "bf16")
    assert count_fixed_point_products(trainer, one) == 4

    actual = trainer.gradients(one)["rows"]
    narrow = eager.gradients(model, Sandwiches.__call__, one, "bf16")[1]["rows"]
    exact = eager.gradients(model.double(), Sandwiches.__call__, one)[1]["rows"]
    assert not actual[0].any()
    ours, theirs = (errors_by_row(gradient[1:], exact[1:]) for gradient in (actual, narrow))
    assert (ours <= 2 * theirs).all(), (ours / theirs).max(0)
    for factor in (math.inf, math.nan):
        assert trainer.step(one * factor).skipped


@pytest.mark.parametrize("budget", [None, "8GiB"], ids=["decoded_each_step", "kept_decoded"])
def test_a_llama_at_its_real_width_verifies(budget):
    sizes = {"hidden_size": 4096, "intermediate_size": 11008, "num_attention_heads": 32}
    with torch.device("cuda"):
        model = random_model(LlamaConfig(vocab_size=1024, num_hidden_layers=2, **sizes)).train()
    tokens = torch.randint(1024, (2, 2048))

    def loss_fn(model, tokens):
        return model(input_ids=tokens, labels=tokens, use_cache=False).loss

    optimizer = torch.optim.SGD([parameter for parameter in model.parameters() if parameter.requires_grad])
    trainer = eager.compile_step(model, loss_fn, tokens, "cuda", optimizer, "bf16", memory_budget=budget)
    assert count_fixed_point_products(trainer, tokens) == 16
    assert bool(trainer.plan.devices[0].decoded_bytes) == bool(budget)
    trainer.verify(tokens)
