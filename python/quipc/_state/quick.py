"""Sees in microseconds that places still hold the very objects that they held. Every loop here runs in native code."""

import collections
import gc
import operator
import types
from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any

from torch import nn

from quipc._state import places
from quipc._state.places import MISSING, Place, is_a
from quipc._support import private
from quipc._tensors.watch import HAS_STAMPS, EntryWatch, StampWatch

Fact = tuple[Place, Any]

_CALM_CHECKS = 16


_Watch = StampWatch if HAS_STAMPS else EntryWatch


class _Items:
    """Of dictionaries, one by one."""

    def __init__(self, items: Sequence[tuple[Any, Any, Any]]) -> None:
        self._dictionaries, self._keys, self._values = ([item[column] for item in items] for column in range(3))

    def changed(self) -> bool:
        return any(map(operator.is_not, map(dict.get, self._dictionaries, self._keys, repeat(MISSING)), self._values))


def _shows_values(dictionary: dict[Any, Any]) -> bool:
    """To the collector, which in some versions of Python finds an object's attributes only by way of the object."""
    return list(map(id, gc.get_referents(dictionary))) == list(map(id, dictionary.values()))


def _says_empty(place: Place, value: Any) -> bool:
    is_builtin = type(place.owner) in (dict, collections.OrderedDict, list, set)
    return is_builtin and place.access is places.MEASURE and place.key in (bool, len, list) and not value


def _getter(place: Place, value: Any) -> Callable[[Any, Any], Any]:
    if (
        value is not MISSING
        and place.access is places.FIELD
        and is_a(place.owner, (types.CellType, types.FunctionType))
    ):
        return getattr
    return operator.getitem if value is not MISSING and type(place.owner) is list else place.access.get


class QuickCheck:
    def __init__(self, facts: Sequence[Fact]) -> None:
        empty = {id(place.owner): place.owner for place, value in facts if _says_empty(place, value)}
        self._empty = list(empty.values())
        self._items: list[tuple[Any, Any, Any]] = []
        objects: dict[Callable[..., Any], list[tuple[Any, Any, Any]]] = collections.defaultdict(list)
        measures: dict[Callable[..., Any], list[tuple[Any, Any]]] = collections.defaultdict(list)
        # Most of a model's state is in these, and nobody renames their keys.
        of_modules = {}
        for place, value in facts:
            access, owner, key = place.access, place.owner, place.key
            if access is places.NAMESPACE and is_a(owner, nn.Module):
                of_modules[id(value)] = value
            if access is places.ITEM and id(owner) in of_modules and key in private.MODULE_TABLE_KEYS and value:
                of_modules[id(value)] = value
            if access.put is None or id(owner) in empty or is_a(owner, (tuple, frozenset)):
                continue
            if access is places.MEASURE:
                measures[key].append((owner, value))
            elif access is places.ITEM:
                self._items.append((owner, key, value))
            elif access is places.CLASS_ATTRIBUTE:  # a class shows only a proxy of its dictionary, which is slow
                self._items.append((gc.get_referents(vars(owner))[0], key, value))
            else:
                objects[_getter(place, value)].append((owner, key, value))
        self._objects: list[Any] = [(get, *zip(*group, strict=True)) for get, group in objects.items()]
        self._measures: list[Any] = [
            (function, *map(list, zip(*group, strict=True))) for function, group in measures.items()
        ]
        self._all_items = _Items(self._items)
        # The checks since a watched dictionary last changed, and the ids of those that did.
        self._calm, self._changed_last = 0, set[int]()
        if HAS_STAMPS:
            watched = list({id(dictionary): dictionary for dictionary, _, _ in self._items}.values())
        else:
            watched = list(filter(_shows_values, of_modules.values()))
        self._watch([] if self._all_items.changed() else watched)

    def _watch(self, dictionaries: list[Any]) -> None:
        """Watching them as a whole is several times faster than looking a third of their keys up."""
        self._wholes = _Watch(dictionaries)
        self._each_whole = [(dictionary, _Watch([dictionary])) for dictionary in dictionaries]
        covered = set(map(id, dictionaries))
        self._other_items = _Items([item for item in self._items if id(item[0]) not in covered])

    def _watch_again(self) -> None:
        """Leaves out those that keep changing in keys that the loss does not read, such as the loop's globals."""
        changed = {id(dictionary) for dictionary, watch in self._each_whole if watch.changed()}
        restless, self._changed_last = changed & self._changed_last if self._calm < _CALM_CHECKS else (), changed
        self._watch([dictionary for dictionary, _ in self._each_whole if id(dictionary) not in restless])
        self._calm = 0

    def passes(self) -> bool:
        self._calm += 1
        if self._wholes.changed():
            if self._all_items.changed():
                return False
            self._watch_again()
        try:
            if any(self._empty) or self._other_items.changed():
                return False
            for get, owners, keys, values in self._objects:
                if any(map(operator.is_not, map(get, owners, keys), values)):
                    return False
            for function, owners, values in self._measures:
                if list(map(function, owners)) != values:
                    return False
        except (AttributeError, LookupError, RuntimeError, ValueError):
            return False
        return True
