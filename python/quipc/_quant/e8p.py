"""QuIP#'s codebooks. A code stands for eight neighbouring weights of a row, and a word holds four codes."""

import dataclasses
import functools
import itertools

import torch

GROUP = 8
TILE_ROWS, TILE_COLUMNS = 16, 64
_COLUMNS_PER_WORD = 32
# Twice the magnitudes of the table's last rows, which follow no rule.
_NORM_12_ROWS = """
    31113333 13113333 11313333 11133333 33313311 33313131 33311331 33313113 33311313 33311133
    33133311 33133131 33131331 33133113 33131313 33131133 31333311 31333131 31331331 31333113
    31331313 13331133 13333311 13333131 13331331 13333113 13331313 11331333 33113331
"""
# The bit of a code that holds each element's sign.
SIGN_BITS = (0, 4, 1, 5, 2, 6, 3, 7)


@dataclasses.dataclass(frozen=True)
class Codebook:
    # As config.json spells it. In lower case it names the codec.
    name: str
    identifier: int
    version: int
    bits: int
    # The default divisor of the residual, if there is one.
    residual_scale: float | None = None

    def packed_shape(self, rows: int, columns: int) -> tuple[int, int]:
        return rows, columns * self.bits // 64


CODEBOOKS = {
    book.name: book
    for book in (
        Codebook("E8P12", identifier=7, version=1, bits=2),
        Codebook("E8P12RVQ3B", identifier=18, version=0, bits=3, residual_scale=2.04),
        Codebook("E8P12RVQ4B", identifier=17, version=1, bits=4, residual_scale=3.45),
    )
}


def magnitudes() -> torch.Tensor:
    """The 256 vectors that a code's high byte chooses from."""
    doubled = [row for row in itertools.product((1, 3, 5), repeat=GROUP) if sum(x * x for x in row) <= 40]
    doubled += [tuple(map(int, word)) for word in _NORM_12_ROWS.split()]
    return torch.tensor(doubled, dtype=torch.float32, device="cpu") / 2


@functools.cache
def points(device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """The vector of each of the 65,536 codes. Every floating-point type holds them exactly."""
    codes = torch.arange(1 << 16, device="cpu")
    magnitude = magnitudes()[codes >> 8]
    negative = torch.stack([codes >> bit & 1 for bit in SIGN_BITS], dim=1)
    parity = negative.sum(dim=1) & 1
    negative[:, 0] ^= parity
    negative[:, -1] ^= magnitude.sum(dim=1).long() & 1
    return ((1 - 2 * negative) * magnitude + (1 - 2 * parity[:, None]) / 4).to(device, dtype)


@functools.cache
def _one_bit_points(device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """The vector of each of the 3-bit codebook's 256 residual codes."""
    whole = [row for row in itertools.product((-1, 0, 1), repeat=GROUP) if sum(x * x for x in row) in (0, 2)]
    halves = [row for row in itertools.product((-0.5, 0.5), repeat=GROUP) if row.count(-0.5) % 2 == 0]
    axes = [tuple(length * (i == axis) for i in range(GROUP)) for length in (2, -2) for axis in range(GROUP)]
    return torch.tensor([*whole, *halves, *axes[:-1]], dtype=dtype, device=device)


def unpack(words: torch.Tensor) -> torch.Tensor:
    """The codes, [rows, columns / 8], of words that lie in tiles, [rows, columns / 32]."""
    rows, slots = len(words), torch.arange(4, dtype=torch.int32, device=words.device)
    halves = words.contiguous().view(torch.int32).view(-1, 2)
    # A code's sign bits lie four apart. Each round closes the gaps within twice as many of them.
    signs = halves[:, 1:] >> slots & 0x11111111
    for shift, mask in ((3, 0x03030303), (6, 0x000F000F), (12, 0xFF)):
        signs = (signs | signs >> shift) & mask
    codes = (halves[:, :1] >> 8 * slots & 0xFF) << 8 | signs
    return codes.view(rows // TILE_ROWS, -1, 8, 4, 2, 2).permute(0, 2, 5, 1, 3, 4).reshape(rows, -1)


def pack(codes: torch.Tensor) -> torch.Tensor:
    """The inverse of `unpack`."""
    rows, slots = len(codes), torch.arange(4, device=codes.device)
    codes = codes.long().reshape(rows // TILE_ROWS, 8, 2, -1, 4, 2).permute(0, 3, 1, 4, 5, 2).reshape(-1, 4)
    fields = codes >> 8 << 8 * slots
    for bit in range(8):
        fields |= (codes >> bit & 1) << 32 + 4 * bit + slots
    return fields.sum(dim=1).view(rows, -1)


def _look_up(table: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
    return table.index_select(0, codes.flatten().int()).view(len(codes), -1)


def decode(book: Codebook, words: torch.Tensor, columns: int, numbers: list[float], dtype: torch.dtype) -> torch.Tensor:
    if book.residual_scale is None:
        return _look_up(points(words.device, dtype), unpack(words))
    (residual_scale,) = numbers
    table = points(words.device, torch.promote_types(dtype, torch.float32))
    main, rest = words.tensor_split([columns // _COLUMNS_PER_WORD], dim=1)
    if book.bits == 4:
        residual = _look_up(table / residual_scale, unpack(rest))
    else:
        residual_table = _one_bit_points(table.device, table.dtype) / residual_scale
        residual = _look_up(residual_table, rest.contiguous().view(torch.uint8))
    return residual.add_(_look_up(table, unpack(main))).to(dtype)
