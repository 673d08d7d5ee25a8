"""Binds the runtime's C API, include/quipc/Runtime/quipc.h."""

import ctypes
import dataclasses
import enum
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from ctypes import POINTER, byref, c_char_p, c_double, c_int, c_int64, c_size_t, c_void_p
from typing import Any, NamedTuple

from quipc._engine.files import native_file
from quipc._errors import Error, InputError

_INDEX_OUT_OF_RANGE, _PENDING = 5, 7
# How long the runtime may keep Python from handling a signal.
_POLL_SECONDS = 0.1
_NCCL_ID_BYTES = 128
# A capsule keeps a pointer to its name, so the name must outlive it.
_DLPACK_CAPSULE_NAME = b"dltensor"
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))


class Role(enum.IntEnum):
    """The members of `quipc_role` that Python touches."""

    PARAMETER = 0
    MASTER = 1
    GRADIENT = 3
    FIRST_MOMENT = 4
    SECOND_MOMENT = 5
    MAX_SECOND_MOMENT = 6
    STEP_COUNT = 7
    FROZEN = 8
    BUFFER = 9
    INPUT = 10
    RANDOM_STATE = 12
    LOSS_SCALE = 18
    METRIC = 19


# In the order of `quipc_hyperparameter`.
HYPERPARAMETERS = ("lr", "weight_decay", "beta1", "beta2", "eps", "momentum", "dampening")
# PyTorch's names, in the order of `quipc_dtype`.
DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64")

# Takes a device's index, an address, a number of elements, their type's name and a `quipc_combiner`.
AllReduce = Callable[[int, int, int, str, int], None]
# An address, a size in bytes, whether it is on a GPU, and that GPU's stream.
Input = tuple[int, int, bool, int]

_AllReduceCallback = ctypes.CFUNCTYPE(c_int, c_void_p, c_size_t, c_void_p, c_size_t, c_int, c_int)


class _Options(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("devices", POINTER(c_int)),
        ("device_count", c_size_t),
        ("lent", POINTER(c_void_p)),
        ("link", c_int),
        ("timeout_seconds", c_double),
        ("poll_seconds", c_double),
        ("rank", c_size_t),
        ("nccl_ids", c_char_p),
        ("all_reduce", _AllReduceCallback),
        ("all_reduce_context", c_void_p),
    )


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


class _Input(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("bytes", c_size_t), ("on_device", c_int), ("stream", c_void_p))


class _HostTensor(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("dtype", c_int),
        ("shape", POINTER(c_int64)),
        ("rank", c_size_t),
        ("data", c_void_p),
    )


class _Metrics(ctypes.Structure):
    _fields_ = (("loss", c_double), ("grad_norm", c_double), ("skipped", c_int))


class _Timing(ctypes.Structure):
    _fields_ = (
        ("device", c_size_t),
        ("kind", c_char_p),
        ("name", c_char_p),
        ("module", c_char_p),
        ("seconds", c_double),
        ("bytes", c_double),
        ("flops", c_double),
        ("dtype", c_int),
    )


class Timing(NamedTuple):
    device: int
    kind: str
    name: str
    module: str
    seconds: float
    bytes: float
    flops: float
    dtype: str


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
        "artifact_derives_from": (c_int, pointer, size),
        "nccl_id": (status, pointer),
        "trainer_create": (status, pointer, pointer, pointer),
        "trainer_reload": (status, pointer, pointer, pointer),
        "trainer_lend": (status, pointer, pointer),
        "trainer_destroy": (None, pointer),
        "trainer_tensor_dlpack": (status, pointer, size, pointer),
        "trainer_set_hyperparameter": (status, pointer, size, c_int, c_double),
        "trainer_get_hyperparameter": (status, pointer, size, c_int, pointer),
        "trainer_refresh": (status, pointer, pointer),
        "trainer_refresh_parameters": (status, pointer, pointer),
        "trainer_run": (status, pointer, c_char_p, pointer, size, pointer, pointer),
        "trainer_profile": (status, pointer, c_char_p, pointer, size, pointer, pointer, pointer),
        "trainer_wait": (status, pointer),
        "trainer_abort": (None, pointer),
        "trainer_save_checkpoint_holding": (status, pointer, c_char_p, c_char_p, pointer, size),
        "trainer_load_checkpoint_holding": (status, pointer, c_char_p, pointer, size, c_int),
        "checkpoint_extra": (status, c_char_p, pointer),
        "result_wait": (status, pointer, pointer),
        "result_metric": (status, pointer, c_char_p, pointer),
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


def _poll(function: Callable[..., int], *arguments: Any) -> None:
    """Between the calls Python runs its signal handlers, so Ctrl-C ends the wait."""
    while (status := function(*arguments)) == _PENDING:
        pass
    _check(status)


