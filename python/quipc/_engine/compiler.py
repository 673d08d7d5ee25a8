"""Runs the native compiler."""

import functools
import json
import re
import subprocess
from pathlib import Path

from quipc._engine import cuda
from quipc._engine.files import native_file
from quipc._errors import CompileError, Error, MemoryBudgetError

_OVER_BUDGET = re.compile(r"the step does not fit in .*?the least that would do is (\d+) bytes", re.DOTALL)


def run_compiler(archive: Path, options: list[str]) -> tuple[bytes, list[str]]:
    """Returns the compiler's output and its warnings."""
    output = archive.with_suffix(".out")
    command = [str(native_file("bin/quipc")), "compile", str(archive), "-o", str(output)]
    process = subprocess.run(
        [*command, "--diagnostics=json", *cuda.nvrtc_flags(), *options],
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        check=False,
    )
    errors: list[str] = []
    warnings: list[str] = []
    for line in filter(None, process.stderr.split("\n")):
        try:
            diagnostic = json.loads(line)
            (errors if diagnostic["severity"] == "error" else warnings).append(diagnostic["message"])
        except (ValueError, TypeError, KeyError):  # a crash report, or a tool that the compiler ran
            (errors if process.returncode else warnings).append(line)
    if process.returncode not in (0, 1):
        errors.insert(0, f"the compiler ended with status {process.returncode}")
    if process.returncode:
        message = "\n".join(errors)
        refusal = _OVER_BUDGET.search(message)
        raise MemoryBudgetError(message, int(refusal[1])) if refusal else CompileError(message)
    return output.read_bytes(), warnings


@functools.cache
def imported_ops() -> dict[str, str]:
    """The family of each op that has a rule. A name without an overload stands for all."""
    process = subprocess.run([native_file("bin/quipc"), "ops"], capture_output=True, text=True, check=False)
    if process.returncode:
        raise Error(f"`quipc ops` ended with status {process.returncode}: {process.stderr.strip()}")
    return {name: family for family, name in (line.split("\t") for line in process.stdout.splitlines())}
