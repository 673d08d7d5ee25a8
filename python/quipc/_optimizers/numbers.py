"""Stand-ins for an optimizer's Python numbers, whose arithmetic goes into a graph as f64 scalars."""

import functools
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import torch

from quipc._optimizers.graph import FLAG, NUMBER, Node, NumberName, aten, evaluate, in_order, numbers_in, widen
from quipc._optimizers.refusal import refuse
from quipc._optimizers.tensors import Recorder
from quipc._state.number_ops import call_torch
from quipc._state.numbers import Varying
from quipc._state.places import is_a
from quipc._support import private
from quipc._tensors.trees import map_tensors

# By the names that `operator`, `math`, `builtins` and NumPy have for them.
_FUNCTIONS = {
    name: op
    for names, op in {
        "add": aten.add.Tensor,
        "sub subtract": aten.sub.Tensor,
        "mul multiply": aten.mul.Tensor,
        "truediv divide": aten.div.Tensor,
        "floordiv floor_divide": aten.floor_divide.default,
        "mod remainder": aten.remainder.Tensor,
        "fmod": aten.fmod.Tensor,
        "pow power": aten.pow.Tensor_Tensor,
        "min minimum": aten.minimum.default,
        "max maximum": aten.maximum.default,
        "neg negative": aten.neg.default,
        "abs fabs absolute": aten.abs.default,
        "int trunc": aten.trunc.default,
        "floor": aten.floor.default,
        "ceil": aten.ceil.default,
        "round": aten.round.default,
    }.items()
    for name in names.split()
} | {name: getattr(aten, name).default for name in "sqrt exp expm1 log log1p log2 log10 sin cos tanh erf".split()}  # noqa: SIM905
_TESTS = {name: getattr(aten, name).Tensor for name in ("lt", "le", "gt", "ge", "eq", "ne")} | {
    name: getattr(aten, name).default for name in ("isnan", "isinf", "isfinite")
}
_KEEPING_INTEGERS = {"add", "sub", "mul", "floordiv", "mod", "pow", "min", "max", "neg", "abs"}
_GIVING_INTEGERS = {"int", "trunc", "floor", "ceil", "round"}
_PRODUCTS = ("addmm", "baddbmm", "addmv")
# PyTorch computes these in fp32 throughout, whatever their operands' type.
_ROUNDING_ONCE = ("add", "sub", "lerp", "addcmul", "addcdiv")
# A schedule changes it in every step, so no trace may hold for one value only.
_RATE = "lr"


class Number(Varying):
    """Its `index` is a node, and its `value` only tells an int from a float."""

    __slots__ = ()
    tape: Any
    index: Any

    def pin(self) -> Any:
        return type(self.value)(self.tape.pin(self.index))

    def __repr__(self) -> str:
        return "a number that varies"

    def __format__(self, specification: str) -> str:
        return repr(self)

    __str__ = __repr__


class Arithmetic:
    """Does for a Number what a Tape does for the varying numbers of a loss."""

    def __init__(self, recorder: Recorder, values: Mapping[NumberName, float]) -> None:
        self._recorder, self._graph, self._values = recorder, recorder.graph, values
        # What the trace assumes of the hyperparameters.
        self.guards: dict[Node, Any] = {}
        # Answers a condition that only the device can know.
        self.decide: Callable[[Node], bool] = NotImplemented
        self.converters: list[dict[str, Any]] = []

    def number(self, node: Node, *, is_integer: bool = False) -> Number:
        scalar = self._graph.convert(self._graph.reshape(node, ()), NUMBER.dtype)
        return Number(self, scalar, 1 if is_integer else 1.0)  # type: ignore[arg-type]

    def node_of(self, value: Any) -> Node:
        return value.index if is_a(value, Number) else self._graph.constant(value, NUMBER)

    def item(self, tensor: torch.Tensor) -> Any:
        node = self._recorder.read(tensor)
        if math.prod(node.type.shape) != 1:
            refuse(f"takes a tensor of shape {list(node.type.shape)} for one number")
        if node.type.dtype == torch.bool:
            return self.test(self._graph.reshape(node, ()))
        return self.number(node, is_integer=not node.type.dtype.is_floating_point)

    def output(self, number: Number) -> torch.Tensor:
        return self._recorder.stand_in(number.index)

    def _assume(self, node: Node) -> Any:
        if node not in self.guards:
            self.guards[node] = evaluate(node, self._values)
        return self.guards[node]

    def test(self, condition: Node) -> bool:
        return bool(self._assume(condition)) if condition.owner is None else self.decide(condition)

    def pin(self, node: Node) -> Any:
        if node.owner is not None or any(number.name == _RATE for number in numbers_in(in_order([node]))):
            refuse(
                "needs the value of a number that changes from step to step. Compute with operators, `math` or "
                "tensors, and use it for no size or index"
            )
        return self._assume(node)

    def _call(self, op: Any, *operands: Node, kind: Any = NUMBER) -> Node:
        names = [parameter.name for parameter in private.schema_of(op).arguments]
        return self._graph.call(op, dict(zip(names, operands, strict=False)), (kind,))

    def apply(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        name = getattr(function, "__name__", "")
        name = function.__self__.__name__ if name == "__call__" else name  # type: ignore[attr-defined]
        if function is type or name.endswith("is_integral"):
            return function(args[0].value)
        if name == "bool":
            name, args = "ne", (*args, 0)
        if name in ("float", "pos"):
            return self.number(args[0].index) if name == "float" else args[0]
        op = _FUNCTIONS.get(name) or _TESTS.get(name)
        arity = 0 if op is None else sum(not own.kwarg_only for own in private.schema_of(op).arguments)
        are_numbers = all(is_a(arg, (Number, numbers.Real)) for arg in args)
        if kwargs or not are_numbers or not (len(args) == arity or name in ("min", "max")):
            return function(*(arg.pin() if is_a(arg, Number) else arg for arg in args), **kwargs)
        nodes = list(map(self.node_of, args))
        if name in _TESTS:
            return self.test(self._call(op, *nodes, kind=FLAG))
        result = functools.reduce(functools.partial(self._call, op), nodes) if arity > 1 else self._call(op, *nodes)
        are_integers = all(is_a(arg.value if is_a(arg, Number) else arg, numbers.Integral) for arg in args)
        return self.number(result, is_integer=name in _GIVING_INTEGERS or (name in _KEEPING_INTEGERS and are_integers))

    def call_torch(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs)
        if (out := kwargs.pop("out", None)) is not None:
            return out.copy_(self.call_torch(function, args, kwargs))
        base, are_tensors = name.removesuffix("_"), [isinstance(arg, torch.Tensor) for arg in args]
        if base in _PRODUCTS and len(args) == 3:
            result = _add_product(*args, **kwargs)
        elif base in _ROUNDING_ONCE and len(args) > 1 and all(are_tensors[:2]):
            wide = map_tensors(lambda tensor: tensor.to(widen(tensor.dtype)), tuple(args))
            result = call_torch(getattr(torch, base), wide, kwargs).to(torch.result_type(*args[:2]))
        else:
            return call_torch(function, args, kwargs)
        return result if name == base else args[0].copy_(result)


def _add_product(addend: torch.Tensor, left: torch.Tensor, right: torch.Tensor, beta: Any = 1, alpha: Any = 1) -> Any:
    wide = widen(addend.dtype)
    if left.dtype == wide or right.dim() == 1:
        product = (left @ right).to(wide)
    else:  # PyTorch rounds only the sum
        product = (aten.mm if left.dim() == 2 else aten.bmm).dtype(left, right, wide)
    return (product * alpha + addend.to(wide) * beta).to(addend.dtype)
