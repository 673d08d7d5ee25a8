"""Puts the model in training or eval mode for one call of the loss, and leaves it as it was."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from quipc._tensors.model import ModelTensors

TrainingModes = list[tuple[nn.Module, bool]]


def training_modes(model: nn.Module) -> TrainingModes:
    return [(module, module.training) for module in model.modules()]


def _apply_modes(modes: TrainingModes) -> None:
    for module, training in modes:
        module.training = training


@contextlib.contextmanager
def in_modes(model: nn.Module, modes: TrainingModes | None) -> Iterator[None]:
    """Puts the modules in the given modes, or for None in eval mode, for a while."""
    before = training_modes(model)
    try:
        # Not model.eval(): an override of it may merge weights, which is a change of state.
        _apply_modes([(module, False) for module, _ in before] if modes is None else modes)
        yield
    finally:
        _apply_modes(before)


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
