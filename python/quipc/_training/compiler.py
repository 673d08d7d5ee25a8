"""Exports a step's graphs and runs the compiler on them, alike on all ranks."""

import contextlib
import dataclasses
import json
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from quipc._devices.cards import is_present
from quipc._devices.ranks import Ranks, digest
from quipc._engine.compiler import run_compiler
from quipc._errors import CompileError, warn
from quipc._plan import Plan
from quipc._support import progress
from quipc._support.garbage import without_garbage_collection
from quipc._tracing.archive import Entries, Entry, Graph, serialize_graph, temporary_archive
from quipc._tracing.batch import BatchLayout, Variant
from quipc._tracing.lengths import Dimension, Lengths
from quipc._tracing.modes import TrainingModes
from quipc._tracing.trace import Objective, trace
from quipc._training.budget import host_flags
from quipc._training.templates import Templates

Result = TypeVar("Result")

# In a graph, these depend on the rank's GPU and on where its files lie.
_LOCAL_KEYS = {"metadata", "device", "as_device", "module_call_graph", "torch_version"}


@dataclasses.dataclass(frozen=True)
class Settings:
    """The options of `compile` that do not shape the exported graphs."""

    devices: list[torch.device]
    flags: list[str]
    # None is a device's default.
    budgets: list[int | None]
    # None follows torch.manual_seed.
    seed: int | None
    # What a default budget leaves to others.
    reserved_bytes: int = 0
    host_budget: int | None = None


def _export(
    objective: Objective,
    modes: TrainingModes | None,
    variant: Variant,
    metrics: tuple[str, ...] | None,
    templates: Templates,
    symbolic: Sequence[Dimension],
) -> Graph:
    extent = variant.extent
    if symbolic:
        # The static trace below says what is wrong, if anything is.
        with contextlib.suppress(CompileError):
            traced = trace(objective, modes, extent, metrics, symbolic=symbolic)
            return templates.add(traced, objective, extent, symbolic)
    try:
        graph = serialize_graph(trace(objective, modes, extent, metrics), objective, extent)
    except CompileError as error:
        if variant.split_rows is None or not isinstance(error.__cause__, RuntimeError):
            raise
        raise CompileError(
            f'{error}\nFor accumulate="mean" the loss is traced on the whole batch of all micro-batches and '
            'ranks. If it takes only one part\'s rows, pass accumulate="average"'
        ) from error
    if symbolic:
        templates.give_up()
    return graph


def add_graphs(
    entries: Entries,
    objective: Objective,
    modes: TrainingModes | None,
    variants: Sequence[Variant],
    templates: Templates | None = None,
) -> Entries:
    """Adds the variants' training graphs, or for `modes` of None their evaluation graphs."""
    kind, entries, templates = "eval" if modes is None else "train", dict(entries), templates or Templates()
    known = {entry.graph.extent: entry.graph for name, entry in entries.items() if name.startswith(kind)}
    is_known = all(variant.extent in known for variant in variants)
    for variant in variants if is_known else progress.counted("export", variants):
        graph = known.get(variant.extent) or templates.instantiate(variant.extent, objective)
        if graph is None:
            metrics = entries["train"].graph.metrics if entries else None
            missing = [own.extent for own in variants if own.extent not in known]
            symbolic = templates.choose_symbols(objective.layout, missing, known)
            with without_garbage_collection():
                graph = _export(objective, modes, variant, metrics, templates, symbolic)
        entries[variant.of(kind)], known[variant.extent] = Entry(graph, variant), graph
    return entries


def first_that_traces(layout: BatchLayout, action: Callable[[], Result]) -> Result:
    """Runs an action that traces the declared variants, with one reading of the example after another."""
    # The last joining of the likeliest lengths assumes the least.
    errors: dict[Lengths, CompileError] = {}
    while True:
        try:
            result = action()
        except CompileError as error:
            errors[layout.lengths] = error
            if layout.try_next_reading():
                continue
        else:
            layout.keep_reading()
            return result
        raise next(iter(errors.values()))


