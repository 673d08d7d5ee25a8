"""The 8-bit Adams of other packages run kernels of their own. quipc traces its own step on their state."""

import importlib
from typing import Any

import torch
from torch.optim import Optimizer

from quipc._optimizers.eight_bit import BLOCK_SIZE, SMALLEST_QUANTIZED, Moment, Storage, update
from quipc._optimizers.refusal import refuse


class Dialect:
    """What is traced for an optimizer, and how that sees its state. This one changes nothing."""

    # Whether its `load_state_dict` leaves alone what PyTorch's does.
    loads_as_pytorch = True

    def step(self, optimizer: Any) -> None:
        type(optimizer).step(optimizer)

    def flatten(self, entry: dict[str, Any]) -> dict[str, Any]:
        return entry

    def nest(self, entry: dict[str, Any], parameter: torch.Tensor) -> dict[str, Any]:
        return entry


class _Bitsandbytes(Dialect):
    loads_as_pytorch = False
    _MOMENTS = tuple(Moment(f"state{n}", f"state{n}", f"absmax{n}", f"qmap{n}") for n in (1, 2))

    def step(self, optimizer: Any) -> None:
        for index, group in enumerate(optimizer.param_groups):
            for position, parameter in enumerate(group["params"]):
                if parameter.grad is None:
                    continue
                config, state = optimizer.get_config(index, position, group), optimizer.state[parameter]
                if config["max_unorm"] or config["skip_zeros"] or config["optim_bits"] not in (8, 32):
                    refuse("has max_unorm, skip_zeros or other than 8 or 32 bits, which is not supported")
                is_quantized = config["optim_bits"] == 8 and parameter.numel() >= config["min_8bit_size"]
                state["step"] = state.get("step", 0) + 1
                update(parameter, state, config, Storage(self._MOMENTS, BLOCK_SIZE if is_quantized else None))


class _Torchao(Dialect):
    """A quantized moment is a tensor that holds three others."""

    _KEYS, _PARTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq"), ("codes", "scale", "qmap")
    _LEAST_SCALE = 1e-12

    def step(self, optimizer: Any) -> None:
        moments = tuple(Moment(key, *(f"{key}.{part}" for part in self._PARTS)) for key in self._KEYS)
        for group in optimizer.param_groups:
            for parameter in (own for own in group["params"] if own.grad is not None):
                state, size, block = optimizer.state[parameter], parameter.numel(), optimizer.block_size
                state["step"] = state.get("step", torch.tensor(0.0)) + 1
                block = block if size >= SMALLEST_QUANTIZED and size % block == 0 else None
                storage = Storage(moments if group["amsgrad"] else moments[:2], block, self._LEAST_SCALE)
                update(parameter, state, group, storage, decouples_decay=optimizer.is_adamw)

    def flatten(self, entry: dict[str, Any]) -> dict[str, Any]:
        quantized = [key for key in self._KEYS if type(entry.get(key)).__name__ == "OptimState8bit"]
        parts = {f"{key}.{part}": getattr(entry[key], part) for key in quantized for part in self._PARTS}
        return {key: value for key, value in entry.items() if key not in quantized} | parts

    def nest(self, entry: dict[str, Any], parameter: torch.Tensor) -> dict[str, Any]:
        holder, nested = importlib.import_module("torchao.optim.subclass_8bit").OptimState8bit, dict(entry)
        for key in (key for key in self._KEYS if f"{key}.codes" in entry):
            parts = [nested.pop(f"{key}.{part}") for part in self._PARTS]
            nested[key] = holder(*parts, key == self._KEYS[0], parameter.dtype)
        return nested


def _is_as_shipped(optimizer: Optimizer, package: str) -> bool:
    """Whether no subclass from elsewhere has a say in the step."""
    kinds = [kind for kind in type(optimizer).__mro__ if kind not in Optimizer.__mro__]
    others = [kind for kind in kinds if not kind.__module__.startswith(f"{package}.")]
    # PyTorch gives every class a wrapper of the step that it inherits.
    methods = [value for kind in others for name, value in vars(kind).items() if callable(value) and name != "__init__"]
    return others != kinds and all(method.__module__.startswith(f"{package}.") for method in methods)


def find_dialect(optimizer: Optimizer) -> Dialect:
    if _is_as_shipped(optimizer, "bitsandbytes") and getattr(optimizer, "optimizer_name", None) == "adam":
        optimizer.check_overrides()  # type: ignore[attr-defined]
        return _Bitsandbytes()
    names = {kind.__name__ for kind in type(optimizer).__mro__}
    return _Torchao() if _is_as_shipped(optimizer, "torchao") and names & {"Adam8bit", "AdamW8bit"} else Dialect()
