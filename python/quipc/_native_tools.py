"""Finds and runs the native compiler."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from quipc import _cuda
from quipc._errors import CompileError, Error, MemoryBudgetError

_OVER_BUDGET = re.compile(r"the step does not fit in .*?the least that would do is (\d+) bytes", re.DOTALL)


def native_file(relative: str) -> Path:
    path = Path(__file__).parent / "_native" / relative
    if not path.exists():
        raise Error(f"{path} is missing: run scripts/setup to build quipc")
    return path


def run_compiler(archive: Path, options: list[str], budget: int | None) -> tuple[bytes, list[str]]:
    """Returns the compiler's output and its warnings."""
    output = archive.with_suffix(".out")
    command = [str(native_file("bin/quipc")), "compile", str(archive), "-o", str(output)]
    if budget is not None:
        command.append(f"--memory-budget={budget}")
    process = subprocess.run(
        [*command, "--diagnostics=json", *_cuda.nvrtc_flags(), *options],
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


def main() -> None:
    """The `quipc` command."""
    arguments = sys.argv[1:]
    if arguments[:1] == ["finetune"]:
        from quipc._finetune.command import finetune

        sys.exit(finetune(arguments[1:]))
    try:
        if arguments[:1] == ["compile"] and not any(a.lstrip("-").startswith("nvrtc") for a in arguments):
            arguments[1:1] = _cuda.nvrtc_flags()
        if release := _cuda.find_release():
            os.environ[_cuda.VARIABLE] = release.major
        os.execv(native_file("bin/quipc"), ["quipc", *arguments])
    except Error as error:
        sys.exit(f"quipc: error: {error}")
