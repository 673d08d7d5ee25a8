"""Rules for ops that rearrange elements."""

import dataclasses
import math
from collections.abc import Sequence

from quipc._tracing.padding.facts import (
    HIDING,
    Axis,
    Call,
    Fact,
    Sign,
    Size,
    Value,
    axes_of,
    give_axes,
    growing_dims,
    require,
    require_fixed,
    rule,
)
from quipc._tracing.padding.pointwise import axis_at, broadcast_axes

_ALONG_POSITIONS = "picks positions in a way that depends on the length"


def _count_after(shape: Sequence[Size], dim: int) -> int:
    """Leaves out the lengths."""
    return math.prod(size.factor or size.offset for size in shape[dim + 1 :])


@rule("view reshape _unsafe_view view_as reshape_as flatten unflatten squeeze unsqueeze ravel")
def _reshape(call: Call) -> None:
    source, result = call.operand, call.result.with_elements_of(call.operand)
    dims = growing_dims(result.shape)
    require(len(dims) == len(source.axes), "rearranges the positions")
    for (old, axis), new in zip(sorted(source.axes.items()), dims, strict=True):
        inner, rest = divmod(axis.inner * _count_after(source.shape, old), _count_after(result.shape, new))
        fits = not rest and not result.shape[new].factor % inner
        require(fits and result.shape[new].offset == source.shape[old].offset, "rearranges the positions")
        result.axes[new] = dataclasses.replace(axis, inner=inner)


@rule("permute transpose swapaxes swapdims t numpy_T mT")
def _permute(call: Call) -> None:
    source, others = call.operand, list(call.arguments.values())[1:]
    order = list(range(source.rank))
    if call.name == "permute":
        order = [dim % source.rank for dim in others[0]]
    elif call.name in ("t", "numpy_T"):
        order.reverse()
    elif order:
        first, second = others or (-2, -1)
        order[first], order[second] = order[second], order[first]
    call.result.with_elements_of(source)
    call.result.axes = {new: source.axes[old] for new, old in enumerate(order) if old in source.axes}


def _slice(source: Value, result: Value, dim: int, start: int, step: int) -> None:
    old, new = source.shape[dim], result.shape[dim]
    result.with_elements_of(source).axes = {other: axis for other, axis in source.axes.items() if other != dim}
    if not old.factor and not new.factor:
        return
    require(start >= 0 and step == 1 and old.factor <= 1 and new.factor <= 1, _ALONG_POSITIONS)
    axis = source.axes.get(dim, Axis())
    if not new.factor:
        require(not axis.spoiled, _ALONG_POSITIONS)
        return
    cut = old.offset - start - new.offset if old.factor else 1
    result.is_cut |= cut > 0
    result.axes[dim] = Axis(
        padding=source.fill if cut else axis.padding,
        first=source.fill if start else axis.first,
        start=None if axis.start is None else axis.start + start,
        spoiled=max(axis.spoiled - cut, 0),
    )


@rule("slice narrow")
def _slice_or_narrow(call: Call) -> None:
    (dim,) = call.operand.wrap(call.arguments["dim"])
    _slice(call.operand, call.result, dim, call.arguments["start"] or 0, call.arguments.get("step", 1))


@rule("select")
def _select(call: Call) -> None:
    source = call.operand
    (dim,) = source.wrap(call.arguments["dim"])
    require(
        dim not in source.axes or (call.arguments["index"] >= 0 and source.shape[dim].factor == 1), _ALONG_POSITIONS
    )
    kept = [(source.shape[other], axis) for other, axis in sorted(source.axes.items()) if other != dim]
    give_axes(call.result.with_elements_of(source), kept)


@rule("split split_with_sizes chunk unbind flip roll")
def _along_other_dims(call: Call) -> None:
    source, dims = call.operand, call.arguments.get("dim", call.arguments.get("dims", []))
    require_fixed(source, range(source.rank) if dims == [] else dims)
    for result in call.results:
        give_axes(result.with_elements_of(source), axes_of(source))


