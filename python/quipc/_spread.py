"""Lets a model whose tensors lie on several devices run in eager PyTorch."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from quipc._support.private import tree_map_only
from quipc._tensors.transfer import move
from quipc._tensors.trees import map_tensors, tensors_in

# These take a second tensor from any device, or read only its type or shape.
_ACROSS_DEVICES = {"to", "copy_", "type_as", "view_as", "reshape_as", "expand_as", "__get__", "__set__"}
_ASSIGNMENTS = {"__setitem__", *(f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "and", "or", "xor"))}

_is_handled = contextvars.ContextVar("is_handled", default=False)


@contextlib.contextmanager
def devices_handled() -> Iterator[None]:
    """For a caller that itself sees to it that operands meet."""
    token = _is_handled.set(True)
    try:
        yield
    finally:
        _is_handled.reset(token)


class Courier:
    """Brings an operation's operands to the latest parameter's device, so that activations follow the weights."""

    def __init__(self) -> None:
        self._latest: torch.device | None = None

    def gather(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        name = getattr(func, "__name__", "").partition(".")[0]
        if name in _ACROSS_DEVICES:
            return args, kwargs
        operands = tensors_in((args, kwargs))
        self._latest = next((tensor.device for tensor in operands if isinstance(tensor, nn.Parameter)), self._latest)
        devices = [tensor.device for tensor in operands if tensor.dim() or not tensor.is_cpu]
        if len(set(devices)) < 2:
            return args, kwargs
        if name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__")):
            target = operands[0].device
        else:
            # Sharded weights only wait on the host.
            choices = [device for device in devices if device.type == "cuda"] or devices
            target = self._latest if self._latest in choices else choices[0]
        return map_tensors(lambda tensor: move(tensor, target), (args, kwargs))  # type: ignore[no-any-return]


class _Gathering(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._courier = Courier()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs = self._courier.gather(func, args, kwargs or {})
        return func(*args, **kwargs)


class StayingOn(TorchFunctionMode):
    """For tracing such a model on one device: its own moves, and those of accelerate's hooks, lead there too."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name in ("cpu", "cuda"):
            return args[0].to(self._device)
        if name == "to" and len(args) > 1 and isinstance(args[1], int | str | torch.device):
            args = (args[0], self._device, *args[2:])
        if kwargs.get("device") is not None:
            kwargs["device"] = self._device
        return func(*args, **kwargs)


def _forward_across_devices(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The results return to the device of the first input."""
    if _is_handled.get():
        return forward(*args, **kwargs)
    inputs = tensors_in((args, kwargs))
    with devices_handled(), _Gathering():
        results = forward(*args, **kwargs)
    # Models register their classes of outputs with PyTorch's own pytree.
    return tree_map_only(torch.Tensor, lambda result: move(result, inputs[0].device), results) if inputs else results


def run_across_devices(model: nn.Module) -> None:
    """Wraps each module's `forward`, as any of them may be the one that the user calls."""
    for module in model.modules():
        forward = module.forward
        if getattr(forward, "func", None) is not _forward_across_devices:
            module.forward = functools.update_wrapper(functools.partial(_forward_across_devices, forward), forward)
