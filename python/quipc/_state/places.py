"""Where Python keeps a value, and how to read and write it there without running the user's code."""

import array
import collections
import contextlib
import enum
import numbers
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy
import torch


class _Mark:
    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return self._name


# What a place holds that holds nothing, and a value that the recorder could not see.
MISSING: Any = _Mark("MISSING")
UNKNOWN: Any = _Mark("UNKNOWN")

SEQUENCES = (list, tuple, collections.deque)
ARRAYS = (numpy.ndarray, bytearray, array.array)
CONTAINERS = (dict, set, frozenset, *SEQUENCES, *ARRAYS)
_PLAIN = (type(None), int, float, complex, str, bytes, range, enum.Enum, numpy.generic, torch.dtype, torch.device)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def is_a(value: object, kinds: type | tuple[type, ...]) -> bool:
    """Unlike `isinstance`, it does not ask the value, which could run code or lie."""
    return issubclass(type(value), kinds)


def is_plain(value: object) -> bool:
    """Whether it cannot change, and any equal value would do as well."""
    return is_a(value, _PLAIN)


def is_number(value: object) -> bool:
    return is_a(value, (int, float, numpy.number)) and is_a(value, numbers.Real) and not is_a(value, (bool, enum.Enum))


def is_same(old: Any, new: Any) -> bool:
    if old is new:
        return True
    return type(old) is type(new) and is_plain(old) and bool(old == new or (old != old and new != new))


def are_equal(old: Any, new: Any) -> bool:
    """For what MEASURE gives."""
    try:
        return bool(old == new)
    except (RuntimeError, ValueError):  # keys that are tensors
        return False


def is_python_class(kind: type) -> bool:
    return kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


def namespace(value: object) -> Any:
    """The dictionary of an object's own attributes, or None."""
    base = threading.local if is_a(value, threading.local) else object
    try:
        found = base.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return None
    return found if is_a(found, dict) else None


class Access(NamedTuple):
    """A kind of place. `get` takes the owner and the key, and `put` also the value. Without `put` it never changes."""

    get: Callable[[Any, Any], Any]
    put: Callable[[Any, Any, Any], None] | None = None


def _put_item(owner: Any, key: Any, value: Any) -> None:
    base: Any = collections.OrderedDict if is_a(owner, collections.OrderedDict) else dict
    if value is not MISSING:
        base.__setitem__(owner, key, value)
    elif dict.__contains__(owner, key):
        base.__delitem__(owner, key)


def _put_class_attribute(owner: type, key: str, value: Any) -> None:
    if value is not MISSING:
        type.__setattr__(owner, key, value)
    elif key in vars(owner):
        type.__delattr__(owner, key)


def _get_element(owner: Any, index: int) -> Any:
    base: Any = next(kind for kind in SEQUENCES if is_a(owner, kind))
    try:
        return base.__getitem__(owner, index)
    except IndexError:
        return MISSING


def _put_element(owner: Any, index: int, value: Any) -> None:
    owner[index] = value


def _get_field(owner: Any, name: str) -> Any:
    try:
        return object.__getattribute__(owner, name)
    except (AttributeError, ValueError):  # the latter for an empty cell
        return MISSING


def _put_field(owner: Any, name: str, value: Any) -> None:
    if value is MISSING:
        with contextlib.suppress(AttributeError):
            object.__delattr__(owner, name)
    else:
        object.__setattr__(owner, name, value)


def _get_contents(owner: Any, _: None) -> Any:
    if is_a(owner, dict):
        return dict(dict.items(owner))
    return numpy.array(owner) if is_a(owner, ARRAYS) else list(owner)


def _put_contents(owner: Any, _: None, contents: Any) -> None:
    if is_a(owner, ARRAYS):
        numpy.asarray(owner)[...] = contents
    else:
        owner.clear()
        (owner.update if is_a(owner, set) else owner.extend)(contents)


def _put_nothing(owner: Any, key: Any, value: Any) -> None:
    """For what can change, but only by way of another place."""


ITEM = Access(lambda owner, key: dict.get(owner, key, MISSING), _put_item)
CLASS_ATTRIBUTE = Access(lambda owner, key: vars(owner).get(key, MISSING), _put_class_attribute)
ELEMENT = Access(_get_element, _put_element)
# A slot, a cell's contents, or an attribute that native code keeps.
FIELD = Access(_get_field, _put_field)
FIXED_FIELD = Access(_get_field)
NAMESPACE = Access(lambda owner, _: namespace(owner))
# A copy of all that a container holds.
CONTENTS = Access(_get_contents, _put_contents)
# The key is a function of the owner. The first gives an object, and the second a value to compare with ==.
RESULT = Access(lambda owner, function: function(owner), _put_nothing)
MEASURE = Access(lambda owner, function: function(owner), _put_nothing)


class Place:
    """Equal places have the same owner, whatever that itself thinks of equality."""

    __slots__ = ("access", "key", "owner")

    def __init__(self, access: Access, owner: Any, key: Any) -> None:
        self.access, self.owner, self.key = access, owner, key

    def __hash__(self) -> int:
        return hash((id(self.owner), self.key))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Place):
            return NotImplemented
        return self.access is other.access and self.owner is other.owner and (self.key,) == (other.key,)

    def get(self) -> Any:
        return self.access.get(self.owner, self.key)

    def put(self, value: Any) -> None:
        assert self.access.put is not None
        self.access.put(self.owner, self.key, value)

    def on(self, owner: Any) -> "Place":
        return self if owner is self.owner else Place(self.access, owner, self.key)


def array_bytes(values: Any) -> tuple[object, ...]:
    values = numpy.asarray(values)
    return values.shape, values.dtype, values.tobytes()


def table_bytes(values: Any) -> tuple[object, ...]:
    """Tells an array of which only single numbers were read, so that those may vary."""
    return array_bytes(values)


def has_same_contents(container: Any, contents: Any) -> bool:
    """`contents` is what CONTENTS gave earlier."""
    if is_a(container, ARRAYS):
        return array_bytes(container) == array_bytes(contents)
    if is_a(container, set):
        return {id(item) for item in container} == {id(item) for item in contents}
    return len(container) == len(contents) and all(map(is_same, contents, container))
