"""`accumulate="mean"` gives the unsplit batch's result, or names the line that prevents it."""

import random
import subprocess

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import eager
import families
import quipc
import tiny_models as tiny
from quipc._engine.files import native_file

CLASSES = 4


def network(*middle):
    model = nn.Sequential(nn.Linear(6, 8), *middle, nn.Tanh(), nn.Linear(8, CLASSES)).double()
    model.register_buffer("centre", torch.zeros(CLASSES, dtype=torch.float64))
    model.register_buffer("recent", torch.zeros((), dtype=torch.float64))
    model.register_buffer("calls", torch.zeros((), dtype=torch.int64))
    return model


def samples(rows=12):
    x, weight = torch.randn(rows, 6, dtype=torch.float64), torch.rand((), dtype=torch.float64)
    return {"x": x, "y": torch.randint(CLASSES, (rows,)), "weight": weight}


def penalty(model):
    return sum(parameter.square().sum() for parameter in model.parameters())


class ClipGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient.clamp(-0.01, 0.01))


class FusedLoss(torch.autograd.Function):
    """Like a fused kernel, it has the weight's gradient ready after its forward pass."""

    @staticmethod
    def forward(ctx, y, weight):
        out = y @ weight
        ctx.save_for_backward(2 * out @ weight.T / out.numel(), 2 * y.T @ out / out.numel())
        return out.square().mean()

    @staticmethod
    def backward(ctx, gradient):
        return tuple(gradient * saved for saved in ctx.saved_tensors)


class TwoOutputs(torch.autograd.Function):
    forward = staticmethod(lambda ctx, y: (y.clone(), y.sum(1)))
    backward = staticmethod(lambda ctx, own, summed: 2 * own + summed[:, None])


def positions(y):
    return torch.arange(len(y), device=y.device)


# Each takes the model, its output and the batch.
SEPARABLE = {
    "penalty over the rows": lambda m, y, b: penalty(m) / len(y),
    "sum over a constant": lambda m, y, b: y.square().sum() / 100,
    "sum over the rows": lambda m, y, b: 0.3 * y.tanh().sum() * (1 / len(y) / 0.7),
    "rows inside a row": lambda m, y, b: (y / len(y)).cos().mean() * y.numel() ** 0.5,
    "branch on the rows": lambda m, y, b: y.mean() if len(y) > 6 else y.sum(),
    "scalar": lambda m, y, b: b["weight"] * y.abs().mean(),
    "labels": lambda m, y, b: F.cross_entropy(y, b["y"], ignore_index=0, label_smoothing=0.1),
    "own label": lambda m, y, b: y.log_softmax(1)[positions(y), b["y"]].mean(),
    "own position": lambda m, y, b: (y.sum(1) * 0.9 ** positions(y)).sum(),
    "two views": lambda m, y, b: F.mse_loss(*m(torch.cat([b["x"], -b["x"]])).chunk(2)),
    "standardized inputs": lambda m, y, b: m((b["x"] - b["x"].mean(0)) / b["x"].std(0)).square().mean(),
    "class frequencies": lambda m, y, b: (y[:, 0] / F.one_hot(b["y"], CLASSES).sum(0)[b["y"]]).sum(),
    "product over the rows": lambda m, y, b: ((y.T @ b["x"]) * m[0].weight[:CLASSES]).sum(),
    "learned weight": lambda m, y, b: y.square().mean() * (-m[0].bias[0]).exp() + m[0].bias[0],
    "state of the batch's size": lambda m, y, b: (m[0].bias[:CLASSES].expand(len(y), -1).sin() * y).mean(),
    "clipped gradient": lambda m, y, b: ClipGradient.apply(y).square().mean(),
    "two outputs": lambda m, y, b: sum(output.sin().mean() for output in TwoOutputs.apply(y)),
    "fused loss": lambda m, y, b: FusedLoss.apply(y, m[0].weight[:CLASSES]),
}