def new_nccl_id() -> bytes:
    identifier = ctypes.create_string_buffer(_NCCL_ID_BYTES)
    _check(_library().quipc_nccl_id(identifier))
    return identifier.raw


def checkpoint_text(folder: bytes) -> bytes:
    """The JSON that was saved with a checkpoint."""
    text = c_char_p()
    _check(_library().quipc_checkpoint_extra(folder, byref(text)))
    return text.value or b""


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
        # By tensor index: its device's place in the list of devices.
        self.devices: list[int] = []
        self._indices: dict[tuple[int, str], dict[str, int]] = {}
        self._replicas: dict[int, list[int]] = {}
        # The parameters and frozen tensors from which a refresh derives something.
        self.sources: set[str] = set()
        info = _TensorInfo()
        for index in range(self.tensor_count):
            _check(library.quipc_artifact_tensor_info(self.handle, index, byref(info)))
            self.devices.append(info.device)
            self._replicas.setdefault(info.first, []).append(index)
            self._indices.setdefault((info.role, info.variant.decode()), {})[info.name.decode()] = info.first
            if library.quipc_artifact_derives_from(self.handle, index):
                self.sources.add(info.name.decode())

    def tensors(self, role: Role, variant: str = "") -> dict[str, int]:
        """The index of the first replica of each tensor of that role, by name and in the artifact's order."""
        return self._indices.get((role, variant), {})

    def replicas(self, first: int) -> list[int]:
        """The first included."""
        return self._replicas[first]


class StepResult(_Handle):
    """What one step reports. Reading a value waits for that step; it then stays valid for good."""

    __slots__ = ("_destroy", "_handle", "_metric_names", "_values")

    def __init__(self, metric_names: Sequence[str]) -> None:
        self._handle = c_void_p()
        self._destroy = _library().quipc_result_destroy  # module globals may go first at exit
        self._metric_names = metric_names
        self._values: _Metrics | None = None

    def __del__(self) -> None:
        self._destroy(self._handle)

    def _wait(self) -> _Metrics:
        if self._values is None:
            values = _Metrics()
            _poll(_library().quipc_result_wait, self._handle, byref(values))
            self._values = values
        return self._values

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

    @property
    def metrics(self) -> dict[str, float]:
        """The scalars that `loss_fn` returned beside the loss."""
        self._wait()
        metrics, value = {}, c_double()
        for name in self._metric_names:
            _check(_library().quipc_result_metric(self._handle, name.encode(), byref(value)))
            metrics[name] = value.value
        return metrics

    def __repr__(self) -> str:
        metrics = f", metrics={self.metrics}" if self._metric_names else ""
        return f"StepResult(loss={self.loss}, grad_norm={self.grad_norm}, skipped={self.skipped}{metrics})"


@dataclasses.dataclass(frozen=True)
class Peers:
    """How a trainer reaches the other ranks: by NCCL on GPUs, and through a function on the CPU."""

    rank: int = 0
    nccl_ids: bytes | None = None
    all_reduce: AllReduce | None = None


def _as_callback(all_reduce: AllReduce | None) -> Any:
    if all_reduce is None:
        return _AllReduceCallback()

    def callback(context: int, device: int, address: int, count: int, dtype: int, combiner: int) -> int:
        try:
            all_reduce(device, address, count, DTYPES[dtype], combiner)
        except Exception:  # ctypes would print it, and report success
            return 1
        return 0

    return _AllReduceCallback(callback)


def _addresses(artifact: Artifact, lent: dict[int, Any]) -> "ctypes.Array[c_void_p]":
    addresses = (c_void_p * artifact.tensor_count)()
    for index, tensor in lent.items():
        addresses[index] = tensor.data_ptr()
    return addresses


def _host_tensors(tensors: dict[str, Any]) -> tuple["ctypes.Array[_HostTensor]", int]:
    """Each is contiguous and on the host, or None."""
    array = (_HostTensor * len(tensors))()
    for entry, (name, tensor) in zip(array, tensors.items(), strict=True):
        entry.name = name.encode()
        if tensor is not None:
            entry.dtype, entry.data = DTYPES.index(str(tensor.dtype).removeprefix("torch.")), tensor.data_ptr()
            entry.shape, entry.rank = (c_int64 * tensor.dim())(*tensor.shape), tensor.dim()
    return array, len(array)


def _is_exiting_on_interrupt() -> bool:
    return isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not threading.main_thread().is_alive()


def _destroy_trainer(handle: c_void_p, borrowed: list[Any]) -> None:
    """Takes `borrowed` to keep it alive until the queued work has ended."""
    library = _library()
    try:
        while not _is_exiting_on_interrupt() and library.quipc_trainer_wait(handle) == _PENDING:
            pass
    finally:
        library.quipc_trainer_abort(handle)  # only what Ctrl-C did not wait for is left
        library.quipc_trainer_destroy(handle)


