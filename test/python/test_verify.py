"""`verify` fails when it should, and only then."""

import functools

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import eager
import quipc
import tiny_models as tiny


def when_traced(traced, otherwise):
    """Makes the step differ from eager PyTorch. The trace does not read what `otherwise` does."""
    return traced if torch.compiler.is_exporting() else otherwise()


class Drifting:
    """A loss whose eager form can be changed, which is a fault that only `verify` can see."""

    def __init__(self):
        self.gradient_scale, self.offset = 1.0, 0.0

    def __call__(self, model, batch):
        hidden = model[:4](batch[0]).float()
        scale, offset = when_traced((1.0, 0.0), lambda: (self.gradient_scale, self.offset))
        hidden = hidden * scale + (hidden * (1 - scale)).detach()
        return F.cross_entropy(model[4:](hidden), batch[1]) + offset


@pytest.mark.parametrize(("precision", "fault"), [("fp32", 3e-4), ("bf16", 0.03)])
def test_a_small_fault_in_the_loss_or_a_gradient_is_named(device, precision, fault):
    model, batch, loss_fn = tiny.mlp(), tiny.samples(), Drifting()
    model[0].requires_grad_(False)
    trainer = eager.compile_step(model, loss_fn, batch, device, precision=precision)
    report = trainer.verify(batch)
    assert not report.dropout_disabled
    assert all(0 <= c.error <= c.tolerance < fault for c in (report.loss, *report.gradients.values()))

    loss_fn.gradient_scale = 1 + fault
    with pytest.raises(quipc.VerificationError, match=r"2 of the loss and 6 gradients .* The first is 1\.weight"):
        trainer.verify(batch)
    loss_fn.gradient_scale = 0.0
    with pytest.raises(quipc.VerificationError, match=r"The first is 1\.weight"):
        trainer.verify(batch)
    loss_fn.gradient_scale, loss_fn.offset = 1.0, 5 * fault
    with pytest.raises(quipc.VerificationError, match="The first is the loss"):
        trainer.verify(batch)

    loss_fn.offset = 0.0
    batch[0][0, 0] = torch.nan
    with pytest.raises(quipc.VerificationError, match="relative error nan"):
        trainer.verify(batch)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_mathematically_zero_gradient_passes_but_a_tiny_wrong_one_does_not(device, precision):
    scale = 1e-8

    def loss_fn(model, x):
        query, key = model["query"](x), model["key"](x)
        scores = query @ key.mT / 8  # a key's bias shifts a whole row of them
        attended = scores.max(torch.full((), torch.finfo(scores.dtype).min, device=x.device)).softmax(-1) @ x
        weight = when_traced(1e-8, lambda: scale)
        return attended.float().square().mean() + weight * model["faint"](x).float().square().mean()

    model, batch = nn.ModuleDict({name: nn.Linear(64, 64) for name in ("query", "key", "faint")}), torch.randn(4, 9, 64)
    trainer = eager.compile_step(model, loss_fn, batch, device, precision=precision)
    assert trainer.verify(batch).gradients["key.bias"].passed
    scale = 2e-8
    with pytest.raises(quipc.VerificationError, match=r"The first is faint\.weight"):
        trainer.verify(batch)


def test_f64_decides_when_pytorchs_own_fp32_is_off(device):
    shift = traced_shift = 0.0

    def loss_fn(model, batch):
        offset = when_traced(traced_shift, lambda: shift)
        return F.cross_entropy(model[4:](model[:4](batch[0]) + offset - offset), batch[1])

    model, batch = tiny.mlp(), tiny.samples()
    trainer = eager.compile_step(model, loss_fn, batch, device)
    shift = 2.0**13  # changes no value, but makes the reference round its activations
    comparison = trainer.verify(batch).gradients["4.weight"]
    assert "f64" in comparison.rule
    assert comparison.error < 1e-5

    traced_shift = shift  # now the step rounds them too
    trainer = eager.compile_step(model, loss_fn, batch, device)
    shift = 2.0**14
    comparison = trainer.verify(batch).gradients["4.weight"]
    assert 1e-4 < comparison.error < comparison.tolerance < 1e-2
    shift = 0.0
    with pytest.raises(quipc.VerificationError, match="the fp32 limit, against PyTorch in f64"):
        trainer.verify(batch)


