"""Makes `optimizer.state` and the runtime's moments the same memory, and keeps them so."""

import contextlib
import functools
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch.optim import Optimizer

from quipc._binding.exact_state import (
    EXACT_KEY,
    MASTER_KEY,
    Saving,
    exact_values,
    exchange_masters,
    watched_masters,
)
from quipc._binding.loading import take_loads
from quipc._binding.optimizer_kinds import STEP_KEY, OptimizerKind
from quipc._binding.shards import Shards
from quipc._binding.slots import ShardedSlot, Slot, WholeSlot
from quipc._engine.artifact import Role
from quipc._engine.runtime import Runtime
from quipc._errors import Error, Restructured
from quipc._optimizers.entries import STEP_SLOT
from quipc._tensors.aliases import Aliases
from quipc._tensors.model import ModelTensors
from quipc._tensors.tripwire import Tripwire, editing_state
from quipc._tensors.watch import EntryWatch


def read_numbers(values: Iterable[Any]) -> list[float]:
    """With one wait for each GPU."""
    numbers, by_device = list(values), dict[torch.device, list[int]]()
    for position, value in enumerate(numbers):
        if isinstance(value, torch.Tensor):
            by_device.setdefault(value.device, []).append(position)
    for positions in by_device.values():
        stacked = torch.stack([numbers[position].reshape(()) for position in positions])
        for position, number in zip(positions, stacked.tolist(), strict=True):
            numbers[position] = number
    return list(map(float, numbers))


