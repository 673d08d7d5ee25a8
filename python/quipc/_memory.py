"""Makes the model's tensors and the runtime's the same memory, and keeps them so."""

import contextlib
import ctypes
import operator
import tempfile
from collections.abc import Iterator

import torch
from torch.utils.dlpack import from_dlpack

from quipc._errors import Error
from quipc._runtime import Artifact, Role, Runtime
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
def parked_on_disk(tensors: ModelTensors, device: torch.device) -> Iterator[None]:
    """Clears a GPU of the trainable weights, for `adopt` to bring them back. An error does so too."""
    parked = [tensors.by_name[name] for name in tensors.trainable]
    parked = [tensor for tensor in parked if tensor.device == device and tensor.numel()]
    try:
        try:
            for tensor in parked:
                tensor.data = _park(tensor)
        except OSError as error:
            raise Error(
                f"{device} has no room for two copies of the trainable weights, and they cannot wait in "
                f"{tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to another folder"
            ) from error
        torch.cuda.empty_cache()
        yield
    except BaseException:
        for tensor in parked:
            tensor.data = tensor.data.to(device)
        raise


class ModelMemory:
    """Creating it allocates, but leaves the model as it is until `adopt`."""

    def __init__(self, artifact: Artifact, tensors: ModelTensors, device: torch.device) -> None:
        self._tensors = tensors
        self._device = device
        # Where the runtime reads each tensor.
        self._homes: dict[str, torch.Tensor] = {}
        self.runtime = Runtime(artifact, device.index or 0, self._lend(artifact))
        for name, index in artifact.tensors(Role.PARAMETER).items():
            self._homes[name] = view(self.runtime, index)

    def _lend(self, artifact: Artifact) -> dict[int, torch.Tensor]:
        lent = {}
        for name, index in (artifact.tensors(Role.FROZEN) | artifact.tensors(Role.BUFFER)).items():
            if name not in self._homes:
                tensor = self._tensors.by_name[name].detach()
                if not can_lend(tensor, self._device):
                    tensor = self._allocate(name, tensor)
                self._homes[name] = tensor
            lent[index] = self._homes[name]
        return lent

    def _allocate(self, name: str, like: torch.Tensor) -> torch.Tensor:
        try:
            return torch.empty(like.shape, dtype=like.dtype, device=self._device)
        except torch.OutOfMemoryError as error:
            raise Error(f"{self._device} has no room for {name}: {error}") from error

    def reload(self, artifact: Artifact) -> None:
        self.runtime.reload(artifact, self._lend(artifact))

    def adopt(self) -> None:
        """Copies in each tensor that is not where the runtime reads it, and points it there."""
        tensors, buffers = self._tensors, self.runtime.artifact.tensors(Role.BUFFER)
        storages = {home.untyped_storage().data_ptr() for home in self._homes.values()}
        displaced: dict[str, torch.Tensor] = {}
        for name, home in self._homes.items():
            tensor = tensors.by_name[name]
            if (tensor.shape, tensor.dtype) != (home.shape, home.dtype):
                raise Error(
                    f"{name} was compiled as {home.dtype} of shape {list(home.shape)}, but is now "
                    f"{tensor.dtype} of shape {list(tensor.shape)}: compile again"
                )
            if tensor.data_ptr() != home.data_ptr() or not tensor.is_contiguous():
                # Two tensors may have swapped places.
                displaced[name] = tensor.clone() if tensor.untyped_storage().data_ptr() in storages else tensor
        for name, source in displaced.items():
            self._homes[name].data.copy_(source)
            if name not in tensors.captured or name in buffers:
                self._point(tensors.by_name[name], self._homes[name])
        # What the step never reads moves too, so that the model still runs eagerly.
        for name in tensors.by_name.keys() - self._homes.keys() - tensors.captured:
            if tensors.by_name[name].device != self._device:
                self._point(tensors.by_name[name], tensors.by_name[name].to(self._device))
        self._remember()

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
        self._bound = [by_name[name] for name in self._homes]
        self._addresses = list(map(_address, self._bound))
        self._versioned = [tensor for tensor in self._bound if not tensor.is_inference()]
        self._version_sum = sum(map(_version, self._versioned))
        self._written = [by_name[name] for role in (Role.PARAMETER, Role.BUFFER) for name in artifact.tensors(role)]

    def changed(self) -> bool:
        """Whether anything but this trainer has touched the model. Runs before every step."""
        return (
            sum(map(_version, self._versioned)) != self._version_sum
            or list(map(_address, self._bound)) != self._addresses
            or list(map(_requires_grad, self._parameters)) != self._flags
            or self._entries.changed()
        )

    def note_step(self) -> None:
        """Tells autograd, and other trainers that read these tensors, that they were written."""
        torch._C._increment_version(self._written)
        self._version_sum = sum(map(_version, self._versioned))
