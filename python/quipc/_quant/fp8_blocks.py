"""The codec of checkpoints that are published in FP8: a weight is an e4m3 number times its block's scale."""

import math

import torch

CODEC = "fp8_blocks"
# The compiler decodes this many adjacent weights with one scale.
COLUMN_MULTIPLE = 8


def count_blocks(rows: int, columns: int, numbers: list[float]) -> tuple[int, int]:
    """`numbers` are a block's rows and columns, and the rows of each of the matrices that were scaled separately."""
    block_rows, block_columns, own_rows = map(int, numbers)
    return rows // own_rows * math.ceil(own_rows / block_rows), math.ceil(columns / block_columns)


def decode(
    parts: list[torch.Tensor], rows: int, columns: int, numbers: list[float], dtype: torch.dtype
) -> torch.Tensor:
    codes, scales = parts
    block_rows, block_columns, own_rows = map(int, numbers)
    values = codes.view(torch.float8_e4m3fn).to(torch.promote_types(dtype, torch.float32)).view(-1, own_rows, columns)
    grid = scales.view(len(values), -1, count_blocks(rows, columns, numbers)[1])
    across = grid.repeat_interleave(min(block_columns, columns), 2)[:, :, :columns]
    values *= across.repeat_interleave(min(block_rows, own_rows), 1)[:, :own_rows]
    return values.view(rows, columns).to(dtype)
