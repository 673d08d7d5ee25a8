"""Rules for ops that combine many elements: reductions, products, attention and losses."""

import dataclasses
import math
import string
from collections.abc import Iterable, Sequence

import torch

from quipc._tracing.padding.facts import (
    Axis,
    Bounds,
    Call,
    Sign,
    Size,
    Value,
    axes_of,
    give_axes,
    is_hidden,
    is_visible,
    require,
    require_fixed,
    rule,
)
from quipc._tracing.padding.pointwise import axis_at, broadcast_axes, pointwise

# ATen's numbers for a loss's `reduction`.
_NONE, _MEAN = 0, 1
_UNMASKED = "takes in positions that no mask hides"


def _require_finite(values: Iterable[Value]) -> None:
    require(not any(value.hides and value.axes for value in values), "may overflow")


def _reduce(name: str, source: Value, result: Value, dims: set[int]) -> None:
    reduced = [dim for dim in source.axes if dim in dims]
    kept = [(source.shape[dim], axis) for dim, axis in sorted(source.axes.items()) if dim not in dims]
    is_linear = name in ("sum", "mean")
    give_axes(result, [(size, axis.only_zeros() if is_linear and not reduced else axis.bare()) for size, axis in kept])
    result.sign = Sign.NOT_NEGATIVE if "norm" in name else source.sign
    if not reduced:
        return _require_finite([source])
    require(name != "mean", "takes a mean over the positions")
    axis, size = source.axes[reduced[0]], source.shape[reduced[0]]
    is_neutral = {
        "amax": axis.padding == -math.inf or (is_hidden(axis.padding) and is_visible(axis.first)),
        # Of equal elements the first is chosen.
        "argmax": axis.padding == -math.inf or (axis.padding == 0 and bool(source.sign)),
        "all": axis.padding == 1,
    }.get(name, axis.padding == 0)
    require(len(reduced) == 1 and is_neutral, _UNMASKED)
    if name == "argmax":
        result.bounds = Bounds(0, size.offset - 1)
        return None
    if name != "amax":
        _require_finite([source])
    result.hides = source.hides and not is_visible(axis.first)
    if name == "sum" and source.is_binary and dims == {reduced[0]} and size.factor == 1:
        result.bounds = Bounds(int(axis.first == 1), size.offset)
    return None


def _reduced_dims(call: Call) -> set[int]:
    dims = call.arguments.get("dim")
    return call.operand.wrap(range(call.operand.rank) if dims in (None, []) else dims)


@rule("sum mean any all count_nonzero amax")
def _reduction(call: Call) -> None:
    _reduce(call.name, call.operand, call.result, _reduced_dims(call))


@rule("linalg_vector_norm norm")
def _norm(call: Call) -> None:
    order = call.arguments.get("ord", call.arguments.get("p"))
    require(order is None or order >= 1, "may not be finite in the padding")
    _reduce("norm", call.operand, call.result, _reduced_dims(call))


@rule("max min argmax argmin amin var logsumexp topk sort")
def _statistic(call: Call) -> None:
    source = call.operand
    if "other" in call.arguments:
        return pointwise(dataclasses.replace(call, name=f"{call.name}imum"))
    dims = _reduced_dims(call)
    is_largest = call.name in ("max", "argmax", "logsumexp")
    if not is_largest or dims.isdisjoint(source.axes):
        require_fixed(source, dims)
    elif call.name == "argmax" or len(call.results) > 1:
        require(len(dims) == 1 and source.shape[min(dims)].factor == 1, "counts the elements of several rows")
    if call.name in ("topk", "sort"):
        # They only move elements, as when a router has hidden some experts.
        call.result.hides, source = source.hides, dataclasses.replace(source, hides=False)
    for result in call.results:
        _reduce("argmax" if call.name == "argmax" else "amax", source, result, dims)
        is_element = result is call.result and call.name in ("max", "min", "amin", "topk", "sort")
        result.sign = source.sign if is_element else Sign.ANY
    return None


@rule("softmax _softmax _safe_softmax")
def _softmax(call: Call) -> None:
    source, result = call.operand, call.result
    (dim,) = source.wrap(call.arguments["dim"])
    result.axes, result.sign = {other: axis.bare() for other, axis in source.axes.items()}, Sign.NOT_NEGATIVE
    if dim not in source.axes:
        result.sign = Sign.POSITIVE
        return _require_finite([source])
    axis = source.axes[dim]
    require(is_hidden(axis.padding), _UNMASKED)
    # With all scores hidden, finite ones would get equal weights, and infinite ones give NaN.
    is_alone = axis.padding == -math.inf and len(source.axes) == 1
    require(is_alone or is_visible(axis.first), "may hide all positions, and then weighs the padding too")
    result.axes[dim] = Axis(axis.inner, 0)
    return None


@rule("log_softmax _log_softmax glu")
def _along_one_dim(call: Call) -> None:
    require_fixed(call.operand, call.arguments["dim"])
    _require_finite([call.operand])
    give_axes(call.result, axes_of(call.operand, Axis.bare))


