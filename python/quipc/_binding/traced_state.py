"""The state of an optimizer whose step is traced, where each parameter has its own keys."""

from typing import Any

import torch
from torch.optim import Optimizer

from quipc._binding.exact_state import EXACT_KEY, Saving
from quipc._binding.optimizer_kinds import STEP_KEY
from quipc._binding.optimizer_state import OptimizerState, read_numbers
from quipc._errors import Error, Restructured
from quipc._optimizers.dialects import Dialect
from quipc._optimizers.entries import Form, has_form, slot_name, slots_of
from quipc._optimizers.rules import Layout
from quipc._tensors.model import ModelTensors
from quipc._tensors.tripwire import editing_state


def read_entry(optimizer: Optimizer, dialect: Dialect, parameter: torch.Tensor) -> dict[str, Any]:
    return dialect.flatten(
        {key: value for key, value in optimizer.state.get(parameter, {}).items() if key != EXACT_KEY}
    )


class TracedState(OptimizerState):
    def __init__(
        self, optimizer: Optimizer, tensors: ModelTensors, dialect: Dialect, layouts: dict[str, Layout]
    ) -> None:
        numbers = {
            tensors.by_name[name]: [key for key, slot in slots_of(layout.after).items() if slot.is_number]
            for name, layout in layouts.items()
        }
        is_stateless = not any(layout.after for layout in layouts.values())
        super().__init__(optimizer, tensors, Saving(is_stateless, dialect.loads_as_pytorch, numbers))
        self._dialect, self._layouts = dialect, layouts

    def _slot_names(self, name: str) -> dict[str, str]:
        return {key: slot_name(key) for key in slots_of(self._layouts[name].after)}

    def _share_counts(self, parts: list[list[str]]) -> list[list[str]]:
        return [[name] for names in parts for name in names]

    def _whole_entry(self, name: str) -> dict[str, Any]:
        return read_entry(self._optimizer, self._dialect, self._tensors.by_name[name])

    def _entry(self, name: str) -> dict[str, Any]:
        slots = slots_of(self._layouts[name].after)
        return {key: value for key, value in self._whole_entry(name).items() if key in slots}

    def _has_begun(self, name: str) -> bool:
        return has_form(self._whole_entry(name), self._layouts[name].after)

    def step_counts_of(self, names: list[str]) -> list[float]:
        """The rule only tells the first step from later ones. Dropout goes on from the optimizer's own count."""

        def find_count(name: str) -> Any:
            own = self._entry(name).get(STEP_KEY, 0)
            return own if not isinstance(own, torch.Tensor) or own.numel() == 1 else 0

        counts, layouts = read_numbers(map(find_count, names)), self._layouts
        return [
            max(count, float(layouts[name].before != layouts[name].after)) if self._has_begun(name) else 0
            for name, count in zip(names, counts, strict=True)
        ]

    def _check_entry(self, name: str) -> None:
        entry, layout = self._whole_entry(name), self._layouts[name]
        if not any(has_form(entry, form) for form in layout):
            raise Restructured(f"the optimizer's state for {name} has other keys than when compiling: compile again")
        for key, slot in slots_of(layout.after).items():
            if key in entry and tuple(getattr(entry[key], "shape", ())) != slot.type.shape:
                raise Error(f"the optimizer's {key} for {name} is not of shape {list(slot.type.shape)}")

    def _adopt_entry(self, name: str, count: float) -> None:
        entry, slots, home = self._entry(name), self._slots[name], self._counts[name].home
        if slots and all(slot.holds(entry.get(key)) for key, slot in slots.items()) and self._has_begun(name):
            home.clamp_(min=min(count, 1))
            return
        home.fill_(count)
        self._copy_in(name, {key: slot for key, slot in slots.items() if not slot.holds(entry.get(key))})
        self._show(name, self._layouts[name].after if self._has_begun(name) else self._layouts[name].before)

    def _show(self, name: str, form: Form) -> None:
        parameter, slots = self._tensors.by_name[name], self._slots[name]
        if not form:
            self._optimizer.state.pop(parameter, None)
            return
        entry = self._optimizer.state[parameter]
        shown = self._dialect.nest(form | {key: slots[key].give() for key in slots_of(form)}, parameter)
        entry.clear()
        entry.update(shown)

    def _publish(self, name: str) -> None:
        self._show(name, self._layouts[name].after)

    def publish(self) -> None:
        counts = read_numbers(self._counts[name].home for name in self._slots)
        for name, count in zip(self._slots, counts, strict=True):
            self._show(name, self._layouts[name].after if count else self._layouts[name].before)
        self._is_watching = False

    def exists(self) -> bool:
        return super().exists() or any(layout.before for layout in self._layouts.values())

    def note_step(self) -> None:
        """After a first step that was skipped, the state holds zeros and not what the optimizer would start from."""
        if pending := self._unpublished:
            super().note_step()
            with editing_state():
                self._runtime.wait()
                counts = read_numbers(self._counts[name].home for name in pending)
                self._unpublished = [name for name, count in zip(pending, counts, strict=True) if not count]
                for name in self._unpublished:
                    self._show(name, self._layouts[name].before)
                self._start_watching()
