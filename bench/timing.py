"""Times steps, and lists their kernels."""

import re
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

Step = Callable[[], object]

_ROUND_SECONDS = 0.2
_LIBRARY_KERNEL = re.compile("cudnn|cutlass|flash|fmha|gemm|nvjet|sdpa|splitk", re.IGNORECASE)
_KERNELS_SHOWN = 30


class Kernel(NamedTuple):
    milliseconds: float
    launches: int
    name: str


def _wait_for_gpu() -> None:
    """quipc orders each step with PyTorch's streams, and its stages end a step together."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def seconds_per_step(step: Step, steps: int) -> float:
    _wait_for_gpu()
    start = time.perf_counter()
    for _ in range(steps):
        step()
    _wait_for_gpu()
    return (time.perf_counter() - start) / steps


def median_milliseconds(step: Step) -> float:
    """Over several rounds. Unless a step is very long, a round has several, which hide each other's launches."""
    estimate = seconds_per_step(step, 2)
    steps = 1 if estimate > 1 else max(3, round(_ROUND_SECONDS / estimate))
    rounds = 1 if not torch.cuda.is_initialized() else 7 if estimate < 0.1 else 3
    return round(statistics.median(seconds_per_step(step, steps) for _ in range(rounds)) * 1e3, 4)


def profile_kernels(step: Step) -> list[Kernel]:
    """The GPU's kernels and copies in one step, slowest first."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        seconds_per_step(step, 1)
    events = (event for event in profile.key_averages() if event.device_time_total)
    return sorted((Kernel(event.device_time_total / 1e3, event.count, event.key) for event in events), reverse=True)


def library_milliseconds(kernels: list[Kernel]) -> float:
    """The time of cuBLAS's GEMMs and of fused attention. Inductor's kernels have the names of the ops around them."""
    chosen = (k for k in kernels if _LIBRARY_KERNEL.search(k.name) and not k.name.startswith("triton_"))
    return round(sum(kernel.milliseconds for kernel in chosen), 3)


def print_kernels(title: str, kernels: list[Kernel]) -> None:
    print(f"{title}\n{'ms':>9} {'launches':>8}  kernel, of {sum(kernel.milliseconds for kernel in kernels):.3f} ms")
    for milliseconds, launches, name in kernels[:_KERNELS_SHOWN]:
        print(f"{milliseconds:9.3f} {launches:8}  {name[:100]}")
