"""Copies a traced layer's nodes for each later layer that would give the same, instead of tracing it."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import get_proxy_slot, track_tensor_tree

from quipc._state.likeness import Likeness
from quipc._state.places import Place, is_a, is_plain, is_same
from quipc._state.recording import Recording
from quipc._support import private
from quipc._tensors.model import autograd_nodes
from quipc._tensors.trees import flatten, map_tensors, tensors_in
from quipc._tracing.guard import TraceGuard
from quipc._tracing.symbols import SYMBOLIC
from quipc._tracing.writes import updated_statistics

_MODULE_STACK = "nn_module_stack"


def _describe_modes(device: str) -> tuple[object, ...]:
    autocast = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
    return torch.is_grad_enabled(), torch.get_default_dtype(), *autocast


def _freeze(value: Any) -> Any:
    """transformers stores an empty dictionary, to collect the layers' outputs in. PEFT lists the active adapters."""
    is_simple = (type(value) is dict and not value) or (type(value) is list and all(type(v) is str for v in value))
    return repr(value) if is_simple else value


def _own_tensors(layer: nn.Module) -> list[torch.Tensor]:
    return [*layer.parameters(), *layer.buffers()]


@dataclasses.dataclass
class _Call:
    """Of a layer, as it was before that ran."""

    layer: nn.Module
    arguments: Any
    modes: tuple[object, ...]
    # By the id of each tensor among the arguments and of the layer.
    sources: dict[int, fx.Node]
    versions: list[tuple[torch.Tensor, int]]
    writes: dict[Place, Any]
    # How much the recorder had looked into and addressed, and how many autograd functions had been applied.
    progress: tuple[int, int, int]
    nodes: list[fx.Node] = dataclasses.field(default_factory=list)
    result: Any = None
    result_nodes: list[fx.Node] = dataclasses.field(default_factory=list)
    # For each tensor of the result, the positions among those of the arguments that its gradient reaches.
    reached: list[list[int]] = dataclasses.field(default_factory=list)


