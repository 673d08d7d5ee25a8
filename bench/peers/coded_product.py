"""A product with a 2-bit weight, as an op that `torch.compile` cannot look into, so that it never saves it decoded.

Each 16-bit code selects eight weights from a table, which is one 16-byte load.
"""

from typing import Any

import torch
import triton  # type: ignore[import-untyped]
import triton.language as tl  # type: ignore[import-untyped]

TABLE_ROWS, WEIGHTS_PER_CODE = 2**16, 8
_CODES_PER_BLOCK = 512


@triton.jit  # type: ignore[untyped-decorator]
def look_up(codes: tl.tensor, table: tl.tensor, weights: tl.tensor, block: tl.constexpr) -> None:
    positions = block * tl.program_id(0) + tl.arange(0, block)
    rows = tl.load(codes + positions).to(tl.int32) & 0xFFFF
    columns = tl.arange(0, 8)[None, :]
    values = tl.load(table + 8 * rows[:, None] + columns)
    tl.store(weights + 8 * positions[:, None] + columns, values)


def _decode(codes: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    if not codes.is_cuda:
        return table[codes.long() % TABLE_ROWS].flatten(1)
    blocks, rest = divmod(codes.numel(), _CODES_PER_BLOCK)
    assert not rest, "a layer's sizes are multiples of 64"
    weights = table.new_empty(len(codes), codes.shape[1] * WEIGHTS_PER_CODE)
    look_up[(blocks,)](codes, table, weights, _CODES_PER_BLOCK)
    return weights


@torch.library.custom_op("bench::coded_product", mutates_args=())
def coded_product(x: torch.Tensor, codes: torch.Tensor, table: torch.Tensor, transposed: bool) -> torch.Tensor:
    weights = _decode(codes, table)
    return x @ (weights.T if transposed else weights)


@coded_product.register_fake
def _result(x: torch.Tensor, codes: torch.Tensor, table: torch.Tensor, transposed: bool) -> torch.Tensor:
    return x.new_empty(x.shape[0], codes.shape[0] if transposed else codes.shape[1] * WEIGHTS_PER_CODE)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    _, codes, table, ctx.transposed = inputs
    ctx.save_for_backward(codes, table)


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
    return coded_product(gradient, *ctx.saved_tensors, not ctx.transposed), None, None, None


coded_product.register_autograd(_backward, setup_context=_remember)
