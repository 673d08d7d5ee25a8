"""Carries the fp32 state of 16-bit parameters through `optimizer.state_dict()`.

`load_state_dict` rounds each tensor to its parameter's type, also in an optimizer that quipc has not seen yet. It
spares only those under the key "step", at any depth. So each entry also names its moments and master copy that way.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from quipc._binding.optimizer_kinds import STEP_KEY, OptimizerKind

EXACT_KEY, MASTER_KEY = "quipc_exact", "master"
_SPARED_KEY = "step"


class _Hook:
    def __init__(self, kind: OptimizerKind) -> None:
        # Adam would take an entry for a sign that it has moments.
        self._may_add_entries = not kind.counts_steps
        # Each gives a view of the memory of the trainer that last used the optimizer.
        self.masters: dict[torch.Tensor, Callable[[], torch.Tensor]] = {}

    def __call__(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        for group, numbered in zip(optimizer.param_groups, saved["param_groups"], strict=True):
            for parameter, number in zip(group["params"], numbered["params"], strict=True):
                entry = saved["state"].get(number, {})
                if parameter in self.masters and EXACT_KEY not in entry and (entry or self._may_add_entries):
                    exact = {key: value for key, value in entry.items() if key != STEP_KEY and torch.is_tensor(value)}
                    exact[MASTER_KEY] = self.masters[parameter]()
                    spared = {key: {_SPARED_KEY: value} for key, value in exact.items()}
                    saved["state"][number] = {**entry, EXACT_KEY: spared}


_hooks: "weakref.WeakKeyDictionary[Optimizer, _Hook]" = weakref.WeakKeyDictionary()


def watched_masters(optimizer: Optimizer) -> dict[str, Any]:
    """A dictionary whose entries change when another trainer takes over."""
    return vars(_hooks[optimizer]) if optimizer in _hooks else {}


def exchange_masters(
    optimizer: Optimizer, kind: OptimizerKind, masters: dict[torch.Tensor, Callable[[], torch.Tensor]]
) -> dict[torch.Tensor, Callable[[], torch.Tensor]]:
    """Makes `state_dict` save these. Returns those that it saved until now."""
    if optimizer not in _hooks:
        if not masters:
            return masters
        _hooks[optimizer] = _Hook(kind)
        optimizer.register_state_dict_post_hook(_hooks[optimizer], prepend=True)
    earlier, _hooks[optimizer].masters = _hooks[optimizer].masters, masters
    return earlier


def exact_values(entry: dict[str, Any]) -> dict[str, torch.Tensor]:
    """A loaded entry's moments, as they were before rounding, and its master copy."""
    exact = {key: spared[_SPARED_KEY] for key, spared in entry.get(EXACT_KEY, {}).items()}
    for key in exact.keys() - {MASTER_KEY}:
        rounded = entry.get(key)
        if rounded is None or rounded.shape != exact[key].shape or rounded.dtype.itemsize >= exact[key].dtype.itemsize:
            del exact[key]
    return exact


def reconcile(moment: torch.Tensor, rounded: torch.Tensor, exact: torch.Tensor) -> None:
    """`moment` holds `rounded`, and takes `exact` wherever no edit or eager step has come between."""
    torch.where(exact.to(rounded.dtype) == moment, exact, moment, out=moment)