class OptimizerState:
    """Use it inside `editing_state`, but for `changed`, `note_step` and `take_loaded`."""

    def __init__(self, optimizer: Optimizer, tensors: ModelTensors, saving: Saving) -> None:
        self._optimizer, self._tensors, self._saving = optimizer, tensors, saving
        # By parameter name, and then by key in optimizer.state.
        self._slots: dict[str, dict[str, Slot]] = {}
        self._counts: dict[str, WholeSlot] = {}
        self._masters: dict[str, Slot] = {}
        self._unpublished: list[str] = []
        self._wire, self._is_watching = Tripwire(), False
        self._watched_state: dict[Any, Any] = {}

    def _slot_names(self, name: str) -> dict[str, str]:
        """From the keys that the parameter's entry may have to the compiler's slots."""
        raise NotImplementedError

    def _share_counts(self, parts: list[list[str]]) -> list[list[str]]:
        """Takes the parameters of each compiled group, and gives those that have one step count."""
        raise NotImplementedError

    def _entry(self, name: str) -> dict[str, Any]:
        """What the parameter's entry has for those slots."""
        raise NotImplementedError

    def _has_begun(self, name: str) -> bool:
        raise NotImplementedError

    def step_counts_of(self, names: list[str]) -> list[float]:
        """By `optimizer.state`."""
        raise NotImplementedError

    def _check_entry(self, name: str) -> None:
        raise NotImplementedError

    def _adopt_entry(self, name: str, count: float) -> None:
        raise NotImplementedError

    def _publish(self, name: str) -> None:
        raise NotImplementedError

    def publish(self) -> None:
        """The reverse of `adopt`, for when the runtime's tensors have been overwritten."""
        raise NotImplementedError

    def attach(self, runtime: Runtime, shards: Shards, parts: list[list[str]]) -> None:
        """`parts` are the parameters of each compiled group."""
        self._runtime, held = runtime, {name for names in parts for name in names}
        find = functools.cache(runtime.artifact.optimizer_state)

        def make_slot(index: int) -> Slot:
            sharded = runtime.artifact.sharded.get(index)
            return ShardedSlot(shards.mirror(sharded)) if sharded else WholeSlot(runtime, index)

        self._counts = {
            name: WholeSlot(runtime, i, is_scalar=True) for name, i in find(STEP_SLOT).items() if name in held
        }
        for name, count in self._counts.items():
            self._slots[name] = {
                key: count if slot == STEP_SLOT else make_slot(find(slot)[name])
                for key, slot in self._slot_names(name).items()
                if name in find(slot)
            }
        masters = runtime.artifact.tensors(Role.MASTER)
        self._masters = {name: make_slot(index) for name, index in masters.items() if name in held}
        self._master_views = {self._tensors.by_name[name]: slot.give for name, slot in self._masters.items()}
        counted = ([name for name in names if name in self._counts] for names in self._share_counts(parts))
        self._parts = list(filter(None, counted))

    def changed(self) -> bool:
        """Runs before every step."""
        return (
            not self._is_watching
            or bool(self._wire.touched)
            or self._optimizer.state is not self._watched_state
            or self._watch.changed()
        )

    def tensors(self) -> dict[str, torch.Tensor]:
        """All of the optimizer's state in the runtime that is not sharded."""
        moments = {f"{key} {name}": slot for name, slots in self._slots.items() for key, slot in slots.items()}
        counts = {f"{STEP_SLOT} {name}": slot for name, slot in self._counts.items()}
        return {key: slot.home for key, slot in {**moments, **counts}.items() if isinstance(slot, WholeSlot)}

    def masters(self) -> dict[str, torch.Tensor]:
        return {name: slot.home for name, slot in self._masters.items() if isinstance(slot, WholeSlot)}

    def step_counts(self) -> list[float]:
        """One for each compiled group that counts its steps."""
        return read_numbers(self._counts[names[0]].home for names in self._parts)

    def has_moments(self, name: str) -> bool:
        return name in self._slots

    def exists(self) -> bool:
        return len(self._unpublished) < len(self._slots)

    def adopt(self) -> None:
        """Copies `optimizer.state` into the runtime, and leaves views of that memory in its place."""
        # Tensors that were replaced need no memory of their own if only this object still has them.
        self._is_watching, self._watched_state, self._watch = False, {}, EntryWatch([])
        self._wire.keep_only(value for entry in self._optimizer.state.values() for value in entry.values())
        self._runtime.wait()  # Ctrl-C can end this wait, but not those of PyTorch's copies
        for name in self._slots:
            self._check_entry(name)
        counts = self._find_step_counts()
        self._vacate()
        self._unpublished = [name for name in self._slots if not self._has_begun(name)]
        self._adopt_masters()
        for name in self._slots:
            self._adopt_entry(name, counts[name])
        for name in self._masters.keys() | self._slots.keys():
            parameter = self._tensors.by_name[name]
            entry = self._optimizer.state.get(parameter, {})
            if entry.pop(EXACT_KEY, None) and not entry:
                del self._optimizer.state[parameter]
        self._start_watching()
        take_loads(self._optimizer, self)

    def keeps_state_of(self, parameter: torch.Tensor) -> bool:
        count = self._counts.get(self._tensors.name_of(parameter) or "")
        return count is not None and count.home.device == parameter.device

    def take_loaded(self) -> None:
        """At once, so that the optimizer can also step eagerly. The next call does the rest, or reports an error."""
        if any(self.keeps_state_of(self._tensors.by_name[name]) for name in self._counts):
            with editing_state(), contextlib.suppress(Error):
                self.adopt()
            self._is_watching = False

    def _find_step_counts(self) -> dict[str, float]:
        counts = dict(zip(self._slots, self.step_counts_of(list(self._slots)), strict=True))
        for names in self._parts:
            if other := next((name for name in names if counts[name] != counts[names[0]]), None):
                raise Restructured(
                    f"the optimizer's state now has different step counts for {names[0]} and {other}, "
                    "which were equal when compiling: compile again"
                )
        return counts

    def _vacate(self) -> None:
        for name, slots in self._slots.items():
            entry = self._entry(name)
            for key, slot in slots.items():
                if not slot.holds(entry.get(key)) and not slot.vacate():
                    raise Error(
                        f"the optimizer's {key} for {name} was replaced while a view of the old one is in use, "
                        "which would be overwritten. Keep a clone() of it instead"
                    )

    def _exact_values(self, name: str) -> dict[str, torch.Tensor]:
        return exact_values(self._optimizer.state.get(self._tensors.by_name[name], {}))

    def _adopt_masters(self) -> None:
        """The update ignores a master that does not round to its parameter, so a wrong one does no harm."""
        earlier = exchange_masters(self._optimizer, self._saving, self._master_views)
        for name, slot in self._masters.items():
            parameter, master = self._tensors.by_name[name], self._exact_values(name).get(MASTER_KEY)
            if master is None and earlier is not self._master_views and parameter in earlier:
                master = earlier[parameter]()
            if master is not None and master.shape == slot.shape and not slot.holds(master):
                slot.vacate()
                slot.assign(master)

    def _copy_in(self, name: str, slots: dict[str, Slot]) -> None:
        entry, exact = self._entry(name), self._exact_values(name)
        for key, slot in slots.items():
            slot.assign(entry.get(key, 0), exact.get(key))

    def _start_watching(self) -> None:
        self._watched_state = state = self._optimizer.state
        self._watch = EntryWatch([state, *state.values(), watched_masters(self._optimizer)])
        given = {(name, key): value for name in self._slots for key, value in self._entry(name).items()}
        self._wire.arm(given.values())
        # Step counts must stay equal, and replicas too, so an alias of one needs a look before every step.
        delicate = {
            f"{key} {name}": value
            for (name, key), value in given.items()
            if self._slots[name][key] is self._counts[name] or self._slots[name][key].is_replicated
        }
        self._is_watching = not Aliases(delicate).exposed

    def note_step(self) -> None:
        if self._unpublished:  # as in PyTorch, state appears with the first step
            with editing_state():
                for name in self._unpublished:
                    self._publish(name)
                self._unpublished = []
                self._start_watching()


