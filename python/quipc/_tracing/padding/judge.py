"""Decides for each batch whether it may be padded."""

from collections.abc import Callable, Sequence

import torch
from torch.export import Dim
from torch.nn import functional

from quipc._errors import CompileError
from quipc._tracing.batch import Extent
from quipc._tracing.modes import TrainingModes
from quipc._tracing.padding.fills import find_fills
from quipc._tracing.padding.proof import Meaning, Verdict, interpret, prove
from quipc._tracing.padding.symbolic import RecurrenceAsScan, SymbolicGraph
from quipc._tracing.trace import Objective, trace, without_garbage_collection

# Export takes a size of 1 for a fixed one.
_LEAST_SYMBOLIC_LENGTH = 2
# A loss that takes more paths than this looks at its length too closely.
_MOST_TRACES = 4


class Padding:
    """For the graphs of one kind and number of rows. It traces the loss when it first meets a batch."""

    def __init__(self, objective: Objective, modes: TrainingModes | None, rows: int) -> None:
        self._objective, self._layout, self._modes, self._rows = objective, objective.layout, modes, rows
        self._graphs: list[SymbolicGraph] = []
        self._traces = 0
        self._refusal: str | None = None
        self._fills: list[int] = []
        self._by_lengths: dict[tuple[int, int], Verdict] = {}
        self._by_meanings: dict[tuple[SymbolicGraph, tuple[Meaning, ...]], Verdict] = {}

    def find_problem(self, tensors: Sequence[torch.Tensor], length: int, bucket: int) -> str | None:
        """Why padding this batch may change a result, if it may."""
        if (length, bucket) not in self._by_lengths:
            self._by_lengths[length, bucket] = self._judge(tensors, length, bucket)
        problem, masks, counts = self._by_lengths[length, bucket]
        if problem:
            return problem
        checks: list[tuple[Sequence[int], Callable[[torch.Tensor], torch.Tensor], str]] = [
            (masks, lambda mask: (mask[:, :1] == 1) & ((mask == 0) | (mask == 1)), "only 0 and 1, with 1 first"),
            (counts, lambda count: (count >= 1) & (count <= length), "only numbers from 1 to the length"),
        ]
        for positions, holds, expected in checks:
            for position in positions:
                if not holds(tensors[position]).all():
                    return f"the loss ignores padding only if {self._layout.names[position]} holds {expected}"
        return None

    def pad(self, tensors: Sequence[torch.Tensor], bucket: int) -> list[torch.Tensor]:
        """On the right, after `find_problem` has found none."""
        return [
            functional.pad(tensor, (0, 0) * (tensor.dim() - 2) + (0, bucket - tensor.shape[1]), value=fill)
            if has_length
            else tensor
            for tensor, has_length, fill in zip(tensors, self._layout.has_length, self._fills, strict=True)
        ]

    def _judge(self, tensors: Sequence[torch.Tensor], length: int, bucket: int) -> Verdict:
        long, short = self._graph_for(bucket), self._graph_for(length)
        if not long or not short:
            return Verdict(self._refusal or f"the length {length} needs a graph of its own")
        if long is not short and long.program != short.program:
            return Verdict(f"the loss does not run the same operations for the lengths {length} and {bucket}")
        values = zip(short.evaluate(length), long.evaluate(bucket), strict=True)
        meanings = tuple(interpret(*pair, length, bucket) for pair in values)
        if (long, meanings) not in self._by_meanings:
            inputs = enumerate(zip(tensors, self._layout.names, self._layout.has_length, strict=True))
            masks = [
                position
                for position, (tensor, name, has_length) in inputs
                if has_length and (tensor.dtype == torch.bool or "mask" in name)
            ]
            self._by_meanings[long, meanings] = prove(long.program, meanings, self._fills, masks)
        return self._by_meanings[long, meanings]

    def _graph_for(self, length: int) -> SymbolicGraph | None:
        known = next((graph for graph in self._graphs if graph.holds_for(length)), None)
        if known or self._refusal or length < _LEAST_SYMBOLIC_LENGTH or self._traces == _MOST_TRACES:
            return known
        self._traces += 1
        shapes = [{1: Dim.AUTO} if has_length else None for has_length in self._layout.has_length]
        try:
            with without_garbage_collection(), RecurrenceAsScan():
                program = trace(self._objective, self._modes, Extent(self._rows, length), dynamic_shapes=shapes).program
                graph = SymbolicGraph(program, self._layout.has_length)
        except CompileError as error:
            self._refusal = f"the loss cannot be traced for any length: {error}"
            return None
        if graph.has_fixed_length:
            if not self._graphs:
                self._refusal = "the loss turns the length into a Python number, as len(), range() and int() do"
            return None
        self._fills = self._fills or find_fills(program, self._layout)
        self._graphs.append(graph)
        return graph
