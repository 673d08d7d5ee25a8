"""The package's entry points."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from quipc import _options
from quipc._archive import write_archive
from quipc._batch import BatchLayout
from quipc._budget import Budget, parse_budget
from quipc._errors import CompileError
from quipc._load import load_model
from quipc._optimizer import OptimizerLink
from quipc._planning import PlanOnlyTrainer
from quipc._python_state import training_modes
from quipc._tensors import ModelTensors
from quipc._trace import Objective, trace
from quipc._trainer import Trainer

__all__ = ["Trainer", "compile", "export", "load_model"]

LossFunction = Callable[[Any, Any], torch.Tensor]


def _objective(
    tensors: ModelTensors, loss_fn: LossFunction, example: Any, precision: str, micro_batches: int
) -> Objective:
    if not callable(loss_fn):
        raise CompileError(f"loss_fn must be a function of the model and a batch, not {type(loss_fn).__name__}")
    layout = BatchLayout(example, _options.check_integer("micro_batches", micro_batches, 1, 2**31 - 1))
    return Objective(tensors, loss_fn, layout, precision)


def compile(
    model: nn.Module,
    loss_fn: LossFunction,
    example_batch: Any,
    optimizer: torch.optim.Optimizer,
    *,
    precision: str | None = None,
    devices: Sequence[str | torch.device] | None = None,
    micro_batches: int = 1,
    accumulate: str = "mean",
    clip_grad_norm: float | None = None,
    memory_budget: Budget | Sequence[Budget] = None,
    placement: Mapping[str, int] | None = None,
    buckets: Sequence[int] | None = None,
    seed: int = 0,
    deterministic: bool = False,
    skip_nonfinite: bool = True,
    allow_unused: bool = False,
) -> Trainer:
    """Compiles `loss_fn(model, batch)`, its backward pass and the optimizer's update into one step.

    The model moves to the device, and its trainable parameters become views of the trainer's memory.
    Their values do not change, and a failure leaves the model and the optimizer untouched.
    A model on the meta device gives a trainer that has only its `plan`.
    docs/python.md describes each option.
    """
    _options.refuse_unsupported(placement=placement, buckets=buckets)
    tensors = ModelTensors(model)
    device = _options.choose_device(devices, may_be_absent=bool(tensors.first_on_meta))
    budget = parse_budget(memory_budget)
    precision = _options.choose_precision(precision, device)
    seed = _options.check_integer("seed", seed, -(2**63), 2**64 - 1)
    flags = [
        *_options.target_flags(device),
        f"--precision={precision}",
        f"--accumulate={_options.check_choice('accumulate', accumulate, ('mean', 'sum'))}",
        *_options.clipping_flags(clip_grad_norm),
        *_options.switch_flags(deterministic=deterministic, skip_nonfinite=skip_nonfinite, allow_unused=allow_unused),
    ]
    objective = _objective(tensors, loss_fn, example_batch, precision, micro_batches)
    link = OptimizerLink(optimizer, tensors)
    if tensors.first_on_meta:
        return PlanOnlyTrainer(objective, link, device, flags, budget)
    return Trainer(objective, link, device, flags, budget, seed, summed=accumulate == "sum")


def export(
    model: nn.Module,
    loss_fn: LossFunction,
    example_batch: Any,
    path: str | os.PathLike[str],
    *,
    precision: str | None = None,
    micro_batches: int = 1,
    buckets: Sequence[int] | None = None,
) -> None:
    """Writes the loss's training and evaluation graphs, with the weights if it has any, for `quipc compile`."""
    _options.refuse_unsupported(buckets=buckets)
    precision = _options.choose_precision(precision, _options.choose_device(None))
    objective = _objective(ModelTensors(model), loss_fn, example_batch, precision, micro_batches)
    write_archive(Path(path), objective, trace(objective, training_modes(model)), trace(objective, None))
