"""Knows which sizes of a batch may vary, and how it splits into micro-batches and joins across ranks."""

import dataclasses
import hashlib
import itertools
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from quipc._errors import InputError
from quipc._tracing.lengths import Buckets, Foresight, Lengths, Shapes, list_readings
from quipc._tracing.nesting import SHAPE_ADVICE, Nesting, TensorPart

# The compiler adds this to the names of a short last micro-batch's inputs.
_OF_LAST = " (last micro-batch)"

# For each input that decides shapes, its position and its elements.
Values = tuple[tuple[int, tuple[int, ...]], ...]


class Extent(NamedTuple):
    """The sizes of a batch."""

    # 0 for a batch of scalars.
    rows: int
    # A tensor with rows has its entries for one row on dimension 0.
    shapes: Shapes
    values: Values = ()


class Variant(NamedTuple):
    """How batches of one extent run."""

    # Empty for the largest.
    name: str
    # What the graph is exported for, on each rank, and how often it runs.
    extent: Extent
    micro_batches: int
    # If the compiler splits the graph by rows, those of one micro-batch.
    split_rows: int | None = None
    # The rows of a short last micro-batch that needs a graph of its own, and for that one the others' variant.
    last_rows: int = 0
    continues: str = ""

    @property
    def last_extent(self) -> Extent:
        """What the last call of the loss gets."""
        return self.extent._replace(rows=self.last_rows) if self.last_rows else self.extent

    def with_last(self) -> list["Variant"]:
        """All whose graphs a batch runs through."""
        last = Variant(f"{self.name}_last", self.last_extent, 1, continues=self.name)
        return [self, last] if self.last_rows else [self]

    def of(self, program: str) -> str:
        return f"{program}:{self.name}" if self.name else program


