"""Takes nested containers apart, and maps over their leaves."""

import contextlib
from collections.abc import Callable
from typing import Any

import optree
import torch

_NAMESPACE = "quipc"
# optree sorts a dict's keys, except within this context, which is never left.
_in_insertion_order = contextlib.ExitStack()
_in_insertion_order.enter_context(optree.dict_insertion_ordered(True, namespace=_NAMESPACE))


def flatten(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Any], optree.PyTreeSpec]:
    """None is a leaf, and so is a subclass of a container."""
    return optree.tree_flatten(tree, is_leaf, none_is_leaf=True, namespace=_NAMESPACE)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    leaves, structure = flatten(tree)
    return structure.unflatten([function(leaf) for leaf in leaves])


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in flatten(tree)[0] if isinstance(leaf, torch.Tensor)]


def map_tensors(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    leaves, structure = flatten(tree)
    return structure.unflatten([function(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves])
