"""Numbers that change between steps. A trace gets stand-ins for them, which put the loss's arithmetic on a tape.

Before each step the tape is run on the current values. It gives the numbers that the graph takes as an input, and tells
whether Python would still take the branches that were traced.
"""

import builtins
import contextlib
import functools
import gc
import math
import numbers
import operator
import sys
import types
from collections.abc import Callable, Container, Iterator
from typing import Any
from unittest import mock

import torch

from quipc._state.places import is_a, is_number, is_plain
from quipc._state.scope import is_followed
from quipc._support import private
from quipc._tensors import trees

# The graph's input. Further numbers are compiled in.
INPUT_NAME, INPUT_SIZE = "$numbers", 256


class Impostor:
    """Poses as a value of the user's, and is found out only by `type` and `is`."""

    __slots__ = ("index", "tape", "value")

    def __init__(self, tape: "Tape", index: int, value: Any) -> None:
        self.tape, self.index, self.value = tape, index, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        caller = sys._getframe(1)
        caller = caller.f_back or caller if caller.f_globals.get("__name__") == "abc" else caller
        if is_followed(caller.f_globals.get("__name__")):
            self.tape.apply(type, self)
        return type(self.value)

    def __deepcopy__(self, memo: object) -> "Impostor":
        return self

    def __bool__(self) -> bool:
        return bool(self.tape.apply(bool, self))


class Varying(Impostor):
    __slots__ = ()

    def pin(self) -> Any:
        """Its value, for which alone the trace then holds."""
        self.tape.conditions[self.index] = self.value
        return self.value

    def _converted(self, kind: type) -> Any:
        self.tape.converters.append(sys._getframe(2).f_globals)
        return pinned(self.tape.apply(kind, self))

    def __float__(self) -> Any:
        return self._converted(float)

    def __int__(self) -> Any:
        return self._converted(int)

    def __index__(self) -> int:
        return operator.index(self.pin())

    def __hash__(self) -> int:
        return hash(self.pin())

    def __format__(self, specification: str) -> str:
        return format(self.pin(), specification)

    def __repr__(self) -> str:
        # PyTorch describes arguments for its own ends.
        return repr(self.pin() if is_followed(sys._getframe(1).f_globals.get("__name__")) else self.value)

    def __str__(self) -> str:
        return str(self.pin())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.value, name):
            raise AttributeError(name)
        if name == "item":
            return lambda: self.tape.apply(type(self.value).item, self)
        return getattr(self.pin(), name)

    def __divmod__(self: Any, other: Any) -> Any:
        return self // other, self % other

    def __round__(self, *digits: Any) -> Any:
        return self.tape.apply(round, self, *digits)

    def __array_ufunc__(self, function: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return self.tape.apply(getattr(function, method), *args, **kwargs)

    def __array_function__(self, function: Any, kinds: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return self.tape.apply(function, *args, **kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        return find_varying((args, kwargs))[0].tape.call_torch(function, args, kwargs or {})


def _binary(function: Callable[[Any, Any], Any], *, is_reflected: bool = False) -> Callable[[Varying, Any], Any]:
    def method(self: Varying, other: Any) -> Any:
        if is_a(other, (torch.SymInt, torch.SymFloat)):
            # To hold the trace to this size costs a trace for each size, and to this number one for each step.
            other = int(other) if is_a(other, torch.SymInt) else float(other)
        if not is_a(other, Varying) and not is_a(other, numbers.Number):
            return NotImplemented
        return self.tape.apply(function, other, self) if is_reflected else self.tape.apply(function, self, other)

    return method


def _unary(function: Callable[[Any], Any]) -> Callable[[Varying], Any]:
    return lambda self: self.tape.apply(function, self)


for _name in "add sub mul truediv floordiv mod pow and or xor lshift rshift".split():  # noqa: SIM905
    setattr(Varying, f"__{_name}__", _binary(getattr(operator, f"__{_name}__")))
    setattr(Varying, f"__r{_name}__", _binary(getattr(operator, f"__{_name}__"), is_reflected=True))
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Varying, f"__{_name}__", _binary(getattr(operator, _name)))
for _function in (operator.neg, operator.pos, operator.abs, operator.invert, math.floor, math.ceil, math.trunc):
    setattr(Varying, f"__{_function.__name__}__", _unary(_function))


class Table(Impostor):
    """A list or an array of numbers that a varying number indexes, such as a schedule."""

    __slots__ = ()

    def __getitem__(self, index: Any) -> Any:
        return self.tape.apply(operator.getitem, self, index)

    def __len__(self) -> int:
        return int(pinned(self.tape.apply(len, self)))

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))


