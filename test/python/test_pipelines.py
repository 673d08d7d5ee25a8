"""Models that are awkward to pipeline, against PyTorch's loop over the same micro-batches."""

import pytest
import torch
from torch import nn

import eager
import quipc

WIDTH, MICRO_BATCHES = 16, 5


class Drifting(nn.Linear):
    """Backward needs the buffer as this micro-batch found it."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.gain = nn.Buffer(torch.ones(WIDTH))

    def forward(self, x):
        y = super().forward(x) * self.gain.clone()
        self.gain.mul_(0.5).add_(x.detach().abs().mean(0))
        return y.tanh()


def linear():
    return nn.Linear(WIDTH, WIDTH)


def squares(model, x):
    return model(x).square().mean()


def buffers():
    return nn.Sequential(Drifting(), Drifting(), Drifting(), Drifting()), squares


def thrice_tied():
    model = nn.Sequential(*(linear() for _ in range(4)))
    model[1].weight = model[3].weight = model[0].weight
    return model, squares


def penalized():
    def loss_fn(model, x):
        return sum(weight.square().sum() for weight in model.parameters()) / 100 + squares(model, x)

    return nn.Sequential(*(linear() for _ in range(4))), loss_fn


def frozen_start():
    return nn.Sequential(linear().requires_grad_(False), linear().requires_grad_(False), linear(), linear()), squares


def tied_without_gradient():
    def loss_fn(model, x):
        hidden = model[2](model[1](model[0](x)))
        with torch.no_grad():
            target = model[3](hidden)
        return (hidden - target).square().mean()

    model = nn.Sequential(linear(), linear(), linear(), nn.Linear(WIDTH, WIDTH, bias=False))
    model[3].weight = model[0].weight
    return model, loss_fn


def early_losses():
    def loss_fn(model, x):
        total = 0
        for layer in model:
            x = layer(x).tanh()
            total = total + x.square().mean()
        return total

    return nn.Sequential(*(linear() for _ in range(4))), loss_fn


@pytest.mark.parametrize("last", [3, 0], ids=["straight", "back-to-0"])
@pytest.mark.parametrize("build", [buffers, thrice_tied, penalized, frozen_start, tied_without_gradient, early_losses])
def test_overlapping_micro_batches_train_as_in_turn(device, build, last):
    model, loss_fn = build()
    twin, batch = eager.twin(model, device), torch.randn(4 * MICRO_BATCHES, WIDTH)
    options = {"placement": {"1": 1, "2": 2, "3": last}, "micro_batches": MICRO_BATCHES, "accumulate": "sum"}
    trainer = eager.compile_step(model, loss_fn, batch, device, stages=max(last, 2) + 1, **options)

    def in_turn(model, batch):
        return sum(loss_fn(model, part) for part in batch.chunk(MICRO_BATCHES))

    for _ in range(2):
        loss = eager.step(twin, in_turn, batch, eager.sgd(twin))
        eager.assert_close(trainer.step(batch).loss, loss)
        eager.assert_close(eager.snapshot(model), eager.snapshot(twin))


def test_a_buffer_that_two_stages_write_is_refused(device):
    def loss_fn(model, x):
        return model[0](model[1](model[0](x))).sum()

    model = nn.Sequential(Drifting(), linear())
    options = {"placement": {"0": 0, "1": 1}, "micro_batches": 4, "accumulate": "sum"}
    with pytest.raises(quipc.CompileError, match="two stages share a buffer"):
        eager.compile_step(model, loss_fn, torch.randn(8, WIDTH), device, stages=2, **options)
