"""The two custom ops that quantized layers are written with. The compiler has its own kernels for both."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from quipc._errors import Error
from quipc._experts.product import product_dtype
from quipc._quant import e8p, fp8_blocks, mxfp4, nf4
from quipc._quant import hadamard as transforms
from quipc._support.private import storage_identity


@torch.library.custom_op("quipc::hadamard", mutates_args=())
def hadamard(x: torch.Tensor, transpose: bool) -> torch.Tensor:
    """Applies QuIP#'s orthonormal transform, or its transpose, along the last dimension."""
    return transforms.transform(x, transpose)


@hadamard.register_fake
def _hadamard_result(x: torch.Tensor, transpose: bool) -> torch.Tensor:
    transforms.factor_order(x.shape[-1])
    return x.new_empty(x.shape)


def _remember_direction(ctx: Any, inputs: tuple[torch.Tensor, bool], output: torch.Tensor) -> None:
    ctx.transpose = inputs[1]


hadamard.register_autograd(
    lambda ctx, gradient: (hadamard(gradient, not ctx.transpose), None), setup_context=_remember_direction
)


@torch.library.custom_op("quipc::decode", mutates_args=())
def decode(
    parts: list[torch.Tensor], codec: str, rows: int, columns: int, numbers: list[float], dtype: torch.dtype
) -> torch.Tensor:
    """The frozen matrix that `parts` encode."""
    if codec == "nf4":
        return nf4.decode(parts, rows, columns, numbers, dtype)
    if codec == "mxfp4":
        return mxfp4.decode(parts, rows, columns, dtype)
    if codec == fp8_blocks.CODEC:
        return fp8_blocks.decode(parts, rows, columns, numbers, dtype)
    if book := e8p.CODEBOOKS.get(codec.upper()):
        return e8p.decode(book, parts[0], columns, numbers, dtype)
    raise Error(f"there is no codec named {codec!r}")


@decode.register_fake
def _decode_result(
    parts: list[torch.Tensor], codec: str, rows: int, columns: int, numbers: list[float], dtype: torch.dtype
) -> torch.Tensor:
    return parts[0].new_empty((rows, columns), dtype=dtype)


@dataclasses.dataclass(frozen=True)
class EncodedMatrix:
    parts: list[torch.Tensor]
    codec: str
    rows: int
    columns: int
    numbers: list[float]

    def decode(self, dtype: torch.dtype) -> torch.Tensor:
        matrix: torch.Tensor = decode(self.parts, self.codec, self.rows, self.columns, self.numbers, dtype)
        return matrix

    def linear(self, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        """`functional.linear` with this matrix, which the backward pass decodes again rather than keeps."""
        weight = self.decode(product_dtype(x))
        # A compiler decides for itself what to keep.
        with contextlib.nullcontext() if torch.compiler.is_compiling() else self._saved_as_codes(weight):
            return functional.linear(x, weight, bias)

    def _saved_as_codes(self, weight: torch.Tensor) -> torch.autograd.graph.saved_tensors_hooks:
        # Autograd holds on to the hooks, so they must not refer to the weight.
        storage = storage_identity(weight)

        def pack(saved: torch.Tensor) -> Callable[[], torch.Tensor]:
            if storage_identity(saved) != storage:
                return saved.detach
            return functools.partial(self._decode_view, saved.dtype, saved.shape, saved.stride())

        return torch.autograd.graph.saved_tensors_hooks(pack, lambda load: load())

    def _decode_view(self, dtype: torch.dtype, shape: torch.Size, strides: tuple[int, ...]) -> torch.Tensor:
        return self.decode(dtype).as_strided(shape, strides)
