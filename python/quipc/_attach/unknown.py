"""Stands in a trace for what only a real call knows, such as the result of `item()`."""

import contextvars
from collections.abc import Iterator
from typing import Any, NoReturn, Protocol

import torch


class Listener(Protocol):
    def note_use(self, origin: str, operands: object) -> None:
        """Python computes with a value from this origin, and with these."""

    def guess(self, origin: str) -> bool:
        """Python has asked for the value itself, and gets any. A branch gets this."""

    def refuse_dependence(self, origin: str) -> NoReturn: ...


listener: contextvars.ContextVar[Listener] = contextvars.ContextVar("listener")


class Unknown:
    """Whatever is computed from it is unknown too."""

    def __init__(self, origin: str) -> None:
        self.__origin = origin

    def __repr__(self) -> str:
        return self.__origin

    def __format__(self, specification: str) -> str:
        return "?"

    def __call__(self, *args: Any, **kwargs: Any) -> "Unknown":
        listener.get().note_use(self.__origin, (args, kwargs))
        return Unknown(self.__origin) if type(self) is not Unknown else self

    def __getattr__(self, name: str) -> "Unknown":
        if name.startswith("_") or not listener.get(None):
            raise AttributeError(name)
        return self()

    def __bool__(self) -> bool:
        return listener.get().guess(self.__origin)

    def __float__(self) -> float:
        return float(self.__index__())

    def __index__(self) -> int:
        bool(self)
        return 1

    def __iter__(self) -> Iterator["Unknown"]:
        bool(self)
        return iter([self])

    __len__ = __index__

    @classmethod
    def __torch_function__(cls, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        listener.get().refuse_dependence(repr(find_unknown([*args, *(kwargs or {}).values()])))


for _name in "add sub mul truediv floordiv mod pow matmul and or xor".split():  # noqa: SIM905
    setattr(Unknown, f"__{_name}__", Unknown.__call__)
    setattr(Unknown, f"__r{_name}__", Unknown.__call__)
for _name in "lt le gt ge eq ne neg abs invert round getitem setitem array_ufunc array_function".split():  # noqa: SIM905
    setattr(Unknown, f"__{_name}__", Unknown.__call__)


class Selection(Unknown):
    """`values[mask]`, whose size is unknown while its sum and mean are not."""

    def __init__(self, origin: str, values: torch.Tensor, mask: torch.Tensor) -> None:
        super().__init__(origin)
        self._values, self._mask = values, mask

    def sum(self, *args: Any, **kwargs: Any) -> torch.Tensor | Unknown:
        return self(args, kwargs) if args or kwargs else self._values.masked_fill(~self._mask, 0).sum()

    def mean(self, *args: Any, **kwargs: Any) -> torch.Tensor | Unknown:
        total = self.sum(*args, **kwargs)
        return total if isinstance(total, Unknown) else total / self._mask.sum()


def find_unknown(operands: Any) -> Unknown | None:
    """In nested sequences."""
    if isinstance(operands, tuple | list):
        return next((found for item in operands if (found := find_unknown(item)) is not None), None)
    return operands if isinstance(operands, Unknown) else None
