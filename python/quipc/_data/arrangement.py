"""Lays out the rows of a run's steps in tensors of a few shapes: joined end to end, or each padded by itself."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from quipc._data.batches import Batch, Collator, Order, Rows, pack, spread
from quipc._data.buckets import Indices, Shape, choose_shapes

# A GPU's products take as long for a part of a tile as for all of it, and long ones use the largest tiles.
_SMALLEST_TILE, _LARGEST_TILE, _LEAST_TILES = 64, 256, 16
# These bound the time of the choice. A longer run is judged by its first steps.
_MOST_ROWS_READ, _MOST_LENGTHS, _MOST_ROW_COUNTS = 2**18, 128, 8
# Beyond this, joining more saves no padding to speak of, and leaves attention more tiles to skip.
_LONGEST_JOINED = 16384
# A shape costs a compilation and memory for its graph, so it must save this many steps, and this share of the run.
# The models that need padding are mostly recurrent, and need a trace for each length too.
_PRICE_OF_JOINED, _PRICE_OF_PADDED, _PRICE_IN_RUNS = 1 / 2, 2, 0.004
# A shorter run is over before a second shape has paid.
_LEAST_STEPS_FOR_SHAPES = 8
# Attention is slower with a mask between documents than with a causal one.
_COST_OF_JOINING = 1.03
# What a forward pass costs of a step.
_COST_OF_EVALUATING = 1 / 3


class Split(NamedTuple):
    """How a step is divided."""

    micro_batches: int = 1
    stages: int = 1
    rank: int = 0
    ranks: int = 1


class _Group(NamedTuple):
    """A batch before it is built: the data's rows that each row of the tensors holds."""

    lines: Sequence[Sequence[int]]
    shape: Shape


def _multiple_for(longest: int) -> int:
    """Of which the lengths up to that one are to be multiples."""
    multiple = _SMALLEST_TILE
    while 2 * multiple * (_LEAST_TILES if multiple < _LARGEST_TILE else _MOST_LENGTHS) <= longest:
        multiple *= 2
    return multiple


def _round_up(length: int, multiple: int) -> int:
    return length + -length % multiple


def _alone(rows: Indices) -> list[list[int]]:
    return [[row] for row in rows.tolist()]


@dataclasses.dataclass(frozen=True)
class Arrangement:
    """A function of the options and the data alone, so that all ranks and a resumed run find the same."""

    order: Order
    held_out: Rows | None
    collator: Collator
    is_joined: bool
    # From the cheapest up to the largest.
    shapes: list[Shape]
    validation: list[_Group]

    @property
    def largest(self) -> Shape:
        return self.shapes[-1]

    @property
    def validation_shapes(self) -> list[Shape]:
        return sorted({group.shape for group in self.validation})

    def _group(self, step: int) -> _Group:
        chosen = self.order[step]
        if not self.is_joined:
            longest = self.order.rows.padded_lengths[chosen].max()
            return _Group(_alone(chosen), next(shape for shape in self.shapes if shape.length >= longest))
        lengths = self.order.rows.lengths[chosen].tolist()
        spread_over = functools.cache(lambda rows: spread(lengths, rows * self.collator.ranks))
        shape = next(shape for shape in self.shapes if shape.length >= spread_over(shape.rows)[1])
        return _Group([chosen[line].tolist() for line in spread_over(shape.rows)[0]], shape)

    def _build(self, rows: Rows, group: _Group) -> Batch:
        lines = [[tokens for row in line for tokens in rows[row]] for line in group.lines]
        return self.collator.build(lines, group.shape)

    def shape_of(self, step: int) -> Shape:
        return self._group(step).shape

    def training_batch(self, step: int) -> Batch:
        return self._build(self.order.rows, self._group(step))

    def validation_batch(self, index: int) -> Batch:
        assert self.held_out
        return self._build(self.held_out, self.validation[index])

    def padding(self, steps: int) -> float:
        """Its share of the tokens that those steps compute."""
        read = range(_steps_to_read(self.order, steps))
        real = sum(int(self.order.rows.lengths[self.order[step]].sum()) for step in read)
        return 1 - real / sum(math.prod(self.shape_of(step)) * self.collator.ranks for step in read)


def _steps_to_read(order: Order, steps: int) -> int:
    return min(steps, math.ceil(_MOST_ROWS_READ / order.size))


