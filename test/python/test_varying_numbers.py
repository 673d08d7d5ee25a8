"""A number that changes is an input of the step, whatever arithmetic and whichever op it passes through."""

import math
import types
from math import cos

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import eager
import quipc
import tiny_models as tiny
from twins import Work, assert_same_loop, counting_work, mlp, mse, refusal, rows

SCHEDULE, CLASSES = np.linspace(0.1, 0.9, 10), torch.tensor([0, 1, 2, -100, 1, 2, 0, 0])


def assign(x, a):
    x = x.clone()
    x[:, 0] = a
    return x


def update(x, a):
    x = x.clone()
    x *= a
    x += a
    return x.div_(a + 1).clamp_(max=a)


# Of a tensor, a float between 0 and 1, and an integer.
USES = {
    "operators": lambda x, a, n: (a * x + n) / a - (a - x) * (1 / (x.abs() + n)) + a / (x.abs() + 1),
    "powers": lambda x, a, n: x.abs() ** (a + 1) + a**x + x**n + torch.pow(x, n) % a,
    "in place": lambda x, a, n: update(x, a),
    "alpha": lambda x, a, n: torch.add(x, x.sin(), alpha=a).sub(1, alpha=n),
    "comparison": lambda x, a, n: x * (x > a) + (a >= x),
    "integers": lambda x, a, n: x * (torch.arange(3, device=x.device) < n) * (torch.arange(3, device=x.device) + n),
    "clamp": lambda x, a, n: x.clamp(-a, a) + torch.clamp(x, min=a) + x.clamp_max(a / 2),
    "where": lambda x, a, n: torch.where(x > 0, x, a) + x.where(x < 0, a) + x.masked_fill(x > 0, a),
    "assignment": lambda x, a, n: assign(x, a),
    "lerp": lambda x, a, n: torch.lerp(x, x.cos(), a).addcmul(x, x, value=a),
    "activations": lambda x, a, n: F.leaky_relu(x, a) + F.softplus(x, a) + F.hardtanh(x, -a, a),
    "constructors": lambda x, a, n: x * torch.tensor(a) * x.new_tensor([a, 1, n]) + torch.full_like(x, a),
    "smoothing": lambda x, a, n: F.cross_entropy(x, CLASSES.to(x.device), label_smoothing=a),
    "robust losses": lambda x, a, n: F.smooth_l1_loss(x, x.cos(), beta=a) + F.huber_loss(x, -x, "sum", delta=a),
    "margins": lambda x, a, n: (
        F.margin_ranking_loss(x[0], x[1], x[2].sign(), a) + F.triplet_margin_loss(x, -x, x.sin(), a)
    ),
    "distribution": lambda x, a, n: torch.distributions.Normal(0.5, a).log_prob(x),
    "attention": lambda x, a, n: F.scaled_dot_product_attention(x[None], x[None], x[None], scale=a),
    "warm-up": lambda x, a, n: x * min(1, n / 3) * max(0.3, a),
    "math": lambda x, a, n: x * math.exp(-n / 10) * cos(math.pi * a) * round(a, 1) * abs(-a),
    "numpy": lambda x, a, n: x * np.exp(-a) * np.clip(n, 2, 3),
    "conversions": lambda x, a, n: x * float(n) * int(a * 10),
    "table": lambda x, a, n: x * SCHEDULE[n],
}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_every_use_takes_the_number_at_run_time(device, precision):
    state = types.SimpleNamespace(a=0.9, n=1)

    def loss_fn(model, batch):
        x = model(batch[0])
        terms = {name: use(x, state.a, state.n).float().square().mean() for name, use in USES.items()}
        return sum(term.log1p() for term in terms.values()), terms

    model, batch = mlp().to(device), eager.to_device(rows(), device)
    with counting_work() as work:
        trainer = eager.compile_step(model, loss_fn, batch, device, eager.sgd(model, 0.01), precision)
        for state.a, state.n in ((0.9, 1), (0.6, 2), (0.25, 3), (0.4, 4)):
            expected = eager.loss_of(model, loss_fn, batch, precision)[1]
            if precision == "fp32":
                gradients = eager.gradients(model, lambda *args: loss_fn(*args)[0], batch)[1]
                eager.assert_close(trainer.gradients(batch), gradients)
            eager.assert_close(trainer.step(batch).metrics, expected, 1e-4 if precision == "fp32" else 3e-2)
    assert work.compiles == 2


@pytest.mark.parametrize("options", [{"micro_batches": 2}, {"stages": 2}])
def test_an_annealed_weight_with_micro_batches_stages_evaluation_and_a_short_batch(device, options):
    def loop(run):
        beta = 0

        def loss_fn(model, batch):
            return mse(model, batch) + beta * model(batch[0]).abs().mean()

        run.start(mlp(), loss_fn, **options)
        for beta in (0, 0.25, 0.5, 1):  # noqa: B007
            run.step()
            run.step(batch=[tensor[:4] for tensor in run.batch])
            run.evaluate()
        run.verify()

    assert assert_same_loop(loop, device).compiles <= 5


def test_padding_is_judged_for_every_value_of_a_weight():
    def loop(run):
        weight, batch = 0.0, tiny.tokens(4, 16)
        short = {name: tensor[:, :5] for name, tensor in batch.items()}

        def loss_fn(model, batch):
            return tiny.bigram_loss(model, batch) + weight * model(batch["input_ids"]).logsumexp(-1).square().mean()

        run.start(tiny.bigram(), loss_fn, batch=batch, buckets=[16])
        for weight in (0.0, 0.1, 0.0, 0.2):  # noqa: B007
            run.step(batch=short)

    assert_same_loop(loop)


