"""Streams the rows of data files, each with the place that it came from."""

import contextlib
import csv
import dataclasses
import io
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import pyarrow
import pyarrow.parquet

from quipc._errors import InputError

# A row is read by the first of these that it has.
LAYOUTS = (("input_ids",), ("messages",), ("prompt", "completion"), ("text",))
WANTED = "text, prompt and completion, messages or input_ids"
_LIST_COLUMNS = ("input_ids", "labels", "attention_mask", "messages", "tools")
_COLUMNS = {*_LIST_COLUMNS, *itertools.chain(*LAYOUTS)}

_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_BLOCK_CHARACTERS = 1 << 20
_HEADER_SEARCH_LINES = 20
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_BETWEEN_JSON_ROWS = re.compile(r"[\s,\ufeff]*")
# An error this close to the end of what has been read may be only a literal or an escape that was cut.
_LONGEST_JSON_TOKEN = 16


@dataclasses.dataclass(frozen=True)
class Row:
    place: str
    fields: dict[str, Any]

    def reject(self, problem: str) -> NoReturn:
        raise InputError(f"{self.place}: {problem}")


@dataclasses.dataclass(frozen=True)
class Passage:
    """A part of a plain text file, which is one document."""

    place: str
    text: str
    is_first: bool
    is_last: bool


def read_rows(path: Path) -> Iterator[Row | Passage]:
    suffix = (path.with_suffix("") if path.suffix.lower() in _COMPRESSIONS else path).suffix.lower()
    if path.is_dir():
        raise InputError(f"{path} is a folder: name its files, as in {path}/*.jsonl")
    if suffix not in _READERS:
        raise InputError(f"{path}: its name must end in one of {', '.join(_READERS)}, which tells its format")
    try:
        yield from _READERS[suffix](path)
    except FileNotFoundError as error:
        raise InputError(f"{path}: there is no such file") from error
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"{path} cannot be read: {error}") from error


def column_name(spelling: str) -> str:
    """`Input IDs`, `input-ids` and `inputIds` are all `input_ids`."""
    return re.sub(r"[\s_-]+|(?<=[a-z])(?=[A-Z])", "_", spelling.strip()).lower()


def make_row(place: str, items: Iterable[tuple[str, Any]]) -> Row:
    """Null is the same as absent."""
    row = Row(place, {})
    for spelling, value in items:
        name = column_name(spelling)
        if name in row.fields and name in _COLUMNS:
            row.reject(f"it has {name} twice")
        if value is not None:
            row.fields[name] = value
    return row


def _has_layout(names: Iterable[str]) -> bool:
    columns = set(map(column_name, names))
    return any(columns.issuperset(layout) for layout in LAYOUTS)


@contextlib.contextmanager
def _open_text(path: Path) -> Iterator[io.TextIOWrapper]:
    """Bytes that are not UTF-8 pass, so that `_checked` can name their line."""
    codec = _COMPRESSIONS.get(path.suffix.lower())
    with path.open("rb") as file:
        stream = pyarrow.CompressedInputStream(file, codec) if codec else file
        with io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape") as text:
            yield text


def _checked(path: Path, pieces: Iterable[str]) -> Iterator[str]:
    line = 1
    for piece in pieces:
        if match := _NOT_TEXT.search(piece):
            line += piece.count("\n", 0, match.start())
            found = "a NUL character, as in UTF-16" if match[0] == "\0" else f"the byte {ord(match[0]) & 0xFF:#x}"
            raise InputError(f"{path}, line {line}: it is not UTF-8 text, as it has {found}. Save the file as UTF-8")
        line += piece.count("\n")
        yield piece


def _blocks(path: Path) -> Iterator[str]:
    """Each ends with a line, unless that is very long."""
    with _open_text(path) as file:
        yield from _checked(path, iter(lambda: file.read(_BLOCK_CHARACTERS) + file.readline(_BLOCK_CHARACTERS), ""))


