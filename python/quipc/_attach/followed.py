"""The guards follow this module as they do the user's code, so what it reads is checked before each call."""

from typing import Any


def read_all(values: dict[str, Any]) -> dict[str, Any]:
    copied = {}
    for name in list(values):
        copied[name] = values[name]
    return copied
