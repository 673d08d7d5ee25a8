"""The tensors of the optimizer's state, in the runtime and as the user is given them."""

import functools
import weakref
from collections.abc import Callable

import torch

from quipc._binding.exact_state import reconcile
from quipc._binding.mirror import Mirror
from quipc._binding.views import view
from quipc._engine.runtime import Runtime
from quipc._tensors import transfer
from quipc._tensors.aliases import address, is_sole_holder, kept_alias


def _copy(value: torch.Tensor, exact: torch.Tensor | None, destination: torch.Tensor) -> None:
    transfer.copy(destination, value)
    if exact is not None:
        reconcile(destination, value, transfer.move(exact, destination.device))


class WholeSlot:
    """The user is given a view of it."""

    def __init__(self, runtime: Runtime, index: int, *, is_scalar: bool = False) -> None:
        memory = view(runtime, index)
        self.home = kept_alias(memory.view(()) if is_scalar else memory)
        self.shape, self._address = tuple(self.home.shape), memory.data_ptr()
        self.is_replicated = len(runtime.artifact.replicas(index)) > 1
        self._given: Callable[[], torch.Tensor | None] = lambda: None

    def holds(self, value: object) -> bool:
        return (
            isinstance(value, torch.Tensor)
            and address(value) == self._address
            and value.dtype == self.home.dtype
            and value.is_contiguous()
        )

    def give(self) -> torch.Tensor:
        given = self._given()
        if given is None or not self.holds(given):
            with torch.inference_mode(False):
                given = self.home.data
            self._given = weakref.ref(given)
        return given

    def vacate(self) -> bool:
        """PyTorch leaves a tensor that was replaced as it is, so one that someone still has gets memory of its own."""
        if (given := self._given()) is not None and self.holds(given):
            given.data = given.clone()
        return is_sole_holder(self.home)

    def assign(self, value: torch.Tensor | float, exact: torch.Tensor | None = None) -> None:
        """`exact` is what a tensor was before it was rounded."""
        if isinstance(value, torch.Tensor):
            _copy(value, exact, self.home)
        else:
            self.home.fill_(value)

    def any(self) -> bool:
        return bool(self.home.any())


class ShardedSlot:
    """The user is given its mirror's tensor."""

    # A mirror notices every edit by itself.
    is_replicated = False

    def __init__(self, mirror: Mirror) -> None:
        self._mirror, self.shape = mirror, mirror.shape

    def holds(self, value: object) -> bool:
        return self._mirror.is_shown_by(value)

    def give(self) -> torch.Tensor:
        return self._mirror.show()

    def vacate(self) -> bool:
        self._mirror.let_go()
        return True

    def assign(self, value: torch.Tensor | float, exact: torch.Tensor | None = None) -> None:
        self._mirror.assign(functools.partial(_copy, value, exact) if isinstance(value, torch.Tensor) else value)

    def any(self) -> bool:
        return bool(self._mirror.read().any())


Slot = WholeSlot | ShardedSlot
