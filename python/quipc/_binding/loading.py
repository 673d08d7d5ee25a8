"""Lets `optimizer.load_state_dict` copy each tensor straight to its place in the runtime.

PyTorch would first copy all to their parameters' devices, which have no room for state that is sharded or on the host.
"""

import weakref
from typing import Any, Protocol

import torch
from torch.optim import Optimizer

from quipc._binding.exact_state import SPARED_KEY
from quipc._optimizers.unconverted import unconverted


class Taker(Protocol):
    def keeps_state_of(self, parameter: torch.Tensor) -> bool: ...

    def take_loaded(self) -> None: ...


def _left_in_place(entry: dict[str, Any], *, moves_spared: bool) -> dict[str, Any]:
    def leave(key: str, value: object) -> object:
        if isinstance(value, dict):
            return _left_in_place(value, moves_spared=moves_spared)
        return unconverted(value, keeps_device=True) if key != SPARED_KEY or moves_spared else value

    return {key: leave(key, value) for key, value in entry.items()}


class _Hooks:
    # Of the trainer that last used the optimizer.
    taker: "weakref.ref[Taker]"

    def before(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        taker, state = self.taker(), dict(saved["state"])
        # PyTorch goes on to refuse groups that do not match.
        for group, numbered in zip(optimizer.param_groups, saved["param_groups"], strict=False):
            moves_spared = bool(numbered.get("fused") or numbered.get("capturable"))
            for parameter, number in zip(group["params"], numbered["params"], strict=False):
                if taker and number in state and taker.keeps_state_of(parameter):
                    state[number] = _left_in_place(state[number], moves_spared=moves_spared)
        return saved | {"state": state}

    def after(self, _: Optimizer) -> None:
        if taker := self.taker():
            taker.take_loaded()


_hooks: "weakref.WeakKeyDictionary[Optimizer, _Hooks]" = weakref.WeakKeyDictionary()


def take_loads(optimizer: Optimizer, taker: Taker) -> None:
    """For as long as it lives, and until another takes over."""
    if optimizer not in _hooks:
        hooks = _hooks[optimizer] = _Hooks()
        optimizer.register_load_state_dict_pre_hook(hooks.before)
        optimizer.register_load_state_dict_post_hook(hooks.after, prepend=True)
    _hooks[optimizer].taker = weakref.ref(taker)
