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
from torch._export.serde import schema, serialize

from quipc._batch import Extent
from quipc._errors import CompileError, Error
from quipc._padding import find_fills
from quipc._trace import MODULE_PREFIX, Objective, Trace

_MAIN_PATH = "models/model.json"
_MANIFEST_PATH = "extra/quipc.json"


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    """A trace in PyTorch's JSON, and what is known of it. Unlike the trace it keeps no tensor alive."""

    text: bytes
    extent: Extent
    names: dict[str, str]
    metrics: tuple[str, ...]
    read_tensors: set[str]
    narrow_dtypes: frozenset[torch.dtype]
    # What pads each input.
    fills: list[int]


class Entry(NamedTuple):
    graph: Graph
    micro_batches: int


# By their names in the manifest: "train", "eval", "train:VARIANT" and "eval:VARIANT". The first is "train".
Entries = dict[str, Entry]


def serialize_graph(trace: Trace, objective: Objective, extent: Extent) -> Graph:
    program = trace.program
    serializer = serialize.GraphModuleSerializer(program.graph_signature, program.module_call_graph)
    try:
        graph_module = serializer.serialize(program.graph_module)
    except serialize.SerializeError as error:
        raise CompileError(f"the exported loss cannot be serialized: {error}") from error
    major, minor = schema.SCHEMA_VERSION
    exported = schema.ExportedProgram(
        graph_module=graph_module,
        opset_version={"aten": torch._C._get_max_operator_version()},
        range_constraints=serialize.serialize_range_constraints(program.range_constraints),
        schema_version=schema.SchemaVersion(major=major, minor=minor),
        verifiers=[verifier.dialect for verifier in program.verifiers],
        torch_version=torch.__version__,
    )
    return Graph(
        serialize._to_json_bytes(exported),
        extent,
        trace.names,
        trace.metrics,
        trace.read_tensors(),
        trace.narrow_dtypes(),
        find_fills(program, objective.layout),
    )


def _paths(entries: Entries) -> dict[Graph, str]:
    paths = {entries["train"].graph: _MAIN_PATH}
    for name, entry in entries.items():
        paths.setdefault(entry.graph, f"extra/quipc_{name.replace(':', '_')}.json")
    return paths


def _manifest(objective: Objective, entries: Entries, optimizer: dict[str, Any] | None) -> str:
    trainable, paths = objective.tensors.trainable, _paths(entries)
    graphs = {
        name: {
            "path": paths[graph],
            "tensors": {key: {"name": own, "trainable": own in trainable} for key, own in graph.names.items()},
            **({"micro_batches": micro_batches} if ":" in name else {}),
        }
        for name, (graph, micro_batches) in entries.items()
    }
    optional = {"metrics": entries["train"].graph.metrics, "optimizer": optimizer}
    manifest = {
        "version": 1,
        "precision": objective.precision,
        "micro_batches": objective.layout.micro_batches,
        "inputs": objective.layout.names,
        "module_prefix": MODULE_PREFIX,
        "graphs": graphs,
        **{key: value for key, value in optional.items() if value},
    }
    return json.dumps(manifest)


def _write_graphs(path: Path, objective: Objective, entries: Entries, optimizer: dict[str, Any] | None) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for graph, inner_path in _paths(entries).items():
            archive.writestr(f"{path.stem}/{inner_path}", graph.text)
        archive.writestr(f"{path.stem}/{_MANIFEST_PATH}", _manifest(objective, entries, optimizer))


@contextlib.contextmanager
def temporary_archive(objective: Objective, entries: Entries, optimizer: dict[str, Any]) -> Iterator[Path]:
    """An archive without weights, in a folder of its own."""
    with tempfile.TemporaryDirectory(prefix="quipc-") as folder:
        path = Path(folder) / "model.pt2"
        _write_graphs(path, objective, entries, optimizer)
        yield path


def _write_with_weights(
    path: Path, objective: Objective, train: Trace, entries: Entries, optimizer: dict[str, Any] | None
) -> None:
    """An archive that `torch.export.load` opens too."""
    tensors, program = objective.tensors, train.program
    if tensors.is_spread:  # the trace holds stand-ins
        for table in (program.state_dict, program.constants):
            table.update({key: tensors.by_name[name] for key, name in train.names.items() if key in table})
    for name in {name for entry in entries.values() for name in entry.graph.names.values()} - {*train.names.values()}:
        program.constants[name] = tensors.by_name[name]
    extra_files = {
        Path(inner).name: graph.text.decode() for graph, inner in _paths(entries).items() if inner != _MAIN_PATH
    }
    extra_files[Path(_MANIFEST_PATH).name] = _manifest(objective, entries, optimizer)
    torch.export.save(program, path, extra_files=extra_files)


def write_archive(
    path: Path, objective: Objective, train: Trace, entries: Entries, optimizer: dict[str, Any] | None
) -> None:
    """With the weights, if the model has them. Replaces `path` only once the new file is complete."""
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".quipc-") as folder:
            partial = Path(folder) / "model.pt2"
            if objective.tensors.first_on_meta:
                _write_graphs(partial, objective, entries, optimizer)
            else:
                _write_with_weights(partial, objective, train, entries, optimizer)
            with partial.open("rb") as file:
                os.fsync(file.fileno())
            partial.replace(path)
    except (OSError, RuntimeError) as error:
        raise Error(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from error
