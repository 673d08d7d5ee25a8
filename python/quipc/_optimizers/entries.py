"""What a traced step keeps in `optimizer.state[p]`."""

import collections
import dataclasses
import numbers
import urllib.parse
from typing import Any, NamedTuple

import torch

from quipc._optimizers.graph import Node, Type, widen
from quipc._optimizers.numbers import Arithmetic, Number
from quipc._optimizers.refusal import Line, find_line, refuse
from quipc._optimizers.tensors import OUTSIDE_TENSOR, Memory, Recorder, StandIn, type_of
from quipc._state.places import is_a, is_number, is_plain

# Every parameter has this slot, which counts its updates.
STEP_SLOT = "step_count"


@dataclasses.dataclass(frozen=True)
class Slot:
    """A tensor of state, or a Python number, which lives on the device as a scalar."""

    type: Type
    is_number: bool = False

    @staticmethod
    def of_number(*, is_integer: bool) -> "Slot":
        return Slot(Type((), torch.int64 if is_integer else torch.float64), is_number=True)


# An entry's keys, each with its Slot, or with a value that is compiled in, such as a bool or a string.
Form = dict[str, Any]


def slot_name(key: str) -> str:
    """The name in artifacts and checkpoints."""
    return f"state.{urllib.parse.quote(key, safe='')}"


def slots_of(form: Form) -> dict[str, Slot]:
    return {key: slot for key, slot in form.items() if isinstance(slot, Slot)}


def _is_fixed(value: object) -> bool:
    return all(map(_is_fixed, value)) if isinstance(value, tuple) else is_plain(value)


def form_of(entry: dict[str, Any], parameter: torch.Tensor) -> Form:
    """Of a real entry. A 16-bit parameter is updated in fp32, and so is the state that has its type."""

    def describe(key: str, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return Slot(Type(tuple(value.shape), widen(value.dtype) if value.dtype == parameter.dtype else value.dtype))
        if is_number(value):
            return Slot.of_number(is_integer=isinstance(value, numbers.Integral))
        if not _is_fixed(value):
            refuse(f"has a {type(value).__name__} in state[{key!r}]. Keep each tensor and number under its own key")
        return value

    return {key: describe(key, value) for key, value in entry.items()}


def has_form(entry: dict[str, Any], form: Form) -> bool:
    """Whatever the types of its tensors and numbers."""
    return entry.keys() == form.keys() and all(
        (isinstance(value, torch.Tensor) or is_number(value))
        if isinstance(form[key], Slot)
        else _is_fixed(value) and value == form[key]
        for key, value in entry.items()
    )


class Outcome(NamedTuple):
    """Of a step, for one parameter."""

    weights: Node
    slots: dict[str, Node]
    form: Form


class Entry(collections.UserDict[str, Any]):
    """Stands for `optimizer.state[p]`."""

    def __init__(self, recorder: Recorder, arithmetic: Arithmetic) -> None:
        self.data, self._recorder, self._arithmetic = {}, recorder, arithmetic
        self._lines: dict[str, Line] = {}

    def __setitem__(self, key: str, value: Any) -> None:
        if is_number(value):  # so that the first step computes as later ones do
            value = self._arithmetic.number(self._arithmetic.node_of(value), is_integer=is_a(value, numbers.Integral))
        self.data[key], self._lines[key] = value, find_line()

    def fill(self, owner: str, form: Form) -> None:
        self.data = dict(form)
        for key, slot in slots_of(form).items():
            node = self._recorder.graph.input(owner, slot_name(key), slot.type)
            if slot.is_number:
                self.data[key] = self._arithmetic.number(node, is_integer=not slot.type.dtype.is_floating_point)
            else:
                self.data[key] = self._recorder.stand_in(node)

    def finish(self, weights: StandIn, memories: set[Memory]) -> Outcome:
        """It adds to `memories`, which are those of all weights and of the state so far."""
        slots, form = {}, {}
        for key, value in self.data.items():
            line = self._lines.get(key)
            if not isinstance(key, str):
                refuse(f"keeps state under the key {key!r}, which is no string", line)
            if type(value) is Number:
                form[key] = Slot.of_number(is_integer=type(value.value) is int)
                slots[key] = self._recorder.graph.convert(value.index, form[key].type.dtype)
            elif type(value) is StandIn:
                if value.memory in memories or not value.numel():
                    refuse(f"keeps an empty tensor in state[{key!r}], or one that needs a clone()", line)
                memories.add(value.memory)
                form[key], slots[key] = Slot(type_of(value)), self._recorder.read(value)
            elif isinstance(value, torch.Tensor):
                refuse(OUTSIDE_TENSOR, line)
            elif not _is_fixed(value):
                what = type(value).__name__
                refuse(f"keeps a {what} in state[{key!r}]. Keep each tensor and number under its own key", line)
            else:
                form[key] = value
        return Outcome(self._recorder.read(weights), slots, form)
