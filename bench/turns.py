"""Runs jobs in processes that prepare side by side, and then have the GPU to themselves in turn."""

import multiprocessing
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

from table import Row

# Takes the function that waits for its turn.
Job = Callable[[Callable[[], None]], Row]


class _Turn:
    def __init__(self, manager: Any, barrier: Any, lock: Any) -> None:
        self.barrier, self.lock, self.has_come = barrier, lock, manager.Event()

    def wait(self) -> None:
        if not self.has_come.is_set():
            self.barrier.wait()
            self.lock.acquire()
            self.has_come.set()


def _run(name: str, job: Job, turn: _Turn) -> Row:
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(job, turn.wait).result()
    except Exception as error:
        print(f"{name} failed: {error.__cause__ or error}", file=sys.stderr, flush=True)
        return {"error": f"{type(error).__name__}: {error}"}
    finally:  # only once the process has ended, and so has freed its memory
        turn.wait()
        turn.lock.release()


def take_turns(jobs: Sequence[tuple[str, Job]]) -> list[Row]:
    """A job that fails gives {"error": why}."""
    with multiprocessing.get_context("spawn").Manager() as manager, ThreadPoolExecutor(len(jobs)) as threads:
        barrier, lock = manager.Barrier(len(jobs)), manager.Lock()
        futures = [threads.submit(_run, name, job, _Turn(manager, barrier, lock)) for name, job in jobs]
        return [future.result() for future in futures]
