"""Writes a parameter's update as a graph in the schema of torch.export."""

import hashlib
import json
import math
from collections.abc import Hashable
from typing import Any

import torch

from quipc._optimizers.graph import Node, Type, in_order, key_of, map_nodes
from quipc._optimizers.refusal import refuse
from quipc._support import private

_STRIDED = 7


def _tensor(name: str) -> dict[str, Any]:
    return {"as_tensor": {"name": name}}


def _float(value: float) -> Any:
    return value if math.isfinite(value) else str(value)


def _argument(value: Any, names: dict[Node, str]) -> dict[str, Any]:
    if type(value) is Node:
        return _tensor(names[value])
    if type(value) is tuple:
        if all(type(item) is int for item in value):
            return {"as_ints": list(value)}
        if all(type(item) is Node or item is None for item in value):
            return {"as_optional_tensors": [_argument(item, names) for item in value]}
        return {"as_floats": list(map(_float, value))}
    if isinstance(value, torch.dtype):
        return {"as_scalar_type": private.scalar_type_number(value)}
    if isinstance(value, float):
        return {"as_float": _float(value)}
    tag = {type(None): "as_none", bool: "as_bool", int: "as_int", str: "as_string"}.get(type(value), "as_other")
    return {tag: value if tag != "as_other" else str(value)}


def _record(kind: Type) -> dict[str, Any]:
    return {
        "dtype": private.scalar_type_number(kind.dtype),
        "sizes": [{"as_int": size} for size in kind.shape],
        "strides": [{"as_int": math.prod(kind.shape[dim + 1 :])} for dim in range(len(kind.shape))],
        "storage_offset": {"as_int": 0},
        "layout": _STRIDED,
        "requires_grad": False,
        "device": {"type": "cpu"},
    }


def _serialize(inputs: list[Node], calls: list[Node], outputs: list[Node]) -> dict[str, Any]:
    names = {node: f"input_{position}" for position, node in enumerate(inputs)}
    records, nodes = {name: _record(node.type) for node, name in names.items()}, []
    for position, node in enumerate(calls):
        results = [f"value_{position}_{index}" for index in range(len(node.types))]
        records |= dict(zip(results, map(_record, node.types), strict=True))
        nodes.append(
            {
                "target": str(node.op),
                "inputs": [{"name": key, "arg": _argument(value, names)} for key, value in node.arguments.items()],
                "outputs": list(map(_tensor, results)),
                "metadata": {"stack_trace": f'File "{node.line[0]}", line {node.line[1]}'} if node.line else {},
            }
        )
        names[node] = results[node.index]
    given, taken = ([_tensor(names[node]) for node in own] for own in (outputs, inputs))
    return {"inputs": taken, "outputs": given, "nodes": nodes, "tensor_values": records}


class Rules:
    """Parameters that are updated alike share a rule."""

    def __init__(self) -> None:
        # As the manifest has them. A name depends on neither the process nor the source's place.
        self.by_name: dict[str, dict[str, Any]] = {}
        self._names: dict[Hashable, str] = {}

    def add(self, group: int, tensors: list[Node], outputs: list[Node]) -> str:
        """`tensors` are the inputs of the gradient, the weights and the slots. All but the first have an output."""
        nodes = in_order(outputs)
        numbers = [node for node in nodes if node.op is None and node.owner is None]
        if foreign := [node for node in numbers if node.arguments["name"].group != group]:
            user = next((node for node in nodes if foreign[0] in node.operands()), foreign[0])
            refuse(f"updates group {group} with the {foreign[0].arguments['name'].name} of another group", user.line)
        inputs, calls = tensors + numbers, [node for node in nodes if node.op is not None]
        positions = {node: f"%{position}" for position, node in enumerate(inputs + calls)}
        names = {
            "slots": [node.arguments["name"] for node in tensors[2:]],
            "numbers": [node.arguments["name"].name for node in numbers],
        }
        key = (
            json.dumps(names),
            tuple(node.type for node in inputs),
            tuple((node.op, node.index, key_of(map_nodes(positions.get, node.arguments))) for node in calls),
            tuple(map(positions.get, outputs)),
        )
        if key not in self._names:
            name = self._names[key] = hashlib.sha256(repr(key).encode()).hexdigest()[:16]
            self.by_name[name] = {"graph": _serialize(inputs, calls, outputs), **names}
        return self._names[key]
