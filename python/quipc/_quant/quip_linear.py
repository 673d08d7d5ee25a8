"""QuIP#'s linear layer: frozen codes between two Hadamard transforms and two trainable vectors."""

import torch
from torch import nn

from quipc._errors import Error
from quipc._experts.product import product_dtype
from quipc._quant import e8p
from quipc._quant.hadamard import factor_order
from quipc._quant.ops import EncodedMatrix, hadamard
from quipc._quant.quip_params import Scheme

# Decoded weights are near 1, some fifty times the true ones, so in fp16 the product needs this much room.
_FP16_HEADROOM = 32


class QuipLinear(nn.Module):
    """Computes f * SV * U(W(Uᵀ(SU * x))). With several `segments` of outputs, f is `fuse_scales[s]` on segment s.

    The tensors have the names that checkpoints give them, and start without values.
    """

    def __init__(self, in_features: int, segments: tuple[int, ...], scheme: Scheme) -> None:
        super().__init__()
        self.in_features, self.out_features, self.segments, self.scheme = in_features, sum(segments), segments, scheme
        if self.out_features % e8p.TILE_ROWS or in_features % e8p.TILE_COLUMNS:
            raise Error(
                f"a QuIP# layer needs a multiple of {e8p.TILE_COLUMNS} inputs and of {e8p.TILE_ROWS} outputs, "
                f"not {in_features} and {self.out_features}"
            )
        for size in (in_features, self.out_features):
            factor_order(size)
        self.SU = nn.Parameter(torch.empty(in_features))
        self.SV = nn.Parameter(torch.empty(self.out_features))
        packed_shape = scheme.codebook.packed_shape(self.out_features, in_features)
        self.Qidxs = nn.Buffer(torch.empty(packed_shape, dtype=torch.int64))
        self.fuse_scales = nn.Buffer(torch.empty(len(segments))) if len(segments) > 1 else None
        self.scaleWH = nn.Buffer(torch.empty(in_features)) if scheme.rescaled else None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        dtype = product_dtype(x)
        before, after = self.scales(dtype)
        return (self.multiply(x * before, dtype) * after).to(dtype)

    def multiply(self, x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """U(W(Uᵀx)), computed in `dtype`."""
        codec = self.scheme.codebook.name.lower()
        matrix = EncodedMatrix([self.Qidxs], codec, self.out_features, self.in_features, self.scheme.numbers())
        product: torch.Tensor = hadamard(matrix.linear(hadamard(x.to(dtype), True)), False)
        return product

    def scales(self, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
        """The frozen factors stay out of SU and SV themselves, because Adam's steps do not scale with a parameter."""
        before, after = (vector.float() if vector.dtype.itemsize == 2 else vector for vector in (self.SU, self.SV))
        if self.scaleWH is not None:
            before = before / self.scaleWH
        if self.fuse_scales is not None:
            after = after * torch.cat([self.fuse_scales[s].expand(size) for s, size in enumerate(self.segments)])
        if dtype == torch.float16:
            return before / _FP16_HEADROOM, after * _FP16_HEADROOM
        return before, after

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, {self.scheme.codebook.name}"
