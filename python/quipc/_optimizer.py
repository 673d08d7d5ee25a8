"""Describes a PyTorch optimizer to the compiler, and keeps it in step with the runtime."""

import dataclasses
import inspect
import math
import operator
from numbers import Real
from typing import Any

import torch
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from quipc._errors import CompileError, Error
from quipc._guard import refuse_hooks
from quipc._memory import view
from quipc._runtime import HYPERPARAMETERS, Role, Runtime
from quipc._tensors import EntryWatch, ModelTensors

_SWITCHES = ("nesterov", "amsgrad", "maximize", "decoupled_weight_decay")
_MOMENTUM, _DAMPENING = HYPERPARAMETERS.index("momentum"), HYPERPARAMETERS.index("dampening")
_SGD_STATE = {"momentum_buffer": Role.FIRST_MOMENT}
_ADAM_STATE = {
    "step": Role.STEP_COUNT,
    "exp_avg": Role.FIRST_MOMENT,
    "exp_avg_sq": Role.SECOND_MOMENT,
    "max_exp_avg_sq": Role.MAX_SECOND_MOMENT,
}


def _kind(optimizer: Optimizer) -> str:
    for kind, base in (("sgd", SGD), ("adamw", AdamW), ("adam", Adam)):
        if isinstance(optimizer, base) and inspect.unwrap(type(optimizer).step) is inspect.unwrap(base.step):
            return kind
    raise CompileError(
        f"the optimizer {type(optimizer).__name__} is not supported: use torch.optim.SGD, Adam or AdamW, "
        "without overriding step()"
    )


def _numbers(group: dict[str, Any]) -> tuple[float, ...]:
    """In the order of HYPERPARAMETERS. Any of them may be a tensor."""
    get = group.get
    beta1, beta2 = get("betas", (0, 0))
    values = group["lr"], group["weight_decay"], beta1, beta2, get("eps", 0), get("momentum", 0), get("dampening", 0)
    return tuple(map(float, values))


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


