"""What the command shows: bars on a terminal, and plain lines in a log."""

import contextlib
import datetime
import itertools
import math
import re
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import transformers
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn
from rich.text import Text

from quipc._command.startup import meanwhile
from quipc._command.stopwatch import Stopwatch
from quipc._data.documents import Tokens
from quipc._data.layouts import IGNORED
from quipc._errors import CompileWarning
from quipc._support import progress

_STAGES = {"read": "Reading the weights", "export": "Exporting", "compile": "Compiling", "load": "Loading"}
_SECONDS_BETWEEN_LINES = 10
_SAMPLE_RUNS, _SAMPLE_CHARACTERS = 8, 400


def _printable(text: str) -> str:
    """Data must not steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def abridge(text: str) -> str:
    """An image's run of placeholders would crowd out the words."""
    return re.sub(r"(<[^<>]{1,40}>)\1{3,}", lambda run: f"({len(run[0]) // len(run[1])} x {run[1]})", text)


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else str(datetime.timedelta(seconds=round(seconds)))


class Feedback:
    def __init__(self, stopwatch: Stopwatch, *, quiet: bool) -> None:
        self.timing = stopwatch.timing
        self._console = Console(quiet=quiet, markup=False, emoji=False, highlight=False, soft_wrap=True)
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(16),
            TimeElapsedColumn(),
            TextColumn("{task.fields[detail]}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=2,
            disable=not self._console.is_interactive,
        )
        self._stages: dict[str, tuple[TaskID, float, contextlib.ExitStack]] = {}
        self._background = contextlib.ExitStack()
        self._last_line = -math.inf
        if quiet or not self._console.is_interactive:
            transformers.logging.disable_progress_bar()

    def say(self, text: object) -> None:
        self._console.print(Text(_printable(str(text))))

    def warn(self, message: object, *_: object, **__: object) -> None:
        self._console.print(Text(f"Warning: {_printable(str(message))}", "yellow"))

    @contextlib.contextmanager
    def watching(self, while_compiling: Callable[[], object]) -> Iterator[None]:
        """Shows the library's stages and warnings, and gives the terminal back however the run ends."""
        self._while_compiling = while_compiling
        with progress.observed(self._follow_stage), warnings.catch_warnings(), self._background:
            warnings.showwarning = self.warn
            warnings.simplefilter("default", CompileWarning)
            try:
                yield
            finally:
                self.drop_stages()
                self._bars.stop()

    def _begin(self, title: str, total: int | None) -> TaskID:
        self._bars.start()
        return self._bars.add_task(title, total=total, detail="")

    def _end(self, task: TaskID) -> None:
        self._bars.remove_task(task)
        # transformers and the hub draw bars of their own.
        if not self._bars.tasks and not self._bars.disable:
            self._bars.stop()

    def _follow_stage(self, stage: str, done: int, total: int) -> None:
        title = _STAGES.get(stage, stage)
        if stage not in self._stages:
            self._background.close()
            task, ending = self._begin(title, total if total > 1 else None), contextlib.ExitStack()
            self._stages[stage] = task, time.perf_counter(), ending
            ending.callback(self._end, task)
            ending.enter_context(self.timing(title.lower()))
            if stage == "compile":  # until the next stage, Python only waits for the compiler and the runtime
                self._background.enter_context(meanwhile(self._while_compiling))
            if self._bars.disable:
                self.say(f"{title}...")
        task, start, ending = self._stages[stage]
        self._bars.update(task, completed=done)
        if done >= total:
            del self._stages[stage]
            ending.close()
            self.say(f"{title} took {duration(time.perf_counter() - start)}")

    def drop_stages(self) -> None:
        """Those that an error has left unfinished."""
        while self._stages:
            self._stages.popitem()[1][2].close()

    @contextlib.contextmanager
    def bar(self, title: str, total: int | None) -> Iterator[Callable[[int, str], None]]:
        """Gives a function of how much is done and of a text. Without a terminal it prints a line now and then."""
        task, self._last_line = self._begin(title, total), time.monotonic()

        def update(done: int, detail: str) -> None:
            self._bars.update(task, completed=done, detail=detail)
            if self._bars.disable and time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
                self._last_line = time.monotonic()
                self.say(f"{title}: {detail}")

        try:
            yield update
        finally:
            self._end(task)

    @contextlib.contextmanager
    def counting(self, title: str, unit: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
        with self.bar(title, total) as update:
            yield lambda done: update(done, f"{done:,} {unit}")

    def show_sample(self, title: str, tokens: Tokens, tokenizer: Any) -> None:
        shown: list[tuple[bool, int]] = []
        for token, label in tokens.tolist():
            # A reply's last label may be a stop token, where the text goes on with something else.
            is_other = tokenizer is not None and label not in (IGNORED, token)
            shown += [(True, label), (False, token)] if is_other else [(label != IGNORED, token)]
        runs = [(key, [token for _, token in run]) for key, run in itertools.groupby(shown, lambda pair: pair[0])]
        sample = Text(f"{title}, with the tokens that have a label in [[ ]]:\n")
        for is_labelled, ids in runs[:_SAMPLE_RUNS]:
            text = tokenizer.decode(ids) if tokenizer is not None else f" {' '.join(map(str, ids))} "
            text = _printable(abridge(text))
            if len(text) > _SAMPLE_CHARACTERS:
                text = f"{text[: _SAMPLE_CHARACTERS // 2]} ... {text[-_SAMPLE_CHARACTERS // 2 :]}"
            sample.append(*((f"[[{text}]]", "green") if is_labelled else (text, "dim")))
        self._console.print(sample.append(" ..." * (len(runs) > _SAMPLE_RUNS)), end="\n\n")
