"""Random ops other than dropout."""

import math

import torch
from torch import nn
from torch.nn import functional as F

import eager

COUNT = 20_000
# Each draw, with its mean and variance.
DRAWS = {
    "rand": (lambda x: torch.rand(COUNT, device=x.device), 1 / 2, 1 / 12),
    "on_the_host": (lambda x: torch.rand(COUNT, device="cpu").to(x.device), 1 / 2, 1 / 12),
    "uniform": (lambda x: torch.empty_like(x).uniform_(-1, 5), 2, 3),
    "randn": (torch.randn_like, 0, 1),
    "normal": (lambda x: torch.empty_like(x).normal_(3, 2), 3, 4),
    "exponential": (lambda x: torch.empty_like(x).exponential_(2), 1 / 2, 1 / 4),
    "randint": (lambda x: torch.randint(2, 8, (COUNT,), device=x.device), 4.5, 35 / 12),
    "bernoulli": (lambda x: torch.bernoulli(x * 0.2), 0.2, 0.16),
    "filled": (lambda x: torch.empty_like(x).bernoulli_(0.9), 0.9, 0.09),
    "alpha_dropout": (lambda x: F.alpha_dropout(torch.randn_like(x), 0.2, training=True), 0, 1),
    "gumbel": (lambda x: F.gumbel_softmax(torch.stack([x * math.log(3), 0 * x], 1), hard=True)[:, 0], 0.75, 3 / 16),
}


def test_draws_have_their_distribution_differ_by_op_and_step_and_verify(device):
    def loss_fn(model, x):
        return sum((draw(x[0]) * model[name]).sum() for name, (draw, _, _) in DRAWS.items())

    model = nn.ParameterDict({name: torch.rand(COUNT) for name in DRAWS})
    batch = torch.ones(1, COUNT)
    trainer = eager.compile_step(model, loss_fn, batch, device, eager.sgd(model, 0))
    first = trainer.gradients(batch)
    trainer.step(batch)
    second = trainer.gradients(batch)
    for name, (_, mean, variance) in DRAWS.items():
        assert abs(first[name].mean() - mean) < 5 * math.sqrt(variance / COUNT), name
        assert abs(first[name].var() / variance - 1) < 0.1, name
    correlations = torch.stack([*first.values(), *second.values()]).cpu().corrcoef() - torch.eye(2 * len(DRAWS))
    assert correlations.abs().max() < 5 / math.sqrt(COUNT)
    assert trainer.verify(batch).dropout_disabled