def with_metrics_and_buffers(terms):
    def loss_fn(model, batch):
        y = model(batch["x"])
        values = {name: term(model, y - model.centre.clone(), batch) for name, term in terms.items()}
        model.centre.lerp_(y.detach().mean(0), 0.5)
        model.calls += 1
        loss, hits = sum(values.values()), y.argmax(1) == batch["y"]
        model.recent.lerp_(y.detach().square().mean(), 0.1)
        others = {"exp": (loss / 10).exp(), "largest": y.max(), "precision": hits.sum() / (y[:, 0] > -9).sum()}
        return loss, values | others

    return loss_fn


def assert_steps_match(model, loss_fn, batches, device, **options):
    twin = eager.twin(model, device)
    trainer = eager.compile_step(model, loss_fn, batches[0], device, eager.sgd(model, 0.01), **options)
    for batch in batches:
        twin.zero_grad()
        loss, metrics = loss_fn(twin, eager.to_device(batch, device))
        loss.backward()
        eager.assert_close(trainer.gradients(batch), {name: p.grad for name, p in twin.named_parameters()}, 1e-6)
        eager.sgd(twin, 0.01).step()
        result = trainer.step(batch)
        eager.assert_close({"loss": result.loss, **result.metrics}, {"loss": loss, **metrics}, 1e-6)
        eager.assert_close(eager.snapshot(model), eager.snapshot(twin), 1e-6)
    return trainer


@pytest.mark.parametrize(("stages", "micro_batches", "short"), [(1, 3, 7), (1, 12, 1), (2, 2, 10)])
def test_whatever_adds_up_over_the_rows_gives_the_unsplit_batchs_result(device, stages, micro_batches, short):
    terms = SEPARABLE if short == 7 else dict(list(SEPARABLE.items())[stages:8:2])
    batches = [samples(), samples(), samples(short)]
    batches[-1]["y"][0] = 1
    options = {"stages": stages, "micro_batches": micro_batches}
    trainer = assert_steps_match(network(), with_metrics_and_buffers(terms), batches, device, **options)
    trainer.verify(batches[-1])


def test_rows_that_belong_together_stay_together(device):
    def loss_fn(model, batch):
        y = model(batch["x"])
        pairs = {"strided": F.softplus(y[1::2] - y[::2]).mean(), "viewed": y.view(-1, 2, CLASSES).prod(1).mean()}
        return sum(pairs.values()), pairs

    assert_steps_match(network(), loss_fn, [samples(), samples(10)], device, micro_batches=3)


def test_random_sums_of_terms_match_in_any_division():
    generator = random.Random(0)
    for _ in range(2):
        terms = dict(generator.sample(sorted(SEPARABLE.items()), 4))
        size, count = generator.randint(1, 5), generator.randint(2, 4)
        batches = [samples(size * count), samples(generator.randint(2, size * count))]
        for batch in batches:
            batch["y"][0] = 1
        assert_steps_match(network(), with_metrics_and_buffers(terms), batches, "cpu", micro_batches=count)


def test_a_short_batch_keeps_the_size_of_its_micro_batches():
    model = tiny.mlp()
    trainer = eager.compile_step(model, tiny.class_loss, tiny.samples(32), "cpu", micro_batches=2)
    full, short = (trainer.profile(tiny.samples(rows)).kernels for rows in (32, 31))
    assert len(short) < 1.5 * len(full)


COUPLED = {
    "negatives": lambda m, y, b: F.cross_entropy(y @ y.T, positions(y)),
    "mixup": lambda m, y, b: m(0.6 * b["x"] + 0.4 * b["x"].flip(0)).mean(),
    "halves": lambda m, y, b: F.mse_loss(*y.chunk(2)),
    "centred": lambda m, y, b: (y - y.mean(0)).square().mean(),
    "root": lambda m, y, b: y.square().mean().sqrt(),
    "largest": lambda m, y, b: y.max(),
    "model's own count": lambda m, y, b: y.relu().sum() / (y > 0).sum(),
    "running sum": lambda m, y, b: y.cumsum(0).square().mean(),
    "clipped weight": lambda m, y, b: (y * ClipGradient.apply(m[0].bias[0])).mean(),
}