class Arranger:
    """`limit` is the most tokens in a document, and `validations` is how often the run validates."""

    def __init__(self, order: Order, steps: int, held_out: Rows | None, validations: int, limit: int) -> None:
        self._order, self._held_out, self._validations = order, held_out, validations
        chosen, self._sides = [order[step] for step in range(_steps_to_read(order, steps))], order.rows.sides
        self._steps = [order.rows.lengths[rows].tolist() for rows in chosen]
        self._share_read = len(self._steps) / steps
        every = [order.rows, held_out] if held_out else [order.rows]
        self._is_packed = any(rows.share_rows for rows in every)
        longest = max(int(rows.padded_lengths.max()) for rows in every)
        self._longest = min(_round_up(longest, _SMALLEST_TILE), self._sides * limit)
        self._padded_needs = np.array([order.rows.padded_lengths[rows].max() for rows in chosen])

    def _price(self, tokens: int, steps_saved: float, split: Split) -> float:
        """Of a shape, in one rank's tokens. The steps that were read have `tokens` over all ranks."""
        if len(self._steps) < _LEAST_STEPS_FOR_SHAPES and self._share_read == 1:
            return len(self._steps) * self._order.size * self._longest
        return tokens / split.ranks * max(steps_saved / len(self._steps) * self._share_read, _PRICE_IN_RUNS)

    def _padded_price(self, split: Split) -> float:
        return self._price(int(self._padded_needs.sum()) * self._order.size, _PRICE_OF_PADDED, split)

    def _choose(
        self, needs: dict[int, Indices], largest: Shape, price: float, split: Split
    ) -> tuple[list[Shape], float]:
        multiple, most = _multiple_for(largest.length), largest.length
        rounded = {rows: np.minimum(need + -need % multiple, np.maximum(need, most)) for rows, need in needs.items()}
        filling_the_pipeline = (split.stages - 1) * largest.rows // split.micro_batches
        return choose_shapes(rounded, largest, price, filling_the_pipeline)

    def _padded_shapes(self, price: float, split: Split) -> tuple[list[Shape], float]:
        rows = self._order.size // split.ranks
        return self._choose({rows: self._padded_needs}, Shape(rows, self._longest), price, split)

    def padded(self, split: Split, lengths: Sequence[int] = ()) -> Arrangement:
        """Each row by itself, with its documents at the given `lengths` or at the best."""
        rows = self._order.size // split.ranks
        shapes = [Shape(rows, self._sides * length) for length in lengths]
        shapes = shapes or self._padded_shapes(self._padded_price(split), split)[0]
        collator = Collator(self._is_packed, split.rank, split.ranks, self._sides)
        return Arrangement(self._order, self._held_out, collator, False, shapes, self._sort_held_out(shapes, split))

    def plainest(self, split: Split) -> Arrangement:
        """With one shape and no needless mask, which takes the least memory beside the activations."""
        return self.padded(split, [self._longest // self._sides])

    def _sort_held_out(self, shapes: list[Shape], split: Split) -> list[_Group]:
        """Rows of similar length share a batch. Its shape is one of training's, whose kernels it can share."""
        if not self._held_out:
            return []
        size, lengths, largest = self._order.size, self._held_out.padded_lengths, shapes[-1]
        by_length = np.argsort(-lengths, kind="stable")
        offered = np.array([shape.length for shape in shapes])
        needs = offered[np.searchsorted(offered, lengths[by_length[::size]])]
        price = self._padded_price(split) / self._share_read / (self._validations * _COST_OF_EVALUATING)
        chosen, _ = choose_shapes({largest.rows: needs}, Shape(largest.rows, int(needs.max())), price)
        return [
            _Group(_alone(by_length[start : start + size]), next(shape for shape in chosen if shape.length >= need))
            for start, need in zip(range(0, len(lengths), size), needs, strict=True)
        ]

    def _pack_held_out(self, shape: Shape, split: Split) -> list[_Group]:
        """The validation loss is a mean over labels or pairs, so any rows may share a batch."""
        if not self._held_out:
            return []
        line_of, size = pack(self._held_out.lengths, shape.length), shape.rows * split.ranks
        ends = np.cumsum(np.bincount(line_of))[:-1]
        lines = [line.tolist() for line in np.split(np.argsort(line_of, kind="stable"), ends)]
        return [_Group(lines[start : start + size], shape) for start in range(0, len(lines), size)]

    def _needs(self, lines: int) -> Indices:
        return np.array([spread(lengths, lines)[1] for lengths in self._steps])

    def _joined_length(self, lines: int) -> int:
        """Holds any step and any row for validation. It is never more than the rows of a line would take padded."""
        bound = math.ceil(self._order.size / lines) * self._longest
        if self._share_read < 1:
            return bound
        length = int(max(self._needs(lines).max(), self._held_out.lengths.max() if self._held_out else 0))
        return min(_round_up(length, _multiple_for(length)), bound)

    def _largest_joined(self, split: Split, *, is_quadratic: bool) -> Shape | None:
        """The fewest rows with which a micro-batch has no more tokens than padded, nor more scores if those count."""
        padded = self._order.size // split.ranks // split.micro_batches
        counts = sorted({*range(1, min(padded, _MOST_ROW_COUNTS)), *(padded >> n for n in range(padded.bit_length()))})
        for rows in counts:
            length = self._joined_length(rows * split.micro_batches * split.ranks)
            has_room = length <= max(_LONGEST_JOINED, 4 * self._longest) and rows * length <= padded * self._longest
            if has_room and (not is_quadratic or rows * length**2 <= padded * self._longest**2):
                return Shape(rows * split.micro_batches, length)
        return None

    def joined(self, split: Split, *, is_quadratic: bool) -> Arrangement | None:
        """None if padding is no slower. `is_quadratic` says that attention pays for the scores that it hides."""
        largest = self._largest_joined(split, is_quadratic=is_quadratic)
        if not largest:
            return None
        # A short step runs fewer micro-batches, or the only one with fewer rows.
        stride = largest.rows // split.micro_batches if split.micro_batches > 1 else 1
        # One row would need a trace of its own, as PyTorch fixes a size of 1.
        fewest = min(max(min(map(sum, self._steps)) / split.ranks / largest.length, 2), largest.rows)
        counts = [rows for rows in range(largest.rows, 0, -stride) if rows >= fewest]
        counts = list(itertools.islice(counts, 0, None, math.ceil(len(counts) / _MOST_ROW_COUNTS)))
        price = self._price(sum(map(sum, self._steps)), _PRICE_OF_JOINED, split)
        shapes, cost = self._choose({rows: self._needs(rows * split.ranks) for rows in counts}, largest, price, split)
        if cost * _COST_OF_JOINING >= self._padded_shapes(price, split)[1]:
            return None
        collator = Collator(True, split.rank, split.ranks, self._sides)
        return Arrangement(self._order, self._held_out, collator, True, shapes, self._pack_held_out(largest, split))
