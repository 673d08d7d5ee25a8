"""Each kind of mask and change of the scores is fused, and gives PyTorch's gradients on each family of kernels."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import attention_kinds
import eager
import quipc
from attention_kinds import KINDS, LARGE, Sizes
from quipc._engine.compiler import run_compiler

SMALL = [Sizes(3, 4, 2, 75, 75, 16, 16), Sizes(2, 2, 2, 37, 90, 24, 8)]
# How a GPU is made to run each family.
FAMILIES = {"own": {}, "deterministic": {"deterministic": True}, "portable": {}}


@pytest.fixture(params=[pytest.param(family, marks=pytest.mark.cuda) for family in FAMILIES])
def family(request, monkeypatch):
    if request.param == "portable":
        monkeypatch.setenv("QUIPC_GPU", "A100")
    return request.param


def assert_kinds_match(kinds, sizes, device, precision="bf16", **options):
    model, loss_fn, example = attention_kinds.build(kinds, sizes)
    model.to(device)
    trainer = eager.compile_step(model, loss_fn, example, device, precision=precision, **options)
    plan = trainer.plan.devices[0]
    assert (plan.fused_attentions, list(plan.general_attentions)) == (len(kinds), [])
    for batch in (example, attention_kinds.make_batch(sizes)):
        with sdpa_kernel(SDPBackend.MATH):
            autocast, exact = (eager.gradients(model, loss_fn, batch, each)[1] for each in (precision, "fp32"))
        gradients = trainer.gradients(batch)
        eager.assert_within_twice(gradients, autocast, exact)
    if options.get("deterministic"):
        eager.assert_identical(trainer.gradients(batch), gradients)


@pytest.mark.parametrize("first", range(4))
def test_kinds_on_the_cpu(first):
    assert_kinds_match(list(KINDS)[first::4], SMALL[first % 2], "cpu")


@pytest.mark.parametrize("number", range(len(LARGE)))
def test_kinds_on_a_gpu(family, number):
    """Each family meets every kind and every size."""
    kinds, sizes = attention_kinds.spread(shift=2 * list(FAMILIES).index(family))[number]
    assert_kinds_match(kinds, sizes, "cuda", **FAMILIES[family])


def test_fp16(device):
    assert_kinds_match(["documents", "window"], SMALL[0] if device == "cpu" else LARGE[2], device, "fp16")


def assert_dropout_is_the_same_in_both_passes(device, length, **options):
    """With the identity for values, the output is the weights after dropout."""

    def loss_fn(model, batch):
        mask, weights = batch
        return (F.scaled_dot_product_attention(*model, mask, dropout_p=0.25) * weights).sum()

    heads, identity = 3, torch.eye(length)
    model = nn.ParameterList([*torch.randn(2, 1, heads, length, length) / 2, identity.repeat(1, heads, 1, 1)]).to(
        device
    )
    batch = torch.arange(length)[None] < length - 9, identity.repeat(1, heads, 1, 1)
    trainer = eager.compile_step(model, loss_fn, batch, device, eager.sgd(model, 0.0), "bf16", **options)
    assert trainer.plan.devices[0].fused_attentions == 1
    gradients = trainer.gradients(batch)
    kept = gradients["2"].mT != 0
    assert kept[..., :-9].float().mean().item() == pytest.approx(0.75, abs=0.02)
    assert not torch.equal(kept[0, 0], kept[0, 1])

    def with_that_mask(model, batch):
        query, key, value = model
        weights = (query @ key.mT / length**0.5).float().masked_fill(~batch[0], -torch.inf).softmax(-1)
        return ((weights * kept.to(device) / 0.75) @ value * batch[1]).sum()

    (_, autocast), (loss, exact) = (eager.gradients(model, with_that_mask, batch, each) for each in ("bf16", "fp32"))
    eager.assert_within_twice(gradients, autocast, exact)
    assert trainer.step(batch).loss == pytest.approx(loss, rel=5e-3)


def test_dropout_on_the_cpu():
    assert_dropout_is_the_same_in_both_passes("cpu", 72)


@pytest.mark.parametrize("length", [120, 200])
def test_dropout_on_a_gpu(family, length):
    assert_dropout_is_the_same_in_both_passes("cuda", length, **FAMILIES[family])


def test_an_artifact_for_one_card_has_only_its_kernels_and_always_the_same_bytes(tmp_path):
    """The runtime remembers its timings by the bytes of a launch's arguments."""
    model, loss_fn, example = attention_kinds.build(["documents"], Sizes(1, 2, 2, 256, 256, 64, 64))
    quipc.export(model, loss_fn, example, archive := tmp_path / "model.pt2", precision="bf16")
    first, second = (run_compiler(archive, ["--gpu=H100", "--ptx=false"])[0] for _ in range(2))
    assert first == second
    assert b"quipc_attention_forward" in first
    assert b"portable_attention" not in first
    assert b"portable_attention" in run_compiler(archive, ["--gpu=H100", "--emit=mlir"])[0]
