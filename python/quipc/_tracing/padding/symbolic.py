"""A loss that was traced with symbols for its lengths, as plain data that keeps no tensor alive."""

import dataclasses
import operator
import re
import sys
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule, Node
from torch.overrides import TorchFunctionMode

from quipc._support import private
from quipc._tracing.batch import BatchLayout
from quipc._tracing.expansions import RECURRENT_LAYERS
from quipc._tracing.padding.fills import find_fills
from quipc._tracing.symbols import SYMBOLIC, Symbols, Values, evaluate

_aten = torch.ops.aten
_FRAME = re.compile(r'File "(.*)", line (\d+)')
_LIBRARIES = {"site-packages", "dist-packages"}


@dataclasses.dataclass(frozen=True)
class Formula:
    """A number that depends on the length: an index into `SymbolicGraph.formulas`."""

    index: int


@dataclasses.dataclass(frozen=True)
class Tensor:
    number: int
    shape: tuple[int | Formula, ...]
    dtype: torch.dtype
    # Its one value, if the loss spells that out.
    literal: float | None = None


@dataclasses.dataclass(frozen=True)
class Op:
    target: Any
    # By the names in the schema, with defaults. They hold a Tensor or a Formula in place of each node.
    arguments: dict[str, Any]
    results: list[Tensor]
    stack_trace: str = dataclasses.field(compare=False)

    @property
    def source(self) -> str:
        """The innermost line of the user's own code, or else of any."""
        frames = _FRAME.findall(self.stack_trace)
        own = [frame for frame in frames if _LIBRARIES.isdisjoint(PurePath(frame[0]).parts)]
        return ":".join((own or frames or [[str(self.target)]])[-1])


class Program(NamedTuple):
    # The batch's tensors, and all others that outlive a call.
    inputs: list[Tensor]
    state: list[Tensor]
    ops: list[Op]
    outputs: list[Tensor]


class RecurrenceAsScan(TorchFunctionMode):
    """Export unrolls a recurrent layer, which fixes the length. A running sum links the same positions."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        if func not in RECURRENT_LAYERS or not isinstance(args[3], bool):  # or its input is packed
            return func(*args, **(kwargs or {}))
        inputs, initial, *_, is_bidirectional, is_batch_first = args
        states, time = initial if isinstance(initial, tuple | list) else [initial], int(is_batch_first)
        seen = inputs.sum(-1, keepdim=True).cumsum(time) + sum(state.sum() for state in states) + 1
        if is_bidirectional:
            seen = torch.cat([seen, seen.flip(time)], -1)
        last = seen.select(time, -1).sum(-1, keepdim=True)
        return seen.repeat(1, 1, states[0].shape[-1]), *(state + last for state in states)


class SymbolicGraph:
    def __init__(self, exported: ExportedProgram, symbols: Symbols, layout: BatchLayout) -> None:
        self.symbols, self.fills = symbols, find_fills(exported, layout)
        self._formulas: dict[Any, Formula] = {}
        self._ops: list[Op] = []
        self._tensors = 0
        # Such as a cache that is cut to a sliding window.
        exported.graph.eliminate_dead_code()
        nodes = exported.graph.find_nodes(op="placeholder")
        specs = exported.graph_signature.input_specs
        given = [
            self._describe(node.meta["val"], exported.constants.get(spec.target or ""))
            for node, spec in zip(nodes, specs, strict=True)
        ]
        batch = [index for index, spec in enumerate(specs) if spec.kind == InputKind.USER_INPUT][: len(layout.names)]
        state = [tensor for index, tensor in enumerate(given) if index not in batch]
        outputs = self._inline(exported.graph_module, given)
        self.program = Program([given[index] for index in batch], state, self._ops, list(outputs))

    def evaluate(self, values: Values) -> list[float]:
        """Each formula's value."""
        return [evaluate(formula, values) for formula in self._formulas]

    def _describe(self, value: Any, constant: object = None) -> Any:
        if isinstance(value, SYMBOLIC):
            formula = value.node.expr
            if formula.is_Integer:
                return int(formula)
            return self._formulas.setdefault(formula, Formula(len(self._formulas)))
        if isinstance(value, tuple | list):
            return [self._describe(item) for item in value]
        if not isinstance(value, torch.Tensor):
            return value
        self._tensors += 1
        literal = None
        if isinstance(constant, torch.Tensor) and constant.numel() == 1 and not private.is_fake(constant):
            literal = constant.item()
        return Tensor(self._tensors, tuple(self._describe(value.shape)), value.dtype, literal)

    def _inline(self, module: GraphModule, operands: Sequence[Any]) -> Any:
        known: dict[Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), operands, strict=True))
        for node in module.graph.nodes:
            if node.op == "get_attr":
                known[node] = operator.attrgetter(node.target)(module)
            elif node.op == "call_function":
                known[node] = self._call(node, *torch.fx.map_arg((node.args, node.kwargs), known.__getitem__))
        return torch.fx.map_arg(module.graph.output_node().args[0], known.__getitem__)

    def _call(self, node: Node, args: Any, kwargs: Any) -> Any:
        if node.target is operator.getitem:
            return args[0][args[1]]
        # Whether export records a slice of everything depends on what it has learnt of the length.
        takes_all = node.target is _aten.slice.Tensor and tuple(args[2:]) in ((), (0, sys.maxsize))
        if (takes_all and not kwargs) or node.target is _aten.alias.default:
            return args[0]
        for position, body in enumerate(args):
            if isinstance(body, GraphModule):  # a region of autocast or no_grad
                return self._inline(body, args[position + 1 :])
        result = self._describe(node.meta.get("val"))
        results = [item for item in (result if isinstance(result, list) else [result]) if isinstance(item, Tensor)]
        if results:
            target: Any = node.target
            parameters = private.schema_of(target).arguments
            arguments = {parameter.name: parameter.default_value for parameter in parameters}
            arguments |= dict(zip(arguments, args, strict=False)) | kwargs
            self._ops.append(Op(target, arguments, results, node.meta.get("stack_trace") or ""))
        return result
