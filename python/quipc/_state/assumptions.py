"""What some graphs assume of Python's state, and whether that still holds.

Two checks answer. The quick one sees that every place holds the very object that it held. The thorough one walks from
the anchors along all reads, and accepts another object where all that was read of it is the same.
"""

import collections
import dataclasses
import functools
import operator
import types
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import torch

from quipc._state import places
from quipc._state.effects import Effect, SetUp
from quipc._state.number_ops import call_torch
from quipc._state.numbers import Impostor, Tape, can_replace
from quipc._state.places import MISSING, Place, is_a, is_number, is_plain, is_python_class, is_same
from quipc._state.quick import QuickCheck
from quipc._state.scope import is_followed
from quipc._tensors.model import which_require_grad

# All that a trace can learn of these is recorded.
_TRANSPARENT = {
    *places.CONTAINERS,
    *(object, collections.OrderedDict, collections.defaultdict, types.SimpleNamespace),
    *(types.CellType, types.MethodType, functools.partial, staticmethod, classmethod, torch.Size),
}
# After so many checks without a change, places that had been changing go back to the quick check.
_QUIET_CHECKS = 16


@dataclasses.dataclass(slots=True, eq=False)
class _Read:
    place: Place
    value: Any
    name: str
    # Its index on the tape, if it is a number that may vary.
    variable: int | None = None
    is_volatile: bool = False


class Site(NamedTuple):
    """A place that holds a number. One in a tuple is written by way of the place that holds the tuple."""

    place: Place
    name: str
    parent: "Site | None" = None

    def is_writable(self) -> bool:
        if is_a(self.place.owner, tuple):
            return self.parent is not None and self.parent.is_writable()
        return self.place.access in (places.ITEM, places.CLASS_ATTRIBUTE, places.ELEMENT, places.FIELD)


def _stands_for(old: Any, new: Any) -> bool:
    if is_a(old, torch.Tensor):
        facts = operator.attrgetter("shape", "dtype", "is_leaf", "layout")
        return is_a(new, torch.Tensor) and facts(old) == facts(new)
    if type(new) is not type(old):
        return False
    if type(old) is types.FunctionType:
        return old.__code__ is new.__code__ and is_followed(old.__globals__.get("__name__"))
    return all(
        kind in _TRANSPARENT
        or (is_python_class(kind) and (is_followed(kind.__module__) or kind.__module__ in ("abc", "typing")))
        for kind in type(old).__mro__
    )


def _is_object(read: _Read) -> bool:
    return read.place.access is not places.MEASURE and read.value is not MISSING and not is_plain(read.value)


class Comparison:
    """Of the reads with what their places hold now."""

    def __init__(self, fixed: set[int]) -> None:
        # The objects that no other may stand for.
        self._fixed = fixed
        # What stands for each of the others, and the site where it was found.
        self.moved: dict[int, Any] = {}
        self._sites: dict[int, Site] = {}
        self.updates: list[tuple[_Read, Place, Any]] = []
        self.variables: dict[int, Any] = {}
        self.variable_sites: dict[int, Site] = {}
        self.changed_numbers: list[Site] = []
        # The names of all else that differs.
        self.differences: list[str] = []

    def _site(self, read: _Read, place: Place) -> Site:
        return Site(place, read.name, self._sites.get(id(place.owner)) if is_a(place.owner, tuple) else None)

    def visit(self, read: _Read) -> bool:
        """Returns whether it has reached an object for the first time."""
        old, place = read.value, read.place.on(self.moved.get(id(read.place.owner), read.place.owner))
        now, is_first = place.get(), False
        if read.variable is not None:
            if can_replace(old, now):
                self.variables[read.variable], self.variable_sites[read.variable] = now, self._site(read, place)
                now = old
            else:
                self._note_difference(read, place, now)
        elif place.access is places.MEASURE:
            if places.are_equal(old, now):
                now = old
            elif place.key is places.table_bytes and id(place.owner) in self._sites:
                self.changed_numbers.append(self._sites[id(place.owner)])
            else:
                self.differences.append(read.name)
        elif not _is_object(read):
            if not is_same(old, now):
                self._note_difference(read, place, now)
        elif id(old) in self._fixed or id(old) in self.moved:
            if now is not self.moved.get(id(old), old):
                self.differences.append(read.name)
        elif id(now) not in self._sites and (now is old or (id(now) not in self._fixed and _stands_for(old, now))):
            self.moved[id(old)], self._sites[id(now)], is_first = now, self._site(read, place), True
        else:
            self.differences.append(read.name)
        if now is not old or place is not read.place:
            self.updates.append((read, place, now))
        return is_first

    def _note_difference(self, read: _Read, place: Place, now: Any) -> None:
        if is_number(read.value) and is_number(now):
            self.changed_numbers.append(self._site(read, place))
        else:
            self.differences.append(read.name)

    def is_same(self) -> bool:
        return not self.differences and not self.changed_numbers


