"""Takes tensors through `Optimizer.load_state_dict`, which gives each its parameter's type and device."""

import torch

from quipc._support import private


class Unconverted(torch.Tensor):
    """An alias whose `to` gives the original, with only some of the changes that it is asked for."""

    __torch_function__ = private.NO_TORCH_FUNCTION
    original: torch.Tensor
    keeps_type = keeps_device = False

    def to(self, *, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:  # type: ignore[override]
        dtype = None if self.keeps_type else dtype
        return self.original.to(dtype=dtype) if self.keeps_device else self.original.to(device, dtype, copy=True)


def unconverted(value: object, *, keeps_type: bool = False, keeps_device: bool = False) -> object:
    """Leaves alone all but plain tensors with dimensions."""
    if isinstance(value, Unconverted):
        keeps_type, keeps_device = keeps_type or value.keeps_type, keeps_device or value.keeps_device
        value = value.original
    if not isinstance(value, torch.Tensor) or value.__class__ is not torch.Tensor or not value.dim():
        return value
    alias = value.as_subclass(Unconverted)
    alias.original, alias.keeps_type, alias.keeps_device = value, keeps_type, keeps_device
    return alias
