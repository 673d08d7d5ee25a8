"""The native trainer, which holds a step's memory and runs its programs."""

import ctypes
import dataclasses
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from quipc._engine.artifact import Artifact, Role, Sharded
from quipc._engine.library import (
    DTYPE_NAMES,
    DTYPES,
    Handle,
    address_of,
    bytes_at,
    call,
    check,
    ffi,
    lib,
    pointer_to,
    text_at,
)
from quipc._engine.result import StepResult
from quipc._errors import Error, InputError

# How long the runtime may keep Python from handling a signal.
_POLL_SECONDS = 0.1
# A capsule keeps a pointer to its name, so the name must outlive it.
_DLPACK_CAPSULE_NAME = b"dltensor"
# Python's own API needs the GIL, which cffi would release.
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_INTERRUPTED = "a step was interrupted, so the weights may be wrong; start again from a checkpoint"
_COMBINERS = {lib.QUIPC_SUM: "SUM", lib.QUIPC_MAX: "MAX", lib.QUIPC_MIN: "MIN"}

# Takes a device's index, an address, a number of elements, and PyTorch's names for their type and for the reduction.
AllReduce = Callable[[int, int, int, str, str], None]
# Takes a sharded tensor, a rank, an offset among the tensor's bytes, and the address and size to fill from there.
ReadShard = Callable[[Sharded, int, int, int, int], None]
# An address, a size in bytes, whether it is on a GPU, and that GPU's stream.
Input = tuple[int, int, bool, int]


class Timing(NamedTuple):
    device: int
    kind: str
    name: str
    module: str
    seconds: float
    bytes: float
    flops: float
    dtype: str


@dataclasses.dataclass(frozen=True)
class Peers:
    """How a trainer reaches the other ranks: by NCCL on GPUs, and through a function on the CPU."""

    rank: int = 0
    nccl_ids: bytes | None = None
    all_reduce: AllReduce | None = None


def new_nccl_id() -> bytes:
    identifier = bytearray(lib.QUIPC_NCCL_ID_BYTES)
    check(lib.quipc_nccl_id(ffi.from_buffer(identifier)))
    return bytes(identifier)


def checkpoint_text(folder: bytes) -> bytes:
    """The JSON that was saved with a checkpoint."""
    text = ffi.new("const char **")
    check(lib.quipc_checkpoint_extra(folder, text))
    return bytes_at(text[0])


def _as_callback(signature: str, subject: str, function: Callable[..., None], failures: list[str]) -> Any:
    """An exception cannot cross the runtime, so its text waits in `failures`. Its frames would view freed memory."""

    def callback(context: Any, *arguments: Any) -> int:
        function(*arguments)
        return 0

    def note(kind: type, error: BaseException, traceback: object) -> None:
        failures.append(f"{subject} raised {kind.__name__}: {error}")

    return ffi.callback(signature, callback, error=1, onerror=note)


def _as_all_reduce(all_reduce: AllReduce, failures: list[str]) -> Any:
    def reduce(device: int, data: Any, count: int, dtype: int, combiner: int) -> None:
        all_reduce(device, address_of(data), count, DTYPE_NAMES[dtype], _COMBINERS[combiner])

    return _as_callback("quipc_all_reduce", "The all-reduce", reduce, failures)


def _as_read_shard(owner: "weakref.ref[Runtime]", failures: list[str]) -> Any:
    def read(rank: int, index: int, offset: int, data: Any, size: int) -> None:
        runtime = owner()
        assert runtime
        assert runtime.read_shard
        runtime.read_shard(runtime.artifact.sharded[index], rank, offset, address_of(data), size)

    return _as_callback("quipc_read_shard", "Reading a shard", read, failures)


def _addresses(artifact: Artifact, lent: dict[int, Any]) -> Any:
    addresses = ffi.new("void *[]", artifact.tensor_count)
    for index, tensor in lent.items():
        addresses[index] = pointer_to(tensor.data_ptr())
    return addresses


def _streams(streams: Sequence[int]) -> Any:
    return list(map(pointer_to, streams)) if streams else ffi.NULL


def _inputs(inputs: Sequence[Input]) -> list[tuple[Any, ...]]:
    """As `quipc_input` has them. cffi takes its fields faster by position than by name."""
    return [(pointer_to(address), size, on_device, pointer_to(stream)) for address, size, on_device, stream in inputs]


def _host_tensor(name: str, tensor: Any) -> dict[str, Any]:
    """The fields of a `quipc_host_tensor`, which own what it points at. The tensor is contiguous, or None."""
    fields: dict[str, Any] = {"name": ffi.new("char[]", name.encode())}
    if tensor is not None:
        fields["dtype"], fields["data"] = (
            DTYPES[str(tensor.dtype).removeprefix("torch.")],
            pointer_to(tensor.data_ptr()),
        )
        fields["shape"], fields["rank"] = ffi.new("int64_t[]", list(tensor.shape)), tensor.dim()
    return fields


def _is_exiting_on_interrupt() -> bool:
    return isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not threading.main_thread().is_alive()


def _destroy_trainer(handle: Any, borrowed: list[Any], ending: list[str]) -> None:
    """Takes `borrowed` to keep it alive until the queued work has ended. `ending` gets why that has failed."""
    status = lib.QUIPC_PENDING
    try:
        while status == lib.QUIPC_PENDING and not _is_exiting_on_interrupt():
            status = lib.quipc_trainer_wait(handle)
    finally:
        if status != lib.QUIPC_OK:
            ending.append(_INTERRUPTED if status == lib.QUIPC_PENDING else text_at(lib.quipc_last_error()))
        lib.quipc_trainer_abort(handle)  # only what Ctrl-C did not wait for is left
        lib.quipc_trainer_destroy(handle)


