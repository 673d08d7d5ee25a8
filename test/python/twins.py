"""Runs one loop twice, in eager PyTorch and compiled, and counts what the second took."""

import contextlib
import copy
import dataclasses

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import eager
import quipc
from quipc._training import compiler


def mlp(*middle):
    return nn.Sequential(nn.Linear(6, 8), *middle, nn.Tanh(), nn.Linear(8, 3))


def rows():
    return torch.randn(8, 6) * 2 + 1, torch.randn(8, 3)


def mse(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


@dataclasses.dataclass
class Work:
    exports: int = 0
    compiles: int = 0


class Loop:
    """What a test's loop is written with. It keeps every loss."""

    def __init__(self, device, work=None):
        self.device, self.work, self.losses = device, work, []

    def start(self, model, loss_fn=mse, optimizer=None, batch=None, **options):
        self.model, self.loss_fn, self.batch = model.to(self.device), loss_fn, batch or rows()
        self.optimizer = optimizer or eager.sgd(model)
        self.trainer = None
        if self.work:
            self.trainer = eager.compile_step(model, loss_fn, self.batch, self.device, self.optimizer, **options)
            self.work.exports = self.work.compiles = 0
        return model

    def step(self, count=1, batch=None):
        for _ in range(count):
            if self.trainer:
                self.losses.append(self.trainer.step(batch or self.batch).loss)
            else:
                self.losses.append(eager.step(self.model, self.loss_fn, batch or self.batch, self.optimizer))

    def evaluate(self):
        if self.trainer:
            self.losses.append(self.trainer.evaluate(self.batch))
        else:
            self.losses.append(eager.loss_of(copy.deepcopy(self.model).eval(), self.loss_fn, self.batch).item())

    def verify(self):
        if self.trainer:
            self.trainer.verify(self.batch)


@contextlib.contextmanager
def counting_work():
    work = Work()

    def counting(field, original):
        def counted(*args, **kwargs):
            setattr(work, field, getattr(work, field) + 1)
            return original(*args, **kwargs)

        return counted

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "trace", counting("exports", compiler.trace))
        patch.setattr(compiler, "run_compiler", counting("compiles", compiler.run_compiler))
        yield work


def assert_same_loop(function, device="cpu", seed=0, tolerance=eager.FP32_TOLERANCE):
    """Returns the work that the compiled loop took after its first compile."""
    with counting_work() as work:
        loops = Loop(device), Loop(device, work)
        for loop in loops:
            torch.manual_seed(seed)
            function(loop)
    expected, actual = loops
    eager.assert_close(dict(enumerate(actual.losses)), dict(enumerate(expected.losses)), tolerance)
    eager.assert_close(eager.snapshot(actual.model), eager.snapshot(expected.model), tolerance)
    return work


def refusal(function, message):
    """The compiled loop ends with that error, and its weights are those from before the call that raised it."""
    loop = Loop("cpu", Work())
    function(loop)
    before = eager.snapshot(loop.model)
    for _ in range(2):
        with pytest.raises(quipc.Error, match=message):
            loop.step()
    eager.assert_identical(eager.snapshot(loop.model), before)
