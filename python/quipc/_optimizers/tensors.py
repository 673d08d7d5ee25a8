"""Stand-ins for tensors, whose ops go into a graph. A write gives their memory a new node."""

import dataclasses
from collections.abc import Hashable
from typing import Any, NamedTuple, Self

import torch

from quipc._optimizers.graph import Graph, Node, Type, aten, key_of
from quipc._optimizers.refusal import refuse
from quipc._support import private
from quipc._tensors.trees import map_tensors
from quipc._tracing.expansions import find_expansion, is_imported

_PLACEMENT = {"device", "layout", "pin_memory", "memory_format", "non_blocking"}
_RESHAPES = {"view", "squeeze", "unsqueeze", "detach", "alias", "unsafe_view", "reshape_alias"}
_SCATTERS = {
    aten.slice.Tensor: aten.slice_scatter.default,
    aten.select.int: aten.select_scatter.default,
    aten.diagonal.default: aten.diagonal_scatter.default,
}
# What these give depends on no tensor's values. None stands for their argument.
_FILLS = {
    f"{prefix}{name}{suffix}": value
    for name, value in {"zeros": 0, "empty": 0, "ones": 1, "full": None}.items()
    for prefix, suffix in (("", ""), ("new_", ""), ("", "_like"))
} | {"zero": 0, "scalar_tensor": None}
_CPU = torch.device("cpu")
_LARGEST_LITERAL = 256
HOST_READ = "needs a tensor's value in Python. Take it with item(), or keep it a tensor"
OUTSIDE_TENSOR = "uses a tensor that is no parameter of the optimizer, and not in self.state[p]. Keep it there"


@dataclasses.dataclass(eq=False)
class Memory:
    value: Node


class _View(NamedTuple):
    op: Any
    # All but the tensor.
    arguments: dict[str, Any]
    type: Type


class StandIn(torch.Tensor):
    memory: Memory
    views: tuple[_View, ...]
    # Has its shape and strides, and is never changed.
    meta: torch.Tensor

    __torch_function__ = private.NO_TORCH_FUNCTION

    def __new__(cls, meta: torch.Tensor, memory: Memory, views: tuple[_View, ...] = ()) -> Self:
        self: Any = private.make_wrapper_subclass(cls, meta.shape, meta.stride(), dtype=meta.dtype, device=_CPU)
        self.meta, self.memory, self.views = meta, memory, views
        return self  # type: ignore[no-any-return]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"StandIn({self.meta})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError("this tensor stood in for another while quipc traced an optimizer, and has no values")


def type_of(tensor: torch.Tensor) -> Type:
    return Type(tuple(tensor.shape), tensor.dtype)


def _describe(value: Any) -> Hashable:
    if type(value) is StandIn:
        return value.meta.shape, value.meta.stride(), value.meta.dtype
    return tuple(map(_describe, value)) if isinstance(value, list | tuple) else key_of(value)


def _name_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    names = (parameter.name for parameter in private.schema_of(op).arguments)
    return dict(zip(names, args, strict=False)) | kwargs


