"""Traces the masks that transformers builds with `vmap`, which export cannot record, as Gemma's for images."""

import contextlib
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch

from quipc._support import private

_UTILITIES = "transformers.masking_utils"


def _broadcasts(function: Any) -> bool:
    """Whether it takes whole tensors of indices as well as single ones, as those of that module do."""
    if not inspect.isfunction(function):
        return False
    home, enclosed = function.__globals__.get("__name__"), [cell.cell_contents for cell in function.__closure__ or ()]
    if str(home).startswith("transformers.models."):  # with no name to look up, it applies operators to numbers
        return not function.__code__.co_names and all(isinstance(value, int | float) for value in enclosed)
    if home != _UTILITIES:
        return False
    parts = (part for value in enclosed for part in (value if isinstance(value, tuple | list) else [value]))
    return all(map(_broadcasts, filter(callable, parts)))


def _by_broadcasting(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor] | None:
    def build(*indices: torch.Tensor) -> torch.Tensor:
        axes = (own[(None,) * dim + (slice(None),) + (None,) * (3 - dim)] for dim, own in enumerate(indices))
        return function(*axes).expand([own.shape[0] for own in indices])

    return build if _broadcasts(function) else None


def broadcasting_masks() -> private.Patch:
    module = sys.modules.get(_UTILITIES)
    return private.replacing_vmap_of_masks(module, _by_broadcasting) if module else contextlib.nullcontext()
