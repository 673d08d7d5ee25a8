"""Records what a trace reads of the objects that were there before it, and what it writes to them.

Those objects are *known*: the anchors, which are the model, the loss function, classes and modules, and whatever was
read from a known object. The trace's own objects are looked into too, but nothing is recorded of them.
"""

import collections.abc
import dataclasses
import functools
import gc
import io
import queue
import random
import types
from collections.abc import Callable, Iterable
from types import CodeType, FrameType
from typing import Any, NamedTuple, NoReturn

import numpy
import torch
from torch import nn

from quipc import _private
from quipc._state import places
from quipc._state.numbers import Impostor, holds_traced_values, is_impostor
from quipc._state.places import MISSING, UNKNOWN, Place, is_a, is_plain, is_python_class, namespace
from quipc._state.scope import Scope, is_followed, scope_of

_GENERATORS = (random.Random, numpy.random.Generator, numpy.random.RandomState, numpy.random.BitGenerator)
_GLOBAL_GENERATORS = {
    id(random.random.__self__): "Python's random module",  # type: ignore[attr-defined]
    id(numpy.random.rand.__self__): "numpy.random",  # type: ignore[attr-defined]
}
_CACHED_FUNCTION = type(functools.cache(int))
_BOUND = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
_BINDING_NATIVELY = (types.FunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
_BINDING_NATIVELY += (staticmethod, classmethod, types.ClassMethodDescriptorType)  # type: ignore[assignment]
_FIELDS = (types.MemberDescriptorType, types.GetSetDescriptorType)
_ATTRIBUTE_HOOKS = ("__getattribute__", "__getattr__")


class Awaited(NamedTuple):
    """Stands for the result of a followed function that is about to run: one with this code, or of these names."""

    function: CodeType | tuple[str, ...]

    def matches(self, code: CodeType) -> bool:
        return code.co_name in self.function if isinstance(self.function, tuple) else code is self.function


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


class _KeysBut(NamedTuple):
    """Gives a dictionary's keys, without those that the trace wrote."""

    written: frozenset[Any]

    def __call__(self, dictionary: dict[Any, Any]) -> list[Any]:
        return [key for key in dictionary if key not in self.written]


def is_followed_function(value: Any) -> bool:
    return type(value) is types.FunctionType and is_followed(value.__globals__.get("__name__"))


def _find(classes: Iterable[type], name: str) -> Any:
    return next((vars(kind)[name] for kind in classes if name in vars(kind)), MISSING)


def _is_key(value: Any) -> bool:
    """Whether it can be looked up without running the user's code."""
    if type(value) is tuple:
        return all(map(_is_key, value))
    kind = type(value)
    return is_plain(value) or (
        value is not UNKNOWN and kind.__hash__ is object.__hash__ and kind.__eq__ is object.__eq__
    )


def _is_data_descriptor(value: Any) -> bool:
    return _find(type(value).__mro__, "__set__") is not MISSING


class Recorder:
    def __init__(
        self, model: nn.Module, loss_fn: object, real: dict[int, torch.Tensor], refuse: Callable[[str], NoReturn]
    ) -> None:
        """`real` has the model's tensors, by the ids of what stands for them in the trace."""
        self._real = real
        self.refuse = refuse
        # The frames that run the current instruction, and the whole trace.
        self.frame: Any = None
        self.outermost: FrameType | None = None
        self.anchors: list[Any] = []
        # Each place's first value and its name, in order.
        self.reads: dict[Place, tuple[Any, str]] = {}
        # The stand-ins whose identity or class was asked for.
        self.exposed_impostors: list[Any] = []
        self.indexed_by_impostors: set[int] = set()
        # If set, it gets every read of a known object, also of what the trace has written.
        self.witness: dict[Place, tuple[Any, str]] | None = None
        self._known: dict[int, tuple[Any, str]] = {}
        # The dictionaries whose keys are attributes, and the modules among their owners.
        self._namespaces: set[int] = set()
        self._modules: dict[int, nn.Module] = {}
        self._cells: dict[str, list[Any]] = collections.defaultdict(list)
        self._cached: dict[int, Any] = {}
        self._spoilt_caches: list[Any] = []
        self._escaped: set[int] = set()
        # The escaped objects that have attributes. An unknown value may be any of them.
        self._loose: list[Any] = []
        self._loose_progress: dict[tuple[str, bool], int] = {}
        # What the trace may have written, what it certainly has, and the containers that it has emptied.
        self._remembered: dict[Place, Change] = {}
        self._copies: dict[int, Change] = {}
        self._overwritten: set[Place] = set()
        self._cleared: set[int] = set()
        self._enumerated: set[int] = set()
        for path, module in model.named_modules():
            self.anchors.append(module)
            self._meet(module, path or "model", is_shallow=True)
        self._anchor(loss_fn, "loss_fn")
        for tensor in real.values():
            self._known.setdefault(id(tensor), (tensor, "a tensor of the model"))

    # Meeting objects

    def _anchor(self, value: Any, name: str) -> None:
        if id(value) not in self._known and not is_plain(value):
            self.anchors.append(value)
            self._meet(value, name)

    def anchor_globals(self, variables: dict[str, Any]) -> None:
        self._namespaces.add(id(variables))
        self._anchor(variables, "")

    def knows(self, value: Any) -> bool:
        return id(value) in self._known

    def _is_known(self, value: Any) -> bool:
        if is_a(value, (type, types.ModuleType)) and id(value) not in self._known:
            self._anchor(value, value.__name__ if is_a(value, type) else vars(value).get("__name__", "a module"))
        return id(value) in self._known

    def _meet(self, value: Any, name: str, *, is_shallow: bool = False) -> None:
        if id(value) in self._known or value is MISSING or is_plain(value):
            return
        self._known[id(value)] = value, name
        kind = type(value)
        if is_a(value, (type, types.ModuleType)) and not (self.anchors and self.anchors[-1] is value):
            self.anchors.append(value)
        if is_a(value, nn.Module):
            self._modules[id(namespace(value))] = value
            if not is_shallow and not is_followed(kind.__module__):
                self.escape(self.attribute(value, _private.CHILDREN_KEY, is_direct=True))
        elif kind is types.FunctionType:
            self._meet_function(value)
        elif is_a(value, _BOUND):
            self._field(value, "__self__")
            self._field(value, "__func__" if kind is types.MethodType else "__name__")
        elif is_a(value, (staticmethod, classmethod, property)):
            self._field(value, "fget" if is_a(value, property) else "__func__")
        elif is_a(value, functools.partial):
            function = self._field(value, "func")
            for arguments in (self._field(value, "args"), self._field(value, "keywords")):
                (self._read_contents if is_followed_function(function) else self.escape)(arguments)
        elif kind is _CACHED_FUNCTION:
            self._meet_cache(value, name)

    def _field(self, owner: Any, name: str) -> Any:
        return self.read(Place(places.FIXED_FIELD, owner, name), self._known[id(owner)][1])

    def _meet_function(self, function: Any) -> None:
        is_followed_here = is_followed_function(function)
        if is_followed_here:
            self.anchor_globals(function.__globals__)
            self._field(function, "__globals__")
            # Notebooks reload a function by giving it new code.
            is_torchs = str(function.__module__).startswith("torch.")
            for name in ("__code__", "__defaults__", "__kwdefaults__"):
                value = self.read(Place(places.FIXED_FIELD if is_torchs else places.FIELD, function, name))
                if is_a(value, (tuple, dict)):
                    self._read_contents(value)
        cells = self._field(function, "__closure__") or ()
        for index, name in enumerate(function.__code__.co_freevars):
            cell = self.read(Place(places.ELEMENT, cells, index), name)
            place = Place(places.FIELD, cell, "cell_contents")
            if is_followed_here:
                self._cells[name].append(place)
            elif callable(place.get()):  # what a decorator wraps
                self.read(place, name)

    def _meet_cache(self, cached: Any, name: str) -> None:
        function = self.attribute(cached, "__wrapped__")
        if not is_followed_function(function):
            return
        self._cached[id(function.__code__)] = cached
        for held in gc.get_referents(cached):
            if held is not namespace(cached) and not is_a(held, type):
                for result in held.values() if type(held) is dict else (held,):
                    self._anchor(result, f"{name}()")
                    self.escape(result)

    def returned(self, code: CodeType, result: Any) -> None:
        """A cache keeps what its function returns, which so outlives the trace."""
        if cached := self._cached.get(id(code)):
            if holds_traced_values(result, self._known):
                self._spoilt_caches.append(cached)
            else:
                self._anchor(result, f"{code.co_name}()")

    def original(self, value: Any) -> Any:
        """Export wraps shared modules in proxies, which have the original's attributes."""
        if id(value) in self._known or not is_a(value, nn.Module):
            return value
        return self._modules.get(id(namespace(value)), value)

    def cells(self, name: str, value: Any) -> list[Place]:
        """A frame shows only the values of its free variables. These are the known cells that fit."""
        return list({place: None for place in self._cells.get(name, ()) if place.get() is value})

    def identify(self, values: Iterable[Any]) -> None:
        """The standard library only asks so as to copy or to print a value."""
        if scope_of(self.frame.f_globals.get("__name__")) is Scope.FOLLOWED:
            self.exposed_impostors += filter(is_impostor, values)

    # Reading

    def _name(self, place: Place) -> str:
        owner, key = self._known[id(place.owner)][1], place.key
        if not isinstance(key, str | int):
            return owner
        if place.access is places.ELEMENT or (place.access is places.ITEM and id(place.owner) not in self._namespaces):
            return f"{owner}[{key!r}]"
        return owner if key in _private.MODULE_TABLE_KEYS else f"{owner}.{key}".lstrip(".")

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
            self.witness.setdefault(place, (value, name or self._name(place)))
        if self._is_known(place.owner) and place not in self.reads and not self._is_written(place, value):
            name = name or self._name(place)
            self.reads[place] = value, name
            if place.access is not places.MEASURE:
                if place.access is places.ITEM and place.key in _private.MODULE_TABLE_KEYS:
                    self._namespaces.add(id(value))
                self._meet(value, name)
        return value

    def item(self, owner: Any, key: Any) -> Any:
        """Of a dictionary."""
        if _is_key(key):
            return self.read(Place(places.ITEM, owner, key))
        self.escape(owner)
        self.escape(key)
        return UNKNOWN

    def subscript(self, owner: Any, key: Any) -> Any:
        method = _find(type(owner).__mro__, "__getitem__")
        if is_followed_function(method):
            return Awaited(("__getitem__",))
        if is_a(owner, dict) and type(method) is not types.FunctionType:
            value = self.item(owner, key)
            if value is MISSING:  # a defaultdict adds it
                self.expect_edits(owner)
            return value
        if is_a(owner, places.SEQUENCES) and type(key) is int:
            return self.read(Place(places.ELEMENT, owner, key))
        if is_a(owner, (list, tuple, numpy.ndarray)) and is_a(key, Impostor) and id(owner) in self._known:
            self.indexed_by_impostors.add(id(owner))
        self.escape(owner)
        self.escape(key)
        return UNKNOWN

    def contains(self, owner: Any, key: Any) -> None:
        if is_a(owner, dict):
            self.item(owner, key)
        else:
            self.escape(owner)
            self.escape(key)

    def measure(self, value: Any, function: Callable[[Any], object]) -> None:
        """`function` is `len` or `bool`."""
        if is_a(value, places.ARRAYS) or (is_a(value, dict) and self._written_keys(value)):
            self.escape(value)
        elif is_a(value, places.CONTAINERS) and id(value) in self._known:
            self._enumerated.add(id(value))
            self.read(Place(places.MEASURE, value, function))

    def _written_keys(self, dictionary: Any) -> frozenset[Any]:
        if id(dictionary) not in self._known:
            return frozenset()
        items = (Place(places.ITEM, dictionary, key) for key in dict.keys(dictionary))
        return frozenset(place.key for place in items if self._is_written(place, place.get()))

    def _read_contents(self, container: Any) -> list[Any]:
        if id(container) not in self._known or id(container) in self._cleared:
            return []
        self._enumerated.add(id(container))
        if is_a(container, dict):
            written = self._written_keys(container)
            keys = Place(places.MEASURE, container, _KeysBut(written) if written else list)
            self.reads.setdefault(keys, (keys.get(), self._name(keys)))
            return [self.read(Place(places.ITEM, container, key)) for key in list(dict.keys(container))]
        if is_a(container, places.SEQUENCES):
            self.read(Place(places.MEASURE, container, len))
            return [self.read(Place(places.ELEMENT, container, index)) for index in range(len(container))]
        is_array = is_a(container, places.ARRAYS)
        self.read(Place(places.MEASURE, container, places.array_bytes if is_array else frozenset))
        if is_array:
            return []
        for member in container:
            self._anchor(member, f"a member of {self._known[id(container)][1]}")
        return list(container)

    def escape(self, value: Any) -> None:
        """The value goes where it cannot be followed. All of a container may be read or written there."""
        if is_a(value, _BOUND) and not is_a(value.__self__, types.ModuleType):
            value = value.__self__
        if id(value) in self._escaped or not self._is_known(value):
            return
        self._escaped.add(id(value))
        self._refuse_to_advance(value)
        if is_a(value, places.CONTAINERS):
            for held in self._read_contents(value):
                self.escape(held)
            self.expect_edits(value)
        if not is_a(value, (torch.Tensor, types.FunctionType)) and (
            is_python_class(type(value)) or is_a(value, type) or namespace(value) is not None
        ):
            self._loose.append(value)

    def expose(self, owner: Any) -> None:
        """Any of its attributes may be read."""
        self.escape(owner)
        if self._is_known(owner):
            for kind in owner.__mro__ if is_a(owner, type) else type(owner).__mro__:
                for name, found in list(vars(kind).items()) if is_python_class(kind) and kind is not nn.Module else ():
                    if not name.startswith("__") and (type(found) is types.MemberDescriptorType or is_plain(found)):
                        self.escape(self.attribute(owner, name, is_direct=True))
            if not is_a(owner, (type, types.ModuleType)):
                self.escape(self._namespace(owner))

    def _refuse_to_advance(self, value: Any) -> None:
        name = self._known[id(value)][1]
        if is_a(value, (*_GENERATORS, torch.Generator)):
            self.refuse_draw(_GLOBAL_GENERATORS.get(id(value), f"the generator {name}"))
        method = _find(type(value).__mro__, "__next__")
        is_native_iterator = method is not MISSING and type(method) is not types.FunctionType
        if (is_native_iterator and not is_a(value, io.IOBase)) or is_a(value, queue.SimpleQueue):
            self.refuse(
                f"the loss advances the iterator {name}, which a compiled step would not do. "
                "Advance it outside loss_fn, and pass the result in a variable or as a tensor of the batch"
            )

    def refuse_draw(self, source: str) -> NoReturn:
        self.refuse(
            f"the loss draws from {source}, so every compiled step would repeat one draw. Use torch.rand and its like "
            "without a generator, or draw outside loss_fn and pass the result in a variable or as a tensor of the batch"
        )

    # Attributes

    def class_of(self, value: Any) -> Any:
        if value is UNKNOWN or is_a(value, torch.Tensor):
            return UNKNOWN
        if is_python_class(type(value)) and not is_a(value, type):
            self.read(Place(places.MEASURE, value, type))
        return type(value)

    def _namespace(self, owner: Any) -> Any:
        found = namespace(owner)
        if found is not None and self._is_known(owner):
            self._namespaces.add(id(found))
            self.read(Place(places.NAMESPACE, owner, None))
        return found

    def class_attribute(self, kind: type, name: str, after: type | None = None) -> Any:
        classes = kind.__mro__
        for holder in classes[classes.index(after) + 1 :] if after in classes else classes:
            place = Place(places.CLASS_ATTRIBUTE, holder, name)
            if (value := self.read(place) if is_python_class(holder) else place.get()) is not MISSING:
                return value
        return MISSING

    def _bind(self, found: Any, owner: Any, kind: type) -> Any:
        """`owner` is None for an attribute of the class itself."""
        if is_a(found, property):
            is_awaited = owner is not None and is_followed_function(found.fget)
            return Awaited(found.fget.__code__) if is_awaited else UNKNOWN
        if is_a(found, _BINDING_NATIVELY):
            try:
                return found.__get__(owner, kind)
            except TypeError:  # a native method that another class has borrowed
                return UNKNOWN
        if _find(type(found).__mro__, "__get__") is MISSING:
            return found
        self.escape(found)
        self.escape(owner)
        return UNKNOWN

    def inherited(self, owner: Any, name: str, after: Any) -> Any:
        """`super(after, owner).name`."""
        if owner is UNKNOWN or not is_a(after, type):
            self.escape(owner)
            return self.attribute(UNKNOWN, name)
        is_class = is_a(owner, type) and after in owner.__mro__
        kind = owner if is_class else type(owner)
        return self._bind(self.class_attribute(kind, name, after), None if is_class else owner, kind)

    def attribute(self, owner: Any, name: str, *, is_direct: bool = False) -> Any:
        """`is_direct` leaves the class's `__getattribute__` and `__getattr__` out."""
        if owner is UNKNOWN:
            for candidate in self._new_candidates(name, is_store=False):
                self._read_if_present(candidate, name)
            return UNKNOWN
        if owner is None or is_a(owner, Impostor):
            return UNKNOWN
        if is_a(owner, torch.Tensor):
            is_users = _find(type(owner).__mro__, name) is MISSING
            value = self.item(self._namespace(self._real.get(id(owner), owner)), name) if is_users else MISSING
            return UNKNOWN if value is MISSING else value
        if name == "__class__":
            return self.class_of(owner)
        kind = type(owner)
        if is_a(owner, type):
            if name == "__dict__":
                self.expose(owner)
            found = self.class_attribute(owner, name)
            return UNKNOWN if found is MISSING or name == "__dict__" else self._bind(found, None, owner)
        self.class_of(owner)
        if not is_direct and is_followed_function(_find(kind.__mro__, "__getattribute__")):
            return Awaited(_ATTRIBUTE_HOOKS)
        value = self._own_attribute(owner, name)
        if value is not MISSING:
            return value
        fallback = _find(kind.__mro__, "__getattr__")
        if is_a(owner, types.ModuleType):
            return Awaited(_ATTRIBUTE_HOOKS)
        if fallback is MISSING or is_direct:
            return MISSING
        if type(fallback) is types.FunctionType:
            return Awaited(_ATTRIBUTE_HOOKS)
        self.escape(self.item(owner, name) if is_a(owner, dict) else owner)
        return UNKNOWN

    def _own_attribute(self, owner: Any, name: str) -> Any:
        kind = type(owner)
        if name == "__dict__":
            return self._namespace(owner)
        found = _find(kind.__mro__, name)
        if is_a(found, _FIELDS) and not is_a(owner, places.ARRAYS):
            place = Place(places.FIELD, owner, name)
            # Native code may make a new object in each read.
            return self.read(place) if place.get() is place.get() or is_plain(place.get()) else UNKNOWN
        attributes = None if _is_data_descriptor(found) else self._namespace(owner)
        if attributes is not None and (value := self.item(attributes, name)) is not MISSING:
            return value
        found = self.class_attribute(kind, name)
        return MISSING if found is MISSING else self._bind(found, owner, kind)

    def _new_candidates(self, name: str, *, is_store: bool) -> list[Any]:
        start, self._loose_progress[name, is_store] = self._loose_progress.get((name, is_store), 0), len(self._loose)
        return self._loose[start:]

    def _read_if_present(self, owner: Any, name: str) -> None:
        kind = owner if is_a(owner, type) else type(owner)
        found, is_own = _find(kind.__mro__, name), name in (namespace(owner) or ())
        if name == "__dict__":
            self.expose(owner)
        elif not is_own and is_a(found, (*_BINDING_NATIVELY, property)):
            self.class_attribute(kind, name)
        elif is_own or found is not MISSING:
            self.escape(self.attribute(owner, name, is_direct=True))

    # Writing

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
            place = Place(places.CONTENTS, container, None)
            self._copies[id(container)] = Change(place, self._name(place), place.get(), self._where())

    def clear(self, container: Any) -> None:
        self.expect_edits(container)
        if id(container) in self._known:
            self._cleared.add(id(container))

    def store_item(self, owner: Any, key: Any) -> None:
        if is_a(owner, dict):
            if _is_key(key):
                is_native = type(_find(type(owner).__mro__, "__setitem__")) is not types.FunctionType
                self.write(Place(places.ITEM, owner, key), is_certain=is_native)
            else:
                self.expect_edits(owner)
        elif is_a(owner, list) and type(key) is int and 0 <= key < len(owner):
            self.write(Place(places.ELEMENT, owner, key))
        else:
            self.escape(owner)

    def store_attribute(self, owner: Any, name: str, *, is_direct: bool = False, is_certain: bool = True) -> None:
        if owner is UNKNOWN:
            for candidate in self._new_candidates(name, is_store=True):
                self.store_attribute(candidate, name, is_certain=False)
        elif is_a(owner, type):
            if is_python_class(owner):
                self.write(Place(places.CLASS_ATTRIBUTE, owner, name), is_certain=is_certain)
        elif self._is_known(owner):
            found, setter = (_find(type(owner).__mro__, key) for key in (name, "__setattr__"))
            is_native = type(setter) is not types.FunctionType
            if is_a(owner, dict) and is_native and setter is not object.__setattr__:
                self.write(Place(places.ITEM, owner, name), is_certain=False)
            if is_a(found, _FIELDS) and not is_a(owner, torch.Tensor):
                self.write(Place(places.FIELD, owner, name), is_certain=is_certain and (is_direct or is_native))
            elif not _is_data_descriptor(found) and (attributes := self._namespace(owner)) is not None:
                self.write(Place(places.ITEM, attributes, name), is_certain=is_certain and (is_direct or is_native))

    def changes(self) -> list[Change]:
        """All that the trace has written so far, also where that left the value as it was."""
        found = dict(self._remembered)
        for copy in self._copies.values():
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
            was_read = place in self.reads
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
        return any(type(measure) is not _KeysBut or place.key not in measure.written for measure in measures)

    def holds_traced_values(self, value: Any) -> bool:
        return holds_traced_values(value, self._known)

    def clear_spoilt_caches(self) -> None:
        for cached in self._spoilt_caches:
            cached.cache_clear()
