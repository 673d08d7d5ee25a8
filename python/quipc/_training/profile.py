"""Where a step's time goes, against what the device can do."""

import functools
import time
from collections.abc import Callable

import torch

from quipc._engine.runtime import Timing
from quipc._report import TRANSFERS, KernelTime, Profile
from quipc._verifying.reference import without_tf32

# Far larger than any cache.
_COPIED_BYTES = 2**28
_PRODUCT_SIZES = {"cpu": 512, "cuda": 4096}
_ROUNDS, _CALLS_IN_A_ROUND = 3, {"cpu": 1, "cuda": 10}


def _least_seconds(work: Callable[[], object], device: torch.device) -> float:
    times, calls = [], _CALLS_IN_A_ROUND[device.type]
    for _ in range(1 + _ROUNDS):
        start = time.perf_counter()
        for _ in range(calls):
            work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append((time.perf_counter() - start) / calls)
    return min(times[1:])


@functools.cache
def _copy_speed(device: torch.device) -> float:
    """The bytes that PyTorch's copy reads and writes in a second."""
    source, target = torch.zeros(2, _COPIED_BYTES, dtype=torch.uint8, device=device)
    return 2 * _COPIED_BYTES / _least_seconds(lambda: target.copy_(source), device)


@functools.cache
def _product_speed(device: torch.device, dtype_name: str) -> float:
    """The operations in a second of PyTorch's large matrix product. Random operands draw more power than zeros."""
    if dtype_name == "float8_e4m3fn":  # by the data sheets, as PyTorch has no public product for it
        return _product_speed(device, "bfloat16") * (2 if device.type == "cuda" else 1)
    size, dtype = _PRODUCT_SIZES[device.type], getattr(torch, dtype_name)
    if device.type == "cpu":  # that target widens 16-bit operands
        dtype = torch.promote_types(dtype, torch.float32)
    left, right = torch.randn(2, size, size, dtype=dtype, device=device, generator=torch.Generator(device))
    with without_tf32(), torch.autocast(device.type, enabled=False):
        return 2 * size**3 / _least_seconds(lambda: left @ right.T, device)


def _least_possible_seconds(timing: Timing, device: torch.device) -> float | None:
    if timing.kind in TRANSFERS:
        return None
    try:
        computing = timing.flops / _product_speed(device, timing.dtype) if timing.flops else 0.0
        return max(computing, timing.bytes / _copy_speed(device))
    except torch.OutOfMemoryError:  # the trainer may fill the card
        return None


def build_profile(timings: list[Timing], devices: list[torch.device]) -> Profile:
    kernels = []
    for timing in timings:
        seconds = max(timing.seconds, 1e-9)
        least = _least_possible_seconds(timing, devices[timing.device])
        kernels.append(
            KernelTime(
                device=timing.device,
                kind=timing.kind,
                name=timing.name,
                module=timing.module,
                milliseconds=seconds * 1e3,
                gigabytes_per_second=timing.bytes / seconds / 1e9,
                teraflops=timing.flops / seconds / 1e12,
                share_of_limit=None if least is None else least / seconds,
            )
        )
    torch.cuda.empty_cache()
    return Profile(tuple(kernels))
