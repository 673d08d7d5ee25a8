"""Proves on a tiny program that this version of PyTorch lets a trace intercept all that it must."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from quipc._engine.compiler import imported_ops
from quipc._errors import CompileError, unsupported_torch
from quipc._support import private
from quipc._tensors.hooks import without_global_hooks
from quipc._tensors.model import ModelTensors
from quipc._tracing.checkpointing import without_recomputation
from quipc._tracing.guard import TraceGuard


class _Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> torch.Tensor:
        return -gradient


_bound_early: Any = _Reversed.apply


def _records(op: str, action: Callable[[], object]) -> bool:
    graph = private.active_tracer().graph
    start = len(graph.nodes)
    action()
    return any(op in str(node.target) for node in list(graph.nodes)[start:])


def _refuses(guard: TraceGuard, words: str, action: Callable[[], object]) -> bool:
    with contextlib.suppress(CompileError):
        action()
    refusal, guard.refusal = guard.refusal, None
    return words in str(refusal)


def _save_with_hooks(x: torch.Tensor) -> None:
    with torch.autograd.graph.saved_tensors_hooks(torch.neg, torch.neg):
        x.sin()


def _runs_plainly(x: torch.Tensor, *, use_reentrant: bool) -> bool:
    seen, hooks = [], private.saved_tensor_hooks()

    def function(y: torch.Tensor) -> torch.Tensor:
        seen.append(torch.is_grad_enabled() and private.saved_tensor_hooks() == hooks)
        return y

    checkpoint(function, x, use_reentrant=use_reentrant)
    return seen == [True]


def _leaves_alone() -> bool:
    with private.outside_trace():
        real = torch.ones(2, device="cpu")
    real.mul_(2)
    with private.outside_trace():
        return real.tolist() == [1, 1]


def _trials(model: nn.Module, guard: TraceGuard) -> dict[str, Callable[[], bool]]:
    x: Any = model.weight
    y = x * 2
    refuses, edge = functools.partial(_refuses, guard), torch.autograd.graph.get_gradient_edge
    return {
        "the backward of an autograd.Function": lambda: _records("end_backward", lambda: _bound_early(y)),
        "checkpointing": lambda: _runs_plainly(y, use_reentrant=False),
        "reentrant checkpointing": lambda: _runs_plainly(y, use_reentrant=True),
        "the ops that PyTorch spells out": lambda: not _records("frac", y.frac),
        "writes to tensors outside the model": _leaves_alone,
        "reads of .data": lambda: _records("detach", lambda: y.data),
        "writes of .data": lambda: refuses(".data", lambda: setattr(y, "data", y)),
        "gradient hooks": lambda: refuses("gradient hook", lambda: y.register_hook(torch.neg)),
        "hooks on autograd's nodes": lambda: refuses("grad_fn", lambda: edge(y)),
        "hooks on saved tensors": lambda: refuses("saved tensors", lambda: _save_with_hooks(y)),
        "assignments to buffers": lambda: refuses("buffer", lambda: setattr(model, "total", y.detach())),
        "the checks of torch.distributions": lambda: not _records("all", lambda: torch.distributions.Normal(y, y)),
    }


class _Probe(nn.Module):
    def __init__(self, report: Callable[[str], None]) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(2, device="cpu"))
        self.total = nn.Buffer(torch.ones(2, device="cpu"))
        self.guard, self.report = TraceGuard(ModelTensors(self)), report

    def forward(self) -> torch.Tensor:
        with self.guard.watching():
            for name, trial in _trials(self, self.guard).items():
                try:
                    if not trial():
                        self.report(name)
                except Exception as error:
                    self.report(f"{name} ({type(error).__name__}: {error})")
            return self.weight * 1


@functools.cache
def prove_interceptions() -> None:
    """A release of PyTorch can make one of them do nothing, which would give wrong gradients without a word."""
    imported_ops()  # a failure of this is no fault of PyTorch's
    missed: list[str] = []
    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            without_recomputation(),
            private.without_needless_work(),
            without_global_hooks(),
        ):
            torch.export.export(_Probe(missed.append), (), strict=False)
    except (AttributeError, TypeError) as error:
        missed.append(f"a trace ({type(error).__name__}: {error})")
    if missed:
        raise unsupported_torch(torch.__version__, f"quipc cannot intercept {'; '.join(missed)}")
