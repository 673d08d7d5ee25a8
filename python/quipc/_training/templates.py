"""Keeps a loss's symbolic traces, and decides when another is worth its time."""

from collections.abc import Collection, Sequence

from quipc._errors import CompileError
from quipc._tracing.archive import Graph, serialize_graph
from quipc._tracing.batch import BatchLayout, Extent
from quipc._tracing.expansions import is_importable
from quipc._tracing.lengths import Dimension, SureToVary, differing, sizes_of
from quipc._tracing.padding.symbolic import SymbolicGraph
from quipc._tracing.symbols import LEAST_SYMBOLIC_SIZE, Symbols
from quipc._tracing.template import Template
from quipc._tracing.trace import Objective, Trace

# A symbolic trace takes longer than a static one, and a loss that needs more looks at its sizes too closely.
_MOST_TEMPLATES = 6


class Templates:
    """For one kind of graph and one state of Python."""

    def __init__(self) -> None:
        self._templates: list[tuple[Symbols, Template]] = []
        # The same traces, as the proof of padding reads them.
        self.proof_graphs: list[SymbolicGraph] = []
        # Those that the loss has turned into numbers.
        self._fixed: set[Dimension] = set()
        self._has_failed = False

    def cover(self, extent: Extent, layout: BatchLayout) -> bool:
        """Whether it needs no trace."""
        return any(symbols.bind(layout.traced_shapes(extent)) is not None for symbols, _ in self._templates)

    def instantiate(self, extent: Extent, objective: Objective) -> Graph | None:
        for symbols, template in self._templates:
            if (values := symbols.bind(objective.layout.traced_shapes(extent))) is not None:
                if objective.assumptions:
                    objective.assumptions.share_effects(template.extent, extent)
                return template.instantiate(values, extent)
        return None

    def choose_symbols(
        self, layout: BatchLayout, missing: Sequence[Extent], known: Collection[Extent]
    ) -> list[Dimension]:
        """The dimensions to trace the first of the `missing` with symbols for. `known` extents have graphs."""
        if self._has_failed or len(self._templates) == _MOST_TEMPLATES or (layout.foresight and len(missing) == 1):
            return []
        if missing[0].values:  # a graph holds for those alone
            return []
        extent, others = missing[0], {*missing, *known}
        varying = {where for other in others for where in differing(extent.shapes, other.shapes)}
        if isinstance(layout.buckets, SureToVary):
            varying.update(where for where, size in sizes_of(extent.shapes) if where[1] == 1 and size in layout.buckets)
        # Most loops have just one more number of rows, that of an epoch's last batch.
        if len({other.rows for other in others}) > (1 if varying else 2):
            varying.update(layout.row_dimensions)
        shapes = layout.traced_shapes(extent)
        return sorted((p, dim) for p, dim in varying - self._fixed if shapes[p][dim] >= LEAST_SYMBOLIC_SIZE)

    def give_up(self) -> None:
        """The loss can be traced with numbers, but not with symbols."""
        self._has_failed = True

    def add(self, traced: Trace, objective: Objective, extent: Extent, symbolic: Sequence[Dimension]) -> Graph:
        """Returns the graph of the extent that was traced, or raises CompileError if a static trace may differ."""
        layout, writes = objective.layout, traced.written_inputs
        symbols = Symbols(traced.program, len(layout.names))
        if (
            not symbols.are_exact()
            or not is_importable(traced.program)
            or (writes and writes.written - writes.repeatable)
        ):
            raise CompileError("a trace with symbols may differ from one with numbers")
        graph = serialize_graph(traced, objective, extent)
        template, values = Template(graph), symbols.bind(layout.traced_shapes(extent))
        if values is None:
            raise CompileError("a trace's guards exclude its own sizes")
        self._templates.append((symbols, template))
        self._fixed.update(where for where in symbolic if not symbols.has_all([where]))
        if (layout.buckets or layout.ranks > 1) and not layout.foresight:
            self.proof_graphs.append(SymbolicGraph(traced.program, symbols, layout))
        if assumptions := objective.assumptions:  # later graphs will have these names too
            outside = objective.tensors.captured.intersection(graph.names.values())
            assumptions.capture(assumptions.captured | {name: objective.tensors.by_name[name] for name in outside})
        return template.instantiate(values, extent)
