"""Tells whether code that has run on some objects would do the same on others, and records what it would read there."""

import collections
import functools
import itertools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from quipc._state import places
from quipc._state.places import Place, is_a, is_plain, is_same
from quipc._state.recorder import Recorder
from quipc._support import private
from quipc._tensors.trees import flatten

_SEQUENCES, _DICTIONARIES, _SETS = (tuple, list, torch.Size), (dict, collections.OrderedDict), (set, frozenset)


def _describe(tensor: torch.Tensor) -> tuple[object, ...]:
    numbers: list[Any] = [*tensor.shape, *tensor.stride(), tensor.storage_offset()]
    sizes = (size.node.expr if isinstance(size, torch.SymInt) else size for size in numbers)
    return type(tensor), tensor.dtype, tensor.device, tensor.requires_grad, *sizes


def _objects_in(value: Any) -> Iterator[Any]:
    if is_a(value, weakref.ref):
        yield value()
    elif is_a(value, (tuple, frozenset)):
        yield from itertools.chain.from_iterable(map(_objects_in, value))
    elif not is_plain(value):
        yield value


class ReadIndex:
    """A recorder's reads so far, by the objects that they concern."""

    def __init__(self, recorder: Recorder, model: nn.Module) -> None:
        self.recorder, self._count = recorder, 0
        self._children = {id(vars(module)[private.CHILDREN_KEY]) for module in model.modules()}
        # Both by id: an object's places with their order, and the owners of the places that hold it or are named by it.
        self.places: dict[int, list[tuple[int, Place]]] = collections.defaultdict(list)
        self.holders: dict[int, list[Any]] = collections.defaultdict(list)

    def catch_up(self) -> None:
        for place, (value, _) in itertools.islice(self.recorder.reads.items(), self._count, None):
            self._count += 1
            self.places[id(place.owner)].append((self._count, place))
            if id(place.owner) not in self._children:
                for held in _objects_in((place.key, value)):
                    self.holders[id(held)].append(place.owner)


class Likeness:
    """Pairs all that code could reach from one object with what it could from another."""

    def __init__(self, index: ReadIndex) -> None:
        self._index, self._recorder = index, index.recorder
        self._pairs: list[tuple[Any, Any]] = []
        # By id, in both directions.
        self.partners: dict[int, int] = {}
        self._owners: dict[int, int] = {}
        self._reads: list[tuple[int, Place, Place]] = []

    def holds(self, old: Any, new: Any) -> bool:
        kind = type(old)
        if kind is not type(new) or is_plain(old):
            return is_same(old, new)
        is_tensor = is_a(old, torch.Tensor) and private.is_fake(old)
        if not (is_tensor or kind in (*_SEQUENCES, *_DICTIONARIES, *_SETS, functools.partial) or is_a(old, nn.Module)):
            return old is new
        if not is_a(old, tuple) and (id(old) in self.partners or id(new) in self._owners):
            return self.partners.get(id(old)) == id(new)
        self._pair(old, new)
        if is_tensor:
            self._pair(self._recorder.real(old), self._recorder.real(new))
            return _describe(old) == _describe(new) and self.holds(*map(private.attributes_of_fake, (old, new)))
        if kind in _SEQUENCES:
            return len(old) == len(new) and all(map(self.holds, old, new))
        if kind in _DICTIONARIES:
            return list(old) == list(new) and all(map(self.holds, old.values(), new.values()))
        if kind in _SETS:
            return bool(old == new)
        if kind is functools.partial:
            return self.holds((old.func, old.args, old.keywords), (new.func, new.args, new.keywords))
        old, new = vars(old), vars(new)
        self._pair(old, new)
        return old.keys() == new.keys() and all(self._holds_for_attribute(old, new, name) for name in old)

    def _pair(self, old: Any, new: Any) -> None:
        self.partners[id(old)], self._owners[id(new)] = id(new), id(old)
        self._pairs.append((old, new))

    def _holds_for_attribute(self, old: dict[str, Any], new: dict[str, Any], name: str) -> bool:
        """Layers know their index and their name, which the loss seldom reads."""
        values = old[name], new[name]
        if self.holds(*values):
            return True
        return Place(places.ITEM, old, name) not in self._recorder.reads and all(map(is_plain, flatten(values)[0]))

    def holds_for_reads(self, written: Iterable[Place]) -> bool:
        """Whether each read of the old objects would give the like on the new, and nothing can tell the two apart."""
        index = self._index
        index.catch_up()
        for old, new in self._pairs:  # which grows meanwhile
            for order, place in index.places.get(id(old), ()) if old is not new else ():
                twin = place.on(new)
                compare = places.are_equal if place.access is places.MEASURE else self.holds
                if not compare(place.get(), twin.get()):
                    return False
                self._reads.append((order, place, twin))
        twins = {id(old): new for old, new in self._pairs if old is not new}
        distinct = (
            own for old, new in self._pairs if old is not new and not is_a(old, torch.Tensor) for own in (old, new)
        )
        holders = (id(holder) for own in distinct for holder in index.holders.get(id(own), ()))
        # What the loss has written it reads without a record, so the twin must not need one either.
        written = set(written)
        return all(holder in twins or self._owners.get(holder) in twins for holder in holders) and all(
            place.on(twins[id(place.owner)]) in written for place in written if id(place.owner) in twins
        )

    def record_reads(self) -> None:
        """After `holds_for_reads`. The order makes each object known before it is read."""
        for _, place, twin in sorted(self._reads, key=lambda read: read[0]):
            self._recorder.read_as(twin, place)
