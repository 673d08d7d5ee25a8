"""Tells an observer, such as a progress bar, how far the slow parts of compiling are."""

import contextlib
import contextvars
from collections.abc import Callable, Collection, Iterator
from typing import TypeVar

# Takes the stage, such as "export", "compile" or "load", and how many of how many parts are done.
Observer = Callable[[str, int, int], None]
_Item = TypeVar("_Item")

_observer: contextvars.ContextVar[Observer | None] = contextvars.ContextVar("observer", default=None)


@contextlib.contextmanager
def observed(observer: Observer) -> Iterator[None]:
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


def report(stage: str, done: int, total: int) -> None:
    if observer := _observer.get():
        observer(stage, done, total)


def counted(stage: str, items: Collection[_Item]) -> Iterator[_Item]:
    for done, item in enumerate(items):
        report(stage, done, len(items))
        yield item
    if items:
        report(stage, len(items), len(items))


@contextlib.contextmanager
def during(stage: str) -> Iterator[None]:
    report(stage, 0, 1)
    yield
    report(stage, 1, 1)
