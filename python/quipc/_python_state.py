"""Sets the model's modes and attributes up for one call of the loss, and puts them back."""

import contextlib
import copy
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from quipc._private import FORWARD_HOOKS_KEY, intercepting_checkpoints
from quipc._state.places import CONTENTS, Place, has_same_contents

_MODULE_INTERNALS = vars(nn.Module()).keys() - {"training", FORWARD_HOOKS_KEY}

TrainingModes = list[tuple[nn.Module, bool]]


class AttributeSnapshot:
    """The plain attributes of every module, and the contents of those that are containers."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = [(vars(module), dict(vars(module))) for module in model.modules()]
        self._containers: list[tuple[Any, Any]] = [
            (value, copy.copy(value))
            for _, attributes in self._modules
            for name, value in attributes.items()
            if name not in _MODULE_INTERNALS and isinstance(value, list | dict | set | deque)
        ]

    def restore(self) -> None:
        for current, saved in self._modules:
            for name in current.keys() - saved.keys():
                del current[name]
            current.update(saved)
        for container, original in self._containers:
            if not isinstance(container, dict):
                if not has_same_contents(container, original):
                    Place(CONTENTS, container, None).put(original)
            elif not has_same_contents([*container, *container.values()], [*original, *original.values()]):
                container.clear()
                container.update(original)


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


def without_recomputation() -> contextlib.AbstractContextManager[None]:
    """Makes checkpointing a plain call, which has the same gradients."""

    def run_reentrant(function: Any, *args: object) -> Any:
        if any(isinstance(value, torch.Tensor) and value.requires_grad for value in args):
            return function(*args)
        with torch.no_grad():
            return function(*args)

    return intercepting_checkpoints(run_reentrant)