class Repeats:
    """For one trace, inside which it is made. Layers are the items of a `ModuleList`."""

    def __init__(self, model: nn.Module, guard: TraceGuard, recording: Recording, device: torch.device) -> None:
        self._guard, self._recording, self._device = guard, recording, device.type
        self._tracer, self._mode_count = private.active_tracer(), private.count_modes()
        self._index = self._quietly(recording.index_reads)
        self._layers = self._quietly(_find_layers, model)
        self._traced: list[_Call] = []
        # A copy's nodes describe the very tensors that the original's do, so they no longer tell who shares memory.
        self.has_copied = False

    @contextlib.contextmanager
    def copying(self) -> Iterator[None]:
        call = functools.partial(self._call_module, self._tracer.call_module)
        with mock.patch.object(self._tracer, "call_module", call):
            yield

    def _quietly(self, function: Callable[..., Any], *args: Any) -> Any:
        with private.outside_trace():
            return self._recording.unreported(function, *args)

    def _writes(self) -> dict[Place, Any]:
        return {place: _freeze(value) for place, value in self._recording.writes_so_far().items()}

    def _node(self, tensor: torch.Tensor) -> fx.Node | None:
        node: fx.Node | None = get_proxy_slot(tensor, self._tracer, None, lambda slot: slot.proxy.node)
        return node

    def _modes(self, tensors: list[torch.Tensor]) -> tuple[object, ...]:
        """The loss may have frozen some of the tensors for a while, as for a reference pass."""
        return *_describe_modes(self._device), *map(self._guard.freezing.get, tensors)

    def _progress(self) -> tuple[int, int, int]:
        recorder = self._index.recorder
        return len(recorder.looked_into), len(recorder.addressed), self._guard.functions_applied

    def _call_module(self, trace: Callable[..., Any], layer: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        if (
            id(layer) not in self._layers
            or self._guard.follows_tensors()
            or private.count_modes() != self._mode_count  # a mode of the user's sees each op
            or not all(map(_is_immutable, [*args, *kwargs.values()]))
        ):
            return trace(layer, forward, args, kwargs)
        call = self._quietly(self._begin, layer, (args, kwargs))
        if (copy := self._quietly(self._repeat, call)) is not None:
            return copy
        last = next(iter(reversed(self._tracer.graph.nodes)))
        call.result = trace(layer, forward, args, kwargs)
        self._quietly(self._remember, call, last)
        return call.result

    def _begin(self, layer: nn.Module, arguments: Any) -> _Call:
        tensors = [*tensors_in(arguments), *_own_tensors(layer)]
        sources = {id(tensor): node for tensor in tensors if (node := self._node(tensor))}
        versions = [(tensor, private.version(tensor)) for tensor in tensors]
        return _Call(layer, arguments, self._modes(tensors), sources, versions, self._writes(), self._progress())

    def _remember(self, call: _Call, last: fx.Node) -> None:
        """If its nodes and its results are all that it did, and they depend on nothing but its own tensors."""
        backwards = itertools.takewhile(lambda node: node is not last, reversed(self._tracer.graph.nodes))
        call.nodes, results = list(backwards)[::-1], tensors_in(call.result)
        call.result_nodes = list(filter(None, map(self._node, results)))
        read = {source for node in call.nodes for source in node.all_input_nodes}
        given = {private.storage_identity(tensor) for tensor, _ in call.versions}
        if (
            results
            and _is_immutable(call.result)
            and all(node.op == "call_function" and not updated_statistics(node) for node in call.nodes)
            and all(isinstance(node.meta.get("val"), SYMBOLIC) for node in read - {*call.nodes, *call.sources.values()})
            and len(set(call.sources.values())) == len(call.sources)
            and len(set(call.nodes).intersection(call.result_nodes)) == len(results)
            and len(set(map(private.storage_identity, results)) - given) == len(results)
            and all(private.version(tensor) == version for tensor, version in call.versions)
            and call.modes == self._modes([tensor for tensor, _ in call.versions])
            and _are_same_writes(call.writes, self._writes())
            and not self._guard.follows_tensors()
            and self._has_kept_to_itself(call)
        ):
            call.reached = [_reached_by(result, tensors_in(call.arguments)) for result in results]
            self._traced.append(call)

    def _has_kept_to_itself(self, call: _Call) -> bool:
        """By its address, or by way of its parent, a layer could find out which one it is."""
        own, others = set(map(id, call.layer.modules())), self._index.recorder.looked_into[call.progress[0] :]
        is_outside = (is_a(other, nn.Module) and id(other) not in own for other in others)
        return call.progress[1:] == self._progress()[1:] and not any(is_outside)

    def _repeat(self, call: _Call) -> Any:
        for traced in self._traced:
            likeness = Likeness(self._index)
            if (
                traced.modes == call.modes
                and _are_same_writes(traced.writes, call.writes)
                and likeness.holds((traced.arguments, traced.layer), (call.arguments, call.layer))
                and likeness.holds_for_reads(call.writes)
            ):
                sources = {node: call.sources.get(likeness.partners[key]) for key, node in traced.sources.items()}
                result = _new_result(traced, tensors_in(call.arguments))
                if all(sources.values()) and Likeness(self._index).holds(traced.result, result):
                    likeness.record_reads()
                    self._copy_nodes(traced, call.layer, sources, result)
                    self.has_copied = True
                    return result
        return None

    def _copy_nodes(self, traced: _Call, layer: nn.Module, copies: dict[fx.Node, Any], result: Any) -> None:
        old, new = map(self._tracer.path_of_module, (traced.layer, layer))

        @functools.cache
        def moved(path: str) -> str:
            return new + path[len(old) :] if path == old or path.startswith((f"{old}.", f"{old}@")) else path

        for node in traced.nodes:
            arguments = fx.map_arg((node.args, node.kwargs), lambda source: copies.get(source, source))
            copies[node] = copy = self._tracer.graph.create_node(node.op, node.target, *arguments)
            stack = {moved(key): (moved(path), kind) for key, (path, kind) in node.meta[_MODULE_STACK].items()}
            copy.meta = {**node.meta, _MODULE_STACK: stack}
        for tensor, node in zip(tensors_in(result), traced.result_nodes, strict=True):
            track_tensor_tree(tensor, fx.Proxy(copies[node], self._tracer), constant=None, tracer=self._tracer)


def _find_layers(model: nn.Module) -> set[int]:
    lists = (module for module in model.modules() if isinstance(module, nn.ModuleList) and len(module) > 1)
    return {id(layer) for layers in lists for layer in layers}


def _reached_by(result: torch.Tensor, arguments: list[torch.Tensor]) -> list[int]:
    edges = (torch.autograd.graph.get_gradient_edge(own).node if own.requires_grad else None for own in arguments)
    ends = list(edges)
    reached = autograd_nodes(result, ends)
    return [position for position, end in enumerate(ends) if end in reached]


def _new_result(traced: _Call, arguments: list[torch.Tensor]) -> Any:
    """Autograd's graph shows which tensors outside the model get a gradient, so it must lead to these arguments."""
    reached = iter(traced.reached)

    def renew(original: torch.Tensor) -> torch.Tensor:
        result = original.detach().requires_grad_(original.requires_grad).clone()
        for position in next(reached):
            result.add_(arguments[position].sum())
        return result

    return map_tensors(renew, traced.result)


def _is_immutable(value: Any) -> bool:
    """A layer may leave something for the next in any other."""
    leaves, _ = flatten(value, is_leaf=lambda part: type(part) is not tuple)
    return all(is_plain(leaf) or isinstance(leaf, torch.Tensor) for leaf in leaves)


def _are_same_writes(old: dict[Place, Any], new: dict[Place, Any]) -> bool:
    return old.keys() == new.keys() and all(is_plain(old[place]) and is_same(old[place], new[place]) for place in old)
