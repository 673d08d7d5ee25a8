"""Sends a run's options and metrics to the trackers that accelerate knows. One that fails does not end the run."""

import contextlib
import dataclasses
import json
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from quipc._command.settings import Settings
from quipc._errors import Error, explained
from quipc._support import private

_PROJECT = "quipc"


def check_trackers(names: Sequence[str]) -> None:
    if not names:
        return
    from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

    for name in names:
        if name not in LOGGER_TYPE_TO_CLASS:
            raise Error(f"--report-to takes {', '.join(sorted(LOGGER_TYPE_TO_CLASS))}, and not {name!r}")
        if name not in map(str, get_available_trackers()):
            raise Error(f"--report-to {name} needs a package: pip install {name}")


class Trackers:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._running: dict[str, Any] = {}
        # Each is reported once, and tried again with the next values.
        self._failed: set[str] = set()

    def start(self, name: str, options: dict[str, Any]) -> None:
        from accelerate.tracking import LOGGER_TYPE_TO_CLASS

        # It would ask accelerate for this process's rank, which would set up a process group.
        kind = type(name, (LOGGER_TYPE_TO_CLASS[name],), {"main_process_only": False})
        with explained(f"start the tracker {name}"):
            tracker = kind(os.environ.get(f"{name.upper()}_PROJECT", _PROJECT))
            tracker.start()
        self._running[name] = tracker
        with self._surviving(name):
            tracker.store_init_configuration(options)

    @contextlib.contextmanager
    def _surviving(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # they share no base class
            if name not in self._failed:
                self._warn(f"the tracker {name} has failed, and may lack values that metrics.jsonl has: {error}")
            self._failed.add(name)

    def log(self, step: int, values: dict[str, float]) -> None:
        for name, tracker in self._running.items():
            with self._surviving(name):
                tracker.log({key: float(value) for key, value in values.items()}, step=step)

    def finish(self) -> None:
        for name, tracker in self._running.items():
            with self._surviving(name):
                tracker.finish()


@contextlib.contextmanager
def tracking(settings: Settings, warn: Callable[[str], None]) -> Iterator[Trackers]:
    """On the one rank that writes."""
    trackers = Trackers(warn)
    with contextlib.ExitStack() as stack:
        if settings.report_to:
            import accelerate.tracking

            # Its own logger needs the rank too.
            stack.enter_context(private.replacing(accelerate.tracking, {"logger": logging.getLogger("quipc")}))
        stack.callback(trackers.finish)
        for name in settings.report_to:
            trackers.start(name, json.loads(json.dumps(dataclasses.asdict(settings), default=str)))
        yield trackers
