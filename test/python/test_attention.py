"""Attention where fused kernels are known to fail, or do not apply."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import eager


def attention_loss(model, batch):
    mask, weights = batch
    return (F.scaled_dot_product_attention(*model, attn_mask=mask) * weights).sum()


def assert_gradients_match(model, batch, device, precision):
    trainer = eager.compile_step(model, attention_loss, batch, device, precision=precision)
    with sdpa_kernel(SDPBackend.MATH):  # PyTorch's own fused kernels may have the fault under test
        autocast, exact = (eager.gradients(model, attention_loss, batch, p)[1] for p in ("bf16", "fp32"))
    if precision == "fp32":
        eager.assert_close(trainer.gradients(batch), exact)
    else:
        eager.assert_within_twice(trainer.gradients(batch), autocast, exact)
    return trainer.plan.devices[0]


@pytest.mark.parametrize(("length", "precision"), [(64, "bf16"), (192, "bf16"), (704, "bf16"), (64, "fp32")])
def test_very_low_scores_and_a_fully_masked_row_give_finite_and_right_gradients(device, length, precision):
    def centred():
        noise = torch.randn(1, 2, length, 64)
        return noise - noise.mean(-1, keepdim=True)

    # Each score is 64 * -15 / sqrt(64) = -120, give or take a few.
    model = nn.ParameterList([centred() + 15**0.5, centred() - 15**0.5, centred()])
    mask = torch.rand(1, 1, length, length) < 0.7
    mask[:, :, 5] = False
    plan = assert_gradients_match(model, (mask, centred()), device, precision)
    assert (plan.fused_attentions > 0) == (precision == "bf16")


def test_a_head_size_that_cannot_be_fused_takes_the_general_path_and_the_plan_says_so(device):
    model = nn.ParameterList(torch.randn(2, 3, length, 10) for length in (17, 29, 29))
    plan = assert_gradients_match(model, (torch.randn(2, 1, 17, 29), torch.randn(2, 3, 17, 10)), device, "bf16")
    assert plan.fused_attentions == 0
    assert "test_attention.py" in plan.general_attentions[0]


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("key_heads", [4, 2])
def test_gradients_of_heads_that_one_product_gave(device, key_heads, deterministic):
    def loss_fn(model, batch):
        parts = model(batch[0]).split([4 * 32, key_heads * 32, key_heads * 32], dim=-1)
        heads = (part.unflatten(-1, (-1, 32)).transpose(1, 2) for part in parts)
        return (F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True) * batch[1]).sum()

    model, batch = nn.Linear(24, (4 + 2 * key_heads) * 32), (torch.randn(3, 150, 24), torch.randn(3, 4, 150, 32))
    trainer = eager.compile_step(model, loss_fn, batch, device, precision="bf16", deterministic=deterministic)
    with sdpa_kernel(SDPBackend.MATH):
        autocast, exact = (eager.gradients(model, loss_fn, batch, p)[1] for p in ("bf16", "fp32"))
    eager.assert_within_twice(trainer.gradients(batch), autocast, exact)
