"""An optimizer whose step is traced."""

import weakref
from typing import Any

import torch
from torch.optim import Optimizer

from quipc._binding.exact_state import with_numbers
from quipc._binding.optimizer_kinds import Numbers
from quipc._binding.optimizer_member import Member
from quipc._binding.traced_state import TracedState, read_entry
from quipc._errors import CompileError, Restructured
from quipc._optimizers.dialects import find_dialect
from quipc._optimizers.entries import slots_of
from quipc._optimizers.graph import NumberName, evaluate, in_order, numbers_in
from quipc._optimizers.groups import map_hyperparameters, outline, read_hyperparameters
from quipc._optimizers.rules import Held, trace_step
from quipc._optimizers.runs import as_self
from quipc._tensors.model import ModelTensors

_MOST_COMPILES_IN_A_ROW = 8
# The last step before which an optimizer had to be traced again, and how many steps in a row have needed that.
_streaks: "weakref.WeakKeyDictionary[Optimizer, tuple[int, int]]" = weakref.WeakKeyDictionary()


class _GroupKeys:
    """The entries of a parameter group that the step reads."""

    def __init__(self, group: dict[str, Any], keys: list[str]) -> None:
        self.switches = tuple(keys)
        self.number_names = tuple(read_hyperparameters(group, keys))

    def read_switches(self, group: dict[str, Any]) -> tuple[Any, ...]:
        return tuple(outline(group, key) for key in self.switches)

    def read_numbers(self, group: dict[str, Any]) -> tuple[float, ...]:
        return tuple(read_hyperparameters(group, list(self.switches)).values())

    def name_numbers(self, numbers: tuple[float, ...]) -> dict[str, float]:
        return dict(zip(self.number_names, numbers, strict=True))

    def as_group(self, numbers: Numbers, group: dict[str, Any]) -> dict[str, Any]:
        keys = [key for key in self.switches if read_hyperparameters(group, [key])]
        return {key: map_hyperparameters(lambda name, old: numbers.get(name, old), key, group[key]) for key in keys}


class TracedMember(Member):
    def __init__(self, optimizer: Optimizer, tensors: ModelTensors, first_group: int, *, is_exported: bool) -> None:
        super().__init__(optimizer, tensors, first_group)
        dialect, held = find_dialect(optimizer), {}
        names = [self._trainable_names(index, group) for index, group in enumerate(optimizer.param_groups)]
        for index, group in enumerate(optimizer.param_groups):
            for position, tensor in enumerate(group["params"]):
                name = tensors.name_of(tensor) or f"tensor {position} of parameter group {index}"
                entry = with_numbers(optimizer, tensor, read_entry(optimizer, dialect, tensor))
                held[name] = Held(tensor, index, name in names[index], entry)
        self._step = step = trace_step(optimizer, dialect.step, held)
        if is_exported:  # nothing would check the guards
            self._step = step = trace_step(optimizer, dialect.step, held, set(numbers_in(in_order(step.guards))))
            self._refuse_initial_state(held)
        self._guards = {node: inputs for node in step.guards if (inputs := set(numbers_in(in_order([node]))))}
        self.rules, self.state = step.rules, TracedState(optimizer, tensors, dialect, step.layouts)
        for group, keys, own in zip(optimizer.param_groups, step.keys, names, strict=True):
            rules = [step.rule_names[name] for name in own]
            used = {number for rule in set(rules) for number in step.rules[rule]["numbers"]}
            numbers = {name: value for name, value in read_hyperparameters(group, keys).items() if name in used}
            part = {"kind": "traced", "parameters": own, "rules": rules, "numbers": numbers}
            self._add_group(group, _GroupKeys(group, keys), [part] if own else [], list(numbers))
            self.earlier_steps = max([self.earlier_steps, *map(int, self.state.step_counts_of(own))])

    def _refuse_initial_state(self, held: dict[str, Held]) -> None:
        for name, layout in self._step.layouts.items():
            for key in slots_of(layout.before):
                if torch.as_tensor(held[name].entry[key]).any():
                    raise CompileError(
                        f"the optimizer's step needs the {key} that {name} has now, but an archive holds no state"
                    )

    def _check_change(self, index: int, old: Numbers, new: Numbers) -> None:
        changed = {NumberName(index, name) for name in new if new[name] != old[name]}
        if guards := [node for node, inputs in self._guards.items() if inputs & changed]:
            values = {
                NumberName(position, name): value
                for position, (group, keys) in enumerate(
                    zip(self._optimizer.param_groups, self._step.keys, strict=True)
                )
                for name, value in read_hyperparameters(group, keys).items()
            }
            for node in guards:
                if evaluate(node, values) != self._step.guards[node]:
                    name = min(self._guards[node] & changed).name
                    raise Restructured(f"{name} of parameter group {index} changed after compiling: compile again")

    def _send_hyperparameters(self) -> None:
        super().send_hyperparameters()
        if not self._step.assumptions.hold():
            comparison = self._step.assumptions.compare()
            names = [*comparison.differences, *(site.name for site in comparison.changed_numbers), "a variable"]
            raise Restructured(f"{as_self(names[0])} changed after compiling: compile again")

    def send_hyperparameters(self) -> None:
        try:
            self._send_hyperparameters()
        except Restructured as error:
            steps = self._history.steps
            last, count = _streaks.get(self._optimizer, (steps, 0))
            count = count + steps - last if steps - last <= 1 else 0
            if count >= _MOST_COMPILES_IN_A_ROW:
                raise CompileError(
                    f"the optimizer has made the step compile again {count} times in a row, and now "
                    f"{str(error).partition(' after')[0]}. A float in a parameter group can vary at run time"
                ) from None
            _streaks[self._optimizer] = steps, count
            raise
