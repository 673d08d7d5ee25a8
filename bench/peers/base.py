"""What every peer has."""

import dataclasses
import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

Loss = Callable[[], torch.Tensor]
# The keywords for `torch.compile`.
CompileOptions = dict[str, Any]


class Tuned(NamedTuple):
    model: nn.Module
    # The loss in each mode that is timed. The last one is also tried in a CUDA graph.
    losses: dict[str, Loss]
    # PyTorch may prefer another SDPA kernel, but cuDNN's is the fastest for heads of up to 128.
    forces_cudnn: bool = True


class Preparation(enum.Enum):
    """What a peer does side by side with the other jobs, before it has the GPU to itself."""

    FIRST_STEP = enum.auto()
    # The first step of a model with a few layers, which fills the compiler's caches and holds no memory afterwards.
    REHEARSAL = enum.auto()
    IMPORTS = enum.auto()


@dataclasses.dataclass(frozen=True)
class Peer:
    # Takes the workload's description.
    tune: Callable[[Any, CompileOptions], Tuned]
    preparation: Preparation
    needs_gpu: bool = False
    captures: bool = True
    # A package that must be imported before all others.
    first_import: str | None = None
    environment: dict[str, str] = dataclasses.field(default_factory=dict)
