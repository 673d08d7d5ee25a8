"""Runs jobs in processes that prepare side by side, and then have the GPU to themselves in turn."""

import contextlib
import dataclasses
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from job import READY
from table import Row

# Each job starts with these empty, unless the environment names a folder.
_CACHES = (
    "CUDA_CACHE_PATH",
    "QUIPC_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "UNSLOTH_COMPILE_LOCATION",
)


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    name: str
    # Runs with a connection's file descriptor as its last argument, as `job.py` does.
    command: list[str]
    environment: dict[str, str]
    orders: dict[str, Any]
    # The GPU memory that it holds while it waits for its turn.
    waiting_bytes: int = 0


@dataclasses.dataclass(frozen=True)
class Limits:
    """On the jobs that prepare side by side, and on the seconds that one may prepare, or have its turn."""

    jobs: int
    waiting_bytes: int
    seconds: float


class _Process:
    def __init__(self, job: Job) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="quipc-bench-")
        self._connection, theirs = multiprocessing.Pipe()
        caches = {variable: str(Path(self._folder.name, variable.lower())) for variable in _CACHES}
        with theirs:
            self._process = subprocess.Popen(
                [*job.command, str(theirs.fileno())],
                env=caches | job.environment | {"TMPDIR": self._folder.name},
                pass_fds=[theirs.fileno()],
                process_group=0,
                stdin=subprocess.DEVNULL,
            )
        self.row: Row | None = None
        self.tell(job.orders)

    def tell(self, message: object) -> None:
        with contextlib.suppress(ConnectionError):  # `listen` reports that it has died
            self._connection.send(message)

    def listen(self, deadline: float) -> None:
        """Waits until it is ready for its turn, or else has ended, and then has a `row`."""
        try:
            is_in_time = self._connection.poll(max(0, deadline - time.monotonic()))
            message = self._connection.recv() if is_in_time else {"error": "it ran out of time: see --timeout"}
        except (EOFError, ConnectionError):
            self.end()
            message = {"error": f"its process ended with status {self._process.returncode}"}
        if message != READY:
            self.row = message
            self.end()

    def end(self) -> None:
        """Its compilers end with it, and its memory is free afterwards."""
        if self._process.returncode is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._connection.close()
            self._folder.cleanup()


def _waves(jobs: Sequence[Job], limits: Limits) -> Iterator[list[Job]]:
    wave: list[Job] = []
    for job in jobs:
        if wave and (len(wave) == limits.jobs or sum(j.waiting_bytes for j in (*wave, job)) > limits.waiting_bytes):
            yield wave
            wave = []
        wave.append(job)
    if wave:
        yield wave


def _run_wave(wave: Sequence[Job], seconds: float) -> Iterator[tuple[Job, Row]]:
    print(f"preparing {', '.join(job.name for job in wave)}", file=sys.stderr, flush=True)
    with contextlib.ExitStack() as stack:
        processes = []
        for job in wave:
            processes.append(_Process(job))
            stack.callback(processes[-1].end)
        deadline = time.monotonic() + seconds
        for process in processes:
            process.listen(deadline)
        for job, process in zip(wave, processes, strict=True):
            if process.row is None:
                process.tell(None)
                process.listen(time.monotonic() + seconds)
            assert process.row is not None
            yield job, process.row


def take_turns(jobs: Sequence[Job], limits: Limits) -> Iterator[tuple[Job, Row]]:
    """Gives each job's row as soon as it is known. One that lacked memory beside others runs again alone."""
    for wave in _waves(jobs, limits):
        crowded = []
        for job, row in _run_wave(wave, limits.seconds):
            if row.pop("lacked_memory", False) and len(wave) > 1:
                crowded.append(job)
            else:
                yield job, row
        for job in crowded:
            yield from take_turns([job], limits)
