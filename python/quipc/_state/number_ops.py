"""Rewrites PyTorch calls that take a varying number as calls that take a tensor. Any other call pins the number."""

import inspect
import numbers
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from quipc._state.numbers import Varying, find_varying, pinned
from quipc._state.places import is_a

# Each takes the call's arguments, and may return NotImplemented.
_RULES: dict[str, Callable[..., Any]] = {}


def _rule(names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(rule: Callable[..., Any]) -> Callable[..., Any]:
        _RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _varies(value: object) -> bool:
    return is_a(value, Varying)


def _is_integral(value: object) -> bool:
    return isinstance(value, numbers.Integral)


def _own_type(number: Any) -> torch.dtype:
    is_integral = number.tape.apply(_is_integral, number) if _varies(number) else _is_integral(number)
    return torch.int64 if is_integral else torch.get_default_dtype()


def _scalar(number: Any, dtype: torch.dtype, device: Any) -> Tensor:
    if _varies(number):
        return number.tape.output(number).to(device=device, dtype=dtype)  # type: ignore[no-any-return]
    return torch.full((), number, dtype=dtype, device=device)


def _beside(x: Tensor, number: Any) -> Any:
    """As a tensor that promotes with x as the number would."""
    if number is None or is_a(number, Tensor):
        return number
    return _scalar(number, x.dtype if x.is_floating_point() else _own_type(number), x.device)


def _arithmetic(op: Callable[[Any, Any], Tensor], left: Any, right: Any) -> Any:
    """PyTorch does not round the number to a 16-bit operand's type."""
    x = left if is_a(left, Tensor) else right
    if not is_a(x, Tensor):
        return NotImplemented
    is_narrow = x.is_floating_point() and x.dtype.itemsize < 4
    wide = x.float() if is_narrow else x
    result = op(*(wide if operand is x else _beside(wide, operand) for operand in (left, right)))
    stays_wide = op is torch.pow and torch.is_autocast_enabled(x.device.type)
    return result.type_as(x) if is_narrow and not stays_wide and result.is_floating_point() else result


def _binary_rule(op: Callable[[Any, Any], Tensor], *, is_reflected: bool = False) -> Callable[..., Any]:
    def rule(input: Any, other: Any = None, *, alpha: Any = None, exponent: Any = None) -> Any:
        left, right = input, exponent if other is None else other
        left, right = (right, left) if is_reflected else (left, right)
        if alpha is not None:
            right = right * alpha
        return _arithmetic(op, left, right) if _varies(left) or _varies(right) else op(left, right)

    return rule


def _comparison_rule(op: Callable[[Any, Any], Tensor]) -> Callable[..., Any]:
    return lambda input, other: op(input, _beside(input, other)) if is_a(input, Tensor) else NotImplemented


_ARITHMETIC: dict[Any, str] = {
    torch.add: "add",
    torch.sub: "sub subtract",
    torch.mul: "mul multiply",
    torch.div: "div divide truediv true_divide",
    torch.floor_divide: "floordiv floor_divide",
    torch.remainder: "mod remainder",
    torch.pow: "pow",
}
for _op, _names in _ARITHMETIC.items():
    _rule(_names)(_binary_rule(_op))
    _rule(" ".join(f"r{name}" for name in _names.split()))(_binary_rule(_op, is_reflected=True))
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    _rule(_name)(_comparison_rule(getattr(operator, _name)))


@_rule("clamp clip clamp_min")
def _clamp(input: Tensor, min: Any = None, max: Any = None) -> Any:
    """Unlike `clamp` with tensors, this passes the whole gradient at a bound."""
    for bound, is_beyond in ((min, torch.lt), (max, torch.gt)):
        if bound is not None:
            bound = _beside(input, bound)
            input = torch.where(is_beyond(input, bound), bound, input)
    return input


@_rule("clamp_max")
def _clamp_max(input: Tensor, max: Any) -> Any:
    return _clamp(input, None, max)


@_rule("where")
def _where(condition: Tensor, input: Any, other: Any) -> Any:
    if condition.dtype != torch.bool:  # the method, whose first argument is a branch
        condition, input = input, condition
    elif is_a(input, Tensor) and input.dtype == torch.bool:
        return NotImplemented
    like = next((value for value in (input, other) if is_a(value, Tensor)), condition)
    return torch.where(condition, _beside(like, input), _beside(like, other))


@_rule("masked_fill")
def _masked_fill(input: Tensor, mask: Tensor, value: Any) -> Any:
    return torch.where(mask, _scalar(value, input.dtype, input.device), input)


@_rule("lerp")
def _lerp(input: Tensor, end: Tensor, weight: Any) -> Any:
    return input + (end - input) * weight


@_rule("addcmul")
def _addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Any) -> Any:
    return input + tensor1 * tensor2 * value


