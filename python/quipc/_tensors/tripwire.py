"""Notices the first use of a tensor, by whatever means.

A version counter misses writes through `.data`, NumPy, collectives and fused optimizers. But each of those, like any
operation, begins by looking up an attribute of the tensor, if only `__torch_function__`. So an armed tensor has a
subclass of its own class that reports the first lookup, and gives the tensor its class back before answering it.

That also lets a tensor be *hollow*: it gets its values from elsewhere on the first lookup, and until then its memory is
blank. Or it is *held back*, and the first lookup only waits until the values that it has are known to be right.
"""

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from quipc._support import private

# These give no way to the tensor's memory, and loops read them in every step.
_HARMLESS = {
    *("shape", "ndim", "dtype", "device", "is_cuda", "is_cpu", "is_meta", "layout", "requires_grad", "is_leaf", "grad"),
    *("nbytes", "itemsize"),
    *private.TENSOR_HOOK_ATTRIBUTES,
}
# The same for methods. transformers counts the parameters in every step.
_HARMLESS_METHODS = {"numel", "dim", "size", "element_size", "is_floating_point"}
# For C++ that reads a hollow tensor without a lookup. Where that cannot be forbidden, it begins with NaN.
_NOT_FETCHED = (
    "quipc has sharded this tensor among the ranks, and fetches it when Python uses it, but it went straight to C++. "
    "Pass tensor.view_as(tensor) or tensor.detach() instead"
)
_POISONED_BYTES = 1024

_wires: "weakref.WeakSet[Tripwire]" = weakref.WeakSet()
_plain_classes: dict[type, type] = {}
# torch.compile would compile again whenever their class changes. They count as touched for good.
_never_armed: Any = WeakIdKeyDictionary()
_thread = threading.local()


class _Pending(NamedTuple):
    tensor: "weakref.ref[torch.Tensor]"
    # What writes a hollow tensor's values into new memory, or else what raises if the tensor's values are wrong.
    filler: Callable[[torch.Tensor], None] | None = None
    check: Callable[[], None] | None = None


# By the id() of each tensor that is hollow or held back.
_pending: dict[int, _Pending] = {}


@contextlib.contextmanager
def editing_state() -> Iterator[None]:
    """For quipc's own work, whose lookups set off no tripwire: two trainers would keep alarming each other."""
    was_unnoticed, _thread.is_unnoticed = getattr(_thread, "is_unnoticed", False), True
    try:
        with torch.inference_mode(False), torch.no_grad(), private.without_subclass_torch_function():
            yield
    finally:
        _thread.is_unnoticed = was_unnoticed


def _arm(tensor: torch.Tensor) -> None:
    if type(tensor) not in _plain_classes:
        object.__setattr__(tensor, "__class__", _armed_class(type(tensor)))


def _defer(tensor: torch.Tensor, **action: Any) -> None:
    key, pending = id(tensor), _pending
    pending[key] = _Pending(weakref.ref(tensor, lambda _: pending.pop(key, None)), **action)
    _arm(tensor)


def hollow_out(tensor: torch.Tensor, filler: Callable[[torch.Tensor], None]) -> None:
    """Frees its memory. In its place it gets pages on the host, which take no room."""
    _pending.pop(id(tensor), None)
    with editing_state():
        blank = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        blank.view(-1).view(torch.uint8)[:_POISONED_BYTES] = 0xFF
        tensor.data = blank
        private.forbid_access(blank, _NOT_FETCHED)
    _defer(tensor, filler=filler)


def hold_back(tensor: torch.Tensor, check: Callable[[], None]) -> bool:
    """Its next use calls `check`, and so does each later one until that returns. Tells whether it could be armed."""
    if id(tensor) not in _pending:
        if _never_armed and tensor in _never_armed:
            return False
        _defer(tensor, check=check)
    return True


def filler_of(tensor: torch.Tensor) -> Callable[[torch.Tensor], None] | None:
    """None unless it is hollow."""
    return _pending[id(tensor)].filler if id(tensor) in _pending else None


