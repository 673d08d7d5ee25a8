"""The processes that train one model together, and what they tell each other through Gloo."""

import contextlib
import ctypes
import datetime
import functools
import hashlib
import itertools
import json
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from quipc._devices.addresses import choose_address
from quipc._errors import CompileError, Error, InputError, VerificationError
from quipc._support import private

_DEFAULT_TIMEOUT_SECONDS = 600
_INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"
_POLL_INTERVAL = datetime.timedelta(seconds=0.1)
# A message of this size, as those before each step are, takes one round.
_SHORT_MESSAGE = 256
_LENGTH_BYTES = 8
# Set on an exception that the other ranks have been told of, or have raised too.
_KNOWN_TO_ALL = "_quipc_known_to_all_ranks"
_SHARED_ERRORS = {kind.__name__: kind for kind in (CompileError, InputError, VerificationError)}

# What a rank sent before it reached its end arrives within this many seconds.
_LAST_WORDS_SECONDS = 5

_connections = itertools.count()
# When each rank said that its script had ended. It then only stays for its shards' sake.
ended: dict[int, float] = {}


def count_ranks() -> int:
    """Those of the default process group, or else those that torchrun started."""
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE") or 1)


def timeout() -> datetime.timedelta:
    return datetime.timedelta(seconds=float(os.environ.get("QUIPC_TIMEOUT") or _DEFAULT_TIMEOUT_SECONDS))


@functools.cache
def _launchers_store() -> tuple[Any, int]:
    """Leaves the default process group for the user to make."""
    store, rank, _ = next(rendezvous("env://", timeout=timeout()))
    return private.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store), rank


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def _known_to_all(error: Exception) -> Exception:
    setattr(error, _KNOWN_TO_ALL, True)
    return error


