"""Traces the backward of an `autograd.Function`, of which `torch.export` keeps only the forward."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import torch
from torch.autograd.function import FunctionCtx

from quipc._support.private import has_setup_context
from quipc._tensors.trees import map_tensors

Refuse = Callable[[str], NoReturn]


# These two only mark a backward in the graph: see lib/Import/Ops/CustomGradients.cpp.
_LIBRARY = torch.library.Library("quipc", "FRAGMENT")
_LIBRARY.define("begin_backward(Tensor[] outputs) -> Tensor[]")
_LIBRARY.define(
    "end_backward(Tensor[] outputs, Tensor[] gradients, Tensor[] inputs, Tensor[] input_gradients) -> Tensor[]"
)
_LIBRARY.impl(
    "begin_backward", lambda outputs: [torch.zeros_like(tensor) for tensor in outputs], "CompositeExplicitAutograd"
)
_LIBRARY.impl("end_backward", lambda outputs, *_: [tensor.clone() for tensor in outputs], "CompositeExplicitAutograd")


def _needs_gradient(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


class _Context(FunctionCtx):
    """What forward and backward get as `ctx`."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad, self.materialize_grads = needs_input_grad, True
        self.saved_tensors = self.to_save = self.dirty_tensors = self.non_differentiable = ()


def _as_tuple(values: Any) -> tuple[Any, ...]:
    return tuple(values) if isinstance(values, tuple) else (values,)


def _run_forward(function: Any, context: _Context, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if not has_setup_context(function):
        return function.forward(context, *args, **kwargs)
    result = function.forward(*args, **kwargs)
    function.setup_context(context, tuple(args), result)
    return result


def _run_backward(function: Any, context: _Context, gradients: list[Any], device: torch.device) -> tuple[Any, ...]:
    # A backward may overwrite what was saved for it, which other code may still use in the graph.
    context.saved_tensors = map_tensors(lambda saved: saved if saved.requires_grad else saved.clone(), context.to_save)
    backward = function.backward if function.vjp is torch.autograd.Function.vjp else function.vjp
    gradients = map_tensors(torch.clone, gradients)
    with torch.autocast(device.type, enabled=False):
        is_boxed = getattr(function, "boxed_grads_call", False)
        return _as_tuple(backward(context, gradients) if is_boxed else backward(context, *gradients))


def _pair_gradients(
    name: str, args: Sequence[Any], gradients: tuple[Any, ...], refuse: Refuse
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each input that needs a gradient and got one, with that gradient."""
    if len(gradients) < len(args) or any(extra is not None for extra in gradients[len(args) :]):
        refuse(f"{name}.backward returns {len(gradients)} gradients for {len(args)} inputs")
    return [
        (value, gradient.sum_to_size(value.shape))
        for value, gradient in zip(args, gradients, strict=False)
        if _needs_gradient(value) and gradient is not None
    ]


def trace_function(
    function: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    refuse: Refuse,
    in_backward: Callable[[], AbstractContextManager[None]],
    require_used: Callable[[Sequence[torch.Tensor]], None],
) -> Any:
    """Stands in for `function.apply(*args, **kwargs)`."""
    if any(map(_needs_gradient, kwargs.values())):
        refuse(f"{function.__name__}.apply gets a tensor by keyword: pass it by position")
    context = _Context(tuple(map(_needs_gradient, args)))
    is_recorded = torch.is_grad_enabled() and any(context.needs_input_grad)
    with torch.no_grad():
        result = _run_forward(function, context, args, kwargs)
    if not is_recorded:
        return result
    if context.dirty_tensors:
        refuse(f"the autograd.Function {function.__name__} changes its input in place. Return a new tensor")

    outputs = [value.detach() if isinstance(value, torch.Tensor) else value for value in _as_tuple(result)]
    places = [
        place
        for place, value in enumerate(_as_tuple(result))
        if isinstance(value, torch.Tensor)
        and value.is_floating_point()
        and not any(value is marked for marked in context.non_differentiable)
    ]
    if places:
        varying = [outputs[place] for place in places]
        gradients = [
            torch.zeros_like(value) if isinstance(value, torch.Tensor) and context.materialize_grads else None
            for value in outputs
        ]
        unknowns = torch.ops.quipc.begin_backward(varying)
        for place, unknown in zip(places, unknowns, strict=True):
            gradients[place] = unknown
        with torch.no_grad(), in_backward():
            results = _run_backward(function, context, gradients, varying[0].device)
            pairs = _pair_gradients(function.__name__, args, results, refuse)
        # The op takes no empty list, and no gradient passes a detached input.
        if not pairs:
            first = next(filter(_needs_gradient, args))
            pairs = [(first.detach(), torch.zeros_like(first))]
        linked = torch.ops.quipc.end_backward(varying, unknowns, *map(list, zip(*pairs, strict=True)))
        for place, value in zip(places, linked, strict=True):
            outputs[place] = value
        if len(linked) > 1 and not context.materialize_grads:
            require_used(linked)
    return tuple(outputs) if isinstance(result, tuple) else outputs[0]
