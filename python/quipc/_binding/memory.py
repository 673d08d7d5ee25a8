"""Makes the model's tensors and the runtime's the same memory, and keeps them so.

Each tensor has a *home*, where the runtime reads it, and normally lies there. Moving it home must go unseen: it may not
part the tensor from an alias, nor overwrite what an alias of the home shows. Until it can move, a tensor is a *guest*,
which is copied in before each call and out after each step.
"""

import contextlib
import ctypes
import gc
import tempfile
from collections.abc import Collection, Iterator
from itertools import chain

import torch

from quipc._binding.views import lies_on_host, view
from quipc._engine.artifact import Artifact, Role
from quipc._engine.runtime import Peers, Runtime
from quipc._errors import CompileError, Error, Restructured
from quipc._spread import run_across_devices
from quipc._support import private, progress
from quipc._tensors import transfer
from quipc._tensors.aliases import Aliases, is_sole_holder, kept_alias, overlapping
from quipc._tensors.model import ModelTensors
from quipc._tensors.watch import TensorWatch

_LENT_ALIGNMENT = 16
_MODEL_ROLES = (Role.PARAMETER, Role.FROZEN, Role.BUFFER)


def can_lend(tensor: torch.Tensor, device: torch.device) -> bool:
    """Whether the runtime can read a frozen tensor where it is."""
    is_there = tensor.device == device and not lies_on_host(tensor)
    return is_there and tensor.is_contiguous() and tensor.data_ptr() % _LENT_ALIGNMENT == 0


def _park(tensor: torch.Tensor) -> torch.Tensor:
    """A copy in a mapped file, which takes no memory until it is read and goes with the tensor."""
    host = tensor.detach().contiguous().cpu()
    with tempfile.NamedTemporaryFile(prefix="quipc-") as file:
        file.write((ctypes.c_char * host.nbytes).from_address(host.data_ptr()))
        file.flush()
        return torch.from_file(file.name, size=host.numel(), dtype=host.dtype).view(host.shape)


@contextlib.contextmanager
def parked_on_disk(tensors: list[torch.Tensor]) -> Iterator[None]:
    """Clears the GPUs of these weights, to be brought back as they move home. An error brings them back too."""
    bound = Aliases({str(position): tensor for position, tensor in enumerate(tensors)}).bound
    parked = [(t, t.device) for position, t in enumerate(tensors) if t.numel() and str(position) not in bound]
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


def destinations(artifact: Artifact, devices: list[torch.device]) -> dict[str, torch.device | None]:
    """Where each of the model's tensors goes: to its first replica. None is the host's memory."""
    return {
        name: None if index in artifact.on_host or index in artifact.sharded else devices[artifact.devices[index]]
        for role in _MODEL_ROLES
        for name, index in artifact.tensors(role).items()
    }


def _set_aside(tensor: torch.Tensor) -> torch.Tensor:
    try:
        return tensor.clone()
    except torch.OutOfMemoryError:
        return tensor.cpu()


def _point(tensor: torch.Tensor, memory: torch.Tensor) -> None:
    tensor.data = memory
    if tensor.grad is not None and tensor.grad.device != memory.device:
        tensor.grad = transfer.move(tensor.grad, memory.device)


def _move_to_host(tensor: torch.Tensor) -> None:
    """Like `model.to`, it parts the tensor from its aliases."""
    if not tensor.is_cpu or Aliases({"": tensor}).bound:
        _point(tensor, tensor.to("cpu", copy=True))


def _refuse_shared_writes(pairs: list[tuple[str, str]], artifact: Artifact) -> None:
    """Within a step each tensor has memory of its own. Only the update, which comes last, may be seen by another."""
    buffers, parameters = artifact.tensors(Role.BUFFER), artifact.tensors(Role.PARAMETER)
    read = {name for role in _MODEL_ROLES for name in artifact.tensors(role)} if pairs else set()
    for pair in map(set, pairs):
        if pair <= read and (pair <= parameters.keys() or pair & buffers.keys()):
            raise CompileError(
                f"{' and '.join(sorted(pair))} are different tensors that share memory, which the step writes. "
                "Keep one of them and take views of it inside forward, or clone one"
            )


