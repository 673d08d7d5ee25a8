"""Whose code the recorder follows."""

import enum
import functools
import sys
from types import FrameType


class Scope(enum.Enum):
    FOLLOWED = enum.auto()
    # Followed where followed code calls it directly.
    STANDARD = enum.auto()
    # The tracer's machinery, and code whose state does not reach a loss. What it calls back is followed.
    SKIPPED = enum.auto()
    # Neither this nor what it calls.
    MUTED = enum.auto()


_SCOPES = {
    **dict.fromkeys(("quipc", "torch", "torch.nn.functional", "numpy", "optree", "sympy"), Scope.SKIPPED),
    **dict.fromkeys(("abc", "enum", "inspect", "re", "typing", "typing_extensions", "unittest"), Scope.SKIPPED),
    **dict.fromkeys(("torch.nn", "torch.optim", "torch.distributions", "torch.ao", "torch.utils.data"), Scope.FOLLOWED),
    **dict.fromkeys(
        ("quipc._attach.followed", "quipc._experts", "quipc._quant", "quipc._tracing.experts"), Scope.FOLLOWED
    ),
    **dict.fromkeys(("importlib", "_frozen_importlib", "_frozen_importlib_external", "zipimport"), Scope.MUTED),
    **dict.fromkeys(("logging", "loguru", "absl.logging", "transformers.utils.logging", "tqdm", "rich"), Scope.MUTED),
    **dict.fromkeys(("warnings", "_py_warnings", "linecache", "traceback", "_pytest"), Scope.MUTED),
}


@functools.cache
def _scope_of(module: str) -> Scope:
    if module in _SCOPES:
        return _SCOPES[module]
    if "." in module:
        return _scope_of(module.rpartition(".")[0])
    file = getattr(sys.modules.get(module), "__file__", None)
    # A file of the user's may have the name of one of Python's.
    is_standard = module in sys.stdlib_module_names and (file is None or file.startswith(sys.base_prefix))
    return Scope.STANDARD if is_standard else Scope.FOLLOWED


def scope_of(module: object) -> Scope:
    """Takes a module's name."""
    return _scope_of(module) if isinstance(module, str) else Scope.FOLLOWED


def is_followed(module: object) -> bool:
    return scope_of(module) in (Scope.FOLLOWED, Scope.STANDARD)


def prepares_proxy_class(frame: FrameType) -> bool:
    """If a model shares a module, export derives a class from each module's, which transformers then writes to."""
    caller = frame.f_back if frame.f_code.co_name == "__init_subclass__" else None
    return caller is not None and str(caller.f_globals.get("__name__")).startswith("torch.fx.")
