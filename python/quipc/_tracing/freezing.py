"""Follows a loss that freezes or thaws parameters for a while, as PEFT's `disable_adapter` does."""

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import NoReturn

import torch


class Freezing:
    """The traced tensors keep their `requires_grad`, as export records no change of it. This holds the changes."""

    def __init__(self, refuse: Callable[..., NoReturn]) -> None:
        self._refuse = refuse
        # Both by id(): the name of each of the model's tensors, and the frames that have switched one's flag.
        self._names: dict[int, str] = {}
        self._switched: dict[int, list[tuple[FrameType, int]]] = {}

    @contextlib.contextmanager
    def following(self, names: dict[int, str]) -> Iterator[None]:
        self._names = names
        yield
        for key, frames in self._switched.items():
            self._refuse(
                f"the loss leaves requires_grad of {names[key]} changed, which would be lost. Set it before the step, "
                "or switch it back",
                frames,
            )

    def get(self, tensor: torch.Tensor) -> bool:
        return tensor.requires_grad != (id(tensor) in self._switched)

    def set(self, tensor: torch.Tensor, wanted: bool) -> bool:
        """Returns False if PyTorch is to set the flag."""
        if id(tensor) not in self._names:
            if tensor.requires_grad and not wanted:
                self._refuse("switching requires_grad off inside the loss would be lost. Use detach()")
            return False
        self._switched.pop(id(tensor), None)
        if wanted != tensor.requires_grad:
            self._switched[id(tensor)] = list(traceback.walk_stack(sys._getframe()))
        return True

    def as_operand(self, tensor: torch.Tensor) -> torch.Tensor:
        """One that the loss has thawed is frozen again before the backward pass, so it gets no gradient either."""
        return tensor.detach() if id(tensor) in self._switched else tensor
