"""Stock models: the loss, every gradient and 20 scheduled steps against eager PyTorch."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import eager
import tiny_models as tiny

BF16_ROUNDING = 2**-8
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 10000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN_ROPE = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 4.0, "original_max_position_embeddings": 64}


class Case(NamedTuple):
    model: Callable
    loss_fn: Callable
    batch: Callable


def regression_mlp():
    return nn.Sequential(nn.Linear(24, 67), nn.SiLU(), nn.Linear(67, 65, bias=False), nn.Sigmoid(), nn.Linear(65, 70))


CASES = {
    "mlp": Case(tiny.mlp, tiny.class_loss, tiny.samples),
    "mlp-odd-sizes": Case(
        regression_mlp,
        lambda model, batch: F.mse_loss(model(batch[0]), batch[1]),
        lambda: [torch.randn(3, 7, 24), torch.randn(3, 7, 70)],
    ),
    "llama": Case(tiny.llama, tiny.uncached_lm_loss, lambda: tiny.tokens(length=128)),
    "llama-right-padded-scaled-rope": Case(
        lambda: tiny.llama(rope_parameters=dict(LLAMA3_ROPE)), tiny.lm_loss, lambda: tiny.tokens(3, 128, "right")
    ),
    "llama-left-padded-untied-yarn": Case(
        lambda: tiny.llama(rope_parameters=dict(YARN_ROPE), tie_word_embeddings=False, num_key_value_heads=4),
        tiny.uncached_lm_loss,
        lambda: tiny.tokens(3, 37, "left"),
    ),
    "gpt2": Case(tiny.gpt2, tiny.lm_loss, lambda: tiny.tokens(length=128)),
    "lora-llama": Case(lambda: tiny.lora(tiny.llama()), tiny.lm_loss, tiny.tokens),
    "lora-gpt2-padded": Case(lambda: tiny.lora(tiny.gpt2()), tiny.lm_loss, lambda: tiny.tokens(padding="right")),
    "lora-llama-bf16-base": Case(
        lambda: tiny.lora(tiny.llama().bfloat16()), tiny.uncached_lm_loss, lambda: tiny.tokens(length=128)
    ),
}
RUNS = [(name, "fp32") for name in CASES if "bf16" not in name] + [(name, "bf16") for name in CASES]


class Loop:
    """A model with its optimizer and a schedule that changes both the rate and beta1."""

    def __init__(self, model):
        self.model = model
        self.optimizer = eager.adamw(model, weight_decay=0.1)
        self.scheduler = torch.optim.lr_scheduler.OneCycleLR(self.optimizer, 2e-3, total_steps=21)

    def train(self, step, batches):
        losses = []
        for batch in batches:
            losses.append(step(batch))
            self.scheduler.step()
        return losses, {name: p.detach() for name, p in self.model.named_parameters() if p.requires_grad}

    def train_eagerly(self, loss_fn, batches, precision):
        return self.train(lambda batch: eager.step(self.model, loss_fn, batch, self.optimizer, precision), batches)


@pytest.mark.filterwarnings("error:.*lr_scheduler")
@pytest.mark.parametrize(("name", "precision"), RUNS)
def test_gradients_and_twenty_steps_match_pytorch(device, name, precision):
    build, loss_fn, make_batch = CASES[name]
    model = build()
    ours, exact, autocast = Loop(model), Loop(eager.twin(model, device).float()), Loop(eager.twin(model, device))
    frozen = {name: p.detach().clone() for name, p in model.named_parameters() if not p.requires_grad}
    # No batch is the example, so that nothing of it can be compiled in.
    trainer = eager.compile_step(model, loss_fn, make_batch(), device, ours.optimizer, precision)
    batches = [make_batch() for _ in range(20)]

    gradients = trainer.gradients(batches[0])
    _, exact_gradients = eager.gradients(exact.model, loss_fn, batches[0])
    if precision == "fp32":
        eager.assert_close(gradients, exact_gradients)
    else:
        _, autocast_gradients = eager.gradients(autocast.model, loss_fn, batches[0], "bf16")
        eager.assert_within_twice(gradients, autocast_gradients, exact_gradients)
    assert trainer.verify(batches[0]).gradients.keys() == gradients.keys() == trainer.plan.trainable.keys()

    losses, weights = ours.train(lambda batch: trainer.step(batch).loss, batches)
    exact_losses, exact_weights = exact.train_eagerly(loss_fn, batches, "fp32")
    if precision == "fp32":
        eager.assert_close({"losses": losses, **weights}, {"losses": exact_losses, **exact_weights})
    else:
        autocast_losses, autocast_weights = autocast.train_eagerly(loss_fn, batches, "bf16")
        eager.assert_within_twice(
            {"losses": losses, **weights},
            {"losses": autocast_losses, **autocast_weights},
            {"losses": exact_losses, **exact_weights},
        )
    assert all(torch.equal(model.get_parameter(name).cpu(), value) for name, value in frozen.items())


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_gpt2_with_dropout_verifies_evaluates_and_learns(device, precision):
    model, batch = tiny.gpt2(dropout=0.1), tiny.tokens(length=128)
    trainer = eager.compile_step(model, tiny.lm_loss, batch, device, eager.adamw(model, 3e-3), precision)
    assert "Dropout was off" in str(trainer.verify(batch))
    before = trainer.evaluate(batch)
    for _ in range(20):
        trainer.step(batch)
    expected = eager.loss_of(eager.twin(model, device).eval(), tiny.lm_loss, batch)
    eager.assert_close(trainer.evaluate(batch), expected, BF16_ROUNDING if precision == "bf16" else 1e-4)
    assert expected < before - 0.5


def test_lora_with_dropout_on_a_bf16_gpt2_verifies(device):
    model, batch = tiny.lora(tiny.gpt2(dropout=0.1).bfloat16(), lora_dropout=0.1), tiny.tokens()
    report = eager.compile_step(model, tiny.lm_loss, batch, device, precision="bf16").verify(batch)
    assert report.dropout_disabled
    assert len(report.gradients) == 16


def test_stock_attention_is_fused_and_takes_any_mask_at_run_time(device):
    model, batch = tiny.llama(), tiny.tokens(4, 128, "right")
    trainer = eager.compile_step(model, tiny.lm_loss, batch, device, precision="bf16", micro_batches=2)
    plan = trainer.plan.devices[0]
    assert plan.fused_attentions > 0
    assert plan.general_attentions == ()
    trainer.verify(tiny.tokens(4, 128, "left"))
    batch["attention_mask"][:, 5:30:2] = 0
    trainer.verify(batch)


def test_the_trained_model_saves_and_loads_with_its_weights_tied(device, tmp_path):
    import transformers

    model, batch = tiny.llama(num_hidden_layers=1), transformers.BatchEncoding(tiny.tokens())
    trainer = eager.compile_step(model, lambda m, b: m(b.input_ids, labels=b.labels).loss, batch, device)
    before = trainer.step(batch).loss
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    after = trainer.step(batch).loss
    eager.assert_close(loaded(**batch).loss, after)
    assert after < before
