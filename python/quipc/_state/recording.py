"""Runs the loss under a recorder, undoes what it did to Python's state, and refuses what a step would freeze."""

import contextlib
import contextvars
import sys
import traceback
from collections.abc import Callable, Hashable, Iterator
from types import FrameType
from typing import Any, NoReturn, TypeVar

import torch

from quipc._state import places
from quipc._state.assumptions import Assumptions, Site
from quipc._state.bytecode import Interpreter
from quipc._state.effects import Effect, Write, template_of
from quipc._state.events import events_for
from quipc._state.ledger import Change, Witness
from quipc._state.likeness import ReadIndex
from quipc._state.number_ops import Constructors
from quipc._state.numbers import Impostor, lifting_functions
from quipc._state.observer import Observer
from quipc._state.places import Place, is_a, is_plain, is_same
from quipc._state.recorder import Recorder
from quipc._support import private
from quipc._tensors.model import ModelTensors

Result = TypeVar("Result")
Frames = list[tuple[FrameType, int]]
# Takes the message, and optionally the frames that it is about, innermost first.
Refuse = Callable[..., NoReturn]

current_recording: "contextvars.ContextVar[Recording]" = contextvars.ContextVar("current_recording")


def _substitute(site: Site, value: Any, stack: contextlib.ExitStack) -> None:
    owner = site.place.owner
    if site.parent is None:
        stack.callback(site.place.put, site.place.get())
        site.place.put(value)
    else:
        items = list(_current(site.parent))
        items[site.place.key] = value
        _substitute(site.parent, tuple.__new__(type(owner), items), stack)


def _current(site: Site) -> Any:
    """What the site holds, with the stand-ins that are in place so far."""
    return site.place.get() if site.parent is None else _current(site.parent)[site.place.key]


def _frames(where: tuple[FrameType, int]) -> Frames:
    """The callers have moved on since, so only the first line is exact."""
    return [where, *traceback.walk_stack(where[0].f_back)] if where[0] and where[0].f_back else []


def _is_renewal(change: Change) -> bool:
    """Whether a container gave way to a new one with what it held at first, as after `self.outputs = []`."""
    old, new = change.before, change.after
    if change.place.access is places.CONTENTS or type(old) is not type(new) or type(old) not in (list, set, dict):
        return False
    if type(old) is dict:
        return places.has_same_contents([*old, *old.values()], [*new, *new.values()])
    return places.has_same_contents(old, list(new))


