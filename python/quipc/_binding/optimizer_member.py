"""Keeps the parameter groups of one optimizer in step with the runtime."""

import dataclasses
import math
import operator
import weakref
from numbers import Real
from typing import Any, Protocol

import torch
from torch.optim import Optimizer

from quipc._binding.optimizer_kinds import Numbers, OptimizerKind, check_own_step
from quipc._binding.optimizer_state import BuiltInState, OptimizerState
from quipc._binding.shards import Shards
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
        return items if items.count(None) == sum(item is None for item in value) else None
    if isinstance(value, torch.Tensor):
        return value.item() if value.numel() == 1 else None
    return value if isinstance(value, int) else float(value) if isinstance(value, Real) else None


def _like(old: object, value: Any) -> Any:
    """Schedulers write into a rate that is a tensor, so it must stay that tensor."""
    if isinstance(old, torch.Tensor):
        return old.fill_(value)
    return tuple(value) if isinstance(value, list) else value


def _check_numbers(index: int, numbers: Numbers, names: list[str]) -> None:
    for name in names:
        if not math.isfinite(numbers[name]):
            raise Error(f"{name} of parameter group {index} is {numbers[name]}")


class GroupKeys(Protocol):
    """What a step reads of a parameter group: switches, which are compiled in, and numbers."""

    @property
    def switches(self) -> tuple[str, ...]: ...

    def read_switches(self, group: dict[str, Any]) -> tuple[Any, ...]: ...

    def read_numbers(self, group: dict[str, Any]) -> tuple[float, ...]: ...

    def name_numbers(self, numbers: tuple[float, ...]) -> dict[str, float]: ...

    def as_group(self, numbers: Numbers, group: dict[str, Any]) -> dict[str, Any]: ...


@dataclasses.dataclass
class _Group:
    """One of the optimizer's `param_groups`, as the runtime last saw it."""

    parameters: list[torch.Tensor]
    keys: GroupKeys
    switches: tuple[Any, ...]
    numbers: tuple[float, ...]
    # The names of the numbers that the runtime has.
    columns: list[str]
    # The compiled groups that it became: the names of their parameters, by their index.
    parts: dict[int, list[str]]


