"""Describes a PyTorch optimizer to the compiler, and keeps it in step with the runtime."""

import dataclasses
import math
import operator
import weakref
from numbers import Real
from typing import Any

import torch
from torch.optim import Optimizer

from quipc._binding.optimizer_kinds import Numbers, find_kind
from quipc._binding.optimizer_state import OptimizerState
from quipc._engine.runtime import Runtime
from quipc._errors import CompileError, Error, Restructured
from quipc._support import private
from quipc._tensors.hooks import refuse_hooks
from quipc._tensors.model import ModelTensors


@dataclasses.dataclass
class _History:
    """Of an optimizer under all its trainers. SGD keeps no count of its own."""

    steps: int = 0


_histories: "weakref.WeakKeyDictionary[Optimizer, _History]" = weakref.WeakKeyDictionary()


def _plain(value: object) -> Any:
    """A switch, a number or a list of numbers, and otherwise None."""
    if isinstance(value, tuple | list):
        items = list(map(_plain, value))
        return None if None in items else items
    if isinstance(value, torch.Tensor):
        return value.item() if value.numel() == 1 else None
    return value if isinstance(value, int) else float(value) if isinstance(value, Real) else None


def _like(old: object, value: Any) -> Any:
    """Schedulers write into a rate that is a tensor, so it must stay that tensor."""
    if isinstance(old, torch.Tensor):
        return old.fill_(value)
    return tuple(value) if isinstance(value, list) else value


def _check_numbers(index: int, numbers: Numbers) -> None:
    for name, value in numbers.items():
        if not math.isfinite(value):
            raise Error(f"{name} of parameter group {index} is {value}")


@dataclasses.dataclass
class _Group:
    """One of the optimizer's `param_groups`, as the runtime last saw it."""

    parameters: list[torch.Tensor]
    switches: tuple[Any, ...]
    numbers: tuple[float, ...]
    # The compiled groups that it became, as those share one step count: their names by index.
    parts: dict[int, list[str]]


