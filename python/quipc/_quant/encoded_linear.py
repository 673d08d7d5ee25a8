"""Linear layers whose frozen weight is codes, and which PEFT takes for ordinary ones."""

import dataclasses
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from quipc._quant.encoded_layer import PART_NAMES, EncodedLayer
from quipc._quant.ops import EncodedMatrix
from quipc._support import private


class EncodedLinear(EncodedLayer):
    """What a dense layer is given by `encode`, and loses again by `dequantize`."""

    dense_class: type[nn.Module]
    bias: torch.Tensor | None
    # Without its parts, which are buffers.
    encoding: EncodedMatrix

    def buffer_names(self) -> list[str]:
        return [name for name in PART_NAMES[self.encoding.codec] if name in private.buffers_of(self)]

    def matrix(self) -> EncodedMatrix:
        return dataclasses.replace(self.encoding, parts=[getattr(self, name) for name in self.buffer_names()])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.matrix().linear(x, self.bias)

    def decoded(self, name: str = "weight") -> torch.Tensor:
        weight = self.matrix().decode(self.weight_type.dtype)
        return weight.T if isinstance(self, Conv1D) else weight

    @property
    def weight(self) -> torch.Tensor:
        shape = self.encoding.rows, self.encoding.columns
        return self.stand_in("weight", shape[::-1] if isinstance(self, Conv1D) else shape)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif getattr(value, "layer", None) is not self:  # PEFT assigns a layer its own weight when it unloads
            self.dequantize()
            self.weight = value  # type: ignore[misc]

    def dequantize(self) -> None:
        weight = nn.Parameter(self.decoded().contiguous(), requires_grad=False)
        for name in self.buffer_names():
            delattr(self, name)
        del self.weight_type, self.encoding
        self.__class__ = self.dense_class  # type: ignore[assignment]
        self.register_parameter("weight", weight)


def encode(layer: Any, kind: type[EncodedLinear], matrix: EncodedMatrix, dtype: torch.dtype) -> None:
    """Puts `matrix` in the place of a dense layer's weight, for which it stands in `dtype`."""
    del layer.weight
    layer.__class__ = kind
    layer.encoding = dataclasses.replace(matrix, parts=[])
    layer.weight_type = nn.Parameter(matrix.parts[0].new_empty(0, dtype=dtype), requires_grad=False)
    for name, part in zip(PART_NAMES[matrix.codec], matrix.parts, strict=False):
        layer.register_buffer(name, part)
