"""Lets idle cores compile the modules that are about to be imported, where packages have come without bytecode.

uv installs them so, and in a read-only image they stay so. Every start then spends ten seconds on compiling PyTorch
and transformers. This file is also the helper's script, so it imports only the standard library.
"""

import contextlib
import functools
import importlib.util
import marshal
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

_MOST_WORKERS = 12
# Then the imports are over, and the helper gives its memory back.
_IDLE_SECONDS = 60
# Only those that are sure to run. A wrong guess costs nothing but a worker's time.
_IMPORT = re.compile(r"^(?:import ([\w.]+)|from (\.*)([\w.]*) import (\([^)]*\)|.*))", re.MULTILINE)
_PACKAGE = "/__init__.py"
_is_file = functools.cache(os.path.isfile)


def _name_of(path: str, source: bytes) -> str:
    return importlib.util.source_hash(os.fsencode(path) + source).hex()


def _files_of(roots: Sequence[str], module: str) -> Iterator[str]:
    """Those of its packages too."""
    for part in filter(None, module.split(".")):
        files = (f"{root}/{part}{ending}" for root in roots for ending in (_PACKAGE, ".py"))
        if (found := next(filter(_is_file, files), None)) is None:
            return
        yield found
        roots = [found.removesuffix(_PACKAGE)] if found.endswith(_PACKAGE) else []


def _imported_by(path: str, roots: Sequence[str]) -> Iterator[str]:
    with contextlib.suppress(OSError, IndexError):
        for plain, dots, package, names in _IMPORT.findall(Path(path).read_text("latin-1")):
            start = [str(Path(path).parents[len(dots) - 1])] if dots else roots
            for module in [plain] if plain else [package, *(f"{package}.{n}" for n in re.findall(r"\w+", names))]:
                yield from _files_of(start, module)


def _uncompiled(path: str, roots: Sequence[str], seen: set[str]) -> Iterator[str]:
    """A file and all that it imports, in the order in which Python will need them."""
    waiting = [path]
    while waiting:
        if (path := waiting.pop()) not in seen:
            seen.add(path)
            if not _is_file(importlib.util.cache_from_source(path)):
                yield path
                waiting += reversed(dict.fromkeys(_imported_by(path, roots)))


def _compile_into(folder: str, path: str) -> None:
    source = Path(path).read_bytes()
    partial = Path(folder, str(os.getpid()))
    partial.write_bytes(marshal.dumps(compile(source, path, "exec", dont_inherit=True)))
    partial.replace(Path(folder, _name_of(path, source)))


def _serve(folder: str, workers: str, *roots: str) -> None:
    """Reads paths of files until its input ends, which it does however the command does."""
    import multiprocessing

    os.nice(10)
    seen: set[str] = set()
    try:
        with multiprocessing.get_context("fork").Pool(int(workers)) as pool:
            signal.signal(signal.SIGALRM, lambda *_: sys.exit())
            for line in sys.stdin.buffer:
                signal.alarm(_IDLE_SECONDS)
                for path in _uncompiled(os.fsdecode(line[:-1]), roots, seen):
                    pool.apply_async(_compile_into, (folder, path))
    finally:
        shutil.rmtree(folder)


class _Helper:
    def __init__(self, workers: int, expected: Sequence[str], ending: contextlib.ExitStack) -> None:
        roots = list(map(os.path.abspath, sys.path))
        self._folder = tempfile.mkdtemp(prefix="quipc-bytecode-")
        ending.callback(shutil.rmtree, self._folder, ignore_errors=True)
        process = subprocess.Popen(
            [sys.executable, "-S", "-P", *["-O"] * sys.flags.optimize, __file__, self._folder, str(workers), *roots],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # or Ctrl-C would end it before it has cleaned up
        )
        self._process = ending.enter_context(process)
        for path in (path for module in expected for path in _files_of(roots, module)):
            self._ask_for(path)

    def _ask_for(self, path: str) -> None:
        assert self._process.stdin
        self._process.stdin.write(os.fsencode(path) + b"\n")

    def dismiss(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()

    def take(self, path: str, source: bytes) -> Any:
        """The file's code if that is ready. If not, at least that of its imports may soon be."""
        try:
            return marshal.loads(Path(self._folder, _name_of(path, source)).read_bytes())
        except FileNotFoundError:
            self._ask_for(path)
            return None


def _count_workers() -> int:
    from quipc._support.cores import cores_of_rank  # the helper runs this file without the package

    return min(cores_of_rank() - 1, _MOST_WORKERS)


@contextlib.contextmanager
def compiling_ahead(expected: Sequence[str]) -> Iterator[Callable[[], None]]:
    """Nothing happens until a module has no bytecode. The `expected` modules are then compiled first.

    Gives a function for when the imports are over, so that the helper need not be waited for at the end.
    """
    from unittest import mock  # the helper starts faster without it

    original, workers = SourceFileLoader.source_to_code, _count_workers()
    with contextlib.ExitStack() as stack:

        @functools.cache
        def start_helper() -> _Helper | None:
            with contextlib.suppress(OSError):
                return _Helper(workers, expected, stack)
            return None

        def source_to_code(loader: Any, source: Any, path: Any, *more: Any, **options: Any) -> Any:
            if isinstance(source, bytes) and isinstance(path, str) and not options and (helper := start_helper()):
                with contextlib.suppress(OSError, ValueError):  # it has ended
                    if code := helper.take(path, source):
                        return code
            return original(loader, source, path, *more, **options)

        def dismiss() -> None:
            if start_helper.cache_info().currsize and (helper := start_helper()):
                helper.dismiss()

        if workers > 0:
            stack.enter_context(mock.patch.object(SourceFileLoader, "source_to_code", source_to_code))
        yield dismiss


if __name__ == "__main__":
    _serve(*sys.argv[1:])
