"""Counts where the command's time goes."""

import collections
import contextlib
import time
from collections.abc import Iterator

_REST = "other"


class Stopwatch:
    """Each moment counts for the phase that began last."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = collections.defaultdict(float)
        self._phases = [_REST]
        self._last = time.perf_counter()

    def _count(self) -> None:
        previous, self._last = self._last, time.perf_counter()
        self._seconds[self._phases[-1]] += self._last - previous

    @contextlib.contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        self._count()
        self._phases.append(phase)
        try:
            yield
        finally:
            self._count()
            self._phases.remove(phase)

    def __str__(self) -> str:
        self._count()
        phases = sorted(self._seconds, key=_REST.__eq__)
        return ", ".join(f"{phase} {self._seconds[phase]:.1f}" for phase in phases)
