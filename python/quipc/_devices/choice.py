"""Chooses the devices that a user has named, or the default ones."""

import os
from collections.abc import Sequence

import torch

from quipc._devices.cards import find_obstacle, is_present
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
