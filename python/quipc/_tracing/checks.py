"""Turns PyTorch's checks of tensors into an op, whose failure skips the step."""

import contextlib
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.fx.node import has_side_effect

from quipc._support import private
from quipc._tracing.functions import Refuse

_LIBRARY = torch.library.Library("quipc", "FRAGMENT")
_LIBRARY.define("check(Tensor condition, str message) -> Tensor")
_LIBRARY.impl("check", lambda condition, _: condition.clone(), "CompositeExplicitAutograd")
has_side_effect(torch.ops.quipc.check.default)

_TRACED_TENSOR = re.compile(r"(Parameter\()?FakeTensor\((?:[^()]|\([^()]*\))*\)(?(1)\))")
_DEFAULT_MESSAGE = "the condition is false"


def require(condition: torch.Tensor, message: str) -> None:
    """Of each element."""
    text = "".join(letter if letter.isprintable() else " " for letter in _TRACED_TENSOR.sub("?", message))
    torch.ops.quipc.check.default(condition, text.rstrip(". ") or _DEFAULT_MESSAGE)


def is_check_helper(frame: FrameType) -> bool:
    return frame.f_code.co_name == "torch_compilable_check"


def _message_of_helper() -> Any:
    """transformers keeps its message from PyTorch during a trace. The counts in it are not yet known."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    message = next((frame.f_locals.get("msg") for frame in frames if is_check_helper(frame)), None)
    return message.partition(", tokens:")[0] if isinstance(message, str) else message


class Checks:
    def __init__(self, refuse: Refuse) -> None:
        self._refuse, self._is_in_backward = refuse, False

    def intercepting(self, is_tracing: Callable[[], bool]) -> private.Patch:
        def check_all(condition: Any, message: Any) -> bool:
            if is_taken := is_tracing() and isinstance(condition, torch.Tensor) and condition.dtype == torch.bool:
                self._require(condition, message or _message_of_helper())
            return is_taken

        return private.intercepting_tensor_checks(check_all)

    @contextlib.contextmanager
    def in_backward(self) -> Iterator[None]:
        before, self._is_in_backward = self._is_in_backward, True
        try:
            yield
        finally:
            self._is_in_backward = before

    @staticmethod
    def takes(func: Callable[..., Any], args: Any, _: dict[str, Any]) -> bool:
        is_assertion = getattr(func, "__name__", "").partition(".")[0] in private.TENSOR_ASSERTIONS
        return is_assertion and bool(args) and isinstance(args[0], torch.Tensor)

    def call(self, _: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        condition, message = args[0], next(iter([*args[1:], *kwargs.values()]), None)
        if condition.numel() != 1:
            self._refuse(f"an assertion takes one value, but this has the shape {list(condition.shape)}")
        self._require(condition.bool(), message)

    def _require(self, condition: torch.Tensor, message: Any) -> None:
        if self._is_in_backward:
            self._refuse("the backward of an autograd.Function cannot check a tensor. Check it in forward")
        try:
            text = message() if callable(message) else message
        except (TypeError, ValueError):  # a traced tensor takes no format such as .2f
            text = None
        require(condition, str(text or ""))
