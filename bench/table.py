"""Prints results."""

from typing import Any

Row = dict[str, Any]


def print_table(columns: dict[str, str], rows: list[Row]) -> None:
    """`columns` maps the rows' keys to headings. Those that no row has are left out, and a `note` ends its row."""
    columns = {key: heading for key, heading in columns.items() if any(row.get(key) is not None for row in rows)}
    cells = [list(columns.values())]
    cells += [["-" if row.get(key) is None else str(row[key]) for key in columns] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line, note in zip(cells, ["", *(row.get("note", "") for row in rows)], strict=True):
        print("  ".join([*(cell.rjust(width) for cell, width in zip(line, widths, strict=True)), note]).rstrip())
