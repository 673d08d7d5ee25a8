"""Exports a step's graphs and runs the compiler on them, alike on all ranks."""

import dataclasses
import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from quipc._devices.ranks import Ranks, digest
from quipc._engine.compiler import run_compiler
from quipc._errors import CompileError, warn
from quipc._plan import Plan
from quipc._support import progress
from quipc._tracing.archive import Entries, Entry, Graph, serialize_graph, temporary_archive
from quipc._tracing.batch import Variant
from quipc._tracing.modes import TrainingModes
from quipc._tracing.trace import Objective, Trace, trace, without_garbage_collection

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


def _trace_variant(
    objective: Objective, modes: TrainingModes | None, variant: Variant, metrics: tuple[str, ...] | None
) -> Trace:
    while True:
        try:
            traced = trace(objective, modes, variant.extent, metrics)
        except CompileError as error:
            if objective.layout.try_next_joining():
                continue
            if variant.split_rows is None or not isinstance(error.__cause__, RuntimeError):
                raise
            raise CompileError(
                f'{error}\nFor accumulate="mean" the loss is traced on the whole batch of all micro-batches and '
                'ranks. If it takes only one part\'s rows, pass accumulate="average"'
            ) from error
        objective.layout.keep_joining()
        return traced


def add_graphs(
    entries: Entries, objective: Objective, modes: TrainingModes | None, variants: Sequence[Variant]
) -> Entries:
    """Adds the variants' training graphs, or for `modes` of None their evaluation graphs."""
    kind, entries = "eval" if modes is None else "train", dict(entries)
    for variant in progress.counted("export", variants):
        known = (entry.graph for name, entry in entries.items() if name.startswith(kind))
        graph = next((graph for graph in known if graph.extent == variant.extent), None)
        if graph is None:
            metrics = entries["train"].graph.metrics if entries else None
            with without_garbage_collection():
                graph = serialize_graph(_trace_variant(objective, modes, variant, metrics), objective, variant.extent)
        entries[variant.of(kind)] = Entry(graph, variant)
    return entries


def read_tensors(entries: Entries) -> set[str]:
    return set().union(*(entry.graph.read_tensors for entry in entries.values()))


def _digest_graph(graph: Graph) -> str:
    return digest(
        json.loads(graph.text, object_hook=lambda fields: {k: fields[k] for k in fields if k not in _LOCAL_KEYS})
    )


class Compiler:
    def __init__(self, objective: Objective, optimizer: dict[str, Any], settings: Settings, ranks: Ranks) -> None:
        self._objective, self._optimizer, self._settings, self._ranks = objective, optimizer, settings, ranks
        self._budget_flags: list[str] = []
        self._warnings: set[str] = set()
        if ranks.count > 1:
            ranks.require_equal(self._describe())

    def _describe(self) -> dict[str, Any]:
        tensors, layout, settings = self._objective.tensors, self._objective.layout, self._settings
        return {
            "their options": " ".join(settings.flags),
            "memory_budget": settings.budgets,
            "micro_batches": layout.micro_batches,
            "buckets": layout.buckets,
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
        given = self._settings.budgets
        budgets = [budget or default for budget, default in zip(given, defaults, strict=True)]
        self._budget_flags = [f"--memory-budget={','.join(map(str, budgets))}"]
        if all(given):
            self._budget_flags.append("--keep-decoded")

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
            graphs = {f"the digest of the {name} graph": _digest_graph(entry.graph) for name, entry in entries.items()}
            self._ranks.require_equal(graphs)
        with progress.during("compile"), temporary_archive(self._objective, entries, self._optimizer) as archive:
            output, warnings = run_compiler(archive, [*self._settings.flags, *self._budget_flags, *flags])
        for message in warnings:
            self.warn_once(message)
        self._ranks.gather("compile")  # no rank goes on to wait for one whose compiler failed
        return output