@rule("repeat_interleave")
def _repeat_interleave(call: Call) -> None:
    require(isinstance(call.arguments["repeats"], int) and call.arguments["dim"] is not None, "repeats positions")
    _along_other_dims(call)


@rule("repeat tile")
def _repeat(call: Call) -> None:
    """A dimension of size 1 may become an axis."""
    source, result = call.operand, call.result.with_elements_of(call.operand)
    result.axes = broadcast_axes(result, [source])
    for dim in result.axes:
        if axis := axis_at(source, dim, result):
            result.axes[dim] = axis
        else:
            require(dim - result.rank < -source.rank or source.shape[dim - result.rank] == (0, 1), "repeats positions")


def _agreed(facts: Sequence[Fact]) -> Fact:
    return facts[0] if all(fact == facts[0] for fact in facts) else None


def _merge(pieces: Sequence[Value], dim: int) -> Axis:
    axes = [piece.axes[dim] for piece in pieces]
    inners = {axis.inner for axis, piece in zip(axes, pieces, strict=True) if piece.fill is None}
    require(len(inners) <= 1, "pairs up different positions")
    return Axis(
        max(inners, default=1), _agreed([axis.padding for axis in axes]), _agreed([axis.first for axis in axes])
    )


def _concatenate(pieces: Sequence[Value], result: Value, dim: int) -> None:
    result.sign, result.hides = min(piece.sign for piece in pieces), any(piece.hides for piece in pieces)
    result.is_binary = all(piece.is_binary for piece in pieces)
    result.axes = {other: _merge(pieces, other) for other in pieces[0].axes if other != dim}
    growing = [position for position, piece in enumerate(pieces) if dim in piece.axes]
    if not growing:
        return
    require(len(growing) == 1 and result.shape[dim].factor == 1, "joins the positions of several tensors")
    # What follows the real positions in one run comes after the padding in the other.
    axis, tail = pieces[growing[0]].axes[dim], pieces[growing[0] + 1 :]
    is_like_padding = all(piece.fill is not None and piece.fill == axis.padding for piece in tail)
    head = pieces[0].fill if growing[0] else axis.first
    if is_like_padding:
        result.axes[dim] = Axis(1, axis.padding, head)
    else:
        result.axes[dim] = Axis(first=head, spoiled=sum(piece.shape[dim].offset for piece in tail))


@rule("cat concat concatenate")
def _cat(call: Call) -> None:
    pieces = [piece for piece in call.tensors if Size(0, 0) not in piece.shape]
    (dim,) = call.result.wrap(call.arguments["dim"])
    _concatenate(pieces or call.tensors, call.result, dim)


@rule("stack")
def _stack(call: Call) -> None:
    first = call.tensors[0]
    give_axes(call.result, [(first.shape[dim], _merge(call.tensors, dim)) for dim in sorted(first.axes)])
    call.result.hides = any(piece.hides for piece in call.tensors)


@rule("pad constant_pad_nd")
def _pad(call: Call) -> None:
    value, result, amounts = call.operand, call.result, call.arguments["pad"]
    for back, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
        dim = value.rank - 1 - back
        if not before and not after:
            continue
        if call.arguments.get("mode", "constant") != "constant" or min(before, after) < 0:
            require_fixed(value, dim)
        pieces = [_filler(value, dim, before, call), value, _filler(value, dim, after, call)]
        value = Value([*value.shape[:dim], *result.shape[dim:]], value.dtype)
        _concatenate([piece for piece in pieces if piece.shape[dim] != (0, 0)], value, dim)
        require(2 * back + 2 == len(amounts) or not any(axis.spoiled for axis in value.axes.values()), _ALONG_POSITIONS)
    result.with_elements_of(value).axes = dict(value.axes)


def _filler(like: Value, dim: int, count: int, call: Call) -> Value:
    shape = [*like.shape[:dim], Size(0, count), *like.shape[dim + 1 :]]
    filler = Value(shape, like.dtype, {other: axis.bare() for other, axis in like.axes.items() if other != dim})
    if call.arguments.get("mode", "constant") == "constant":
        return filler.with_fill(call.arguments["value"] or 0)
    return filler


