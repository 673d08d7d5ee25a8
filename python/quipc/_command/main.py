"""Hands the command line to `finetune` or to the native compiler."""

import os
import sys

from quipc._engine import cuda
from quipc._engine.files import native_file
from quipc._errors import Error


def main() -> None:
    """The `quipc` command."""
    arguments = sys.argv[1:]
    if arguments[:1] == ["finetune"]:
        from quipc._command.finetune import finetune  # the compiler's commands start faster without it

        sys.exit(finetune(arguments[1:]))
    try:
        if arguments[:1] == ["compile"] and not any(a.lstrip("-").startswith("nvrtc") for a in arguments):
            arguments[1:1] = cuda.nvrtc_flags()
        if release := cuda.find_release():
            os.environ[cuda.VARIABLE] = release.major
        os.execv(native_file("bin/quipc"), ["quipc", *arguments])
    except Error as error:
        sys.exit(f"quipc: error: {error}")
