"""Runs the command, and turns how it ended into a message and an exit status."""

import contextlib
import gc
import signal
import sys
from collections.abc import Callable, Iterator, Sequence

from quipc._command.interruptions import surviving_closed_output
from quipc._command.settings import Settings, parse_settings
from quipc._command.stopwatch import Stopwatch
from quipc._errors import Error
from quipc._support.garbage import without_garbage_collection


def finetune(
    arguments: Sequence[str], *, owns_process: bool = False, after_imports: Callable[[], None] = lambda: None
) -> int:
    settings = parse_settings(arguments)
    with surviving_closed_output():
        return _run(settings, after_imports, owns_process=owns_process)


@contextlib.contextmanager
def _making_lasting_objects() -> Iterator[None]:
    """The collector would visit the millions that imports make several times, which takes a second."""
    with without_garbage_collection():
        try:
            yield
        finally:
            gc.freeze()


def _start(settings: Settings, after_imports: Callable[[], None], *, owns_process: bool) -> int:
    stopwatch = Stopwatch()
    with stopwatch.timing("imports"), _making_lasting_objects() if owns_process else contextlib.nullcontext():
        from quipc._command import startup
        from quipc._command.hardware import find_hardware

        hardware = find_hardware(settings)
        is_on_gpu = hardware.home.type == "cuda" and not settings.dry_run
        with startup.meanwhile(lambda: startup.wake(hardware.home) if is_on_gpu else None):
            if owns_process:
                startup.import_transformers_alone()
            from quipc._command.job import run_job

    return run_job(settings, hardware, stopwatch, after_imports)


def _run(settings: Settings, after_imports: Callable[[], None], *, owns_process: bool) -> int:
    try:
        ended_by = _start(settings, after_imports, owns_process=owns_process)
    except (Error, OSError) as error:
        print(f"quipc finetune: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("quipc finetune: interrupted", file=sys.stderr)
        ended_by = signal.SIGINT
    return 128 + ended_by if ended_by else 0