def read_tensors(entries: Entries) -> set[str]:
    return set().union(*(entry.graph.read_tensors for entry in entries.values()))


def layout_flags(plan: Plan) -> list[str]:
    return [f"--state-layout={','.join(plan.state_layouts)}", f"--sharding={plan.sharding}"]


def _digest_graph(graph: Graph) -> str:
    return digest(
        json.loads(graph.text, object_hook=lambda fields: {k: fields[k] for k in fields if k not in _LOCAL_KEYS})
    )


class Compiler:
    def __init__(self, objective: Objective, optimizer: dict[str, Any], settings: Settings, ranks: Ranks) -> None:
        self._objective, self._optimizer, self._settings, self._ranks = objective, optimizer, settings, ranks
        self._budget_flags: list[str] = []
        self._warnings: set[str] = set()
        self._digests: weakref.WeakKeyDictionary[Graph, str] = weakref.WeakKeyDictionary()
        if ranks.count > 1:
            ranks.require_equal(self._describe())

    def _describe(self) -> dict[str, Any]:
        tensors, layout, settings = self._objective.tensors, self._objective.layout, self._settings
        return {
            "their options": " ".join(settings.flags),
            "memory_budget": settings.budgets,
            "host_budget": settings.host_budget,
            "micro_batches": layout.micro_batches,
            "buckets": str(layout.foresight or layout.buckets),
            **layout.describe(),
            **{
                name: f"{'trainable' if name in tensors.trainable else 'frozen'} {tensor.dtype} {list(tensor.shape)}"
                for name, tensor in tensors.by_name.items()
            },
            "the optimizer": self._optimizer["kind"],
            **{
                f"{key} of the optimizer's group {index}": value
                for index, group in enumerate(self._optimizer["groups"])
                for key, value in group.items()
            },
        }

    def set_budgets(self, defaults: Sequence[int]) -> None:
        """Once, as later the trainer itself holds the memory."""
        given, reserved = self._settings.budgets, self._settings.reserved_bytes
        budgets = [budget or max(default - reserved, 1) for budget, default in zip(given, defaults, strict=True)]
        self._budget_flags = [f"--memory-budget={','.join(map(str, budgets))}"]
        if all(given):
            self._budget_flags.append("--keep-decoded")
        devices, host = self._settings.devices, self._settings.host_budget
        if all(map(is_present, devices)):
            may_measure = "--deterministic=true" not in self._settings.flags
            self._budget_flags += host_flags(host, devices, self._ranks, may_measure=may_measure)
        elif host is not None:
            self._budget_flags.append(f"--host-budget={host}")

    def keep_layout(self, plan: Plan) -> None:
        """Later programs have to find the state where this plan has put it."""
        self._budget_flags += layout_flags(plan)

    def flags_that_keep(self, plan: Plan) -> list[str]:
        """For another training graph, whose costs could move a cut and with it the state."""
        uses = Counter(module for stage in plan.stages for module in stage.modules)
        pins = [
            f"--placement={path}={stage.device}" for stage in plan.stages for path in stage.modules if uses[path] == 1
        ]
        return [pin for pin in pins if pin not in self._settings.flags] if len(plan.devices) > 1 else []

    def warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            warn(message)

    def compile(self, entries: Entries, *flags: str) -> bytes:
        if self._ranks.count > 1:
            for graph in {entry.graph for entry in entries.values()} - set(self._digests):
                self._digests[graph] = _digest_graph(graph)
            self._ranks.require_equal(
                {f"the digest of the {name} graph": self._digests[entry.graph] for name, entry in entries.items()}
            )
        with progress.during("compile"), temporary_archive(self._objective, entries, self._optimizer) as archive:
            output, warnings = run_compiler(archive, [*self._settings.flags, *self._budget_flags, *flags])
        for message in warnings:
            self.warn_once(message)
        self._ranks.gather("compile")  # no rank goes on to wait for one whose compiler failed
        return output