class ModelMemory:
    """Creating it allocates, but leaves the model as it is until `follow`. Use it inside `editing_state`."""

    def __init__(
        self, artifact: Artifact, tensors: ModelTensors, devices: list[torch.device], peers: Peers, *, guards_all: bool
    ) -> None:
        """With `guards_all` it reports every possible edit, and not only those that the runtime must hear of."""
        self._tensors, self._devices, self._guards_all = tensors, devices, guards_all
        self.homes: dict[str, torch.Tensor] = {}
        self._addresses: dict[str, int] = {}
        # Where other cards read a frozen tensor, or by their numbers the stages that have it on the host.
        self._copies: dict[tuple[str, torch.device | int], torch.Tensor] = {}
        # Tensors whose home was left to an alias once. They stay guests, as each time the graphs are built anew.
        self._relocated: set[str] = set()
        self._guests: set[str] = set()
        self._has_written_guests = False
        # Guests whose home is in use, and cannot move either: it is put back as it was after each call.
        self._crowded: set[str] = set()
        # What may be written at any time, unseen.
        self.exposed: set[str] = set()
        # What may have been written since the runtime last took it up.
        self.stale: set[str] = set()
        self._watch = TensorWatch()
        self._written_names: Collection[str] | None = None
        self._written: list[torch.Tensor] = []
        self._followed: Artifact | None = None
        self.runtime = Runtime(artifact, [device.index or 0 for device in devices], self._lend(artifact), peers)
        for name, index in artifact.tensors(Role.PARAMETER).items():
            if index not in artifact.sharded:
                self._set_home(name, view(self.runtime, index))
        self._take_host_memory()

    def _take_host_memory(self) -> None:
        """The runtime allocates it for the frozen tensors that the plan has there."""
        artifact = self.runtime.artifact
        for name, first in artifact.tensors(Role.FROZEN).items():
            if first in artifact.sharded:
                continue
            for index in filter(artifact.on_host.__contains__, artifact.replicas(first)):
                memory = view(self.runtime, index)
                if name not in self.homes:
                    self._set_home(name, memory)
                elif memory.data_ptr() != self._addresses[name]:
                    self._copies[name, artifact.devices[index]] = memory

    def _set_home(self, name: str, memory: torch.Tensor) -> None:
        self.homes[name], self._addresses[name] = kept_alias(memory), memory.data_ptr()

    def _lend(self, artifact: Artifact) -> dict[int, torch.Tensor]:
        _refuse_shared_writes(list(overlapping(self._tensors.by_name)), artifact)
        lent = {index: name for name, index in artifact.tensors(Role.BUFFER).items()}
        for name, first in artifact.tensors(Role.FROZEN).items():
            if first not in artifact.sharded:
                lent |= dict.fromkeys(artifact.replicas(first), name)
        memory = {}
        for index in sorted(lent, key=artifact.on_host.__contains__):
            name, device = lent[index], self._devices[artifact.devices[index]]
            if index not in artifact.on_host or (name in self.homes and self.homes[name].device == device):
                memory[index] = self._memory_for(name, device)
        return {index: tensor for index, tensor in memory.items() if not lies_on_host(tensor)}

    def _memory_for(self, name: str, device: torch.device) -> torch.Tensor:
        tensor = self._tensors.by_name[name]
        if name not in self.homes:
            self._set_home(name, tensor if can_lend(tensor, device) else self._allocate(name, tensor, device))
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
        try:
            self.runtime.reload(artifact, self._lend(artifact))
            self._take_host_memory()
        finally:
            read = destinations(self.runtime.artifact, self._devices)
            for name in self.homes.keys() - read.keys():
                del self.homes[name]
            self._copies = {key: copy for key, copy in self._copies.items() if key[0] in read}
            self.suspect_all()

    def suspect_all(self) -> None:
        self._watch.stop({})

    def changed(self) -> bool:
        """Whether anything but this trainer may have touched the model. Runs before every step."""
        return self._watch.changed() or self._tensors.any_replaced()

    def follow(self) -> set[str]:
        """Moves home each tensor that can. Returns those that may have been edited, which are then `stale`."""
        suspects = None if self._tensors.any_replaced() else self._watch.resume(self.exposed)
        suspects = (self._survey() if suspects is None else suspects) | self.exposed
        self.stale |= suspects
        return suspects

    def _survey(self) -> set[str]:
        self._written_names, self._written = None, []
        self._tensors.follow_replacements()
        self._check_types()
        by_name, artifact = self._tensors.by_name, self.runtime.artifact
        names = by_name if self._guards_all else chain(self.homes, self._tensors.parameters)
        watched = {name: by_name[name] for name in names}
        suspects = self._watch.stop(watched) | self.exposed
        aliases = Aliases(by_name)
        if aliases.exposed and self._followed is not artifact:  # an export leaves aliases among its garbage
            private.forget_last_export()
            gc.collect()
            aliases = Aliases(by_name)
        _refuse_shared_writes(aliases.pairs, artifact)
        if displaced := [name for name in self.homes if not self._is_home(name)]:
            self._settle(displaced, aliases.bound)
            aliases = Aliases(by_name)
        self._guests = {name for name in displaced if not self._is_home(name)}
        self._crowded = {name for name in self._guests if not is_sole_holder(self.homes[name])}
        self._has_written_guests = not self._guests <= artifact.tensors(Role.FROZEN).keys()
        self._move_unread()

        guarded = set(watched) if self._guards_all else self._guests | artifact.sources | self._replicated()
        self.exposed = (aliases.exposed & guarded) | self._crowded
        holders = [kept_alias(by_name[name]) if name not in self.homes else self.homes[name] for name in guarded]
        self._watch.start(watched, guarded, holders + [kept_alias(by_name[name]) for name in self._guests])
        self._followed = artifact
        return suspects

    def _check_types(self) -> None:
        types = {name: (tuple(home.shape), home.dtype) for name, home in self.homes.items()}
        for role, name, shape, dtype in self.runtime.artifact.sharded.values():
            if role in _MODEL_ROLES:
                types[name] = shape, getattr(torch, dtype)
        for name, (shape, element) in types.items():
            tensor = self._tensors.by_name[name]
            if (tensor.shape, tensor.dtype) != (shape, element):
                raise Restructured(
                    f"{name} was compiled as {element} of shape {list(shape)}, but is now "
                    f"{tensor.dtype} of shape {list(tensor.shape)}: compile again"
                )
            if tensor.is_meta or not tensor.untyped_storage().nbytes():
                raise Error(f"{name} has no values any more")

    def _is_home(self, name: str) -> bool:
        tensor = self._tensors.by_name[name]
        return tensor.data_ptr() == self._addresses[name] and tensor.is_contiguous()

    def _replicated(self) -> set[str]:
        artifact = self.runtime.artifact
        if len(self._devices) == 1:
            return set()
        tied = (name for name, index in artifact.tensors(Role.PARAMETER).items() if len(artifact.replicas(index)) > 1)
        return {*filter(self.homes.__contains__, tied), *(name for name, _ in self._copies)}

    def _settle(self, displaced: list[str], bound: set[str]) -> None:
        self.runtime.wait()  # Ctrl-C can end this wait, but not those of PyTorch's copies
        by_name, parameters = self._tensors.by_name, self.runtime.artifact.tensors(Role.PARAMETER)
        vacated = {private.storage_identity(self.homes[name]) for name in displaced}
        for name in displaced:
            # Two tensors may have swapped places.
            if name not in bound and private.storage_identity(by_name[name]) in vacated:
                _point(by_name[name], by_name[name].clone())
        # `share_memory_` and `resize_` give a storage other memory.
        lost = {name for name in displaced if self.homes[name].data_ptr() != self._addresses[name]}
        for name in lost & parameters.keys():
            self._set_home(name, view(self.runtime, parameters[name]))
        lent = [name for name in displaced if name not in parameters]
        self._relocate([name for name in lent if name in lost or not is_sole_holder(self.homes[name])])
        # The first time, this is most of what loading takes.
        for name in displaced if self._followed else progress.counted("load", displaced):
            if self._may_move(name, bound):
                transfer.copy(self.homes[name], by_name[name])
                _point(by_name[name], self.homes[name])

    def _may_move(self, name: str, bound: set[str]) -> bool:
        home = self.homes[name]
        if not is_sole_holder(home):
            return False
        if self._tensors.by_name[name].device != home.device:  # like `model.to`, which parts aliases too
            return name not in self._tensors.captured
        return name not in bound and name not in self._relocated

    def _relocate(self, names: list[str]) -> None:
        """Leaves the homes of these frozen tensors and buffers to whoever else has them."""
        if not names:
            return
        old = {name: (self.homes[name], self._addresses[name]) for name in names}
        try:
            for name, (home, _) in old.items():
                self._set_home(name, self._allocate(name, home, home.device))
            self.runtime.lend(self._lend(self.runtime.artifact))
        except Error:
            for name, (home, address) in old.items():
                self.homes[name], self._addresses[name] = home, address
            raise
        self._relocated.update(names)

    def _move_unread(self) -> None:
        """What the step never reads joins its neighbour, so that the model still runs eagerly."""
        device, has_moved, is_on_gpu = self._devices[0], not self._followed, self._devices[0].type == "cuda"
        sharded = {tensor.name for tensor in self.runtime.artifact.sharded.values() if tensor.role in _MODEL_ROLES}
        for name, _, _ in self._tensors.slots:
            tensor = self._tensors.by_name[name]
            if name in sharded:
                if is_on_gpu and not (tensor.is_cpu and self._followed):
                    _move_to_host(tensor)
                continue
            if tensor.device not in self._devices and name not in self.homes:
                _point(tensor, transfer.move(tensor, device))
            device = self.homes.get(name, tensor).device
        is_spread = self._tensors.is_spread or (is_on_gpu and sharded)
        if (has_moved or len(self._devices) > 1) and is_spread:
            run_across_devices(self._tensors.model)

    @property
    def needs_visit(self) -> bool:
        return bool(self.stale or self.exposed or self._has_written_guests)

    @contextlib.contextmanager
    def visit(self, written: Collection[str]) -> Iterator[None]:
        """Meanwhile each home and its replicas hold the tensor's values. Guests take back those that are `written`."""
        by_name, homes = self._tensors.by_name, self.homes
        self.stale |= self.exposed
        crowded = {private.storage_identity(homes[name]) for name in self._crowded}
        arrivals = {name: by_name[name] for name in self._guests & self.stale}
        for name, tensor in arrivals.items():
            if private.storage_identity(tensor) in crowded:
                arrivals[name] = _set_aside(tensor)
        occupants = {name: _set_aside(homes[name]) for name in self._crowded}
        results: dict[str, torch.Tensor] = {}
        try:
            for name, tensor in arrivals.items():
                transfer.copy(homes[name], tensor)
            self._update_replicas()
            results = {name: homes[name] for name in self._guests.intersection(written)}
            yield
        finally:
            # A guest that lies in a crowded home can take its result only once that has been put back.
            for name in results:
                if private.storage_identity(by_name[name]) in crowded:
                    results[name] = _set_aside(homes[name])
                else:
                    transfer.copy(by_name[name].data, homes[name])
            for name, occupant in occupants.items():
                homes[name].copy_(occupant)
            for name, result in results.items():
                if result is not homes[name]:
                    transfer.copy(by_name[name].data, result)

    def _update_replicas(self) -> None:
        artifact = self.runtime.artifact
        if not (names := self._replicated() & self.stale):
            return
        self.runtime.wait()
        for (name, _), copy in self._copies.items():
            if name in names:
                transfer.update(copy, self.homes[name])
        for name, first in artifact.tensors(Role.PARAMETER).items():
            for index in artifact.replicas(first)[1:] if name in names else ():
                transfer.update(view(self.runtime, index), self.homes[name])

    def note_written(self, names: Collection[str]) -> None:
        """Tells autograd, and other trainers that read these tensors."""
        if names is not self._written_names:
            self._written_names, self._written = names, [self._tensors.by_name[name] for name in names]
        self._watch.note_written(self._written)