class Ranks:
    """With one rank nothing is sent. The Gloo groups are its own, so the user's collectives never pair with these."""

    def __init__(self, count: int = 1) -> None:
        self.count, self.rank, self._groups = count, 0, itertools.count()
        if count > 1:
            with self.reaching_others():
                store, self.rank = (
                    (private.default_store(), dist.get_rank()) if dist.is_initialized() else _launchers_store()
                )
                self._store = private.PrefixStore(f"quipc/{next(_connections)}", store)
                self._address = choose_address(self._store, self.rank, count)
            self._group = self.connect()

    def connect(self) -> Any:
        """Only once all ranks have arrived, so that a failure is the network's."""
        # Under a name that was used before, a rank could read a peer's address in the earlier group.
        store = private.PrefixStore(f"group{next(self._groups)}", self._store)
        interfaces = os.environ.get(_INTERFACE_VARIABLE)
        try:
            return private.gloo_group(store, self.rank, self.count, timeout(), None if interfaces else self._address)
        except RuntimeError as error:
            place = f"{_INTERFACE_VARIABLE}={interfaces}" if interfaces else self._address or "its host name"
            raise _known_to_all(
                Error(
                    f"all {self.count} ranks are running, but Gloo cannot connect them; rank {self.rank} listens at "
                    f"{place}. Set {_INTERFACE_VARIABLE} on each machine to an interface that the others can reach, "
                    f"and check their firewalls. {error}"
                )
            ) from error

    @contextlib.contextmanager
    def reaching_others(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, ValueError, OSError) as error:
            raise _known_to_all(
                Error(
                    f"cannot reach all {self.count} ranks: one has died, or has not made the same call to quipc "
                    f"within {timeout().total_seconds():g} s. {error}"
                )
            ) from error

    def _wait(self, work: Any) -> None:
        """In short waits, between which Python handles signals."""
        with self.reaching_others():
            while not work.is_completed():
                for rank, moment in list(ended.items()):
                    if time.monotonic() > moment + _LAST_WORDS_SECONDS:
                        raise RuntimeError(f"Rank {rank} has reached the end of its script")
                with contextlib.suppress(RuntimeError):
                    work.wait(_POLL_INTERVAL)
            work.wait()

    def gather_tensor(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        """Each rank's tensor of this shape and type, on the host."""
        if self.count == 1:
            return [tensor]
        mine = tensor.detach().cpu().contiguous()
        gathered = [torch.empty_like(mine) for _ in range(self.count)]
        self._wait(self._group.allgather([list(map(_as_bytes, gathered))], [_as_bytes(mine)]))
        return gathered

    def broadcast(self, tensor: torch.Tensor) -> None:
        """Overwrites the tensor with rank 0's."""
        if tensor.numel():
            host = tensor.detach().cpu().contiguous()
            self._wait(self._group.broadcast([_as_bytes(host)]))
            if self.rank and host.data_ptr() != tensor.data_ptr():
                tensor.data.copy_(host)

    def _exchange(self, message: dict[str, Any]) -> list[dict[str, Any]]:
        text = json.dumps(message).encode()
        packet, size = len(text).to_bytes(_LENGTH_BYTES) + text, _SHORT_MESSAGE
        while True:
            mine = torch.frombuffer(bytearray(packet[:size].ljust(size)), dtype=torch.uint8)
            packets = [ctypes.string_at(theirs.data_ptr(), size) for theirs in self.gather_tensor(mine)]
            longest = _LENGTH_BYTES + max(int.from_bytes(theirs[:_LENGTH_BYTES]) for theirs in packets)
            if longest <= size:
                return [json.loads(theirs[_LENGTH_BYTES:]) for theirs in packets]
            size = longest

    def gather(self, activity: str, value: Any = None) -> list[Any]:
        """Each rank's JSON value. Raises if another rank has failed, or is at another activity."""
        if self.count == 1:
            return [value]
        messages = self._exchange({"activity": activity, "value": value})
        for rank, message in enumerate(messages):
            if "error" in message:
                kind = _SHARED_ERRORS.get(message["kind"], Error)
                raise _known_to_all(kind(f"on rank {rank}: {message['error']}"))
        activities = [message["activity"] for message in messages]
        for rank, theirs in enumerate(activities):
            if theirs != activities[0]:
                raise _known_to_all(
                    Error(f"rank 0 is at {activities[0]}, but rank {rank} at {theirs}: all must make the same calls")
                )
        return [message["value"] for message in messages]

    def require_equal(self, facts: dict[str, Any]) -> None:
        """Refuses ranks that would compile different programs, and names the first fact that differs."""
        first, *others = self.gather("compile", facts)
        for rank, theirs in enumerate(others, 1):
            for name in first | theirs:
                if first.get(name) != theirs.get(name):
                    raise CompileError(
                        f"the programs of ranks 0 and {rank} differ in {name}: "
                        f"{first.get(name, 'absent')} against {theirs.get(name, 'absent')}"
                    )

    def share(self, error: Exception) -> None:
        """Raises this rank's error in the others' next `gather` too, where they would wait for it."""
        if self.count > 1 and not hasattr(error, _KNOWN_TO_ALL):
            kind = "CompileError" if isinstance(error, CompileError) else type(error).__name__
            with contextlib.suppress(Error):
                self._exchange({"kind": kind, "error": str(_known_to_all(error))})

    @contextlib.contextmanager
    def sharing_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.share(error)
            raise

    def all_reducer(self, devices: int) -> Callable[[int, torch.Tensor, str], None]:
        """For the CPU target, whose devices reduce at once. Takes a device, a tensor and a `ReduceOp`'s name."""
        self.gather("compile")
        groups = [self.connect() for _ in range(devices)]

        def all_reduce(device: int, tensor: torch.Tensor, reduction: str) -> None:
            groups[device].allreduce(tensor, getattr(dist.ReduceOp, reduction)).wait()

        return all_reduce

    def own_seed(self, seed: int) -> int:
        """A signed 64-bit seed, which differs from rank to rank and is `seed` on the first."""
        bits = int(digest([seed % 2**64, self.rank]), 16) if self.rank else seed % 2**64
        return bits - 2**64 if bits >= 2**63 else bits


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(-1).view(torch.uint8)
