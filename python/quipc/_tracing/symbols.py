"""Traces with symbols for a batch's sizes, and tells for which sizes the result holds."""

import contextlib
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import sympy
import torch
from torch.export import ExportedProgram

from quipc._state.scope import Scope, scope_of
from quipc._support import private
from quipc._tracing.lengths import Dimension, Shapes, sizes_of

# Export takes a size of 1 for a fixed one.
LEAST_SYMBOLIC_SIZE = 2
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_COMPARISONS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")

# A SymPy expression, and a value for each symbol.
Formula = Any
Values = dict[Any, Any]


def _is_called_by_loss() -> bool:
    """Whether the function that asks is."""
    caller = sys._getframe(2)
    if caller.f_globals.get("__name__") == "abc" and caller.f_back:
        caller = caller.f_back
    return scope_of(caller.f_globals.get("__name__")) is Scope.FOLLOWED


def _like_number(original: Callable[..., Any], number: type, name: str) -> Callable[..., Any]:
    def method(self: Any, *arguments: Any) -> Any:
        if not _is_called_by_loss():
            return original(self, *arguments)
        if name not in _COMPARISONS:
            return getattr(number(self), name)(*arguments)
        result = original(self, *arguments)
        return bool(result) if isinstance(result, torch.SymBool) else result

    return method


def _posing_as(number: type) -> Callable[[Any, str], Any]:
    def look_up(self: Any, name: str) -> Any:
        return number if name == "__class__" and _is_called_by_loss() else object.__getattribute__(self, name)

    return look_up


@contextlib.contextmanager
def symbols_as_numbers() -> Iterator[None]:
    """Export has no guard for `isinstance`, `is True`, a symbol's text or its hash, on which a loss may branch.

    So the loss gets what a number would give. Where that needs the value, a guard then holds the trace to it.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(private.remembering_formulas())
        for kind, number in ((torch.SymInt, int), (torch.SymFloat, float)):
            for name in (*_COMPARISONS, "__repr__", "__format__", "__hash__"):
                stack.enter_context(mock.patch.object(kind, name, _like_number(getattr(kind, name), number, name)))
            stack.enter_context(mock.patch.object(kind, "__getattribute__", _posing_as(number)))
        yield


def evaluate(formula: Formula, values: Values) -> int | float | bool:
    result = formula.xreplace(values)
    if isinstance(result, bool | int):
        return result
    return int(result) if result.is_Integer else float(result) if result.is_number else bool(result)


def may_round_differently(formula: Formula) -> bool:
    """SymPy reorders arithmetic. That can move a float across a whole number, unless it only scales by 2."""
    return any(abs(math.frexp(float(number))[0]) != 0.5 for number in formula.atoms(sympy.Float))


class Symbols:
    """Of one export."""

    def __init__(self, program: ExportedProgram, inputs: int) -> None:
        """The batch has so many `inputs`."""
        placeholders = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
        shapes = tuple(
            placeholders[str(name)].meta["val"].shape for name in program.graph_signature.user_inputs[:inputs]
        )
        self._fixed: dict[Dimension, int] = {}
        self._formulas: dict[Dimension, Formula] = {}
        self._guards: list[Formula] = []
        self._ranges: list[tuple[Formula, Any, Any]] = []
        known = None
        for where, size in sizes_of(shapes):
            symbol: Any = size
            known = symbol.node.shape_env if isinstance(size, torch.SymInt) else known
            if isinstance(size, torch.SymInt) and symbol.node.expr.free_symbols:
                self._formulas[where] = symbol.node.expr
            else:
                self._fixed[where] = int(size)
        if known and self._formulas:
            guards = [guard.expr for guard in known.guards]
            guards += [check.expr for checks in known.deferred_runtime_asserts.values() for check in checks]
            self._guards = list(dict.fromkeys(map(known.replace, guards)))
            self._ranges = [(known.replace(name), own.lower, own.upper) for name, own in known.var_to_range.items()]

    def has_all(self, dimensions: Sequence[Dimension]) -> bool:
        """Whether the loss has left these free to vary."""
        return all(where in self._formulas for where in dimensions)

    def are_exact(self) -> bool:
        return not any(map(may_round_differently, self._guards))

    def bind(self, shapes: Shapes) -> Values | None:
        """The symbols' values for inputs of these shapes, if Python would take the same path with them."""
        sizes = dict(sizes_of(shapes))
        if any(sizes[where] != size for where, size in self._fixed.items()):
            return None
        values = {
            formula: sympy.Integer(sizes[where]) for where, formula in self._formulas.items() if formula.is_Symbol
        }
        try:
            holds = (
                all(evaluate(formula, values) == sizes[where] for where, formula in self._formulas.items())
                and all(lower <= evaluate(formula, values) <= upper for formula, lower, upper in self._ranges)
                and all(evaluate(guard, values) for guard in self._guards)
            )
        except (ArithmeticError, TypeError):  # a guard after one that fails may have no value
            return None
        return values if holds else None
