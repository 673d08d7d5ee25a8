"""Binds the runtime's C API, include/quipc/Runtime/quipc.h."""

import ctypes
import enum
import functools
import weakref
from collections.abc import Sequence
from ctypes import POINTER, byref, c_char_p, c_double, c_int, c_int64, c_size_t, c_void_p
from typing import Any

from quipc._errors import Error, InputError
from quipc._native_tools import native_file

_INDEX_OUT_OF_RANGE = 5
# A capsule keeps a pointer to its name, so the name must outlive it.
_DLPACK_CAPSULE_NAME = b"dltensor"
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))


class Role(enum.IntEnum):
    """The members of `quipc_role` that Python touches."""

    PARAMETER = 0
    GRADIENT = 3
    FIRST_MOMENT = 4
    SECOND_MOMENT = 5
    MAX_SECOND_MOMENT = 6
    STEP_COUNT = 7
    FROZEN = 8
    BUFFER = 9
    INPUT = 10
    RANDOM_STATE = 12


# In the order of `quipc_hyperparameter`.
HYPERPARAMETERS = ("lr", "weight_decay", "beta1", "beta2", "eps", "momentum", "dampening")


class _TensorInfo(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("role", c_int),
        ("dtype", c_int),
        ("shape", POINTER(c_int64)),
        ("rank", c_size_t),
        ("bytes", c_size_t),
        ("variant", c_char_p),
        ("device", c_size_t),
        ("first", c_size_t),
    )


class _Options(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("devices", POINTER(c_int)), ("device_count", c_size_t), ("lent", c_void_p))


class _Input(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("bytes", c_size_t), ("on_device", c_int), ("stream", c_void_p))


class _Metrics(ctypes.Structure):
    _fields_ = (("loss", c_double), ("grad_norm", c_double), ("skipped", c_int))


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(native_file("lib/libquipc_runtime.so")))
    pointer, size, status = c_void_p, c_size_t, c_int
    signatures: dict[str, tuple[Any, ...]] = {
        "last_error": (c_char_p,),
        "artifact_load": (status, c_char_p, size, pointer),
        "artifact_destroy": (None, pointer),
        "artifact_plan": (c_char_p, pointer),
        "artifact_tensor_count": (size, pointer),
        "artifact_tensor_info": (status, pointer, size, pointer),
        "trainer_create": (status, pointer, pointer, pointer),
        "trainer_reload": (status, pointer, pointer, pointer),
        "trainer_destroy": (None, pointer),
        "trainer_tensor_dlpack": (status, pointer, size, pointer),
        "trainer_set_hyperparameter": (status, pointer, size, c_int, c_double),
        "trainer_refresh": (status, pointer, pointer),
        "trainer_run": (status, pointer, c_char_p, pointer, size, pointer, pointer),
        "result_wait": (status, pointer, pointer),
        "result_destroy": (None, pointer),
    }
    for name, (result, *arguments) in signatures.items():
        function = getattr(library, f"quipc_{name}")
        function.restype, function.argtypes = result, arguments
    return library


def _check(status: int) -> None:
    if status:
        kind = InputError if status == _INDEX_OUT_OF_RANGE else Error
        raise kind(_library().quipc_last_error().decode(errors="replace"))


class _Handle:
    """Owns a native object, so a copy would free it twice."""

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError(f"a quipc {type(self).__name__} cannot be copied or pickled")


class Artifact(_Handle):
    def __init__(self, data: bytes) -> None:
        library = _library()
        self.handle = c_void_p()
        _check(library.quipc_artifact_load(data, len(data), byref(self.handle)))
        weakref.finalize(self, library.quipc_artifact_destroy, self.handle)
        self.plan: str = library.quipc_artifact_plan(self.handle).decode()
        self.tensor_count: int = library.quipc_artifact_tensor_count(self.handle)
        self._indices: dict[int, dict[str, int]] = {}
        info = _TensorInfo()
        for index in range(self.tensor_count):
            _check(library.quipc_artifact_tensor_info(self.handle, index, byref(info)))
            self._indices.setdefault(info.role, {})[info.name.decode()] = index

    def tensors(self, role: Role) -> dict[str, int]:
        """The index of each tensor of that role, by name and in the artifact's order."""
        return self._indices.get(role, {})


