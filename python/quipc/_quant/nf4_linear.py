"""Linear layers whose frozen weight is NF4, and which PEFT takes for ordinary ones."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from quipc._quant.ops import EncodedMatrix
from quipc._support import private
from quipc._tensors.trees import map_tensors

# The buffers, in the codec's order. Only double quantization has the last three.
PARTS = ("packed", "absmax", "nested_absmax", "nested_quant_map", "nested_offset")
_METADATA = {"shape", "dtype", "device", "ndim", "size", "dim", "numel", "requires_grad", "is_floating_point"}
_WRITES = {"__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}


class _DecodedWeight(torch.Tensor):
    """Stands for a layer's weight without holding it. A read decodes a copy, and a write dequantizes the layer."""

    layer: Any

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = func.__self__.__name__  # type: ignore[attr-defined]
        if name == "data":
            return args[0]
        if name in _METADATA:
            with private.without_subclass_torch_function():
                return func(*args, **kwargs or {})
        is_write = name in _WRITES or (name.endswith("_") and not name.endswith("__"))
        # torch.nn.init passes its tensor by keyword.
        target = args[0] if args else (kwargs or {}).get("tensor")
        if is_write and isinstance(target, cls) and isinstance(target.layer, NF4Layer):
            target.layer.dequantize()
        args, kwargs = map_tensors(lambda t: t.values() if isinstance(t, cls) else t, (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return NotImplemented

    def values(self) -> torch.Tensor:
        tensor: torch.Tensor = self.layer.decoded() if isinstance(self.layer, NF4Layer) else self.layer.weight
        return tensor


class NF4Layer(private.ConvertingModule):
    """What a dense layer is given by `encode`, and loses again by `dequantize`."""

    dense_class: type[nn.Module]
    bias: torch.Tensor | None
    # Empty. As a parameter it follows every change of type, so it knows the type that a dense weight would have.
    weight_type: torch.Tensor
    # Without its parts, which are buffers.
    encoding: EncodedMatrix

    def matrix(self) -> EncodedMatrix:
        return dataclasses.replace(
            self.encoding, parts=[getattr(self, name) for name in PARTS if name in private.buffers_of(self)]
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.matrix().linear(x, self.bias)

    def decoded(self) -> torch.Tensor:
        weight = self.matrix().decode(self.weight_type.dtype)
        return weight.T if isinstance(self, Conv1D) else weight

    @property
    def weight(self) -> torch.Tensor:
        if torch.compiler.is_compiling():
            return self.decoded()
        shape, like = (self.encoding.rows, self.encoding.columns), self.weight_type
        weight = private.make_wrapper_subclass(
            _DecodedWeight, shape[::-1] if isinstance(self, Conv1D) else shape, dtype=like.dtype, device=like.device
        )
        weight.layer = self
        return weight

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif getattr(value, "layer", None) is not self:  # PEFT assigns a layer its own weight when it unloads
            self.dequantize()
            self.weight = value  # type: ignore[misc]

    def dequantize(self) -> None:
        weight = nn.Parameter(self.decoded().contiguous(), requires_grad=False)
        for name in PARTS:
            private.buffers_of(self).pop(name, None)
        del self.weight_type, self.encoding
        self.__class__ = self.dense_class  # type: ignore[assignment]
        self.register_parameter("weight", weight)

    @contextlib.contextmanager
    def converting(self) -> Iterator[None]:
        """The scales move with the layer, but stay fp32 whatever type it is given."""
        before = dict(self.named_buffers(recurse=False))
        yield
        for name, part in before.items():
            if (after := getattr(self, name)).dtype != part.dtype:
                setattr(self, name, part.to(after.device))


class NF4Linear(NF4Layer, nn.Linear):  # type: ignore[misc, override]
    dense_class = nn.Linear


class NF4Conv1D(NF4Layer, Conv1D):  # type: ignore[misc]
    """GPT-2's linear layer, whose `weight` is transposed. Its codes are not."""

    dense_class = Conv1D


ENCODED_CLASSES = {kind.dense_class: kind for kind in (NF4Linear, NF4Conv1D)}


def encode(layer: Any, matrix: EncodedMatrix, dtype: torch.dtype) -> None:
    """Puts `matrix` in the place of a dense layer's weight, for which it stands in `dtype`."""
    del layer.weight
    layer.__class__ = ENCODED_CLASSES[type(layer)]
    layer.encoding = dataclasses.replace(matrix, parts=[])
    layer.weight_type = nn.Parameter(matrix.parts[0].new_empty(0, dtype=dtype), requires_grad=False)
    for name, part in zip(PARTS, matrix.parts, strict=False):
        layer.register_buffer(name, part)
