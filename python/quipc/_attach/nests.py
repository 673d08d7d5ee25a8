"""Rebuilds the containers that trainers and models pass around, with other leaves."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from typing import Any

import torch

Path = tuple[Any, ...]


def rebuild(
    tree: Any, convert: Callable[[Path, Any], Any], is_leaf: Callable[[Any], bool] | None = None, path: Path = ()
) -> Any:
    """Keeps the types of mappings, sequences and dataclasses, and runs none of their checks."""

    def child(key: object, value: object) -> Any:
        return rebuild(value, convert, is_leaf, (*path, key))

    kind: Any = type(tree)
    if isinstance(tree, torch.Tensor) or (is_leaf and is_leaf(tree)):
        return convert(path, tree)
    if isinstance(tree, MutableMapping):
        # A copy of transformers' ModelOutput would look into its fields.
        is_output = isinstance(tree, dict) and dataclasses.is_dataclass(kind)
        mapping: Any = kind.__new__(kind) if is_output else copy.copy(tree)
        for key in list(tree):
            mapping[key] = child(key, tree[key])
        return mapping
    if isinstance(tree, tuple | list):
        items = [child(index, item) for index, item in enumerate(tree)]
        return kind(*items) if hasattr(kind, "_fields") else kind(items)
    if dataclasses.is_dataclass(kind):
        record = copy.copy(tree)
        for field in dataclasses.fields(kind):
            object.__setattr__(record, field.name, child(field.name, getattr(tree, field.name)))
        return record
    return convert(path, tree)


def leaves(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> dict[Path, Any]:
    found: dict[Path, Any] = {}
    rebuild(tree, found.setdefault, is_leaf)
    return found


def name_of(path: Path) -> str:
    return ".".join(map(str, path))
