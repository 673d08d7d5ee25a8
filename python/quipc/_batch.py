"""Takes batches apart into tensors, checks them against the example, and puts them together."""

import copy
import dataclasses
import enum
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any, NoReturn

import torch

from quipc._errors import InputError

_CONSTANT_TYPES = (type(None), bool, int, float, str, bytes, enum.Enum, torch.dtype, torch.device)
_DTYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
)


def check_representable(tensor: torch.Tensor, *, needs_values: bool = True) -> str | None:
    """Why the runtime cannot hold this tensor, if it cannot."""
    if needs_values and tensor.is_meta:
        return "is on the meta device, so it has no values"
    if tensor.layout != torch.strided or tensor.is_nested:
        return "is not a dense tensor"
    if tensor.dtype not in _DTYPES:
        return f"has the unsupported type {tensor.dtype}"
    return None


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

    def flatten(self, value: Any, tensors: list[torch.Tensor]) -> None:
        if not isinstance(value, torch.Tensor) or value.dtype != self.dtype:
            self.reject(value, "Convert it to the example's type.")
        if problem := check_representable(value):
            raise InputError(f"{self.path} {problem}")
        if value.shape != self.shape:
            self.reject(value, "A step is compiled for one shape: pad the batch, or drop a short last batch.")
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

    def __init__(self, example: object, micro_batches: int) -> None:
        self.micro_batches = micro_batches
        self._tensors: list[_Tensor] = []
        self._root = self._parse(example, "batch")
        self.names = [tensor.path for tensor in self._tensors]
        if micro_batches > 1:
            self._check_divisible()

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
        for tensor in self._tensors:
            if not tensor.shape or tensor.shape[0] % self.micro_batches:
                raise InputError(
                    f"{tensor.path} is {tensor.expected}, which cannot be split on dimension 0 "
                    f"into {self.micro_batches} equal micro-batches"
                )

    def flatten(self, batch: object) -> list[torch.Tensor]:
        tensors: list[torch.Tensor] = []
        self._root.flatten(batch, tensors)
        return tensors

    def build(self, tensors: Iterable[torch.Tensor]) -> Any:
        return self._root.build(iter(tensors))

    def blank_micro_batch(self, device: torch.device) -> tuple[torch.Tensor, ...]:
        """Distinct tensors to trace with: export would merge two inputs that are one tensor."""
        blanks = []
        for tensor in self._tensors:
            shape = [tensor.shape[0] // self.micro_batches, *tensor.shape[1:]] if tensor.shape else []
            blanks.append(torch.zeros(shape, dtype=tensor.dtype, device=device))
        return tuple(blanks)


def _child_path(parent: str, key: object) -> str:
    is_plain_name = parent == "batch" and isinstance(key, str) and key.isidentifier() and key != "batch"
    return str(key) if is_plain_name else f"{parent}[{key!r}]"