@dataclasses.dataclass
class _Tensor(TensorPart):
    # Of dimension 0, for each row of the example. It is 0 for a tensor that is the same for any number of rows.
    entries_per_row: int = 0
    # Whether the ranks' tensors join on dimension 0, where otherwise they are the same.
    is_joined: bool = False

    @property
    def has_rows(self) -> bool:
        return self.entries_per_row > 0

    def shape_per_row(self, shape: Sequence[int], rows: int) -> tuple[int, ...]:
        return (shape[0] // rows, *shape[1:]) if self.has_rows else tuple(shape)

    def whole_shape(self, per_row: tuple[int, ...], rows: int, ranks: int) -> tuple[int, ...]:
        factor = (rows if self.has_rows else 1) * (ranks if self.is_joined else 1)
        return (per_row[0] * factor, *per_row[1:]) if per_row else ()


class BatchLayout:
    """The structure, shapes and types of the example batch. It keeps none of its data."""

    lengths: Lengths
    # That of the variant without a name: the example's, with each length at its largest bucket.
    largest: Extent

    def __init__(
        self,
        example: object,
        micro_batches: int,
        buckets: Buckets | Foresight,
        accumulate: str,
        ranks: int,
        deciding_keys: Sequence[str] = (),
    ) -> None:
        """The values of the tensors under the `deciding_keys` choose a variant, unless the batch is split or joined."""
        self.foresight = buckets if isinstance(buckets, Foresight) else None
        if isinstance(buckets, Foresight):
            buckets = buckets.as_buckets()
        self.micro_batches, self.buckets, self.accumulate, self.ranks = micro_batches, buckets, accumulate, ranks
        # Whether the loss is that of the whole batch of all ranks, and is traced so.
        self.is_unsplit = accumulate == "mean"
        self._nesting = Nesting(example)
        self._tensors = [_Tensor(**vars(part)) for part in self._nesting.tensors]
        self.names = [tensor.path for tensor in self._tensors]
        endings = tuple(f"[{key!r}]" for key in deciding_keys)
        self._deciding = [
            position
            for position, name in enumerate(self.names if micro_batches == ranks == 1 else ())
            if name in deciding_keys or name.endswith(endings)
        ]
        self._example_values = self._values_of(self._nesting.flatten(example)) if self._deciding else ()
        if micro_batches > 1:
            self._check_divisible()
        self._rows = self._find_rows()
        self.positions = {
            name: position for position, name in enumerate([*self.names, *(name + _OF_LAST for name in self.names)])
        }
        has_rows = [tensor.has_rows for tensor in self._tensors]
        self.row_dimensions = [(position, 0) for position, has in enumerate(has_rows) if has]
        # Flattened labels have more entries for each row of a longer batch, so other tensors count the rows.
        counting = [position for position, tensor in enumerate(self._tensors) if tensor.entries_per_row == 1]
        self._counting = counting or [position for position, _ in self.row_dimensions]
        shapes = tuple(tensor.shape_per_row(tensor.shape, self._rows) for tensor in self._tensors)
        readings = list_readings(shapes, self.names, has_rows, buckets)
        self._readings = list(itertools.product(readings, self._list_joinings()))
        self.try_next_reading()

    @property
    def shared_names(self) -> list[str]:
        """The tensors that every micro-batch and rank sees whole."""
        return [tensor.path for tensor in self._tensors if not tensor.is_joined]

    def _list_joinings(self) -> list[list[bool]]:
        """A tensor of another size may hold flattened labels or a second batch, or else class weights."""
        with_rows = [tensor.has_rows for tensor in self._tensors]
        if self.ranks == 1 or not self.is_unsplit:
            return [with_rows]
        any_size = [bool(tensor.shape) for tensor in self._tensors]
        multiples = [bool(tensor.shape) and not tensor.shape[0] % max(self._rows, 1) for tensor in self._tensors]
        return list(map(list, dict.fromkeys(map(tuple, (any_size, multiples, with_rows)))))

    def try_next_reading(self) -> bool:
        """After the loss has failed, takes other tensors of the example to have rows or lengths, if it can."""
        if not self._readings:
            return False
        self.lengths, joining = self._readings.pop(0)
        for tensor, is_joined in zip(self._tensors, joining, strict=True):
            tensor.is_joined = is_joined
        self.largest = Extent(self._rows, self.lengths.largest, self._example_values)
        self._largest_shapes = list(self._whole_shapes(self.largest, 1))
        return True

    def keep_reading(self) -> None:
        self._readings.clear()

    def _find_rows(self) -> int:
        sizes = [tensor.shape[0] for tensor in self._tensors if tensor.shape] or [0]
        if self.micro_batches > 1:  # every tensor but a scalar is split, flattened labels too
            rows = math.gcd(*sizes)
            for tensor in self._tensors:
                tensor.entries_per_row = tensor.shape[0] // max(rows, 1) if tensor.shape else 0
            return rows
        rows = statistics.mode(sizes)  # the others, such as class weights, stay as they are
        for position, tensor in enumerate(self._tensors):
            tensor.entries_per_row = int(tensor.shape[:1] == (rows,) and position not in self._deciding)
        return rows

    def _check_divisible(self) -> None:
        if not any(tensor.shape for tensor in self._tensors):
            raise InputError(f"no tensor of the batch has rows to split into {self.micro_batches} micro-batches")
        for tensor in self._tensors:
            if tensor.shape and tensor.shape[0] % self.micro_batches:
                raise InputError(
                    f"{tensor.path} is {tensor.expected}, which cannot be split on dimension 0 "
                    f"into {self.micro_batches} equal micro-batches"
                )

    def flatten(self, batch: object) -> tuple[list[torch.Tensor], Extent]:
        tensors = self._nesting.flatten(batch)
        values = self._values_of(tensors) if self._deciding else ()
        if [tensor.shape for tensor in tensors] == self._largest_shapes and values == self._example_values:
            return tensors, self.largest
        pairs = list(zip(self._tensors, tensors, strict=True))
        rows = self._count_rows(tensors)
        agree = all(tensors[p].shape[0] == rows * self._tensors[p].entries_per_row for p in self._counting)
        if not rows or (rows > self._rows and (self.micro_batches > 1 or not agree)):
            rows = self._rows
        for position, (node, tensor) in enumerate(pairs):
            if position in self._counting:
                fits = tensor.shape[0] == rows * node.entries_per_row
            else:
                fits = not node.has_rows or not tensor.shape[0] % rows
            if not fits:
                node.reject(tensor, SHAPE_ADVICE)
        return tensors, Extent(rows, tuple(node.shape_per_row(tensor.shape, rows) for node, tensor in pairs), values)

    def _values_of(self, tensors: Sequence[torch.Tensor]) -> Values:
        return tuple((position, tuple(tensors[position].flatten().tolist())) for position in self._deciding)

    def _count_rows(self, tensors: Sequence[torch.Tensor]) -> int:
        counts = (tensors[position].shape[0] // self._tensors[position].entries_per_row for position in self._counting)
        return max(counts, default=0)

    def shapes_of(self, tensors: Sequence[torch.Tensor]) -> Shapes:
        """As an `Extent` has them."""
        rows, pairs = self._count_rows(tensors), zip(self._tensors, tensors, strict=True)
        return tuple(node.shape_per_row(tensor.shape, rows) for node, tensor in pairs)

    def describe_change(self, tensors: Sequence[torch.Tensor]) -> str:
        pairs = zip(self._tensors, tensors, strict=True)
        changes = [node.contrast(tensor) for node, tensor in pairs if tensor.shape != node.shape]
        new_values = [own for own in self._values_of(tensors) if own not in self._example_values]
        return ", and ".join(changes + [f"{self.names[p]} is {tensors[p].tolist()}" for p, _ in new_values])

    def _micro_batch_rows(self, rows: int) -> int:
        """They have the example's size, but for a short last one."""
        return rows if self.micro_batches == 1 else min(self._rows // self.micro_batches, rows)

    def variant(self, extent: Extent) -> Variant:
        rows = "" if extent.rows == self._rows else f"rows{extent.rows}"
        digest = hashlib.sha256(repr(extent.values).encode()).hexdigest()[:16]
        values = "" if extent.values == self._example_values else f"values{digest}"
        name = "_".join(filter(None, (rows, self.lengths.name(extent.shapes), values)))
        size = self._micro_batch_rows(extent.rows)
        count = -(-extent.rows // size) if size else 1
        if self.is_unsplit:
            return Variant(name, extent, count, split_rows=size if count * self.ranks > 1 else None)
        last_rows = extent.rows % size if size else 0
        return Variant(name, extent._replace(rows=size), count - bool(last_rows), last_rows=last_rows)

    def declared_variants(self) -> list[Variant]:
        """One for each bucket, from the largest down."""
        if self.foresight:
            largest = (self._rows, *(max(length.buckets) for length in self.lengths.lengths))
            return self.foreseen_variants([largest, *self.foresight.training])
        return [self.variant(self.largest._replace(shapes=shapes)) for shapes in self.lengths.declared()]

    def foreseen_variants(self, shapes: Sequence[tuple[int, ...]]) -> list[Variant]:
        extents = (
            Extent(rows, self.lengths.at(lengths), self._example_values)
            for rows, *lengths in sorted(set(shapes), reverse=True)
        )
        return [own for extent in extents for own in self.variant(extent).with_last()]

    def _take_rows(self, tensors: Sequence[torch.Tensor], start: int, end: int) -> list[torch.Tensor]:
        triples = zip(self._tensors, tensors, self.shapes_of(tensors), strict=True)
        return [
            tensor[start * shape[0] : end * shape[0]] if node.has_rows else tensor for node, tensor, shape in triples
        ]

    def split(self, tensors: Sequence[torch.Tensor]) -> list[list[torch.Tensor]]:
        """Into micro-batches, of which the last may be short."""
        rows = self._count_rows(tensors)
        size = max(self._micro_batch_rows(rows), 1)
        return [self._take_rows(tensors, start, start + size) for start in range(0, rows or 1, size)]

    def arrange(self, tensors: list[torch.Tensor], variant: Variant) -> list[torch.Tensor]:
        """As the variant's programs take them, at their `positions`."""
        if variant.last_rows:
            full = variant.micro_batches * variant.extent.rows
            return self._take_rows(tensors, 0, full) + self._take_rows(tensors, full, full + variant.last_rows)
        missing = variant.micro_batches * variant.split_rows - variant.extent.rows if variant.split_rows else 0
        if not missing:
            return tensors
        # The programs do not count these rows. Copies of real ones keep everything finite.
        triples = zip(self._tensors, tensors, self._take_rows(tensors, 0, missing), strict=True)
        return [torch.cat([tensor, filler]) if node.has_rows else tensor for node, tensor, filler in triples]

    def join(self, by_input: Sequence[Sequence[torch.Tensor]]) -> list[torch.Tensor]:
        """One batch from each input's tensors on all ranks."""
        pairs = zip(self._tensors, by_input, strict=True)
        return [torch.cat(list(parts)) if node.is_joined and len(parts) > 1 else parts[0] for node, parts in pairs]

    def build(self, tensors: Iterable[torch.Tensor]) -> Any:
        return self._nesting.build(tensors)

    def _whole_shapes(self, extent: Extent, ranks: int) -> Shapes:
        pairs = zip(self._tensors, extent.shapes, strict=True)
        return tuple(node.whole_shape(shape, extent.rows, ranks) for node, shape in pairs)

    def traced_shapes(self, extent: Extent) -> Shapes:
        """Those of the tensors that the loss gets."""
        return self._whole_shapes(extent, self.ranks if self.is_unsplit else 1)

    def blanks(self, extent: Extent, device: torch.device) -> tuple[torch.Tensor, ...]:
        """Distinct tensors to trace with: export would merge two inputs that are one tensor."""
        pairs = zip(self._tensors, self.traced_shapes(extent), strict=True)
        return tuple(torch.empty(shape, dtype=node.dtype, device=device) for node, shape in pairs)

    def describe(self) -> dict[str, str]:
        return {tensor.path: tensor.expected for tensor in self._tensors}
