"""Shows the runtime's tensors to PyTorch."""

import torch
from torch.utils.dlpack import from_dlpack

from quipc._engine.runtime import Runtime
from quipc._tensors.aliases import claim


def view(runtime: Runtime, index: int) -> torch.Tensor:
    """A tensor with a storage of its own, which keeps the runtime's memory alive."""
    tensor = from_dlpack(runtime.dlpack(index))
    claim([tensor])
    return tensor
