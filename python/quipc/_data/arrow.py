"""Reads Parquet and Arrow, and gives back the objects that were stored.

These formats give an object every key that any object in its column has, and fill in nulls.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.ipc
import pyarrow.parquet
from pyarrow import types

from quipc._data.fields import FIELDS, MOST_ROW_CHARACTERS, TOO_DEEP, TOO_LONG, Columns, Row
from quipc._errors import InputError

_ROWS_AT_ONCE = 64
_BUFFER_BYTES = 1 << 20
_NULLS_LEFT_OUT = "null arguments left out, as the table fills in missing ones with null"


def read_parquet(path: Path, columns: Columns) -> Iterator[Row]:
    with pyarrow.parquet.ParquetFile(path, buffer_size=_BUFFER_BYTES) as file:
        names = file.schema_arrow.names
        yield from read_batches(str(path), names, lambda used: file.iter_batches(_ROWS_AT_ONCE, columns=used), columns)


def read_ipc(path: Path, columns: Columns) -> Iterator[Row]:
    """`datasets` writes Arrow's stream format, and pandas its file format."""
    with pyarrow.memory_map(str(path)) as file:
        is_stream = file.read_at(6, 0) != b"ARROW1"
        reader = (pyarrow.ipc.open_stream if is_stream else pyarrow.ipc.open_file)(file)
        batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
        yield from read_batches(str(path), reader.schema.names, lambda _: batches, columns)


def read_batches(
    source: str, names: list[str], batches: Callable[[list[str]], Iterable[Any]], columns: Columns
) -> Iterator[Row]:
    """`batches` takes the columns that are needed."""
    if not columns.layouts(map(columns.field, names)):
        raise InputError(f"{source}: it needs the columns {columns.wanted}, but it has {', '.join(names)}")
    used = [name for name in names if columns.field(name) in FIELDS]
    # Their names appear in the summary.
    unused = dict.fromkeys((name for name in names if name not in used), "")
    number = 0
    for batch in batches(used):
        kinds = {columns.field(name): batch.schema.field(name).type for name in used}
        for start in range(0, batch.num_rows, _ROWS_AT_ONCE):
            part = batch.slice(start, _ROWS_AT_ONCE).select(used)
            if part.nbytes > MOST_ROW_CHARACTERS:
                for index in range(part.num_rows):
                    if part.slice(index, 1).nbytes > MOST_ROW_CHARACTERS:
                        raise InputError(f"{source}, row {number + index + 1}: {TOO_LONG}")
            for fields in part.to_pylist():
                number += 1
                row = columns.make_row(f"{source}, row {number}", (fields | unused).items())
                _Restorer(row).restore_fields(kinds)
                yield row


def _is_list(kind: Any) -> bool:
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def _allows_null(schema: Any) -> bool:
    """Of a parameter in JSON Schema."""
    if not isinstance(schema, dict):
        return False
    kinds = schema.get("type") if isinstance(schema.get("type"), list) else [schema.get("type")]
    return "null" in (kinds or ()) or bool(schema.get("nullable")) or any(map(_allows_null, schema.get("anyOf") or ()))


class _Restorer:
    def __init__(self, row: Row) -> None:
        self._row = row

    def restore_fields(self, kinds: dict[Any, Any]) -> None:
        fields = self._row.fields
        # The tools tell which of a call's nulls were meant.
        for name in sorted(fields.keys() & kinds.keys(), key=lambda name: name not in ("tools", "functions")):
            fields[name] = self._restore(fields[name], kinds[name])
            self._row.check_depth(fields[name])

    def _restore(self, value: Any, kind: Any) -> Any:
        if value is None:
            return None
        if getattr(kind, "extension_name", None) == "arrow.json":
            try:
                return json.loads(value)
            except (ValueError, RecursionError) as error:
                self._row.reject(TOO_DEEP if isinstance(error, RecursionError) else f"it is not valid JSON: {error}")
        if _is_list(kind) and not types.is_primitive(kind.value_type):
            return [self._restore(item, kind.value_type) for item in value]
        if types.is_map(kind):
            return {key: self._restore(item, kind.item_type) for key, item in value}
        if not types.is_struct(kind):
            return value
        # A column that is null throughout was not filled in.
        restored = {
            field.name: self._restore(value[field.name], field.type)
            for field in kind
            if value[field.name] is not None or field.name == "content" or types.is_null(field.type)
        }
        if "name" in restored and "arguments" in restored and types.is_struct(kind.field("arguments").type):
            restored["arguments"] = self._with_meant_nulls(restored, kind.field("arguments").type)
        return restored

    def _parameters_of(self, function: str) -> dict[str, Any] | None:
        for tool in self._row.structure("tools") or self._row.structure("functions"):
            tool = tool.get("function", tool) if isinstance(tool, dict) else None
            if isinstance(tool, dict) and tool.get("name") == function and isinstance(tool.get("parameters"), dict):
                return dict(tool["parameters"])
        return None

    def _with_meant_nulls(self, call: dict[str, Any], kind: Any) -> dict[str, Any]:
        given = {key: value for key, value in call["arguments"].items() if value is not None}
        nulls = [field for field in kind if field.name not in given]
        parameters = self._parameters_of(call["name"]) if nulls else None
        declared = (parameters or {}).get("properties") or {}
        is_filled_in = any(not types.is_null(field.type) for field in nulls)
        for field in nulls:
            name, is_null_throughout = field.name, types.is_null(field.type)
            is_declared = declared.get(name) is not None
            is_allowed = name in ((parameters or {}).get("required") or ()) or _allows_null(declared.get(name))
            if is_allowed or (is_null_throughout and (is_declared or not is_filled_in)):
                given[name] = None
            elif is_null_throughout and parameters is None:
                self._row.reject(
                    f"the table does not tell whether {call['name']} is called with {name} as null or without it. "
                    "Store the arguments as JSON text"
                )
            elif is_declared or parameters is None:
                self._row.notes[_NULLS_LEFT_OUT] += 1
        return {field.name: given[field.name] for field in kind if field.name in given}
