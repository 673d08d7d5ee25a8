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
from quipc._runtime import StepResult

if TYPE_CHECKING:
    from quipc._api import Trainer, compile, export, load_model

__all__ = [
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
    "compile",
    "export",
    "load_model",
]

if not TYPE_CHECKING:

    def _import_private_names():
        version = importlib.import_module("torch").__version__
        try:
            importlib.import_module("quipc._private")
        except (ImportError, AttributeError) as error:
            raise unsupported_torch(version, f"it lacks a name that quipc uses ({error})") from error

    def __getattr__(name):
        # Importing PyTorch takes seconds, and the `quipc` command does not need it.
        if name in __all__:
            _import_private_names()
            return getattr(importlib.import_module("quipc._api"), name)
        raise AttributeError(f"module 'quipc' has no attribute {name!r}")

    def __dir__():
        return __all__