class Runtime(_Handle):
    """A `quipc_trainer`. `lent` maps tensor indices to the PyTorch tensors that back them."""

    def __init__(self, artifact: Artifact, ordinals: list[int], lent: dict[int, Any], peers: Peers) -> None:
        self._library = _library()
        self._handle = c_void_p()
        self._streams = c_void_p * len(ordinals)
        # Those that were queued, which the other ranks must have queued too.
        self.runs = 0
        callback = _as_callback(peers.all_reduce)
        options = _Options(
            size=ctypes.sizeof(_Options),
            devices=(c_int * len(ordinals))(*ordinals),
            device_count=len(ordinals),
            lent=_addresses(artifact, lent),
            poll_seconds=_POLL_SECONDS,
            rank=peers.rank,
            nccl_ids=peers.nccl_ids,
            all_reduce=callback,
        )
        _check(self._library.quipc_trainer_create(artifact.handle, byref(options), byref(self._handle)))
        self._borrowed = [callback, *lent.values()]
        weakref.finalize(self, _destroy_trainer, self._handle, self._borrowed)
        self._take_up(artifact)

    def _take_up(self, artifact: Artifact) -> None:
        self.artifact, self.needs_refresh = artifact, True
        self._metric_names = tuple(artifact.tensors(Role.METRIC))

    def reload(self, artifact: Artifact, lent: dict[int, Any]) -> None:
        self.wait()
        _check(self._library.quipc_trainer_reload(self._handle, artifact.handle, _addresses(artifact, lent)))
        self._borrowed[1:] = lent.values()
        self._take_up(artifact)

    def lend(self, lent: dict[int, Any]) -> None:
        """Replaces all that was lent."""
        _check(self._library.quipc_trainer_lend(self._handle, _addresses(self.artifact, lent)))
        self._borrowed[1:] = lent.values()
        self.needs_refresh = True

    def dlpack(self, index: int) -> object:
        """A capsule that the caller must consume."""
        managed = c_void_p()
        _check(self._library.quipc_trainer_tensor_dlpack(self._handle, index, byref(managed)))
        return _new_capsule(managed, _DLPACK_CAPSULE_NAME, None)

    def set_hyperparameter(self, group: int, which: int, value: float) -> None:
        _check(self._library.quipc_trainer_set_hyperparameter(self._handle, group, which, value))

    def hyperparameter(self, group: int, which: int) -> float:
        value = c_double()
        _check(self._library.quipc_trainer_get_hyperparameter(self._handle, group, which, byref(value)))
        return value.value

    def wait(self) -> None:
        _poll(self._library.quipc_trainer_wait, self._handle)

    def refresh(self, streams: Sequence[int]) -> None:
        self.needs_refresh = True
        self.wait()
        _check(self._library.quipc_trainer_refresh(self._handle, self._streams(*streams)))
        self.needs_refresh = False

    def refresh_parameters(self, streams: Sequence[int]) -> None:
        _poll(self._library.quipc_trainer_refresh_parameters, self._handle, self._streams(*streams))

    def _arguments(self, program: str, inputs: Sequence[Input], streams: Sequence[int]) -> tuple[Any, ...]:
        array = (_Input * len(inputs))(*inputs)  # type: ignore[misc]  # tuples convert, and faster
        return self._handle, program.encode(), array, len(inputs), self._streams(*streams)

    def run(self, program: str, inputs: Sequence[Input], streams: Sequence[int]) -> StepResult:
        result = StepResult(self._metric_names)
        try:
            _poll(self._library.quipc_trainer_run, *self._arguments(program, inputs, streams), byref(result._handle))
        except InputError:  # with several ranks, an index fault is reported after queueing
            self.runs += 1
            raise
        finally:
            self.runs += bool(result._handle)
        return result

    def profile(self, program: str, inputs: Sequence[Input], streams: Sequence[int]) -> list[Timing]:
        self.wait()
        timings, count = POINTER(_Timing)(), c_size_t()
        arguments = self._arguments(program, inputs, streams)
        _poll(self._library.quipc_trainer_profile, *arguments, byref(timings), byref(count))
        return [
            Timing(
                t.device,
                t.kind.decode(),
                t.name.decode(),
                t.module.decode(),
                t.seconds,
                t.bytes,
                t.flops,
                DTYPES[t.dtype],
            )
            for t in timings[: count.value]
        ]

    def save_checkpoint(self, folder: bytes, text: bytes, held: dict[str, Any]) -> None:
        _check(self._library.quipc_trainer_save_checkpoint_holding(self._handle, folder, text, *_host_tensors(held)))

    def load_checkpoint(self, folder: bytes, held: dict[str, Any], *, hyperparameters: bool) -> None:
        load = self._library.quipc_trainer_load_checkpoint_holding
        _check(load(self._handle, folder, *_host_tensors(held), hyperparameters))