class Member:
    """One of the optimizers of an OptimizerLink, which describes the methods."""

    state: OptimizerState

    def __init__(self, optimizer: Optimizer, tensors: ModelTensors, first_group: int) -> None:
        """Its compiled groups are numbered from `first_group` on."""
        self._optimizer, self._tensors, self._first_group = optimizer, tensors, first_group
        self._class_step = type(optimizer).step
        self._step_functions: tuple[object, ...] = ()
        self.check_step()
        self._history = _histories.setdefault(optimizer, _History())
        self.earlier_steps = self._history.steps
        self._groups: list[_Group] = []
        # As the manifest has them.
        self.compiled: list[dict[str, Any]] = []
        self.rules: dict[str, dict[str, Any]] = {}

    def _add_group(
        self, group: dict[str, Any], keys: GroupKeys, compiled: list[dict[str, Any]], columns: list[str]
    ) -> None:
        numbers, first = keys.read_numbers(group), self._first_group + len(self.compiled)
        _check_numbers(len(self._groups), keys.name_numbers(numbers), columns)
        parts = {index: part["parameters"] for index, part in enumerate(compiled, first)}
        self._groups.append(_Group(list(group["params"]), keys, keys.read_switches(group), numbers, columns, parts))
        self.compiled += compiled

    def check_step(self) -> None:
        optimizer = self._optimizer
        if any(hooks := private.step_hooks(optimizer)):
            advice = "would not run, as optimizer.step() is never called. Call it yourself beside trainer.step()"
            refuse_hooks("the optimizer", *hooks, advice=advice)
        if (functions := (type(optimizer).step, vars(optimizer).get("step"))) != self._step_functions:
            check_own_step(optimizer, self._class_step)
            self._step_functions = functions

    def _trainable_names(self, index: int, group: dict[str, Any]) -> list[str]:
        if group.get("differentiable"):
            raise CompileError(f"parameter group {index} is differentiable, which is not supported")
        names: dict[str, None] = {}
        for position, parameter in enumerate(group["params"]):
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

    def attach(self, runtime: Runtime, shards: Shards) -> None:
        self._runtime = runtime
        self.state.attach(runtime, shards, [names for group in self._groups for names in group.parts.values()])

    def send_hyperparameters(self) -> None:
        current = self._optimizer.param_groups
        if len(current) != len(self._groups):
            raise Restructured(
                "the optimizer's parameter groups were added to or removed after compiling: compile again"
            )
        for index, (group, settings) in enumerate(zip(self._groups, current, strict=True)):
            parameters = settings["params"]
            if len(parameters) != len(group.parameters) or any(map(operator.is_not, parameters, group.parameters)):
                raise Restructured(f"the tensors of parameter group {index} changed after compiling: compile again")
            if (switches := group.keys.read_switches(settings)) != group.switches:
                name = group.keys.switches[list(map(operator.eq, switches, group.switches)).index(False)]
                raise Restructured(f"{name} of parameter group {index} changed after compiling: compile again")
            numbers = group.keys.read_numbers(settings)
            if numbers != group.numbers:
                self._send(index, group, numbers)

    def _check_change(self, index: int, old: Numbers, new: Numbers) -> None:
        """Raises Restructured if the group's new numbers need another program."""
        raise NotImplementedError

    def _send(self, index: int, group: _Group, numbers: tuple[float, ...]) -> None:
        old, new = group.keys.name_numbers(group.numbers), group.keys.name_numbers(numbers)
        _check_numbers(index, new, group.columns)
        self._check_change(index, old, new)
        for name in group.columns:
            if new[name] != old[name]:
                for part in group.parts:
                    self._runtime.set_hyperparameter(part, name, new[name])
        group.numbers = numbers

    def hyperparameters(self) -> list[tuple[float, ...]]:
        return [group.numbers for group in self._groups]

    def save_groups(self) -> list[dict[str, Any]]:
        return [
            {key: plain for key, value in group.items() if key != "params" and (plain := _plain(value)) is not None}
            for group in self._optimizer.param_groups
        ]

    def check_groups(self, saved: list[dict[str, Any]]) -> None:
        for index, (theirs, ours) in enumerate(zip(saved, self._optimizer.param_groups, strict=True)):
            for switch in self._groups[index].keys.switches:
                values = theirs.get(switch), ours.get(switch)
                if bool in map(type, values) and bool(values[0]) != bool(values[1]):
                    raise Error(f"{switch} of parameter group {index} is {values[0]} in it, but not here")

    def load_groups(self, saved: list[dict[str, Any]] | None) -> None:
        for index, (group, settings) in enumerate(zip(self._groups, self._optimizer.param_groups, strict=True)):
            values = {key: value for key, value in (saved[index] if saved else {}).items() if type(value) is not bool}
            if group.parts and not saved:
                held = {name: self._runtime.hyperparameter(min(group.parts), name) for name in group.columns}
                # The next step sends them again, once it has checked that they fit the program.
                for name, value in group.keys.name_numbers(group.numbers).items():
                    for part in group.parts if name in held else ():
                        self._runtime.set_hyperparameter(part, name, value)
                values |= group.keys.as_group(held, settings)
            for key, value in values.items():
                settings[key] = _like(settings.get(key), value)

    def note_step(self) -> None:
        private.note_stepped(self._optimizer)
        self._history.steps += 1
        self.state.note_step()


class BuiltInMember(Member):
    """The compiler has its rule. The parameters of each compiled group share one step count."""

    def __init__(self, optimizer: Optimizer, tensors: ModelTensors, first_group: int, kind: OptimizerKind) -> None:
        super().__init__(optimizer, tensors, first_group)
        self._kind = kind
        self.state = state = BuiltInState(optimizer, tensors, kind)
        for index, group in enumerate(optimizer.param_groups):
            names = self._trainable_names(index, group)
            settings = kind.name_numbers(kind.read_numbers(group)) | {
                key: bool(group.get(key)) for key in kind.switches
            }
            state.check(names, kind.state_keys(group))
            by_step_count: dict[float, list[str]] = {}
            for name, count in zip(names, state.step_counts_of(names), strict=True):
                by_step_count.setdefault(count, []).append(name)
                self.earlier_steps = max(self.earlier_steps, int(count))
            parts = [{"kind": kind.name, "parameters": part, **settings} for part in by_step_count.values()]
            self._add_group(group, kind, parts, list(kind.number_names))

    def _check_change(self, index: int, old: Numbers, new: Numbers) -> None:
        names = (name for part in self._groups[index].parts.values() for name in part)
        if change := self._kind.find_new_structure(old, new, any(map(self.state.has_moments, names))):
            raise Restructured(f"in parameter group {index}, {change} after compiling: compile again")
