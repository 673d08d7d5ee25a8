"""Reads `memory_budget`, and works out its default."""

import numbers
import re
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import torch

from quipc._errors import CompileError
from quipc._memory import can_lend
from quipc._tensors import ModelTensors

# What a GPU needs beyond the plan: 2% of it for rounded allocations, and a fixed part for code and graphs.
PLAN_MARGIN = 0.02
DRIVER_OVERHEAD = 128 * 2**20

_UNITS = {
    "b": 1,
    **{f"{prefix}b": 1000**power for power, prefix in enumerate("kmgt", 1)},
    **{f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgt", 1)},
}
_SIZE = re.compile(rf"\s*(\d+(?:\.\d+)?)\s*({'|'.join(_UNITS)})\s*", re.ASCII | re.IGNORECASE)

Budget = int | float | str | None


def parse_budget(budget: object) -> int | None:
    """The bytes for the one device, or None for the default."""
    if isinstance(budget, list | tuple):
        if len(budget) != 1:
            raise CompileError(f"memory_budget lists {len(budget)} budgets for 1 device")
        (budget,) = budget
    if budget is None:
        return None
    size = 0
    if isinstance(budget, str) and (match := _SIZE.fullmatch(budget)):
        size = int(Fraction(match[1]) * _UNITS[match[2].lower()])
    elif isinstance(budget, numbers.Real) and not isinstance(budget, bool) and abs(float(budget)) < 2**63:
        size = int(float(budget))
    if not 0 < size < 2**63:
        raise CompileError(
            f'memory_budget must be a positive number of bytes, or a size such as "20GiB" or "512 MB", not {budget!r}'
        )
    return size


def _free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    return int(Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0]) * 1024


def _released_bytes(tensors: list[torch.Tensor], device: torch.device) -> int:
    """What the device gets back once these tensors have moved into the runtime."""
    if device.type == "cpu":
        return sum(tensor.nbytes for tensor in tensors)
    # PyTorch can return a segment to the driver only when nothing else lives in it.
    leaving = {tensor.untyped_storage().data_ptr() for tensor in tensors}
    return sum(
        segment["total_size"]
        for segment in torch.cuda.memory_snapshot()
        if segment["device"] == device.index
        and {block["address"] in leaving for block in segment["blocks"] if block["state"] != "inactive"} == {True}
    )


class Room(NamedTuple):
    """The largest plan that a device can take."""

    now: int
    # Once the model's own copy of the trainable weights is gone. This is the default budget.
    after_moving: int


def measure_room(tensors: ModelTensors, read: set[str], device: torch.device) -> Room:
    """`read` names the tensors that the plan counts."""
    room, leaving = _free_bytes(device) - DRIVER_OVERHEAD, []
    for name, tensor in tensors.by_name.items():
        if name not in read:
            room -= tensor.nbytes if tensor.device != device else 0
        elif name not in tensors.trainable:
            room += tensor.nbytes if can_lend(tensor, device) else 0
        elif tensor.device == device:
            leaving.append(tensor)
    released = _released_bytes(leaving, device)
    return Room(*(max(1, int(size / (1 + PLAN_MARGIN))) for size in (room, room + released)))