@rule("layer_norm native_layer_norm rms_norm hadamard")
def _along_last_dims(call: Call) -> None:
    require_fixed(call.operand, range(-len(call.arguments.get("normalized_shape", [1])), 0))
    _require_finite([call.operand])
    for result in call.results:
        give_axes(result, axes_of(call.operand, Axis.only_zeros if call.name == "hadamard" else Axis.bare))


@rule("cosine_similarity")
def _cosine(call: Call) -> None:
    first, second = call.tensors
    require(first.shape == second.shape, "pairs up different positions")
    both = Value(first.shape, first.dtype, broadcast_axes(first, call.tensors), hides=first.hides or second.hides)
    require_fixed(both, call.arguments["dim"])
    _reduce("cosine", both, call.result, both.wrap(call.arguments["dim"]))


@rule("cumsum diff")
def _scan(call: Call) -> None:
    """A position sees only those before it."""
    source, result, before = call.operand, call.result, call.arguments.get("prepend")
    (dim,) = source.wrap(call.arguments["dim"])
    if dim in source.axes:
        is_fixed = call.arguments.get("append") is None and (before is None or dim not in before.axes)
        require(is_fixed and source.shape[dim].factor == 1, "works across the positions")
    _require_finite(call.tensors)
    result.axes = {other: axis.bare() for other, axis in source.axes.items()}
    result.sign = source.sign if call.name == "cumsum" else Sign.ANY


def _contract(operands: Sequence[Value], labels: Sequence[str], result: Value, kept: str) -> None:
    """Multiplies and adds up as einsum does."""
    _require_finite(operands)
    by_label: dict[str, list[tuple[Size, Axis]]] = {}
    for operand, own in zip(operands, labels, strict=True):
        for dim, axis in operand.axes.items():
            require(own.count(own[dim]) == 1, "works across the positions")
            by_label.setdefault(own[dim], []).append((operand.shape[dim], axis))
    merged = {}
    for label, found in by_label.items():
        require(len({(size, axis.inner) for size, axis in found}) == 1, "pairs up different positions")
        size, axis = found[0]
        merged[label] = size, Axis(axis.inner, 0 if any(axis.padding == 0 for _, axis in found) else None)
    summed = [axis for label, (_, axis) in merged.items() if label not in kept]
    require(len(summed) <= 1 and all(axis.padding == 0 for axis in summed), _UNMASKED)
    axes = [merged[label] for label in kept if label in merged]
    give_axes(result, [(size, axis.bare() if summed else axis) for size, axis in axes])


def _batch_labels(count: int) -> str:
    """Aligned on the right."""
    return string.digits[len(string.digits) - count :] if count > 0 else ""


@rule("matmul mm bmm mv dot addmm baddbmm linear")
def _product(call: Call) -> None:
    result, tensors = call.result, call.tensors
    addends = [tensors.pop(0)] if "add" in call.name else tensors[2:]
    left, right = tensors[:2]
    rows, columns = "m" * (left.rank > 1), "n" * (right.rank > 1)
    own = f"{columns}k" if call.name == "linear" else f"{_batch_labels(right.rank - 2)}k{columns}"
    kept = _batch_labels(max(left.rank, right.rank) - 2) + rows + columns
    _contract([left, right], [f"{_batch_labels(left.rank - 2)}{rows}k", own], result, kept)
    if addends:
        _require_finite(addends)
        result.axes = broadcast_axes(result, [result, *addends])


@rule("routed_product")
def _routed_product(call: Call) -> None:
    """A token's rows meet only the matrices that it chooses."""
    rows, matrices, choices = call.tensors
    require(not matrices.axes, "works across the positions")
    _contract([rows, choices], ["tpk", "tp"], call.result, "tpn")
    call.result.axes = {dim: axis.bare() for dim, axis in call.result.axes.items()}
    _require_finite([matrices])


@rule("recurrence")
def _recurrence(call: Call) -> None:
    """A position sees only those before it. A decay may be -inf."""
    query, key, value, _, *rate = call.tensors
    for operand in call.tensors:
        require_fixed(operand, {0, 2, 3})
    require(value.shape[1].factor <= 1, "works across the positions")
    _require_finite([query, key, value, *rate])
    call.result.axes = {dim: axis.bare() for dim, axis in value.axes.items()}


@rule("outer")
def _outer(call: Call) -> None:
    _contract(call.tensors, ["m", "n"], call.result, "mn")


@rule("einsum")
def _einsum(call: Call) -> None:
    def spell_out(labels: str, value: Value) -> str:
        return labels.replace("...", _batch_labels(value.rank - len(labels) + 3))

    given, arrow, kept = call.arguments["equation"].replace(" ", "").partition("->")
    require(arrow, "does not name its result's dimensions")
    labels = [spell_out(own, value) for own, value in zip(given.split(","), call.tensors, strict=True)]
    _contract(call.tensors, labels, call.result, spell_out(kept, call.result))