class StepResult(_Handle):
    """What one step reports. Reading a value waits for that step; it then stays valid for good."""

    __slots__ = ("_destroy", "_handle", "_metrics")

    def __init__(self, handle: c_void_p) -> None:
        self._handle = handle
        self._destroy = _library().quipc_result_destroy  # module globals may go first at exit
        self._metrics: _Metrics | None = None

    def __del__(self) -> None:
        self._destroy(self._handle)

    def _wait(self) -> _Metrics:
        if self._metrics is None:
            metrics = _Metrics()
            _check(_library().quipc_result_wait(self._handle, byref(metrics)))
            self._metrics = metrics
        return self._metrics

    @property
    def loss(self) -> float:
        """The loss before the update."""
        return float(self._wait().loss)

    @property
    def grad_norm(self) -> float:
        """The L2 norm of all gradients, before clipping."""
        return float(self._wait().grad_norm)

    @property
    def skipped(self) -> bool:
        """Whether the update was left out because the gradients were not finite."""
        return bool(self._wait().skipped)

    def __repr__(self) -> str:
        return f"StepResult(loss={self.loss}, grad_norm={self.grad_norm}, skipped={self.skipped})"


def _addresses(artifact: Artifact, lent: dict[int, Any]) -> "ctypes.Array[c_void_p]":
    addresses = (c_void_p * artifact.tensor_count)()
    for index, tensor in lent.items():
        addresses[index] = tensor.data_ptr()
    return addresses


def _destroy_trainer(handle: c_void_p, lent: list[Any]) -> None:
    """Takes `lent` to keep it alive until the queued work has ended."""
    _library().quipc_trainer_destroy(handle)


class Runtime(_Handle):
    """A `quipc_trainer`. `lent` maps tensor indices to the PyTorch tensors that back them."""

    def __init__(self, artifact: Artifact, ordinal: int, lent: dict[int, Any]) -> None:
        self._library = _library()
        self._handle = c_void_p()
        addresses = _addresses(artifact, lent)
        options = _Options(ctypes.sizeof(_Options), (c_int * 1)(ordinal), 1, ctypes.addressof(addresses))
        _check(self._library.quipc_trainer_create(artifact.handle, byref(options), byref(self._handle)))
        self.artifact = artifact
        self._lent = list(lent.values())
        weakref.finalize(self, _destroy_trainer, self._handle, self._lent)

    def reload(self, artifact: Artifact, lent: dict[int, Any]) -> None:
        _check(self._library.quipc_trainer_reload(self._handle, artifact.handle, _addresses(artifact, lent)))
        self.artifact = artifact
        self._lent.extend(lent.values())

    def dlpack(self, index: int) -> object:
        """A capsule that the caller must consume."""
        managed = c_void_p()
        _check(self._library.quipc_trainer_tensor_dlpack(self._handle, index, byref(managed)))
        return _new_capsule(managed, _DLPACK_CAPSULE_NAME, None)

    def set_hyperparameter(self, group: int, which: int, value: float) -> None:
        _check(self._library.quipc_trainer_set_hyperparameter(self._handle, group, which, value))

    def refresh(self, stream: int) -> None:
        _check(self._library.quipc_trainer_refresh(self._handle, (c_void_p * 1)(stream)))

    def run(self, program: bytes, inputs: Sequence[tuple[int, int, bool]], stream: int) -> StepResult:
        """Each input is an address, a size in bytes, and whether it is on the GPU."""
        result = c_void_p()
        array = (_Input * len(inputs))(*((*each, stream) for each in inputs))  # type: ignore[misc]  # tuples convert, and faster
        _check(
            self._library.quipc_trainer_run(
                self._handle, program, array, len(inputs), (c_void_p * 1)(stream), byref(result)
            )
        )
        return StepResult(result)
