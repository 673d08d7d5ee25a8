"""Keeps the sharded tensors of the model and the optimizer in step with the ranks' shards.

What a step writes has a mirror. A frozen tensor stays whole on the host, and each rank copies its share from there.
"""

import math
from collections.abc import Collection

import torch

from quipc._binding.mirror import Mirror, Source, flat_bytes, take_share
from quipc._binding.views import view
from quipc._devices.exchange import Exchange, host_bytes
from quipc._devices.ranks import Ranks
from quipc._engine.artifact import Role, Sharded
from quipc._engine.runtime import Runtime
from quipc._errors import Error
from quipc._tensors.model import ModelTensors
from quipc._tensors.tripwire import editing_state, fill, hold_back

_WRITTEN_ROLES = (Role.PARAMETER, Role.MASTER, Role.OPTIMIZER_STATE, Role.GRADIENT)


class Shards:
    """All ranks make it together. Without sharded tensors it does nothing."""

    def __init__(self, runtime: Runtime, tensors: ModelTensors, ranks: Ranks, gpus: list[int]) -> None:
        self._tensors, self._ranks, artifact = tensors, ranks, runtime.artifact
        self._mirrors: dict[Sharded, Mirror] = {}
        self._opened: set[int] = set()
        # The trainable ones.
        self.weights: dict[str, Mirror] = {}
        self._exchange: Exchange | None = None
        # The trainable ones that are whole, which the ranks gather after the update.
        self._gathered: list[str] = []
        if not artifact.sharded:
            return
        self._gathered = [name for name, i in artifact.tensors(Role.PARAMETER).items() if i not in artifact.sharded]
        self._wait = runtime.lasting_wait()
        written = {index: tensor for index, tensor in artifact.sharded.items() if tensor.role in _WRITTEN_ROLES}
        memories = [flat_bytes(view(runtime, index)) for index in written]
        self._exchange, runtime.read_shard = Exchange(ranks, memories, gpus), self._read_shard
        for number, (index, tensor) in enumerate(written.items()):
            source = Source(self._exchange, number, [artifact.share(index, rank) for rank in range(ranks.count)])
            mirror = Mirror(source, memories[number], tensor.shape, getattr(torch, tensor.dtype), self._opened)
            self._mirrors[tensor] = mirror
            if tensor.role == Role.PARAMETER:
                self.weights[tensor.name] = mirror
                mirror.adopt(tensors.by_name[tensor.name])

    def mirror(self, tensor: Sharded) -> Mirror:
        return self._mirrors[tensor]

    def _read_shard(self, tensor: Sharded, rank: int, offset: int, address: int, size: int) -> None:
        destination = host_bytes(address, size)
        if tensor.role == Role.FROZEN:
            destination.copy_(flat_bytes(self._tensors.by_name[tensor.name])[offset : offset + size])
        else:
            self._mirrors[tensor].source.read_part(rank, offset, destination)

    def fill_others(self) -> None:
        """Those of the model's tensors that another trainer has left hollow."""
        for name, tensor in self._tensors.by_name.items():
            if name not in self.weights or not self.weights[name].fills(tensor):
                fill(tensor)

    def take_frozen(self, runtime: Runtime, names: Collection[str]) -> None:
        """Copies this rank's share of those among them that are frozen and sharded."""
        artifact = runtime.artifact
        for first, tensor in artifact.sharded.items() if names else ():
            for index in artifact.replicas(first) if tensor.role == Role.FROZEN and tensor.name in names else ():
                runtime.wait()
                share = artifact.share(index, self._ranks.rank)
                take_share(flat_bytes(view(runtime, index)), self._tensors.by_name[tensor.name], share)

    @property
    def may_be_edited(self) -> bool:
        return bool(self._opened)

    def _open_mirrors(self) -> dict[int, Mirror]:
        return {number: mirror for number, mirror in enumerate(self._mirrors.values()) if id(mirror) in self._opened}

    def take_edits(self) -> bool:
        """Gives the shards what the first rank's mirrors hold. All ranks call this. Tells whether any has changed."""
        if not self._exchange:
            return False
        mirrors, changed = list(self._mirrors.values()), set()
        for number in sorted(set().union(*self._ranks.gather("sharing the weights", list(self._open_mirrors())))):
            mirror = mirrors[number]
            descriptions = self._ranks.gather("sharing the weights", mirror.describe())
            if descriptions.count(None) < len(descriptions):
                mirror.take_first_ranks(descriptions, self._ranks)
                changed.add(number)
        self._exchange.advance()
        for number, mirror in self._open_mirrors().items():
            mirror.close(has_changed=number in changed)
        return bool(changed)

    def note_written(self) -> None:
        """All ranks call this after the runtime has written the shards, or queued that."""
        if self._exchange:
            self._exchange.advance()
        if self._opened:
            with editing_state():
                for mirror in self._open_mirrors().values():
                    mirror.close(has_changed=True)

    def guard_gathered(self, exposed: Collection[str]) -> None:
        """After a step. A rank that dies in the gather leaves these weights wrong, so none is used before its end.

        The `exposed` ones can be read unseen, so it waits at once, and a failure spoils them.
        """
        if not self._gathered:
            return
        tensors = {name: self._tensors.by_name[name] for name in self._gathered}
        unguarded = [tensor for name, tensor in tensors.items() if not hold_back(tensor, self._wait) or name in exposed]
        try:
            if unguarded:
                self._wait()
        except Error:
            with editing_state():
                for tensor in unguarded:
                    tensor.data.fill_(math.nan)
            raise

    def join_gradients(self) -> dict[str, torch.Tensor]:
        """All ranks call this after a run."""
        assert self._exchange
        self._exchange.advance()
        joined = {
            tensor.name: mirror.read() for tensor, mirror in self._mirrors.items() if tensor.role == Role.GRADIENT
        }
        self._ranks.gather("joining the gradients")  # the next run overwrites them
        return joined
