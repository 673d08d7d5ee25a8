"""Runs the command, and turns how it ended into a message and an exit status."""

import signal
import sys
from collections.abc import Sequence

from quipc._command.interruptions import surviving_closed_output
from quipc._command.settings import Settings, parse_settings
from quipc._errors import Error


def finetune(arguments: Sequence[str]) -> int:
    settings = parse_settings(arguments)
    with surviving_closed_output():
        return _run(settings)


def _run(settings: Settings) -> int:
    try:
        from quipc._command.job import run_job

        ended_by = run_job(settings)
    except (Error, OSError) as error:
        print(f"quipc finetune: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("quipc finetune: interrupted", file=sys.stderr)
        ended_by = signal.SIGINT
    return 128 + ended_by if ended_by else 0
