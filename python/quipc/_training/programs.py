"""Compiles the graphs of Python's present state, unless it has compiled them before."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from quipc._binding.optimizer import OptimizerLink
from quipc._devices.ranks import Ranks
from quipc._engine.artifact import Artifact
from quipc._errors import CompileError, Error
from quipc._plan import Plan, parse_plan
from quipc._state.assumptions import Assumptions
from quipc._tracing.archive import Entries, Graph
from quipc._tracing.batch import Variant
from quipc._tracing.trace import Objective
from quipc._training.budget import Room
from quipc._training.compiler import Compiler, Settings, layout_flags, read_tensors
from quipc._training.versions import Version, Versions

_MOST_ARTIFACTS = 16
_MOST_COMPILES_IN_A_ROW = 8


class Compiled(NamedTuple):
    entries: Entries
    flags: frozenset[str]
    # All else that it was compiled for: what trains and how, and the shape and type of each tensor that it names.
    training: object
    tensors: dict[str, object]
    # Tells a trainer's artifacts apart, alike on all ranks.
    number: int
    artifact: Artifact
    plan: Plan

    def has(self, entries: Entries) -> bool:
        return all(self.entries.get(name) == entry for name, entry in entries.items())


def gradients_flag(variant: Variant) -> str:
    """With any of these flags, only the variants that they name have a program for their gradients."""
    return f"--gradients-of={variant.name}"


def _graphs_in(cache: list[Compiled]) -> Iterator[Graph]:
    return (entry.graph for compiled in cache for entry in compiled.entries.values())


class Programs:
    """For one structure of the model and the optimizer."""

    # The latest comes first.
    _cache: list[Compiled]

    def __init__(
        self,
        objective: Objective,
        optimizer: OptimizerLink,
        settings: Settings,
        ranks: Ranks,
        previous: "Programs | None",
    ) -> None:
        """Compiles the step. It takes over the artifacts and the varying numbers of the `previous` structure."""
        cache = previous._cache if previous else []
        self._layout, self._tensors, self._ranks, self._cache = objective.layout, objective.tensors, ranks, cache
        self._compiler = Compiler(objective, optimizer.description, settings, ranks)
        self._training = set(self._tensors.trainable), optimizer.description
        self._flags: list[str] = []
        if foresight := self._layout.foresight:
            variants = [
                self._layout.variant(self._layout.largest),
                *self._layout.foreseen_variants(foresight.differentiated),
            ]
            self._flags += map(gradients_flag, variants)
        self.versions = Versions(objective, functools.partial(_graphs_in, cache))
        # The version of each kind whose graphs the loaded artifact is known to hold.
        self._present: dict[str, Version] = {}
        # The training graphs that are known to lay the state out as the runtime has it.
        self._loadable: set[Graph] = set()
        self._layout_flags: list[str] | None = None
        # For each kind: what caused its latest calls to compile, and how many did.
        self._streaks: dict[str, tuple[str, int]] = {}

        def compile_first(entries: Entries) -> None:
            if self._layout.foresight and not previous:
                entries = entries | self.versions.add_evaluation(first, entries, self._layout.foresight)
            self.room = Room(self._tensors, read_tensors(entries), settings.devices, ranks)
            self._compiler.set_budgets(self.room.default_budgets())
            self.loaded = self._find(entries, {}) or self._compile(entries)

        first = Version("train", Assumptions(previous.versions.varying_sites() if previous else ()), [])
        self.versions.extend(first, None, compile_first)
        self._layout_flags = layout_flags(self.loaded.plan)
        self._compiler.keep_layout(self.loaded.plan)

    def _describe(self, names: set[str]) -> dict[str, object]:
        by_name = self._tensors.by_name
        return {name: (by_name[name].shape, by_name[name].dtype) for name in names if name in by_name}

    def _find(self, needed: Entries, wanted: Entries, *flags: str) -> Compiled | None:
        fitting = [
            compiled
            for compiled in self._cache
            if compiled.has(needed)
            and ("train" in needed or compiled.entries["train"].graph in self._loadable)
            and compiled.flags.issuperset(flags)
            and compiled.training == self._training
            and self._layout_flags in (None, layout_flags(compiled.plan))
            and compiled.tensors == self._describe(set(compiled.tensors))
        ]
        found = max(fitting, key=lambda compiled: compiled.has(wanted), default=None)
        if found is not None:
            self._cache[:] = [found, *(compiled for compiled in self._cache if compiled is not found)]
        return found

    def _compile(self, entries: Entries, *more_flags: str) -> Compiled:
        entries, flags = {"train": entries["train"], **entries}, list(dict.fromkeys([*self._flags, *more_flags]))
        artifact = Artifact(self._compiler.compile(entries, *flags))
        tensors = self._describe({name for entry in entries.values() for name in entry.graph.names.values()})
        number = max((compiled.number for compiled in self._cache), default=0) + 1
        compiled = Compiled(
            entries, frozenset(flags), self._training, tensors, number, artifact, parse_plan(artifact.plan)
        )
        self._cache[:], self._flags = [compiled, *self._cache[: _MOST_ARTIFACTS - 1]], flags
        return compiled

    def draw_page(self) -> bytes:
        """Of the loaded artifact, which does not keep its bytes."""
        return self._compiler.compile(self.loaded.entries, *sorted(self.loaded.flags), "--emit=html")

    def select(self, kind: str, load: Callable[[Compiled], None]) -> Version:
        """The version for Python's present state, with its graphs loaded. A new one for evaluation has none yet."""
        version = self.versions.select(kind)
        self.versions.recapture(version)
        if version is self._present.get(kind):
            if self._streaks:
                self._streaks.pop(kind, None)
        elif version.entries:
            self._streaks.pop(kind, None)
            self.require(version, load)
        elif kind == "train":
            self.extend(version, None, load)
        return version

    def extend(self, version: Version, variants: Sequence[Variant] | None, load: Callable[[Compiled], None]) -> None:
        self.versions.extend(version, variants, lambda entries: self._provide(version, entries, load))
        self._tensors.release(self.versions.captured_names() | self.loaded.tensors.keys())

    def require(self, version: Version, load: Callable[[Compiled], None], *flags: str) -> None:
        self._provide(version, version.entries, load, *flags)

    def _provide(self, version: Version, entries: Entries, load: Callable[[Compiled], None], *flags: str) -> None:
        if not (self.loaded.has(entries) and self.loaded.flags.issuperset(flags)):
            self._loadable.add(self.loaded.entries["train"].graph)
            others = self._companions(version.kind, entries)
            compiled = self._find(entries, others, *flags)
            number = None if compiled is None else compiled.number
            if len(set(self._ranks.gather("a change of mode or of other Python state", number))) > 1:
                raise Error("the ranks' losses read different Python state: make each change on every rank")
            if compiled is None:
                if not version.entries and version.causes:
                    self._count_compile(version.kind, version.causes[0])
                if (others | entries)["train"] != self.loaded.entries["train"]:
                    flags += tuple(self._compiler.flags_that_keep(self.loaded.plan))
                compiled = self._compile(others | entries, *flags)
            self._present = {}
            load(compiled)
        self._present[version.kind] = version

    def _companions(self, kind: str, entries: Entries) -> Entries:
        """The latest graphs of the other kind, so that a loop that steps and evaluates keeps one artifact."""
        other = self.versions.latest("eval" if kind == "train" else "train")
        return other.entries if other and other.metrics() == next(iter(entries.values())).graph.metrics else {}

    def _count_compile(self, kind: str, cause: str) -> None:
        previous, count = self._streaks.get(kind, (cause, 0))
        count = count if previous == cause else 0
        if count == _MOST_COMPILES_IN_A_ROW:
            raise CompileError(
                f"{cause} has made the step compile again {count} times in a row, as the loss uses it in a way that "
                "cannot vary at run time. Change it less often, or compute with it as a tensor of the batch"
            )
        self._streaks[kind] = cause, count + 1
