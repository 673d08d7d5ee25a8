"""Compiles a PyTorch training step and runs it as one CUDA graph. See docs/python.md."""

import importlib
from typing import TYPE_CHECKING

from quipc._errors import (
    CompileError,
    CompileWarning,
    Error,
    InputError,
    MemoryBudgetError,
    VerificationError,
    unsupported_torch,
)
from quipc._plan import DevicePlan, Plan, StagePlan
from quipc._report import Comparison, KernelTime, Profile, VerificationReport
from quipc._support.garbage import without_garbage_collection as _without_garbage_collection

if TYPE_CHECKING:
    from quipc._attach.api import attach
    from quipc._engine.result import StepResult
    from quipc._models.load import load_model
    from quipc._optimizers.eight_bit import AdamW8bit
    from quipc._training.api import compile, export
    from quipc._training.trainer import Trainer

__all__ = [
    "AdamW8bit",
    "Comparison",
    "CompileError",
    "CompileWarning",
    "DevicePlan",
    "Error",
    "InputError",
    "KernelTime",
    "MemoryBudgetError",
    "Plan",
    "Profile",
    "StagePlan",
    "StepResult",
    "Trainer",
    "VerificationError",
    "VerificationReport",
    "attach",
    "compile",
    "export",
    "load_model",
]

# Imported at their first use: PyTorch takes seconds, and the `quipc` command does not need it.
_HOMES = {
    "AdamW8bit": "quipc._optimizers.eight_bit",
    "StepResult": "quipc._engine.result",
    "Trainer": "quipc._training.trainer",
    "attach": "quipc._attach.api",
    "compile": "quipc._training.api",
    "export": "quipc._training.api",
    "load_model": "quipc._models.load",
}

if not TYPE_CHECKING:

    def _import_private_names():
        version = importlib.import_module("torch").__version__
        try:
            importlib.import_module("quipc._support.private")
        except (ImportError, AttributeError) as error:
            raise unsupported_torch(version, f"it lacks a name that quipc uses ({error})") from error

    @_without_garbage_collection()
    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'quipc' has no attribute {name!r}")
        _import_private_names()
        return getattr(importlib.import_module(_HOMES[name]), name)

    def __dir__():
        return __all__
