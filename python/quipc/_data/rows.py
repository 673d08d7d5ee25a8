"""Streams the rows of data files, each with the place that it came from."""

import functools
import io
import itertools
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from quipc._data import tables
from quipc._data.fields import MOST_ROW_CHARACTERS, TOO_DEEP, TOO_LONG, Columns, Passage, Row
from quipc._errors import InputError

_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_BLOCK_CHARACTERS = 1 << 20
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_BETWEEN_JSON_ROWS = re.compile(r"[\s,\ufeff]*")
# An error this close to the end of what has been read may be only a literal or an escape that was cut.
_LONGEST_JSON_TOKEN = 16
_WRAPPERS = ("data", "rows", "records", "items", "examples", "instances")


def _format(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in _COMPRESSIONS else path).suffix.lower()


def is_readable(path: Path) -> bool:
    return _format(path) in _READERS


def read_rows(path: Path, columns: Columns | None = None) -> Iterator[Row | Passage]:
    if not is_readable(path):
        raise InputError(f"{path}: its name must end in one of {', '.join(_READERS)}, which tells its format")
    columns = columns or Columns()
    columns.folder = path.parent
    try:
        yield from _READERS[_format(path)](path, columns)
    except FileNotFoundError as error:
        raise InputError(f"{path}: there is no such file") from error
    except (OSError, getattr(sys.modules.get("pyarrow"), "ArrowException", OSError)) as error:
        raise InputError(f"{path} cannot be read: {error}") from error


# pyarrow is slow to import, so only the files that need it do.


def _read_parquet(path: Path, columns: Columns) -> Iterator[Row]:
    from quipc._data.arrow import read_parquet

    return read_parquet(path, columns)


def _read_ipc(path: Path, columns: Columns) -> Iterator[Row]:
    from quipc._data.arrow import read_ipc

    return read_ipc(path, columns)


def _decompressed(file: io.BufferedReader, codec: str) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(file, codec)


def _pieces(path: Path, read: Callable[[io.TextIOWrapper], str]) -> Iterator[str]:
    """Bytes that are not UTF-8 pass the decoder, so that their line can be named."""
    codec, line = _COMPRESSIONS.get(path.suffix.lower()), 1
    with path.open("rb") as file:
        stream = _decompressed(file, codec) if codec else file
        with io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape") as text:
            while piece := read(text):
                if match := _NOT_TEXT.search(piece):
                    line += piece.count("\n", 0, match.start())
                    byte = ord(match[0]) & 0xFF
                    found = f"the byte {byte:#x}" if byte else "a NUL character, as in UTF-16"
                    raise InputError(f"{path}, line {line}: it is not UTF-8 text, as it has {found}. Save it as UTF-8")
                if len(piece) > MOST_ROW_CHARACTERS:
                    raise InputError(f"{path}, line {line}: {TOO_LONG}")
                line += piece.count("\n")
                yield piece


def _blocks(path: Path) -> Iterator[str]:
    """Each ends with a line, unless that is very long."""
    return _pieces(path, lambda file: file.read(_BLOCK_CHARACTERS) + file.readline(_BLOCK_CHARACTERS))


def _lines(path: Path) -> Iterator[str]:
    return _pieces(path, lambda file: file.readline(MOST_ROW_CHARACTERS + 1))


def _read_text(path: Path, _: Columns) -> Iterator[Passage]:
    """Blank lines before and after the text are no part of it."""
    blocks = itertools.dropwhile(str.isspace, _blocks(path))
    held, is_first = re.sub(r"\A\s*\n", "", next(blocks, "")), True
    for block in blocks:
        if block.isspace():
            held += block
            continue
        yield Passage(str(path), held, is_first, is_last=False)
        held, is_first = block, False
    if held:
        yield Passage(str(path), held.rstrip(), is_first, is_last=True)


class _JsonScanner:
    """Takes objects from one long array as it does from JSON Lines, and holds little of the file at a time."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._blocks = _blocks(path)
        self._decode = json.JSONDecoder().raw_decode
        self._text, self._position, self._line = "", 0, 1

    @property
    def place(self) -> str:
        return f"{self._path}, line {self._line}"

    def _read_more(self) -> bool:
        """Doubles what is left, as a value that was cut is parsed again from its start."""
        left = self._text[self._position :]
        if (room := MOST_ROW_CHARACTERS - len(left)) < 0:
            raise InputError(f"{self.place}: {TOO_LONG}")
        more = "".join(itertools.islice(self._blocks, 1 + min(len(left), room) // _BLOCK_CHARACTERS))
        if more:
            self._text, self._position = left + more, 0
        return bool(more)

    def _advance(self, end: int) -> None:
        self._line += self._text.count("\n", self._position, end)
        self._position = end

    def peek(self) -> str:
        """The next character that matters, or none at the end."""
        while True:
            gap = _BETWEEN_JSON_ROWS.match(self._text, self._position)
            self._advance(gap.end() if gap else self._position)
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def skip(self) -> None:
        self._advance(self._position + 1)

    def take(self) -> Any:
        while True:
            try:
                value, end = self._decode(self._text, self._position)
            except json.JSONDecodeError as error:
                is_cut = error.pos > len(self._text) - _LONGEST_JSON_TOKEN or error.msg.startswith("Unterminated")
                if not (is_cut and self._read_more()):
                    line = self._line + self._text.count("\n", self._position, error.pos)
                    raise InputError(
                        f"{self.place}: it is not valid JSON: {error.msg.removesuffix(' at')} at line {line}, "
                        f"near {self._text[max(self._position, error.pos - 20) : error.pos + 20]!r}"
                    ) from error
            except (ValueError, RecursionError) as error:
                cause = TOO_DEEP if isinstance(error, RecursionError) else error
                raise InputError(f"{self.place}: it cannot be read as JSON: {cause}") from error
            else:
                if end - self._position > MOST_ROW_CHARACTERS:
                    raise InputError(f"{self.place}: {TOO_LONG}")
                self._advance(end)
                return value


def _wrapped_rows(row: Row, columns: Columns) -> Iterable[Row]:
    """The rows of an object such as {"data": [...]}, or else the row itself."""
    names = [name for name in _WRAPPERS if isinstance(row.fields.get(name), list)]
    if len(names) != 1 or columns.layouts(row.fields):
        return [row]
    items = row.fields[names[0]]
    if not all(isinstance(item, dict) for item in items):
        return [row]
    return (columns.make_row(f"{row.place}, {names[0]}[{index}]", item.items()) for index, item in enumerate(items))


def _read_json(path: Path, columns: Columns) -> Iterator[Row]:
    scanner, in_array = _JsonScanner(path), False
    while character := scanner.peek():
        place = scanner.place
        if character == ("]" if in_array else "["):
            in_array = not in_array
            scanner.skip()
        elif isinstance(value := scanner.take(), dict):
            yield from _wrapped_rows(columns.make_row(place, value.items()), columns)
        else:
            raise InputError(f"{place}: a row must be a JSON object with {columns.wanted}, not {value!r:.40}")
    if in_array:
        raise InputError(f"{scanner.place}: the file ends before its array does, so it may have been cut short")


def _read_table(path: Path, columns: Columns) -> Iterator[Row]:
    return tables.read(path, functools.partial(_lines, path), columns)


_READERS: dict[str, Callable[[Path, Columns], Iterator[Row | Passage]]] = {
    **dict.fromkeys((".txt", ".text", ".md"), _read_text),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), _read_json),
    **dict.fromkeys((".csv", ".tsv"), _read_table),
    ".parquet": _read_parquet,
    **dict.fromkeys((".arrow", ".feather"), _read_ipc),
}
