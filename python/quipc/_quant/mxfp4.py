"""The MXFP4 codec, laid out as gpt-oss stores it: a weight is one of 16 levels times its block's power of two."""

import torch

BLOCK_SIZE = 32
# This exponent stands for NaN.
NAN_SCALE = 255
# E2M1, whose fourth bit is the sign.
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_EXPONENT_BIAS = 127


def decode(parts: list[torch.Tensor], rows: int, columns: int, dtype: torch.dtype) -> torch.Tensor:
    codes, exponents = parts
    wide, device = torch.promote_types(dtype, torch.float32), codes.device
    levels = torch.tensor([sign * size for sign in (1, -1) for size in _MAGNITUDES], dtype=wide, device=device)
    powers = torch.tensor([2.0 ** (at - _EXPONENT_BIAS) for at in range(NAN_SCALE + 1)], dtype=wide, device=device)
    # The first of a byte's two is in the low half.
    values = torch.cartesian_prod(levels, levels).flip(1).index_select(0, codes.flatten().int()).view(-1, BLOCK_SIZE)
    return values.mul_(powers.index_select(0, exponents.flatten().int())[:, None]).view(rows, columns).to(dtype)
