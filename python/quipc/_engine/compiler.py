"""Runs the native compiler."""

import functools
import gc
import json
import subprocess
from pathlib import Path

from quipc._engine import cuda
from quipc._engine.files import native_file
from quipc._errors import CompileError, Error, MemoryBudgetError


def run_compiler(archive: Path, options: list[str]) -> tuple[bytes, list[str]]:
    """Returns the compiler's output and its warnings."""
    output = archive.with_suffix(".out")
    command = [str(native_file("bin/quipc")), "compile", str(archive), "-o", str(output)]
    with subprocess.Popen(
        [*command, "--diagnostics=json", *cuda.nvrtc_flags(), *options],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        errors="replace",
    ) as process:
        try:
            gc.collect(1)  # what the trace has left, which now costs no time
            _, messages = process.communicate()
        finally:
            process.kill()
    errors: list[str] = []
    warnings: list[str] = []
    least_bytes = None
    for line in filter(None, messages.split("\n")):
        try:
            diagnostic = json.loads(line)
            (errors if diagnostic["severity"] == "error" else warnings).append(diagnostic["message"])
            least_bytes = diagnostic.get("least_bytes", least_bytes)
        except (ValueError, TypeError, KeyError):  # a crash report, or a tool that the compiler ran
            (errors if process.returncode else warnings).append(line)
    if process.returncode not in (0, 1):
        errors.insert(0, f"the compiler ended with status {process.returncode}")
    if process.returncode:
        message = "\n".join(errors)
        raise CompileError(message) if least_bytes is None else MemoryBudgetError(message, least_bytes)
    return output.read_bytes(), warnings


@functools.cache
def imported_ops() -> dict[str, str]:
    """The family of each op that has a rule. A name without an overload stands for all."""
    process = subprocess.run([native_file("bin/quipc"), "ops"], capture_output=True, text=True, check=False)
    if process.returncode:
        raise Error(f"`quipc ops` ended with status {process.returncode}: {process.stderr.strip()}")
    return {name: family for family, name in (line.split("\t") for line in process.stdout.splitlines())}