class BuiltInState(OptimizerState):
    def __init__(self, optimizer: Optimizer, tensors: ModelTensors, kind: OptimizerKind) -> None:
        super().__init__(optimizer, tensors, Saving(not kind.counts_steps, may_add_keys=True, numbers={}))
        self._kind = kind

    def _slot_names(self, name: str) -> dict[str, str]:
        return self._kind.slots

    def _share_counts(self, parts: list[list[str]]) -> list[list[str]]:
        return parts

    def _entry(self, name: str) -> dict[str, Any]:
        entry = self._optimizer.state.get(self._tensors.by_name[name], {})
        return {key: value for key, value in entry.items() if value is not None and key in self._kind.slots}

    def _has_begun(self, name: str) -> bool:
        return bool(self._entry(name))

    def step_counts_of(self, names: list[str]) -> list[float]:
        """SGD only tells a first step, which has no momentum buffer, from later ones."""
        entries = map(self._entry, names)
        return read_numbers(entry.get(STEP_KEY, 0) if self._kind.counts_steps else bool(entry) for entry in entries)

    def check(self, names: list[str], keys: Collection[str]) -> None:
        for name in names:
            entry, shape = self._entry(name), self._tensors.by_name[name].shape
            for key in keys if entry else ():
                if key not in entry or (key != STEP_KEY and getattr(entry[key], "shape", None) != shape):
                    raise Error(f"the optimizer's {key} for {name} is missing or is not of shape {list(shape)}")

    def _check_entry(self, name: str) -> None:
        self.check([name], self._slots[name])

    def _adopt_entry(self, name: str, count: float) -> None:
        entry = self._entry(name)
        if displaced := {key: slot for key, slot in self._slots[name].items() if not slot.holds(entry.get(key))}:
            self._counts[name].home.fill_(count)
            self._copy_in(name, {key: slot for key, slot in displaced.items() if key != STEP_KEY})
            if entry:
                self._publish(name)

    def _publish(self, name: str) -> None:
        views = {key: slot.give() for key, slot in self._slots[name].items()}
        self._optimizer.state[self._tensors.by_name[name]].update(views)

    def publish(self) -> None:
        counts = read_numbers(self._counts[name].home for name in self._slots)
        for (name, slots), count in zip(self._slots.items(), counts, strict=True):
            if count or any(slot.any() for slot in slots.values()):
                self._publish(name)
            else:
                self._optimizer.state.pop(self._tensors.by_name[name], None)
        self._is_watching = False
