"""Runs the rules over a loss, to prove that padding changes no output, buffer or gradient."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from quipc._support import private
from quipc._tracing.padding import mixing, pointwise, views  # noqa: F401
from quipc._tracing.padding.facts import (
    RULES,
    Axis,
    Bounds,
    Call,
    Sign,
    Size,
    UnprovenError,
    Value,
    as_list,
    growing_dims,
    require,
)
from quipc._tracing.padding.symbolic import Formula, Op, Program, Tensor

# The arguments that may depend on the length, as a result's shape says all that they do.
_SIZE_ARGUMENTS = {"size", "sizes", "shape", "end", "length", "repeats"}
# Their schemas do not say so.
_MAY_RETURN_OPERAND = {"dropout", "feature_dropout", "type_as"}
_UNKNOWN = "is not known to keep the padding apart"

# A formula's size or constant value. None if it is neither.
Meaning = Size | float | None


class Verdict(NamedTuple):
    # Where and why padding may change the result, if it may.
    problem: str | None
    # What the proof takes for granted, so that each batch must be checked for it: the inputs that hold only 0 and 1 and
    # begin with 1, and those that lie between 1 and the length.
    masks: Sequence[int] = ()
    counts: Sequence[int] = ()
    # For each output, the dimensions that end in padding.
    padded: Sequence[Sequence[int]] = ()


def interpret(short: float, long: float, length: int, bucket: int) -> Meaning:
    """From a formula's values at a length and at its bucket."""
    if short == long:
        return int(short) if float(short).is_integer() else short
    factor = (long - short) / (bucket - length)
    if factor < 1 or not factor.is_integer() or short % factor:
        return None
    return Size(int(factor), int(short // factor) - length)


class _Prover:
    def __init__(self, meanings: Sequence[Meaning]) -> None:
        self._meanings = meanings
        self._values: dict[int, Value] = {}
        self.assumed_counts: set[int] = set()
        # Why padding may change the outcome of a check.
        self.check_problems: list[str] = []

    def define(self, tensor: Tensor) -> Value:
        sizes = (self._meanings[size.index] if isinstance(size, Formula) else size for size in tensor.shape)
        shape = [
            size if isinstance(size, Size) else Size(-1, 0) if size is None else Size(0, int(size)) for size in sizes
        ]
        value = self._values[tensor.number] = Value(shape, tensor.dtype)
        return value

    def resolve(self, argument: Any) -> Any:
        if isinstance(argument, Tensor):
            return self._values[argument.number]
        if isinstance(argument, Formula):
            meaning = self._meanings[argument.index]
            return Size(-1, 0) if meaning is None else meaning
        return [self.resolve(item) for item in argument] if isinstance(argument, list | tuple) else argument

    def run(self, op: Op) -> None:
        schema = private.schema_of(op.target)
        name = schema.name.partition("::")[2]
        name = name if name.endswith("__") else name.removesuffix("_")
        arguments = {key: self.resolve(argument) for key, argument in op.arguments.items()}
        call = Call(name, op.target, arguments, list(map(self.define, op.results)), self.assumed_counts)
        alias = schema.arguments[0].alias_info if schema.arguments else None
        base = call.operand if (alias or name in _MAY_RETURN_OPERAND) and isinstance(call.operand, Value) else None
        writes = bool(alias and alias.is_write)

        problem = next(filter(None, (value.memory.problem for value in call.tensors)), None)
        if not problem:
            try:
                _apply(call, op)
                require(not (base and writes and base.is_cut), "writes to a range that depends on the length")
            except UnprovenError as error:
                problem = f"{name} {error} at {op.source}"
        if problem and name == "check":
            self.check_problems.append(problem)
        if base and writes:
            for value in base.memory.values:
                value.forget()
                value.hides |= call.result.hides
                value.is_undefined |= call.result.is_undefined
        for result in call.results:
            if base and (writes or not problem):
                result.memory = base.memory
            elif base:  # a write through this view would reach it
                result.memory.aliases = [base.memory, *base.memory.aliases]
            result.is_cut = base is not None and (result.is_cut or base.is_cut)
            result.memory.values.append(result)
            result.memory.problem = result.memory.problem or problem
            if result.dtype == torch.bool:
                result.is_binary, result.sign = True, max(result.sign, Sign.NOT_NEGATIVE)
        if base and writes and problem:
            for memory in base.memory.aliases:
                memory.problem = problem


def _apply(call: Call, op: Op) -> None:
    if call.name == "slice" and call.operand.shape == call.result.shape:  # as in mask[:, -length:]
        call = dataclasses.replace(call, arguments={**call.arguments, "start": 0})
    growing = [name for name, value in call.arguments.items() if any(isinstance(item, Size) for item in as_list(value))]
    require(set(growing) <= _SIZE_ARGUMENTS, "uses the length as a number")
    factors = [size.factor for value in (*call.tensors, *call.results) for size in value.shape]
    require(min(factors, default=0) >= 0, "gives a size that does not grow in step with the length")
    if call.name not in ("slice", "narrow"):
        is_spoiled = any(axis.spoiled for value in call.tensors for axis in value.axes.values())
        require(not is_spoiled, "reads what follows the last position")
    if RULES.get(call.name) not in (RULES["add"], RULES["to"]):
        require(not any(value.is_undefined for value in call.tensors), "takes a value whose padding may be NaN")
    try:
        RULES[call.name](call)
    # A rule that fails has met an overload, or a constant, that it was not written for.
    except (UnprovenError, LookupError, TypeError, ValueError, RuntimeError) as error:
        if growing or any(factors):
            raise (error if isinstance(error, UnprovenError) else UnprovenError(_UNKNOWN)) from None
        for result in call.results:
            result.forget()
            result.hides = any(value.hides for value in call.tensors)
    for result in call.results:
        require(sorted(result.axes) == growing_dims(result.shape), _UNKNOWN)
    # Only `torch.tensor(1.0)` and its like are sure to keep their value.
    if call.name in ("lift_fresh_copy", "lift_fresh") and (literal := op.arguments["self"].literal) is not None:
        call.result.with_fill(literal)


def _attempt(
    program: Program, meanings: Sequence[Meaning], fills: Sequence[int], masks: Sequence[int] | None
) -> Verdict:
    """For `masks` of None it takes nothing for granted."""
    prover = _Prover(meanings)
    lasting = list(map(prover.define, program.state))
    for position, (tensor, fill) in enumerate(zip(program.inputs, fills, strict=True)):
        value = prover.define(tensor)
        value.is_binary = position in (masks or ()) or value.dtype == torch.bool
        value.sign = Sign(value.is_binary)
        value.axes = {dim: Axis(1, fill, 1 if position in (masks or ()) else None) for dim in growing_dims(value.shape)}
        if masks is not None and not value.axes and not value.dtype.is_floating_point:
            value.bounds = Bounds(1, 0, position)
        value.memory.values.append(value)
    for op in program.ops:
        prover.run(op)
    outputs = prover.resolve(program.outputs)
    problems = [value.memory.problem for value in (*outputs, *lasting)] + prover.check_problems
    if not all(map(_ends_in_its_padding, outputs)):
        problems.append("the padding cannot be cut off a tensor that the loss returns")
    padded = [growing_dims(value.shape) for value in outputs]
    return Verdict(next(filter(None, problems), None), masks or (), sorted(prover.assumed_counts), padded)


def _ends_in_its_padding(value: Value) -> bool:
    return all(value.shape[dim].factor == 1 and not axis.spoiled for dim, axis in value.axes.items())


def prove(program: Program, meanings: Sequence[Meaning], fills: Sequence[int], masks: Sequence[int]) -> Verdict:
    """Takes as little for granted as it can. `masks` are the inputs that look like masks."""
    for assumed in (None, [], masks):
        verdict = _attempt(program, meanings, fills, assumed)
        if not verdict.problem:
            break
    return verdict