@pytest.mark.parametrize("name", COUPLED)
def test_what_does_not_add_up_is_refused_with_its_line(name):
    model, term = network(), COUPLED[name]
    line = ClipGradient.backward.__code__.co_firstlineno if "clipped" in name else term.__code__.co_firstlineno
    with pytest.raises(quipc.CompileError, match=rf'(?s)12 micro-batches.*"average".*test_splitting.py:{line}\b'):
        eager.compile_step(model, lambda m, b: term(m, m(b["x"]), b), samples(), "cpu", micro_batches=12)


def test_batch_norm_and_a_buffer_of_rows_are_refused():
    with pytest.raises(quipc.CompileError, match=r"(?s)affect each other.*in 1 at"):
        eager.compile_step(network(nn.BatchNorm1d(8)), lambda m, b: m(b["x"]).mean(), samples(), "cpu", micro_batches=2)
    model = network()
    model.register_buffer("bank", torch.zeros(12, CLASSES))
    with pytest.raises(quipc.CompileError, match="keeps the rows of a batch in a buffer"):
        eager.compile_step(
            model, lambda m, b: m(b["x"]).mean() + m.bank.copy_(b["x"][:, :4]).mean(), samples(), "cpu", micro_batches=2
        )


def test_the_parts_agree_on_a_draw_that_they_share(device):
    def loss_fn(model, x):
        kept, common = torch.rand(x.shape, device=x.device) < 0.5, torch.rand((), device=x.device)
        own = torch.rand_like(x)
        return (model[0] * x * kept).sum() / kept.sum() + (model[1] * x * common).sum() + (model[2] * x * own).sum()

    model, x = nn.ParameterList(torch.zeros(8, 64) for _ in range(3)), torch.ones(8, 64)
    masked, common, own = eager.compile_step(model, loss_fn, x, device, micro_batches=4).gradients(x).values()
    eager.assert_close(masked.sum(), 1.0)
    assert len(common.unique()) == 1
    assert len(own.unique()) > 500


def test_an_index_that_only_a_count_uses_is_still_checked():
    def loss_fn(model, batch):
        return model(batch["x"]).sum() / model.centre.add(1)[batch["y"]].sum()

    batch = samples()
    trainer = eager.compile_step(network(), loss_fn, batch, "cpu", micro_batches=3)
    batch["y"][9] = 77
    with pytest.raises(quipc.InputError, match=r"y.*9"):
        trainer.gradients(batch)


def test_an_archive_serves_each_way_of_accumulating(tmp_path):
    def plan(*flags):
        command = [native_file("bin/quipc"), "compile", path, "--target=cpu", "--emit=mlir", "--stop-after=import"]
        process = subprocess.run([*command, *flags], capture_output=True, text=True, check=False)
        return process.stdout + process.stderr

    def loss_fn(model, batch):
        return model(batch["x"]).mean() + penalty(model) / len(batch["x"])

    path = tmp_path / "model.pt2"
    quipc.export(network(), loss_fn, samples(), path, precision="fp32", micro_batches=4, ranks=2)
    assert "dense<2.400000e+01>" in plan("--ranks=2")
    assert "dense<3.000000e+00>" in plan("--accumulate=average", "--ranks=5")
    assert "Export it with ranks=3" in plan("--ranks=3")


def test_a_mixture_of_experts_splits_with_its_mask_and_its_routing(device):
    model, loss_fn, batch = families.OTHERS["mixtral"]()
    loss, gradients = eager.gradients(model.eval(), loss_fn, batch)
    trainer = eager.compile_step(model, loss_fn, batch, device, micro_batches=3)
    eager.assert_close(trainer.gradients(batch), gradients)
    eager.assert_close(trainer.step(batch).loss, loss)