class Recording(Observer):
    """Of one export."""

    def __init__(self, tensors: ModelTensors, loss_fn: object, assumptions: Assumptions, refuse: Refuse) -> None:
        self._tensors, self._model, self._loss_fn = tensors, tensors.model, loss_fn
        self._assumptions, self.refuse = assumptions, refuse
        self._changes: list[Change] = []
        # What switching to eval mode has left in each place.
        self._scaffolding: dict[Place, Any] = {}
        self._read_in_backward: Witness = {}
        self._left_to_caller: set[Place] = set()

    def run(self, function: Callable[[], Result]) -> Result:
        assumptions = self._assumptions
        with contextlib.ExitStack() as stack:
            stack.callback(current_recording.reset, current_recording.set(self))
            if assumptions.sites:
                stack.enter_context(lifting_functions(assumptions.converters))
                stack.enter_context(Constructors())
            for index, site in assumptions.sites.items():
                _substitute(site, assumptions.tape.stand_in(index), stack)
            real = {id(table[key]): self._tensors.by_name[name] for name, table, key in self._tensors.slots}
            recorder = self._recorder = Recorder(self._model, self._loss_fn, real, self.refuse)
            recorder.outermost = sys._getframe()
            self._events = events_for(Interpreter(recorder))
            try:
                with self._events.reporting():
                    result = function()
                self._check_backward_reads()
            finally:
                self._changes = recorder.changes()
                for change in reversed(self._changes):
                    change.place.put(change.before)
                recorder.clear_spoilt_caches()
        return result

    def unreported(self, function: Callable[..., Result], *args: Any) -> Result:
        """For PyTorch's own work, which is most of a trace."""
        return self._events.unreported(function, *args)  # type: ignore[no-any-return]

    def knows(self, value: object) -> bool:
        return self._recorder.knows(value)

    def follow(self, value: object, name: str) -> None:
        self.unreported(self._recorder.follow, value, name)

    def written_places(self) -> set[Place]:
        """So far."""
        return {change.place for change in self.unreported(self._recorder.changes)}

    def leave_to_caller(self, written: set[Place]) -> list[Any]:
        """The caller makes these writes itself after each step, so they are only undone. Returns their values."""
        self._left_to_caller |= written
        return [place.get() for place in written if place.access is not places.RESULT]

    def switch_to_eval_mode(self) -> None:
        """Until the trace ends."""
        self.unreported(self._recorder.attribute, self._model, "eval")
        self._model.eval()
        self._scaffolding = {change.place: change.after for change in self.unreported(self._recorder.changes)}

    def note_function(self, function: type) -> None:
        """quipc itself looks up the methods of an autograd.Function."""
        for name in ("forward", "setup_context", "backward", "vjp"):
            self.unreported(self._recorder.class_attribute, function, name)

    @contextlib.contextmanager
    def in_backward(self) -> Iterator[None]:
        previous, self._recorder.witness = self._recorder.witness, self._read_in_backward
        try:
            yield
        finally:
            self._recorder.witness = previous

    def _check_backward_reads(self) -> None:
        """A backward is traced right after its forward, but PyTorch runs it after the whole loss."""
        for place, (value, name, where) in self._read_in_backward.items():
            if place.access is not places.MEASURE and not is_same(value, place.get()):
                self.refuse(
                    f"the backward of an autograd.Function reads {name}, which is state that the loss changes. "
                    "Pass the value to apply(), and keep it in ctx; or keep it in a buffer that only forward updates",
                    _frames(where),
                )

    def refine(self) -> bool:
        """Returns whether another trace would be right, or let more vary, and prepares for that."""
        assumptions, tape, is_refined = self._assumptions, self._assumptions.tape, False
        if exposed := self._recorder.exposed_impostors:
            for impostor in exposed:
                assumptions.stop_varying(
                    tape.sources(impostor.index) if is_a(impostor, Impostor) else assumptions.sites
                )
            return True
        for variables in tape.converters:
            if not any(variables is known for known in assumptions.converters):
                assumptions.converters.append(variables)
                is_refined = True
        sites = {site.place for site in assumptions.sites.values()}
        for place, (value, name) in self._recorder.reads.items():
            is_table = id(value) in self._recorder.indexed_by_impostors and place.access.put is not None
            if (
                is_table
                and place not in sites
                and place not in assumptions.fixed_places
                and not is_a(place.owner, tuple)
            ):
                assumptions.sites[tape.variable(value)], is_refined = Site(place, name), True
        return is_refined

    def advances(self) -> list[Change]:
        """The changes that the loss's next call would see."""
        reached = Assumptions().add(self._recorder.anchors, self._recorder.reads) if self._has_read_changes() else ()
        return [change for change in self._own_changes() if change.was_read and id(change.place.owner) in reached]

    def lasting_changes(self) -> list[Change]:
        """The changes to objects that were there before."""
        reached = Assumptions().add(self._recorder.anchors, self._recorder.reads)
        changes = (change for change in self._own_changes() if change.place.access is not places.RESULT)
        return [change for change in changes if id(change.place.owner) in reached]

    def index_reads(self) -> ReadIndex:
        return ReadIndex(self._recorder, self._model)

    def writes_so_far(self) -> dict[Place, Any]:
        """What the loss, which is still running, has left in objects that were there before."""
        return {change.place: change.after for change in self._recorder.changes()}

    def set_up(self) -> None:
        """Takes the trace for a first call, which the later ones follow."""
        lasting = (change for change in self._own_changes() if not self._recorder.holds_traced_values(change.after))
        self._assumptions.set_up.add([Write(change.place, change.before, change.after) for change in lasting])

    def keep_reads(self) -> set[int]:
        """Once the export is over. Returns the ids of the objects that they reach."""
        recorder, tables = self._recorder, self._tensors.slots
        reads = {Place(places.ITEM, table, key): (table[key], name) for name, table, key in tables} | recorder.reads
        reads[Place(places.MEASURE, torch, _default_dtype)] = (None, "the default dtype")
        return self._assumptions.add([*recorder.anchors, torch, *(table for _, table, _ in tables)], reads)

    def _has_read_changes(self) -> bool:
        return any(change.was_read for change in self._own_changes())

    def _own_changes(self) -> list[Change]:
        def is_scaffolding(change: Change) -> bool:
            is_whole = change.place.access is places.CONTENTS
            return change.place in self._scaffolding and (
                is_whole or is_same(self._scaffolding[change.place], change.after)
            )

        renewed = {id(change.before) for change in self._changes if change.was_read and _is_renewal(change)}
        return [
            change
            for change in self._changes
            if not is_scaffolding(change)
            and change.place not in self._left_to_caller
            and change.place.key not in private.RECURRENT_CACHES
            and not renewed & {id(change.before), id(change.place.owner)}
        ]

    def refuse_traced(self, changes: list[Change]) -> None:
        for change in changes:
            if self._recorder.holds_traced_values(change.after):
                self.refuse_advance(change)

    def refuse_advance(self, change: Change) -> NoReturn:
        place = change.place
        if place.access is places.CONTENTS:
            what = "container"
        else:
            what = "attribute" if "." in change.name and not change.name.endswith("]") else "variable"
        self.refuse(
            f"the {what} {change.name} carries Python state from one call to the next, which a compiled step would "
            "freeze. Change it outside loss_fn, or keep it in a buffer and update that in place; if it is a cache, "
            "call the model once before compiling",
            _frames(change.where),
        )

    def refuse_escaped_sizes(self) -> None:
        """For a trace with symbols for sizes, once the export is over."""
        if self._recorder.may_know_symbols:
            self.refuse("the loss may ask for the type of a size")
        stores = [change for change in self._own_changes() if self._recorder.holds_symbols(change.after)]
        reached = Assumptions().add(self._recorder.anchors, self._recorder.reads) if stores else ()
        for change in stores:
            if id(change.place.owner) in reached and change.place.access is not places.RESULT:
                self.refuse(f"the loss stores a size in {change.name}", _frames(change.where))

    def keep(self, sizes: Hashable) -> None:
        """Adds to the assumptions, once the export is over. What the loss stores may depend on the batch's `sizes`."""
        recorder, assumptions, reached = self._recorder, self._assumptions, self.keep_reads()
        own_tables = {id(table) for _, table, _ in self._tensors.slots}
        for change in self._own_changes():
            if id(change.place.owner) not in reached or change.place.access is places.RESULT:
                continue
            if id(change.place.owner) in own_tables and not is_same(change.before, change.after):
                self.refuse_advance(change)
            if id(change.place.owner) not in own_tables:
                template = template_of(change.after, change.name, self._is_lasting, recorder.holds_traced_values)
                assumptions.effects.setdefault(sizes, {})[change.place] = Effect(change.place, template)
        assumptions.tape.run()

    def _is_lasting(self, value: Any) -> bool:
        return is_plain(value) or self._recorder.knows(value)


def _default_dtype(_: object) -> torch.dtype:
    return torch.get_default_dtype()
