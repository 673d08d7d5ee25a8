"""Python state that a forward pass can change, and that a compiled step would freeze."""

import contextlib
import copy
import pickle
import random
import sys
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from quipc._private import MODULE_CACHES, intercepting_checkpoints

_MODULE_INTERNALS = vars(nn.Module()).keys() - {"training"}
_MISSING = object()

TrainingModes = list[tuple[nn.Module, bool]]


class Attribute(NamedTuple):
    path: str
    module: nn.Module
    name: str


def _same(old: object, new: object) -> bool:
    return old is new or (type(old) is type(new) and isinstance(old, int | float | str) and old == new)


def _contents(container: Any) -> list[object]:
    if isinstance(container, set):  # whose copy may have another order
        return sorted(container, key=id)
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


class AttributeSnapshot:
    """The plain attributes of every module, and the contents of those that are containers."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = [(path, module, dict(vars(module))) for path, module in model.named_modules()]
        self._containers = [
            (f"{path}.{name}".lstrip("."), value, copy.copy(value))
            for path, _, attributes in self._modules
            for name, value in attributes.items()
            if (name in MODULE_CACHES or name not in _MODULE_INTERNALS) and isinstance(value, list | dict | set | deque)
        ]

    def restore(self) -> tuple[list[Attribute], list[str]]:
        """Returns the attributes that had been assigned, and the containers that had been edited."""
        assigned, edited = [], []
        for path, module, saved in self._modules:
            current = vars(module)
            for name in sorted((current.keys() | saved.keys()) - _MODULE_INTERNALS):
                if not _same(saved.get(name, _MISSING), current.get(name, _MISSING)):
                    assigned.append(Attribute(f"{path}.{name}".lstrip("."), module, name))
                    current.pop(name, None)
            current.update(saved)
        for path, container, original in self._containers:
            old, new = _contents(original), _contents(container)
            if len(old) != len(new) or not all(map(_same, old, new)):
                edited.append(path)
                container.clear()
                (container.update if isinstance(container, dict | set) else container.extend)(original)
        return (
            [attribute for attribute in assigned if attribute.name not in MODULE_CACHES],
            [path for path in edited if path.rpartition(".")[2] not in MODULE_CACHES],
        )


class GeneratorSnapshot:
    """The host's global random generators."""

    def __init__(self) -> None:
        self._generators: dict[str, tuple[Any, Any]] = {"Python's random module": (random.getstate, random.setstate)}
        if numpy := sys.modules.get("numpy"):
            self._generators["numpy.random"] = (numpy.random.get_state, numpy.random.set_state)
        self._states = {name: get() for name, (get, _) in self._generators.items()}

    def restore(self) -> list[str]:
        """Returns the generators that had been drawn from."""
        used = []
        for name, (get, put) in self._generators.items():
            if pickle.dumps(get()) != pickle.dumps(self._states[name]):
                used.append(name)
                put(self._states[name])
        return used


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