class Runtime(Handle):
    """A `quipc_trainer`. `lent` maps tensor indices to the PyTorch tensors that back them."""

    def __init__(self, artifact: Artifact, ordinals: list[int], lent: dict[int, Any], peers: Peers) -> None:
        # Those that were queued, which the other ranks must have queued too.
        self.runs = 0
        # Checkpoints of sharded tensors need it.
        self.read_shard: ReadShard | None = None
        # Of the callbacks. The first ends the training, so they explain every later error.
        self._failures: list[str] = []
        options = {
            "size": ffi.sizeof("quipc_options"),
            "devices": ffi.new("int[]", ordinals),
            "device_count": len(ordinals),
            "lent": _addresses(artifact, lent),
            "poll_seconds": _POLL_SECONDS,
            "rank": peers.rank,
            "nccl_ids": ffi.from_buffer(peers.nccl_ids) if peers.nccl_ids else ffi.NULL,
            "all_reduce": _as_all_reduce(peers.all_reduce, self._failures) if peers.all_reduce else ffi.NULL,
            "read_shard": _as_read_shard(weakref.ref(self), self._failures) if artifact.sharded else ffi.NULL,
        }
        created = ffi.new("quipc_trainer **")
        check(lib.quipc_trainer_create(artifact.handle, ffi.new("quipc_options *", options), created), self._failures)
        self._handle, self._borrowed = created[0], [options, *lent.values()]
        self._ending: list[str] = []
        self._destroy = weakref.finalize(self, _destroy_trainer, self._handle, self._borrowed, self._ending)
        self._take_up(artifact)

    def _call(self, function: Callable[..., int], *arguments: Any) -> None:
        call(function, (self._handle, *arguments), self._failures)

    def _take_up(self, artifact: Artifact) -> None:
        self.artifact, self.needs_refresh = artifact, True
        self._metric_names = tuple(artifact.tensors(Role.METRIC))

    def reload(self, artifact: Artifact, lent: dict[int, Any]) -> None:
        self.wait()
        self._call(lib.quipc_trainer_reload, artifact.handle, _addresses(artifact, lent))
        self._borrowed[1:] = lent.values()
        self._take_up(artifact)

    def lend(self, lent: dict[int, Any]) -> None:
        """Replaces all that was lent."""
        self._call(lib.quipc_trainer_lend, _addresses(self.artifact, lent))
        self._borrowed[1:] = lent.values()
        self.needs_refresh = True

    def dlpack(self, index: int) -> object:
        """A capsule that the caller must consume."""
        managed = ffi.new("void **")
        self._call(lib.quipc_trainer_tensor_dlpack, index, managed)
        return _new_capsule(address_of(managed[0]), _DLPACK_CAPSULE_NAME, None)

    def set_hyperparameter(self, group: int, name: str, value: float) -> None:
        self._call(lib.quipc_trainer_set_named_hyperparameter, group, name.encode(), value)

    def hyperparameter(self, group: int, name: str) -> float:
        value = ffi.new("double *")
        self._call(lib.quipc_trainer_get_named_hyperparameter, group, name.encode(), value)
        return float(value[0])

    def wait(self) -> None:
        self._call(lib.quipc_trainer_wait)

    def lasting_wait(self) -> Callable[[], None]:
        """Does what `wait` does, without keeping the trainer alive, and even once that is gone."""
        handle, destroy, ending, failures = self._handle, self._destroy, self._ending, self._failures

        def wait() -> None:
            if destroy.alive:
                call(lib.quipc_trainer_wait, (handle,), failures)
            elif ending:
                raise Error(ending[0])

        return wait

    def refresh(self, streams: Sequence[int]) -> None:
        self.needs_refresh = True
        self.wait()
        self._call(lib.quipc_trainer_refresh, _streams(streams))
        self.needs_refresh = False

    def refresh_parameters(self, streams: Sequence[int]) -> None:
        self._call(lib.quipc_trainer_refresh_parameters, _streams(streams))

    def run(self, program: str, inputs: Sequence[Input], streams: Sequence[int]) -> StepResult:
        slot = ffi.new("quipc_result **")
        result = StepResult(slot, self._metric_names, self._failures)
        arguments = self._handle, program.encode(), _inputs(inputs), len(inputs), _streams(streams), slot
        try:
            call(lib.quipc_trainer_run, arguments, self._failures)
        except InputError:  # with several ranks, an index fault is reported after queueing
            self.runs += 1
            raise
        finally:
            self.runs += bool(slot[0])
        return result

    def profile(self, program: str, inputs: Sequence[Input], streams: Sequence[int]) -> list[Timing]:
        self.wait()
        timings, count = ffi.new("const quipc_timing **"), ffi.new("size_t *")
        self._call(
            lib.quipc_trainer_profile, program.encode(), _inputs(inputs), len(inputs), _streams(streams), timings, count
        )
        return [
            Timing(
                t.device,
                text_at(t.kind),
                text_at(t.name),
                text_at(t.module),
                t.seconds,
                t.bytes,
                t.flops,
                DTYPE_NAMES[t.dtype],
            )
            for t in timings[0][0 : count[0]]
        ]

    def save_checkpoint(self, folder: bytes, text: bytes, held: dict[str, Any]) -> None:
        tensors = [_host_tensor(*item) for item in held.items()]
        self._call(lib.quipc_trainer_save_checkpoint_holding, folder, text, tensors, len(tensors))

    def load_checkpoint(self, folder: bytes, held: dict[str, Any], *, hyperparameters: bool) -> None:
        tensors = [_host_tensor(*item) for item in held.items()]
        self._call(lib.quipc_trainer_load_checkpoint_holding, folder, tensors, len(tensors), hyperparameters)
