"""Dropout masks: fresh where they should be, and the same where they must be."""

import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import eager
import tiny_models as tiny


def test_masks_differ_between_steps_micro_batches_and_layers_and_a_seed_repeats_them(device):
    def loss_fn(model, row):
        return sum(F.dropout(row @ weight, 0.25).sum() for weight in model)

    def masks(seed):
        # Micro-batch i reaches row i of each weight alone, so that row's gradient is its mask.
        model, batch = nn.ParameterList(torch.ones(2, 4096) for _ in range(2)), torch.eye(2)
        trainer = eager.compile_step(model, loss_fn, batch, device, micro_batches=2, accumulate="sum", seed=seed)
        rows = []
        for _ in range(3):
            rows += [row.cpu() for gradient in trainer.gradients(batch).values() for row in gradient]
            trainer.step(batch)
        return torch.stack(rows)

    first, other = masks(seed=1), masks(seed=2**63 + 5)
    assert torch.equal(first, masks(seed=1))
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    kept = torch.cat([first, other]) != 0
    assert kept.float().mean() == pytest.approx(0.75, abs=0.01)
    for one, another in itertools.combinations(kept, 2):
        assert (one == another).float().mean() == pytest.approx(0.75**2 + 0.25**2, abs=0.04)


def test_dropout_gradients_match_finite_differences(device):
    def loss_fn(model, x):
        hidden = F.dropout(model[0](x).transpose(1, 2), 0.5).transpose(1, 2).tanh()
        heads = model[1](hidden).unflatten(2, (2, 4)).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.3, is_causal=True).square().mean()

    model, batch = nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 8)).double(), torch.randn(3, 6, 5).double()
    trainer = eager.compile_step(model, loss_fn, batch, device, eager.sgd(model, 0.0))
    gradients = trainer.gradients(batch)
    start = {name: value.clone() for name, value in model.state_dict().items()}

    def first_loss(name, offset):
        # Only a new trainer's first step draws the same masks again.
        model.load_state_dict({**start, name: start[name] + offset})
        return eager.compile_step(model, loss_fn, batch, device, eager.sgd(model, 0.0)).step(batch).loss

    for name in ("0.weight", "1.weight"):
        direction = 1e-6 * torch.randn_like(start[name])
        slope = (first_loss(name, direction) - first_loss(name, -direction)) / 2
        eager.assert_close((gradients[name] * direction).sum(), slope, 1e-6)


class AttentionProbe(nn.Module):
    """Its values are the identity, so its output is the attention matrix after dropout."""

    def __init__(self):
        super().__init__()
        self.query, self.key = (nn.Parameter(torch.randn(2, 2, 128, 128)) for _ in range(2))
        self.value = nn.Parameter(torch.eye(128).repeat(2, 2, 1, 1))
        self.output = nn.Buffer(torch.zeros(2, 2, 128, 128))

    def forward(self, weights):
        output = F.scaled_dot_product_attention(self.query, self.key, self.value, dropout_p=0.25)
        self.output.copy_(output.detach())
        return (output * weights).sum()


def test_fused_attention_differentiates_with_the_mask_of_its_forward_pass(device):
    model, weights = AttentionProbe(), torch.randn(2, 2, 128, 128)
    trainer = eager.compile_step(model, lambda m, x: m(x), weights, device, eager.sgd(model, 0.0), "bf16")
    assert trainer.plan.devices[0].fused_attentions > 0

    def with_known_mask(model, weights):
        probabilities = (model.query @ model.key.mT / 128**0.5).softmax(-1)
        return ((probabilities * masks[-1] / 0.75) @ model.value * weights).sum()

    masks = []
    for _ in range(2):
        gradients = trainer.gradients(weights)
        trainer.step(weights)
        masks.append(model.output != 0)
        assert masks[-1].float().mean().item() == pytest.approx(0.75, abs=0.01)
        autocast, exact = (eager.gradients(model, with_known_mask, weights, p)[1] for p in ("bf16", "fp32"))
        eager.assert_within_twice(gradients, autocast, exact)
    assert (masks[0] == masks[1]).float().mean() < 0.65


def test_dropout_is_off_in_evaluation_and_on_in_the_next_step(device):
    model, batch = tiny.mlp(dropout=0.5), tiny.samples()
    expected = eager.loss_of(eager.twin(model, device).eval(), tiny.class_loss, batch)
    trainer = eager.compile_step(model, tiny.class_loss, batch, device, eager.sgd(model, 0.0))
    first = trainer.evaluate(batch)
    eager.assert_close(first, expected)
    assert len({first, trainer.step(batch).loss, trainer.step(batch).loss}) == 3
    assert trainer.evaluate(batch) == first
    assert model.training


def test_a_model_compiled_in_eval_mode_gains_dropout_with_train(device):
    model, batch = tiny.mlp(dropout=0.5).eval(), tiny.samples()
    trainer = eager.compile_step(model, tiny.class_loss, batch, device, eager.sgd(model, 0.0))
    eager.assert_close(trainer.step(batch).loss, eager.loss_of(model, tiny.class_loss, batch))
    model.train()
    assert trainer.step(batch).loss != trainer.step(batch).loss
    model.eval()
    eager.assert_close(trainer.step(batch).loss, eager.loss_of(model, tiny.class_loss, batch))


def test_deterministic_training_repeats_bit_for_bit(device, monkeypatch):
    batch = tiny.tokens(4, 128)

    def run(order):
        monkeypatch.setenv("QUIPC_CPU_SHUFFLE", str(order))
        torch.manual_seed(1)
        model = tiny.gpt2(dropout=0.1)
        optimizer = eager.adamw(model)
        options = {"deterministic": True, "clip_grad_norm": 0.5, "micro_batches": 2}
        trainer = eager.compile_step(model, tiny.lm_loss, batch, device, optimizer, "bf16", **options)
        return [trainer.step(batch).loss for _ in range(5)], eager.snapshot(model, optimizer)

    (losses, state), (other_losses, other_state) = run(1), run(2)
    assert losses == other_losses
    eager.assert_identical(state, other_state)
