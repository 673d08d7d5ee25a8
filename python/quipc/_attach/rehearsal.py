"""Traces a trainer's loss, which also logs and counts, and finds out what a replay of it needs.

Only what leads to the loss has to compile. All else gets an Unknown here, and happens in the replay.
"""

import builtins
import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from quipc._attach import nests
from quipc._attach.replay import PLAIN, Cue, Script, Slot, function_name, is_draw
from quipc._attach.unknown import Selection, Unknown, find_unknown, listener
from quipc._errors import CompileError, package_of
from quipc._state.places import Place
from quipc._state.recording import Recording
from quipc._support.private import FakeTensor, replacing, without_mode
from quipc._tracing.guard import is_users

_HOST_READS = {"item", "tolist", "numpy", "cpu", "equal", "allclose", "is_nonzero"}
_CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    **{"__bool__": bool, "__contains__": bool},
    **{"__float__": float, "__int__": int, "__index__": int},
}
_DYNAMIC_SHAPES = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"}
_METRIC_METHODS = ("forward", "update", "compute", "reset")
# So a subclass may go on computing with the loss of their trainers.
_BRANCHING_ONLY_TO_LOG = {"trl"}

# Makes the loss's own call of a module. It gets what runs that module, and then the arguments.
Caller = Callable[..., Any]


def _caller() -> FrameType:
    return next(frame for frame, _ in traceback.walk_stack(sys._getframe()) if is_users(frame))


def _origin(what: str) -> str:
    frame = _caller()
    return f"{what} at {frame.f_code.co_filename}:{frame.f_lineno}"


def _dependence(origin: str) -> str:
    return (
        f"the loss may depend on {origin}, which a compiled step does not know in time. Compute the loss first and "
        "with tensor operations alone, such as torch.where; what comes after it may be any Python"
    )


def _is_mask(index: object) -> bool:
    return isinstance(index, torch.Tensor) and index.dtype == torch.bool


def _is_metric(module: nn.Module) -> bool:
    package = sys.modules.get("torchmetrics")
    return package is not None and isinstance(module, package.Metric | package.MetricCollection)


