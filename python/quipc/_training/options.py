"""Checks the options of `compile` and `export`."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from quipc._errors import CompileError
from quipc._tracing.lengths import Buckets, Foresight

GivenBuckets = Sequence[int] | Mapping[Any, Sequence[int]] | Foresight | None


def choose_precision(precision: str | None, device: torch.device) -> str:
    if precision is None:
        return "bf16" if device.type == "cuda" else "fp32"
    return check_choice("precision", precision, ("bf16", "fp16", "fp32", "fp8"))


def check_buckets(buckets: object) -> Buckets | Foresight:
    if buckets is None or isinstance(buckets, Foresight):
        return buckets or []
    if isinstance(buckets, Mapping) and buckets:
        checked = {_check_dimension(key): check_lengths(lengths) for key, lengths in buckets.items()}
        if len(checked) < len(buckets):
            raise CompileError(f"buckets names one dimension twice: {list(buckets)}")
        return checked
    return check_lengths(buckets)


def _check_dimension(key: object) -> tuple[str, int]:
    name, dim = key if isinstance(key, tuple) and len(key) == 2 else (key, 1)
    if not isinstance(name, str):
        raise CompileError(f'a key of buckets must be a tensor\'s name, or a pair such as ("image", 2), not {key!r}')
    return name, check_integer(f"the dimension of {name} in buckets", dim, 1, 63)


def check_lengths(buckets: object) -> list[int]:
    """Returns them in ascending order."""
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
