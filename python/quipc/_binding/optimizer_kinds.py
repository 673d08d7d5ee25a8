"""All that Python knows of each built-in optimizer. The compiler's side is in lib/Optimizers/Optimizers.cpp."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch.optim import SGD, Adam, AdamW, Optimizer

from quipc._errors import CompileError
from quipc._optimizers.entries import STEP_SLOT

# The key of a count of steps in `optimizer.state`.
STEP_KEY = "step"

Numbers = Mapping[str, float]


@dataclasses.dataclass(frozen=True)
class OptimizerKind:
    # The compiler's.
    name: str
    base: type[Optimizer]
    # The keys of a parameter group that may change between steps, each with the compiler's names for its numbers.
    numbers: dict[str, tuple[str, ...]]
    # Those that are compiled in.
    switches: tuple[str, ...]
    # From the keys of `optimizer.state` to the compiler's slots.
    slots: dict[str, str]
    # The keys that are there only while a switch is on.
    switched_keys: dict[str, str] = dataclasses.field(default_factory=dict)
    # Takes a group's old and new numbers, and whether it has state. Names a change that needs another program.
    find_new_structure: Callable[[Numbers, Numbers, bool], str | None] = lambda old, new, has_state: None

    @functools.cached_property
    def number_names(self) -> tuple[str, ...]:
        return tuple(name for names in self.numbers.values() for name in names)

    @property
    def counts_steps(self) -> bool:
        return STEP_KEY in self.slots

    def read_switches(self, group: dict[str, Any]) -> tuple[Any, ...]:
        return tuple(map(group.get, self.switches))

    def read_numbers(self, group: dict[str, Any]) -> tuple[float, ...]:
        """In the order of `number_names`. Any of them may be a tensor."""
        values: list[Any] = []
        for key, names in self.numbers.items():
            values += group[key] if len(names) > 1 else (group[key],)
        return tuple(map(float, values))

    def name_numbers(self, numbers: tuple[float, ...]) -> dict[str, float]:
        return dict(zip(self.number_names, numbers, strict=True))

    def as_group(self, numbers: Numbers, group: dict[str, Any]) -> dict[str, Any]:
        """As a parameter group holds them."""
        return {
            key: tuple(numbers[name] for name in names) if len(names) > 1 else numbers[names[0]]
            for key, names in self.numbers.items()
        }

    def state_keys(self, group: dict[str, Any]) -> list[str]:
        return [key for key in self.slots if key not in self.switched_keys or group.get(self.switched_keys[key])]


def _find_new_momentum(old: Numbers, new: Numbers, has_state: bool) -> str | None:
    """Without momentum PyTorch leaves the buffer alone and ignores dampening."""
    if new["momentum"] and not old["momentum"]:
        return "momentum changed from 0"
    return "momentum became 0 beside dampening" if has_state and new["dampening"] and not new["momentum"] else None


_ADAM = OptimizerKind(
    "adam",
    Adam,
    numbers={"lr": ("lr",), "weight_decay": ("weight_decay",), "betas": ("beta1", "beta2"), "eps": ("eps",)},
    switches=("amsgrad", "maximize", "decoupled_weight_decay"),
    slots={
        STEP_KEY: STEP_SLOT,
        "exp_avg": "first_moment",
        "exp_avg_sq": "second_moment",
        "max_exp_avg_sq": "max_second_moment",
    },
    switched_keys={"max_exp_avg_sq": "amsgrad"},
)
# A subclass comes before its base.
_KINDS = (
    OptimizerKind(
        "sgd",
        SGD,
        numbers={key: (key,) for key in ("lr", "weight_decay", "momentum", "dampening")},
        switches=("nesterov", "maximize"),
        slots={"momentum_buffer": "first_moment"},
        find_new_structure=_find_new_momentum,
    ),
    dataclasses.replace(_ADAM, name="adamw", base=AdamW),
    _ADAM,
)


def _is_pytorchs(function: Any) -> bool:
    """A user's wrapper may pose as one of PyTorch's, but not in its globals."""
    return bool(getattr(function, "__globals__", {}).get("__name__", "").startswith("torch."))


def _unwrap_pytorchs(step: Any) -> Any:
    """Takes off PyTorch's own wrappers, such as a scheduler's."""
    step = getattr(step, "__func__", step)
    while _is_pytorchs(step) and hasattr(step, "__wrapped__"):
        step = step.__wrapped__
    return step


def check_own_step(optimizer: Optimizer, compiled: Any) -> None:
    """`compiled` is the step that its class had when compiling."""
    steps = {id(_unwrap_pytorchs(step)) for step in (compiled, type(optimizer).step, optimizer.step)}
    if len(steps) > 1 or getattr(optimizer.step, "__self__", optimizer) is not optimizer:
        raise CompileError(
            "optimizer.step was replaced by a function that would not run, as a compiled step never calls it. "
            "Put it back, and do the rest beside trainer.step()"
        )


def find_kind(optimizer: Optimizer) -> OptimizerKind | None:
    """None if its step must be traced."""
    step = _unwrap_pytorchs(type(optimizer).step)
    kinds = (kind for kind in _KINDS if isinstance(optimizer, kind.base) and _unwrap_pytorchs(kind.base.step) is step)
    return next(kinds, None) if _is_pytorchs(step) else None
