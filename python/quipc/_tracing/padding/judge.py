"""Decides for each batch whether it may be padded."""

import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence

import torch
from torch.nn import functional

from quipc._errors import CompileError
from quipc._support.garbage import without_garbage_collection
from quipc._tracing.batch import Extent
from quipc._tracing.lengths import Dimension, Shapes, differing, resized
from quipc._tracing.modes import TrainingModes
from quipc._tracing.padding.proof import Meaning, Verdict, interpret, prove
from quipc._tracing.padding.symbolic import RecurrenceAsScan, SymbolicGraph
from quipc._tracing.symbols import LEAST_SYMBOLIC_SIZE, Symbols, Values
from quipc._tracing.trace import Objective, trace

# A loss that takes more paths than this looks at its length too closely.
_MOST_TRACES = 4
# With several lengths, nearly every batch has shapes of its own.
_MOST_VERDICTS = 4096


class Padding:
    """Of one length, for the graphs of one kind and number of rows. It traces the loss if it has to."""

    def __init__(
        self,
        objective: Objective,
        modes: TrainingModes | None,
        rows: int,
        offsets: Mapping[Dimension, int] | None = None,
        graphs: list[SymbolicGraph] | None = None,
    ) -> None:
        """`offsets` are the dimensions that have the length, by default the buckets'. It reads and adds to `graphs`."""
        self._objective, self._layout, self._modes, self._rows = objective, objective.layout, modes, rows
        self._offsets = offsets or self._layout.lengths.lengths[0].offsets
        self._graphs = [] if graphs is None else graphs
        self._traces = 0
        self._refusal: str | None = None
        self._fills: list[int] = []
        self._by_meanings: dict[tuple[SymbolicGraph, tuple[Meaning, ...]], Verdict] = {}
        self._by_shapes: dict[tuple[Shapes, int], Verdict] = {}

    def find_problem(self, tensors: Sequence[torch.Tensor], length: int, bucket: int) -> str | None:
        """Why padding this batch may change a result, if it may."""
        shapes = self._layout.shapes_of(tensors)
        if (shapes, bucket) not in self._by_shapes:
            if len(self._by_shapes) == _MOST_VERDICTS:
                self._by_shapes.clear()
            self._by_shapes[shapes, bucket] = self._judge(tensors, shapes, length, bucket)
        problem, masks, counts, _ = self._by_shapes[shapes, bucket]
        if problem:
            return problem

        def is_mask(position: int) -> bool:
            mask = tensors[position]
            firsts = (mask.narrow(dim, 0, 1) == 1 for own, dim in self._offsets if own == position)
            return bool(functools.reduce(operator.and_, firsts, (mask == 0) | (mask == 1)).all())

        def is_count(position: int) -> bool:
            return bool(((tensors[position] >= 1) & (tensors[position] <= length)).all())

        checks: list[tuple[Sequence[int], Callable[[int], bool], str]] = [
            (masks, is_mask, "only 0 and 1, with 1 first"),
            (counts, is_count, "only numbers from 1 to the length"),
        ]
        for positions, holds, expected in checks:
            for position in itertools.filterfalse(holds, positions):
                return f"the loss ignores padding only if {self._layout.names[position]} holds {expected}"
        return None

    def padded_outputs(self, tensors: Sequence[torch.Tensor], bucket: int) -> Sequence[Sequence[int]]:
        """For each output, the dimensions that grow. After `find_problem` has found none."""
        return self._by_shapes[self._layout.shapes_of(tensors), bucket].padded

    def pad(self, tensors: Sequence[torch.Tensor], bucket: int) -> list[torch.Tensor]:
        """On the right, after `find_problem` has found none."""
        padded = list(tensors)
        for (position, dim), offset in self._offsets.items():
            tensor = padded[position]
            amounts = (0, 0) * (tensor.dim() - dim - 1) + (0, bucket + offset - tensor.shape[dim])
            padded[position] = functional.pad(tensor, amounts, value=self._fills[position])
        return padded

    def _judge(self, tensors: Sequence[torch.Tensor], shapes: Shapes, length: int, bucket: int) -> Verdict:
        padded = resized(shapes, {where: bucket + offset for where, offset in self._offsets.items()})
        at_bucket, at_length = self._graph_for(padded), self._graph_for(shapes)
        if not at_bucket or not at_length:
            return Verdict(self._refusal or f"the length {length} needs a graph of its own")
        (long, long_values), (short, short_values) = at_bucket, at_length
        if long is not short and long.program != short.program:
            return Verdict(f"the loss does not run the same operations for the lengths {length} and {bucket}")
        values = zip(short.evaluate(short_values), long.evaluate(long_values), strict=True)
        meanings = tuple(interpret(*pair, length, bucket) for pair in values)
        self._fills = self._fills or long.fills
        if (long, meanings) not in self._by_meanings:
            masks = [
                position
                for position in dict.fromkeys(position for position, _ in self._offsets)
                if tensors[position].dtype == torch.bool or "mask" in self._layout.names[position]
            ]
            self._by_meanings[long, meanings] = prove(long.program, meanings, self._fills, masks)
        return self._by_meanings[long, meanings]

    def _graph_for(self, shapes: Shapes) -> tuple[SymbolicGraph, Values] | None:
        layout, extent, own = self._layout, Extent(self._rows, shapes), list(self._offsets)
        traced_shapes = layout.traced_shapes(extent)
        usable = [graph for graph in self._graphs if graph.symbols.has_all(own)]
        for graph in usable:
            if (values := graph.symbols.bind(traced_shapes)) is not None:
                return graph, values
        # Other lengths get symbols too, or each of their values would need a trace.
        others = [where for length in layout.lengths.lengths for where in length.offsets]
        others += differing(shapes, layout.lengths.example)
        symbolic = [(p, dim) for p, dim in {*own, *others} if traced_shapes[p][dim] >= LEAST_SYMBOLIC_SIZE]
        if self._refusal or self._traces == _MOST_TRACES or not set(own) <= set(symbolic):
            return None
        self._traces += 1
        try:
            with without_garbage_collection(), RecurrenceAsScan():
                program = trace(self._objective, self._modes, extent, symbolic=symbolic).program
                graph = SymbolicGraph(program, Symbols(program, len(shapes)), layout)
        except CompileError as error:
            self._refusal = f"the loss cannot be traced for any length: {error}"
            return None
        if not graph.symbols.has_all(own):
            if not usable:
                self._refusal = "the loss turns the length into a Python number, as len(), range() and int() do"
            return None
        self._graphs.append(graph)
        values = graph.symbols.bind(traced_shapes)
        return None if values is None else (graph, values)
