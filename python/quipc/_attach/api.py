"""`quipc.attach`."""

import sys
import weakref
from collections.abc import Sequence
from typing import Any

from quipc._attach.lightning_host import attach_to_lightning
from quipc._attach.options import check_options
from quipc._errors import CompileError
from quipc._training.budget import Budget

_attached: "weakref.WeakSet[Any]" = weakref.WeakSet()


def _is_trainer_of(package: str, trainer: object) -> bool:
    return package in sys.modules and isinstance(trainer, sys.modules[package].Trainer)


def attach(
    trainer: Any,
    *,
    memory_budget: Budget = None,
    host_budget: Budget = None,
    buckets: Sequence[int] | None = None,
    seed: int | None = None,
    deterministic: bool = False,
    gpu: str | None = None,
    **others: Any,
) -> None:
    """Makes a trainer of transformers, TRL or Lightning run its forward and backward passes compiled.

    All else stays the trainer's own. docs/attach.md describes the options, and the settings that it refuses.
    """
    options = check_options(memory_budget, host_budget, buckets, seed, deterministic, gpu, others)
    if trainer in _attached:
        raise CompileError("quipc is already attached to this trainer")
    if package := next((p for p in ("lightning.pytorch", "pytorch_lightning") if _is_trainer_of(p, trainer)), None):
        attach_to_lightning(trainer, package, options)
    elif _is_trainer_of("transformers.trainer", trainer):
        from quipc._attach.transformers_host import attach_to_transformers
        from quipc._attach.trl_hosts import choose_host

        attach_to_transformers(trainer, choose_host(trainer), options)
    else:
        raise CompileError(
            f"quipc.attach takes a Trainer of transformers, TRL or Lightning, not {type(trainer).__name__}. "
            "For a loop of your own, use quipc.compile"
        )
    _attached.add(trainer)