def _look_up(call: Call, source: Value, dim: int, index: Value) -> tuple[int, Axis] | None:
    """Checks that real indices name real positions. If they name their own, gives the index's axis that does."""
    size = source.shape[dim]
    require(size.factor == 1, _ALONG_POSITIONS)
    for own, axis in index.axes.items():
        if axis.start is not None:
            require(axis.start >= 0 and index.shape[own].offset + axis.start <= size.offset, _ALONG_POSITIONS)
            return (own, source.axes[dim]) if not axis.start and index.shape[own] == size else None
    if index.fill is None or index.fill < 0:
        bounds = call.use_bounds(index)
        require(bounds and bounds.least >= 0 and bounds.offset < size.offset, _ALONG_POSITIONS)
    return None


@rule("index")
def _index(call: Call) -> None:
    source, result = call.operand, call.result
    indices = {dim: index for dim, index in enumerate(call.arguments["indices"]) if index is not None}
    rank = max(index.rank for index in indices.values())
    first = min(indices) if max(indices) - min(indices) < len(indices) else 0
    picked = Value(result.shape[first : first + rank], result.dtype)
    picked.axes = broadcast_axes(picked, list(indices.values()))
    for dim in indices.keys() & source.axes.keys():
        found = _look_up(call, source, dim, indices[dim])
        if found and len(source.axes) == 1:
            picked.axes[found[0] + rank - indices[dim].rank] = found[1]
    rest = [(dim, (source.shape[dim], axis.bare())) for dim, axis in sorted(source.axes.items()) if dim not in indices]
    before, after = ([axis for dim, axis in rest if (dim < first) == is_before] for is_before in (True, False))
    give_axes(result, [*before, *axes_of(picked), *after])
    result.sign, result.hides, result.is_binary = source.sign, source.hides, source.is_binary


@rule("gather take_along_dim")
def _gather(call: Call) -> None:
    source, index = call.tensors
    require(call.arguments["dim"] is not None, _ALONG_POSITIONS)
    (dim,) = source.wrap(call.arguments["dim"])
    if dim in source.axes:
        _look_up(call, source, dim, index)
    others = dataclasses.replace(source, axes={other: axis for other, axis in source.axes.items() if other != dim})
    require(others.axes.keys() <= set(growing_dims(call.result.shape)), _ALONG_POSITIONS)
    call.result.axes = broadcast_axes(call.result, [others, index])
    call.result.sign, call.result.hides = source.sign, source.hides


@rule("scatter scatter_add")
def _scatter(call: Call) -> None:
    """Only within each position, as when a router marks the experts that a token chose."""
    source, result = call.operand, call.result
    for tensor in call.tensors:
        require_fixed(tensor, call.arguments["dim"])
        grows_alike = all(tensor.shape[dim] == source.shape[dim] for dim in {*tensor.axes, *source.axes})
        require(grows_alike and "reduce" not in call.arguments, _ALONG_POSITIONS)
    result.axes = broadcast_axes(result, call.tensors)
    is_ordinary = abs(call.arguments.get("value", 0)) < -HIDING
    require(is_ordinary and not any(tensor.hides for tensor in call.tensors), "may overflow")


@rule("embedding")
def _embedding(call: Call) -> None:
    table, index = call.tensors
    require(not table.axes and not call.arguments["scale_grad_by_freq"], _ALONG_POSITIONS)
    give_axes(call.result, axes_of(index, Axis.bare))


@rule("index_select")
def _index_select(call: Call) -> None:
    source, index = call.tensors
    require_fixed(source, call.arguments["dim"])
    require(not source.axes or not index.axes, _ALONG_POSITIONS)
    give_axes(call.result, axes_of(source, Axis.bare) + axes_of(index, Axis.bare))
    call.result.hides = source.hides


@rule("one_hot")
def _one_hot(call: Call) -> None:
    give_axes(call.result, axes_of(call.operand, Axis.bare))
    call.result.sign = Sign.NOT_NEGATIVE
