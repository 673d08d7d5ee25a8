"""Runs clang-tidy on each source of a finished build, unless the same input has passed before.

Usage: clang_tidy.py BUILD_FOLDER
"""

import functools
import hashlib
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CLANG_TIDY = "clang-tidy-22"
ROOT = Path(__file__).resolve().parents[1]
PASSED = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "quipc-clang-tidy"


def digest(data: bytes) -> bytes:
    """The same in every checkout."""
    return hashlib.sha256(data.replace(bytes(ROOT), b"")).digest()


@functools.cache
def file_digest(path: Path) -> bytes:
    return digest(path.read_bytes())


def read_dependencies(build: Path) -> dict[str, list[Path]]:
    """For each object file, every file that the compiler read for it."""
    listing = subprocess.check_output(["ninja", "-C", build, "-t", "deps"], text=True)
    resolve = functools.cache(lambda name: (build / name.strip()).resolve())
    records = (record.splitlines() for record in listing.split("\n\n") if record.strip())
    # A precompiled header differs from build to build, and its own inputs are listed too.
    return {
        title.partition(": #deps")[0]: [resolve(name) for name in names if not name.endswith(".pch")]
        for title, *names in records
    }


def object_of(command: str) -> str:
    words = shlex.split(command)
    return words[words.index("-o") + 1]


def main(build: Path) -> int:
    tool = subprocess.check_output([CLANG_TIDY, "--version"]).splitlines()[0] + file_digest(ROOT / ".clang-tidy")
    dependencies = read_dependencies(build)
    entries = json.loads((build / "compile_commands.json").read_text())
    commands = {Path(entry["file"]).resolve(): entry["command"] for entry in entries}
    sources = [source for source in commands if not source.is_relative_to(build)]
    if unbuilt := [source for source in sources if object_of(commands[source]) not in dependencies]:
        sys.exit(f"{unbuilt[0]} has not been built: run scripts/setup")
    PASSED.mkdir(parents=True, exist_ok=True)

    def check(source: Path) -> bool:
        inputs = [tool, commands[source].encode(), *map(file_digest, dependencies[object_of(commands[source])])]
        marker = PASSED / digest(b"".join(inputs)).hex()
        if marker.exists():
            return True
        process = subprocess.run([CLANG_TIDY, "--quiet", "-p", str(build), str(source)], capture_output=True, text=True)
        if process.returncode:
            print(process.stdout + process.stderr, flush=True)
            return False
        marker.touch()
        return True

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = sum(pool.map(check, sources))
    print(f"clang-tidy: {passed} of {len(sources)} files pass")
    return 0 if passed == len(sources) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve()))
