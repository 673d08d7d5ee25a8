"""Writes the archives that `quipc compile` reads."""

import contextlib
import dataclasses
import json
import os
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch._export.serde import schema, serialize

from quipc._errors import CompileError, Error
from quipc._trace import MODULE_PREFIX, Objective, Trace

_GRAPH_PATHS = {"train": "models/model.json", "eval": "extra/quipc_eval.json"}
_MANIFEST_PATH = "extra/quipc.json"


@dataclasses.dataclass(frozen=True)
class Graph:
    """A trace in PyTorch's JSON, without any tensor's values."""

    text: bytes
    names: dict[str, str]


def serialize_graph(trace: Trace) -> Graph:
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
    return Graph(serialize._to_json_bytes(exported), trace.names)


def _manifest(objective: Objective, names: dict[str, dict[str, str]]) -> dict[str, Any]:
    trainable = objective.tensors.trainable
    return {
        "version": 1,
        "precision": objective.precision,
        "micro_batches": objective.layout.micro_batches,
        "inputs": objective.layout.names,
        "module_prefix": MODULE_PREFIX,
        "graphs": {
            kind: {
                "path": _GRAPH_PATHS[kind],
                "tensors": {key: {"name": name, "trainable": name in trainable} for key, name in table.items()},
            }
            for kind, table in names.items()
        },
    }


def _write_graphs(path: Path, objective: Objective, graphs: dict[str, Graph], **fields: Any) -> None:
    manifest = _manifest(objective, {kind: graph.names for kind, graph in graphs.items()})
    with zipfile.ZipFile(path, "w") as archive:
        for kind, graph in graphs.items():
            archive.writestr(f"{path.stem}/{_GRAPH_PATHS[kind]}", graph.text)
        archive.writestr(f"{path.stem}/{_MANIFEST_PATH}", json.dumps({**manifest, **fields}))


@contextlib.contextmanager
def temporary_archive(objective: Objective, graphs: dict[str, Graph], optimizer: dict[str, Any]) -> Iterator[Path]:
    """An archive without weights, in a folder of its own."""
    with tempfile.TemporaryDirectory(prefix="quipc-") as folder:
        path = Path(folder) / "model.pt2"
        _write_graphs(path, objective, graphs, optimizer=optimizer)
        yield path


def _write_with_weights(path: Path, objective: Objective, train: Trace, evaluation: Trace) -> None:
    """An archive that `torch.export.load` opens too."""
    for name in set(evaluation.names.values()) - set(train.names.values()):
        train.program.constants[name] = objective.tensors.by_name[name]
    manifest = _manifest(objective, {"train": train.names, "eval": evaluation.names})
    extra_files = {
        Path(_MANIFEST_PATH).name: json.dumps(manifest),
        Path(_GRAPH_PATHS["eval"]).name: serialize_graph(evaluation).text.decode(),
    }
    torch.export.save(train.program, path, extra_files=extra_files)


def write_archive(path: Path, objective: Objective, train: Trace, evaluation: Trace) -> None:
    """With the weights, if the model has them. Replaces `path` only once the new file is complete."""
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".quipc-") as folder:
            partial = Path(folder) / "model.pt2"
            if objective.tensors.first_on_meta:
                _write_graphs(
                    partial, objective, {"train": serialize_graph(train), "eval": serialize_graph(evaluation)}
                )
            else:
                _write_with_weights(partial, objective, train, evaluation)
            with partial.open("rb") as file:
                os.fsync(file.fileno())
            partial.replace(path)
    except (OSError, RuntimeError) as error:
        raise Error(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from error
