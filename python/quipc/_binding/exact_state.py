"""Carries the fp32 state of 16-bit parameters through `optimizer.state_dict()`.

`load_state_dict` rounds each tensor to its parameter's type, also in an optimizer that quipc has not seen yet. It
spares only those under the key "step", at any depth. So each entry also names its moments and master copy that way.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from quipc._binding.optimizer_kinds import STEP_KEY

EXACT_KEY, MASTER_KEY = "quipc_exact", "master"
SPARED_KEY = "step"


def _is_plain_float(value: Any) -> bool:
    return torch.is_tensor(value) and value.__class__ is torch.Tensor and value.is_floating_point()


class Saving(NamedTuple):
    """What `state_dict` may do for an optimizer."""

    # Adam would take an entry for a sign that it has moments.
    may_add_entries: bool
    may_add_keys: bool
    # For each parameter, the keys of the Python numbers for which its entry has tensors. They are saved as numbers.
    numbers: dict[torch.Tensor, list[str]]


class _Hook:
    def __init__(self, saving: Saving) -> None:
        self.saving = saving
        # Each gives a view of the memory of the trainer that last used the optimizer.
        self.masters: dict[torch.Tensor, Callable[[], torch.Tensor]] = {}

    def __call__(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        for group, numbered in zip(optimizer.param_groups, saved["param_groups"], strict=True):
            for parameter, number in zip(group["params"], numbered["params"], strict=True):
                entry = saved["state"].get(number, {})
                if entry and self.saving.numbers.get(parameter):
                    entry = saved["state"][number] = with_numbers(optimizer, parameter, entry)
                has_room = self.saving.may_add_keys and (entry or self.saving.may_add_entries)
                if parameter in self.masters and EXACT_KEY not in entry and has_room:
                    exact = {key: value for key, value in entry.items() if key != STEP_KEY and _is_plain_float(value)}
                    exact[MASTER_KEY] = self.masters[parameter]()
                    spared = {key: {SPARED_KEY: value} for key, value in exact.items()}
                    saved["state"][number] = {**entry, EXACT_KEY: spared}


_hooks: "weakref.WeakKeyDictionary[Optimizer, _Hook]" = weakref.WeakKeyDictionary()


def with_numbers(optimizer: Optimizer, parameter: torch.Tensor, entry: dict[str, Any]) -> dict[str, Any]:
    """The parameter's entry, with Python numbers where a trainer has put tensors in their place."""
    keys = _hooks[optimizer].saving.numbers.get(parameter, []) if optimizer in _hooks else []
    return entry | {key: entry[key].item() for key in keys if torch.is_tensor(entry.get(key))}


def watched_masters(optimizer: Optimizer) -> dict[str, Any]:
    """A dictionary whose entries change when another trainer takes over."""
    return vars(_hooks[optimizer]) if optimizer in _hooks else {}


def exchange_masters(
    optimizer: Optimizer, saving: Saving, masters: dict[torch.Tensor, Callable[[], torch.Tensor]]
) -> dict[torch.Tensor, Callable[[], torch.Tensor]]:
    """Makes `state_dict` save these. Returns those that it saved until now."""
    if optimizer not in _hooks:
        if not masters and not any(saving.numbers.values()):
            return masters
        _hooks[optimizer] = _Hook(saving)
        optimizer.register_state_dict_post_hook(_hooks[optimizer], prepend=True)
    _hooks[optimizer].saving = saving
    earlier, _hooks[optimizer].masters = _hooks[optimizer].masters, masters
    return earlier


def exact_values(entry: dict[str, Any]) -> dict[str, torch.Tensor]:
    """A loaded entry's moments, as they were before rounding, and its master copy."""
    exact = {key: spared[SPARED_KEY] for key, spared in entry.get(EXACT_KEY, {}).items()}
    for key in exact.keys() - {MASTER_KEY}:
        rounded = entry.get(key)
        if rounded is None or rounded.shape != exact[key].shape or rounded.dtype.itemsize >= exact[key].dtype.itemsize:
            del exact[key]
    return exact


def reconcile(moment: torch.Tensor, rounded: torch.Tensor, exact: torch.Tensor) -> None:
    """`moment` holds `rounded`, and takes `exact` wherever no edit or eager step has come between."""
    torch.where(exact.to(rounded.dtype) == moment, exact, moment, out=moment)
