"""Keeps the loss's graphs for each state of Python that it was traced in, and finds those for the present one."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence

import torch

from quipc._errors import CompileError
from quipc._state.assumptions import Assumptions, Site
from quipc._support.garbage import without_garbage_collection
from quipc._tracing.archive import Entries, Graph
from quipc._tracing.batch import Variant
from quipc._tracing.lengths import Foresight
from quipc._tracing.modes import training_modes
from quipc._tracing.trace import Objective
from quipc._training.compiler import add_graphs, first_that_traces
from quipc._training.templates import Templates

# Of each kind. The one that was used longest ago goes first.
_MOST_VERSIONS = 16


@dataclasses.dataclass(eq=False)
class Version:
    # "train" or "eval".
    kind: str
    assumptions: Assumptions
    # What had changed when it was made.
    causes: list[str]
    entries: Entries = dataclasses.field(default_factory=dict)
    # Whether any of its graphs writes into the batch.
    writes_inputs: bool = False
    templates: Templates = dataclasses.field(default_factory=Templates)

    def metrics(self) -> tuple[str, ...]:
        return next(iter(self.entries.values())).graph.metrics


class Versions:
    def __init__(self, objective: Objective, known_graphs: Callable[[], Iterable[Graph]]) -> None:
        """A new graph that equals one of the `known_graphs` gives way to that, which has been compiled."""
        self._objective, self._tensors, self._known_graphs = objective, objective.tensors, known_graphs
        # The latest comes first.
        self._versions: dict[str, list[Version]] = {"train": [], "eval": []}
        # Those of a version whose artifact may yet turn out to need a new start.
        self._newest_sites: list[Site] = []
        # The tensors outside the model, as the trainer was last told of them.
        self._captured: dict[str, torch.Tensor] | None = None

    def latest(self, kind: str) -> Version | None:
        return next(iter(self._versions[kind]), None)

    def accept_changes(self) -> None:
        for version in self._versions["train"]:
            version.assumptions.accept_changes()

    def select(self, kind: str) -> Version:
        """The version for the present state. A new one has no graphs yet."""
        versions = self._versions[kind]
        for position, version in enumerate(versions):
            if version.assumptions.hold() and (kind == "train" or self.fit_together(version)):
                if position:
                    versions.insert(0, versions.pop(position))
                return version
        return self._new_version(kind)

    def varying_sites(self) -> list[Site]:
        versions = itertools.chain(*self._versions.values())
        found = [site for version in versions for site in version.assumptions.compare().variable_sites.values()]
        return [*found, *self._newest_sites]

    def captured_names(self) -> set[str]:
        return {name for version in itertools.chain(*self._versions.values()) for name in version.assumptions.captured}

    def fit_together(self, evaluation: Version) -> bool:
        """Whether it can be compiled with the latest training graphs."""
        return evaluation.metrics() == self._versions["train"][0].metrics()

    def _new_version(self, kind: str) -> Version:
        sites: list[Site] = []
        causes: list[str] = []
        for version in itertools.chain(*self._versions.values()):
            comparison = version.assumptions.compare()
            sites += comparison.variable_sites.values()
            # Beside other differences a number is likelier to be part of a new structure than to vary.
            if version.kind == kind and not comparison.differences:
                sites += comparison.changed_numbers
            if version is self.latest(kind):
                numbers = comparison.changed_numbers or comparison.variable_sites.values()
                causes = comparison.differences or [site.name for site in numbers]
        self._newest_sites = sites
        return Version(kind, Assumptions(sites), causes)

    def recapture(self, version: Version) -> None:
        """Gives the names in its graphs the tensors that the loss now reads."""
        if (captured := version.assumptions.captured) is not self._captured:
            for name, tensor in captured.items():
                self._tensors.recapture(name, tensor)
            self._captured = captured

    def recapture_untraced(self) -> None:
        """The same for the latest versions, even if other state has changed. A checkpoint needs no new graph."""
        for version in filter(None, map(self.latest, ("eval", "train"))):
            if captured := version.assumptions.captured:
                moved, self._captured = version.assumptions.compare().moved, None
                for name, tensor in captured.items():
                    self._tensors.recapture(name, moved.get(id(tensor), tensor))

    @without_garbage_collection()
    def extend(self, version: Version, variants: Sequence[Variant] | None, use: Callable[[Entries], None]) -> None:
        """Traces the variants, or else the declared ones. Keeps their graphs once `use` has taken all the version's."""
        layout = self._objective.layout

        def trace() -> Entries:
            if variants is not None:
                return self._trace(version, variants)
            version.templates = Templates()
            return self._trace(version, layout.declared_variants())

        try:
            entries = first_that_traces(layout, trace)
            use(entries)
        except CompileError:
            if version.entries or not version.assumptions.sites:
                raise
            version.assumptions, version.templates = Assumptions(), Templates()  # the loss may need real numbers
            entries = trace()
            use(entries)
        self._keep(version, entries)

    def add_evaluation(self, training: Version, entries: Entries, foresight: Foresight) -> Entries:
        """Traces the foreseen evaluation of a version that has yet to be kept with these `entries`."""
        variants = self._objective.layout.foreseen_variants(foresight.evaluation)
        if not variants:
            return {}
        if foresight.evaluates_as_it_trains:
            version = Version("eval", training.assumptions, [], templates=training.templates)
            known = {entry.variant.of("eval"): entry for entry in entries.values()}
        else:
            version, known = Version("eval", Assumptions(), []), {}
        self._keep(version, self._trace(version, variants, entries | known))
        return version.entries

    def _keep(self, version: Version, entries: Entries) -> None:
        versions = self._versions[version.kind]
        if not version.entries:
            versions[:] = [version, *versions[: _MOST_VERSIONS - 1]]
        version.entries = entries
        version.writes_inputs = any(entry.graph.written_inputs for entry in entries.values())

    def _trace(self, version: Version, variants: Sequence[Variant], training: Entries | None = None) -> Entries:
        objective, entries = dataclasses.replace(self._objective, assumptions=version.assumptions), version.entries
        if version.kind == "train":
            traced = add_graphs(entries, objective, training_modes(self._tensors.model), variants, version.templates)
        else:
            training = training or self._versions["train"][0].entries
            traced = add_graphs(training | entries, objective, None, variants, version.templates)
        captured, graphs = dict(version.assumptions.captured), {entry.graph: entry.graph for entry in entries.values()}
        entries = dict(entries)
        for name in (variant.of(version.kind) for variant in variants):
            graph = traced[name].graph
            if graph not in graphs:
                graphs[graph] = self._intern(graph, captured)
            entries[name] = traced[name]._replace(graph=graphs[graph])
        version.assumptions.capture(captured)
        self.recapture(version)
        return entries

    def _intern(self, graph: Graph, captured: dict[str, torch.Tensor]) -> Graph:
        """Adds the tensors outside the model to `captured`, under the names that the resulting graph has for them."""
        by_name, outside = self._tensors.by_name, self._tensors.captured
        tensors = {key: by_name[name] for key, name in graph.names.items() if name in outside}

        def roles(graph: Graph) -> dict[str, str | bool]:
            """The model's tensors by name, and of the others whether they get a gradient."""
            return {key: name in graph.outsiders if key in tensors else name for key, name in graph.names.items()}

        def is_free(name: str, tensor: torch.Tensor) -> bool:
            is_alike = name not in by_name or (name in outside and _is_alike(by_name[name], tensor))
            return is_alike and captured.get(name, tensor) is tensor

        def fits(known: Graph) -> bool:
            if (known.text, known.metrics, roles(known)) != (graph.text, graph.metrics, roles(graph)):
                return False
            if (known.written_inputs, known.returned) != (graph.written_inputs, graph.returned):
                return False
            renamed = {known.names[key]: tensor for key, tensor in tensors.items()}
            is_consistent = all(renamed[known.names[key]] is tensor for key, tensor in tensors.items())
            return is_consistent and all(itertools.starmap(is_free, renamed.items()))

        chosen = next(filter(fits, self._known_graphs()), graph)
        captured.update({chosen.names[key]: tensor for key, tensor in tensors.items()})
        return chosen


def _is_alike(first: torch.Tensor, second: torch.Tensor) -> bool:
    return (first.shape, first.dtype) == (second.shape, second.dtype)