def find_varying(value: Any) -> list[Varying]:
    """In the arguments of a call."""
    return [leaf for leaf in trees.flatten(value)[0] if is_a(leaf, Varying)]


def pinned(value: Any) -> Any:
    def pin(leaf: Any) -> Any:
        if type(leaf) is slice:
            return slice(*pinned((leaf.start, leaf.stop, leaf.step)))
        return leaf.pin() if is_a(leaf, Varying) else leaf

    return trees.map_leaves(pin, value)


def can_replace(old: Any, new: Any) -> bool:
    """Whether a tape that was made for one value of a variable takes the other."""
    if not is_number(old):
        return type(new) is type(old)
    return is_number(new) and (is_a(new, numbers.Integral) or not is_a(old, numbers.Integral))


class Tape:
    def __init__(self, call_torch: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
        self.call_torch = call_torch
        # Of the variables, the constants and the steps' results, at the last run.
        self.values: list[Any] = []
        self._steps: list[tuple[int, Callable[..., Any], tuple[int, ...]]] = []
        self._indices: dict[object, int] = {}
        self.conditions: dict[int, Any] = {}
        # For each element of the input: its index, and its value while dropout is off, if that is another.
        self._outputs: dict[tuple[int, float | None], int] = {}
        with torch.inference_mode(False):
            self.input = torch.zeros(INPUT_SIZE, dtype=torch.float64, device="cpu")
        self._elements = self.input.numpy()
        # The globals of code that converted a stand-in to a real number.
        self.converters: list[dict[str, Any]] = []

    def variable(self, value: Any) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def stand_in(self, index: int) -> Impostor:
        value = self.values[index]
        return (Varying if is_number(value) else Table)(self, index, value)

    def _index_of(self, value: Any) -> int:
        if is_a(value, Impostor):
            return int(value.index)
        key = (type(value), repr(value)) if is_plain(value) else id(value)
        if key not in self._indices:
            self._indices[key] = self.variable(value)
        return self._indices[key]

    def apply(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A result that is no number becomes a condition."""
        args = tuple(arg if is_a(arg, Impostor) else pinned(arg) for arg in args)
        if kwargs:
            function = functools.partial(function, **pinned(kwargs))
        result = function(*(arg.value if is_a(arg, Impostor) else arg for arg in args))
        if not is_plain(result) and not is_a(result, type):
            if any(is_a(arg, Table) for arg in args):
                raise TypeError("a table holds more than numbers")
            pinned(args)
            return result
        operands = tuple(map(self._index_of, args))
        if (function, operands) not in self._indices:
            self._indices[function, operands] = index = self.variable(result)
            self._steps.append((index, function, operands))
        index = self._indices[function, operands]
        if is_number(result):
            return Varying(self, index, result)
        self.conditions[index] = result
        return result

    def sources(self, index: int) -> set[int]:
        """The indices of all that this value is computed from, and its own."""
        found = {index}
        for result, _, operands in reversed(self._steps):
            if result in found:
                found.update(operands)
        return found

    def output(self, number: Varying, without_dropout: float | None = None) -> torch.Tensor:
        """The f64 scalar that holds it in the graph."""
        key = number.index, without_dropout
        if key not in self._outputs and len(self._outputs) == INPUT_SIZE:
            raise OverflowError("too many numbers vary")
        return self.input[self._outputs.setdefault(key, len(self._outputs))]

    def run(self) -> bool:
        """On the variables in `values`. Returns whether the conditions hold."""
        values = self.values
        try:
            for index, function, operands in self._steps:
                values[index] = function(*[values[operand] for operand in operands])
            if any(values[index] != expected for index, expected in self.conditions.items()):
                return False
            self._elements[: len(self._outputs)] = [values[index] for index, _ in self._outputs]
        except (ArithmeticError, LookupError, TypeError, ValueError):  # the loss will raise it too, or branch before it
            return False
        return True

    def input_without_dropout(self) -> torch.Tensor:
        changed = self.input.clone()
        for position, (_, value) in enumerate(self._outputs):
            if value is not None:
                changed[position] = value
        return changed


def _lifted(function: Callable[..., Any], exact: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """`exact` goes on the tape, where `function` is another tool's wrapper of it."""

    def lifted(*args: Any, **kwargs: Any) -> Any:
        first = next((arg for arg in args if is_a(arg, Varying)), None)
        if first is None or kwargs or not all(is_a(arg, (Varying, numbers.Number)) for arg in args):
            return function(*args, **kwargs)
        return first.tape.apply(exact or function, *args)

    return lifted


_MATH = {name: value for name, value in vars(math).items() if callable(value) and not name.startswith("_")}
_EXTREMES = {"min": min, "max": max}


class _Conversion(type):
    """Stands for `float` or `int` in a module that calls them on a varying number."""

    kind: type

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return _lifted(cls.kind)(*args, **kwargs)

    def __instancecheck__(cls, value: Any) -> bool:
        if is_a(value, Varying):
            return issubclass(value.tape.apply(type, value), cls.kind)
        return isinstance(value, cls.kind)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.kind

    def __hash__(cls) -> int:
        return hash(cls.kind)


def is_impostor(value: Any) -> bool:
    return is_a(value, (Impostor, _Conversion))


@contextlib.contextmanager
def lifting_functions(converters: list[dict[str, Any]]) -> Iterator[None]:
    """Lets native functions of numbers take stand-ins, also under the names that they have in these globals."""
    replacements = {id(function): _lifted(function) for function in _MATH.values()}
    with contextlib.ExitStack() as stack:
        for module, functions in ((math, _MATH), (builtins, _EXTREMES)):
            for name, function in functions.items():
                stack.enter_context(mock.patch.object(module, name, _lifted(getattr(module, name), function)))
        for variables in converters:
            names = {name: replacements[id(value)] for name, value in variables.items() if id(value) in replacements}
            for kind in (float, int):
                if kind.__name__ not in variables:
                    names[kind.__name__] = _Conversion(kind.__name__, (kind,), {"kind": kind})
            stack.callback(_put_back, variables, {name: variables.get(name) for name in names})
            variables.update(names)
        yield


def _put_back(variables: dict[str, Any], saved: dict[str, Any]) -> None:
    for name, value in saved.items():
        if value is None:
            del variables[name]
        else:
            variables[name] = value


def holds_traced_values(value: Any, known: Container[int], *, only_symbols: bool = False) -> bool:
    """Whether it leads to something that means nothing after the trace, other than by way of a known object."""
    pending, seen = [value], set()
    while pending:
        value = pending.pop()
        if is_a(value, torch.Tensor):
            if private.is_fake(value) and not only_symbols:
                return True
        elif is_a(value, Impostor):
            if not only_symbols:
                return True
        elif is_a(value, (torch.SymInt, torch.SymFloat, torch.SymBool)):
            return True
        elif id(value) not in seen and id(value) not in known and not is_a(value, (type, types.ModuleType)):
            seen.add(id(value))
            is_function = type(value) is types.FunctionType
            pending += [value.__closure__, value.__defaults__] if is_function else gc.get_referents(value)
    return False
