"""Works out which places an operation on objects reads or writes, without running any of the user's code.

The trace's own objects are looked into too, but nothing is recorded of them.
"""

import collections.abc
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

from quipc._state import places
from quipc._state.ledger import KeysBut, Ledger
from quipc._state.numbers import Impostor, holds_traced_values, is_impostor
from quipc._state.places import MISSING, UNKNOWN, Place, is_a, is_plain, is_python_class, namespace
from quipc._state.scope import Scope, is_followed, scope_of
from quipc._support import private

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


def is_followed_function(value: Any) -> bool:
    return type(value) is types.FunctionType and is_followed(value.__globals__.get("__name__"))


def _find(classes: Iterable[type], name: str) -> Any:
    return next((vars(kind)[name] for kind in classes if name in vars(kind)), MISSING)


def _is_key(value: Any) -> bool:
    """Whether it can be looked up without running the user's code."""
    if type(value) is tuple:
        return all(map(_is_key, value))
    kind: Any = type(value)
    return is_plain(value) or (
        value is not UNKNOWN and kind.__hash__ is object.__hash__ and kind.__eq__ is object.__eq__
    )


def _is_data_descriptor(value: Any) -> bool:
    return _find(type(value).__mro__, "__set__") is not MISSING


class Recorder(Ledger):
    def __init__(
        self, model: nn.Module, loss_fn: object, real: dict[int, torch.Tensor], refuse: Callable[[str], NoReturn]
    ) -> None:
        """`real` has the model's tensors, by the ids of what stands for them in the trace."""
        self._real = real
        super().__init__()
        self.refuse = refuse
        # The frame that runs the whole trace.
        self.outermost: FrameType | None = None
        # The stand-ins for numbers whose identity or class was asked for, and the sequences that one has indexed.
        self.exposed_impostors: list[Any] = []
        self.indexed_by_impostors: set[int] = set()
        # Whether `type` may have told a symbol for a size from a number.
        self.may_know_symbols = False
        # The known objects whose attributes were looked up, and whatever was asked for its address, in order.
        self.looked_into: list[Any] = []
        self.addressed: list[Any] = []
        # By the ids of their attributes' dictionaries.
        self._modules: dict[int, nn.Module] = {}
        self._cells: dict[str, list[Place]] = collections.defaultdict(list)
        # The caches of functools, by the ids of their functions' code.
        self._cached: dict[int, Any] = {}
        self._spoilt_caches: list[Any] = []
        self._escaped: set[int] = set()
        self._walked: set[int] = set()
        # The escaped objects that have attributes. An unknown value may be any of them.
        self._loose: list[Any] = []
        self._loose_progress: dict[tuple[str, bool], int] = {}
        for path, module in model.named_modules():
            self.anchors.append(module)
            self._meet(module, path or "model", is_shallow=True)
        self._anchor(loss_fn, "loss_fn")
        for tensor in real.values():
            self._known.setdefault(id(tensor), (tensor, "a tensor of the model"))

    # Meeting objects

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
                self.escape(self.attribute(value, private.CHILDREN_KEY, is_direct=True))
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

    def real(self, tensor: torch.Tensor) -> torch.Tensor:
        """The model's tensor, if this stands for one."""
        return self._real.get(id(tensor), tensor)

    def cells(self, name: str, value: Any) -> list[Place]:
        """A frame shows only the values of its free variables. These are the known cells that fit."""
        return list({place: None for place in self._cells.get(name, ()) if place.get() is value})

    def identify(self, values: Iterable[Any]) -> None:
        """The standard library only asks so as to copy or to print a value."""
        if scope_of(self.frame.f_globals.get("__name__")) is Scope.FOLLOWED:
            self.exposed_impostors += filter(is_impostor, values)

    # Reading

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
        if type(owner) is numpy.ndarray and owner.ndim == 1 and type(key) is int:
            self.read(Place(places.MEASURE, owner, places.table_bytes))
            return UNKNOWN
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

    def _read_contents(self, container: Any) -> list[Any]:
        if id(container) not in self._known or id(container) in self._cleared:
            return []
        self._enumerated.add(id(container))
        if is_a(container, dict):
            written = self._written_keys(container)
            keys = Place(places.MEASURE, container, KeysBut(written) if written else list)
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

    def walk(self, frame: FrameType) -> bool:
        """Records at once what `named_modules` does with one module. Returns False if it must be followed instead.

        Libraries walk a model a dozen times in one loss, and each module that is yielded resumes all its parents.
        """
        variables = frame.f_locals
        if self.witness is not None or self.knows(variables["memo"]):
            return False
        module = self.original(variables["self"])
        if id(module) in self._walked:
            self.looked_into.append(module)
            return True
        self.frame = frame
        self.escape(module)
        self.escape(children := self.attribute(module, private.CHILDREN_KEY))
        for child in dict.values(children) if is_a(children, dict) else ():
            self.attribute(child, frame.f_code.co_name)
        if self.knows(module):
            self._walked.add(id(module))
        return True

    def expose(self, owner: Any) -> None:
        """Any of its attributes may be read."""
        self.escape(owner)
        if owner is UNKNOWN:
            for candidate in self._new_candidates("__dict__", is_store=False):
                self.expose(candidate)
        elif self._is_known(owner):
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

    def note_type_of(self, value: Any) -> None:
        """Libraries ask for many types that are not known here, but not for those of sizes."""
        is_own = self.frame is not None and "-packages" not in self.frame.f_code.co_filename
        is_own = is_own and scope_of(self.frame and self.frame.f_globals.get("__name__")) is Scope.FOLLOWED
        self.may_know_symbols |= is_a(value, (torch.SymInt, torch.SymFloat)) or (value is UNKNOWN and is_own)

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
            self.looked_into.append(owner)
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
            value = self.item(self._namespace(self.real(owner)), name) if is_users else MISSING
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

    def clear_spoilt_caches(self) -> None:
        for cached in self._spoilt_caches:
            cached.cache_clear()
