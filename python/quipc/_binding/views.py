"""Shows the runtime's tensors to PyTorch."""

import weakref

import torch
from torch.utils.dlpack import from_dlpack

from quipc._engine.runtime import Runtime
from quipc._tensors.aliases import claim

_on_host: "weakref.WeakSet[torch.UntypedStorage]" = weakref.WeakSet()


def lies_on_host(tensor: torch.Tensor) -> bool:
    """Whether it is pinned memory that a plan chose. PyTorch takes that for the GPU's, whose kernels can reach it."""
    return bool(_on_host) and tensor.untyped_storage() in _on_host


def view(runtime: Runtime, index: int) -> torch.Tensor:
    """A tensor with a storage of its own, which keeps the runtime's memory alive."""
    tensor = from_dlpack(runtime.dlpack(index))
    claim([tensor])
    if index in runtime.artifact.on_host:
        _on_host.add(tensor.untyped_storage())
    return tensor
