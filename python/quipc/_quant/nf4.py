"""The NF4 codec, laid out as bitsandbytes stores it: a weight is one of 16 levels times the scale of its block."""

import functools
import math

import torch

# The quantiles of a normal distribution that the QLoRA paper lists (Dettmers et al., 2023, appendix E).
LEVELS = (
    -1.0,
    -0.6961928009986877,
    -0.5250730514526367,
    -0.39491748809814453,
    -0.28444138169288635,
    -0.18477343022823334,
    -0.09105003625154495,
    0.0,
    0.07958029955625534,
    0.16093020141124725,
    0.24611230194568634,
    0.33791524171829224,
    0.44070982933044434,
    0.5626170039176941,
    0.7229568362236023,
    1.0,
)
BLOCK_SIZE, NESTED_BLOCK_SIZE = 64, 256
# Bounds the memory that quantizing takes.
_QUANTIZED_AT_ONCE = {"cpu": 1 << 16, "cuda": 1 << 24}


def levels(device: torch.device) -> torch.Tensor:
    return torch.tensor(LEVELS, dtype=torch.float32, device=device)


@functools.cache
def _pairs(device: torch.device) -> torch.Tensor:
    """The two levels of each byte. The first is in the high half."""
    return torch.cartesian_prod(levels(device), levels(device))


def _in_blocks(values: torch.Tensor, size: int) -> torch.Tensor:
    """Blocks run on across rows, so only the very last can be short."""
    values = values.flatten()
    missing = -len(values) % size
    return (torch.nn.functional.pad(values, (0, missing)) if missing else values).view(-1, size)


def _scale_blocks(values: torch.Tensor, scales: torch.Tensor, size: int) -> torch.Tensor:
    return _in_blocks(values, size).mul_(scales.reshape(-1, 1)).flatten()[: values.numel()]


def decode(
    parts: list[torch.Tensor], rows: int, columns: int, numbers: list[float], dtype: torch.dtype
) -> torch.Tensor:
    packed, scales, *nested = parts
    if nested:
        nested_scales, nested_levels, offset = nested
        scales = _scale_blocks(nested_levels[scales.long()], nested_scales, int(numbers[1])).add_(offset)
    values = _pairs(packed.device).index_select(0, packed.flatten().int())
    return _scale_blocks(values, scales, int(numbers[0]))[: rows * columns].view(rows, columns).to(dtype)


def quantize(weight: torch.Tensor) -> list[torch.Tensor]:
    """The parts that hold each weight as its nearest level, in blocks of `BLOCK_SIZE`."""
    table = levels(weight.device)
    midpoints, values = (table[:-1] + table[1:]) / 2, weight.detach().flatten()
    packed = values.new_empty((len(values) + 1) // 2, 1, dtype=torch.uint8)
    scales = values.new_empty(math.ceil(len(values) / BLOCK_SIZE), dtype=torch.float32)
    step = _QUANTIZED_AT_ONCE[weight.device.type]
    pieces = zip(values.split(step), packed.split(step // 2), scales.split(step // BLOCK_SIZE), strict=True)
    for piece, its_bytes, its_scales in pieces:
        blocks = _in_blocks(piece.float(), BLOCK_SIZE)
        its_scales.copy_(blocks.abs().amax(dim=1))
        ratios = blocks * its_scales.clamp(min=torch.finfo(torch.float32).tiny).reciprocal()[:, None]
        codes = torch.bucketize(ratios, midpoints, out_int32=True).view(-1, 2)[: len(its_bytes)]
        its_bytes.copy_(codes[:, :1] << 4 | codes[:, 1:])
    return [packed, scales]


def quantize_scales(parts: list[torch.Tensor]) -> list[torch.Tensor]:
    """Double quantization: each scale becomes a byte, for its distance from the mean in `NESTED_BLOCK_SIZE` blocks."""
    packed, scales = parts
    # They are densest near the mean, as the scales are.
    even = torch.linspace(-1, 1, 256, dtype=torch.float32, device=scales.device)
    table, offset = even * even.abs(), scales.mean(0, keepdim=True)
    blocks = _in_blocks(scales - offset, NESTED_BLOCK_SIZE)
    nested_scales = blocks.abs().amax(dim=1)
    ratios = blocks / nested_scales.clamp(min=torch.finfo(torch.float32).tiny)[:, None]
    codes = torch.bucketize(ratios, (table[:-1] + table[1:]) / 2, out_int32=True).flatten()[: len(scales)]
    return [packed, codes.byte(), nested_scales, table, offset]