def fill(tensor: torch.Tensor) -> torch.Tensor:
    """Whatever reads a tensor that may be hollow or held back inside `editing_state` must call this first."""
    if pending := _pending.get(id(tensor)):
        if pending.check:
            pending.check()
        if pending.filler:
            with editing_state(), private.without_torch_function(), private.without_dispatch_modes():
                pending.filler(values := torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu"))
                object.__setattr__(tensor, "data", values)
        _pending.pop(id(tensor), None)
    return tensor


@contextlib.contextmanager
def reading_no_values() -> Iterator[None]:
    """Meanwhile tensors that are hollow or held back have their own class, and stay as they are."""
    tensors = [tensor for pending in list(_pending.values()) if (tensor := pending.tensor()) is not None]
    for tensor in tensors:
        _trip(tensor)
        object.__setattr__(tensor, "__class__", _plain_classes.get(type(tensor), type(tensor)))
    try:
        yield
    finally:
        for tensor in tensors:
            if id(tensor) in _pending:
                _arm(tensor)


def _raise(error: BaseException, *arguments: Any, **keywords: Any) -> NoReturn:
    raise error


def _trip(tensor: torch.Tensor) -> None:
    if plain := _plain_classes.get(type(tensor)):
        if id(tensor) not in _pending:
            object.__setattr__(tensor, "__class__", plain)
        if private.is_dynamo_compiling():
            _never_armed[tensor] = True
        for wire in list(_wires):
            if id(tensor) in wire.tensors:
                wire.touched.add(id(tensor))


def _call_unnoticed(method: Any, *args: Any, **kwargs: Any) -> Any:
    with private.without_subclass_torch_function():
        return method(*args, **kwargs)


@functools.cache
def _armed_class(plain: Any) -> type:
    def get(tensor: torch.Tensor, name: str) -> Any:
        if name == "__class__":
            return plain
        if name in _HARMLESS:
            with private.without_subclass_torch_function():
                return plain.__getattribute__(tensor, name)
        if name in _HARMLESS_METHODS:
            return functools.partial(_call_unnoticed, plain.__getattribute__(tensor, name))
        if not getattr(_thread, "is_unnoticed", False):
            try:
                fill(tensor)
            except BaseException as error:
                if name == "__torch_function__":  # PyTorch would drop the error, and go on without the values
                    return functools.partial(_raise, error)
                raise
            _trip(tensor)
            if name == "__torch_function__" and plain is torch.Tensor:
                return nn.Parameter.__torch_function__  # which says that nothing is overridden
            # Parameter(tensor) has seen an unknown subclass, and now requires detach() to keep the class.
            if name == "detach" and plain is nn.Parameter and sys._getframe(1).f_code is plain.__new__.__code__:
                return lambda: nn.Parameter(tensor)
        return plain.__getattribute__(tensor, name)

    def put(tensor: torch.Tensor, name: str, value: object) -> None:
        if name == "data":
            fill(tensor)
        if name != "grad":  # one trainer's moving a tensor concerns the others too
            _trip(tensor)
        with private.without_subclass_torch_function():
            plain.__setattr__(tensor, name, value)

    # Code that has got hold of `type(tensor)` uses it to make and to recognize ordinary tensors.
    forwarding = {
        "__call__": lambda _, *args, **kwargs: plain(*args, **kwargs),
        "__instancecheck__": lambda _, instance: isinstance(instance, plain),
    }
    members = {"__getattribute__": get, "__setattr__": put, "__module__": plain.__module__, "__slots__": ()}
    armed: type = type("Armed", (type(plain),), forwarding)(plain.__name__, (plain,), members)
    _plain_classes[armed] = plain
    return armed


def _trip_each(tensors: dict[int, torch.Tensor]) -> None:
    for tensor in list(tensors.values()):
        _trip(tensor)


def trip_all() -> None:
    """For code that tells tensors by their exact class, as a trace does."""
    for wire in list(_wires):
        _trip_each(wire.tensors)


class Tripwire:
    def __init__(self) -> None:
        # Both by id().
        self.tensors: dict[int, torch.Tensor] = {}
        self.touched: set[int] = set()
        _wires.add(self)
        weakref.finalize(self, _trip_each, self.tensors)

    def keep_only(self, tensors: Iterable[torch.Tensor]) -> None:
        """Lets go of all others."""
        for key in self.tensors.keys() - set(map(id, tensors)):
            _trip(self.tensors.pop(key))

    def arm(self, tensors: Iterable[torch.Tensor]) -> None:
        """Watches these from now on, and no others."""
        wanted = {id(tensor): tensor for tensor in tensors}
        self.keep_only(wanted.values())
        self.tensors.update(wanted)
        self.touched = set(wanted)
        self.rearm()

    def rearm(self) -> None:
        touched, self.touched = self.touched, set()
        for key in touched & self.tensors.keys():
            tensor = self.tensors[key]
            if _never_armed and tensor in _never_armed:
                self.touched.add(key)
            else:
                _arm(tensor)
