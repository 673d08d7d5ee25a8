"""Shows a step its parameter groups, with stand-ins for the numbers that may change."""

import collections
import numbers
from collections.abc import Callable
from typing import Any

import torch

from quipc._optimizers.refusal import refuse
from quipc._state.places import is_a, is_plain

# These choose among PyTorch's implementations of one rule.
_IMPLEMENTATIONS = ("foreach", "fused", "capturable")
# The compiler has a hyperparameter of its own with this name.
_CLIPPING = "max_grad_norm"
_MISSING = "a missing key"


def is_hyperparameter(value: object) -> bool:
    """An int may be a count of iterations or a size, so it is compiled in."""
    if isinstance(value, torch.Tensor):
        return value.numel() == 1 and value.is_floating_point()
    return isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral)


def map_hyperparameters(function: Callable[[str, Any], Any], key: str, value: Any) -> Any:
    """`function` takes each one's name too: `lr`, or `betas_0` for the first of a tuple."""
    if type(value) in (tuple, list):
        return type(value)(map_hyperparameters(function, f"{key}_{i}", item) for i, item in enumerate(value))
    if type(value) is dict:
        return {inner: map_hyperparameters(function, f"{key}_{inner}", item) for inner, item in value.items()}
    return function(f"group_{key}" if key == _CLIPPING else key, value) if is_hyperparameter(value) else value


def outline(group: dict[str, Any], key: str) -> Any:
    """All of an entry that is compiled in."""

    def describe(value: Any) -> Any:
        if type(value) in (tuple, list):
            return list(map(describe, value))
        if type(value) is dict:
            return {inner: describe(item) for inner, item in value.items()}
        if is_hyperparameter(value):
            return torch.Tensor if isinstance(value, torch.Tensor) else float
        return value if is_plain(value) else id(value)

    return describe(group[key]) if key in group else _MISSING


def read_hyperparameters(group: dict[str, Any], keys: list[str]) -> dict[str, float]:
    found: dict[str, float] = {}
    for key in keys:
        map_hyperparameters(lambda name, value: found.__setitem__(name, float(value)), key, group.get(key))
    return found


class GroupView(collections.UserDict[str, Any]):
    def __init__(self, group: dict[str, Any], stand_in: Callable[[str, Any], Any], asked: dict[str, None]) -> None:
        """It adds to `asked` each key that the step asks for."""
        self.data = {key: map_hyperparameters(stand_in, key, value) for key, value in group.items() if key != "params"}
        self.data |= {key: False for key in _IMPLEMENTATIONS if key in group} | {"params": list(group["params"])}
        self._asked = asked

    def _ask(self, key: Any) -> None:
        if key != "params" and key not in _IMPLEMENTATIONS:
            self._asked[key] = None

    def __getitem__(self, key: str) -> Any:
        self._ask(key)
        return self.data[key]

    def __contains__(self, key: object) -> bool:
        self._ask(key)
        return key in self.data

    def __setitem__(self, key: str, value: Any) -> None:
        old = self.data.get(key, _MISSING)
        if value is not old and not (is_a(value, (int, str)) and type(old) is type(value) and old == value):
            refuse(f"changes group[{key!r}], which a compiled step would not do again. Keep it in self.state[p]")

    def __delitem__(self, key: str) -> None:
        self[key] = _MISSING
