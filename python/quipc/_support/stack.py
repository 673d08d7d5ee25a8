"""Spares deep Python code a system call for each of thousands of function calls."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Just over a power of two, which CPython rounds a chunk's size up to. Pages that no frame reaches cost nothing.
_SLOTS = 2**16


def on_roomy_stack(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """CPython maps a new 16 KiB chunk for a call that crosses the end of its frame stack, and unmaps it on return.

    One trace does that 36,000 times, for a fifth of its time or more. A huge frame leaves room for all below it.
    """

    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return function(*args, **kwargs)

    call.__code__ = call.__code__.replace(co_stacksize=_SLOTS)
    return functools.wraps(function)(call)