def test_adapters_numbers_vary_although_that_changes_the_trainers_memory(device):
    def loop(run):
        model = tiny.lora(tiny.llama(num_hidden_layers=1), lora_dropout=1e-12)
        run.start(model, tiny.uncached_lm_loss, eager.sgd(model, 0), tiny.tokens(2, 8), precision="bf16")
        for scaling in (8.0, 0.5, 16.0):
            for module in model.modules():
                if hasattr(module, "lora_A"):
                    module.scaling["default"], module.lora_dropout["default"].p = scaling, scaling * 1e-12
            run.step()

    assert assert_same_loop(loop, device, tolerance=5e-3) == Work(exports=2, compiles=1)


def test_a_branch_on_a_number_compiles_each_side_once():
    def loop(run):
        step = 0
        run.start(mlp(), lambda m, b: mse(m, b) + (m(b[0]).abs().mean() if step % 3 == 2 else 0))
        for step in range(7):  # noqa: B007
            run.step()

    assert assert_same_loop(loop) == Work(exports=2, compiles=1)


def test_an_element_of_an_array_varies():
    def loop(run):
        weights = np.zeros(2)
        run.start(mlp(), lambda m, b: mse(m, b) + weights[1] * m(b[0]).abs().mean())
        for weights[1] in (0, 0.1, 0.2, 0.3):
            run.step()

    assert assert_same_loop(loop) == Work(exports=1, compiles=1)


DRAWS = {
    "normal_": (lambda x, a: torch.empty_like(x).normal_(std=a), lambda a: (0, a)),
    "normal": (lambda x, a: torch.normal(a, 2 * a, x.shape, device=x.device), lambda a: (a, 2 * a)),
    "uniform_": (lambda x, a: torch.empty_like(x).uniform_(0, a), lambda a: (a / 2, a / 12**0.5)),
    "bernoulli_": (lambda x, a: torch.empty_like(x).bernoulli_(a), lambda a: (a, (a - a * a) ** 0.5)),
}


def test_the_parameters_of_draws_vary(device):
    def loss_fn(model, x):
        draws = {name: draw(x, model.a) for name, (draw, _) in DRAWS.items()}
        return model(x).mean(), {f"{name} {i}": (d.mean(), d.std())[i] for name, d in draws.items() for i in (0, 1)}

    model, batch = nn.Linear(2, 1), torch.ones(10000, 2)
    model.a = 0.9
    with counting_work() as work:
        trainer = eager.compile_step(model, loss_fn, batch, device)
        for model.a in (0.2, 0.6):
            expected = {f"{name} {i}": moments(model.a)[i] for name, (_, moments) in DRAWS.items() for i in (0, 1)}
            assert trainer.step(batch).metrics == pytest.approx(expected, abs=0.03)
    assert work.compiles == 2
    trainer.verify(batch)


def test_batch_norms_momentum_varies():
    def loop(run):
        model = run.start(mlp(nn.BatchNorm1d(8)))
        for model[1].momentum in (0.1, 0.5, 0.2):
            run.step()

    assert assert_same_loop(loop).compiles == 1


@pytest.mark.parametrize("layer", [nn.Dropout, nn.Dropout1d])
def test_a_dropout_rate_varies_and_verifies(device, layer):
    model = nn.Sequential(nn.Linear(1, 1), layer(0.1))

    def loss_fn(model, x):
        kept = model[1](x)
        return (kept * model[0](x[:, :, :1])).mean(), {"dropped": (kept == 0).float().mean(), "largest": kept.max()}

    batch = torch.ones(100, 100, 2)
    with counting_work() as work:
        trainer = eager.compile_step(model, loss_fn, batch, device)
        for model[1].p in (0.1, 0.5, 0.8, 0, 1.0):
            metrics = trainer.step(batch).metrics
            assert metrics["dropped"] == pytest.approx(model[1].p, abs=0.02)
            assert metrics["largest"] == pytest.approx(1 / (1 - model[1].p) if model[1].p < 1 else 0)
    assert work.compiles == 2
    model[1].p = 0.7
    assert trainer.verify(batch).dropout_disabled


@pytest.mark.parametrize(
    "use",
    [
        lambda x, n: x[:, :n].sum(1),
        lambda x, n: x * (2 if type(n) is int else 3) * n,
        lambda x, n: x * len("ab" * n),
    ],
)
def test_a_number_that_cannot_vary_compiles_for_each_value(use):
    def loop(run):
        n = 1
        run.start(mlp(), lambda model, batch: use(model(batch[0]), n).square().mean() / 10)
        for n in (1, 2, 3, 1, 2):  # noqa: B007
            run.step()

    assert assert_same_loop(loop).compiles == 2


def test_a_compile_in_every_step_is_refused_with_its_cause():
    def loop(run):
        model = run.start(mlp(nn.ELU()))
        for step in range(8):
            model[1].alpha = step + 2.0
            run.step()
        model[1].alpha = 20.0

    refusal(loop, r"1\.alpha has made the step compile again 8 times in a row")


def test_a_value_that_the_loss_cannot_take_is_its_error():
    model, batch = mlp(), rows()
    model.temperature = 1.0
    trainer = eager.compile_step(model, lambda m, b: mse(m, b) * (1 / m.temperature), batch, "cpu")
    model.temperature = 2.0
    trainer.step(batch)
    model.temperature = 0.0
    with pytest.raises(quipc.CompileError, match="ZeroDivisionError"):
        trainer.step(batch)
