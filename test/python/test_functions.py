"""An autograd.Function trains with the backward that the user wrote, or is refused by name."""

import pytest
import torch
from torch import nn
from torch.autograd import Function
from torch.nn import functional as F

import eager
import quipc
from op_cases import check_cases


class Round(Function):
    @staticmethod
    def forward(context, x):
        return x.round()

    @staticmethod
    def backward(context, gradient):
        return gradient


class Reverse(Function):
    @staticmethod
    def forward(context, x, strength):
        context.strength = strength
        return x

    @staticmethod
    def backward(context, gradient):
        return -context.strength * gradient, None


class Sign(Function):
    @staticmethod
    def forward(x, limit=1.0):
        return x.sign()

    @staticmethod
    def setup_context(context, inputs, output):
        context.save_for_backward(inputs[0])
        context.limit = inputs[1]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context, gradient):
        gradient = gradient.clone()
        gradient[context.saved_tensors[0].abs() > context.limit] = 0
        return gradient, None


class Affine(Function):
    """Its gradients are not the true ones, and that of the bias is left to be summed."""

    @staticmethod
    def forward(context, x, weight, bias):
        context.save_for_backward(x, weight)
        return x @ weight + bias

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        for_x = gradient @ weight.sign().T if context.needs_input_grad[0] else None
        return for_x, x.T @ gradient if weight.requires_grad else None, 2 * gradient


class Largest(Function):
    """Has several results, and a backward that is not linear in their gradients."""

    @staticmethod
    def forward(context, x):
        values, positions = x.max(1)
        shares, rounded = x.softmax(1), x.round()
        context.save_for_backward(positions, shares.clone())
        context.mark_non_differentiable(rounded)
        return values, positions, rounded, shares

    @staticmethod
    def backward(context, for_values, for_positions, for_rounded, for_shares):
        positions, shares = context.saved_tensors
        spread = F.one_hot(positions, 4) * for_values[:, None]
        return shares.mul_(spread + for_shares).clamp(-0.2, 0.2)


class Nested(Function):
    @staticmethod
    def forward(context, x, y):
        return Round.apply(x) * y

    @staticmethod
    def backward(context, gradient):
        return None, Round.apply(gradient)


class Opaque(Round):
    @staticmethod
    def backward(context, gradient):
        return None


straight_through = Round.apply


def test_the_users_backward_gives_the_gradient(device):
    cases = {
        "straight_through": lambda x: (straight_through(3 * x).square(), Round.apply(x).relu_()),
        "reversal": lambda x: (Reverse.apply(x, 0.3) * x, Reverse.apply(x.square().mean(), 2)),
        "clipped": lambda x: (Sign.apply(x) * x, Sign.apply(x.T, 0.5)),
        "affine": lambda x, m, s, positive: (Affine.apply(x, m, s), Affine.apply(positive.detach(), m, s)),
        "several_results": lambda x, y: (*Largest.apply(x), Largest.apply(y)[3]),
        "unfilled": lambda x: torch.mul(*Unfilled.apply(x)),
        "nested": lambda x, y: Nested.apply(x, y) * x,
        "no_gradient": lambda x: (Opaque.apply(x) * x, Round.apply(3 * x.detach()) * x),
        "under_no_grad": lambda x: torch.no_grad()(Round.apply)(x) * x,
        "channels_last": lambda image: F.max_pool2d(Sign.apply(F.max_pool2d(image, 2, 1)) * image[..., 1:, 1:], 2),
    }
    check_cases(device, {"plain": lambda x: x * x}, cases)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_gradient_reversal_verifies_and_evaluates_with_micro_batches(device, precision):
    def loss_fn(model, x):
        features = model[0](x).tanh()
        return model[1](Reverse.apply(features, 0.5)).square().mean() + features.mean()

    model, batch = nn.Sequential(nn.Linear(32, 64), nn.Linear(64, 64)), torch.randn(16, 32)
    trainer = eager.compile_step(model, loss_fn, batch, device, precision=precision, micro_batches=2)
    trainer.verify(batch)
    eager.assert_close(trainer.evaluate(batch), eager.loss_of(model, loss_fn, batch), 1e-2)


class InPlace(Round):
    @staticmethod
    def forward(context, x):
        context.mark_dirty(x)
        return x.round_()


class Recording(Function):
    @staticmethod
    def forward(context, x, total):
        context.total = total
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        context.total.add_(gradient.sum())
        return gradient, None


class Scaled(Recording):
    @staticmethod
    def backward(context, gradient):
        return gradient * context.total, None


class Branching(Round):
    @staticmethod
    def backward(context, gradient):
        return gradient if gradient.norm() < 1 else gradient / 2


class Dropping(Round):
    @staticmethod
    def backward(context, gradient):
        return F.dropout(gradient)


class Miscounted(Reverse):
    @staticmethod
    def backward(context, gradient):
        return gradient


class Unfilled(Function):
    @staticmethod
    def forward(context, x):
        context.set_materialize_grads(False)
        return x * 2, x * 3

    @staticmethod
    def backward(context, first, second):
        return first if second is None else -first * second


@torch.library.custom_op("tests::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


double.register_fake(torch.empty_like)
double.register_autograd(lambda context, gradient: 2 * gradient)

REFUSED = {
    "in place": (lambda x, total: InPlace.apply(x), "InPlace changes its input in place"),
    "side effect": (lambda x, total: Recording.apply(x, total), "may change only tensors that it makes itself"),
    "later write": (lambda x, total: Scaled.apply(x, total) + total.add_(1), "that the backward .* reads"),
    "branch": (lambda x, total: Branching.apply(x), "a branch on a tensor's value"),
    "dropout": (lambda x, total: Dropping.apply(x), "cannot pass the gradient through dropout"),
    "miscounted": (lambda x, total: Miscounted.apply(x, 1), "Miscounted.backward returns 1 gradients for 2 inputs"),
    "unused result": (lambda x, total: Unfilled.apply(x)[0], r"Unfilled calls set_materialize_grads\(False\)"),
    "custom op": (lambda x, total: double(x), "tests_double.* is opaque"),
    "custom op without a gradient": (lambda x, total: x * double(total), r"tests\.double.* is opaque"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_a_compiled_backward_cannot_do_is_refused(name):
    function, message = REFUSED[name]
    model = nn.Linear(4, 4)
    model.total = nn.Buffer(torch.ones(()))
    with pytest.raises(quipc.CompileError, match=message) as error:
        eager.compile_step(model, lambda model, x: function(model(x), model.total).sum(), torch.randn(3, 4), "cpu")
    assert "test_functions.py" in str(error.value)
