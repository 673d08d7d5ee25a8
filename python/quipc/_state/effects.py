"""What a loss stores for the code around it, and does not read in its next call."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

from quipc._errors import Error
from quipc._state.places import CONTENTS, Place, has_same_contents, is_same


class _NotKeptError(Error, AttributeError):
    """So that `hasattr` only says no."""


class NotKept:
    """Takes the place of a tensor that only existed inside a step, where the old value would pass for the new."""

    def __init__(self, name: str) -> None:
        self.__name = name

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise _NotKeptError(
            f"the loss assigns {self.__name}, but a compiled step does not keep that value. Return it as a metric, "
            "write it into a buffer with copy_(), or call the model yourself before reading it"
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    def __repr__(self) -> str:
        return f"<{self.__name}, which a compiled step does not keep>"

    @classmethod
    def __torch_function__(cls, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        pending = [*args, *(kwargs or {}).values()]
        while not isinstance(value := pending.pop(), cls):
            pending += value if isinstance(value, list | tuple) else []
        value._refuse()


for _name in "add sub mul truediv floordiv mod pow matmul and or".split():  # noqa: SIM905
    setattr(NotKept, f"__{_name}__", NotKept._refuse)
    setattr(NotKept, f"__r{_name}__", NotKept._refuse)
for _name in "lt le gt ge eq ne neg abs bool int float index round len iter getitem call format array".split():  # noqa: SIM905
    setattr(NotKept, f"__{_name}__", NotKept._refuse)


class _Fresh(NamedTuple):
    """A container that each call makes anew."""

    kind: type
    items: list[Any]


def _build(template: Any) -> Any:
    return template.kind(map(_build, template.items)) if type(template) is _Fresh else template


class Effect(NamedTuple):
    place: Place
    template: Any

    def apply(self) -> None:
        self.place.put(_build(self.template))


class Write(NamedTuple):
    place: Place
    before: Any
    after: Any

    def is_undone(self) -> bool:
        if self.place.access is CONTENTS:
            return has_same_contents(self.place.owner, self.before)
        return is_same(self.before, self.place.get())


class SetUp:
    """What the loss writes only in its first call, and reads in later ones. The first step writes it too."""

    def __init__(self) -> None:
        self.writes: list[Write] = []

    def add(self, writes: list[Write]) -> None:
        """Only inside `done`."""
        self.writes += writes
        for write in writes:
            write.place.put(write.after)

    def _redo(self) -> None:
        writes, self.writes = self.writes, []
        if all(write.is_undone() for write in writes):  # or the user has called the loss, or has changed these
            self.add(writes)

    @contextlib.contextmanager
    def done(self) -> Iterator[None]:
        """For a while. What is added meanwhile is kept only if nothing is raised."""
        self._redo()
        kept = list(self.writes)
        try:
            yield
            kept = self.writes
        finally:
            for write in reversed(self.writes):
                write.place.put(write.before)
            self.writes = kept

    def do(self) -> None:
        self._redo()
        self.writes = []


def template_of(value: Any, name: str, is_known: Callable[[Any], bool], is_traced: Callable[[Any], bool]) -> Any:
    if is_known(value) and not is_traced(value):
        return value
    if type(value) in (list, tuple, set, dict):
        items = value.items() if type(value) is dict else value
        return _Fresh(type(value), [template_of(item, name, is_known, is_traced) for item in items])
    return NotKept(name) if is_traced(value) else value
