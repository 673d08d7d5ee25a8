"""`quipc.compile` and `quipc.export`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from quipc._binding.optimizer import OptimizerLink, Optimizers
from quipc._devices.cards import target_flags
from quipc._devices.choice import choose_device, choose_devices
from quipc._devices.ranks import Ranks, count_ranks
from quipc._errors import CompileError
from quipc._tensors.model import ModelTensors
from quipc._tracing.archive import Entries, Entry, serialize_graph, write_archive
from quipc._tracing.batch import BatchLayout
from quipc._tracing.image_grids import deciding_keys
from quipc._tracing.modes import training_modes
from quipc._tracing.trace import LossFunction, Objective, Trace, trace
from quipc._training import options
from quipc._training.budget import Budget, Sparing, parse_budgets, parse_host_budget
from quipc._training.compiler import Settings, add_graphs, first_that_traces
from quipc._training.planning import PlanOnlyTrainer
from quipc._training.trainer import Trainer


def _objective(
    tensors: ModelTensors,
    loss_fn: LossFunction,
    example: Any,
    precision: str,
    micro_batches: int,
    buckets: options.GivenBuckets,
    accumulate: str,
    ranks: int,
) -> Objective:
    if not callable(loss_fn):
        raise CompileError(f"loss_fn must be a function of the model and a batch, not {type(loss_fn).__name__}")
    layout = BatchLayout(
        example,
        options.check_integer("micro_batches", micro_batches, 1, 2**31 - 1),
        options.check_buckets(buckets),
        options.check_choice("accumulate", accumulate, ("mean", "average", "sum")),
        options.check_integer("ranks", ranks, 1, 2**20),
        deciding_keys(tensors.model),
    )
    return Objective(tensors, loss_fn, layout, precision)


def compile(
    model: nn.Module,
    loss_fn: LossFunction,
    example_batch: Any,
    optimizer: Optimizers,
    *,
    precision: str | None = None,
    devices: Sequence[str | torch.device] | None = None,
    gpu: str | None = None,
    micro_batches: int = 1,
    accumulate: str = "mean",
    clip_grad_norm: float | None = None,
    memory_budget: Budget | Sequence[Budget] = None,
    host_budget: Budget | Sparing = None,
    placement: Mapping[str, int] | None = None,
    buckets: options.GivenBuckets = None,
    seed: int | None = None,
    deterministic: bool = False,
    skip_nonfinite: bool = True,
    allow_unused: bool = False,
) -> Trainer:
    """Compiles `loss_fn(model, batch)`, its backward pass and the optimizer's update into one step.

    Each tensor of the model moves to its stage's device, and the trainable ones become views of the trainer's memory.
    Their values do not change, and a failure leaves the model and the optimizer untouched.
    Under torchrun all ranks call this, take the first rank's values, and then train on their joined batches.
    A model on the meta device gives a trainer that has only its `plan`.
    docs/python.md describes each option.
    """
    tensors, rank_count = ModelTensors(model), count_ranks()
    ranks = Ranks(1 if tensors.first_on_meta else rank_count)
    with ranks.sharing_errors():
        stages = choose_devices(devices, may_be_absent=bool(tensors.first_on_meta), gpu=gpu)
        precision = options.choose_precision(precision, stages[0])
        objective = _objective(
            tensors, loss_fn, example_batch, precision, micro_batches, buckets, accumulate, rank_count
        )
        flags = [
            *target_flags(stages, gpu, ranks),
            *options.placement_flags(placement, model, len(stages)),
            f"--ranks={rank_count}",
            f"--precision={precision}",
            f"--accumulate={accumulate}",
            *options.clipping_flags(clip_grad_norm),
            *["--spare-host"] * isinstance(host_budget, Sparing),
            *options.switch_flags(
                deterministic=deterministic, skip_nonfinite=skip_nonfinite, allow_unused=allow_unused
            ),
        ]
        if seed is not None:
            seed = options.check_integer("seed", seed, -(2**63), 2**64 - 1)
        budgets = parse_budgets(memory_budget, len(stages))
        settings = Settings(stages, flags, budgets, seed, host_budget=parse_host_budget(host_budget))
        link = OptimizerLink(optimizer, tensors)
        if tensors.first_on_meta:
            return PlanOnlyTrainer(objective, link, settings, gpu)
        return Trainer(objective, link, settings, ranks)


def export(
    model: nn.Module,
    loss_fn: LossFunction,
    example_batch: Any,
    path: str | os.PathLike[str],
    *,
    precision: str | None = None,
    micro_batches: int = 1,
    ranks: int = 1,
    buckets: options.GivenBuckets = None,
    optimizer: Optimizers | None = None,
) -> None:
    """Writes the loss's training and evaluation graphs, with the weights if it has any, for `quipc compile`.

    `ranks` is the number that `quipc compile --ranks` will be given. Of `optimizer` it keeps the rule, the groups
    and their settings, but not the state.
    """
    tensors, modes = ModelTensors(model), training_modes(model)
    precision = options.choose_precision(precision, choose_device(None if precision is None else ["cpu"]))
    part, whole = (
        _objective(tensors, loss_fn, example_batch, precision, micro_batches, buckets, accumulate, ranks)
        for accumulate in ("sum", "mean")
    )
    description = None if optimizer is None else OptimizerLink(optimizer, tensors, is_exported=True).description

    def trace_part() -> tuple[Trace, Entries]:
        largest, *smaller = part.layout.declared_variants()
        # The archive's main program is for `torch.export.load` too, and so it has no symbols.
        train = trace(part, modes, largest.extent)
        entries = {"train": Entry(serialize_graph(train, part, largest.extent), largest)}
        return train, add_graphs(add_graphs(entries, part, modes, smaller), part, None, [largest, *smaller])

    def trace_whole() -> Entries:
        variants = whole.layout.declared_variants()
        return add_graphs(add_graphs({}, whole, modes, variants), whole, None, variants)

    train, entries = first_that_traces(part.layout, trace_part)
    # `quipc compile` chooses how the parts combine, so the archive has graphs for both ways.
    unsplit = first_that_traces(whole.layout, trace_whole) if micro_batches * ranks > 1 else {}
    write_archive(Path(path), whole, train, entries, unsplit, description)
