"""The runtime's C API. Its types, constants and functions are read from the headers that were built with it."""

import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import cffi

from quipc._engine.files import native_file
from quipc._errors import Error, InputError, Restructured

_HEADERS = ("include/quipc/Runtime/quipc.h", "include/quipc/Runtime/checkpoint.h")
# cffi has no preprocessor, and of the directives it takes only those that define an integer.
_NOT_FOR_CFFI = re.compile(r"^#ifdef __cplusplus$(?s:.*?)^#endif|^#(?!define \w+ \d+$).*|\bQUIPC_API\b", re.MULTILINE)

ffi = cffi.FFI()
ffi.cdef("".join(_NOT_FOR_CFFI.sub("", native_file(name).read_text("utf-8")) for name in _HEADERS))
# Each call releases the GIL. The library is never unloaded, as tensors that outlive this module call their deleters.
lib: Any = ffi.dlopen(str(native_file("lib/libquipc_runtime.so")), os.RTLD_NOW | os.RTLD_NODELETE)

# By PyTorch's names.
DTYPES: dict[str, int] = {
    "bool": lib.QUIPC_BOOL,
    "uint8": lib.QUIPC_U8,
    "int8": lib.QUIPC_I8,
    "int16": lib.QUIPC_I16,
    "int32": lib.QUIPC_I32,
    "int64": lib.QUIPC_I64,
    "float16": lib.QUIPC_F16,
    "bfloat16": lib.QUIPC_BF16,
    "float32": lib.QUIPC_F32,
    "float64": lib.QUIPC_F64,
}
DTYPE_NAMES = {number: name for name, number in DTYPES.items()} | {lib.QUIPC_E4M3: "float8_e4m3fn"}

_OK, _PENDING = lib.QUIPC_OK, lib.QUIPC_PENDING
_ERRORS: dict[int, type[Error]] = {lib.QUIPC_INDEX_OUT_OF_RANGE: InputError, lib.QUIPC_STATE_DIFFERS: Restructured}

# Five times as fast as a cast.
pointer_to: Callable[[int], Any] = ffi.NULL.__add__


def address_of(pointer: Any) -> int:
    return int(ffi.cast("uintptr_t", pointer))


def bytes_at(string: Any) -> bytes:
    return bytes(ffi.string(string))


def text_at(string: Any) -> str:
    return bytes_at(string).decode(errors="replace")


def check(status: int, causes: Sequence[str] = ()) -> None:
    """`causes` are what Python knows of the failure, and the runtime does not."""
    if status != _OK:
        raise _ERRORS.get(status, Error)("\n".join([text_at(lib.quipc_last_error()), *causes]))


def call(function: Callable[..., int], arguments: Sequence[Any], causes: Sequence[str]) -> None:
    """Repeats it while it is pending. Between the calls Python runs its signal handlers, so Ctrl-C ends the wait."""
    while (status := function(*arguments)) != _OK:
        if status != _PENDING:
            check(status, causes)


class Handle:
    """Owns a native object, so a copy would free it twice."""

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError(f"a quipc {type(self).__name__} cannot be copied or pickled")
