"""Makes the model's tensors and the runtime's the same memory, and keeps them so."""

import contextlib
import ctypes
import operator
import tempfile
from collections.abc import Iterator

import torch
from torch.utils.dlpack import from_dlpack

from quipc import _progress
from quipc._errors import Error
from quipc._runtime import Artifact, Peers, Role, Runtime
from quipc._spread import run_across_devices
from quipc._tensors import ModelTensors

_LENT_ALIGNMENT = 16
_version = operator.attrgetter("_version")
_requires_grad = operator.attrgetter("requires_grad")
_address = torch.Tensor.data_ptr


def view(runtime: Runtime, index: int) -> torch.Tensor:
    """A tensor with a storage of its own, which keeps the runtime's memory alive."""
    return from_dlpack(runtime.dlpack(index))


def can_lend(tensor: torch.Tensor, device: torch.device) -> bool:
    """Whether the runtime can read a frozen tensor where it is."""
    return tensor.device == device and tensor.is_contiguous() and tensor.data_ptr() % _LENT_ALIGNMENT == 0


def _park(tensor: torch.Tensor) -> torch.Tensor:
    """A copy in a mapped file, which takes no memory until it is read and goes with the tensor."""
    host = tensor.detach().contiguous().cpu()
    with tempfile.NamedTemporaryFile(prefix="quipc-") as file:
        file.write((ctypes.c_char * host.nbytes).from_address(host.data_ptr()))
        file.flush()
        return torch.from_file(file.name, size=host.numel(), dtype=host.dtype).view(host.shape)


@contextlib.contextmanager
def parked_on_disk(tensors: list[torch.Tensor]) -> Iterator[None]:
    """Clears the GPUs of these weights, for `adopt` to bring them back. An error does so too."""
    parked = [(tensor, tensor.device) for tensor in tensors if tensor.numel()]
    try:
        for tensor, device in parked:
            try:
                tensor.data = _park(tensor)
            except OSError as error:
                raise Error(
                    f"{device} has no room for two copies of the weights, and they cannot wait in "
                    f"{tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to another folder"
                ) from error
        torch.cuda.empty_cache()
        yield
    except BaseException:
        for tensor, device in parked:
            tensor.data = tensor.data.to(device)
        raise


def destinations(artifact: Artifact, devices: list[torch.device]) -> dict[str, torch.device]:
    """Where each of the model's tensors goes: to its first replica."""
    return {
        name: devices[artifact.devices[index]]
        for role in (Role.PARAMETER, Role.FROZEN, Role.BUFFER)
        for name, index in artifact.tensors(role).items()
    }


