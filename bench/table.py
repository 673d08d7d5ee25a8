"""Prints results."""

from typing import Any

Row = dict[str, Any]


def print_table(columns: dict[str, str], rows: list[Row]) -> None:
    """`columns` maps the rows' keys to headings."""
    cells = [list(columns.values())]
    cells += [["-" if row.get(key) is None else str(row[key]) for key in columns] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in cells:
        print("  ".join(cell.rjust(width) for cell, width in zip(line, widths, strict=True)))
