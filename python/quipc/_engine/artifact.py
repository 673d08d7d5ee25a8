"""A compiled step, and the tensors that it names."""

import enum
import weakref
from typing import NamedTuple

from quipc._engine.library import DTYPE_NAMES, Handle, check, ffi, lib, text_at


class Role(enum.IntEnum):
    """The members of `quipc_role` that Python touches."""

    PARAMETER = lib.QUIPC_ROLE_PARAMETER
    MASTER = lib.QUIPC_ROLE_MASTER
    GRADIENT = lib.QUIPC_ROLE_GRADIENT
    OPTIMIZER_STATE = lib.QUIPC_ROLE_OPTIMIZER_STATE
    FROZEN = lib.QUIPC_ROLE_FROZEN
    BUFFER = lib.QUIPC_ROLE_BUFFER
    INPUT = lib.QUIPC_ROLE_INPUT
    RANDOM_STATE = lib.QUIPC_ROLE_RANDOM_STATE
    INTERNAL = lib.QUIPC_ROLE_INTERNAL
    LOSS_SCALE = lib.QUIPC_ROLE_LOSS_SCALE
    METRIC = lib.QUIPC_ROLE_METRIC


class Sharded(NamedTuple):
    """A tensor of which each rank holds a part."""

    role: int
    name: str
    shape: tuple[int, ...]
    # PyTorch's name for it.
    dtype: str


class Share(NamedTuple):
    """The bytes of a tensor that a rank holds, and where those begin in its memory for it."""

    start: int
    stop: int
    place: int


class Artifact(Handle):
    def __init__(self, data: bytes) -> None:
        loaded = ffi.new("quipc_artifact **")
        check(lib.quipc_artifact_load(data, len(data), loaded))
        self.handle = loaded[0]
        weakref.finalize(self, lib.quipc_artifact_destroy, self.handle)
        self.plan = text_at(lib.quipc_artifact_plan(self.handle))
        self.tensor_count: int = lib.quipc_artifact_tensor_count(self.handle)
        # By tensor index: its device's place in the list of devices.
        self.devices: list[int] = []
        self._indices: dict[tuple[int, str], dict[str, int]] = {}
        self._replicas: dict[int, list[int]] = {}
        # The parameters and frozen tensors from which a refresh derives something.
        self.sources: set[str] = set()
        # The indices of the tensors that lie in the host's pinned memory.
        self.on_host: set[int] = set()
        # By the index of the first replica.
        self.sharded: dict[int, Sharded] = {}
        info, share = ffi.new("quipc_tensor_info *"), ffi.new("quipc_share *")
        for index in range(self.tensor_count):
            check(lib.quipc_artifact_tensor_info(self.handle, index, info))
            name = text_at(info.name)
            self.devices.append(info.device)
            self._replicas.setdefault(info.first, []).append(index)
            self._indices.setdefault((info.role, text_at(info.variant)), {})[name] = info.first
            if lib.quipc_artifact_derives_from(self.handle, index):
                self.sources.add(name)
            if lib.quipc_artifact_on_host(self.handle, index):
                self.on_host.add(index)
            check(lib.quipc_artifact_tensor_share(self.handle, index, 0, share))
            if share.is_sharded:
                shape = tuple(info.shape[0 : info.rank])
                self.sharded[info.first] = Sharded(info.role, name, shape, DTYPE_NAMES[info.dtype])

    def share(self, index: int, rank: int) -> Share:
        share = ffi.new("quipc_share *")
        check(lib.quipc_artifact_tensor_share(self.handle, index, rank, share))
        return Share(share.offset, share.offset + share.bytes, share.place)

    def tensors(self, role: Role, variant: str = "") -> dict[str, int]:
        """The index of the first replica of each tensor of that role, by name and in the artifact's order."""
        return self._indices.get((role, variant), {})

    def optimizer_state(self, slot: str) -> dict[str, int]:
        """The same for one slot, such as "first_moment", by the parameters' names."""
        return self._in_slot(Role.OPTIMIZER_STATE, slot)

    def results(self, graph: str) -> dict[str, int]:
        """The same for the tensors that a graph returns, such as "eval:length128". The next run overwrites them."""
        return self._in_slot(Role.INTERNAL, graph)

    def routes(self, graph: str) -> list[int]:
        """The results that hold each layer's choices of experts, where the compiler reports them."""
        results = self.results(graph)
        names = (f"quipc.route{number}" for number in range(len(results)))
        return [results[name] for name in names if name in results]

    def _in_slot(self, role: Role, slot: str) -> dict[str, int]:
        tensors, prefix = self.tensors(role), f"{slot}/"
        return {name.removeprefix(prefix): index for name, index in tensors.items() if name.startswith(prefix)}

    def replicas(self, first: int) -> list[int]:
        """The first included."""
        return self._replicas[first]
