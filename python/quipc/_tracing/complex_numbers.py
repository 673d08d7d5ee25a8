"""Traces the complex tensors that a loss computes, as for RoPE, as their real and imaginary parts.

PyTorch's gradient of a real loss is the one that these parts get.
"""

import numbers
import operator
from collections.abc import Callable
from typing import Any

import torch

from quipc._support import private
from quipc._tensors.trees import flatten, map_leaves
from quipc._tracing.functions import Refuse

Parts = tuple[Any, Any]

_CREATORS: dict[Callable[..., Any], Callable[..., Parts]] = {
    torch.complex: lambda real, imag: (real, imag),
    torch.polar: lambda abs, angle: (abs * angle.cos(), abs * angle.sin()),
    torch.view_as_complex: lambda input: input.unbind(-1),
}
# These treat both parts alike.
_BY_PART = frozenset(
    """
    getitem cat chunk clone concat contiguous detach expand flatten flip index_select mean movedim narrow neg permute
    repeat repeat_interleave reshape roll select split squeeze stack sum to transpose unbind unflatten unsqueeze view
    """.split()  # noqa: SIM905
)
_OF_EITHER_PART = frozenset({"device", "dim", "is_cuda", "len", "ndim", "numel", "shape", "size"})
_STORED = "a stored complex tensor is not supported. Store its torch.view_as_real, and call view_as_complex in the loss"


class _Complex(torch.Tensor):
    """A stand-in with no data, which only `ComplexNumbers` can compute with."""

    parts: tuple[torch.Tensor, torch.Tensor]


def _by_part(combine: Callable[[Any, Any], Any]) -> Callable[[Parts, Parts], Parts]:
    def formula(first: Parts, second: Parts) -> Parts:
        real = combine(first[0], second[0])
        imag = combine(*(0 if part is None else part for part in (first[1], second[1])))
        return real, imag.to(real.dtype)

    return formula


def _multiply(first: Parts, second: Parts) -> Parts:
    (a, b), (c, d) = (second, first) if first[1] is None else (first, second)
    return (a * c, b * c) if d is None else (a * c - b * d, a * d + b * c)


# A real operand has None for its second part.
_FORMULAS: dict[str, Callable[..., Parts]] = {
    **dict.fromkeys(("add", "radd"), _by_part(operator.add)),
    **dict.fromkeys(("mul", "rmul"), _multiply),
    "sub": _by_part(operator.sub),
    "rsub": _by_part(lambda first, second: second - first),
    "conj": lambda parts: (parts[0], -parts[1]),
}


class ComplexNumbers:
    """Those of one trace."""

    def __init__(self, refuse: Refuse) -> None:
        self._refuse = refuse
        self._versions: list[tuple[torch.Tensor, int]] = []

    @staticmethod
    def takes(func: Callable[..., Any], types: Any) -> bool:
        return func in _CREATORS or _Complex in types

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        own = next((leaf for leaf in flatten((args, kwargs))[0] if isinstance(leaf, _Complex)), None)
        if own is None:
            return self._join(*_CREATORS[func](*args, **kwargs))
        name = (func.__self__ if func.__name__ == "__get__" else func).__name__.removeprefix("__").removesuffix("__")
        real, imag = own.parts
        if name in _FORMULAS and not kwargs:
            return self._join(*_FORMULAS[name](*map(self._split, args)))
        if name in _BY_PART:
            reals, imags = (self._call_on_part(name, func, args, kwargs, part) for part in (0, 1))
            return self._join(reals, imags) if torch.is_tensor(reals) else tuple(map(self._join, reals, imags))
        if name in _OF_EITHER_PART:
            return func(real, *args[1:], **kwargs)
        if name == "view_as_real":
            return self._watch(torch.stack(own.parts, -1))
        answers = {"real": real, "imag": imag, "dtype": real.dtype.to_complex(), "is_complex": True}
        if name not in answers:
            self._refuse(f"{name} of a complex tensor is not supported. Compute with its .real and .imag")
        return answers[name]

    def check_unwritten(self) -> None:
        """Parts do not share memory as PyTorch's complex tensors do."""
        if any(private.version(part) != version for part, version in self._versions):
            self._refuse("writing to a real view of a complex tensor is not supported. Compute a new tensor")

    def _watch(self, part: torch.Tensor) -> torch.Tensor:
        self._versions.append((part, private.version(part)))
        return part

    def _join(self, real: torch.Tensor, imag: torch.Tensor) -> torch.Tensor:
        with private.outside_trace():
            joined = torch.empty((), dtype=torch.complex64, device="meta").as_subclass(_Complex)
        real, imag = map(self._watch, torch.broadcast_tensors(real, imag))
        joined.parts = real, imag
        return joined

    def _split(self, operand: Any) -> Parts:
        if isinstance(operand, _Complex):
            return operand.parts
        if isinstance(operand, torch.Tensor) and operand.is_complex():
            self._refuse(_STORED)
        is_number = isinstance(operand, numbers.Complex) and not isinstance(operand, numbers.Real)
        return (operand.real, operand.imag) if is_number else (operand, None)

    def _call_on_part(self, name: str, func: Any, args: Any, kwargs: dict[str, Any], part: int) -> Any:
        def take(leaf: Any) -> Any:
            if isinstance(leaf, _Complex):
                return leaf.parts[part]
            if name == "to" and isinstance(leaf, torch.dtype) and leaf.is_complex:
                return leaf.to_real()
            is_index = name in ("getitem", "index_select", "repeat_interleave")
            if isinstance(leaf, torch.dtype) or (isinstance(leaf, torch.Tensor) and not is_index):
                self._refuse(f"{name} of a complex tensor with a real one, or with a real type, is not supported")
            return leaf

        own_args, own_kwargs = map_leaves(take, (args, kwargs))
        return func(*own_args, **own_kwargs)
