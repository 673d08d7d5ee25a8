"""What export would silently drop or freeze is either kept or refused by name."""

import inspect
import random
import re

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import eager
import quipc
import tiny_models as tiny


class Block(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.total = nn.Buffer(torch.zeros(4))
        self.function = function
        self.calls, self.history, self.memory = 0, [], None

    def forward(self, x):
        return self.function(self, self.linear(x))


def mean_square(model, x):
    return model(x).square().mean()


def wrap(function):
    return nn.Sequential(nn.Linear(4, 4), Block(function))


def compile_model(model, loss_fn=mean_square, device="cpu"):
    return eager.compile_step(model, loss_fn, torch.randn(3, 4), device)


def halve(gradient):
    return gradient / 2


def swallow_errors(block, x):
    try:
        return x * x.sum().item()
    except Exception:
        return x


def infer(block, x):
    with torch.inference_mode():
        return x * 2


def count_calls(block, x):
    block.calls += 1
    return x * block.calls


def remember_previous(block, x):
    previous = x if block.memory is None else block.memory
    block.memory = x.detach()
    return x + previous


def assign_buffer(block, x):
    block.total = block.total + x.detach().sum(0)
    return x


HOST_READ = "value into Python.* Keep the value a tensor"
OUTSIDE = torch.tensor(2.0)
REFUSED = {
    "item": (lambda block, x: x / x.max().item(), HOST_READ),
    "float": (lambda block, x: x / float(x.max()), HOST_READ),
    "tolist": (lambda block, x: x * x[0].tolist()[0], HOST_READ),
    "numpy": (lambda block, x: x * x.detach().numpy().max(), HOST_READ),
    "item of a closure": (lambda block, x: x / OUTSIDE.item(), HOST_READ),
    "swallowed error": (swallow_errors, HOST_READ),
    "branch": (lambda block, x: x if x.sum() > 0 else -x, "a branch .* torch.where"),
    "layer drop": (lambda block, x: -x if torch.rand([]) < 0.1 else x, "a branch .* torch.where"),
    "boolean index": (lambda block, x: x[x > 0], "shape .* depends on a tensor's values.* torch.where"),
    "nonzero": (lambda block, x: x.nonzero().float(), "shape .* depends on a tensor's values"),
    "slice by a tensor": (lambda block, x: x[: x.argmax()], "tensor's value"),
    "tensor hook": (lambda block, x: (x.register_hook(halve), x)[1], "gradient hook halve"),
    "grad_fn hook": (lambda block, x: (x.grad_fn.register_prehook(halve), x)[1], "grad_fn"),
    "nested gradient": (lambda block, x: torch.autograd.grad(x.sum(), x)[0], r"grad\(\) is not supported"),
    "freezing": (lambda block, x: block.linear.requires_grad_(False)(x), "requires_grad"),
    "assigning data": (lambda block, x: setattr(x, "data", x.round()) or x, r"assigning to \.data"),
    "inference mode": (infer, "inference_mode"),
    "reseeding": (lambda block, x: torch.manual_seed(3) and x, "manual_seed"),
    "python counter": (count_calls, r"attribute 1\.calls carries Python state"),
    "tensor attribute": (remember_previous, r"attribute 1\.memory carries Python state"),
    "assigned buffer": (assign_buffer, r"buffer total .*copy_"),
    "plain bug": (lambda block, x: x @ x, "could not be exported: RuntimeError"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_host_logic_and_hidden_gradients_are_refused_with_their_module_and_line(name):
    function, advice = REFUSED[name]
    model = wrap(function)
    before = eager.snapshot(model)
    with pytest.raises(quipc.CompileError, match=advice) as error:
        compile_model(model)
    place = re.match(r".*test_tracing\.py:(\d+): in 1(\.linear)?: ", str(error.value))
    lines, first = inspect.getsourcelines(function)
    assert first <= int(place[1]) < first + len(lines)
    assert lines[int(place[1]) - first].strip() in str(error.value)
    eager.assert_identical(eager.snapshot(model), before)
    assert (model[1].calls, model[1].memory, model[1].linear.weight.requires_grad) == (0, None, True)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda block, x: x * random.random(), "Python's random module"),
        (lambda block, x: x * np.random.rand(), "numpy.random"),
        (lambda block, x: block.history.append(1) or x * len(block.history), r"container 1\.history"),
    ],
)
def test_python_side_effects_are_refused_and_undone(function, message):
    model, generator = wrap(function), random.getstate()
    history = model[1].history
    with pytest.raises(quipc.CompileError, match=message):
        compile_model(model)
    assert model[1].history is history
    assert history == []
    assert random.getstate() == generator


@pytest.mark.parametrize(
    ("register", "owner"),
    [
        (lambda model: model[0].weight.register_hook(halve), "0.weight"),
        (lambda model: model[0].bias.register_post_accumulate_grad_hook(halve), "0.bias"),
        (lambda model: model[1].linear.register_full_backward_hook(halve), "1.linear"),
        (lambda model: model.register_full_backward_pre_hook(halve), "the model"),
    ],
)
def test_registered_gradient_hooks_are_refused_by_name(register, owner):
    model = wrap(lambda block, x: x)
    register(model)
    with pytest.raises(quipc.CompileError, match=rf"hook halve \(.*test_tracing.py:\d+\) on {owner} "):
        compile_model(model)


