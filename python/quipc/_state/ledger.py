"""What a trace has read of the objects that were there before it, and what it has written to them.

Those objects are *known*: the anchors, which are the model, the loss function, classes and modules, and whatever was
read from a known object.
"""

import dataclasses
import types
from types import FrameType
from typing import Any, NamedTuple

from quipc._state import places
from quipc._state.numbers import holds_traced_values
from quipc._state.places import MISSING, Place, is_a, is_plain
from quipc._support import private

# Each place's first value, its name, and the frame and line that read it.
Witness = dict[Place, tuple[Any, str, tuple[FrameType, int]]]


@dataclasses.dataclass(eq=False)
class Change:
    place: Place
    name: str
    before: Any
    # The frame that made it, and its line.
    where: tuple[FrameType, int]
    after: Any = MISSING
    # Whether the trace read the place first, so that the next call would see the change.
    was_read: bool = False


class KeysBut(NamedTuple):
    """Gives a dictionary's keys, without those that the trace wrote."""

    written: frozenset[Any]

    def __call__(self, dictionary: dict[Any, Any]) -> list[Any]:
        return [key for key in dictionary if key not in self.written]


class Ledger:
    def __init__(self) -> None:
        # The frame that runs the current instruction.
        self.frame: Any = None
        self.anchors: list[Any] = []
        # Each place's first value and its name, in order.
        self.reads: dict[Place, tuple[Any, str]] = {}
        # If set, it gets every read of a known object, also of what the trace has written.
        self.witness: Witness | None = None
        self._known: dict[int, tuple[Any, str]] = {}
        # The dictionaries whose keys are attributes, and the containers whose size or keys were read.
        self._namespaces: set[int] = set()
        self._enumerated: set[int] = set()
        # What the trace may have written, what it certainly has, and the containers that it has emptied.
        self._remembered: dict[Place, Change] = {}
        self._copies: dict[int, Change] = {}
        # The lists that it has appended to before any other edit, as they were.
        self._grown: dict[int, Change] = {}
        self._overwritten: set[Place] = set()
        self._cleared: set[int] = set()

    def _meet(self, value: Any, name: str) -> None:
        """Makes the value known."""
        raise NotImplementedError

    def _anchor(self, value: Any, name: str) -> None:
        if id(value) not in self._known and not is_plain(value):
            self.anchors.append(value)
            self._meet(value, name)

    def follow(self, value: Any, name: str) -> None:
        """For an object that reaches the loss through code that is not followed."""
        self._anchor(value, name)

    def anchor_globals(self, variables: dict[str, Any]) -> None:
        self._namespaces.add(id(variables))
        self._anchor(variables, "")

    def knows(self, value: Any) -> bool:
        return id(value) in self._known

    def _is_known(self, value: Any) -> bool:
        if is_a(value, (type, types.ModuleType)) and id(value) not in self._known:
            self._anchor(value, value.__name__ if is_a(value, type) else vars(value).get("__name__", "a module"))
        return id(value) in self._known

    def _name(self, place: Place) -> str:
        owner, key = self._known[id(place.owner)][1], place.key
        if not isinstance(key, str | int):
            return owner
        if place.access is places.ELEMENT or (place.access is places.ITEM and id(place.owner) not in self._namespaces):
            return f"{owner}[{key!r}]"
        return owner if key in private.MODULE_TABLE_KEYS else f"{owner}.{key}".lstrip(".")

    def _is_written(self, place: Place, value: Any) -> bool:
        if place in self._overwritten or id(place.owner) in self._cleared:
            return True
        if place in self._remembered:
            return self._remembered[place].before is not value
        if (copy := self._copies.get(id(place.owner))) is None:
            return False
        return place.access is not places.ITEM or copy.before.get(place.key, MISSING) is not value

    def read(self, place: Place, name: str | None = None) -> Any:
        value = place.get()
        if self.witness is not None and self._is_known(place.owner):
            self.witness.setdefault(place, (value, name or self._name(place), self._where()))
        if self._is_known(place.owner) and place not in self.reads and not self._is_written(place, value):
            name = name or self._name(place)
            self.reads[place] = value, name
            if place.access is not places.MEASURE:
                if place.access is places.ITEM and place.key in private.MODULE_TABLE_KEYS:
                    self._namespaces.add(id(value))
                self._meet(value, name)
        return value

    def read_as(self, place: Place, model: Place) -> None:
        """Reads a place in the way in which one of another owner was read."""
        for marked in (self._namespaces, self._enumerated):
            if id(model.owner) in marked:
                marked.add(id(place.owner))
        self.read(place)

    def _written_keys(self, dictionary: Any) -> frozenset[Any]:
        if id(dictionary) not in self._known:
            return frozenset()
        items = (Place(places.ITEM, dictionary, key) for key in dict.keys(dictionary))
        return frozenset(place.key for place in items if self._is_written(place, place.get()))

    def write(self, place: Place, name: str | None = None, *, is_certain: bool = True) -> None:
        if not self._is_known(place.owner):
            return
        if place not in self._remembered:
            copy = self._copies.get(id(place.owner))
            if copy and place.access is not places.ITEM:
                return
            before = copy.before.get(place.key, MISSING) if copy else place.get()
            self._remembered[place] = Change(place, name or self._name(place), before, self._where())
        if is_certain:
            self._overwritten.add(place)

    def _where(self) -> tuple[FrameType, int]:
        return self.frame, self.frame.f_lineno if self.frame else 0

    def expect_edits(self, container: Any) -> None:
        if (
            id(container) in self._known
            and id(container) not in self._copies
            and not is_a(container, (tuple, frozenset))
        ):
            self._copies[id(container)] = self._grown.get(id(container)) or self._copy(container)

    def _copy(self, container: Any) -> Change:
        place = Place(places.CONTENTS, container, None)
        return Change(place, self._name(place), place.get(), self._where())

    def append_to(self, items: list[Any]) -> None:
        """The list's next state depends on its present one, but nothing else does."""
        if id(items) in self._known and id(items) not in self._copies and id(items) not in self._grown:
            self._grown[id(items)] = self._copy(items)

    def clear(self, container: Any) -> None:
        self.expect_edits(container)
        if id(container) in self._known:
            self._cleared.add(id(container))

    def changes(self) -> list[Change]:
        """All that the trace has written so far, also where that left the value as it was."""
        found = dict(self._remembered)
        for copy in (self._grown | self._copies).values():
            container = copy.place.owner
            if is_a(container, dict):
                for key in [*copy.before, *dict.keys(container)]:
                    place = Place(places.ITEM, container, key)
                    if place not in found:
                        found[place] = Change(place, self._name(place), copy.before.get(key, MISSING), copy.where)
            elif id(container) in self._cleared or not places.has_same_contents(container, copy.before):
                found[copy.place] = copy
        changes = []
        for place, change in found.items():
            after, is_whole = place.get(), place.access is places.CONTENTS
            if is_whole:
                is_changed = not places.has_same_contents(place.owner, change.before)
            else:
                is_changed = not places.is_same(change.before, after)
            was_read = place in self.reads or (is_whole and id(place.owner) in self._grown)
            if is_whole or change.before is MISSING or after is MISSING:
                was_read |= self._was_counted(place)
            if is_changed or (not was_read and (is_whole or place in self._overwritten)):
                changes.append(dataclasses.replace(change, after=after, was_read=was_read))
        return changes

    def _was_counted(self, place: Place) -> bool:
        """Whether the trace read the size or the keys of the place's container, before it wrote the place."""
        if id(place.owner) not in self._enumerated:
            return False
        measures = [read.key for read in self.reads if read.owner is place.owner and read.access is places.MEASURE]
        return any(type(measure) is not KeysBut or place.key not in measure.written for measure in measures)

    def holds_traced_values(self, value: Any) -> bool:
        return holds_traced_values(value, self._known)

    def holds_symbols(self, value: Any) -> bool:
        return holds_traced_values(value, self._known, only_symbols=True)