def _check_numbers(index: int, numbers: tuple[float, ...]) -> None:
    for name, value in zip(HYPERPARAMETERS, numbers, strict=True):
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
        self._kind = _kind(optimizer)
        self._optimizer = optimizer
        self._tensors = tensors
        refuse_hooks(
            "the optimizer",
            *(optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks),
            *(_global_optimizer_pre_hooks, _global_optimizer_post_hooks),
            advice="would not run, as optimizer.step() is never called. Call it yourself beside trainer.step()",
        )
        self._groups: list[_Group] = []
        compiled: list[dict[str, Any]] = []
        for index, group in enumerate(optimizer.param_groups):
            if group.get("differentiable"):
                raise CompileError(f"parameter group {index} is differentiable, which is not supported")
            numbers = _numbers(group)
            _check_numbers(index, numbers)
            settings = {
                **dict(zip(HYPERPARAMETERS, numbers, strict=True)),
                **{switch: bool(group.get(switch)) for switch in _SWITCHES},
            }
            by_step_count: dict[float, list[str]] = {}
            for name in self._trainable_names(index, group["params"]):
                by_step_count.setdefault(self._step_count(name), []).append(name)
            parts = dict(enumerate(by_step_count.values(), len(compiled)))
            compiled += [{"parameters": names, **settings} for names in parts.values()]
            self._groups.append(_Group(list(group["params"]), tuple(map(group.get, _SWITCHES)), numbers, parts))
        if not compiled:
            raise CompileError("none of the optimizer's parameters requires a gradient, so there is nothing to train")
        self.description = {"kind": self._kind, "groups": compiled}
        # The runtime's tensors: by parameter name, and then by key in optimizer.state.
        self._state: dict[str, dict[str, torch.Tensor]] = {}
        self._step_counts: dict[str, torch.Tensor] = {}
        # An edit in place would reach only the first replica.
        self._replicated: list[torch.Tensor] = []
        self._unpublished: list[str] = []
        self._check_state()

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

    def _users_state(self, name: str) -> dict[str, Any]:
        state = self._optimizer.state.get(self._tensors.by_name[name], {})
        return {key: value for key, value in state.items() if value is not None}

    def _step_count(self, name: str) -> float:
        """SGD only tells a first step, which has no momentum buffer, from later ones."""
        state = self._users_state(name)
        return float("momentum_buffer" in state if self._kind == "sgd" else state.get("step", 0))

    def _check_state(self) -> None:
        for group, settings in zip(self._groups, self._optimizer.param_groups, strict=True):
            keys = list(_SGD_STATE if self._kind == "sgd" else _ADAM_STATE)
            if self._kind != "sgd" and not settings["amsgrad"]:
                keys.remove("max_exp_avg_sq")
            for name in (name for names in group.parts.values() for name in names):
                state, shape = self._users_state(name), self._tensors.by_name[name].shape
                for key in keys if state else ():
                    if key not in state or (key != "step" and state[key].shape != shape):
                        raise Error(f"the optimizer's {key} for {name} is missing or is not of shape {list(shape)}")

    def attach(self, runtime: Runtime) -> None:
        self._runtime = runtime
        counts = runtime.artifact.tensors(Role.STEP_COUNT)
        self._step_counts = {name: view(runtime, index).view(()) for name, index in counts.items()}
        for key, role in (_SGD_STATE if self._kind == "sgd" else _ADAM_STATE).items():
            for name, index in runtime.artifact.tensors(role).items():
                tensor = self._step_counts[name] if role == Role.STEP_COUNT else view(runtime, index)
                self._state.setdefault(name, {})[key] = tensor
                if len(runtime.artifact.replicas(index)) > 1:
                    self._replicated.append(tensor)

    def state_changed(self) -> bool:
        return (
            self._optimizer.state is not self._watched_state
            or self._watch.changed()
            or self._count_writes() != self._writes
        )

    def _count_writes(self) -> int:
        return sum([tensor._version for tensor in self._replicated])

    def state_tensors(self) -> list[torch.Tensor]:
        """All of the optimizer's state in the runtime."""
        moments = [tensor for views in self._state.values() for key, tensor in views.items() if key != "step"]
        return [*self._step_counts.values(), *moments]

    def step_counts(self) -> list[float]:
        """One for each compiled group that counts its steps."""
        firsts = (names[0] for group in self._groups for names in group.parts.values())
        return [self._step_counts[name].item() for name in firsts if name in self._step_counts]

    def has_state(self) -> bool:
        return len(self._unpublished) < len(self._state)

    def publish_state(self) -> None:
        """The reverse of `adopt_state`, for when the runtime's tensors have been overwritten."""
        for name in self._state:
            if name not in self._step_counts or self._step_counts[name].item():
                self._publish(name)
            else:
                self._optimizer.state.pop(self._tensors.by_name[name], None)
        self.adopt_state()

    def adopt_state(self) -> None:
        """Copies `optimizer.state` into the runtime, and leaves views of that memory in its place."""
        self._check_state()
        counts = {name: self._step_count(name) for name in self._state}
        for group in self._groups:
            for names in group.parts.values():
                held = {counts[name]: name for name in names if name in counts}
                if len(held) > 1:
                    first, second, *_ = held.values()
                    raise Error(
                        f"the optimizer's state now has different step counts for {first} and {second}, "
                        "which were equal when compiling: compile again"
                    )
        self._unpublished = []
        for name, views in self._state.items():
            state = self._users_state(name)
            if all(state.get(key) is tensor for key, tensor in views.items()):
                continue
            if name in self._step_counts:
                self._step_counts[name].fill_(counts[name])
            for key in views.keys() - {"step"}:
                if state:
                    views[key].copy_(state[key])
                else:
                    views[key].zero_()
            if state:
                self._publish(name)
            else:
                self._unpublished.append(name)
        self._watch_state()

    def _publish(self, name: str) -> None:
        self._optimizer.state[self._tensors.by_name[name]].update(self._state[name])

    def _watch_state(self) -> None:
        self._watched_state = state = self._optimizer.state
        self._watch = EntryWatch([state, *state.values()])
        self._writes = self._count_writes()

    def send_hyperparameters(self) -> None:
        """Also refuses changes to what was compiled in."""
        current = self._optimizer.param_groups
        if len(current) != len(self._groups):
            raise Error("the optimizer's parameter groups were added to or removed after compiling: compile again")
        for index, (group, settings) in enumerate(zip(self._groups, current, strict=True)):
            parameters = settings["params"]
            if len(parameters) != len(group.parameters) or any(map(operator.is_not, parameters, group.parameters)):
                raise Error(f"the tensors of parameter group {index} changed after compiling: compile again")
            if tuple(map(settings.get, _SWITCHES)) != group.switches:
                name = next(s for s, old in zip(_SWITCHES, group.switches, strict=True) if settings.get(s) != old)
                raise Error(f"{name} of parameter group {index} changed after compiling: compile again")
            numbers = _numbers(settings)
            if numbers != group.numbers:
                self._send(index, group, numbers)

    def _send(self, index: int, group: _Group, numbers: tuple[float, ...]) -> None:
        _check_numbers(index, numbers)
        # Without momentum PyTorch leaves the buffer alone and ignores dampening.
        had_buffer = any(name in self._state for names in group.parts.values() for name in names)
        if numbers[_MOMENTUM] and not group.numbers[_MOMENTUM]:
            raise Error(f"momentum of parameter group {index} changed from 0 after compiling: compile again")
        if had_buffer and numbers[_DAMPENING] and not numbers[_MOMENTUM]:
            raise Error(f"momentum of parameter group {index}, which has dampening, became 0: compile again")
        for which, (new, old) in enumerate(zip(numbers, group.numbers, strict=True)):
            if new != old:
                for part in group.parts:
                    self._runtime.set_hyperparameter(part, which, new)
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
            for switch in _SWITCHES:
                if bool(theirs.get(switch)) != bool(ours.get(switch)):
                    raise Error(f"{switch} of parameter group {index} is {theirs.get(switch)} in it, but not here")

    def load_groups(self, saved: list[dict[str, Any]] | None) -> None:
        """Once the runtime has loaded a checkpoint. One that Python did not save has only the runtime's numbers."""
        for index, (group, settings) in enumerate(zip(self._groups, self._optimizer.param_groups, strict=True)):
            values = {key: value for key, value in (saved[index] if saved else {}).items() if type(value) is not bool}
            if group.parts:
                part = next(iter(group.parts))
                held = {name: self._runtime.hyperparameter(part, which) for which, name in enumerate(HYPERPARAMETERS)}
                group.numbers = tuple(held.values())
                held_by_key = {**held, "betas": (held["beta1"], held["beta2"])}
                values |= {key: value for key, value in held_by_key.items() if key in settings}
            for key, value in values.items():
                settings[key] = _like(settings.get(key), value)

    def note_step(self) -> None:
        # Schedulers warn unless they see this.
        self._optimizer._opt_called = True  # type: ignore[attr-defined]
        if self._unpublished:  # as in PyTorch, state appears with the first step
            for name in self._unpublished:
                self._publish(name)
            self._unpublished = []
            self._watch_state()
