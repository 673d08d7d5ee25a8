"""Knows which of a batch's dimensions are lengths, which of them go together, and the buckets that they pad to."""

import itertools
import reprlib
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from quipc._errors import InputError

# A tensor's position in the batch, and one of its dimensions.
Dimension = tuple[int, int]
# Of each tensor of a batch.
Shapes = tuple[tuple[int, ...], ...]
# They ascend. A mapping's key is a tensor's name and a dimension.
Buckets = Sequence[int] | Mapping[tuple[str, int], Sequence[int]]

_IMAGE_DIMENSIONS = 4
_ABRIDGED = reprlib.Repr()
_ABRIDGED.maxlist = 12


class Foresight(NamedTuple):
    """In place of `buckets`, from a caller that knows each batch to come. Shapes are one rank's rows and lengths."""

    training: Sequence[tuple[int, ...]]
    # These are compiled together with the step.
    evaluation: Sequence[tuple[int, ...]] = ()
    # The caller vouches that eval mode runs the same operations, so that training's trace serves for it.
    evaluates_as_it_trains: bool = False
    # Beside the largest, those that `gradients` or `verify` will get. Any other shape compiles again for them.
    differentiated: Sequence[tuple[int, ...]] = ()
    # Where there are several lengths, a tensor's name and dimension for each. One shape has the largest of all.
    dimensions: Sequence[tuple[str, int]] = ()

    def as_buckets(self) -> Buckets:
        _, *lengths = (sorted(set(sizes)) for sizes in zip(*self.training, *self.evaluation, strict=True))
        return dict(zip(self.dimensions, lengths, strict=True)) if self.dimensions else lengths[0]


class OnDemand(list[int]):
    """Buckets for any dimension that turns out to vary. Each compiles by the time that a batch first needs it."""


class SureToVary(OnDemand):
    """The same, where dimension 1 will take many of them."""


class Length(NamedTuple):
    buckets: Sequence[int]
    # The dimensions that have it, each with what it adds. The first adds nothing.
    offsets: dict[Dimension, int]


class Growth(NamedTuple):
    """The padding of one length."""

    offsets: tuple[tuple[Dimension, int], ...]
    length: int
    bucket: int


def sizes_of(shapes: Shapes) -> Iterator[tuple[Dimension, int]]:
    return (((position, dim), size) for position, shape in enumerate(shapes) for dim, size in enumerate(shape))


def resized(shapes: Shapes, sizes: Mapping[Dimension, int]) -> Shapes:
    return tuple(
        tuple(sizes.get((position, dim), size) for dim, size in enumerate(shape))
        for position, shape in enumerate(shapes)
    )


def differing(first: Shapes, second: Shapes) -> list[Dimension]:
    return [(position, dim) for (position, dim), size in sizes_of(first) if size != second[position][dim]]


class Lengths:
    """One reading of the example: nothing in it says whether two sizes are alike by chance."""

    def __init__(self, example: Shapes, names: Sequence[str], lengths: list[Length], others: Sequence[int]) -> None:
        """`others` are the buckets of any further dimension that turns out to vary."""
        self.example, self.lengths, self._names, self._others = example, lengths, names, others
        self.largest = self.at([length.buckets[-1] for length in lengths])

    def at(self, values: Sequence[int]) -> Shapes:
        """Takes a value for each of the `lengths`."""
        pairs = zip(self.lengths, values, strict=True)
        sizes = {where: value + offset for length, value in pairs for where, offset in length.offsets.items()}
        return resized(self.example, sizes)

    def declared(self) -> list[Shapes]:
        """Each combination of buckets, from the largest down."""
        return list(map(self.at, itertools.product(*(length.buckets[::-1] for length in self.lengths))))

    def name(self, shapes: Shapes) -> str:
        if shapes == self.largest:
            return ""
        values = [shapes[position][dim] for position, dim in (next(iter(length.offsets)) for length in self.lengths)]
        if shapes == self.at(values):
            return "length" + "_".join(map(str, values))
        return "_".join(f"input{p}dim{dim}size{shapes[p][dim]}" for p, dim in differing(shapes, self.largest))

    def describe_buckets(self) -> str:
        return " and ".join(
            _ABRIDGED.repr(list(own)) for own in [length.buckets for length in self.lengths] or [self._others] if own
        )

    def _rule(self, where: Dimension, by_rank: Sequence[Shapes]) -> tuple[Sequence[int], int]:
        """The buckets of a dimension in these batches, and what it adds to them."""
        position, dim = where

        def follows(leader: Dimension, offset: int) -> bool:
            return all(shapes[position][dim] == shapes[leader[0]][leader[1]] + offset for shapes in by_rank)

        buckets = self._others if dim else ()
        for length in self.lengths:
            if where in length.offsets:
                buckets, offset = length.buckets, length.offsets[where]
                if not offset or follows(next(iter(length.offsets)), offset):
                    return buckets, offset
        if all(shapes[position][dim] == self.example[position][dim] for shapes in by_rank):
            return (), 0
        longer = (other for other, _ in sizes_of(self.example) if other[1] == dim)
        is_shifted = any(
            self.example[p][dim] == self.example[position][dim] + 1 and follows((p, dim), -1) for p, _ in longer
        )
        return buckets, -1 if buckets and is_shifted else 0

    def is_bucketed(self, shapes: Shapes) -> bool:
        """Whether buckets bound the number of such shapes."""
        rules = ((size, *self._rule(where, [shapes])) for where, size in sizes_of(shapes))
        plain = (size for _, size in sizes_of(self.example))
        return all(
            size - offset in buckets if buckets else size == given
            for (size, buckets, offset), given in zip(rules, plain, strict=True)
        )

    def fit(self, by_rank: Sequence[Shapes], rank: int) -> tuple[Shapes, list[Growth]]:
        """The least shapes that hold all ranks' batches, and how this rank's grows to them."""
        sizes: dict[Dimension, int] = {}
        growing: dict[tuple[int, int], list[tuple[Dimension, int]]] = {}
        for (position, dim), size in sizes_of(by_rank[rank]):
            buckets, offset = self._rule((position, dim), by_rank)
            longest = max(shapes[position][dim] for shapes in by_rank) - offset
            bucket = next((bucket for bucket in buckets or [longest] if longest <= bucket), None)
            if bucket is None or (buckets and not size):
                raise InputError(
                    f"{self._names[position]} has the length {longest + offset if size else 0}"
                    f"{f' on dimension {dim}' if dim > 1 else ''}, which fits none of the buckets "
                    f"{[bucket + offset for bucket in buckets]}"
                )
            sizes[position, dim] = bucket + offset
            if size - offset < bucket:
                growing.setdefault((size - offset, bucket), []).append(((position, dim), offset))
        return resized(self.example, sizes), [Growth(tuple(offsets), *key) for key, offsets in growing.items()]