class OptimizerLink:
    def __init__(self, optimizer: Optimizer, tensors: ModelTensors) -> None:
        self._kind = find_kind(optimizer)
        self._optimizer = optimizer
        self._tensors = tensors
        self._step_functions: tuple[object, ...] = ()
        self.check_step()
        self.state = OptimizerState(optimizer, tensors, self._kind)
        self._history = _histories.setdefault(optimizer, _History())
        self.earlier_steps = self._history.steps
        self._groups: list[_Group] = []
        compiled: list[dict[str, Any]] = []
        for index, group in enumerate(optimizer.param_groups):
            if group.get("differentiable"):
                raise CompileError(f"parameter group {index} is differentiable, which is not supported")
            numbers = self._kind.read_numbers(group)
            named = self._kind.name_numbers(numbers)
            _check_numbers(index, named)
            settings = named | {switch: bool(group.get(switch)) for switch in self._kind.switches}
            by_step_count: dict[float, list[str]] = {}
            names = self._trainable_names(index, group["params"])
            self.state.check(names, self._kind.state_keys(group))
            for name, count in zip(names, self.state.step_counts_of(names), strict=True):
                by_step_count.setdefault(count, []).append(name)
                self.earlier_steps = max(self.earlier_steps, int(count))
            parts = dict(enumerate(by_step_count.values(), len(compiled)))
            compiled += [{"parameters": part, **settings} for part in parts.values()]
            switches = tuple(map(group.get, self._kind.switches))
            self._groups.append(_Group(list(group["params"]), switches, numbers, parts))
        if not compiled:
            raise CompileError("none of the optimizer's parameters requires a gradient, so there is nothing to train")
        self.description = {"kind": self._kind.name, "groups": compiled}
        self.held = {name for group in compiled for name in group["parameters"]}

    def renewed(self, tensors: ModelTensors) -> "OptimizerLink":
        """For the optimizer and the model as they are now."""
        return OptimizerLink(self._optimizer, tensors)

    def check_step(self) -> None:
        """Refuses Python code that `optimizer.step()` would run. Runs before every step."""
        optimizer = self._optimizer
        if any(hooks := private.step_hooks(optimizer)):
            advice = "would not run, as optimizer.step() is never called. Call it yourself beside trainer.step()"
            refuse_hooks("the optimizer", *hooks, advice=advice)
        if (functions := (type(optimizer).step, vars(optimizer).get("step"))) != self._step_functions:
            find_kind(optimizer)
            self._step_functions = functions

    def _trainable_names(self, index: int, parameters: list[torch.Tensor]) -> list[str]:
        names: dict[str, None] = {}
        for position, parameter in enumerate(parameters):
            name = self._tensors.name_of(parameter)
            if name in names:
                raise CompileError(f"{name} appears twice in parameter group {index}")
            if name is not None and name in self._tensors.trainable:
                names[name] = None
            elif parameter.requires_grad:
                raise CompileError(
                    f"tensor {position} of the optimizer's parameter group {index}, of shape "
                    f"{list(parameter.shape)}, is not a parameter of the model. Register it in the model; "
                    "an nn.ModuleDict can hold several modules"
                )
        return list(names)

    def attach(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.state.attach(runtime, [names for group in self._groups for names in group.parts.values()])

    def send_hyperparameters(self) -> None:
        """Also refuses changes to what was compiled in."""
        current, switches = self._optimizer.param_groups, self._kind.switches
        if len(current) != len(self._groups):
            raise Restructured(
                "the optimizer's parameter groups were added to or removed after compiling: compile again"
            )
        for index, (group, settings) in enumerate(zip(self._groups, current, strict=True)):
            parameters = settings["params"]
            if len(parameters) != len(group.parameters) or any(map(operator.is_not, parameters, group.parameters)):
                raise Restructured(f"the tensors of parameter group {index} changed after compiling: compile again")
            if tuple(map(settings.get, switches)) != group.switches:
                name = next(s for s, old in zip(switches, group.switches, strict=True) if settings.get(s) != old)
                raise Restructured(f"{name} of parameter group {index} changed after compiling: compile again")
            numbers = self._kind.read_numbers(settings)
            if numbers != group.numbers:
                self._send(index, group, numbers)

    def _send(self, index: int, group: _Group, numbers: tuple[float, ...]) -> None:
        old, new = self._kind.name_numbers(group.numbers), self._kind.name_numbers(numbers)
        _check_numbers(index, new)
        has_state = any(map(self.state.has_moments, (name for names in group.parts.values() for name in names)))
        if change := self._kind.find_new_structure(old, new, has_state):
            raise Restructured(f"in parameter group {index}, {change} after compiling: compile again")
        for name, value in new.items():
            if value != old[name]:
                for part in group.parts:
                    self._runtime.set_hyperparameter(part, name, value)
        group.numbers = numbers

    def hyperparameters(self) -> list[tuple[float, ...]]:
        """Each group's, as they were last sent."""
        return [group.numbers for group in self._groups]

    def save_groups(self) -> list[dict[str, Any]]:
        """The switches and numbers of `param_groups` as JSON, a scheduler's own such as `initial_lr` included."""
        return [
            {key: plain for key, value in group.items() if key != "params" and (plain := _plain(value)) is not None}
            for group in self._optimizer.param_groups
        ]

    def check_groups(self, saved: list[dict[str, Any]]) -> None:
        if len(saved) != len(self._groups):
            raise Error(f"its optimizer has {len(saved)} parameter groups, and this one {len(self._groups)}")
        for index, (theirs, ours) in enumerate(zip(saved, self._optimizer.param_groups, strict=True)):
            for switch in self._kind.switches:
                if bool(theirs.get(switch)) != bool(ours.get(switch)):
                    raise Error(f"{switch} of parameter group {index} is {theirs.get(switch)} in it, but not here")

    def load_groups(self, saved: list[dict[str, Any]] | None) -> None:
        """Once the runtime has loaded a checkpoint. One that Python did not save has only the runtime's numbers."""
        for index, (group, settings) in enumerate(zip(self._groups, self._optimizer.param_groups, strict=True)):
            values = {key: value for key, value in (saved[index] if saved else {}).items() if type(value) is not bool}
            if group.parts and not saved:
                part = next(iter(group.parts))
                held = {name: self._runtime.hyperparameter(part, name) for name in self._kind.number_names}
                group.numbers = tuple(held.values())
                values |= self._kind.as_group(held)
            for key, value in values.items():
                settings[key] = _like(settings.get(key), value)

    def note_step(self) -> None:
        private.note_stepped(self._optimizer)
        self._history.steps += 1
        self.state.note_step()