class Assumptions:
    def __init__(self, sites: Iterable[Site] = ()) -> None:
        """`sites` hold the numbers that are to vary."""
        self.tape = Tape(call_torch)
        writable = {site.place: site for site in sites if site.is_writable()}
        # By index on the tape.
        self.sites = {self.tape.variable(site.place.get()): site for site in writable.values()}
        # The globals in which `float`, `int` and the functions of `math` must take stand-ins.
        self.converters: list[dict[str, Any]] = []
        # The reads are of the state after this.
        self.set_up = SetUp()
        self.fixed_places: set[Place] = set()
        # By the sizes of the batch.
        self.effects: dict[Hashable, dict[Place, Effect]] = {}
        # The tensors outside the model that the graphs read, by name.
        self.captured: dict[str, torch.Tensor] = {}
        self._captured_flags: list[bool] = []
        self._anchors: dict[int, Any] = {}
        self._reads: list[_Read] = []
        self._index()

    def capture(self, tensors: dict[str, torch.Tensor]) -> None:
        self.captured = tensors
        self._captured_flags = which_require_grad(self.captured.values())

    def stop_varying(self, indices: Iterable[int]) -> None:
        """For the traces to come, which will hold only for the present values."""
        for index in self.sites.keys() & indices:
            self.fixed_places.add(self.sites.pop(index).place)

    def add(self, anchors: Iterable[Any], recorded: dict[Place, tuple[Any, str]]) -> set[int]:
        """Takes up a trace's reads once it is over. Returns the ids of the objects that they reach.

        What the tracer had patched is back by then, so each place is assumed to hold what it holds now.
        """
        by_owner = collections.defaultdict(list)
        for place, (value, name) in recorded.items():
            by_owner[id(place.owner)].append((place, value, name))
        known = {(read.place, read.variable): read for read in self._reads}
        anchors = list(anchors)
        self._anchors |= {id(anchor): anchor for anchor in anchors}
        pending, reached = [(anchor, anchor) for anchor in anchors], set(map(id, anchors))
        for traced_owner, owner in pending:
            for traced_place, traced, name in by_owner.pop(id(traced_owner), ()):
                place = traced_place.on(owner)
                variable = traced.index if is_a(traced, Impostor) else None
                read = known.setdefault(
                    (place, variable), _Read(place, place.get(), name, variable, variable is not None)
                )
                if variable is None and _is_object(read):
                    reached.add(id(read.value))
                    # A tuple of stand-ins has taken the place of one of numbers.
                    is_copy = is_a(traced, tuple) and type(traced) is type(read.value) and id(traced) in by_owner
                    pending.append((traced if is_copy else read.value, read.value))
        self._reads = list(known.values())
        self._index()
        return reached

    def accept_changes(self) -> None:
        """For what quipc itself has done to the model since the trace."""
        with self.set_up.done():
            for read in self._reads:
                read.value = read.place.get()
            self._index()

    def _index(self) -> None:
        steady = [read for read in self._reads if not read.is_volatile]
        self._quick = QuickCheck([(read.place, read.value) for read in steady])
        self._volatile = [read for read in self._reads if read.is_volatile]
        self._steady = {*self._anchors, *(id(read.place.owner) for read in steady)}
        self._steady.update(id(read.value) for read in steady if _is_object(read))
        self._quiet_checks = 0

    def compare(self) -> Comparison:
        """The thorough check."""
        with self.set_up.done():
            return self._compare()

    def _compare(self) -> Comparison:
        by_owner = collections.defaultdict(list)
        for read in self._reads:
            by_owner[id(read.place.owner)].append(read)
        comparison, pending, order = Comparison(set(self._anchors)), list(self._anchors.values()), []
        for owner in pending:
            for read in by_owner.pop(id(owner), ()):
                order.append(read)
                if comparison.visit(read):
                    pending.append(read.value)
        if comparison.is_same():
            self._reads = order  # an object now comes before what was read of it
        return comparison

    def hold(self) -> bool:
        """Also brings the tape's input, the effects and the captured tensors up to date."""
        if self.set_up.writes:
            with self.set_up.done():
                return self._hold()
        return self._hold()

    def _hold(self) -> bool:
        return self._reads_hold() and (
            not self.captured or which_require_grad(self.captured.values()) == self._captured_flags
        )

    def _reads_hold(self) -> bool:
        if self._quick.passes():
            if not self._volatile:
                return True
            comparison = Comparison(self._steady)
            for read in self._volatile:
                comparison.visit(read)
            if comparison.is_same():
                return self._take_up(comparison)
        comparison = self._compare()
        return comparison.is_same() and self._take_up(comparison)

    def _take_up(self, comparison: Comparison) -> bool:
        for index, value in comparison.variables.items():
            self.tape.values[index] = value
        self.sites |= {index: site for index, site in comparison.variable_sites.items() if index in self.sites}
        if comparison.updates:
            self._move(comparison)
        else:
            self._quiet_checks += 1
            if self._quiet_checks == _QUIET_CHECKS:
                for read in self._volatile:
                    read.is_volatile = read.variable is not None
                self._index()
                self._quiet_checks = _QUIET_CHECKS
        return self.tape.run()

    def _move(self, comparison: Comparison) -> None:
        moved, is_new = comparison.moved, False
        self.captured = {name: moved.get(id(tensor), tensor) for name, tensor in self.captured.items()}
        for sizes, own in self.effects.items():
            effects = [
                effect._replace(place=place.on(moved.get(id(place.owner), place.owner)))
                for place, effect in own.items()
            ]
            self.effects[sizes] = {effect.place: effect for effect in effects}
        for read, place, value in comparison.updates:
            is_new |= not read.is_volatile
            read.place, read.value, read.is_volatile = place, value, True
        self._quiet_checks = 0
        if is_new:
            self._index()

    def share_effects(self, traced: Hashable, sizes: Hashable) -> None:
        """The trace for the first sizes holds for the second too."""
        if traced in self.effects:
            self.effects[sizes] = self.effects[traced]

    def apply_effects(self, sizes: Hashable) -> None:
        if self.set_up.writes:
            self.set_up.do()
        if self.effects:
            for effect in self.effects.get(sizes, {}).values():
                effect.apply()
