"""Keeps the model, the optimizer and the runtime one state, which is the same on all ranks."""

import contextlib
import ctypes
from collections.abc import Iterator

import torch

from quipc._memory import ModelMemory, view
from quipc._optimizer import OptimizerLink
from quipc._ranks import Ranks
from quipc._runtime import Artifact, Input, Peers, Role, new_nccl_id
from quipc._tensors import ModelTensors


@contextlib.contextmanager
def editing_state() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad():
        yield


def _find_peers(ranks: Ranks, devices: list[torch.device]) -> Peers:
    if ranks.count == 1:
        return Peers()
    if devices[0].type == "cuda":
        identifiers = None if ranks.rank else b"".join(new_nccl_id() for _ in devices).hex()
        return Peers(ranks.rank, nccl_ids=bytes.fromhex(ranks.gather("compile", identifiers)[0]))
    reduce = ranks.all_reducer(len(devices))

    def all_reduce(device: int, address: int, count: int, dtype_name: str, combiner: int) -> None:
        dtype = getattr(torch, dtype_name)
        memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
        reduce(device, torch.frombuffer(memory, dtype=dtype), combiner)

    return Peers(ranks.rank, all_reduce=all_reduce)


class Binding:
    """Creating it allocates, but leaves the model and the optimizer as they are until `refresh`."""

    def __init__(
        self,
        artifact: Artifact,
        tensors: ModelTensors,
        optimizer: OptimizerLink,
        devices: list[torch.device],
        ranks: Ranks,
    ) -> None:
        self._tensors, self._optimizer, self._devices, self._ranks = tensors, optimizer, devices, ranks
        self._ordinals = [device.index for device in devices if device.type == "cuda"]
        self._memory = ModelMemory(artifact, tensors, devices, _find_peers(ranks, devices))
        self.runtime = self._memory.runtime
        self.homes = self._memory.homes
        optimizer.attach(self.runtime)
        # What this rank has edited and the others have not heard of.
        self._unshared: set[str] = set()
        self._is_optimizer_unshared = False

    def views(self, role: Role) -> dict[str, torch.Tensor]:
        """Of each tensor's first replica."""
        return {name: view(self.runtime, index) for name, index in self.runtime.artifact.tensors(role).items()}

    def replicas(self, role: Role) -> list[torch.Tensor]:
        artifact = self.runtime.artifact
        return [
            view(self.runtime, index) for first in artifact.tensors(role).values() for index in artifact.replicas(first)
        ]

    def streams(self) -> list[int]:
        return list(map(torch._C._cuda_getCurrentRawStream, self._ordinals)) if self._ordinals else []

    def describe_inputs(self, tensors: list[torch.Tensor]) -> list[Input]:
        """Replaces each tensor that the runtime cannot read where it is with a copy, which the list keeps alive."""
        inputs = []
        for position, tensor in enumerate(tensors):
            on_gpu = tensor.is_cuda and bool(self._ordinals)
            tensors[position] = tensor = (tensor if on_gpu else tensor.cpu()).contiguous()
            stream = torch._C._cuda_getCurrentRawStream(tensor.get_device()) if on_gpu else 0
            inputs.append((tensor.data_ptr(), tensor.nbytes, on_gpu, stream))
        return inputs

    def wait(self) -> None:
        """For the runtime's work and for PyTorch's."""
        self.runtime.wait()
        for ordinal in self._ordinals:
            torch.cuda.current_stream(ordinal).synchronize()

    def set_seed(self, seed: int) -> None:
        with editing_state():
            for state in self.replicas(Role.RANDOM_STATE):
                state[0] = self._ranks.own_seed(seed)

    def reload(self, artifact: Artifact) -> None:
        torch.cuda.empty_cache()
        try:
            with editing_state():
                self._memory.reload(artifact)
        finally:
            self.refresh()  # after a failure, back to the programs that it had

    def refresh(self) -> None:
        self._tensors.follow_replacements()
        self.runtime.wait()  # Ctrl-C can end this wait, but not those of PyTorch's copies
        with editing_state():
            self._optimizer.adopt_state()
            self._memory.adopt()
        self.runtime.refresh(self.streams())

    def follow_edits(self) -> None:
        """Runs before every step."""
        is_optimizer_edited = self._optimizer.state_changed()
        if is_optimizer_edited or self._memory.changed():
            self._tensors.follow_replacements()
            self._unshared |= self._memory.edited()
            self._is_optimizer_unshared |= is_optimizer_edited
            self.refresh()

    def note_unseen_edits(self) -> None:
        self._unshared, self._is_optimizer_unshared = set(self._tensors.by_name), True

    def unshared_edits(self) -> tuple[list[str], bool]:
        """The model's tensors, and whether the optimizer's state is among them."""
        return sorted(self._unshared - self._tensors.captured), self._is_optimizer_unshared

    def take_first_ranks(self, names: set[str], *, optimizer: bool) -> None:
        """All ranks call this with the same arguments. It changes the memory that `refresh` has already adopted."""
        self._unshared, self._is_optimizer_unshared = set(), False
        masters, by_name = self.views(Role.MASTER), self._tensors.by_name
        shared = [by_name[name] for name in sorted(names)] + [masters[name] for name in sorted(names & masters.keys())]
        has_state = optimizer and any(self._ranks.gather("sharing the weights", self._optimizer.has_state()))
        with editing_state():
            for tensor in shared + (self._optimizer.state_tensors() if has_state else []):
                self._ranks.broadcast(tensor)
            if has_state:
                self._optimizer.publish_state()
        self._memory.note_step()
        self.refresh()

    def note_step(self) -> None:
        self._memory.note_step()
        self._optimizer.note_step()

    def note_loaded(self) -> None:
        """The runtime has overwritten its tensors with a checkpoint's, which hold the first rank's seed."""
        self._unshared, self._is_optimizer_unshared = set(), False
        self._memory.note_step()
        with editing_state():
            self._optimizer.publish_state()
        for state in self.views(Role.RANDOM_STATE).values():
            self.set_seed(int(state[0]))
        self.refresh()
