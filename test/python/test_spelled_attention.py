"""Attention that a model writes as two GEMMs and a softmax is fused, and gives the same."""

import math

import pytest
import torch
from torch import nn

import eager

BATCH, HEADS, LENGTH, SIZE = 2, 3, 20, 16
LOWEST = torch.finfo(torch.float32).min


def future(scores):
    positions = torch.arange(LENGTH, device=scores.device)
    return positions > positions[:, None]


def penalize(scores, hidden, penalty):
    return scores + torch.where(hidden, penalty, 0.0)


# Each takes the raw scores and the batch.
CHANGES = {
    "none": lambda s, b: s / 4,
    "causal fill": lambda s, b: (s / 4).masked_fill(future(s), -math.inf),
    "scaled after the mask": lambda s, b: s.masked_fill(future(s), -math.inf) / 4,
    "padding": lambda s, b: penalize(s / 4, future(s) | b["right"], -math.inf),
    "penalty beside a mask": lambda s, b: penalize(s / 4, future(s), LOWEST).masked_fill(b["left"], -math.inf),
    "mild penalty": lambda s, b: penalize(s / 4, future(s), -2.0),
    "penalty as a product": lambda s, b: s / 4 + (future(s) | b["left"]).float() * LOWEST,
    "bias": lambda s, b: s / 4 + b["bias"],
    "cap after the mask": lambda s, b: (s / 12).masked_fill(future(s), -math.inf).tanh() * 3,
    "logarithm": lambda s, b: (s.float() + 40).log().masked_fill(b["right"], -math.inf) * 8,
    "negated": lambda s, b: s * -0.25,
    "less the maximum": lambda s, b: s - s.amax(-1, keepdim=True),
}


def build(change):
    def loss_fn(model, batch):
        query, key, value = model
        weights = change(query @ key.mT, batch).float().softmax(-1)
        return ((weights.to(value.dtype) @ value) * batch["weights"]).sum()

    shape = BATCH, HEADS, LENGTH, SIZE
    left = (torch.arange(LENGTH) < torch.tensor([[0], [6]]))[:, None, None]
    batch = {"left": left, "right": left.flip(-1), "bias": torch.randn(BATCH, 1, LENGTH, LENGTH)}
    return nn.ParameterList(torch.randn(shape) for _ in range(3)), loss_fn, batch | {"weights": torch.randn(shape)}


@pytest.mark.parametrize("name", CHANGES)
def test_gradients_are_eagers(device, name):
    model, loss_fn, batch = build(CHANGES[name])
    trainer = eager.compile_step(model, loss_fn, batch, device, precision="bf16")
    autocast, exact = (eager.gradients(model, loss_fn, batch, precision)[1] for precision in ("bf16", "fp32"))
    eager.assert_within_twice(trainer.gradients(batch), autocast, exact)
    plan = trainer.plan.devices[0]
    assert (plan.fused_attentions, plan.general_attentions) == (1, ())


def test_a_query_that_sees_nothing_gives_nan_as_in_pytorch(device):
    model, loss_fn, batch = build(lambda s, b: s.masked_fill(future(s) | b["left"], -math.inf))
    trainer = eager.compile_step(model, loss_fn, batch, device, precision="bf16")
    assert trainer.plan.devices[0].fused_attentions == 1
    result = trainer.step(batch)
    assert math.isnan(result.loss)
    assert result.skipped


def test_weights_that_the_loss_reads_are_kept(device):
    def loss_fn(model, batch):
        query, key, value = model
        weights = (query @ key.mT / 4).softmax(-1)
        return ((weights @ value) * batch["weights"]).sum() + weights.square().sum()

    model, _, batch = build(None)
    trainer = eager.compile_step(model, loss_fn, batch, device, precision="bf16")
    autocast, exact = (eager.gradients(model, loss_fn, batch, precision)[1] for precision in ("bf16", "fp32"))
    eager.assert_within_twice(trainer.gradients(batch), autocast, exact)
