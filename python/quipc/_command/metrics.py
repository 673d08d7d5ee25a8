"""Records a run in metrics.jsonl, TensorBoard and trackers, and plots it."""

import collections
import functools
import importlib.util
import io
import json
import math
import os
import time
import uuid
from pathlib import Path
from typing import Any

import numpy as np

from quipc._command.trackers import Trackers
from quipc._errors import Error

METRICS_FILE, PLOT_FILE, TENSORBOARD_FOLDER = "metrics.jsonl", "loss.png", "tensorboard"
SAMPLES_FILE = "samples.jsonl"

_WINDOW = 20
_SPARKS = "▁▂▃▄▅▆▇█"
_SPARK_COLUMNS = 40


def check_tensorboard() -> None:
    if not importlib.util.find_spec("tensorboard"):
        raise Error("--tensorboard needs a package: pip install tensorboard")


class Speedometer:
    """Counts only the time between steps' results, without validation and saving."""

    def __init__(self) -> None:
        self._recent: collections.deque[tuple[int, float]] = collections.deque(maxlen=_WINDOW)
        self.tokens, self.seconds = 0, 0.0
        self.restart()

    def restart(self) -> None:
        self._last = time.perf_counter()

    def note_step(self, tokens: int) -> tuple[float, float]:
        """The recent tokens per second, and seconds per step."""
        previous = self._last
        self.restart()
        self._recent.append((tokens, self._last - previous))
        self.tokens, self.seconds = self.tokens + tokens, self.seconds + self._last - previous
        recent_tokens, recent_seconds = map(sum, zip(*self._recent, strict=True))
        return recent_tokens / recent_seconds, recent_seconds / len(self._recent)


class MetricsLog:
    def __init__(
        self, folder: Path, kept_bytes: int, first_step: int, trackers: Trackers, *, tensorboard: bool
    ) -> None:
        """A resumed run drops what was logged after its checkpoint."""
        self._file = (folder / METRICS_FILE).open("ab", buffering=0)
        self._file.truncate(min(kept_bytes, self._file.tell()))
        self._trackers = trackers
        self._board: Any = None
        self.board_files: set[Path] = set()
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            suffix = f".{uuid.uuid4().hex[:8]}"
            board = folder / TENSORBOARD_FOLDER
            self._board = SummaryWriter(board, purge_step=first_step, flush_secs=10, filename_suffix=suffix)
            self.board_files = set(board.glob(f"*{suffix}"))

    def write(self, step: int, **values: float) -> None:
        # JSON has no NaN.
        finite = {name: value if math.isfinite(value) else None for name, value in values.items()}
        self._file.write(f"{json.dumps({'step': step, **finite})}\n".encode())
        for name, value in values.items() if self._board else ():
            self._board.add_scalar(name, value, step)
        self._trackers.log(step, values)

    def sync(self) -> int:
        """The size that is now on disk."""
        os.fsync(self._file.fileno())
        return os.fstat(self._file.fileno()).st_size

    def close(self) -> None:
        self._file.close()
        if self._board:
            self._board.close()


def read_losses(folder: Path) -> list[dict[int, float]]:
    """Those of training and of validation, by their steps."""
    curves: dict[str, dict[int, float]] = {"loss": {}, "validation_loss": {}}
    with (folder / METRICS_FILE).open() as file:
        for record in map(json.loads, file):
            for name, curve in curves.items():
                if record.get(name) is not None:
                    curve[record["step"]] = record[name]
    return list(curves.values())


def plot_losses(training: dict[int, float], validation: dict[int, float]) -> bytes:
    """As a PNG file."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="loss")
    axes.plot(list(training), list(training.values()), linewidth=1, label="training")
    if validation:
        axes.plot(list(validation), list(validation.values()), marker="o", label="validation")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(file := io.BytesIO(), format="png", dpi=120)
    return file.getvalue()


@functools.cache
def prepare_plotting() -> None:
    """The first plot takes a second or more, for imports and fonts."""
    plot_losses({0: 1.0}, {})


def sparkline(training: dict[int, float]) -> str:
    if not training:
        return ""
    parts = np.array_split(list(training.values()), min(len(training), _SPARK_COLUMNS))
    means = np.array([part.mean() for part in parts])
    heights = np.rint((means - means.min()) / (np.ptp(means) or 1) * (len(_SPARKS) - 1)).astype(int)
    return f"{means[0]:.4f} {''.join(_SPARKS[height] for height in heights)} {means[-1]:.4f}"
