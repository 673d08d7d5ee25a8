"""Finds out whether anything else can reach a tensor's memory."""

import contextlib
import os
import sys
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch

from quipc._support import private
from quipc._tensors.tripwire import filler_of

# By storage: the aliases that trainers hold, through which nothing is written unannounced.
_kept: Counter[int] = Counter()
# Memory that PyTorch did not allocate, but that only its tensors can reach.
_claimed: "weakref.WeakSet[torch.UntypedStorage]" = weakref.WeakSet()
_maps_weights: "weakref.WeakKeyDictionary[torch.UntypedStorage, bool]" = weakref.WeakKeyDictionary()
# Where the JSON of a safetensors file begins.
_HEADER_OFFSET = 8


def claim(tensors: Iterable[torch.Tensor]) -> None:
    """Says that nothing else has kept the memory that these were made from."""
    _claimed.update(tensor.untyped_storage() for tensor in tensors)


def _forget(storage: int) -> None:
    _kept[storage] -= 1
    if not _kept[storage]:
        del _kept[storage]


def kept_alias(tensor: torch.Tensor) -> torch.Tensor:
    """An alias for quipc alone, which `Aliases` does not count. It has a version counter of its own."""
    alias, storage = tensor.data, private.storage_identity(tensor)
    _kept[storage] += 1
    weakref.finalize(alias, _forget, storage)
    return alias


def _count_references(tensor: torch.Tensor) -> int:
    return sys.getrefcount(tensor.untyped_storage())


_UNSHARED_REFERENCES = _count_references(torch.empty(1, device="cpu"))


def _is_mapped_weight(storage: torch.UntypedStorage) -> bool:
    """Whether it lies in a private mapping of a safetensors file, as `from_pretrained` leaves weights on the host."""
    if storage not in _maps_weights:
        _maps_weights[storage], start = False, storage.data_ptr()
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            span, permissions, *_, path = line.split(maxsplit=5)
            low, high = (int(end, 16) for end in span.split(b"-"))
            if low <= start < high and permissions.endswith(b"p") and path.startswith(b"/"):
                with contextlib.suppress(OSError), Path(os.fsdecode(path)).open("rb") as file:
                    _maps_weights[storage] = file.read(_HEADER_OFFSET + 1)[_HEADER_OFFSET:] == b"{"
    return _maps_weights[storage]


def is_foreign(tensor: torch.Tensor) -> bool:
    """Whether its memory is within reach other than through tensors: of NumPy, a file, a process or a storage."""
    if _count_references(tensor) > _UNSHARED_REFERENCES:
        return True
    if filler_of(tensor):
        return False
    storage = tensor.untyped_storage()
    if tensor.is_cpu and storage.is_shared():
        return True
    return not (storage.resizable() or storage in _claimed or (tensor.is_cpu and _is_mapped_weight(storage)))


def _count_holders(tensor: torch.Tensor) -> int:
    """The tensors on its storage, whose Python object holds it too."""
    return private.storage_use_count(private.storage_identity(tensor)) - 1


def is_sole_holder(tensor: torch.Tensor) -> bool:
    """Whether overwriting it changes nothing that anyone else can see."""
    # Each tensor that is read from a mapped file has a storage of its own.
    return _count_holders(tensor) == 1 and not is_foreign(tensor) and not _maps_weights.get(tensor.untyped_storage())


def address(tensor: torch.Tensor) -> int:
    """Like `data_ptr`, but each meta or hollow storage, which has no address, has a range of its own."""
    if tensor.is_meta or private.is_fake(tensor) or filler_of(tensor):
        return (private.storage_identity(tensor) << 64) + int(tensor.storage_offset()) * tensor.element_size()
    return tensor.data_ptr()


def span(tensor: torch.Tensor) -> tuple[int, int]:
    """The range of addresses that its elements lie in. It must have some."""
    start, size = address(tensor), tensor.nbytes
    if not tensor.is_contiguous():
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        size = (last + 1) * tensor.element_size()
    return start, start + size


def overlapping(tensors: Mapping[str, torch.Tensor]) -> Iterator[tuple[str, str]]:
    """The pairs whose ranges of addresses meet."""
    spans = [(*span(tensor), name) for name, tensor in tensors.items() if tensor.numel()]
    reaching: list[tuple[int, str]] = []
    for start, end, name in sorted(spans):
        reaching = [earlier for earlier in reaching if earlier[0] > start]
        yield from ((other, name) for _, other in reaching)
        reaching.append((end, name))


def with_bases(tensors: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    """A view keeps its base alive, whether or not the user still has that."""
    for tensor in tensors:
        yield tensor
        if (base := private.base_of(tensor)) is not None:
            yield base


class Aliases:
    """What else shares the memory of some tensors, at this moment. They may lie side by side in one storage."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self.pairs = list(overlapping(tensors))
        known = {id(tensor): private.storage_identity(tensor) for tensor in with_bases(tensors.values())}
        counts = Counter(known.values())
        # Those that can be written with no use of the tensor itself, or of its base.
        self.exposed = {name for pair in self.pairs for name in pair}
        for name, tensor in tensors.items():
            storage = known[id(tensor)]
            if _count_holders(tensor) > counts[storage] + _kept[storage] or is_foreign(tensor):
                self.exposed.add(name)
        # Those that cannot be given other memory without being parted from an alias.
        self.bound = self.exposed | {name for name, tensor in tensors.items() if private.base_of(tensor) is not None}
