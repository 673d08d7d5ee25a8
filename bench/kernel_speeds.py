"""Times a workload's generated kernels one at a time, and compares their GB/s with a device copy's.

A kernel's bytes are those of its operands, so one that gathers a few rows of a table looks faster than it is.
Launches rotate through enough copies of the operands to defeat the cache.
"""

import argparse
import ctypes
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver, nvrtc  # type: ignore[import-untyped]

import quipc
from catalog import WORKLOADS
from table import print_table

TYPES = {
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "float": torch.float32,
    "double": torch.float64,
    "bool": torch.bool,
    "i8": torch.int8,
    "i16": torch.int16,
    "i32": torch.int32,
    "i64": torch.int64,
}
# Far more than any card's cache.
ROTATED_BYTES = 2**29
FEWEST_BYTES = 2**25


class Kernel(NamedTuple):
    name: str
    source: str
    blocks: int
    threads: int
    shared_bytes: int
    operands: list[tuple[torch.dtype, int]]

    @property
    def size(self) -> int:
        return sum(dtype.itemsize * count for dtype, count in self.operands)


def parse_kernels(text: str) -> list[Kernel]:
    """Reads the output of `quipc compile --emit=cuda`."""
    generated, _, _ = text.partition("// A provider's file")  # those follow the last kernel, and need other headers
    prelude, *bodies = re.split(r"^(?=// <<<)", generated, flags=re.MULTILINE)
    kernels = []
    for body in bodies:
        ((*launch, signature, name),) = re.findall(r"// <<<(\d+), (\d+), (\d+)>>>(.*)\n.*?(\w+_\d+x\d+)\(", body)
        blocks, threads, shared_bytes = map(int, launch)
        operands = [(TYPES[element], int(count)) for element, count in re.findall(r"(\w+)\[(\d+)\]", signature)]
        kernels.append(Kernel(name, prelude + body, blocks, threads, shared_bytes, operands))
    return kernels


def check(answer: tuple[Any, ...]) -> Any:
    """NVIDIA's bindings give a status, and then any result."""
    if answer[0]:
        raise RuntimeError(repr(answer[0]))
    return answer[-1]


def build(kernel: Kernel) -> bytes:
    architecture = "--gpu-architecture=sm_{}{}".format(*torch.cuda.get_device_capability())
    options = [option.encode() for option in (architecture, "--std=c++17", "--fmad=false", "--minimal")]
    program = check(nvrtc.nvrtcCreateProgram(kernel.source.encode(), b"kernel.cu", 0, [], []))
    check(nvrtc.nvrtcCompileProgram(program, len(options), options))
    cubin = b" " * int(check(nvrtc.nvrtcGetCUBINSize(program)))
    check(nvrtc.nvrtcGetCUBIN(program, cubin))
    return cubin


def make_operand(dtype: torch.dtype, count: int) -> torch.Tensor:
    if dtype.is_floating_point:
        return torch.randn(count, dtype=dtype, device="cuda")
    limits = (1, 2) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return torch.randint(*limits, (count,), dtype=dtype, device="cuda")


def seconds_per_launch(launches: Sequence[Callable[[], object]]) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        for launch in launches:
            launch()
        graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(6)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    milliseconds: float = statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:]))
    return milliseconds / 1e3 / len(launches)


def time_kernel(kernel: Kernel, cubin: bytes) -> float:
    copies = [[make_operand(*operand) for operand in kernel.operands] for _ in range(ROTATED_BYTES // kernel.size + 1)]
    function = check(driver.cuModuleGetFunction(check(driver.cuModuleLoadData(cubin)), kernel.name.encode()))
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    check(driver.cuFuncSetAttribute(function, limit, kernel.shared_bytes))

    def prepare(operands: list[torch.Tensor]) -> Callable[[], object]:
        arguments = tuple(operand.data_ptr() for operand in operands), (ctypes.c_void_p,) * len(operands)
        grid = kernel.blocks, 1, 1, kernel.threads, 1, 1, kernel.shared_bytes
        return lambda: check(
            driver.cuLaunchKernel(function, *grid, torch.cuda.current_stream().cuda_stream, arguments, 0)
        )

    return seconds_per_launch([prepare(operands) for operands in copies] * 2)


def measure_copy() -> float:
    """Bytes read and written per second, by the driver's copy or by a kernel, whichever is faster."""
    source = make_operand(torch.float32, ROTATED_BYTES // 4)
    target = torch.empty_like(source)
    ways = (lambda: target.copy_(source), lambda: torch.neg(source, out=target))
    ways[1]()  # loads the kernel, which a capture cannot
    return 2 * ROTATED_BYTES / min(seconds_per_launch([way] * 4) for way in ways)


def emit_kernels(workload: str) -> list[Kernel]:
    entry = WORKLOADS[workload]
    with torch.device("meta"):
        model, loss_fn, batch, _ = entry(layers=2) if "layers" in entry.description.SIZES else entry()
    with tempfile.TemporaryDirectory() as folder:
        archive = Path(folder) / "model.pt2"
        quipc.export(model, loss_fn, batch, archive, precision="bf16")
        command = [sys.executable, "-m", "quipc", "compile", str(archive), "--emit=cuda"]
        return parse_kernels(subprocess.check_output(command, text=True))


def main() -> None:
    parser = argparse.ArgumentParser("bench/kernels", description=__doc__)
    parser.add_argument("workload", nargs="?", default="quip-7b", choices=WORKLOADS)
    parser.add_argument("--only", default="decode|hadamard", help="a pattern for the kernels' names")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("the benchmark needs an NVIDIA GPU, and PyTorch sees none")

    kernels = [
        k for k in emit_kernels(arguments.workload) if re.search(arguments.only, k.name) and k.size >= FEWEST_BYTES
    ]
    copy = measure_copy()
    rows = []
    with ThreadPoolExecutor() as pool:
        for kernel, cubin in zip(kernels, pool.map(build, kernels), strict=True):
            seconds = time_kernel(kernel, cubin)
            rate = kernel.size / seconds
            figures = {"MB": kernel.size / 1e6, "µs": seconds * 1e6, "GB/s": rate / 1e9, "% of copy": 100 * rate / copy}
            rows.append({"kernel": kernel.name} | {name: round(figure) for name, figure in figures.items()})
    print(f"{torch.cuda.get_device_name()}: a copy moves {copy / 1e9:.0f} GB/s")
    print_table({name: name for name in ("kernel", "MB", "µs", "GB/s", "% of copy")}, rows)


if __name__ == "__main__":
    main()
