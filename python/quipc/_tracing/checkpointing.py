"""Traces through `torch.utils.checkpoint`."""

import contextlib
from typing import Any

import torch

from quipc._support.private import intercepting_checkpoints


def without_recomputation() -> contextlib.AbstractContextManager[None]:
    """Makes checkpointing a plain call, which has the same gradients."""

    def run_reentrant(function: Any, *args: object) -> Any:
        if any(isinstance(value, torch.Tensor) and value.requires_grad for value in args):
            return function(*args)
        with torch.no_grad():
            return function(*args)

    return intercepting_checkpoints(run_reentrant)
