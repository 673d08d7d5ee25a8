"""fp16, and its dynamic loss scale."""

import pytest
import torch
from torch import nn

import eager
import tiny_models as tiny


def scaled_loss(model, batch):
    return tiny.class_loss(model, batch) * batch[2]


def test_gradients_are_unscaled_even_where_they_would_underflow_or_overflow(device):
    model, (inputs, labels) = tiny.mlp(), tiny.samples(64)
    trainer = eager.compile_step(model, scaled_loss, (inputs, labels, torch.tensor(1.0)), device, precision="fp16")
    for factor in (1.0, 1e-4, 1e3):
        batch = inputs, labels, torch.tensor(factor)
        eager.assert_close(trainer.gradients(batch), eager.gradients(model, scaled_loss, batch)[1], 2**-9)
        report = trainer.verify(batch)
        assert max(comparison.tolerance for comparison in report.gradients.values()) < 2**-8
        assert trainer.loss_scale == 65536


def test_an_overflow_on_one_stage_changes_no_stage_and_halves_the_scale(device):
    def loss_fn(model, batch):
        # Only the first layer's gradients are large.
        hidden = model[0](batch[0]).float()
        hidden = hidden.detach() + (hidden - hidden.detach()) * batch[2]
        return tiny.class_loss(model[1], (hidden, batch[1]))

    model, (inputs, labels) = nn.Sequential(nn.Linear(24, 24), nn.Linear(24, 64)), tiny.samples(64)
    calm, wild = ((inputs, labels, torch.tensor(gain)) for gain in (1.0, 1e6))
    twin, optimizer = eager.twin(model, device), eager.adamw(model)
    twin_optimizer = eager.adamw(twin)
    trainer = eager.compile_step(model, loss_fn, calm, device, optimizer, "fp16", stages=2, placement={"1": 1})
    assert not trainer.step(calm).skipped
    before = eager.snapshot(model, optimizer)
    for scale in (32768, 16384):
        assert trainer.step(wild).skipped
        assert trainer.loss_scale == scale
    eager.assert_identical(eager.snapshot(model, optimizer), before)
    result = trainer.step(calm)
    for _ in range(2):
        loss = eager.step(twin, loss_fn, calm, twin_optimizer)
    assert not result.skipped
    assert result.loss == pytest.approx(loss, rel=2**-9)
    assert result.grad_norm == pytest.approx(
        nn.utils.get_total_norm([p.grad for p in twin.parameters()]).item(), rel=2**-8
    )