class Recorder(private.TorchDispatchMode):
    def __init__(self, graph: Graph) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph = graph
        self._metas: dict[Hashable, Any] = {}

    def stand_in(self, node: Node) -> StandIn:
        if node.type not in self._metas:
            with private.outside_trace():
                self._metas[node.type] = torch.empty(node.type.shape, dtype=node.type.dtype, device="meta")
        return StandIn(self._metas[node.type], Memory(node))

    def _apply_view(self, view: _View, node: Node) -> Node:
        if view.op is aten.reshape.default:
            return self.graph.reshape(node, view.type.shape)
        return self.graph.call(view.op, {"self": node, **view.arguments}, (view.type,))

    def _read_views(self, tensor: StandIn) -> list[Node]:
        nodes = [tensor.memory.value]
        for view in tensor.views:
            nodes.append(self._apply_view(view, nodes[-1]))
        return nodes

    def read(self, tensor: torch.Tensor) -> Node:
        if type(tensor) is not StandIn:
            refuse(OUTSIDE_TENSOR)
        return self._read_views(tensor)[-1]

    def write(self, tensor: StandIn, node: Node) -> None:
        *bases, old = self._read_views(tensor)
        node = self.graph.fit(node, old.type)
        for view, base in zip(tensor.views[::-1], bases[::-1], strict=True):
            if view.op is aten.reshape.default:
                node = self.graph.reshape(node, base.type.shape)
            elif view.op is aten.permute.default:
                order = view.arguments["dims"]
                inverse = tuple(map(order.index, range(len(order))))
                node = self.graph.call(view.op, {"self": node, "dims": inverse}, (base.type,))
            elif view.op in _SCATTERS:
                node = self.graph.call(_SCATTERS[view.op], {"self": base, "src": node, **view.arguments}, (base.type,))
            else:
                refuse(f"writes through {view.op}, which is not supported")
        tensor.memory.value = node

    def _infer(self, op: Any, arguments: dict[str, Any]) -> Any:
        """The op's results on the meta device."""
        key = op, tuple(arguments), _describe(list(arguments.values()))
        if key not in self._metas:
            given = map_tensors(lambda tensor: tensor.meta if type(tensor) is StandIn else self.read(tensor), arguments)
            if any(parameter.name == "device" for parameter in private.schema_of(op).arguments):
                given["device"] = torch.device("meta")
            self._metas[key] = op(**given)
        return self._metas[key]

    def _as_nodes(self, arguments: dict[str, Any]) -> dict[str, Any]:
        def convert(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return tuple(map(convert, value))
            return self.read(value) if isinstance(value, torch.Tensor) else value

        return {name: convert(value) for name, value in arguments.items() if name not in _PLACEMENT}

    def _literal(self, tensor: torch.Tensor) -> StandIn:
        """For `torch.tensor`."""
        if not 0 < tensor.numel() <= _LARGEST_LITERAL:
            refuse(f"spells out a tensor of {tensor.numel()} numbers. The limit is {_LARGEST_LITERAL}")
        values = tensor.flatten().tolist()
        if len(values) == 1:
            return self.stand_in(self.graph.constant(values[0], type_of(tensor)))
        parts = tuple(self.graph.constant(value, Type((1,), tensor.dtype)) for value in values)
        joined = self.graph.call(aten.cat.default, {"tensors": parts}, (Type((len(parts),), tensor.dtype),))
        return self.stand_in(self.graph.reshape(joined, tuple(tensor.shape)))

    def _view(self, op: Any, name: str, arguments: dict[str, Any]) -> Any:
        tensor, meta = arguments["self"], self._infer(op, arguments)
        if isinstance(meta, list | tuple):
            return self._pieces(tensor, name, arguments.get("dim", 0), meta)
        own = self._as_nodes({key: value for key, value in arguments.items() if key != "self"})
        if name in _RESHAPES and meta.dtype == tensor.dtype:
            op, own = aten.reshape.default, {}
        elif name in ("t", "transpose", "permute"):
            order = [dim % tensor.dim() for dim in own.get("dims", range(tensor.dim()))]
            if name != "permute" and order:
                first, second = own.get("dim0", 0), own.get("dim1", -1)
                order[first], order[second] = order[second], order[first]
            op, own = aten.permute.default, {"dims": tuple(order)}
        elif name == "as_strided" or not is_imported(op):
            refuse(f"calls {op}, which is not supported")
        return StandIn(meta, tensor.memory, (*tensor.views, _View(op, own, type_of(meta))))

    def _pieces(self, tensor: StandIn, name: str, dim: int, metas: Any) -> list[StandIn]:
        pieces, start = list[StandIn](), 0
        for meta in metas:
            if name == "unbind":
                pieces.append(self._view(aten.select.int, "select", {"self": tensor, "dim": dim, "index": len(pieces)}))
            else:
                bounds = {"dim": dim, "start": start, "end": (start := start + meta.shape[dim])}
                pieces.append(self._view(aten.slice.Tensor, "slice", {"self": tensor, **bounds}))
        return pieces

    def _in_place(self, op: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        tensor = args[0]
        self.read(tensor)
        if name == "copy":
            result = args[1]
        elif name == "fill":
            result = args[1] if isinstance(args[1], torch.Tensor) else self._constant(args[1], tensor.meta)
        elif hasattr(aten, name):
            with self:
                result = getattr(aten, name)(*args, **kwargs)
        else:
            refuse(f"calls {op}, which is not supported")
        if torch.Tag.inplace_view in op.tags:
            tensor.meta, tensor.views = result.meta, result.views
            private.set_layout(tensor, result.meta)
        else:
            self.write(tensor, self.read(result))
        return tensor

    def _constant(self, value: float, meta: torch.Tensor) -> StandIn:
        return StandIn(meta, Memory(self.graph.constant(value, type_of(meta))))

    def _compute(self, op: Any, name: str, arguments: dict[str, Any]) -> Any:
        metas = self._infer(op, arguments)
        if name in _FILLS:
            value = arguments.get("fill_value", arguments.get("s")) if _FILLS[name] is None else _FILLS[name]
            return self._constant(value, metas)  # type: ignore[arg-type]
        if name in ("clone", "to_copy"):
            return StandIn(metas, Memory(self.graph.convert(self.read(arguments["self"]), metas.dtype)))
        listed = list(metas) if isinstance(metas, tuple) else [metas]
        nodes, types = self._as_nodes(arguments), tuple(map(type_of, listed))
        results = [StandIn(meta, Memory(self.graph.call(op, nodes, types, i))) for i, meta in enumerate(listed)]
        return tuple(results) if isinstance(metas, tuple) else results[0]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        kwargs, schema, name = kwargs or {}, private.schema_of(op), op.overloadpacket.__name__.strip("_")
        if op.namespace == "profiler":
            return op(*args, **kwargs)
        if op.namespace != "aten":
            refuse(f"calls {op}, which is opaque. Write it with tensor operations")
        if torch.Tag.nondeterministic_seeded in op.tags:
            refuse("draws random numbers, which is not supported")
        if op is aten.lift_fresh.default:
            return args[0] if type(args[0]) is StandIn else self._literal(args[0])
        if schema.is_mutable and op.overloadpacket.__name__.endswith("_"):
            return self._in_place(op, name, args, kwargs)
        if op.is_view or name in _RESHAPES:
            return self._view(op, name, _name_arguments(op, args, kwargs))
        if name in ("promote_types", "result_type", "can_cast", "is_same_size"):
            return self._infer(op, _name_arguments(op, args, kwargs))
        if is_imported(op) and not schema.is_mutable:
            return self._compute(op, name, _name_arguments(op, args, kwargs))
        if op is private.READ_SCALAR:
            refuse(HOST_READ)
        with self:
            result = expansion(*args, **kwargs) if (expansion := find_expansion(op)) else NotImplemented
        if result is NotImplemented:
            refuse(f"calls {op}, which is not supported")
        return result
