"""Softmaxes over rows that are too long for registers, whose sums follow a growing maximum."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import eager

ROWS, CLASSES = 40, 20_008
RAMP = torch.linspace(-60, 60, CLASSES)


class Logits(nn.Module):
    def __init__(self):
        super().__init__()
        self.values = nn.Parameter(torch.randn(ROWS, CLASSES))


def cross_entropy(model, batch):
    return F.cross_entropy(model.values + batch[0], batch[1])


def labels():
    return torch.randint(CLASSES - 50, CLASSES, (ROWS,))


def hiding(penalty):
    """All but the last classes, and in the first row all but one."""
    offsets = torch.zeros(ROWS, CLASSES)
    offsets[:, :-50] = offsets[0, :-1] = penalty
    return offsets, torch.cat([torch.tensor([CLASSES - 1]), labels()[1:]])


def test_rising_falling_and_hidden_logits(device):
    model = Logits()
    twin = eager.twin(model, device)
    batches = [(offsets.expand(ROWS, -1), labels()) for offsets in (RAMP, -RAMP, RAMP * 0 - 1e3)]
    batches += [hiding(-torch.inf), hiding(torch.finfo().min)]
    trainer = eager.compile_step(model, cross_entropy, batches[-1], device, eager.sgd(model, 0), "fp32")
    for batch in batches:
        loss, gradients = eager.gradients(twin, cross_entropy, batch)
        eager.assert_close(trainer.gradients(batch), gradients, eager.FP32_TOLERANCE)
        eager.assert_close(trainer.step(batch).loss, loss, 1e-5)


@pytest.mark.parametrize(("columns", "value"), [(slice(None), -torch.inf), (7, torch.inf), (7, torch.nan)])
def test_a_row_without_a_softmax_skips_the_step(device, columns, value):
    model, offsets = Logits(), torch.zeros(ROWS, CLASSES)
    offsets[3, columns] = value
    trainer = eager.compile_step(model, cross_entropy, (offsets, labels()), device, precision="fp32")
    result = trainer.step((offsets, labels()))
    assert result.skipped
    assert torch.tensor(result.loss).isnan()


def test_a_number_beyond_32_bits_equals_no_position(device):
    def loss_fn(model, places):
        return model.values.where(torch.arange(CLASSES, device=places.device) == places, 0).sum(1).sum()

    model, places = Logits(), torch.tensor([5, 5 + 2**32, 5 - 2**32, -(2**31), 2**31] * 8)[:, None]
    trainer = eager.compile_step(model, loss_fn, places, device, precision="fp32")
    assert trainer.gradients(places)["values"].sum(1).tolist() == [1, 0, 0, 0, 0] * 8