class ModelMemory:
    """Creating it allocates, but leaves the model as it is until `adopt`."""

    def __init__(self, artifact: Artifact, tensors: ModelTensors, devices: list[torch.device], peers: Peers) -> None:
        self._tensors = tensors
        self._devices = devices
        # Where the runtime reads each tensor.
        self.homes: dict[str, torch.Tensor] = {}
        # Where other cards read a frozen one.
        self._copies: dict[tuple[str, torch.device], torch.Tensor] = {}
        self._bound: dict[str, torch.Tensor] = {}
        self.runtime = Runtime(artifact, [device.index or 0 for device in devices], self._lend(artifact), peers)
        for name, index in artifact.tensors(Role.PARAMETER).items():
            self.homes[name] = view(self.runtime, index)

    def _lend(self, artifact: Artifact) -> dict[int, torch.Tensor]:
        lent = {index: name for name, index in artifact.tensors(Role.BUFFER).items()}
        for name, first in artifact.tensors(Role.FROZEN).items():
            lent |= dict.fromkeys(artifact.replicas(first), name)
        return {index: self._memory_for(name, self._devices[artifact.devices[index]]) for index, name in lent.items()}

    def _memory_for(self, name: str, device: torch.device) -> torch.Tensor:
        tensor = self._tensors.by_name[name].detach()
        if name not in self.homes:
            self.homes[name] = tensor if can_lend(tensor, device) else self._allocate(name, tensor, device)
        if self.homes[name].device == device:
            return self.homes[name]
        if (name, device) not in self._copies:
            self._copies[name, device] = self._allocate(name, tensor, device)
        return self._copies[name, device]

    @staticmethod
    def _allocate(name: str, like: torch.Tensor, device: torch.device) -> torch.Tensor:
        try:
            return torch.empty(like.shape, dtype=like.dtype, device=device)
        except torch.OutOfMemoryError as error:
            raise Error(f"{device} has no room for {name}: {error}") from error

    def reload(self, artifact: Artifact) -> None:
        self.runtime.reload(artifact, self._lend(artifact))

    def adopt(self) -> None:
        """Copies in each tensor that is not where the runtime reads it, and points it there."""
        tensors, buffers = self._tensors, self.runtime.artifact.tensors(Role.BUFFER)
        displaced = self._find_displaced()
        # The first time, this is most of what loading takes.
        for name in displaced if self._bound else _progress.counted("load", list(displaced)):
            self.homes[name].data.copy_(displaced[name])
            if name not in tensors.captured or name in buffers:
                self._point(tensors.by_name[name], self.homes[name])
        for (name, _), copy in self._copies.items():
            copy.copy_(self.homes[name])
        self._move_unread()
        if tensors.is_spread:
            run_across_devices(tensors.model)
        self._remember()

    def _find_displaced(self) -> dict[str, torch.Tensor]:
        storages = {home.untyped_storage().data_ptr() for home in self.homes.values()}
        displaced = {}
        for name, home in self.homes.items():
            tensor = self._tensors.by_name[name]
            if (tensor.shape, tensor.dtype) != (home.shape, home.dtype):
                raise Error(
                    f"{name} was compiled as {home.dtype} of shape {list(home.shape)}, but is now "
                    f"{tensor.dtype} of shape {list(tensor.shape)}: compile again"
                )
            if tensor.data_ptr() != home.data_ptr() or not tensor.is_contiguous():
                # Two tensors may have swapped places.
                displaced[name] = tensor.clone() if tensor.untyped_storage().data_ptr() in storages else tensor
        return displaced

    def _move_unread(self) -> None:
        """What the step never reads joins its neighbour, so that the model still runs eagerly."""
        device = self._devices[0]
        for name, _, _ in self._tensors.slots:
            tensor = self._tensors.by_name[name]
            if tensor.device not in self._devices:
                self._point(tensor, tensor.to(device))
            device = tensor.device

    @staticmethod
    def _point(tensor: torch.Tensor, home: torch.Tensor) -> None:
        tensor.data = home
        if tensor.grad is not None and tensor.grad.device != home.device:
            tensor.grad = tensor.grad.to(home.device)

    def _remember(self) -> None:
        by_name, artifact = self._tensors.by_name, self.runtime.artifact
        self._entries = self._tensors.watch()
        self._parameters = [by_name[name] for name in self._tensors.parameters]
        self._flags = list(map(_requires_grad, self._parameters))
        self._bound = {name: by_name[name] for name in self.homes}
        self._addresses = list(map(_address, self._bound.values()))
        self._versioned = {name: tensor for name, tensor in self._bound.items() if not tensor.is_inference()}
        self._versions = list(map(_version, self._versioned.values()))
        self._written = [by_name[name] for role in (Role.PARAMETER, Role.BUFFER) for name in artifact.tensors(role)]

    def changed(self) -> bool:
        """Whether anything but this trainer has touched the model. Runs before every step."""
        return (
            list(map(_version, self._versioned.values())) != self._versions
            or list(map(_address, self._bound.values())) != self._addresses
            or list(map(_requires_grad, self._parameters)) != self._flags
            or self._entries.changed()
        )

    def edited(self) -> set[str]:
        """The tensors that were written or replaced since `adopt`."""
        by_name = self._tensors.by_name
        moved = (name for name, old in zip(self._bound, self._addresses, strict=True) if _address(by_name[name]) != old)
        versions = zip(self._versioned.items(), self._versions, strict=True)
        return {*moved, *(name for (name, tensor), old in versions if _version(tensor) != old)}

    def note_step(self) -> None:
        """Tells autograd, and other trainers that read these tensors, that they were written."""
        torch._C._increment_version(self._written)
        self._versions = list(map(_version, self._versioned.values()))
