"""Traces the `longrope` type of transformers' RoPE, which picks its frequencies by a branch on the largest position."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn

_UTILITIES = "transformers.modeling_rope_utils"
_ADVICE = (
    ". This RoPE type changes its frequencies when a row outgrows max_position_embeddings. "
    'For shorter rows, rope_type="default" computes the same'
)


class _WithFrequencies:
    """A module as its `forward` would find it after the branch."""

    def __init__(self, module: nn.Module, name: str, frequencies: torch.Tensor) -> None:
        vars(self).update({"_module": module, name: frequencies})

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _wrappers(function: Any) -> Iterator[Any]:
    while function is not None:
        yield function
        function = getattr(function, "__wrapped__", None)


def _has_branch(module: nn.Module) -> bool:
    kinds = vars(module).get("rope_type")
    return "longrope" in (kinds.values() if isinstance(kinds, dict) else [kinds]) and any(
        inspect.isfunction(function) and function.__globals__.get("__name__") == _UTILITIES
        for function in _wrappers(type(module).forward)
    )


def _selecting(branching: Callable[..., Any]) -> Callable[..., Any]:
    def forward(module: Any, x: torch.Tensor, position_ids: torch.Tensor, layer_type: str | None = None) -> Any:
        kind, parameters, name, keywords = module.rope_type, module.config.rope_parameters, "{}inv_freq", {}
        if layer_type is not None:
            kind, parameters = kind[layer_type], parameters[layer_type]
            name, keywords = f"{layer_type}_{name}", {"layer_type": layer_type}
        if kind != "longrope":
            return branching(module, x, position_ids, **keywords)
        limit, initialize = parameters["original_max_position_embeddings"], sys.modules[_UTILITIES].ROPE_INIT_FUNCTIONS
        with torch.no_grad():
            long, _ = initialize[kind](module.config, x.device, seq_len=limit + 1, layer_type=layer_type)
            chosen = torch.where(position_ids.max() >= limit, long, getattr(module, name.format("original_")))
            stand_in = _WithFrequencies(module, name.format(""), chosen)
            return inspect.unwrap(branching)(stand_in, x, position_ids, **keywords)

    return forward


@contextlib.contextmanager
def selecting_frequencies(model: nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for kind in {type(module) for module in model.modules() if _has_branch(module)}:
            stack.enter_context(mock.patch.object(kind, "forward", _selecting(kind.forward)))
        yield


def advise_on_branch(module_name: str | None) -> str:
    """For a branch in the Python module of that name."""
    return _ADVICE if module_name == _UTILITIES else ""