@rule("conv1d")
def _convolution(call: Call) -> None:
    source, result, arguments = call.operand, call.result, call.arguments
    last = source.rank - 1
    require_fixed(source, -2)
    _require_finite([source])
    require(not any(value.axes for value in call.tensors[1:]), "works across the positions")
    result.axes = {dim: axis.bare() for dim, axis in source.axes.items()}
    if last in source.axes:
        require(source.shape[last].factor == 1 and arguments["stride"] in (1, [1]), "works across the positions")
        if source.axes[last].padding != 0:  # the last windows would cover zeros
            reach = arguments["padding"]
            require(reach != "same", _UNMASKED)
            spoiled = 0 if reach == "valid" else reach if isinstance(reach, int) else reach[0]
            result.axes[last] = Axis(spoiled=spoiled)


@rule("scaled_dot_product_attention")
def _attention(call: Call) -> None:
    query, key, value = call.tensors[:3]
    mask, result = call.arguments["attn_mask"], call.result
    _require_finite([query, key, value])
    for operand in (query, key, value):
        require_fixed(operand, -1)
    keys = key.axes.get(key.rank - 2)
    scores = Value([*result.shape[:-1], key.shape[-2]], result.dtype)
    sides = [Value([*query.shape[:-1], Size(0, 1)], query.dtype, query.axes)]
    for side in (key, value):
        axes = {dim + (dim == side.rank - 2): axis for dim, axis in side.axes.items()}
        sides.append(Value([*side.shape[:-2], Size(0, 1), side.shape[-2]], side.dtype, axes))
    scores.axes = broadcast_axes(scores, sides if mask is None else [*sides, mask])
    give_axes(result, [(scores.shape[dim], axis) for dim, axis in scores.axes.items() if dim < scores.rank - 1])
    if not keys:
        return
    queries = query.shape[-2]
    if call.arguments["is_causal"] and queries.factor == key.shape[-2].factor == 1 and queries <= key.shape[-2]:
        return
    seen = (mask and axis_at(mask, scores.rank - 1, scores)) or Axis()
    # A query that sees nothing gives zeros.
    is_excluded = seen.padding == (0 if mask and mask.dtype == torch.bool else -math.inf)
    require(is_excluded or is_hidden(seen.padding), "attends to positions that no mask hides")
    require(is_excluded or is_visible(seen.first), "may hide all positions, and then weighs the padding too")


def _reduce_terms(call: Call, terms: Value, *, counts_labels: bool = False) -> None:
    reduction = call.arguments["reduction"]
    if reduction == _NONE:
        call.result.axes = terms.axes
    else:
        name = "mean" if reduction == _MEAN and not counts_labels else "sum"
        _reduce(name, terms, call.result, set(range(terms.rank)))


@rule("cross_entropy_loss nll_loss nll_loss_nd")
def _classification(call: Call) -> None:
    scores, target = call.tensors[:2]
    classes = min(1, scores.rank - 1)
    require_fixed(scores, classes)
    _require_finite([scores])
    has_labels = not target.dtype.is_floating_point
    ignored = call.arguments["ignore_index"] if has_labels else None if call.arguments["label_smoothing"] else 0
    axes = []
    for (size, own), (_, axis) in zip(axes_of(scores), axes_of(target), strict=True):
        require(own.inner == axis.inner, "pairs up different positions")
        axes.append((size, Axis(axis.inner, 0 if ignored is not None and axis.padding == ignored else None)))
    terms = Value([size for dim, size in enumerate(scores.shape) if dim != classes], scores.dtype)
    give_axes(terms, axes)
    _reduce_terms(call, terms, counts_labels=has_labels)


@rule("mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits kl_div")
def _elementwise_loss(call: Call) -> None:
    if call.name == "kl_div" and not call.arguments["log_target"]:
        require(call.tensors[1].sign, "may not be finite in the padding")
    terms = Value(max((value.shape for value in call.tensors), key=len), call.result.dtype)
    pointwise(dataclasses.replace(call, results=[terms]))
    _reduce_terms(call, terms)


@rule("begin_backward")
def _begin_backward(call: Call) -> None:
    """The loss does not depend on the padding of a tensor of which nothing is known, so its gradient is 0 there."""
    for output, gradient in zip(call.tensors, call.results, strict=True):
        gradient.axes = {dim: Axis(axis.inner, 0) for dim, axis in output.axes.items()}


@rule("end_backward")
def _end_backward(call: Call) -> None:
    for gradient in call.arguments["input_gradients"]:
        is_zero = all(axis.padding == 0 for axis in gradient.axes.values())
        require(is_zero, "has a backward pass that may give the padding a gradient")
    for output, result in zip(call.arguments["outputs"], call.results, strict=True):
        result.axes, result.hides = {dim: axis.bare() for dim, axis in output.axes.items()}, output.hides
