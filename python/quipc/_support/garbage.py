"""Keeps the cyclic garbage collector away from work that makes many lasting objects."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    """The collector would take a fifth of an export's time, and half of the time of quipc's own imports."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