def _find_named(example: Shapes, names: Sequence[str], key: tuple[str, int]) -> Dimension:
    name, dim = key
    if name not in names:
        raise InputError(f"buckets names {name!r}, but the example's tensors are {list(names)}")
    shape = example[names.index(name)]
    if dim >= len(shape):
        raise InputError(f"buckets names dimension {dim} of {name}, which has only {len(shape)}")
    return names.index(name), dim


def _find_commonest(sizes: Mapping[Dimension, int], largest: int, *, with_shifted: bool) -> Dimension:
    sequences = {where: size for where, size in sizes.items() if where[1] == 1}
    if not sequences:
        raise InputError("buckets are lengths of dimension 1, which no tensor of the example batch has")
    length = statistics.mode(sequences.values())
    if with_shifted and length + 1 in sequences.values() and length < largest:
        length += 1
    return next(where for where, size in sequences.items() if size == length)


def _read(
    example: Shapes,
    names: Sequence[str],
    has_rows: Sequence[bool],
    buckets: Buckets,
    *,
    with_shifted: bool,
    on_any_dimension: bool,
) -> list[Length]:
    sizes = {where: size for where, size in sizes_of(example) if where[1] and has_rows[where[0]]}
    if isinstance(buckets, Mapping):
        leaders = {_find_named(example, names, key): own for key, own in buckets.items()}
    else:
        leaders = {_find_commonest(sizes, buckets[-1], with_shifted=with_shifted): buckets}
    lengths = {leader: Length(own, {leader: 0}) for leader, own in leaders.items()}
    for where, size in sizes.items():
        offsets = {(p, dim): size - example[p][dim] for p, dim in leaders if on_any_dimension or dim == where[1]}
        equal = [leader for leader, offset in offsets.items() if not offset]
        found = equal or [leader for leader, offset in offsets.items() if with_shifted and abs(offset) == 1]
        if where in leaders:
            continue
        if len(equal) > 1 and not on_any_dimension:
            raise InputError(
                f"{names[where[0]]} could have the length of {' or of '.join(names[p] for p, _ in equal)}. "
                "Give those different lengths in the example"
            )
        if len(found) == 1:
            lengths[found[0]].offsets[where] = offsets[found[0]]
    return list(lengths.values())


def list_readings(example: Shapes, names: Sequence[str], has_rows: Sequence[bool], buckets: Buckets) -> list[Lengths]:
    """The likeliest comes first: labels are often one shorter, and a square mask is rarer than a width by chance."""
    if not buckets:
        return [Lengths(example, names, [], ())]
    if isinstance(buckets, OnDemand):
        return [Lengths(example, names, [], buckets)]
    distinct: list[list[Length]] = []
    for with_shifted, on_any_dimension in ((True, False), (False, False), (False, True), (True, True)):
        lengths = _read(example, names, has_rows, buckets, with_shifted=with_shifted, on_any_dimension=on_any_dimension)
        if lengths not in distinct:
            distinct.append(lengths)
    if isinstance(buckets, Mapping):
        readings = [Lengths(example, names, own, ()) for own in distinct]
    else:
        readings = [Lengths(example, names, own, buckets) for own in distinct]
        position, _ = next(iter(distinct[0][0].offsets))
        if len(example[position]) >= _IMAGE_DIMENSIONS:  # dimension 1 may hold channels
            may_be_length = example[position][1] <= buckets[-1]
            readings = [*(readings if may_be_length else ()), Lengths(example, names, [], buckets)]
    readings[0].fit([example], 0)
    return readings
