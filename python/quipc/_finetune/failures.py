"""Turns other libraries' exceptions into messages."""

import contextlib
from collections.abc import Iterator

from quipc._errors import Error


@contextlib.contextmanager
def explained(action: str, kind: type[Error] = Error) -> Iterator[None]:
    """transformers, PEFT, datasets, tokenizers and safetensors share no base class of errors."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise kind(f"cannot {action}: {error}") from error
