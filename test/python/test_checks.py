"""Checks of tensors, which a step makes at run time."""

import inspect

import pytest
import torch
from torch import nn

import eager
import quipc


def checked_by(check):
    def loss_fn(model, batch):
        check(batch)
        return model(batch).square().mean()

    return loss_fn


def three_checks(batch):
    torch._check_tensor_all_with(ValueError, batch < 10, lambda: f"too\nlarge: {batch.max()}")
    torch._assert_async((batch > -10).all(), "too small")
    with torch.no_grad():
        torch._assert(batch.ne(5).all(), "five")


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_a_failed_check_skips_the_step_and_names_its_line(device, micro_batches, monkeypatch):
    model, batch, loss_fn = nn.Linear(3, 2), torch.randn(4, 3), checked_by(three_checks)
    trainer = eager.compile_step(model, loss_fn, batch, device, micro_batches=micro_batches)
    before, first = eager.snapshot(model), inspect.getsourcelines(three_checks)[1]
    for value, line, message in ((10, 1, r"too large: \?"), (-10, 2, "too small"), (5, 4, "five")):
        bad = batch.clone()
        bad[3, 1] = value
        with pytest.raises(quipc.InputError, match=f"test_checks.py:{first + line}: {message}; the step was not"):
            _ = trainer.step(bad).loss
    with pytest.raises(quipc.InputError, match=r"five$"):
        trainer.evaluate(bad)
    monkeypatch.delattr(torch.export, "export")  # no new trace
    eager.assert_identical(eager.snapshot(model), before)
    trainer.verify(batch)
    assert not trainer.step(batch).skipped


def test_padding_does_not_fail_a_check(device):
    def loss_fn(model, batch):
        torch._check_tensor_all(batch > 0)
        return (model(batch)[..., 0] * (batch > 0)).sum()

    model, batch = nn.Embedding(4, 2), torch.randint(1, 4, (2, 8))
    trainer = eager.compile_step(model, loss_fn, batch, device, buckets=[8])
    trainer.verify(batch[:, :5])


class Checking(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        torch._check_tensor_all(gradient != 0)
        return gradient


@pytest.mark.parametrize(
    ("loss_fn", "message"),
    [
        (lambda model, batch: Checking.apply(model(batch)).sum(), "cannot check a tensor"),
        (checked_by(torch._assert_async), "takes one value"),
    ],
)
def test_other_checks_are_refused(loss_fn, message):
    with pytest.raises(quipc.CompileError, match=message):
        eager.compile_step(nn.Linear(3, 2), loss_fn, torch.randn(4, 3), "cpu")
