"""Copies a traced layer's nodes for each later layer that would give the same, instead of tracing it.

The recorder then never sees what those layers read. So this is only for a caller that changes no state of Python.
"""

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

from quipc._state.places import Place, is_plain, is_same
from quipc._state.recording import Recording
from quipc._support import private
from quipc._tensors.trees import flatten, map_tensors, tensors_in
from quipc._tracing.symbols import SYMBOLIC

_MODULE_STACK = "nn_module_stack"


def _describe(tensor: torch.Tensor) -> tuple[object, ...]:
    numbers: list[Any] = [*tensor.shape, *tensor.stride(), tensor.storage_offset()]
    sizes = (size.node.expr if isinstance(size, torch.SymInt) else size for size in numbers)
    return type(tensor), tensor.dtype, tensor.device, tensor.requires_grad, *sizes


def _describe_modes(device: str) -> tuple[object, ...]:
    return torch.is_grad_enabled(), torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)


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
    writes: dict[Place, Any]
    nodes: list[fx.Node] = dataclasses.field(default_factory=list)
    result: Any = None
    result_nodes: list[fx.Node] = dataclasses.field(default_factory=list)


class _Match:
    """Pairs all that a traced layer could reach with what another could."""

    def __init__(self, has_read: Callable[[nn.Module, str], bool]) -> None:
        self._has_read = has_read
        # By id, in both directions.
        self.partners: dict[int, int] = {}
        self._owners: dict[int, int] = {}

    def holds(self, old: Any, new: Any) -> bool:
        if is_plain(old) or type(old) is not type(new):
            return is_same(old, new)
        if isinstance(old, tuple | list):
            return len(old) == len(new) and all(map(self.holds, old, new))
        if isinstance(old, dict):
            return list(old) == list(new) and all(map(self.holds, old.values(), new.values()))
        if type(old) is functools.partial:
            return self.holds((old.func, old.args, old.keywords), (new.func, new.args, new.keywords))
        if isinstance(old, set | frozenset):
            return bool(old == new)
        if not isinstance(old, nn.Module) and not (isinstance(old, torch.Tensor) and private.is_fake(old)):
            return old is new
        if id(old) in self.partners or id(new) in self._owners:
            return self.partners.get(id(old)) == id(new)
        self.partners[id(old)], self._owners[id(new)] = id(new), id(old)
        if isinstance(old, torch.Tensor):
            return _describe(old) == _describe(new)
        return vars(old).keys() == vars(new).keys() and all(self._holds_for(old, new, name) for name in vars(old))

    def _holds_for(self, old: nn.Module, new: nn.Module, name: str) -> bool:
        """Layers know their index and their name, which the loss seldom reads."""
        values = vars(old)[name], vars(new)[name]
        return self.holds(*values) or (not self._has_read(old, name) and all(map(is_plain, flatten(values)[0])))


class _Repeats:
    def __init__(self, model: nn.Module, recording: Recording, device: torch.device) -> None:
        self._recording, self._device, self._tracer = recording, device.type, private.active_tracer()
        lists = (module for module in model.modules() if isinstance(module, nn.ModuleList) and len(module) > 1)
        self._layers = {id(layer) for layers in lists for layer in layers}
        self._traced: list[_Call] = []

    def _quietly(self, function: Callable[..., Any], *args: Any) -> Any:
        with private.outside_trace():
            return self._recording.unreported(function, *args)

    def _writes(self) -> dict[Place, Any]:
        """transformers stores an empty dictionary, in which it would collect the layers' outputs."""
        writes = self._recording.writes_so_far().items()
        return {place: "{}" if type(value) is dict and not value else value for place, value in writes}

    def _node(self, tensor: torch.Tensor) -> fx.Node | None:
        node: fx.Node | None = get_proxy_slot(tensor, self._tracer, None, lambda slot: slot.proxy.node)
        return node

    def call_module(self, trace: Callable[..., Any], layer: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        if id(layer) not in self._layers:
            return trace(layer, forward, args, kwargs)
        call, versions = self._quietly(self._begin, layer, (args, kwargs))
        if (copy := self._quietly(self._repeat, call)) is not None:
            return copy
        last = next(iter(reversed(self._tracer.graph.nodes)))
        call.result = trace(layer, forward, args, kwargs)
        self._quietly(self._remember, call, versions, last)
        return call.result

    def _begin(self, layer: nn.Module, arguments: Any) -> tuple[_Call, list[tuple[torch.Tensor, int]]]:
        tensors = [*tensors_in(arguments), *_own_tensors(layer)]
        sources = {id(tensor): node for tensor in tensors if (node := self._node(tensor))}
        call = _Call(layer, arguments, _describe_modes(self._device), sources, self._writes())
        return call, [(tensor, private.version(tensor)) for tensor in tensors]

    def _remember(self, call: _Call, versions: list[tuple[torch.Tensor, int]], last: fx.Node) -> None:
        """If its nodes and its results are all that it did, and they depend on nothing but its own tensors."""
        backwards = itertools.takewhile(lambda node: node is not last, reversed(self._tracer.graph.nodes))
        call.nodes, results = list(backwards)[::-1], tensors_in(call.result)
        call.result_nodes = list(filter(None, map(self._node, results)))
        read = {source for node in call.nodes for source in node.all_input_nodes}
        given = {private.storage_identity(tensor) for tensor, _ in versions}
        if (
            results
            and all(map(_is_immutable, [*call.arguments[0], *call.arguments[1].values(), call.result]))
            and all(node.op == "call_function" for node in call.nodes)
            and all(isinstance(node.meta.get("val"), SYMBOLIC) for node in read - {*call.nodes, *call.sources.values()})
            and len(set(call.sources.values())) == len(call.sources)
            and len(set(call.nodes).intersection(call.result_nodes)) == len(results)
            and len(set(map(private.storage_identity, results)) - given) == len(results)
            and all(private.version(tensor) == version for tensor, version in versions)
            and call.modes == _describe_modes(self._device)
            and _are_same_writes(call.writes, self._writes())
        ):
            self._traced.append(call)

    def _repeat(self, call: _Call) -> Any:
        for traced in self._traced:
            match = _Match(self._recording.has_read)
            is_alike = traced.modes == call.modes and _are_same_writes(traced.writes, call.writes)
            if is_alike and match.holds((traced.arguments, traced.layer), (call.arguments, call.layer)):
                sources = {node: call.sources.get(match.partners[key]) for key, node in traced.sources.items()}
                result = map_tensors(torch.clone, traced.result)
                if all(sources.values()) and _Match(self._recording.has_read).holds(traced.result, result):
                    self._copy_nodes(traced, call.layer, sources, result)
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


def _is_immutable(value: Any) -> bool:
    """A layer may leave something for the next in any other."""
    leaves, _ = flatten(value, is_leaf=lambda part: type(part) is not tuple)
    return all(is_plain(leaf) or isinstance(leaf, torch.Tensor) for leaf in leaves)


def _are_same_writes(old: dict[Place, Any], new: dict[Place, Any]) -> bool:
    return old.keys() == new.keys() and all(is_plain(old[place]) and is_same(old[place], new[place]) for place in old)


@contextlib.contextmanager
def repeating_layers(model: nn.Module, recording: Recording, device: torch.device) -> Iterator[None]:
    """Enter this inside the trace. Layers are the items of a `ModuleList`."""
    tracer, repeats = private.active_tracer(), _Repeats(model, recording, device)
    with mock.patch.object(tracer, "call_module", functools.partial(repeats.call_module, tracer.call_module)):
        yield