class Rehearsal(TorchFunctionMode):
    """Of one trace. Use it through `watching`."""

    def __init__(self, model: nn.Module, recording: Recording, takes_branches: bool) -> None:
        """`takes_branches` is what a branch on a tensor's value is told."""
        super().__init__()
        self._takes_branches = takes_branches
        # The tracer wraps shared modules in proxies, which keep the original's attributes.
        self._modules = {id(vars(module)): module for module in model.modules()}
        self._recording = recording
        self._is_in_module = False
        self._cues: list[Cue] = []
        # By id(), each tensor that a cue has returned, and under each of its names a copy from before any write.
        self._outputs: dict[int, tuple[torch.Tensor, dict[str, torch.Tensor]]] = {}
        self._used: dict[str, torch.Tensor] = {}
        self._needs_replay = False
        # The first value that Python was told a guess of, and by id() the tensors that were computed since.
        self._guess: str | None = None
        self._since_guess: dict[int, torch.Tensor] = {}
        # What the modules have written of Python's state, which a replay does not repeat.
        self._written_in_modules: set[Place] = set()

    @contextlib.contextmanager
    def watching(self, caller: Caller) -> Iterator[None]:
        call, show = nn.Module.__call__, builtins.print

        def call_module(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            own = None if self._is_in_module else self._unreported(self._find_lasting, module)
            if own is None:
                return call(module, *args, **kwargs)
            before, self._is_in_module = self._recording.written_places(), True
            try:
                # Under a mode that it does not know, the tracer would not copy one layer's trace for the next.
                with without_mode(self):
                    result = caller(functools.partial(call, module), *args, **kwargs)
            finally:
                self._is_in_module = False
            self._written_in_modules |= self._recording.written_places() - before
            self._unreported(self._add_cue, own, result)
            return result

        def show_later(*args: Any, **kwargs: Any) -> None:
            (show if self._is_in_module else Unknown("print()"))(*args, **kwargs)

        with contextlib.ExitStack() as stack:
            stack.callback(listener.reset, listener.set(self))
            stack.enter_context(mock.patch.object(nn.Module, "__call__", call_module))
            stack.enter_context(mock.patch.object(builtins, "print", show_later))
            # Its own method does not reach a mode.
            stack.enter_context(mock.patch.object(FakeTensor, "tolist", torch.Tensor.tolist))
            for metric in filter(_is_metric, self._modules.values()):
                stack.enter_context(postponing(metric, *_METRIC_METHODS))
            if tracker := sys.modules.get("wandb"):
                stack.enter_context(postponing(tracker, "log"))
            stack.enter_context(self)
            yield

    def _unreported(self, function: Callable[..., Any], *args: Any) -> Any:
        return self._recording.unreported(function, *args)

    def _find_lasting(self, module: nn.Module) -> nn.Module | None:
        """Others, such as a loss module, may be new in each call. They run in the replay."""
        own = self._modules.get(id(vars(module)), module if next(module.parameters(), None) is not None else None)
        return None if own is None or _is_metric(own) else own

    def _add_cue(self, callee: nn.Module | str, result: Any) -> None:
        def keep(path: nests.Path, leaf: Any) -> Any:
            name = nests.name_of((len(self._cues), *path))
            if isinstance(leaf, torch.Tensor):
                self._outputs.setdefault(id(leaf), (leaf, {}))[1][name] = leaf.detach().clone()
            return leaf if type(leaf) in PLAIN else Slot(name)

        was_in_module, self._is_in_module = self._is_in_module, True
        self._cues.append(Cue(callee, nests.rebuild(result, keep)))
        self._is_in_module = was_in_module
        self._note_result(result)

    def _note_result(self, result: Any) -> None:
        if self._guess:
            self._since_guess |= {id(leaf): leaf for leaf in nests.leaves(result).values()}

    def _note_operands(self, operands: object) -> None:
        for leaf in nests.leaves(operands).values():
            if id(leaf) in self._outputs:
                self._used |= self._outputs[id(leaf)][1]

    def note_use(self, origin: str, operands: object) -> None:
        if self._is_in_module:
            self._recording.refuse(
                f"a compiled module cannot use {origin}. Only the code around the modules' calls runs in every step"
            )
        self._needs_replay = True
        self._unreported(self._note_operands, operands)

    def guess(self, origin: str) -> bool:
        self.note_use(origin, ())
        if package_of(_caller()) in _BRANCHING_ONLY_TO_LOG:
            return True
        self._guess = self._guess or f"{_origin('a branch or a conversion')}, on {origin}"
        return self._takes_branches

    @property
    def has_guessed(self) -> bool:
        return self._guess is not None

    def refuse_dependence(self, origin: str) -> NoReturn:
        self._recording.refuse(_dependence(origin))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        if self._is_in_module:
            return func(*args, **(kwargs or {}))
        return self._unreported(self._call, func, args, kwargs or {})

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = function_name(func)
        self._note_operands((args, kwargs))
        if (unknown := find_unknown([*args, *kwargs.values()])) is not None:
            if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")) or "out" in kwargs:
                self.refuse_dependence(repr(unknown))
            return unknown()
        if name in _CONVERSIONS:
            return _CONVERSIONS[name](Unknown("a tensor's value"))
        if name in _HOST_READS or name in _DYNAMIC_SHAPES or (name == "where" and len(args) + len(kwargs) == 1):
            return Unknown(_origin(f"{name}()"))()
        if name in ("__format__", "__repr__"):
            return format(Unknown("a tensor's text")())
        if name == "__getitem__" and any(map(_is_mask, args[1] if isinstance(args[1], tuple) else args[1:])):
            origin = _origin("the elements that a mask selects")
            is_whole = _is_mask(args[1]) and args[1].dim() == args[0].dim()
            return Selection(origin, *args) if is_whole else Unknown(origin)()
        result = func(*args, **kwargs)
        if is_draw(name):
            self._add_cue(name, result)
            self._note_operands(result)  # a replay copies one that was drawn in place
        self._note_result(args[0] if name == "__setitem__" else result)
        return result

    def finish(self, returned: Any, loss: Any) -> tuple[Script | None, dict[str, torch.Tensor]]:
        """The script and the tensors that it needs, or None if the loss does nothing but compute itself."""
        if isinstance(loss, Unknown):
            raise CompileError(_dependence(repr(loss)))
        if self._guess and id(loss) in self._since_guess:
            raise CompileError(_dependence(self._guess))
        stored = self._recording.leave_to_caller(self._recording.written_places() - self._written_in_modules)
        if not self._needs_replay and not stored and returned is loss:
            return None, {}
        self._unreported(self._note_operands, (returned, stored))
        return Script(self._cues), self._used


def postponing(owner: object, *methods: str) -> contextlib.AbstractContextManager[object]:
    """These methods do nothing in a trace, and return an Unknown."""
    kind = getattr(owner, "__name__", type(owner).__name__)
    return replacing(owner, {name: Unknown(f"{kind}.{name}()") for name in methods})
