"""Rules for ops that make tensors, or work element by element."""

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from quipc._tracing.padding.facts import (
    Axis,
    Bounds,
    Call,
    Fact,
    Score,
    Sign,
    Value,
    growing_dims,
    is_hidden,
    is_visible,
    require,
    rule,
)

_CONVERSIONS = "to _to_copy type_as clone contiguous detach alias lift_fresh_copy lift_fresh positive"
_COMPARISONS = {"lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge}
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
_ANDS, _ORS = {"__and__", "__iand__", "bitwise_and", "logical_and"}, {"__or__", "__ior__", "bitwise_or", "logical_or"}
# These are finite for all finite operands, and so are their derivatives.
_TOTAL = (
    "add sub rsub mul neg abs square sign floor ceil round trunc exp expm1 sin cos tanh sigmoid erf erfc atan lerp "
    "relu relu6 leaky_relu prelu gelu silu mish elu selu celu softplus log_sigmoid hardtanh hardswish hardsigmoid "
    "maximum minimum clamp clip clamp_min clamp_max addcmul where masked_fill eq ne lt le gt ge isnan isinf isfinite "
    "logical_not logical_xor bitwise_not bitwise_xor __xor__ __invert__ nan_to_num "
) + " ".join(_ANDS | _ORS)
# These are so if the operand of that name is positive.
_PARTIAL = {
    **dict.fromkeys(("log", "log2", "log10", "log1p", "sqrt", "rsqrt", "reciprocal", "pow"), "self"),
    **dict.fromkeys(("div", "true_divide", "floor_divide", "remainder", "fmod"), "other"),
}
_CHOICES = {"where", "masked_fill"}
_KEEP_HIDING = {"add", "maximum", "minimum", "clamp", "clamp_min", *_CHOICES}
_ALWAYS = {
    **dict.fromkeys(("abs", "square", "relu", "relu6", "hardsigmoid"), Sign.NOT_NEGATIVE),
    **dict.fromkeys(("exp", "sigmoid", "softplus"), Sign.POSITIVE),
}


def broadcast_axes(result: Value, operands: Sequence[Value]) -> dict[int, Axis]:
    """Bare ones, for operands that are aligned on the right."""
    axes = {}
    for dim in growing_dims(result.shape):
        owners = [value for value in operands if axis_at(value, dim, result)]
        # One that is the same everywhere has any layout.
        inners = {axis.inner for value in owners if value.fill is None and (axis := axis_at(value, dim, result))}
        sizes = {value.shape[dim - result.rank] for value in owners}
        require(len(inners) <= 1 and sizes <= {result.shape[dim]}, "pairs up different positions")
        axes[dim] = Axis(*inners)
    return axes


def axis_at(value: Value, dim: int, result: Value) -> Axis | None:
    return value.axes.get(dim - result.rank + value.rank)


def _fact(argument: Any, result: Value, dim: int | None, zone: str) -> Any:
    """Of the padding or the first position along `dim`, or for None of all elements."""
    if not isinstance(argument, Value):
        return argument
    axis = None if dim is None else axis_at(argument, dim, result)
    fact = getattr(axis, zone) if axis else argument.fill
    return Score.VISIBLE if fact is None and zone == "first" and not argument.hides else fact


def _compute(call: Call, facts: dict[str, Any]) -> Fact:
    arguments = [
        torch.tensor([facts[name]], device="cpu").to(argument.dtype) if isinstance(argument, Value) else argument
        for name, argument in call.arguments.items()
    ]
    if call.name == "masked_fill":  # it takes a tensor to fill with only if that has no dimension
        return facts["value"] if facts["mask"] else facts["self"]  # type: ignore[no-any-return]
    named = dict(zip(call.arguments, arguments, strict=True))
    number: float = call.target(**named).item()
    return None if math.isnan(number) else number


def _combine(call: Call, dim: int | None, zone: str) -> Fact:
    facts = {name: _fact(argument, call.result, dim, zone) for name, argument in call.arguments.items()}
    of_tensors = [facts[name] for name, argument in call.arguments.items() if isinstance(argument, Value)]
    if all(isinstance(fact, int | float) for fact in of_tensors):
        return _compute(call, facts)
    sides: list[Fact] = [facts.get("self"), facts.get("other")]
    if call.name in _CHOICES:
        condition = facts.get("condition", facts.get("mask"))
        sides = sides if call.name == "where" else [facts["value"], facts["self"]]
        if isinstance(condition, int | float):
            return sides[not condition]
        return sides[0] if sides[0] == sides[1] else None
    if (call.name in ("mul", *_ANDS) and 0 in sides) or (call.name in ("div", "true_divide") and sides[0] == 0):
        return 0
    if call.name in _ORS and call.result.dtype == torch.bool and 1 in sides:
        return True
    if call.name == "add" and facts["alpha"] == 1:
        if any(map(is_hidden, sides)):
            return -math.inf if -math.inf in sides else Score.HIDDEN
        if all(map(is_visible, sides)):
            return Score.VISIBLE
    return None


def _sign(argument: Any) -> Sign:
    if isinstance(argument, Value):
        return argument.sign
    if argument is None or argument < 0:
        return Sign.ANY
    return Sign.POSITIVE if argument else Sign.NOT_NEGATIVE


def _find_sign(call: Call) -> Sign:
    name, arguments = call.name, call.arguments
    own, other = _sign(arguments.get("self")), _sign(arguments.get("other", arguments.get("value")))
    exponent = arguments.get("exponent")
    if name in ("sqrt", "rsqrt", "reciprocal", "pow"):
        return max(own, Sign(isinstance(exponent, int | float) and exponent % 2 == 0))
    if name == "add" and arguments["alpha"] == 1:
        return max(own, other) if own and other else Sign.ANY
    if name in ("mul", "minimum", *_CHOICES) or (name == "div" and not arguments.get("rounding_mode")):
        return max(min(own, other), Sign(name == "mul" and arguments["self"] is arguments["other"]))
    if name in ("maximum", "clamp", "clip", "clamp_min"):
        sign = max(own, other, _sign(arguments.get("min")))
        return sign if arguments.get("max") is None else min(sign, _sign(arguments["max"]))
    return _ALWAYS.get(name, Sign.ANY)


def _shift(call: Call) -> None:
    """Positions and counts stay so when a whole number is added."""
    amount = _fact(call.arguments["other"], call.result, None, "padding")
    if not isinstance(amount, int) or call.arguments["alpha"] != 1 or not isinstance(call.operand, Value):
        return
    amount, result = amount if call.name == "add" else -amount, call.result
    for dim, axis in result.axes.items():
        if (own := axis_at(call.operand, dim, result)) and own.start is not None:
            result.axes[dim] = dataclasses.replace(axis, start=own.start + amount)
    if bounds := call.operand.bounds:
        result.bounds = bounds._replace(least=bounds.least + amount, offset=bounds.offset + amount)


def _bound(call: Call, value: Any) -> Bounds | None:
    """Of its real elements."""
    if not isinstance(value, Value):
        return None
    for dim, axis in value.axes.items():
        if axis.start is not None:
            return Bounds(axis.start, value.shape[dim].offset + axis.start - 1)
    return call.use_bounds(value)


def _decide(name: str, least_difference: int) -> bool | None:
    outcomes = {_COMPARISONS[name](difference, 0) for difference in (least_difference, abs(least_difference) + 1)}
    return outcomes.pop() if len(outcomes) == 1 else None


def _compare_positions(call: Call) -> None:
    """As a causal mask does, or one that is made from lengths."""
    result, sides = call.result, [call.arguments["self"], call.arguments["other"]]
    for name, (own, other) in ((call.name, sides), (_MIRRORED[call.name], sides[::-1])):
        for dim, axis in result.axes.items():
            position = axis_at(own, dim, result) if isinstance(own, Value) else None
            if not position or position.start is None or not (bounds := _bound(call, other)):
                continue
            if not axis_at(other, dim, result):
                padding = _decide(name, result.shape[dim].offset + position.start - bounds.offset)
                first = _decide(_MIRRORED[name], bounds.least - position.start)
                result.axes[dim] = Axis(axis.inner, padding, first)


@rule(f"{_TOTAL} {' '.join(_PARTIAL)}")
def pointwise(call: Call) -> None:
    result, name, arguments = call.result, call.name, call.arguments
    risky, exponent = arguments.get(_PARTIAL.get(name, "")), arguments.get("exponent")
    is_polynomial = isinstance(exponent, int | float) and exponent >= 1 and exponent % 1 == 0
    is_risky = isinstance(risky, Value) and risky.axes and risky.sign != Sign.POSITIVE and not is_polynomial
    if is_risky or any(value.is_undefined for value in call.tensors):
        result.axes, result.is_undefined = broadcast_axes(result, call.tensors), result.dtype.is_floating_point
        return
    hiding = [value for value in call.tensors if value.hides]
    # A mask is scaled to make one that hides.
    if name not in _KEEP_HIDING and result.dtype != torch.bool:
        require(all(value.fill is not None and math.isfinite(value.fill) for value in hiding), "may overflow")
    result.axes = {
        dim: Axis(axis.inner, _combine(call, dim, "padding"), _combine(call, dim, "first"))
        for dim, axis in broadcast_axes(result, call.tensors).items()
    }
    if isinstance(fill := _combine(call, None, "padding"), int | float):
        result.with_fill(fill)
        return
    numbers = [value for value in arguments.values() if isinstance(value, int | float)]
    if name in ("mul", "add", *_CHOICES) and any(is_hidden(number) or math.isinf(number) for number in numbers):
        hiding.append(result)
    result.hides = bool(hiding) and result.dtype.is_floating_point
    result.sign = _find_sign(call)
    result.is_binary = name == "mul" and all(isinstance(side, Value) and side.is_binary for side in arguments.values())
    if name in ("add", "sub"):
        _shift(call)
    elif name == "ge" and arguments["other"] == 0 and call.operand.sign:
        result.with_fill(True)
    elif name in _COMPARISONS:
        _compare_positions(call)


def _convert(fact: Fact, dtype: torch.dtype) -> Fact:
    if isinstance(fact, int | float):
        return torch.tensor(fact, dtype=torch.float64, device="cpu").to(dtype).item()
    return fact if dtype.is_floating_point else None


def convert(source: Value, result: Value) -> None:
    """It broadcasts too."""
    dtype = result.dtype
    is_exact = dtype in (source.dtype, torch.int64, torch.int32, torch.float32, torch.float64)
    result.with_elements_of(source)
    result.axes = broadcast_axes(result, [source])
    for dim in result.axes:
        if axis := axis_at(source, dim, result):
            facts = _convert(axis.padding, dtype), _convert(axis.first, dtype)
            result.axes[dim] = Axis(axis.inner, *facts, axis.start if is_exact else None)
    result.is_undefined = source.is_undefined and dtype.is_floating_point
    if not is_exact:
        result.bounds = None
    if source.dtype.is_floating_point and not dtype.is_floating_point:
        result.sign, result.hides = min(source.sign, Sign.NOT_NEGATIVE), False
    if isinstance(fill := _convert(source.fill, dtype), int | float):
        result.with_fill(fill)


@rule(f"{_CONVERSIONS} expand expand_as broadcast_to")
def _conversion(call: Call) -> None:
    convert(call.operand, call.result)


@rule("copy")
def _copy(call: Call) -> None:
    convert(call.arguments["src"], call.result)


@rule("broadcast_tensors")
def _broadcast(call: Call) -> None:
    for source, result in zip(call.tensors, call.results, strict=True):
        convert(source, result)


@rule("dropout feature_dropout native_dropout")
def _dropout(call: Call) -> None:
    require(not call.operand.hides, "may overflow")
    for result in call.results:
        result.axes = {dim: axis.bare() for dim, axis in call.operand.axes.items()}
    call.result.axes = {dim: axis.only_zeros() for dim, axis in call.operand.axes.items()}


@rule(
    "zeros zeros_like new_zeros zero ones ones_like new_ones full full_like new_full fill scalar_tensor "
    "empty empty_like new_empty rand rand_like randn randn_like randint randint_like uniform normal bernoulli"
)
def _make(call: Call) -> None:
    result, arguments = call.result, call.arguments
    result.axes = broadcast_axes(result, [] if "size" in arguments else call.tensors)
    fill = arguments.get("fill_value", arguments.get("value", arguments.get("s")))
    if isinstance(fill, Value):
        convert(fill, result)
    elif fill is not None:
        result.with_fill(fill)
    elif "zero" in call.name or "ones" in call.name:
        result.with_fill(int("ones" in call.name))


@rule("arange")
def _arange(call: Call) -> None:
    result, start, step = call.result, call.arguments.get("start", 0), call.arguments.get("step", 1)
    require(result.shape[0].factor <= 1, "numbers the elements of several rows")
    result.sign = _sign(start) if step > 0 else Sign.ANY
    if result.shape[0].factor:
        counts = step == 1 and isinstance(start, int) and result.dtype.itemsize >= 4
        result.axes = {0: Axis(first=start, start=start if counts else None)}


@rule("tril triu")
def _triangle(call: Call) -> None:
    source, result, diagonal = call.operand, call.result, call.arguments["diagonal"]
    result.axes = {dim: axis.only_zeros() for dim, axis in source.axes.items()}
    result.sign, result.hides = min(source.sign, Sign.NOT_NEGATIVE), source.hides
    queries, keys = source.shape[-2:]
    if queries == keys and keys.factor == 1 and diagonal == (call.name == "triu"):
        axis = source.axes[source.rank - 1]
        result.axes[source.rank - 1] = Axis(1, axis.padding, 0) if diagonal else Axis(1, 0, axis.first)


@rule("index_put")
def _put_where(call: Call) -> None:
    """Only `x[mask] = number`."""
    source, (mask, *others), value = call.operand, call.arguments["indices"], call.arguments["values"]
    is_plain = not others and not value.rank and not call.arguments["accumulate"]
    require(is_plain and mask.dtype == torch.bool and mask.rank == source.rank, "writes to computed positions")
    pointwise(dataclasses.replace(call, name="masked_fill", arguments={"self": source, "mask": mask, "value": value}))