@_rule("addcdiv")
def _addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Any) -> Any:
    return input + tensor1 / tensor2 * value


@_rule("leaky_relu")
def _leaky_relu(input: Tensor, negative_slope: Any) -> Any:
    return torch.where(input > 0, input, input * negative_slope)


@_rule("softplus")
def _softplus(input: Tensor, beta: Any = 1, threshold: Any = 20) -> Any:
    return functional.softplus(input * beta, 1, threshold) / beta if _varies(beta) else NotImplemented


def _full(size: Any, value: Any, dtype: torch.dtype | None, device: Any) -> Any:
    if not _varies(value):
        return NotImplemented
    return _scalar(value, dtype or _own_type(value), device or torch.get_default_device()).expand(pinned(size)).clone()


@_rule("full")
def _full_of_size(size: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Any:
    return _full(size, fill_value, dtype, device)


@_rule("full_like fill")
def _full_like(input: Tensor, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Any:
    return _full(input.shape, fill_value, dtype or input.dtype, device or input.device)


@_rule("new_full")
def _new_full(input: Tensor, size: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Any:
    return _full(size, fill_value, dtype or input.dtype, device or input.device)


@_rule("tensor as_tensor asarray")
def _tensor(data: Any, dtype: Any = None, device: Any = None) -> Any:
    def types(value: Any) -> list[torch.dtype]:
        return [kind for item in value for kind in types(item)] if is_a(value, (list, tuple)) else [_own_type(value)]

    def build(value: Any) -> Tensor:
        if is_a(value, (list, tuple)):
            return torch.stack(list(map(build, value)))
        return _scalar(value, dtype, device or torch.get_default_device())

    dtype = dtype or next((kind for kind in types(data) if kind.is_floating_point), torch.int64)
    return build(data).clone()


@_rule("new_tensor")
def _new_tensor(input: Tensor, data: Any, dtype: Any = None, device: Any = None) -> Any:
    return _tensor(data, dtype or input.dtype, device or input.device)


@_rule("setitem")
def _set_item(input: Tensor, index: Any, value: Any) -> Any:
    if not _varies(value):
        return NotImplemented
    input[pinned(index)] = _scalar(value, input.dtype, input.device)
    return None


def _scale_of_kept(rate: float) -> float:
    return 1 / (1 - rate) if rate < 1 else 0.0


def _drop(input: Tensor, rate: Varying, shape: Any) -> Tensor:
    tape, wide = rate.tape, torch.float64 if input.dtype == torch.float64 else torch.float32
    threshold = tape.output(rate, without_dropout=0.0).to(input.device, torch.float32)
    scale = tape.output(tape.apply(_scale_of_kept, rate), without_dropout=1.0).to(input.device, wide)
    is_kept = torch.rand(shape, dtype=torch.float32, device=input.device) >= threshold
    return (input.to(wide) * torch.where(is_kept, scale, 0.0)).type_as(input)


@_rule("dropout")
def _dropout(input: Tensor, p: Varying, train: bool) -> Any:
    return _drop(input, p, input.shape) if train else input


@_rule("feature_dropout")
def _feature_dropout(input: Tensor, p: Varying, train: bool) -> Any:
    return _drop(input, p, [*input.shape[:2], *[1] * (input.dim() - 2)]) if train else input


@_rule("bernoulli")
def _bernoulli(input: Tensor, p: Any) -> Any:
    return (torch.rand(input.shape, dtype=torch.float32, device=input.device) < p).to(input.dtype)


@_rule("normal_")
def _fill_normal(input: Tensor, mean: Any = 0, std: Any = 1) -> Any:
    return torch.randn_like(input) * std + mean


@_rule("normal")
def _normal(mean: Any, std: Any, size: Any = None, *, dtype: Any = None, device: Any = None) -> Any:
    like = next((value for value in (mean, std) if is_a(value, Tensor)), None)
    noise = torch.randn(pinned(size), dtype=dtype, device=device) if like is None else torch.randn_like(like)
    return (noise * std + mean).detach()


@_rule("uniform")
def _uniform(input: Tensor, low: Any, high: Any) -> Any:
    return torch.rand_like(input) * (high - low) + low


@_rule("cross_entropy_loss")
def _cross_entropy(input: Tensor, target: Tensor, weight: Any, reduction: int, ignored: Any, smoothing: Any) -> Any:
    """It is linear in the smoothing."""
    if not _varies(smoothing):
        return NotImplemented
    sharp, flat = (
        torch.ops.aten.cross_entropy_loss(input, target, weight, reduction, pinned(ignored), s) for s in (0, 1)
    )
    return sharp * (1 - smoothing) + flat * smoothing


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    """It takes ATen's number for none, mean or sum."""
    return losses if reduction == 0 else losses.mean() if reduction == 1 else losses.sum()


@_rule("smooth_l1_loss")
def _smooth_l1(input: Tensor, target: Tensor, reduction: int, beta: Any) -> Any:
    return _reduced(functional.smooth_l1_loss(input / beta, target / beta, reduction="none"), reduction) * beta


@_rule("huber_loss")
def _huber(input: Tensor, target: Tensor, reduction: int, delta: Any) -> Any:
    return _smooth_l1(input, target, reduction, delta) * delta


@_rule("margin_ranking_loss")
def _margin_ranking(first: Tensor, second: Tensor, target: Tensor, margin: Any, reduction: int) -> Any:
    return _reduced((margin - target * (first - second)).clamp_min(0), reduction)


@_rule("triplet_margin_loss")
def _triplet_margin(anchor: Tensor, positive: Tensor, negative: Tensor, margin: Any, *options: Any) -> Any:
    p, eps, swap, reduction = pinned(options)
    near, far = (torch.pairwise_distance(anchor, other, p, eps) for other in (positive, negative))
    if swap:
        far = torch.minimum(far, torch.pairwise_distance(positive, negative, p, eps))
    return _reduced((margin + near - far).clamp_min(0), reduction)


@_rule("hardtanh")
def _hardtanh(input: Tensor, low: Any, high: Any) -> Any:
    """It passes no gradient at a bound."""
    low, high = _beside(input, low), _beside(input, high)
    return torch.where(input <= low, low, torch.where(input >= high, high, input))


@_rule("broadcast_tensors")
def _broadcast(*values: Any) -> Any:
    """torch.distributions takes a stand-in for a tensor, and hands it to this."""
    like = next((value for value in values if is_a(value, Tensor)), None)
    dtype, device = (torch.get_default_dtype(), "cpu") if like is None else (like.dtype, like.device)
    return torch.broadcast_tensors(*(_scalar(value, dtype, device) if _varies(value) else value for value in values))


@_rule("batch_norm")
def _batch_norm(input: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *rest: Any) -> Any:
    momentum, *rest_ = rest
    if not _varies(momentum):
        return NotImplemented
    if not training or mean is None:
        return torch.batch_norm(input, weight, bias, mean, variance, training, 0.0, *rest_)
    latest = torch.zeros_like(mean), torch.zeros_like(variance)
    result = torch.batch_norm(input, weight, bias, *latest, True, 1.0, *rest_)
    for running, value in zip((mean, variance), latest, strict=True):
        running.lerp_(value, momentum)
    return result


@_rule("scaled_dot_product_attention")
def _attention(query: Tensor, *args: Any, scale: Any = None, **kwargs: Any) -> Any:
    if not _varies(scale):
        return NotImplemented
    kwargs["scale"] = 1.0
    return functional.scaled_dot_product_attention(query * scale, *args, **kwargs)


def _find_rule(name: str) -> tuple[Callable[..., Any] | None, bool]:
    """Also says whether the function writes its result into its first argument."""
    if name.startswith("__"):
        name = name.strip("_")
        is_in_place = name not in _RULES and name.startswith("i")
        return _RULES.get(name[1:] if is_in_place else name), is_in_place
    return _RULES.get(name) or _RULES.get(name.removesuffix("_")), name.endswith("_")


def call_torch(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    rule, is_in_place = _find_rule(getattr(function, "__name__", ""))
    try:
        fits = rule is not None and bool(inspect.signature(rule).bind(*args, **kwargs))
    except TypeError:
        fits = False
    if rule and fits:
        # A rule may keep its operand for the backward pass.
        result = rule(args[0].clone(), *args[1:], **kwargs) if is_in_place else rule(*args, **kwargs)
        if result is not NotImplemented:
            return args[0].copy_(result) if is_in_place else result
    return function(*pinned(args), **pinned(kwargs))


class Constructors(TorchFunctionMode):
    """These functions do not ask their data whether it overrides them."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in ("tensor", "as_tensor", "asarray", "new_tensor", "__setitem__") and find_varying((args, kwargs)):
            return call_torch(func, args, kwargs)
        return func(*args, **kwargs)
