"""Loops without an op of their own are unrolled, within limits."""

import subprocess

import pytest
import torch
from torch import nn

import eager
import quipc
from quipc._engine.files import native_file
from quipc._tracing import limits


def compiles_in_little_memory(archive, *options):
    command = [native_file("bin/quipc"), "compile", archive, "-o", archive.with_suffix(".out"), *options]
    limited = ["sh", "-c", 'ulimit -d 200000; exec "$@"', "sh", *command, "--mlir-disable-threading"]
    return subprocess.run(limited, check=False).returncode == 0


def loss_of(model, batch):
    return model(batch)[0].square().mean()


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.LSTM(4, 4), (10_000, 1, 4)),
        (nn.GRU(4, 4, num_layers=2, bidirectional=True, batch_first=True), (1, 2500, 4)),
    ],
)
def test_a_recurrent_layer_with_too_many_steps_is_refused_before_it_is_unrolled(layer, shape):
    with pytest.raises(quipc.CompileError, match=r"take 10,000 steps.* The limit is 8,192"):
        eager.compile_step(layer, loss_of, torch.randn(shape), "cpu")


def test_an_endless_loop_is_refused_at_its_line(monkeypatch):
    def loss_fn(model, x):
        while True:
            x = model(x)

    monkeypatch.setattr(limits, "MOST_CALLS", 100)
    with pytest.raises(quipc.CompileError, match=r"more than 100 calls(.|\n)*x = model\(x\)"):
        eager.compile_step(nn.Linear(4, 4), loss_fn, torch.randn(1, 4), "cpu")


@pytest.mark.parametrize("step", ["write", "roll", "gather"])
def test_a_loop_that_moves_elements_takes_the_compiler_little_memory(step, tmp_path):
    """Each step reads the tensor before it twice, so one kernel for all would have 2 ** 40 paths."""

    def loss_fn(model, batch):
        x = model(batch["x"]).clone()
        for at in range(40):
            if step == "write":
                x[at] = batch["x"][at] * model.bias
            else:
                x = x.roll(1, 0) if step == "roll" else (x[batch["order"]] + x[batch["order"].flip(0)]) / 2
        return x.sin().sum()

    model, batch = nn.Linear(4, 4), {"x": torch.randn(48, 4), "order": torch.randperm(48)}
    quipc.export(model, loss_fn, batch, tmp_path / "loop.pt2", precision="fp32")
    assert compiles_in_little_memory(tmp_path / "loop.pt2", "--emit=plan")
    if step == "write":
        _, expected = eager.gradients(model, loss_fn, batch)
        eager.assert_close(eager.compile_step(model, loss_fn, batch, "cpu").gradients(batch), expected)


def test_a_long_region_takes_the_compiler_little_memory(tmp_path):
    """Under autocast the whole layer is one. As a tree of JSON it would take 400 MiB."""
    quipc.export(nn.LSTM(4, 4), loss_of, torch.randn(96, 1, 4), tmp_path / "lstm.pt2", precision="bf16")
    assert compiles_in_little_memory(tmp_path / "lstm.pt2", "--emit=mlir", "--stop-after=import")
