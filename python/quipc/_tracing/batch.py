"""Knows which sizes of a batch may vary, and how it splits into micro-batches and joins across ranks."""

import dataclasses
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from quipc._errors import InputError
from quipc._tracing.nesting import SHAPE_ADVICE, Nesting, TensorPart

# The compiler adds this to the names of a short last micro-batch's inputs.
_OF_LAST = " (last micro-batch)"


class Extent(NamedTuple):
    """The sizes that may vary: a batch's dimension 0, and with buckets its dimension 1. They are 0 where absent."""

    rows: int
    length: int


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

    def with_last(self) -> list["Variant"]:
        """All whose graphs a batch runs through."""
        last = Variant(f"{self.name}_last", self.extent._replace(rows=self.last_rows), 1, continues=self.name)
        return [self, last] if self.last_rows else [self]

    def of(self, program: str) -> str:
        return f"{program}:{self.name}" if self.name else program


@dataclasses.dataclass
class _Tensor(TensorPart):
    # Of dimension 0, for each row of the batch. It is 0 for a tensor that is the same for any number of rows.
    entries_per_row: int = 0
    has_length: bool = False
    # Whether the ranks' tensors join on dimension 0, where otherwise they are the same.
    is_joined: bool = False

    @property
    def has_rows(self) -> bool:
        return self.entries_per_row > 0

    def shape_at(self, extent: Extent, ranks: int = 1) -> tuple[int, ...]:
        shape = list(self.shape)
        if self.has_rows:
            shape[0] = extent.rows * self.entries_per_row
        if self.is_joined:
            shape[0] *= ranks
        if self.has_length:
            shape[1] = extent.length
        return tuple(shape)


