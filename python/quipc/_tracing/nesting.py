"""Takes a batch apart into its tensors, checks that it is nested as the example is, and puts it together."""

import copy
import dataclasses
import enum
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, NoReturn

import torch

from quipc._errors import InputError
from quipc._tensors import trees
from quipc._tensors.model import check_representable

SHAPE_ADVICE = (
    "A batch may have fewer rows than the example, or more if it is one micro-batch, but its tensors must agree on "
    "them and keep their number of dimensions."
)
_CONSTANT_TYPES = (type(None), bool, int, float, str, bytes, enum.Enum, torch.dtype, torch.device)
_ROOT = "batch"

_Builder = Callable[[Iterator[torch.Tensor]], Any]


def _describe(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"a {value.dtype} tensor of shape {list(value.shape)}"
    if isinstance(value, Mapping):
        return f"a mapping with the keys {list(value)}"
    if isinstance(value, tuple | list):
        return f"a sequence of length {len(value)}"
    return repr(value) if isinstance(value, _CONSTANT_TYPES) else f"of type {type(value).__name__}"


def _child_path(parent: str, key: object) -> str:
    is_plain_name = parent == _ROOT and isinstance(key, str) and key.isidentifier() and key != _ROOT
    return str(key) if is_plain_name else f"{parent}[{key!r}]"


@dataclasses.dataclass
class _Part:
    """Of the example."""

    path: str
    expected: str

    def contrast(self, value: object) -> str:
        return f"{self.path} is {_describe(value)}, but in the example it is {self.expected}"

    def reject(self, value: object, advice: str) -> NoReturn:
        raise InputError(f"{self.contrast(value)}. {advice}") from None


@dataclasses.dataclass
class TensorPart(_Part):
    shape: torch.Size
    dtype: torch.dtype

    def check(self, value: Any) -> None:
        if not isinstance(value, torch.Tensor) or value.dtype != self.dtype:
            self.reject(value, "Convert it to the example's type.")
        if problem := check_representable(value):
            raise InputError(f"{self.path} {problem}")
        if value.dim() != len(self.shape):
            self.reject(value, SHAPE_ADVICE)


@dataclasses.dataclass
class _ConstantPart(_Part):
    value: object

    def check(self, value: Any) -> None:
        if type(value) is not type(self.value) or value != self.value:
            self.reject(value, "What is not a tensor is compiled in: pass a tensor, or leave it out of the batch.")


def _parse_leaf(keys: Iterable[object], value: object) -> TensorPart | _ConstantPart:
    path, expected = functools.reduce(_child_path, keys, _ROOT), _describe(value)
    if isinstance(value, _CONSTANT_TYPES):
        return _ConstantPart(path, expected, value)
    if not isinstance(value, torch.Tensor):
        raise InputError(f"{path} is {expected}, but a batch is a tensor, or a tuple, list or dict of tensors")
    if problem := check_representable(value, needs_values=False):
        raise InputError(f"{path} {problem}")
    return TensorPart(path, expected, value.shape, value.dtype)


def _plain(tree: Any) -> Any:
    """With a tuple for each sequence and a dict for each mapping: one kind may stand for another, unlike in optree."""
    if isinstance(tree, torch.Tensor):
        return tree
    if isinstance(tree, (tuple, list)):
        return tuple(map(_plain, tree))
    return {key: _plain(tree[key]) for key in tree} if isinstance(tree, Mapping) else tree


def _refuse_other_nesting(example: Any, value: Any, path: str) -> None:
    """Names the outermost container that differs. Both are plain."""

    def keys(container: Any) -> Any:
        return container.keys() if type(container) is dict else range(len(container))

    if not isinstance(example, _Part):
        if type(value) is not type(example) or keys(value) != keys(example):
            _Part(path, _describe(example)).reject(value, "Every batch needs the example's structure.")
        for key in keys(example):
            _refuse_other_nesting(example[key], value[key], _child_path(path, key))


def _builder(example: Any) -> _Builder:
    """What it builds has the example's own types, such as BatchEncoding, whose methods loss_fn may use."""
    leaves, structure = trees.flatten(example)
    if not structure.is_leaf():
        parts = list(map(_builder, leaves))
        return lambda tensors: structure.unflatten([part(tensors) for part in parts])
    if isinstance(example, Mapping):
        template = _filled(example if isinstance(example, MutableMapping) else {}, dict.fromkeys(example))
        entries = _builder(dict(example))
        return lambda tensors: _filled(template, entries(tensors))
    if isinstance(example, tuple | list):
        kind, items = type(example), _builder(list(example))
        return lambda tensors: kind(items(tensors))
    return next if isinstance(example, torch.Tensor) else lambda _: example


def _filled(template: MutableMapping[Any, Any], entries: dict[Any, Any]) -> MutableMapping[Any, Any]:
    mapping = copy.copy(template)
    for key, value in entries.items():
        mapping[key] = value
    return mapping


class Nesting:
    """That of the example batch. It keeps none of its tensors."""

    def __init__(self, example: object) -> None:
        values, self._structure = trees.flatten(_plain(example), lambda part: type(part) not in (tuple, dict))
        self._leaves = list(map(_parse_leaf, self._structure.paths(), values))
        self.tensors = [leaf for leaf in self._leaves if isinstance(leaf, TensorPart)]
        self._build = _builder(example)

    def flatten(self, batch: object) -> list[torch.Tensor]:
        batch = _plain(batch)
        try:
            values: list[Any] = self._structure.flatten_up_to(batch)
        except ValueError:
            _refuse_other_nesting(self._structure.unflatten(self._leaves), batch, _ROOT)
            raise
        for position, leaf in enumerate(self._leaves):
            leaf.check(values[position])
        return values if len(values) == len(self.tensors) else trees.tensors_in(values)

    def build(self, tensors: Iterable[torch.Tensor]) -> Any:
        return self._build(iter(tensors))
