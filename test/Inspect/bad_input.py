# RUN: rm -rf %t && %python %s %t
import ctypes
import subprocess
import sys
from pathlib import Path

from archive import Graph, write

folder = Path(sys.argv[1])
graph = Graph()
archive = write(
    "model", graph.archive(graph.op("mul.Tensor", "2xf32", graph.input("2xf32"), other=graph.parameter("w", "2xf32")))
)
artifact, output = folder / "model.quip", folder / "report"
subprocess.run(["quipc", "compile", archive, "--target=cpu", "-o", artifact], check=True)
sound = artifact.read_bytes()
output.write_text("kept")


def refused(message, *arguments):
    result = subprocess.run(["quipc", "inspect", *arguments], text=True, capture_output=True, check=False)
    assert (result.returncode, result.stdout) == (1, ""), result
    assert message in result.stderr, result


def damaged(message, contents):
    assert contents != sound
    path = folder / "damaged.quip"
    path.write_bytes(contents)
    for flags in [], ["--json"], ["--html"]:
        refused(f"error: cannot inspect '{path}': {message}", path, "-o", output, *flags)


def edited(old, new):
    """With the checksum that a file ends in."""
    checksum = ctypes.CDLL("libxxhash.so.0").XXH3_64bits
    checksum.restype = ctypes.c_uint64
    body = sound[:-8].replace(old, new)
    return body + checksum(body, ctypes.c_size_t(len(body))).to_bytes(8, "little")


refused("missing.quip': No such file", folder / "missing.quip")
refused("Is a directory", folder)
refused("choose one of --json and --html", artifact, "--json", "--html")
refused("cannot write", artifact, "-o", folder / "missing" / "report")
refused("-o names the artifact itself", artifact, "-o", artifact)
damaged("this is not a .quip file", b"")
damaged("this is not a .quip file", archive.read_bytes())
damaged("the .quip file is truncated or damaged", sound[: len(sound) // 2])
damaged("the .quip file is truncated or damaged", sound.replace(b"arena_b", b"arena-b"))
damaged("its plan is damaged", edited(b'"devices":', b'"devices";'))
damaged("its plan is damaged: missing value at plan.devices[0].arena_bytes", edited(b"arena_b", b"arena-b"))
plan = sound[sound.index(b'"devices":') :][:300]
damaged("its plan is damaged: nests deeper than the limit", edited(plan, b"[" * len(plan)))
assert output.read_text() == "kept"
assert artifact.read_bytes() == sound
