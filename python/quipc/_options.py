"""Checks the options of `compile` and `export`."""

import math
import numbers
from collections.abc import Sequence

import torch

from quipc._errors import CompileError

Device = str | torch.device


def refuse_unsupported(**options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise CompileError(f"{name} is not supported by this version of quipc")


def is_present(device: torch.device) -> bool:
    return device.type == "cpu" or (device.index or 0) < torch.cuda.device_count()


def choose_device(devices: Sequence[Device] | None, *, may_be_absent: bool = False) -> torch.device:
    if devices is None:
        devices = ["cuda:0" if torch.cuda.is_available() else "cpu"]
    if not isinstance(devices, list | tuple) or not devices:
        raise CompileError(f'devices must be a list such as ["cuda:0"], not {devices!r}')
    if len(devices) > 1:
        raise CompileError("several devices are not supported by this version of quipc")
    try:
        device = torch.device(devices[0])
    except (RuntimeError, TypeError) as error:
        raise CompileError(f'{devices[0]!r} is not a device such as "cuda:0" or "cpu"') from error
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise CompileError(f'the device {device} is not supported: use "cuda:N" or "cpu"')
    if not is_present(device):
        if may_be_absent:
            return device
        raise CompileError(f"there is no device {device}: PyTorch sees {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def choose_precision(precision: str | None, device: torch.device) -> str:
    if precision is None:
        return "bf16" if device.type == "cuda" else "fp32"
    if precision == "fp16":
        raise CompileError('precision="fp16" is not supported by this version of quipc: use "bf16"')
    return check_choice("precision", precision, ("bf16", "fp32"))


def check_choice(name: str, value: str, choices: tuple[str, ...]) -> str:
    if value not in choices:
        raise CompileError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")
    return value


def check_integer(name: str, value: object, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise CompileError(f"{name} must be an integer from {least} to {most}, not {value!r}")
    return int(value)


def target_flags(device: torch.device) -> list[str]:
    if device.type == "cpu":
        return ["--target=cpu"]
    if not is_present(device):
        return ["--target=cuda"]
    major, minor = torch.cuda.get_device_capability(device)
    # The artifact never leaves this card, so it needs no PTX for others.
    return ["--target=cuda", f"--gpu-arch={major}{minor}", "--ptx=false"]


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
