"""Reaches quipc's private functions. `--against` runs this benchmark on other releases, whose modules differ."""

import importlib
from pathlib import Path
from typing import Any


def private_function(name: str) -> Any:
    import quipc

    package = Path(quipc.__file__).parent
    (source,) = (path for path in package.rglob("*.py") if f"\ndef {name}(".encode() in path.read_bytes())
    module = ".".join(source.relative_to(package.parent).with_suffix("").parts)
    return getattr(importlib.import_module(module), name)
