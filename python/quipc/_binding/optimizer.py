"""Describes the user's optimizers to the compiler as one, and keeps them in step with the runtime."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from quipc._binding.optimizer_kinds import find_kind
from quipc._binding.optimizer_member import BuiltInMember, Member
from quipc._binding.optimizer_state import OptimizerState
from quipc._binding.shards import Shards
from quipc._binding.traced_member import TracedMember
from quipc._engine.runtime import Runtime
from quipc._errors import CompileError, Error
from quipc._tensors.model import ModelTensors

Optimizers = Optimizer | Sequence[Optimizer]


class JointState:
    """That of all the optimizers. See OptimizerState."""

    def __init__(self, states: list[OptimizerState]) -> None:
        self._states = states

    def changed(self) -> bool:
        return any([state.changed() for state in self._states])  # noqa: C419

    def exists(self) -> bool:
        return any(state.exists() for state in self._states)

    def tensors(self) -> dict[str, torch.Tensor]:
        return {key: tensor for state in self._states for key, tensor in state.tensors().items()}

    def masters(self) -> dict[str, torch.Tensor]:
        return {key: tensor for state in self._states for key, tensor in state.masters().items()}

    def step_counts(self) -> list[float]:
        return [count for state in self._states for count in state.step_counts()]

    def publish(self) -> None:
        for state in self._states:
            state.publish()

    def adopt(self) -> None:
        for state in self._states:
            state.adopt()


def _list_optimizers(given: object) -> list[Optimizer]:
    listed: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    if not listed or not all(isinstance(optimizer, Optimizer) for optimizer in listed):
        kinds = ", ".join(type(optimizer).__name__ for optimizer in listed) or "an empty list"
        raise CompileError(f"the optimizer must be a torch.optim.Optimizer or a list of them, not {kinds}")
    for optimizer in listed:
        if not {"state", "param_groups", "defaults"} <= vars(optimizer).keys():
            raise CompileError(f"{type(optimizer).__name__} wraps another optimizer, which is not supported: pass that")
    return listed


class OptimizerLink:
    needs_parameters = True

    def __init__(self, optimizers: Optimizers, tensors: ModelTensors, *, is_exported: bool = False) -> None:
        """An exported one has no Python beside it when it runs."""
        self._optimizers, self._members = _list_optimizers(optimizers), list[Member]()
        self.held: set[str] = set()
        groups: list[dict[str, Any]] = []
        for optimizer in self._optimizers:
            if kind := find_kind(optimizer):
                member: Member = BuiltInMember(optimizer, tensors, len(groups), kind)
            else:
                member = TracedMember(optimizer, tensors, len(groups), is_exported=is_exported)
            names = {name for group in member.compiled for name in group["parameters"]}
            if shared := names & self.held:
                raise CompileError(f"{min(shared)} is in two of the optimizers. Each parameter may have only one")
            self._members.append(member)
            self.held |= names
            groups += member.compiled
        if not groups and self.needs_parameters:
            raise CompileError("none of the optimizer's parameters requires a gradient, so there is nothing to train")
        rules = {name: rule for member in self._members for name, rule in member.rules.items()}
        self.description = {"kind": groups[0]["kind"] if groups else "sgd", "groups": groups, "rules": rules}
        self.earlier_steps = max(member.earlier_steps for member in self._members)
        self.state = JointState([member.state for member in self._members])

    def renewed(self, tensors: ModelTensors) -> "OptimizerLink":
        """For the optimizers and the model as they are now."""
        return OptimizerLink(self._optimizers, tensors)

    def attach(self, runtime: Runtime, shards: Shards) -> None:
        for member in self._members:
            member.attach(runtime, shards)

    def check_step(self) -> None:
        """Refuses Python code that `optimizer.step()` would run. Runs before every step."""
        for member in self._members:
            member.check_step()

    def send_hyperparameters(self) -> None:
        """Also refuses changes to what was compiled in."""
        for member in self._members:
            member.send_hyperparameters()

    def note_step(self) -> None:
        for member in self._members:
            member.note_step()

    def hyperparameters(self) -> list[tuple[float, ...]]:
        """Each group's, as they were last sent."""
        return [numbers for member in self._members for numbers in member.hyperparameters()]

    def save_groups(self) -> list[dict[str, Any]]:
        """The switches and numbers of `param_groups` as JSON, a scheduler's own such as `initial_lr` included."""
        return [group for member in self._members for group in member.save_groups()]

    def _share_out(self, saved: list[dict[str, Any]]) -> list[tuple[Member, list[dict[str, Any]]]]:
        remaining = iter(saved)
        return [(member, [next(remaining) for _ in member.hyperparameters()]) for member in self._members]

    def check_groups(self, saved: list[dict[str, Any]]) -> None:
        if len(saved) != (count := len(self.hyperparameters())):
            raise Error(f"its optimizer has {len(saved)} parameter groups, and this one {count}")
        for member, own in self._share_out(saved):
            member.check_groups(own)

    def load_groups(self, saved: list[dict[str, Any]] | None) -> None:
        """Once the runtime has loaded a checkpoint. One that Python did not save has only the runtime's numbers."""
        for member, own in self._share_out(saved) if saved else ((member, None) for member in self._members):
            member.load_groups(own)
