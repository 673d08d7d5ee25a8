"""What every kind of workload has."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import nn

GIB = 2**30
# As a value of `gib`: the least budget that quipc can meet.
LEAST = 0.0


class Workload(NamedTuple):
    model: Any
    loss_fn: Callable[[nn.Module, Any], torch.Tensor]
    batch: Any
    memory_budget: int | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Description(abc.ABC):
    """A workload before it is built. quipc and its peers start from the same one."""

    # The fields that the command line may set, beside those of this class.
    SIZES: ClassVar[tuple[str, ...]]

    batch: int
    seed: int = 0
    # quipc's memory budget.
    gib: float | None = None

    @abc.abstractmethod
    def build(self) -> Workload:
        """Builds it on PyTorch's default device."""

    @abc.abstractmethod
    def tiny(self) -> Self:
        """The same structure, small enough for a CPU."""

    def budget(self, reserved_bytes: int = 0) -> int | None:
        return None if self.gib is None else max(1, int(self.gib * GIB) - reserved_bytes)

    def weight_bytes(self) -> int:
        with torch.device("meta"):
            return sum(tensor.nbytes for tensor in self.build().model.state_dict().values())
