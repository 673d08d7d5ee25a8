"""Finds what was built with the package."""

from pathlib import Path

from quipc._errors import Error


def native_file(relative: str) -> Path:
    path = Path(__file__).parents[1] / "_native" / relative
    if not path.exists():
        raise Error(f"{path} is missing: run scripts/setup to build quipc")
    return path
