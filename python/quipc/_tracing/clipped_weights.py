"""Traces Gemma 3n, which clips a weight in place in every training call. That becomes a check that it need not."""

from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from quipc._tracing.checks import require

_MODULE = "transformers.models.gemma3n.modeling_gemma3n"
_MESSAGE = "a weight has grown beyond altup_coef_clip, and a compiled step cannot clip it. Clip it between steps"


class ClippedWeights:
    def __init__(self, caller: Callable[[], FrameType]) -> None:
        """`caller` gives the innermost frame outside PyTorch and quipc."""
        self._caller = caller

    def takes(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> bool:
        if func is not torch.Tensor.clamp_ or len(args) != 3 or kwargs:
            return False
        caller = self._caller()
        return caller.f_globals.get("__name__") == _MODULE and caller.f_code.co_qualname == "Gemma3nTextAltUp.predict"

    @staticmethod
    def call(_: Callable[..., Any], args: Any, __: dict[str, Any]) -> Any:
        weight, least, most = args
        require(~((weight < least) | (weight > most)), _MESSAGE)
        return weight
