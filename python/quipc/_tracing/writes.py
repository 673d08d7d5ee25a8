"""Finds the memory that traced ops write, and keeps those writes from happening during the trace."""

from typing import Any

import torch
from torch import fx

from quipc._support import private
from quipc._tensors.trees import map_tensors, tensors_in

# They take the running mean and variance and then whether to update those, which their schemas do not call a write.
_NORMS = (
    torch.ops.aten.batch_norm.default,
    torch.ops.aten.native_batch_norm.default,
    torch.ops.aten.instance_norm.default,
)


def storages_of(arguments: Any) -> set[int]:
    """Those of the values of the nodes among them."""
    values: list[object] = []
    fx.map_arg(arguments, lambda node: values.append(node.meta.get("val")))
    return set(map(private.storage_identity, tensors_in(values)))


def destinations(node: fx.Node) -> list[object]:
    parameters = private.schema_of(node.target).arguments if isinstance(node.target, private.OpOverload) else []
    return [
        node.args[place] if place < len(node.args) else node.kwargs.get(parameter.name)
        for place, parameter in enumerate(parameters)
        if parameter.alias_info and parameter.alias_info.is_write
    ]


def updated_statistics(node: fx.Node) -> tuple[object, ...]:
    return node.args[3:5] if node.target in _NORMS and node.args[5] else ()


def _returns_alias(node: fx.Node) -> bool:
    return isinstance(node.target, private.OpOverload) and any(
        result.alias_info for result in private.schema_of(node.target).returns
    )


def lasting_storages(graph: fx.Graph) -> dict[int, object]:
    """Those that were there before the loss ran, each with its tensor's name in the graph."""
    sources: dict[int, object] = {}
    for node in (*graph.find_nodes(op="placeholder"), *graph.find_nodes(op="get_attr")):
        # A tensor outside the model has a node for each use, whose value does not share the storage of its views.
        aliases = [
            user for user in node.users if node.op == "get_attr" and _returns_alias(user) and user.args[0] is node
        ]
        sources |= dict.fromkeys(storages_of([node, *aliases]), node.target)
    return sources


def sparing_real_tensors() -> private.Patch:
    """Export really runs an op such as `mul_(0.9)` if none of its operands is traced, so it is given traced views."""

    def on_views(mode: Any, op: private.OpOverload, args: Any, kwargs: Any) -> Any:
        operands = tensors_in((args, kwargs)) if private.schema_of(op).is_mutable else []
        if not operands or any(map(private.is_fake, operands)):
            return NotImplemented
        with mode:
            args, kwargs = map_tensors(torch.ops.aten.alias.default, (args, kwargs))
            return op(*args, **kwargs)

    return private.intercepting_ops(on_views)