def test_rope_that_adapts_to_the_length_is_refused():
    model = tiny.llama(num_hidden_layers=1, rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    with pytest.raises(quipc.CompileError, match=r"model\.rotary_emb: .*RoPE"):
        eager.compile_step(model, tiny.lm_loss, tiny.tokens(), "cpu")


def test_aliases_that_would_lose_their_link_to_a_parameter_are_refused():
    model = wrap(lambda block, x: x @ alias)
    alias = model[0].weight.T
    with pytest.raises(quipc.CompileError, match="computed from trainable ones before the step"):
        compile_model(model)
    alias = alias.detach()
    with pytest.raises(quipc.CompileError, match=r"0\.weight.* share memory"):
        compile_model(model)
    alias = torch.eye(4)
    model[1].linear.weight.data = model[0].weight.data
    with pytest.raises(quipc.CompileError, match=r"0\.weight and 1\.linear\.weight .* share memory"):
        compile_model(model)


@pytest.mark.parametrize(
    ("loss_fn", "message"),
    [
        (lambda model, x: model(x), r"scalar, but it returned a torch.float32 tensor of shape \[3, 4\]"),
        (lambda model, x: model(x).argmax(), "floating-point scalar"),
        (lambda model, x: None, "returned NoneType"),
        ("loss", "loss_fn must be a function"),
    ],
)
def test_the_loss_must_be_a_scalar(loss_fn, message):
    with pytest.raises(quipc.CompileError, match=message):
        compile_model(nn.Linear(4, 4), loss_fn)


KEPT = {
    "non-reentrant checkpointing": lambda block, x: checkpoint(
        lambda y: block.linear(y).tanh(), x, use_reentrant=False
    ),
    "straight-through by detach": lambda block, x: x + (x.round() - x).detach(),
    "layer drop at a rate of 0": lambda block, x: -x if torch.rand([]) < 0.0 else x,
    "result written to out": lambda block, x: x * torch.add(x.detach(), 1, out=torch.empty_like(x)),
    "distribution": lambda block, x: torch.distributions.Normal(x, 2.0).log_prob(x.tanh()),
    "data attribute": lambda block, x: x * x.data,
    "item of a literal": lambda block, x: x * torch.tensor(3.0).item(),
    "masked assignment": lambda block, x: x.masked_fill(x < 0, 0.5),
}


@pytest.mark.parametrize("name", KEPT)
def test_the_users_gradient_survives_export(device, name):
    model, batch = wrap(KEPT[name]), torch.randn(3, 4)
    _, expected = eager.gradients(model, mean_square, batch)
    trainer = compile_model(model, device=device)
    eager.assert_close(trainer.gradients(batch), expected)
    trainer.verify(batch)


def test_reentrant_checkpointing_gives_pytorchs_gradients(device):
    def recomputed(block, x):
        # Where no input needs a gradient, the parameters inside get none either.
        return sum(checkpoint(lambda y: block.linear(y).tanh(), y, use_reentrant=True) for y in (x, x.detach()))

    model, batch = wrap(recomputed), torch.randn(3, 4)
    twin = eager.twin(model, device)
    with pytest.warns(UserWarning, match="None of the inputs have requires_grad"):
        eager.loss_of(twin, mean_square, batch).backward()
    trainer = compile_model(model, device=device)
    eager.assert_close(trainer.gradients(batch), {name: tensor.grad for name, tensor in twin.named_parameters()})
    trainer.verify(batch)


def test_parameters_and_tensors_that_the_loss_closes_over_stay_live(device):
    model, batch, scale = nn.Linear(4, 4), torch.randn(3, 4), torch.ones(4)
    decayed = list(model.parameters())

    def loss_fn(model, x):
        return mean_square(model, x * scale.to(x.device)) + sum(p.square().sum() for p in decayed)

    trainer = compile_model(model, loss_fn, device)
    for _ in range(2):
        eager.assert_close(trainer.gradients(batch), eager.gradients(model, loss_fn, batch)[1])
        eager.assert_close(trainer.evaluate(batch), eager.loss_of(model, loss_fn, batch))
        trainer.verify(batch)
        trainer.step(batch)
        scale.mul_(3)


def test_an_attribute_that_only_carries_a_value_within_the_call_works(device):
    def keep_penalty(block, x):
        block.memory = x.abs().mean()
        return x

    def loss_fn(model, x):
        return mean_square(model, x) + model[1].memory

    model, batch = wrap(keep_penalty), torch.randn(3, 4)
    trainer = compile_model(model, loss_fn, device)
    assert model[1].memory is None
    eager.assert_close(trainer.gradients(batch), eager.gradients(model, loss_fn, batch)[1])


def test_an_unsupported_op_is_named_with_its_module_and_line():
    def singular_values(block, x):
        return torch.linalg.svdvals(x)

    with pytest.raises(quipc.CompileError) as error:
        compile_model(nn.ModuleDict({"encoder": Block(singular_values)}), lambda m, x: m["encoder"](x).sum())
    for part in ("svdvals", "encoder", f"test_tracing.py:{singular_values.__code__.co_firstlineno + 1}"):
        assert part in str(error.value)


@pytest.mark.parametrize("is_inner_enabled", [False, True])
def test_no_grad_holds_inside_autocast_blocks(device, is_inner_enabled):
    def loss_fn(model, batch):
        with torch.autocast(device, enabled=False):
            y = model(batch[0])
            with torch.autocast(device, torch.bfloat16, enabled=is_inner_enabled):
                with torch.no_grad():
                    weights = (2 * y).tanh()
                y = y * weights
            return model[-1](y).square().mean()

    model, batch = tiny.mlp(), tiny.samples()
    _, expected = eager.gradients(eager.twin(model, device), loss_fn, batch)
    eager.assert_close(eager.compile_step(model, loss_fn, batch, device).gradients(batch), expected)
