"""Puts back the attributes of a model's modules after a call of the loss."""

import copy
from collections import deque
from typing import Any

from torch import nn

from quipc._state.places import CONTENTS, Place, has_same_contents
from quipc._support.private import FORWARD_HOOKS_KEY

_MODULE_INTERNALS = vars(nn.Module()).keys() - {"training", FORWARD_HOOKS_KEY}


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
