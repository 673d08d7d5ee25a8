"""Keeps the model, the optimizer and the runtime one state, which is the same on all ranks."""

import contextlib
import ctypes
from collections.abc import Collection, Iterator

import torch

from quipc._binding.edits import Edits
from quipc._binding.memory import ModelMemory
from quipc._binding.optimizer import OptimizerLink
from quipc._binding.shards import Shards
from quipc._binding.views import view
from quipc._devices.ranks import Ranks
from quipc._engine.artifact import Artifact, Role
from quipc._engine.result import StepResult
from quipc._engine.runtime import Input, Peers, Timing, new_nccl_id
from quipc._errors import InputError, Restructured
from quipc._support import private
from quipc._tensors import transfer
from quipc._tensors.model import ModelTensors
from quipc._tensors.tripwire import editing_state, fill


def refuse_inputs_with_gradients(names: list[str], tensors: list[torch.Tensor]) -> None:
    for position, tensor in enumerate(tensors):
        if tensor.requires_grad:
            raise InputError(
                f"{names[position]} requires a gradient, which a compiled step does not pass back to its batch. "
                "Compute it inside loss_fn, or detach() it"
            )


def _find_peers(ranks: Ranks, devices: list[torch.device]) -> Peers:
    if ranks.count == 1:
        return Peers()
    if devices[0].type == "cuda":
        identifiers = None if ranks.rank else b"".join(new_nccl_id() for _ in devices).hex()
        return Peers(ranks.rank, nccl_ids=bytes.fromhex(ranks.gather("compile", identifiers)[0]))
    reduce = ranks.all_reducer(len(devices))

    def all_reduce(device: int, address: int, count: int, dtype_name: str, reduction: str) -> None:
        dtype = getattr(torch, dtype_name)
        memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
        reduce(device, torch.frombuffer(memory, dtype=dtype), reduction)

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
        with editing_state():
            peers = _find_peers(ranks, devices)
            for tensor in tensors.by_name.values():  # another trainer may have sharded them
                fill(tensor)
            self._memory = ModelMemory(artifact, tensors, devices, peers, guards_all=ranks.count > 1)
            self.runtime = self._memory.runtime
            self._shards = Shards(self.runtime, tensors, ranks, self._ordinals)
            optimizer.attach(self.runtime, self._shards)
        self.homes = self._memory.homes
        self.edits = Edits(tensors)
        # PyTorch's seed when last seen, if the masks follow that.
        self._followed_seed: int | None = None
        # What this rank has edited and the others have not heard of.
        self._unshared: set[str] = set()
        self._is_optimizer_unshared = self._is_seed_unshared = False

    def views(self, role: Role) -> dict[str, torch.Tensor]:
        """Of each tensor's first replica."""
        return {name: view(self.runtime, index) for name, index in self.runtime.artifact.tensors(role).items()}

    def gradients(self) -> dict[str, torch.Tensor]:
        """The last run's. The next overwrites them, but for sharded ones, which are joined on the host."""
        if not self.runtime.artifact.sharded:
            return self.views(Role.GRADIENT)
        return self.views(Role.GRADIENT) | self._shards.join_gradients()

    def replicas(self, role: Role) -> list[torch.Tensor]:
        artifact = self.runtime.artifact
        return [
            view(self.runtime, index) for first in artifact.tensors(role).values() for index in artifact.replicas(first)
        ]

    def _streams(self) -> list[int]:
        return list(map(private.current_raw_stream, self._ordinals)) if self._ordinals else []

    def _describe_inputs(self, tensors: list[torch.Tensor]) -> list[Input]:
        """Replaces each tensor that the runtime cannot read where it is with a copy, which the list keeps alive."""
        inputs = []
        for position, tensor in enumerate(tensors):
            on_gpu = tensor.is_cuda and bool(self._ordinals)
            tensors[position] = tensor = (tensor if on_gpu or tensor.is_cpu else tensor.cpu()).contiguous()
            stream = private.current_raw_stream(tensor.get_device()) if on_gpu else 0
            inputs.append((tensor.data_ptr(), tensor.nbytes, on_gpu, stream))
        return inputs

    def wait(self) -> None:
        """For the runtime's work and for PyTorch's."""
        self.runtime.wait()
        for ordinal in self._ordinals:
            torch.cuda.current_stream(ordinal).synchronize()

    def set_seed(self, seed: int | None) -> None:
        """None follows `torch.manual_seed`. All ranks call this."""
        self._followed_seed = torch.initial_seed() if seed is None else None
        self._write_seed(self._ranks.gather("compile", torch.initial_seed() if seed is None else seed)[0])
        if seed is None:  # a run that is compiled again must not repeat its masks
            with editing_state():
                for state in self.replicas(Role.RANDOM_STATE):
                    state[1] = self._optimizer.earlier_steps

    def take_over(self, previous: "Binding") -> None:
        """What lies in neither the model nor the optimizer. Call it before the first `refresh`."""
        self.edits.originals, self._followed_seed = previous.edits.originals, previous._followed_seed
        for role in (Role.RANDOM_STATE, Role.LOSS_SCALE):
            for state in previous.views(role).values():
                for replica in self.replicas(role):
                    transfer.copy(replica, state)

    def _write_seed(self, seed: int) -> None:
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
        """Reads everything again."""
        artifact = self.runtime.artifact
        parameters = artifact.tensors(Role.PARAMETER)
        self._updated = [*(name for name in parameters if name in self._optimizer.held), *artifact.tensors(Role.BUFFER)]
        self._unheld = {
            name: i for name, i in artifact.tensors(Role.GRADIENT).items() if name not in self._optimizer.held
        }
        self.runtime.needs_refresh = True
        with editing_state():
            self._memory.suspect_all()
            self._follow_model()
            self._follow_optimizer()
            self.edits.remember_originals(parameters)
        with self.visit():
            pass

    def follow_edits(self) -> None:
        """Runs before every step."""
        if self._memory.changed():
            with editing_state():
                self._follow_model()
        elif self._memory.exposed:
            self._unshared |= self._memory.exposed
        if self._optimizer.state.changed():
            with editing_state():
                self._follow_optimizer()
        if self._followed_seed is not None and (seed := torch.default_generator.initial_seed()) != self._followed_seed:
            self._followed_seed = seed
            if self._ranks.count == 1:
                self._write_seed(seed)
            self._is_seed_unshared = self._ranks.rank == 0

    def _follow_model(self) -> None:
        self._may_train_others = True
        self._shards.fill_others()
        self._unshared |= self._memory.follow()

    def check_same_trainable(self) -> None:
        """After `follow_edits`, which notices any setting of `requires_grad`."""
        if self._may_train_others:
            with editing_state():
                self._tensors.check_same_trainable()
            self._may_train_others = False

    def _follow_optimizer(self) -> None:
        self._optimizer.state.adopt()
        self._is_optimizer_unshared = True
        self.runtime.needs_refresh |= len(self._devices) > 1  # which fills the replicas

    @contextlib.contextmanager
    def visit(self, written: Collection[str] = ()) -> Iterator[None]:
        """Meanwhile the runtime has the model's values, and all that derives from them. It may change `written`."""
        artifact = self.runtime.artifact
        with editing_state(), self._memory.visit(written):
            self._shards.take_frozen(self.runtime, self._memory.stale)
            sources = self._memory.stale & artifact.sources
            if self.runtime.needs_refresh or not sources <= artifact.tensors(Role.PARAMETER).keys():
                self.runtime.refresh(self._streams())
            elif sources:
                self.runtime.refresh_parameters(self._streams())
            self._memory.stale.clear()
            yield

    def run(self, program: str, tensors: list[torch.Tensor], written: Collection[str] = ()) -> StepResult:
        inputs = self._describe_inputs(tensors)
        if not self._memory.needs_visit and not self.runtime.needs_refresh:
            return self.runtime.run(program, inputs, self._streams())
        with self.visit(written):
            return self.runtime.run(program, inputs, self._streams())

    def step(self, program: str, tensors: list[torch.Tensor], *, delivers_gradients: bool = True) -> StepResult:
        try:
            result = self.run(program, tensors, self._updated)
        finally:  # Ctrl-C, or an earlier batch's error, may come after the launch
            self._memory.note_written(self._updated)
            self._shards.note_written()
            self._shards.guard_gathered(self._memory.exposed)
            self._optimizer.note_step()
        if self._unheld and delivers_gradients and not result.skipped:
            self._deliver_gradients()
        return result

    def unheld_gradients(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """The trainable tensors that the optimizer does not hold, each with the gradient that a run overwrites."""
        return [(self._tensors.by_name[name], view(self.runtime, index)) for name, index in self._unheld.items()]

    def _deliver_gradients(self) -> None:
        """Adds to `.grad`, as `backward` does, for the trainable tensors that the optimizer does not hold."""
        with editing_state():
            for tensor, computed in self.unheld_gradients():
                if not tensor.requires_grad:
                    continue
                gradient = transfer.move(computed, tensor.device)
                if any(getattr(tensor, hooks) for hooks in private.TENSOR_HOOK_ATTRIBUTES):
                    tensor.backward(gradient.to(tensor.dtype, copy=True))
                elif tensor.grad is None:
                    tensor.grad = torch.empty_like(tensor).copy_(gradient)
                else:
                    tensor.grad.add_(gradient)

    def profile(self, program: str, tensors: list[torch.Tensor]) -> list[Timing]:
        inputs = self._describe_inputs(tensors)
        try:
            with self.visit():
                return self.runtime.profile(program, inputs, self._streams())
        finally:
            self._shards.note_written()

    def note_written_shards(self) -> None:
        self._shards.note_written()

    def unshared_edits(self) -> tuple[list[str], bool]:
        """The model's tensors that this rank may have edited, and whether the optimizer's state or the seed is."""
        names = self._unshared - self._tensors.captured
        return sorted(names), self._is_optimizer_unshared or self._is_seed_unshared or self._shards.may_be_edited

    def take_first_ranks(self, names: set[str], *, optimizer: bool) -> None:
        """All ranks call this with the same arguments."""
        state, by_name = self._optimizer.state, self._tensors.by_name
        seed = self._followed_seed if self._is_seed_unshared else None
        self._unshared, self._is_optimizer_unshared, self._is_seed_unshared = set(), False, False
        self.runtime.wait()
        with editing_state():
            states, seeds = zip(*self._ranks.gather("sharing the weights", (state.exists(), seed)), strict=True)
            if seeds[0] is not None:
                self._write_seed(seeds[0])
            self.runtime.needs_refresh |= self._shards.take_edits()
            weights = self._broadcast_differing(
                {name: by_name[name] for name in sorted(names - self._shards.weights.keys())}
            )
            masters = {name: master for name, master in state.masters().items() if optimizer or name in weights}
            moments = state.tensors() if optimizer and any(states) else {}
            if self._broadcast_differing(masters | moments) or len(set(states)) > 1:
                state.publish()
                state.adopt()
                self.runtime.needs_refresh = True
            self._memory.stale.update(weights)
            self._memory.note_written(weights)

    def _broadcast_differing(self, tensors: dict[str, torch.Tensor]) -> list[str]:
        """Most of what was touched was only read."""
        everyones = self._ranks.gather("sharing the weights", list(map(transfer.fingerprint, tensors.values())))
        differing = [name for name, *prints in zip(tensors, *everyones, strict=True) if len(set(prints)) > 1]
        for name in differing:
            self._ranks.broadcast(tensors[name])
        return differing

    def note_loaded(self, names: Collection[str]) -> None:
        """These tensors and the optimizer's state now have a checkpoint's values, with the first rank's seed."""
        with editing_state():
            self._memory.note_written(names)
            self._optimizer.state.publish()
        for state in self.views(Role.RANDOM_STATE).values():
            self._write_seed(int(state[0]))
        with contextlib.suppress(Restructured):  # by its step counts, which the next call finds again
            self.refresh()
        self._unshared, self._is_optimizer_unshared = set(), False
