"""A graph of ATen ops without side effects, in which equal computations are one node."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from quipc._optimizers.refusal import Line, find_line, refuse
from quipc._support import private

aten = torch.ops.aten
INDEPENDENCE = (
    "Each parameter is updated by itself, so that it may lie on any device. For the gradients' norm, pass "
    "clip_grad_norm; or leave these parameters out, and step that optimizer on their .grad"
)


class Type(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


NUMBER, FLAG = Type((), torch.float64), Type((), torch.bool)


def widen(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


class NumberName(NamedTuple):
    """A hyperparameter: its parameter group, and its name there."""

    group: int
    name: str


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Node:
    # None for an input.
    op: Any
    # By the names in the op's schema. A list is a tuple. An input has only its `name`.
    arguments: dict[str, Any]
    # Of all the op's results, and which of those this is.
    types: tuple[Type, ...]
    index: int
    # The parameter whose weights, gradient or state it depends on.
    owner: str | None
    line: Line

    @property
    def type(self) -> Type:
        return self.types[self.index]

    def operands(self) -> list["Node"]:
        return _nodes_in(self.arguments)


def _nodes_in(arguments: dict[str, Any]) -> list[Node]:
    items = (item for value in arguments.values() for item in (value if type(value) is tuple else (value,)))
    return [item for item in items if type(item) is Node]


def map_nodes(function: Callable[[Node], Any], arguments: dict[str, Any]) -> dict[str, Any]:
    def replace(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(replace, value))
        return function(value) if type(value) is Node else value

    return {name: replace(value) for name, value in arguments.items()}


def key_of(value: Any) -> Hashable:
    """Tells 1 from 1.0 and from True, and finds NaN equal to itself."""
    if type(value) is dict:
        return tuple((name, key_of(item)) for name, item in value.items())
    if type(value) is tuple:
        return tuple(map(key_of, value))
    return repr(value) if type(value) in (float, bool) else value


def in_order(results: Iterable[Node]) -> list[Node]:
    """All that they need, with each node after its operands."""
    done: dict[Node, None] = {}
    pending = list(results)[::-1]
    while pending:
        if missing := [operand for operand in pending[-1].operands() if operand not in done]:
            pending += missing[::-1]
        else:
            done[pending.pop()] = None
    return list(done)


def numbers_in(nodes: Iterable[Node]) -> list[NumberName]:
    return [node.arguments["name"] for node in nodes if node.op is None and node.owner is None]


def evaluate(result: Node, numbers: Mapping[NumberName, float]) -> Any:
    """A scalar that has no owner."""
    values: dict[Node, torch.Tensor] = {}
    with private.outside_trace(), torch.device("cpu"):
        for node in in_order([result]):
            if node.op is None:
                values[node] = torch.tensor(numbers[node.arguments["name"]], dtype=NUMBER.dtype)
            else:
                value = node.op(**map_nodes(values.__getitem__, node.arguments))
                values[node] = value[node.index] if len(node.types) > 1 else value
        return values[result].item()


class Graph:
    def __init__(self) -> None:
        self._nodes: dict[Hashable, Node] = {}
        self._chosen: dict[tuple[Node, Node, Node], Node] = {}

    def input(self, owner: str | None, name: Hashable, kind: Type) -> Node:
        return self._nodes.setdefault((owner, name, kind), Node(None, {"name": name}, (kind,), 0, owner, None))

    def call(
        self, op: Any, arguments: dict[str, Any], types: tuple[Type, ...], index: int = 0, line: Line = None
    ) -> Node:
        key = op, key_of(arguments), index
        if key not in self._nodes:
            owners = {operand.owner for operand in _nodes_in(arguments) if operand.owner is not None}
            if len(owners) > 1:
                refuse(f"combines {' with '.join(sorted(owners)[:2])}. {INDEPENDENCE}", line)
            self._nodes[key] = Node(op, arguments, types, index, next(iter(owners), None), line or find_line())
        return self._nodes[key]

    def constant(self, value: float, kind: Type) -> Node:
        value = float(value) if kind.dtype.is_floating_point else value
        return self.call(aten.full.default, {"size": kind.shape, "fill_value": value, "dtype": kind.dtype}, (kind,))

    def convert(self, node: Node, dtype: torch.dtype) -> Node:
        if node.type.dtype == dtype:
            return node
        return self.call(private.TO_COPY, {"self": node, "dtype": dtype}, (Type(node.type.shape, dtype),))

    def reshape(self, node: Node, shape: tuple[int, ...]) -> Node:
        if node.op is aten.reshape.default:
            node = node.arguments["self"]
        if node.type.shape == shape:
            return node
        return self.call(aten.reshape.default, {"self": node, "shape": shape}, (Type(shape, node.type.dtype),))

    def fit(self, node: Node, kind: Type) -> Node:
        """As `copy_` does."""
        node = self.convert(node, kind.dtype)
        if node.type == kind:
            return node
        return self.call(aten.expand.default, {"self": node, "size": kind.shape}, (kind,))

    def choose(self, condition: Node, if_true: Node, if_false: Node) -> Node:
        """Selects as early as it can, so that the work that both sides share is done once."""
        pending = [(if_true, if_false)]
        while pending:
            first, second = pending[-1]
            pairs = list(zip(first.operands(), second.operands(), strict=True)) if _are_alike(first, second) else []
            if missing := [pair for pair in pairs if (condition, *pair) not in self._chosen]:
                pending += missing
                continue
            pending.pop()
            chosen = [self._chosen[condition, *pair] for pair in pairs]
            self._chosen[condition, first, second] = self._join(condition, first, second, chosen)
        return self._chosen[condition, if_true, if_false]

    def _join(self, condition: Node, first: Node, second: Node, operands: list[Node]) -> Node:
        if first is second:
            return first
        if not operands:
            arguments = {"condition": condition, "self": first, "other": second}
            return self.call(aten.where.self, arguments, (first.type,), line=condition.line)
        remaining = iter(operands)
        arguments = map_nodes(lambda _: next(remaining), first.arguments)
        return self.call(first.op, arguments, first.types, first.index, first.line)


def _are_alike(first: Node, second: Node) -> bool:
    """Whether they differ only in the values of their operands."""
    if first is second or first.op is None or (first.op, first.index) != (second.op, second.index):
        return False
    ours, theirs = (key_of(map_nodes(lambda operand: operand.type, node.arguments)) for node in (first, second))
    return ours == theirs
