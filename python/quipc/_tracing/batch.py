"""Takes batches apart into tensors, checks them against the example, and puts them together."""

import copy
import dataclasses
import enum
import math
import statistics
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from quipc._errors import InputError
from quipc._tensors.model import check_representable

_CONSTANT_TYPES = (type(None), bool, int, float, str, bytes, enum.Enum, torch.dtype, torch.device)
# The compiler adds this to the names of a short last micro-batch's inputs.
_OF_LAST = " (last micro-batch)"
_SHAPE_ADVICE = (
    "A batch may have fewer rows than the example, and with buckets=[...] another length on dimension 1, "
    "if all its tensors agree on them; nothing else may differ."
)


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


def _describe(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"a {value.dtype} tensor of shape {list(value.shape)}"
    if isinstance(value, Mapping):
        return f"a mapping with the keys {list(value)}"
    if isinstance(value, tuple | list):
        return f"a sequence of length {len(value)}"
    return repr(value) if isinstance(value, _CONSTANT_TYPES) else f"of type {type(value).__name__}"


@dataclasses.dataclass
class _Node:
    path: str
    expected: str

    def flatten(self, value: Any, tensors: list[torch.Tensor]) -> None:
        raise NotImplementedError

    def build(self, tensors: Iterator[torch.Tensor]) -> Any:
        raise NotImplementedError

    def reject(self, value: object, advice: str) -> NoReturn:
        raise InputError(f"{self.path} is {_describe(value)}, but in the example it is {self.expected}. {advice}")


@dataclasses.dataclass
class _Tensor(_Node):
    shape: torch.Size
    dtype: torch.dtype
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

    def flatten(self, value: Any, tensors: list[torch.Tensor]) -> None:
        if not isinstance(value, torch.Tensor) or value.dtype != self.dtype:
            self.reject(value, "Convert it to the example's type.")
        if problem := check_representable(value):
            raise InputError(f"{self.path} {problem}")
        if value.dim() != len(self.shape):
            self.reject(value, _SHAPE_ADVICE)
        tensors.append(value)

    def build(self, tensors: Iterator[torch.Tensor]) -> Any:
        return next(tensors)


@dataclasses.dataclass
class _Constant(_Node):
    value: object

    def flatten(self, value: Any, tensors: list[torch.Tensor]) -> None:
        if type(value) is not type(self.value) or value != self.value:
            self.reject(value, "What is not a tensor is compiled in: pass a tensor, or leave it out of the batch.")

    def build(self, tensors: Iterator[torch.Tensor]) -> Any:
        return self.value


@dataclasses.dataclass
class _Sequence(_Node):
    kind: Any
    children: list[_Node]

    def flatten(self, value: Any, tensors: list[torch.Tensor]) -> None:
        if not isinstance(value, (tuple, list)) or len(value) != len(self.children):
            self.reject(value, "Every batch needs the example's structure.")
        for child, item in zip(self.children, value, strict=True):
            child.flatten(item, tensors)

    def build(self, tensors: Iterator[torch.Tensor]) -> Any:
        items = [child.build(tensors) for child in self.children]
        return self.kind(*items) if hasattr(self.kind, "_fields") else self.kind(items)


@dataclasses.dataclass
class _Mapping(_Node):
    # A copy of the example without its values, as loss_fn may use the methods of its type.
    template: MutableMapping[Any, Any]
    children: dict[Any, _Node]

    def flatten(self, value: Any, tensors: list[torch.Tensor]) -> None:
        if not isinstance(value, Mapping) or self.children.keys() != set(value):
            self.reject(value, "Every batch needs the example's structure.")
        for key, child in self.children.items():
            child.flatten(value[key], tensors)

    def build(self, tensors: Iterator[torch.Tensor]) -> Any:
        mapping = copy.copy(self.template)
        for key, child in self.children.items():
            mapping[key] = child.build(tensors)
        return mapping


class BatchLayout:
    """The structure, shapes and types of the example batch. It keeps none of its data."""

    def __init__(
        self, example: object, micro_batches: int, buckets: Sequence[int], accumulate: str, ranks: int
    ) -> None:
        """`buckets` ascend."""
        self.micro_batches, self.buckets, self.accumulate, self.ranks = micro_batches, buckets, accumulate, ranks
        # Whether the loss is that of the whole batch of all ranks, and is traced so.
        self.is_unsplit = accumulate == "mean"
        self._tensors: list[_Tensor] = []
        self._root = self._parse(example, "batch")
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

    def _parse(self, value: object, path: str) -> _Node:
        expected = _describe(value)
        if isinstance(value, torch.Tensor):
            if problem := check_representable(value, needs_values=False):
                raise InputError(f"{path} {problem}")
            self._tensors.append(_Tensor(path, expected, value.shape, value.dtype))
            return self._tensors[-1]
        if isinstance(value, Mapping):
            children = {key: self._parse(item, _child_path(path, key)) for key, item in value.items()}
            template = copy.copy(value) if isinstance(value, MutableMapping) else {}
            for key in children:
                template[key] = None
            return _Mapping(path, expected, template, children)
        if isinstance(value, tuple | list):
            items = [self._parse(item, _child_path(path, index)) for index, item in enumerate(value)]
            return _Sequence(path, expected, type(value), items)
        if isinstance(value, _CONSTANT_TYPES):
            return _Constant(path, expected, value)
        raise InputError(f"{path} is {expected}, but a batch is a tensor, or a tuple, list or dict of tensors")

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
        tensors: list[torch.Tensor] = []
        self._root.flatten(batch, tensors)
        if [tensor.shape for tensor in tensors] == self._largest_shapes:
            return tensors, self.largest
        pairs = list(zip(self._tensors, tensors, strict=True))
        rows = self._count_rows(tensors)
        length = max((tensor.shape[1] for node, tensor in pairs if node.has_length), default=0)
        extent = Extent(rows if 0 < rows <= self.largest.rows else self.largest.rows, length)
        for node, tensor in pairs:
            if tensor.shape != node.shape_at(extent):
                node.reject(tensor, _SHAPE_ADVICE)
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
        return self._root.build(iter(tensors))

    def blanks(self, extent: Extent, device: torch.device) -> tuple[torch.Tensor, ...]:
        """Distinct tensors to trace with: export would merge two inputs that are one tensor."""
        ranks = self.ranks if self.is_unsplit else 1
        return tuple(
            torch.empty(node.shape_at(extent, ranks), dtype=node.dtype, device=device) for node in self._tensors
        )

    def describe(self) -> dict[str, str]:
        return {tensor.path: tensor.expected for tensor in self._tensors}


def _child_path(parent: str, key: object) -> str:
    is_plain_name = parent == "batch" and isinstance(key, str) and key.isidentifier() and key != "batch"
    return str(key) if is_plain_name else f"{parent}[{key!r}]"
