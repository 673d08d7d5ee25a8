"""Checks the options of `attach`, and compiles with them."""

import bisect
import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from quipc._attach.backward_step import BackwardStep, NoOptimizer
from quipc._devices.cards import target_flags
from quipc._devices.choice import choose_devices
from quipc._devices.ranks import Ranks
from quipc._errors import CompileError, InputError
from quipc._tensors.model import ModelTensors
from quipc._tracing.batch import BatchLayout
from quipc._tracing.lengths import OnDemand, SureToVary
from quipc._tracing.trace import LossFunction, Objective
from quipc._training import options
from quipc._training.budget import free_bytes, parse_budgets, parse_host_budget
from quipc._training.compiler import Settings

# From 256 on, padding adds at most a quarter.
_LENGTHS = [32, 64, 128, 192, *(quarters << power for power in range(6, 22) for quarters in (4, 5, 6, 7))]
# What the trainer allocates later: `.grad` and two moments, and a share of the device to evaluate and generate in.
_COPIES_OF_WEIGHTS, _SHARE_FOR_EAGER_CALLS = 3, 0.15
_TRAINERS_OWN = {
    "precision": "its precision",
    "devices": "its device",
    "placement": "its device",
    "micro_batches": "its gradient accumulation",
    "accumulate": "its gradient accumulation",
    "clip_grad_norm": "its clipping",
    "skip_nonfinite": "its update",
    "allow_unused": "its update",
}


@dataclasses.dataclass(frozen=True)
class Options:
    budgets: list[int | None]
    host_budget: int | None
    lengths: OnDemand
    # The user's own buckets are lengths of single rows.
    may_join: bool
    seed: int | None
    deterministic: bool
    gpu: str | None

    def round_up(self, length: int) -> int:
        if length > self.lengths[-1]:
            raise InputError(f"a batch has the length {length}, and the largest of `buckets` is {self.lengths[-1]}")
        return self.lengths[bisect.bisect_left(self.lengths, length)]

    def round_down(self, length: int) -> int:
        return self.lengths[bisect.bisect_right(self.lengths, length) - 1]

    def compile(
        self,
        model: nn.Module,
        loss_fn: LossFunction,
        batch: Any,
        device: torch.device,
        precision: str,
        *,
        is_joined: bool,
    ) -> BackwardStep:
        """Each rank compiles alone, as the trainer's DDP combines their gradients."""
        tensors, alone, devices = ModelTensors(model), Ranks(), choose_devices([device], gpu=self.gpu)
        switches = {"deterministic": self.deterministic, "skip_nonfinite": precision == "fp16", "allow_unused": True}
        flags = [*target_flags(devices, self.gpu, alone), f"--precision={precision}", *options.switch_flags(**switches)]
        weights = sum(tensors.by_name[name].nbytes for name in tensors.trainable)
        reserved = _COPIES_OF_WEIGHTS * weights + int(_SHARE_FOR_EAGER_CALLS * free_bytes(devices[0]))
        lengths = SureToVary(self.lengths) if is_joined else self.lengths
        objective = Objective(tensors, loss_fn, BatchLayout(batch, 1, lengths, "mean", 1), precision)
        settings = Settings(devices, flags, self.budgets, self.seed, reserved, self.host_budget)
        return BackwardStep(objective, NoOptimizer(tensors), settings, alone)


def check_options(
    memory_budget: object,
    host_budget: object,
    buckets: object,
    seed: object,
    deterministic: bool,
    gpu: str | None,
    others: dict[str, Any],
) -> Options:
    for name in others:
        if name not in _TRAINERS_OWN:
            raise TypeError(f"attach() got an unexpected keyword argument {name!r}")
        raise CompileError(
            f"quipc.attach does not take {name}, as the trainer's own settings decide {_TRAINERS_OWN[name]}"
        )
    options.switch_flags(deterministic=deterministic)
    lengths = _LENGTHS if buckets is None else options.check_lengths(buckets)
    seed = None if seed is None else options.check_integer("seed", seed, -(2**63), 2**64 - 1)
    budgets = parse_budgets(memory_budget, 1)
    return Options(
        budgets,
        parse_host_budget(host_budget),
        OnDemand(sorted({1, *lengths})),
        buckets is None,
        seed,
        deterministic,
        gpu,
    )


def refuse_settings(trainer: object, problems: Mapping[str, object]) -> None:
    """Takes each setting's description, with whether the trainer has it."""
    if found := [setting for setting, is_set in problems.items() if is_set]:
        raise CompileError(f"quipc.attach cannot compile this {type(trainer).__name__}: it has {'; and '.join(found)}")