def test_a_gradient_that_one_channel_dominates_does_not_fail_by_chance(device):
    stretch = 1.0

    def loss_fn(model, x):
        factor = when_traced(1.0, lambda: stretch)
        for layer, gain in zip(model["layers"], model["gains"], strict=True):
            x = layer[1:](layer[0](x * factor) / factor) * (1 + gain * emphasis.to(x.device))
        return x.float().square().mean()

    # Each gain's error is then nearly one number, which is twice PyTorch's three times in ten.
    emphasis = torch.tensor([1.0] + [1e-4] * 63)
    layers = nn.ModuleList(nn.Sequential(nn.Linear(64, 64, False), nn.LayerNorm(64), nn.GELU()) for _ in range(12))
    model = nn.ModuleDict({"layers": layers, "gains": nn.ParameterList(torch.zeros(64) for _ in layers)})
    batches = torch.randn(2, 64, 64)
    trainer = eager.compile_step(model, loss_fn, batches[0], device, precision="bf16")
    stretch = 1.1  # changes no value, but makes the reference round differently
    rules = [comparison.rule for batch in batches for comparison in trainer.verify(batch).gradients.values()]
    assert any("the largest of" in rule for rule in rules)


def test_a_gradient_whose_terms_cancel_passes_unless_it_is_wrong(device):
    fault = 1.0

    def loss_fn(model, batch):
        x, weights = batch
        stretch, scale = when_traced((1.1, 1.0), lambda: (1.0, fault))  # makes only the step round the weights
        y = model(x) + ((scale - 1) * (model.bias - model.bias.detach())).bfloat16()
        return ((y * stretch).float() / stretch * weights).sum()

    # The bias's gradient is a sum of integers near 150 that gives 32, which PyTorch computes exactly.
    halves = torch.randint(128, 192, (16, 64)).float()
    model, batch = nn.Linear(8, 64), (torch.randn(32, 8), torch.cat([halves + 2, -halves]))
    trainer = eager.compile_step(model, loss_fn, batch, device, precision="bf16")
    comparison = trainer.verify(batch).gradients["bias"]
    assert "rounding each product's gradient" in comparison.rule
    assert 0.01 < comparison.error < comparison.tolerance < 0.2
    for fault in (0.0, 0.75, 2.0):  # noqa: B007
        with pytest.raises(quipc.VerificationError, match="The first is bias"):
            trainer.verify(batch)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_reference_keeps_the_values_of_a_saved_tensor_that_is_written_later(device, precision):
    def loss_fn(model, x, *, in_place=True):
        y = model(x).sigmoid()
        return (y.mul_(3) if in_place else y * 3).float().square().mean()

    model, batch = nn.Linear(8, 64), torch.randn(16, 8)
    _, expected = eager.gradients(model, functools.partial(loss_fn, in_place=False), batch)
    trainer = eager.compile_step(model, loss_fn, batch, device, precision=precision)
    torch.testing.assert_close(trainer.gradients(batch)["weight"].cpu(), expected["weight"], rtol=0.02, atol=1e-4)
    assert all(comparison.tolerance < 0.02 for comparison in trainer.verify(batch).gradients.values())


def test_the_reference_ignores_the_users_reduced_precision_settings(device):
    model, batch = tiny.mlp(), tiny.samples(256)
    trainer = eager.compile_step(model, tiny.class_loss, batch, device)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device, torch.bfloat16), torch.no_grad():
            trainer.verify(batch)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.cuda
def test_the_reference_keeps_no_widened_copy_of_a_frozen_model():
    layers = [nn.Linear(2048, 2048, dtype=torch.bfloat16, device="cuda").requires_grad_(False) for _ in range(24)]
    for layer in layers:
        nn.init.normal_(layer.weight, std=2048**-0.5)
    model, batch = nn.Sequential(nn.Linear(64, 2048), *layers).cuda(), torch.randn(16, 64)
    trainer = eager.compile_step(model, lambda m, x: m(x).float().square().mean(), batch, "cuda", precision="bf16")
    trainer.verify(batch)  # PyTorch allocates its library workspaces once
    torch.cuda.reset_peak_memory_stats()
    start = torch.cuda.memory_allocated()
    trainer.verify(batch)
    assert torch.cuda.max_memory_allocated() - start < sum(layer.weight.nbytes for layer in layers) / 2


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_modules_outside_the_model_are_left_as_they_were(device, precision):
    critic = nn.Sequential(nn.Linear(64, 8), nn.BatchNorm1d(8)).to(device)
    nn.utils.parametrizations.spectral_norm(critic[0])
    # The bias before a batch norm has no gradient, which takes a run in f64 to tell.
    model, batch = nn.Sequential(nn.Linear(24, 64), nn.BatchNorm1d(64)).to(device), tiny.samples()[0]
    trainer = eager.compile_step(
        model, lambda m, x: F.softplus(critic(m(x))).mean(), batch, device, precision=precision
    )
    trainer.step(batch)
    buffers, before = list(critic.buffers()), eager.snapshot(critic)
    trainer.verify(batch)
    assert list(map(id, critic.buffers())) == list(map(id, buffers))
    eager.assert_identical(eager.snapshot(critic), before)
