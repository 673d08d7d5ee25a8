"""What is known of a tensor when the loss runs on a batch and on the same batch padded.

A dimension that grows with the length has an axis. The unpadded run has an axis's first positions, the *real* ones, and
the padded run has padding after them. A Value stands for the claim that both runs agree wherever all its axes are at
real positions, and that the padding is finite unless it says so. Each op's rule proves that for its result.
"""

import dataclasses
import enum
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

# Softmax gives a score this far below another the weight 0.
HIDING = -1e4


class UnprovenError(Exception):
    """Says what an op does, as in "it reverses the positions"."""


class Size(NamedTuple):
    """`factor * (length + offset)`, or `offset` for the factor 0."""

    factor: int
    offset: int


class Sign(enum.IntEnum):
    ANY = 0
    NOT_NEGATIVE = 1
    POSITIVE = 2


class Score(enum.Enum):
    """What is known of a number that is no constant."""

    HIDDEN = enum.auto()
    VISIBLE = enum.auto()


Fact = float | Score | None


@dataclasses.dataclass(frozen=True)
class Axis:
    # Its dimension stays at each of its positions for this many elements.
    inner: int = 1
    # The elements in its padding where all other axes are real, and those at its first position.
    padding: Fact = None
    first: Fact = None
    # Each element is its position on this axis plus this.
    start: int | None = None
    # The runs disagree at this many of the last real positions, which a slice has yet to cut off.
    spoiled: int = 0

    def bare(self) -> "Axis":
        return Axis(self.inner, spoiled=self.spoiled)

    def only_zeros(self) -> "Axis":
        return Axis(self.inner, 0 if self.padding == 0 else None)


class Bounds(NamedTuple):
    """Each element is from `least` to `length + offset`."""

    least: int
    offset: int
    # The input of which this has to be checked, if it is used.
    assumed_of: int | None = None


@dataclasses.dataclass(eq=False)
class Memory:
    """Tensors that may be views of each other."""

    values: list["Value"] = dataclasses.field(default_factory=list)
    # Why the runs may disagree, if they may.
    problem: str | None = None
    # Those that it shares elements with, but kept apart because only this one has a problem.
    aliases: list["Memory"] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(eq=False)
class Value:
    shape: Sequence[Size]
    dtype: torch.dtype
    axes: dict[int, Axis] = dataclasses.field(default_factory=dict)
    # All its elements.
    fill: float | None = None
    sign: Sign = Sign.ANY
    is_binary: bool = False
    bounds: Bounds | None = None
    # Some may be as low as HIDING, or infinite.
    hides: bool = False
    # Its padding may be NaN, which no mask makes harmless.
    is_undefined: bool = False
    # As a view, its padding covers elements that both runs have.
    is_cut: bool = False
    memory: Memory = dataclasses.field(default_factory=Memory)

    @property
    def rank(self) -> int:
        return len(self.shape)

    def wrap(self, dims: int | Iterable[int]) -> set[int]:
        return {dim % max(self.rank, 1) for dim in ([dims] if isinstance(dims, int) else dims)}

    def with_fill(self, number: float) -> "Value":
        self.fill, self.hides = number, is_hidden(number) or not math.isfinite(number)
        self.sign = Sign.POSITIVE if number > 0 else Sign.NOT_NEGATIVE if number == 0 else Sign.ANY
        self.is_binary = number in (0, 1)
        self.axes = {dim: Axis(axis.inner, number, number, None, axis.spoiled) for dim, axis in self.axes.items()}
        return self

    def with_elements_of(self, source: "Value") -> "Value":
        """For one that only rearranges `source`."""
        self.fill, self.sign, self.is_binary = source.fill, source.sign, source.is_binary
        self.bounds, self.hides = source.bounds, source.hides
        return self

    def forget(self) -> None:
        self.fill, self.sign, self.is_binary, self.bounds = None, Sign.ANY, False, None
        self.axes = {dim: axis.bare() for dim, axis in self.axes.items()}


def is_hidden(fact: Fact) -> bool:
    return fact is Score.HIDDEN or (isinstance(fact, int | float) and fact <= HIDING)


def is_visible(fact: Fact) -> bool:
    return fact is Score.VISIBLE or (isinstance(fact, int | float) and fact > HIDING)


def growing_dims(shape: Sequence[Size]) -> list[int]:
    return [dim for dim, size in enumerate(shape) if size.factor]


def require(condition: object, action: str) -> None:
    if not condition:
        raise UnprovenError(action)


@dataclasses.dataclass
class Call:
    """One op, as its rule sees it."""

    name: str
    target: Any
    # Tensors are Values, and numbers that depend on the length are Sizes.
    arguments: dict[str, Any]
    # They have their shapes and types, and the rule says the rest.
    results: list[Value]
    # The inputs that must hold counts of positions.
    assumed_counts: set[int]

    @property
    def result(self) -> Value:
        return self.results[0]

    @property
    def operand(self) -> Value:
        first: Value = next(iter(self.arguments.values()))
        return first

    @property
    def tensors(self) -> list[Value]:
        return [item for argument in self.arguments.values() for item in as_list(argument) if isinstance(item, Value)]

    def use_bounds(self, value: Value) -> Bounds | None:
        if value.bounds and value.bounds.assumed_of is not None:
            self.assumed_counts.add(value.bounds.assumed_of)
        return value.bounds


def as_list(argument: Any) -> list[Any]:
    return argument if isinstance(argument, list) else [argument]


def give_axes(result: Value, axes: Sequence[tuple[Size, Axis]]) -> None:
    """In order, each with the size of the dimension that it had."""
    dims = growing_dims(result.shape)
    require([result.shape[dim] for dim in dims] == [size for size, _ in axes], "rearranges the positions")
    result.axes = {dim: axis for dim, (_, axis) in zip(dims, axes, strict=True)}


def axes_of(value: Value, change: Callable[[Axis], Axis] = lambda axis: axis) -> list[tuple[Size, Axis]]:
    return [(value.shape[dim], change(axis)) for dim, axis in sorted(value.axes.items())]


def require_fixed(value: Value, dims: int | Iterable[int]) -> None:
    require(value.wrap(dims).isdisjoint(value.axes), "works across the positions")


Rule = Callable[[Call], None]
RULES: dict[str, Rule] = {}


def rule(names: str) -> Callable[[Rule], Rule]:
    """For ATen's ops of these names, and their in-place forms."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register
