"""What quipc raises and warns."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import Any


class Error(Exception):
    """The base of every error that quipc raises."""


class CompileError(Error):
    """The model, loss function, optimizer or options cannot be compiled."""


class MemoryBudgetError(CompileError):
    """The step does not fit in its memory budget. `least_bytes` is the least budget that would do."""

    def __init__(self, message: str, least_bytes: int) -> None:
        super().__init__(message)
        self.least_bytes = least_bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.least_bytes)


class InputError(Error):
    """A batch does not fit the compiled step, or holds an index that is out of range."""


class VerificationError(Error):
    """The compiled loss or a gradient differs from eager PyTorch's."""


class Restructured(Error):
    """The trainer's memory no longer fits the model or the optimizer. The trainer catches this, and starts anew."""


class CompileWarning(UserWarning):
    """Relays a warning that the compiler or one of its tools printed."""


def unsupported_torch(version: str, reason: str) -> CompileError:
    return CompileError(f"torch {version} is not supported: {reason}. Install an earlier torch or a later quipc")


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def warn(message: str) -> None:
    """Attributes the warning to the code that called quipc."""
    frame, level = sys._getframe(), 1
    while frame.f_back and package_of(frame) in ("quipc", "torch", "contextlib"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, CompileWarning, stacklevel=level)


@contextlib.contextmanager
def explained(action: str, kind: type[Error] = Error) -> Iterator[None]:
    """transformers, PEFT, datasets, tokenizers and safetensors share no base class of errors."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise kind(f"cannot {action}: {error}") from error