class BatchLayout:
    """The structure, shapes and types of the example batch. It keeps none of its data."""

    def __init__(
        self, example: object, micro_batches: int, buckets: Sequence[int], accumulate: str, ranks: int
    ) -> None:
        """`buckets` ascend."""
        self.micro_batches, self.buckets, self.accumulate, self.ranks = micro_batches, buckets, accumulate, ranks
        # Whether the loss is that of the whole batch of all ranks, and is traced so.
        self.is_unsplit = accumulate == "mean"
        self._nesting = Nesting(example)
        self._tensors = [_Tensor(**vars(part)) for part in self._nesting.tensors]
        self.names = [tensor.path for tensor in self._tensors]
        if micro_batches > 1:
            self._check_divisible()
        self.largest = Extent(self._find_rows(), self._find_length())
        self.micro_batch_rows = self.largest.rows // micro_batches
        self.positions = {
            name: position for position, name in enumerate([*self.names, *(name + _OF_LAST for name in self.names)])
        }
        self.has_length = [tensor.has_length for tensor in self._tensors]
        self._largest_shapes = [tensor.shape_at(self.largest) for tensor in self._tensors]
        self._joinings = self._list_joinings()
        self.try_next_joining()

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
        multiples = [bool(tensor.shape) and not tensor.shape[0] % max(self.largest.rows, 1) for tensor in self._tensors]
        return list(map(list, dict.fromkeys(map(tuple, (any_size, multiples, with_rows)))))

    def try_next_joining(self) -> bool:
        """After the loss has failed on the ranks' joined batch, takes fewer of its tensors to have rows, if it can."""
        if not self._joinings:
            return False
        for tensor, is_joined in zip(self._tensors, self._joinings.pop(0), strict=True):
            tensor.is_joined = is_joined
        return True

    def keep_joining(self) -> None:
        self._joinings.clear()

    def _find_rows(self) -> int:
        sizes = [tensor.shape[0] for tensor in self._tensors if tensor.shape] or [0]
        if self.micro_batches > 1:  # every tensor but a scalar is split, flattened labels too
            rows = math.gcd(*sizes)
            for tensor in self._tensors:
                tensor.entries_per_row = tensor.shape[0] // max(rows, 1) if tensor.shape else 0
            return rows
        rows = statistics.mode(sizes)  # the others, such as class weights, stay as they are
        for tensor in self._tensors:
            tensor.entries_per_row = int(tensor.shape[:1] == (rows,))
        return rows

    def _find_length(self) -> int:
        if not self.buckets:
            return 0
        sequences = [tensor for tensor in self._tensors if tensor.has_rows and len(tensor.shape) > 1]
        if not sequences:
            raise InputError("buckets are lengths of dimension 1, which no tensor of the example batch has")
        length = statistics.mode(tensor.shape[1] for tensor in sequences)
        for tensor in sequences:
            tensor.has_length = tensor.shape[1] == length
        self.bucket_for(length)
        return self.buckets[-1]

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
        if [tensor.shape for tensor in tensors] == self._largest_shapes:
            return tensors, self.largest
        pairs = list(zip(self._tensors, tensors, strict=True))
        rows = self._count_rows(tensors)
        length = max((tensor.shape[1] for node, tensor in pairs if node.has_length), default=0)
        extent = Extent(rows if 0 < rows <= self.largest.rows else self.largest.rows, length)
        for node, tensor in pairs:
            if tensor.shape != node.shape_at(extent):
                node.reject(tensor, SHAPE_ADVICE)
        self.bucket_for(length)
        return tensors, extent

    def _count_rows(self, tensors: Sequence[torch.Tensor]) -> int:
        pairs = zip(self._tensors, tensors, strict=True)
        return max((tensor.shape[0] // node.entries_per_row for node, tensor in pairs if node.has_rows), default=0)

    def bucket_for(self, length: int) -> int:
        for bucket in self.buckets:
            if 0 < length <= bucket:
                return bucket
        if self.buckets:
            name = next(tensor.path for tensor in self._tensors if tensor.has_length)
            raise InputError(f"{name} has the length {length}, which fits none of the buckets {list(self.buckets)}")
        return 0

    def variant(self, extent: Extent) -> Variant:
        """The micro-batches have the example's size, but for a short last one."""
        sizes = zip(Extent._fields, extent, self.largest, strict=True)
        name = "_".join(f"{field}{value}" for field, value, largest in sizes if value != largest)
        size = min(self.micro_batch_rows, extent.rows)
        count = -(-extent.rows // size) if size else 1
        if self.is_unsplit:
            return Variant(name, extent, count, split_rows=size if count * self.ranks > 1 else None)
        last_rows = extent.rows % size if size else 0
        return Variant(name, Extent(size, extent.length), count - bool(last_rows), last_rows=last_rows)

    def declared_variants(self) -> list[Variant]:
        """One for each bucket, from the largest down."""
        return [self.variant(Extent(self.largest.rows, length)) for length in reversed(self.buckets or [0])]

    def _take_rows(self, tensors: Sequence[torch.Tensor], start: int, end: int) -> list[torch.Tensor]:
        return [
            tensor[start * node.entries_per_row : end * node.entries_per_row] if node.has_rows else tensor
            for node, tensor in zip(self._tensors, tensors, strict=True)
        ]

    def split(self, tensors: Sequence[torch.Tensor]) -> list[list[torch.Tensor]]:
        """Into micro-batches, of which the last may be short."""
        size = max(self.micro_batch_rows, 1)
        return [
            self._take_rows(tensors, start, start + size) for start in range(0, self._count_rows(tensors) or 1, size)
        ]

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

    def blanks(self, extent: Extent, device: torch.device) -> tuple[torch.Tensor, ...]:
        """Distinct tensors to trace with: export would merge two inputs that are one tensor."""
        ranks = self.ranks if self.is_unsplit else 1
        return tuple(
            torch.empty(node.shape_at(extent, ranks), dtype=node.dtype, device=device) for node in self._tensors
        )

    def describe(self) -> dict[str, str]:
        return {tensor.path: tensor.expected for tensor in self._tensors}