def _read_text(path: Path) -> Iterator[Passage]:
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
        more = "".join(itertools.islice(self._blocks, 1 + len(left) // _BLOCK_CHARACTERS))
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
                raise InputError(f"{self.place}: it cannot be read as JSON: {error}") from error
            else:
                self._advance(end)
                return value


def _read_json(path: Path) -> Iterator[Row]:
    scanner, in_array = _JsonScanner(path), False
    while character := scanner.peek():
        place = scanner.place
        if character == ("]" if in_array else "["):
            in_array = not in_array
            scanner.skip()
        elif isinstance(value := scanner.take(), dict):
            yield make_row(place, value.items())
        else:
            raise InputError(f"{place}: a row must be a JSON object with {WANTED}, not {json.dumps(value)[:40]}")
    if in_array:
        raise InputError(f"{scanner.place}: the file ends before its array does, so it may have been cut short")


def _find_header(path: Path, lines: Iterator[str]) -> tuple[int, list[str], dict[str, Any]]:
    """The line, the names and the dialect. Titles above the header are passed over."""
    first = ""
    for number, line in enumerate(itertools.islice(lines, _HEADER_SEARCH_LINES), 1):
        first = first or line.strip()
        for separator in ",;\t|":
            names = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            if _has_layout(names):
                # One column has no separator, and a space after one is part of the text unless the header has it too.
                delimiter = separator if len(names) > 1 else "\0"
                is_spaced = line.count(f"{separator} ") == len(names) - 1 > 0
                return number, names, {"delimiter": delimiter, "skipinitialspace": is_spaced}
    raise InputError(f"{path}, line 1: it needs a header that names {WANTED}, but it begins with {first[:80]!r}")


def _parse_lists(row: Row) -> Row:
    for name in row.fields.keys() & _LIST_COLUMNS:
        try:
            row.fields[name] = json.loads(row.fields[name])
        except (ValueError, RecursionError):
            row.reject(f"{name} must be a list in JSON, not {row.fields[name][:40]!r}")
    return row


def _read_csv(path: Path) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)
    with _open_text(path) as file:
        lines = _checked(path, file)
        header_line, names, dialect = _find_header(path, lines)
        reader = csv.reader(lines, strict=True, **dialect)
        while True:
            place = f"{path}, line {header_line + reader.line_num + 1}"
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                raise InputError(f"{place}: its quotes do not match: {error}") from error
            # Files that were joined repeat their header.
            if not "".join(cells).strip() or [cell.strip("\ufeff ") for cell in cells] == names:
                continue
            if len(cells) < len(names) - names.count("") or any(cells[len(names) :]):
                raise InputError(
                    f"{place}: it has {len(cells)} fields, but the header has {len(names)}. "
                    f"A field that holds {dialect['delimiter']!r} or a line break needs double quotes"
                )
            items = zip(names, cells, strict=False)
            yield _parse_lists(make_row(place, ((n, c) for n, c in items if c or column_name(n) not in _LIST_COLUMNS)))


def _read_parquet(path: Path) -> Iterator[Row]:
    with pyarrow.parquet.ParquetFile(path, buffer_size=_BLOCK_CHARACTERS) as file:
        names = file.schema_arrow.names
        if not _has_layout(names):
            raise InputError(f"{path}: it needs the columns {WANTED}, but it has {', '.join(names)}")
        batches = file.iter_batches(1024, columns=[name for name in names if column_name(name) in _COLUMNS])
        for number, fields in enumerate(itertools.chain.from_iterable(batch.to_pylist() for batch in batches), 1):
            yield make_row(f"{path}, row {number}", fields.items())


_READERS: dict[str, Callable[[Path], Iterator[Row | Passage]]] = {
    **dict.fromkeys((".txt", ".text", ".md"), _read_text),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), _read_json),
    **dict.fromkeys((".csv", ".tsv"), _read_csv),
    ".parquet": _read_parquet,
}
