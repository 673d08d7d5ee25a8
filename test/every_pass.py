# Every pass describes itself with an example, and has a test named after it that runs it alone.
# RUN: %python %s

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).parent
# An example is an indented block, and shows the IR before and after.
EXAMPLE = re.compile(r"\n\n {8}\S.*\n\n {4}\S.*\n\n {8}\S", re.DOTALL)


def read_descriptions():
    """By the flag of each pass."""
    tablegen = Path(shutil.which("llvm-tblgen")).resolve()
    command = [tablegen, "--dump-json", f"-I{tablegen.parents[1]}/include", TESTS.parent / "include/quipc/Passes.td"]
    records = json.loads(subprocess.check_output(command))
    return {records[name]["argument"]: records[name]["description"] for name in records["!instanceof"]["Pass"]}


def runs_alone(test, flag, flags):
    lines = "\n".join(re.findall(r"// RUN[:](.*)", test.read_text())).replace("\\\n", " ")
    commands = re.findall(r"quipc-opt[^|&\n]*", lines)
    return any(set(re.findall(r"--([\w-]+)", command)) & flags == {flag} for command in commands)


def find_faults():
    descriptions = read_descriptions()
    if not descriptions:
        yield "Passes.td has no passes"
    for flag, description in descriptions.items():
        if not EXAMPLE.search(description):
            yield f"{flag} needs a description with an example before and after"
        name = re.sub("^(quip|qexec)-", "", flag) + ".mlir"
        if not any(runs_alone(test, flag, set(descriptions)) for test in TESTS.glob(f"*/{name}")):
            yield f"{flag} needs a test {name} that runs it alone"


sys.exit("\n".join(find_faults()) or None)
