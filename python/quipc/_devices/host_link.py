"""Measures how fast a GPU copies to the host's memory and back."""

import functools
import math

import torch

_PROBE_BYTES, _PROBES = 16 * 2**20, 4
# Each generation or width of a link doubles this, in GB/s. Rounding to those gives every run the same plan.
_SLOWEST = 22 / 32


def _time_copy(destination: torch.Tensor, source: torch.Tensor) -> float:
    """In seconds. The second of two, which does not wait for its launch."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for event in (start, end):
        destination.copy_(source, non_blocking=True)
        event.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000


def round_speed(speed: float) -> float:
    return _SLOWEST * 2.0 ** max(0, round(math.log2(speed / _SLOWEST)))


@functools.cache
def gigabytes_per_second(device: torch.device) -> float:
    """Of the slower direction."""
    with torch.cuda.device(device):
        host = torch.empty(_PROBE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
        card = torch.empty_like(host, device=device)
        seconds = max(min(_time_copy(*sides) for _ in range(_PROBES)) for sides in ((card, host), (host, card)))
    del card
    torch.cuda.empty_cache()  # the budget counts on that memory
    return round_speed(_PROBE_BYTES / seconds / 1e9)
