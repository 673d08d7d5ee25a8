"""Hands the command line to `finetune` or to the native compiler."""

import atexit
import contextlib
import gc
import os
import sys

from quipc._command.largest_imports import LARGEST_IMPORTS
from quipc._engine import cuda
from quipc._engine.files import native_file
from quipc._errors import Error
from quipc._support.stack import on_roomy_stack

# Models and traces are many lasting objects, which at Python's default the collector visits again and again.
_OBJECTS_BETWEEN_COLLECTIONS = 200_000


def _leave(statuses: list[int]) -> None:
    """The last of the exit handlers. Python would go on to take apart every module, and some report that as leaks."""
    for status in statuses:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            with contextlib.suppress(OSError, ValueError):  # it is closed
                stream.flush()
        os._exit(status)


@on_roomy_stack
def main() -> None:
    """The `quipc` command."""
    arguments = sys.argv[1:]
    if arguments[:1] == ["finetune"]:
        statuses: list[int] = []
        atexit.register(_leave, statuses)
        from quipc._command.finetune import finetune  # the compiler's commands start faster without it
        from quipc._command.precompiling import compiling_ahead

        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        with compiling_ahead(LARGEST_IMPORTS) as dismiss_helper:
            statuses.append(finetune(arguments[1:], owns_process=True, after_imports=dismiss_helper))
        sys.exit(*statuses)
    try:
        if arguments[:1] == ["compile"] and not any(a.lstrip("-").startswith("nvrtc") for a in arguments):
            arguments[1:1] = cuda.nvrtc_flags()
        if release := cuda.find_release():
            os.environ[cuda.VARIABLE] = release.major
        os.execv(native_file("bin/quipc"), ["quipc", *arguments])
    except Error as error:
        sys.exit(f"quipc: error: {error}")
