"""Lets a trace call `model.eval()`, although an override of it may merge weights."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from quipc._tensors import ModelTensors


def _overrides_modes(module: nn.Module) -> bool:
    """transformers' own override touches no tensor."""
    owners = {getattr(getattr(module, name), "__module__", None) for name in ("train", "eval")}
    return any(not str(owner).startswith(("torch.", "transformers.")) for owner in owners)


@contextlib.contextmanager
def on_copies(tensors: ModelTensors, *, is_wanted: bool) -> Iterator[list[torch.Tensor]]:
    """In the graph, gives each module with such an override, and those inside it, copies of their tensors."""
    overriding = filter(_overrides_modes, tensors.model.modules() if is_wanted else ())
    reachable = {id(tensor) for module in overriding for tensor in (*module.parameters(), *module.buffers())}
    saved = [(name, table, key, table[key]) for name, table, key in tensors.slots if id(table[key]) in reachable]
    copies = {name: tensor.detach().clone() for name, _, _, tensor in saved if tensor.is_floating_point()}
    try:
        for name, table, key, tensor in saved:
            table[key] = copies.get(name, tensor)
        yield list(copies.values())
    finally:
        for _, table, key, tensor in saved:
            table[key] = tensor
