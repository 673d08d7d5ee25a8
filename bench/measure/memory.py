"""The GPU memory that this process holds beside PyTorch's tensors, whatever other processes do."""

import os

import pynvml
import torch

from workloads.base import GIB


def in_gib(size: int) -> float:
    return round(size / GIB, 3)


def bytes_outside_pytorch() -> int:
    """All that the driver has handed this process, less what PyTorch's allocator holds."""
    pynvml.nvmlInit()
    cards = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    processes = [process for card in cards for process in pynvml.nvmlDeviceGetComputeRunningProcesses(card)]
    own: list[int] = [process.usedGpuMemory for process in processes if process.pid == os.getpid()]
    if not own:
        raise RuntimeError("the driver does not list this process: in a container, share the host's process ids")
    return sum(own) - sum(map(torch.cuda.memory_reserved, range(torch.cuda.device_count())))
