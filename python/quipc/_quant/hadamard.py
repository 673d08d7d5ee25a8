"""QuIP#'s orthonormal transform: U = (H ⊗ S) / √size, where S is Sylvester's matrix and H covers the odd part.

Checkpoints do not store H, so its entries are part of their format: an equivalent Hadamard matrix will not do.
"""

import functools

import torch

from quipc._errors import Error

_PALEY_ONE_ORDERS = (12, 20, 60, 108, 140)
_PALEY_TWO_ORDERS = (28, 36)
# The first rows of the four circulant blocks.
_WILLIAMSON_ROWS = {
    52: ("+-+--++++--+-", "+---++++++---", "++-+--++--+-+", "+----+--+----"),
    116: (
        "++--+--+-+++-++++-+++-+--+--+",
        "++++-++-+---++++++---+-++-+++",
        "+-+---++--+-++++++-+--++---+-",
        "+++---++--+-+----+-+--++---++",
    ),
    124: (
        "+--+++-+--+----++----+--+-+++--",
        "+--+++-+--+----++----+--+-+++--",
        "+-----+++-+-+--++--+-+-+++-----",
        "++++++---+-+-++--++-+-+---+++++",
    ),
    156: (
        "+++--+-+-----+--++----++--+-----+-+--++",
        "++++---+--++----+-+--+-+----++--+---+++",
        "+++--++-+---+-+--+----+--+-+---+-++--++",
        "+---++-+-+-----+++-++-+++-----+-+-++---",
    ),
    172: (
        "+---++--++++-+-+++-++--++-+++-+-++++--++---",
        "++-++++++----+-+--++-++-++--+-+----++++++-+",
        "+++-+-++--+-+-++++-+----+-++++-+-+--++-+-++",
        "++---++++-+--+--++--------++--+--+-++++---+",
    ),
}
ORDERS = tuple(sorted((*_PALEY_ONE_ORDERS, *_PALEY_TWO_ORDERS, *_WILLIAMSON_ROWS)))


def factor_order(size: int) -> int:
    """The order of H in the transform of `size` elements."""
    if size > 0 and size & (size - 1) == 0:
        return 1
    for order in ORDERS:
        if size > 0 and size % order == 0 and (size // order).bit_count() == 1:
            return order
    raise Error(
        f"there is no Hadamard transform of size {size}: it must be a power of two, "
        f"or that times one of {', '.join(map(str, ORDERS))}"
    )


def _circulant(row: list[int]) -> torch.Tensor:
    return torch.stack([torch.tensor(row).roll(shift) for shift in range(len(row))])


def _bordered_residues(prime: int, first_row: int) -> torch.Tensor:
    """The Legendre symbols of i - j, under a row of `first_row` and beside a column of ones."""
    squares = {number * number % prime for number in range(1, prime)}
    matrix = torch.zeros(prime + 1, prime + 1, dtype=torch.int64)
    matrix[0, 1:], matrix[1:, 0] = first_row, 1
    matrix[1:, 1:] = _circulant([0] + [1 if number in squares else -1 for number in range(1, prime)]).T
    return matrix


def _blocks(*rows: tuple[torch.Tensor, ...]) -> torch.Tensor:
    return torch.cat([torch.cat(row, dim=1) for row in rows])


def _matrix(order: int) -> torch.Tensor:
    if order in _PALEY_ONE_ORDERS:
        return _bordered_residues(order - 1, first_row=-1) + torch.eye(order, dtype=torch.int64)
    if order in _PALEY_TWO_ORDERS:
        core, identity = _bordered_residues(order // 2 - 1, first_row=1), torch.eye(order // 2, dtype=torch.int64)
        return _blocks((core + identity, core - identity), (core - identity, -core - identity))
    if order in _WILLIAMSON_ROWS:
        a, b, c, d = (_circulant([1 if sign == "+" else -1 for sign in row]) for row in _WILLIAMSON_ROWS[order])
        return _blocks((a, b, c, d), (-b, a, -d, c), (-c, d, a, -b), (-d, -c, b, a))
    if order == 1:
        return torch.ones(1, 1, dtype=torch.int64)
    half = _matrix(order // 2)
    return _blocks((half, half), (half, -half))


@functools.cache
def _factors(size: int, device: torch.device, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """Two matrices of about equal order whose Kronecker product is √size U."""
    order = factor_order(size)
    inner = min(size // order, 1 << size.bit_length() // 2)
    with torch.device("cpu"):
        left, right = torch.kron(_matrix(order), _matrix(size // order // inner)), _matrix(inner)
    return left.to(device, dtype), right.to(device, dtype)


def transform(x: torch.Tensor, transpose: bool) -> torch.Tensor:
    """Applies U or its transpose along the last dimension, and rounds a 16-bit result only once."""
    size, wide = x.shape[-1], torch.promote_types(x.dtype, torch.float32)
    left, right = _factors(size, x.device, wide)
    with torch.autocast(x.device.type, enabled=False):
        mixed = x.to(wide).reshape(-1, len(right)) @ right
        mixed = (left.T if transpose else left) @ mixed.view(-1, len(left), len(right))
    return mixed.mul_(size**-0.5).to(x.dtype).contiguous().view(x.shape)
