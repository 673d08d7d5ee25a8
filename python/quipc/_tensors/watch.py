"""Notices on the host, in microseconds, what may have changed since the last step."""

import ctypes
import gc
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch

from quipc._engine.library import ffi, pointer_to
from quipc._support import private
from quipc._tensors.aliases import is_foreign, with_bases
from quipc._tensors.tripwire import Tripwire, filler_of

# Up to Python 3.12 a dictionary has a stamp behind its size, which each write renews (PEP 509).
HAS_STAMPS = sys.version_info < (3, 13)
_STAMP_OFFSET = object.__basicsize__ + ctypes.sizeof(ctypes.c_ssize_t)
# Unlike a method or an attribute of the tensor itself, these do not set off its tripwire.
_PROPERTIES: tuple[Callable[[torch.Tensor], Any], ...] = (
    lambda tensor: None if filler_of(tensor) else torch.Tensor.data_ptr(tensor),
    torch.Tensor.stride,
    *(vars(torch.Tensor.__base__)[name].__get__ for name in ("shape", "dtype")),
)


def _addresses(objects: tuple[object, ...]) -> Any:
    """A view of the tuple's own array, which must not outlive it."""
    return ffi.buffer(pointer_to(id(objects) + tuple.__basicsize__), tuple.__itemsize__ * len(objects))


class StampWatch:
    """Notices any write to dictionaries. It touches none of their values, which would crowd the processor's cache."""

    def __init__(self, dictionaries: Iterable[Any]) -> None:
        self._dictionaries = tuple(dictionaries)
        self._stamps = [ctypes.c_uint64.from_address(id(own) + _STAMP_OFFSET) for own in self._dictionaries]
        self.accept()

    def accept(self) -> None:
        self._seen = b"".join(self._stamps)

    def changed(self) -> bool:
        return b"".join(self._stamps) != self._seen


class EntryWatch:
    """Notices, in nanoseconds for each, that entries of dictionaries were replaced, added or removed."""

    def __init__(self, dictionaries: Iterable[dict[Any, Any]]) -> None:
        # The collector lists their values faster than any loop. Those are kept, so that none gives up its address.
        self._dictionaries = tuple(dictionaries)
        self._values = tuple(gc.get_referents(*self._dictionaries))
        self._addresses = _addresses(self._values)
        have_stamps = HAS_STAMPS and all(issubclass(type(own), dict) for own in self._dictionaries)
        self._writes = StampWatch(self._dictionaries) if have_stamps else None

    def changed(self) -> bool:
        if self._writes and not self._writes.changed():
            return False
        values = tuple(gc.get_referents(*self._dictionaries))
        if _addresses(values) != self._addresses:
            return True
        if self._writes:
            self._writes.accept()
        return False


class TensorWatch:
    """Notices any use of some tensors, and new aliases of the guarded ones among them.

    Their version counters show the writes of other trainers, and of extensions that look up no attribute.
    """

    def __init__(self) -> None:
        self._wire = Tripwire()
        self._is_running = False

    def start(self, tensors: dict[str, torch.Tensor], guarded: set[str], holders: Iterable[torch.Tensor]) -> None:
        """It keeps `holders`, and watches how many tensors share the storage of each."""
        self._tensors, self._guarded, self._holders = tensors, guarded, list(holders)
        self._versioned = {name: tensors[name] for name in guarded if not tensors[name].is_inference()}
        self._storages = list(map(private.storage_identity, self._holders))
        self._counts = list(map(private.storage_use_count, self._storages))
        self._places = self._read_places()
        self._names_by_id: dict[int, list[str]] = {}
        for name, tensor in tensors.items():
            for armed in with_bases([tensor]):
                self._names_by_id.setdefault(id(armed), []).append(name)
        self._written: list[torch.Tensor] | None = None
        self._is_written = [False] * len(self._versioned)
        self._expect(self._read_versions())
        self._wire.arm(with_bases(tensors.values()))
        self._is_running = True

    def _read_places(self) -> list[list[Any]]:
        return [list(map(read, self._tensors.values())) for read in _PROPERTIES]

    def _read_versions(self) -> list[int]:
        return list(map(private.version, self._versioned.values()))

    def _expect(self, versions: list[int]) -> None:
        # Versions only grow, so their sum shows any change. Each written one is `_writes` ahead of its entry.
        self._versions, self._writes, self._sum = versions, 0, sum(versions)

    def _expected_versions(self) -> list[int]:
        return [
            version + self._writes * is_written
            for version, is_written in zip(self._versions, self._is_written, strict=True)
        ]

    def _has_other_aliases(self) -> bool:
        return list(map(private.storage_use_count, self._storages)) != self._counts

    def note_written(self, tensors: list[torch.Tensor]) -> None:
        """Advances their versions, and expects that. It is fastest with the same list each time."""
        if tensors is not self._written:
            self._expect(self._expected_versions())
            written = set(map(id, tensors))
            self._written, self._is_written = tensors, [id(tensor) in written for tensor in self._versioned.values()]
            self._written_count = sum(self._is_written)
        private.increment_version(tensors)
        self._writes += 1
        self._sum += self._written_count

    def changed(self) -> bool:
        if self._wire.touched or not self._is_running:
            return True
        with private.without_subclass_torch_function():
            return sum(map(private.version, self._versioned.values())) != self._sum or self._has_other_aliases()

    def _find_used(self) -> set[str]:
        versions = zip(self._versioned, self._read_versions(), self._expected_versions(), strict=True)
        touched = (name for key in list(self._wire.touched) for name in self._names_by_id.get(key, ()))
        return {*touched, *(name for name, new, old in versions if new != old)}

    def resume(self, exposed: set[str]) -> set[str] | None:
        """If the tensors were only used where they lie, returns those, and goes on. `exposed` are known aliased."""
        if not self._is_running or self._has_other_aliases() or self._read_places() != self._places:
            return None
        used = self._find_used()
        if any(is_foreign(self._tensors[name]) for name in (used & self._guarded) - exposed):
            return None
        self._expect(self._read_versions())
        self._wire.rearm()
        return used

    def stop(self, current: dict[str, torch.Tensor]) -> set[str]:
        """Lets go of the tensors. Returns those of `current` that are new or may have been written."""
        if not self._is_running:
            return set(current)
        same = {name for name, tensor in self._tensors.items() if current.get(name) is tensor} - self._find_used()
        self._is_running = False
        self._tensors, self._versioned, self._holders, self._written = {}, {}, [], None
        self._versions, self._is_written = [], []
        self._wire.keep_only(with_bases(current.values()))
        return current.keys() - same
