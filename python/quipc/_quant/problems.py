"""Words what is wrong with a checkpoint's tensors."""

from collections.abc import Sequence

from quipc._errors import Error

_PROBLEMS_SHOWN = 5


def wrong_shape(name: str, stored: Sequence[int], expected: Sequence[int]) -> str:
    return f"{name} has the shape {list(stored)}, but config.json implies {list(expected)}"


def refuse_any(problems: list[str]) -> None:
    if problems:
        more = [f"and {len(problems) - _PROBLEMS_SHOWN} more"] if len(problems) > _PROBLEMS_SHOWN else []
        raise Error("; ".join(problems[:_PROBLEMS_SHOWN] + more))
