"""Reads CSV and TSV: tells the header from the cells, and whether quotes are part of the text."""

import csv
import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from quipc._data.fields import FIELDS, MOST_ROW_CHARACTERS, TOO_LONG, Columns, Row
from quipc._errors import InputError

# Starts to read the file's lines.
Lines = Callable[[], Iterator[str]]

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\0"
_HEADER_SEARCH_LINES = 20
# Spreadsheets also quote a cell for a comma or a semicolon that does not separate.
_NEEDS_QUOTES = re.compile('[",;\t\n]')


@dataclasses.dataclass(frozen=True)
class _Header:
    line: int
    text: str
    names: list[str]
    dialect: dict[str, Any]


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _is_blank(line: str) -> bool:
    return not line.strip(f"{_SEPARATORS} \n")


def _is_title(above: list[str], names: list[str], below: str, separator: str, columns: Columns) -> bool:
    """Whether the lines above a row that looks like a header cannot be the table's true beginning."""
    titles = [line for line in above if not _is_blank(line) and not line.startswith(("sep=", "# "))]
    if not titles:
        return True
    has_only_fields = all(columns.field(name) in FIELDS for name in names if name)
    if has_only_fields and _is_blank(above[-1]) and not _is_blank(below):
        return True
    has_one_cell = all(not any(_cells(line, other)[1:]) for line in titles for other in _SEPARATORS)
    is_narrower = _is_blank(above[-1]) and all(len(_cells(line, separator)) < len(names) for line in titles)
    begins_a_table = sum(map(bool, names)) > 1 and len(_cells(below, separator)) >= len(names)
    return begins_a_table and (has_one_cell or is_narrower)


def _find_header(path: Path, lines: Lines, columns: Columns) -> _Header:
    first = list(itertools.islice(lines(), _HEADER_SEARCH_LINES + 1))
    for index, (line, below) in enumerate(itertools.pairwise([*first, ""])):
        for separator in _SEPARATORS:
            names = _cells(line, separator)
            if columns.layouts(map(columns.field, names)) and _is_title(
                first[:index], names, below, separator, columns
            ):
                # One column has no separator, and a space after one is part of the text unless the header has it too.
                dialect = {
                    "delimiter": separator if len(names) > 1 else _NO_SEPARATOR,
                    "skipinitialspace": line.count(f"{separator} ") == len(names) - 1 > 0,
                }
                return _Header(index + 1, line, names, dialect)
    start = next((line.strip() for line in first if not _is_blank(line)), "")
    raise InputError(
        f"{path}, line 1: it needs a header that names {columns.wanted}, but it begins with {start[:80]!r}. "
        "A title needs a blank line below it"
    )


def _records(path: Path, lines: Lines, header: _Header, quoting: Any) -> Iterator[tuple[str, list[str], list[str]]]:
    """The place, the cells and the lines of each row below the header."""
    taken: list[str] = []

    def take() -> Iterator[str]:
        size = 0
        for line in itertools.islice(lines(), header.line, None):
            size = size + len(line) if taken else len(line)
            if size > MOST_ROW_CHARACTERS:
                raise InputError(f"{place}: {TOO_LONG}. Is a quote left open?")
            taken.append(line)
            yield line

    reader = csv.reader(take(), strict=True, quoting=quoting, **header.dialect)
    while True:
        place, taken = f"{path}, line {header.line + reader.line_num + 1}", []
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise InputError(f"{place}: its quotes do not match: {error}") from error
        if "".join(cells).strip():
            yield place, cells, taken


def _has_quoting(path: Path, lines: Lines, header: _Header) -> bool:
    """Plain TSV has none, and the TSV of spreadsheets and pandas has that of CSV."""
    tabs = len(header.names) - 1

    def is_whole(line: str) -> bool:
        return line.count("\t") == tabs or line.isspace()

    if '"' in header.text:
        return True
    is_plain = all(map(is_whole, itertools.islice(lines(), header.line, None)))
    joining_place, has_doubled_quotes = None, False
    try:
        for place, cells, taken in _records(path, lines, header, csv.QUOTE_MINIMAL):
            if len(taken) > 1 and all(map(is_whole, taken)):
                joining_place = joining_place or place
                has_doubled_quotes |= '""' in "".join(taken)
            elif is_plain and any(map(_is_no_writers_quoting, taken[0].removesuffix("\n").split("\t"), cells)):
                return False
    except InputError:
        return not is_plain
    # Lines that are whole rows speak for plain TSV, and a quote that is doubled speaks against it.
    if joining_place and bool(is_plain and tabs) == has_doubled_quotes:
        raise InputError(
            f"{joining_place}: a quote opens here and closes in a later line, and it is not clear whether these "
            "lines are one row or several. Save the file as CSV or JSON Lines"
        )
    return not joining_place or has_doubled_quotes


def _is_no_writers_quoting(written: str, cell: str) -> bool:
    """A writer quotes every cell that needs it, and no other."""
    return '"' in written if written == cell else bool(cell) and not _NEEDS_QUOTES.search(cell)


def read(path: Path, lines: Lines, columns: Columns) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)
    header = _find_header(path, lines, columns)
    names, separator = header.names, header.dialect["delimiter"]
    is_tsv = separator == "\t" or (separator == _NO_SEPARATOR and ".tsv" in map(str.lower, path.suffixes))
    quoting = csv.QUOTE_NONE if is_tsv and not _has_quoting(path, lines, header) else csv.QUOTE_MINIMAL
    for place, cells, _ in _records(path, lines, header, quoting):
        # Files that were joined repeat their header. One word alone may as well be a cell.
        if [cell.strip("\ufeff ") for cell in cells] == names and (len(names) > 1 or "\ufeff" in cells[0]):
            continue
        if len(cells) < len(names) - names.count("") or any(cells[len(names) :]):
            raise InputError(
                f"{place}: it has {len(cells)} fields, but the header has {len(names)}. "
                f"A field that holds {separator!r} or a line break needs double quotes"
            )
        yield columns.make_row(place, zip(names, cells, strict=False))
