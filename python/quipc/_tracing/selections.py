"""Gives a fixed shape to the `x[mask]` by which SmolVLM, Idefics and Gemma 4 drop the padding of their images.

The result has a row for each element of the mask. The chosen ones come first, and the surplus repeats the first. Their
code treats each row on its own until it puts them among the text's, which takes no more rows than were chosen.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import nn

from quipc._errors import package_of
from quipc._support import private
from quipc._tensors.trees import tensors_in
from quipc._tracing.checks import require
from quipc._tracing.functions import Refuse

_FAMILIES = ("smolvlm", "idefics2", "idefics3", "gemma4", "minimax_m3_vl")
_MODULES = {f"transformers.models.{name}.modeling_{name}" for name in _FAMILIES}
_FUNCTIONS = {
    *(
        family + function
        for family in ("SmolVLM", "Idefics2", "Idefics3")
        for function in ("VisionEmbeddings.forward", "Model.get_image_features", "Model.inputs_merger")
    ),
    "SmolVLMModel.get_placeholder_mask",
    "MiniMaxM3VLModel.get_placeholder_mask",
    "Gemma4VisionModel.forward",
    "Gemma4Model.get_image_features",
    "Gemma4Model.forward",
}
_MISMATCH = "Image features and image tokens do not match"


class _Share(NamedTuple):
    """Of a tensor's rows, the first `chosen` in `total` are real."""

    chosen: torch.Tensor
    total: int

    def of(self, size: int) -> torch.Tensor:
        return self.chosen * (size // self.total)


@dataclasses.dataclass
class _Sizes:
    """Of each image's features, which are split only to be joined again."""

    values: torch.Tensor


def _is_mask(index: object) -> bool:
    return isinstance(index, torch.Tensor) and index.dtype == torch.bool and index.dim() > 0


class Selections:
    def __init__(self, model: nn.Module, caller: Callable[[], FrameType], refuse: Refuse) -> None:
        """`caller` gives the innermost frame outside PyTorch and quipc."""
        self._is_needed = any(kind.__module__ in _MODULES for own in model.modules() for kind in type(own).__mro__)
        self._caller, self._refuse, self._is_busy = caller, refuse, False
        # By identity, which holding the tensor keeps unique.
        self._shares: dict[int, tuple[torch.Tensor, _Share]] = {}

    def keeping_sizes(self) -> private.Patch:
        original = private.FakeTensor.tolist

        def tolist(tensor: Any) -> Any:
            is_split = self._is_in_scope() and self._caller().f_code.co_name == "get_image_features"
            return _Sizes(tensor) if is_split else original(tensor)

        return mock.patch.object(private.FakeTensor, "tolist", tolist) if self._is_needed else contextlib.nullcontext()

    def has_selected(self) -> bool:
        return bool(self._shares)

    def takes(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> bool:
        if not self._is_needed or self._is_busy:
            return False
        name = getattr(func, "__name__", "")
        if name in ("__getitem__", "__setitem__") and self._is_in_scope():
            return True
        return self._share_of((args, kwargs)) is not None

    def call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        self._is_busy = True
        try:
            result, share = self._compute(func, args, kwargs)
        finally:
            self._is_busy = False
        if share:
            self._shares.update((id(tensor), (tensor, share)) for tensor in tensors_in(result))
        return result

    def _is_in_scope(self) -> bool:
        caller = self._caller()
        return caller.f_globals.get("__name__") in _MODULES and caller.f_code.co_qualname in _FUNCTIONS

    def _share_of(self, values: Any) -> _Share | None:
        return next((self._shares[id(tensor)][1] for tensor in tensors_in(values) if id(tensor) in self._shares), None)

    def _compute(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> tuple[Any, _Share | None]:
        name, share = getattr(func, "__name__", ""), self._share_of((args, kwargs))
        if package_of(self._caller()) not in ("transformers", "peft"):
            self._refuse(
                "the shape of these image features depends on the images' padding, so only the model itself can use "
                "them. Take them from its hidden states, at the image tokens"
            )
        if name == "masked_scatter":
            if own := self._share_of(args[2]):  # PyTorch would run out of rows, and not take the surplus
                require(args[1].expand_as(args[0]).sum() <= own.of(args[2].numel()), _MISMATCH)
            return func(*args, **kwargs), self._share_of(args[0])
        if not self._is_in_scope():
            return func(*args, **kwargs), share
        if name == "__getitem__" and _is_mask(args[1]):
            return _select(*args)
        if name == "__setitem__" and _is_mask(args[1]) and self._share_of(args[2]):
            target, mask, rows = args
            target.copy_(target.masked_scatter(mask[(..., *[None] * (target.dim() - mask.dim()))], rows))
            return None, None
        if own := self._share_of(args[:1]):
            if name == "numel":
                return own.of(args[0].numel()), None
            if name == "split" and isinstance(args[1], _Sizes):
                require(args[1].values.sum() == own.of(len(args[0])), "the images' sizes do not match their features")
                return (args[0],), own
            if name == "__getitem__" and isinstance(args[1], tuple) and isinstance(args[1][0], torch.Tensor):
                require(args[1][0] < own.of(len(args[0])), _MISMATCH)
        return func(*args, **kwargs), share


def _select(tensor: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor, _Share]:
    rows, mask = tensor.flatten(0, mask.dim() - 1), mask.flatten()
    order, share = torch.argsort((~mask).int(), stable=True), _Share(mask.sum(), mask.shape[0])
    is_real = torch.arange(share.total, device=mask.device) < share.chosen
    return rows.index_select(0, torch.where(is_real, order, order[:1])), share
