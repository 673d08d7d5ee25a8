"""Finds, in a trace, what the loss writes into its batch."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import fx

from quipc._support import private
from quipc._tensors.transfer import bytes_of
from quipc._tracing.writes import destinations, storages_of


@dataclasses.dataclass(frozen=True)
class WrittenInputs:
    """Inputs are named by their positions. Two are equal if they write the same values."""

    written: frozenset[int]
    # Those whose new values come from the batch and from numbers alone.
    repeatable: frozenset[int]
    # Those that are written after a call whose effect depends on their strides.
    reshaped: frozenset[int]
    # Writes the repeatable ones. It takes the inputs, and then the constants.
    graph: fx.Graph = dataclasses.field(compare=False)
    # None stands for the numbers that vary.
    constants: list[torch.Tensor | None] = dataclasses.field(compare=False)
    identity: tuple[object, ...]

    @functools.cached_property
    def _module(self) -> fx.GraphModule:
        return fx.GraphModule({}, self.graph)

    def repeat(self, inputs: Sequence[torch.Tensor], numbers: torch.Tensor) -> None:
        self._module.forward(*inputs, *(numbers if value is None else value for value in self.constants))


def _history(graph: fx.Graph, inputs: Collection[fx.Node]) -> list[fx.Node]:
    """The nodes that decide what these inputs hold in the end, in order."""
    needed, storages, kept = set(inputs), storages_of(list(inputs)), []
    for node in reversed(graph.nodes):
        switches_autocast = getattr(node.target, "__module__", None) == torch.autocast.__module__
        if node in needed or switches_autocast or storages & storages_of(destinations(node)):
            kept.append(node)
            needed.update(node.all_input_nodes)
            storages |= storages_of(node.all_input_nodes)
    return kept[::-1]


def _is_repeatable(node: fx.Node, attribute: object) -> bool:
    if node.op == "get_attr":  # a literal, as in `x[mask] = 0`
        has_values = isinstance(attribute, torch.Tensor) and not private.is_fake(attribute)
        return has_values and all(user.target is torch.ops.aten.lift_fresh_copy.default for user in node.users)
    return node.op == "call_function" and torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ())


def find_written_inputs(
    inputs: Sequence[torch.Tensor], versions: Sequence[int], reshaped_at: Mapping[int, int], numbers: torch.Tensor
) -> WrittenInputs | None:
    """Call it in the trace, after the loss. `versions` are those from before, and `reshaped_at` is the guard's."""
    latest = list(map(private.version, inputs))
    written = frozenset(position for position, version in enumerate(versions) if version != latest[position])
    if not written:
        return None
    tracer = private.active_tracer()
    by_storage = {storage: node for node in tracer.graph.find_nodes(op="placeholder") for storage in storages_of(node)}
    storages = list(map(private.storage_identity, inputs))
    nodes = [by_storage[storage] for storage in storages]
    attributes = {node: getattr(tracer.root, node.target, None) for node in tracer.graph.find_nodes(op="get_attr")}
    given = {*nodes, *(node for node, value in attributes.items() if value is numbers)}
    repeatable = [
        p
        for p in written
        if all(n in given or _is_repeatable(n, attributes.get(n)) for n in _history(tracer.graph, [nodes[p]]))
    ]
    reshaped = [p for p in written if reshaped_at.get(storages[p], latest[p]) < latest[p]]

    history, graph = _history(tracer.graph, [nodes[position] for position in repeatable]), fx.Graph()
    read = [node for node in history if node.op == "get_attr"]
    copies = {node: graph.placeholder(f"input_{position}") for position, node in enumerate(nodes + read)}
    for node in history:
        if node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].meta = {}
    graph.output(None)
    constants = [None if node in given else attributes[node] for node in read]
    with private.outside_trace():
        identity = (str(graph), *(None if value is None else bytes_of(value) for value in constants))
    return WrittenInputs(written, frozenset(repeatable), frozenset(reshaped), graph, constants, identity)
