"""Checks the options of `compile` and `export`."""

import math
import numbers
import os
from collections.abc import Mapping, Sequence

import torch
from torch import nn

from quipc._cards import find_obstacle, is_present
from quipc._errors import CompileError

Device = str | torch.device


def default_device_type() -> str:
    """The CPU only on a machine that has no card to use."""
    if obstacle := find_obstacle():
        raise CompileError(
            f"this machine has an NVIDIA GPU that PyTorch cannot use: {obstacle}. "
            "To run on the CPU instead, name it as the device"
        )
    return "cuda" if torch.cuda.is_available() else "cpu"


def _default_device(gpu: object) -> str:
    if gpu is None and default_device_type() == "cpu":
        return "cpu"
    # A launcher may have hidden the other ranks' GPUs.
    return f"cuda:{int(os.environ.get('LOCAL_RANK') or 0) % max(torch.cuda.device_count(), 1)}"


def choose_devices(
    devices: Sequence[Device] | None, *, may_be_absent: bool = False, gpu: object = None
) -> list[torch.device]:
    if devices is None:
        devices = [_default_device(gpu)]
    if not isinstance(devices, list | tuple) or not devices:
        raise CompileError(f'devices must be a list such as ["cuda:0"], not {devices!r}')
    chosen = [_parse_device(device, may_be_absent) for device in devices]
    if len({device.type for device in chosen}) > 1:
        raise CompileError(f"devices must be all GPUs or all the CPU, not {list(map(str, chosen))}")
    return chosen


def choose_device(devices: Sequence[Device] | None) -> torch.device:
    return choose_devices(devices)[0]


def _parse_device(name: Device, may_be_absent: bool) -> torch.device:
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError) as error:
        raise CompileError(f'{name!r} is not a device such as "cuda:0" or "cpu"') from error
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise CompileError(f'the device {device} is not supported: use "cuda:N" or "cpu"')
    if not is_present(device):
        if may_be_absent:
            return device
        reason = find_obstacle() or f"PyTorch sees {torch.cuda.device_count()} GPUs"
        raise CompileError(f"there is no device {device}: {reason}")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def choose_precision(precision: str | None, device: torch.device) -> str:
    if precision is None:
        return "bf16" if device.type == "cuda" else "fp32"
    return check_choice("precision", precision, ("bf16", "fp16", "fp32"))


def check_buckets(buckets: object) -> list[int]:
    """Returns them in ascending order."""
    if buckets is None:
        return []
    if not isinstance(buckets, list | tuple | range) or not buckets:
        raise CompileError(f"buckets must be a list of lengths such as [128, 512], not {buckets!r}")
    return sorted({check_integer("each bucket", bucket, 1, 2**31 - 1) for bucket in buckets})


def check_choice(name: str, value: str, choices: tuple[str, ...]) -> str:
    if value not in choices:
        raise CompileError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")
    return value


def check_integer(name: str, value: object, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise CompileError(f"{name} must be an integer from {least} to {most}, not {value!r}")
    return int(value)


def placement_flags(placement: object, model: nn.Module, devices: int) -> list[str]:
    if placement is None:
        return []
    if not isinstance(placement, Mapping):
        raise CompileError(f'placement must be a dict such as {{"model.layers.8": 1}}, not {placement!r}')
    paths = [path for path, _ in model.named_modules(remove_duplicate=False) if path]
    flags = []
    for path, device in placement.items():
        if path not in paths:
            # PEFT and other wrappers put their own names in front.
            longer = next((known for known in paths if known.endswith(f".{path}")), None)
            hint = f". Did you mean {longer!r}?" if longer else ""
            raise CompileError(f"placement names {path!r}, which is not a module of the model{hint}")
        flags.append(f"--placement={path}={check_integer(f'the placement of {path}', device, 0, devices - 1)}")
    return flags


def clipping_flags(limit: object) -> list[str]:
    if limit is None or limit == math.inf:
        return []
    if isinstance(limit, bool) or not isinstance(limit, numbers.Real) or not float(limit) > 0:
        raise CompileError(f"clip_grad_norm must be a positive number or None, not {limit!r}")
    return [f"--clip-grad-norm={float(limit)!r}"]


def switch_flags(**switches: object) -> list[str]:
    for name, value in switches.items():
        if not isinstance(value, bool):
            raise CompileError(f"{name} must be True or False, not {value!r}")
    return [f"--{name.replace('_', '-')}={str(value).lower()}" for name, value in switches.items()]
