"""Names the line of an optimizer's code that cannot be compiled."""

import linecache
import sys
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import NoReturn

from quipc._errors import CompileError
from quipc._state.scope import Scope, scope_of

Line = tuple[str, int] | None


def find_line(frames: Iterable[tuple[FrameType, int]] | None = None) -> Line:
    """The innermost of the optimizer's own lines, by default in the present stack."""
    for frame, line in traceback.walk_stack(sys._getframe()) if frames is None else frames:
        module = frame.f_globals.get("__name__")
        if module == "quipc._optimizers.rules":  # the rest is the caller of `compile`
            break
        if scope_of(module) is Scope.FOLLOWED and module != "torch.optim.optimizer":
            return frame.f_code.co_filename, line
    return None


def refuse(message: str, line: Line = None) -> NoReturn:
    """The message goes on from "the optimizer's step"."""
    message, line = f"the optimizer's step {message}", line or find_line()
    if line:
        message = f"{line[0]}:{line[1]}: {message}\n    {linecache.getline(*line).strip()}".rstrip()
    raise CompileError(message)
