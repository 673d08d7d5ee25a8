"""Writes the archives that `quipc compile` reads."""

import contextlib
import dataclasses
import json
import os
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from quipc._errors import CompileError, Error
from quipc._state.number_input import with_number_input
from quipc._state.numbers import INPUT_NAME
from quipc._support import private
from quipc._tracing.batch import Extent, Variant
from quipc._tracing.trace import MODULE_PREFIX, Objective, Returned, Trace
from quipc._tracing.written_inputs import WrittenInputs

_MAIN_PATH = "models/model.json"
_MANIFEST_PATH = "extra/quipc.json"


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    """A trace in PyTorch's JSON, and what is known of it. Unlike the trace it keeps no tensor alive."""

    text: bytes
    extent: Extent
    names: dict[str, str]
    metrics: tuple[str, ...]
    returned: Returned
    read_tensors: set[str]
    narrow_dtypes: frozenset[torch.dtype]
    numbers: str | None
    outsiders: frozenset[str]
    written_inputs: WrittenInputs | None


class Entry(NamedTuple):
    graph: Graph
    variant: Variant


# By their names in the manifest: "train", "eval", "train:VARIANT" and "eval:VARIANT". The first is "train".
Entries = dict[str, Entry]


def serialize_graph(trace: Trace, objective: Objective, extent: Extent) -> Graph:
    try:
        text = private.serialize_program(trace.program)
    except private.SerializeError as error:
        raise CompileError(f"the exported loss cannot be serialized: {error}") from error
    read, narrow = trace.read_tensors(), trace.narrow_dtypes()
    return Graph(
        text,
        extent,
        trace.names,
        trace.metrics,
        trace.returned,
        read,
        narrow,
        trace.numbers,
        trace.outsiders,
        trace.written_inputs,
    )


def _paths(entries: Entries, unsplit: Entries) -> dict[Graph, str]:
    paths = {entries["train"].graph: _MAIN_PATH}
    for prefix, named in (("quipc", entries), ("quipc_unsplit", unsplit)):
        for name, entry in named.items():
            paths.setdefault(entry.graph, f"extra/{prefix}_{name.replace(':', '_')}.json")
    return paths


def _describe_graphs(entries: Entries, paths: dict[Graph, str], objective: Objective) -> dict[str, Any]:
    def describe(name: str) -> dict[str, Any]:
        if name in entries["train"].graph.outsiders:
            return {"name": name, "trainable": True, "outside": True}
        described = {"name": name, "trainable": name in objective.tensors.trainable}
        # What is not the model's may differ from rank to rank.
        is_own = name in objective.tensors.by_name and name not in objective.tensors.captured
        return described if is_own or objective.layout.ranks == 1 else described | {"stays_whole": True}

    described = {}
    for name, (graph, variant) in entries.items():
        fields = {
            "path": paths[graph],
            "tensors": {key: describe(own) for key, own in graph.names.items()},
            "micro_batches": variant.micro_batches,
            "continues": variant.continues,
        }
        if graph.returned.tensors:
            fields["results"] = graph.returned.tensors
        if variant.split_rows is not None:  # a batch of scalars counts as one row
            fields["unsplit_rows"] = [variant.extent.rows or 1, variant.split_rows or 1]
        described[name] = fields
    return described


def _number_inputs(entries: Entries) -> list[str]:
    return [INPUT_NAME] if any(entry.graph.numbers for entry in entries.values()) else []


def _manifest(objective: Objective, entries: Entries, unsplit: Entries, optimizer: dict[str, Any] | None) -> str:
    paths = _paths(entries, unsplit)
    optional = {
        "unsplit_graphs": _describe_graphs(unsplit, paths, objective),
        "metrics": entries["train"].graph.metrics,
        "optimizer": optimizer,
    }
    manifest = {
        "version": 2,
        "precision": objective.precision,
        "micro_batches": objective.layout.micro_batches,
        "ranks": objective.layout.ranks,
        "inputs": objective.layout.names + _number_inputs(entries),
        "shared_inputs": objective.layout.shared_names + _number_inputs(entries),
        "module_prefix": MODULE_PREFIX,
        "graphs": _describe_graphs(entries, paths, objective),
        **{key: value for key, value in optional.items() if value},
    }
    return json.dumps(manifest)


def _write_graphs(
    path: Path, objective: Objective, entries: Entries, unsplit: Entries, optimizer: dict[str, Any] | None
) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for graph, inner_path in _paths(entries, unsplit).items():
            text = with_number_input(graph.text, graph.numbers) if _number_inputs(entries) else graph.text
            archive.writestr(f"{path.stem}/{inner_path}", text)
        archive.writestr(f"{path.stem}/{_MANIFEST_PATH}", _manifest(objective, entries, unsplit, optimizer))


@contextlib.contextmanager
def temporary_archive(objective: Objective, entries: Entries, optimizer: dict[str, Any]) -> Iterator[Path]:
    """An archive without weights, in a folder of its own."""
    with tempfile.TemporaryDirectory(prefix="quipc-") as folder:
        path = Path(folder) / "model.pt2"
        _write_graphs(path, objective, entries, {}, optimizer)
        yield path


def _write_with_weights(
    path: Path, objective: Objective, train: Trace, entries: Entries, unsplit: Entries, optimizer: dict[str, Any] | None
) -> None:
    """An archive that `torch.export.load` opens too."""
    tensors, program = objective.tensors, train.program
    if tensors.is_spread:  # the trace holds stand-ins
        for table in (program.state_dict, program.constants):
            table.update({key: tensors.by_name[name] for key, name in train.names.items() if key in table})
    for name in {name for graph in _paths(entries, unsplit) for name in graph.names.values()} - {*train.names.values()}:
        program.constants[name] = tensors.by_name[name]
    extra_files = {
        Path(inner).name: graph.text.decode()
        for graph, inner in _paths(entries, unsplit).items()
        if inner != _MAIN_PATH
    }
    extra_files[Path(_MANIFEST_PATH).name] = _manifest(objective, entries, unsplit, optimizer)
    torch.export.save(program, path, extra_files=extra_files)


def write_archive(
    path: Path, objective: Objective, train: Trace, entries: Entries, unsplit: Entries, optimizer: dict[str, Any] | None
) -> None:
    """With the weights, if the model has them. Replaces `path` only once the new file is complete.

    `entries` are the graphs of one micro-batch. `unsplit` are those of the whole batch, where that is more.
    """
    if any(graph.returned.tensors for graph in _paths(entries, unsplit)):
        raise CompileError("only Python can read the tensors that loss_fn returns: export a loss without them")
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".quipc-") as folder:
            partial = Path(folder) / "model.pt2"
            if objective.tensors.first_on_meta:
                _write_graphs(partial, objective, entries, unsplit, optimizer)
            else:
                _write_with_weights(partial, objective, train, entries, unsplit, optimizer)
            with partial.open("rb") as file:
                os.fsync(file.fileno())
            partial.replace(path)
    except (OSError, RuntimeError) as error:
        raise Error(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from error
