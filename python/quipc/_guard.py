"""Refuses, while the loss is traced, what `torch.export` would silently drop or freeze."""

import contextlib
import inspect
import linecache
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import nn
from torch.autograd.function import BackwardCFunction
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, free_unbacked_symbols
from torch.nn.modules.module import register_module_buffer_registration_hook
from torch.overrides import TorchFunctionMode

from quipc import _private
from quipc._errors import CompileError, package_of
from quipc._expansions import RECURRENT_LAYERS, expanding, imported_ops, outside_autocast
from quipc._experts import without_sorted_experts
from quipc._functions import trace_function
from quipc._python_state import Attribute
from quipc._tensors import ModelTensors, map_tensors

_BRANCH = (
    "a branch on a tensor's value would take the same side in every step. "
    "Compute both sides and choose with torch.where"
)
_HOST_READ = (
    "item(), float(), tolist() and their like read a tensor's value into Python, which a compiled step does not run. "
    "Keep the value a tensor, and compute with tensor operations"
)
_DYNAMIC_SHAPE = (
    "the shape of this result depends on a tensor's values. Keep the shape fixed: mask with torch.where, "
    "or use ignore_index, instead of selecting elements"
)
_HOOK_ADVICE = (
    "would not run in a compiled step. Remove it; to scale a gradient by s, write x * s + (x * (1 - s)).detach()"
)
_HOST_READS = {"item", "tolist", "numpy", "__array__", "__int__", "__float__", "__index__", "equal", "allclose"}
_BRANCHES = {"__bool__", "is_nonzero", "__contains__"}
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def _name_and_place(function: Any) -> str:
    function = inspect.unwrap(getattr(function, "hook", function))
    code = getattr(function, "__code__", None)
    return f"{function.__name__} ({code.co_filename}:{code.co_firstlineno})" if code else repr(function)


def refuse_hooks(owner: str, *tables: dict[Any, Any] | None, advice: str = _HOOK_ADVICE) -> None:
    for table in tables:
        for hook in (table or {}).values():
            raise CompileError(f"the hook {_name_and_place(hook)} on {owner} {advice}")


def refuse_backward_hooks(tensors: ModelTensors) -> None:
    refuse_hooks("all modules", *_private.global_backward_hooks())
    for path, module in tensors.model.named_modules():
        refuse_hooks(path or "the model", *_private.backward_hooks(module))
    for name in sorted(tensors.trainable):
        refuse_hooks(name, *_private.tensor_hooks(tensors.by_name[name]))


def saving_hook() -> str | None:
    """What is wrong with the active hooks on saved tensors. Those of `save_on_cpu` change no value."""
    pack, *_ = _private.saved_tensor_hooks() or [None]
    if pack is None or getattr(pack, "__qualname__", "").startswith(f"{torch.autograd.graph.save_on_cpu.__name__}."):
        return None
    return (
        f"the hook {_name_and_place(pack)} on saved tensors would not run in a compiled step, which saves them "
        "itself. Remove it; memory_budget= bounds their memory"
    )


def _is_users(frame: FrameType) -> bool:
    return package_of(frame) not in ("torch", "quipc", "contextlib")


def locate(model: nn.Module, frames: list[tuple[FrameType, int]], message: str) -> str:
    """Adds the module path and the user's source line to a message. Frames are innermost first."""
    # The tracer wraps shared modules in proxies, which keep the original's attributes.
    paths = {id(vars(module)): path for path, module in model.named_modules()}
    receivers = (frame.f_locals.get("self") for frame, _ in frames)
    path = next(filter(None, (paths.get(id(vars(r))) for r in receivers if isinstance(r, nn.Module))), None)
    if path:
        message = f"in {path}: {message}"
    for frame, line in frames:
        if _is_users(frame):
            file = frame.f_code.co_filename
            return f"{file}:{line}: {message}\n    {linecache.getline(file, line).strip()}".rstrip()
    return message


class TraceGuard(TorchFunctionMode):
    """Sees every PyTorch call of the loss function. Use it through `watching`."""

    def __init__(self, tensors: ModelTensors) -> None:
        super().__init__()
        self._tensors = tensors
        self._device = tensors.device
        self._thread = threading.get_ident()
        self._inside_operation = False
        self._last_uniform: torch.Tensor | None = None
        self._stand_ins: dict[int, torch.Tensor] = {}
        self._traced_functions: set[type] = set()
        # Kept because the model's own code may catch the exception and carry on differently.
        self.refusal: CompileError | None = None
        self.captured: dict[int, torch.Tensor] = {}
        self.avoided_dtypes: set[torch.dtype] = set()

    def refuse(self, message: str, frames: list[tuple[FrameType, int]] | None = None) -> NoReturn:
        frames = frames or list(traceback.walk_stack(sys._getframe()))
        self.refusal = self.refusal or CompileError(locate(self._tensors.model, frames, message))
        raise self.refusal

    @contextlib.contextmanager
    def watching(self, unreadable: list[Attribute]) -> Iterator[None]:
        """Enter this inside the trace. `unreadable` attributes must be written before they are read."""
        tensors = self._tensors
        self._stand_ins = {id(tensors.by_name[name]): table[key] for name, table, key in tensors.slots}
        self._tracer = _private.active_tracer()
        # Its own traces skip every function that is not called `forward`, loss_fn included.
        self._tracer.record_stack_traces = False
        with contextlib.ExitStack() as stack:
            stack.enter_context(register_module_buffer_registration_hook(self._on_buffer_assigned))
            for name in ("manual_seed", "set_rng_state"):
                stack.enter_context(self._forbidding(name))
            for attribute in unreadable:
                stack.enter_context(self._hiding(attribute))
            stack.enter_context(_private.intercepting_functions(self._is_tracing, self._apply_function))
            stack.enter_context(expanding())
            stack.enter_context(without_sorted_experts())
            # Their checks of arguments branch on values, and only ever raise.
            stack.enter_context(_private.without_distribution_checks())
            stack.enter_context(self)
            yield

    def _is_tracing(self) -> bool:
        return threading.get_ident() == self._thread and not self._inside_operation

    def _forbidding(self, name: str) -> contextlib.AbstractContextManager[object]:
        original = getattr(torch, name)

        def guarded(*args: Any, **kwargs: Any) -> Any:
            if self._is_tracing():
                self.refuse(f"torch.{name}() has no effect on a compiled step. Pass seed= to quipc.compile")
            return original(*args, **kwargs)

        return mock.patch.object(torch, name, guarded)

    def _apply_function(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        self._traced_functions.add(function)
        return trace_function(function, *map_tensors(self._resolve, (args, kwargs)), self.refuse)

    def check_no_custom_backward(self, tensor: torch.Tensor) -> None:
        """Catches the result of a custom op, whose backward runs out of the trace's sight."""
        with _private.without_torch_function():
            node = tensor.grad_fn
        if not isinstance(node, BackwardCFunction) or _private.function_class(node) in self._traced_functions:
            return
        name = _private.function_class(node).__name__.removeprefix("GeneratedBackwardFor_").removesuffix("_default")
        if not any(name == known.replace("::", "_") for known in imported_ops()):
            self.refuse(f"the custom op {name} is opaque. Write it with tensor operations, or as an autograd.Function")

    def _on_buffer_assigned(self, module: nn.Module, name: str, value: torch.Tensor | None) -> None:
        if self._is_tracing() and value is not _private.buffers_of(module).get(name):
            self.refuse(f"assigning to the buffer {name} would be lost. Write into it with self.{name}.copy_(...)")

    def _hiding(self, attribute: Attribute) -> contextlib.AbstractContextManager[object]:
        """Puts a descriptor on the class, which shows until the instance is assigned its own value."""
        owner, refuse = type(attribute.module), self.refuse
        shadowed = inspect.getattr_static(owner, attribute.name, None)

        class Unassigned:
            def __get__(self, instance: object, kind: type) -> object:
                if instance is not None and vars(instance) is vars(attribute.module):
                    refuse(
                        f"the attribute {attribute.path} carries Python state from one call to the next, which a "
                        "compiled step would freeze. Keep it in a buffer and update that in place; if it is a "
                        "cache, call the model once before compiling"
                    )
                if shadowed is None:
                    raise AttributeError(attribute.name)
                return shadowed.__get__(instance, kind) if hasattr(shadowed, "__get__") else shadowed

        vars(attribute.module).pop(attribute.name, None)
        return mock.patch.object(owner, attribute.name, Unassigned(), create=True)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", "").partition(".")[0], kwargs or {}  # without an ATen overload
        field = func.__self__.__name__ if name in ("__get__", "__set__") else None  # type: ignore[attr-defined]
        if field == "data" and name == "__get__":
            func = torch.Tensor.detach  # export does not record .data
        self._check_call(name, field, args, kwargs)
        if self._compares_uniform_with_zero(name, args):
            func, args = torch.tensor, (False,)
        if func in RECURRENT_LAYERS and torch.is_autocast_enabled(self._device.type):
            self.avoided_dtypes.add(torch.get_autocast_dtype(self._device.type))
            func = outside_autocast(func, self._device)
        self._inside_operation = True
        try:
            result = func(*map_tensors(self._resolve, args), **map_tensors(self._resolve, kwargs))
        except GuardOnDataDependentSymNode:
            self._refuse_data_dependence(name)
        finally:
            self._inside_operation = False
        for value in result if isinstance(result, tuple | list) else (result,):
            sizes = value.shape if isinstance(value, torch.Tensor) else (value,)
            if any(isinstance(size, _SYMBOLIC) and free_unbacked_symbols(size) for size in sizes):
                self._refuse_data_dependence(name)
        map_tensors(self.check_no_custom_backward, result)
        if name == "rand":
            self._last_uniform = result
        self._record_source_line()
        return result

    def _compares_uniform_with_zero(self, name: str, args: Any) -> bool:
        """Models skip a layer `if torch.rand([]) < rate`, which is no branch where the rate is 0."""
        if name not in ("lt", "__lt__") or len(args) != 2 or args[0] is not self._last_uniform:
            return False
        return (
            isinstance(args[0], torch.Tensor)
            and args[0].dim() == 0
            and isinstance(args[1], int | float)
            and args[1] <= 0
        )

    def _check_call(self, name: str, field: str | None, args: Any, kwargs: dict[str, Any]) -> None:
        if torch.is_inference_mode_enabled():
            self.refuse("export does not record inference_mode, so gradients would pass it. Use torch.no_grad")
        if name in ("register_hook", "register_post_accumulate_grad_hook"):
            self.refuse(f"the gradient hook {_name_and_place(args[1])} {_HOOK_ADVICE}")
        if field == "grad_fn" and self._asks_for_users():
            self.refuse("a compiled step has no autograd graph, so grad_fn and hooks on it are not supported")
        if torch.is_grad_enabled() and (hook := saving_hook()):
            self.refuse(hook)
        if name in ("backward", "grad"):
            self.refuse(f"{name}() is not supported inside loss_fn: return the loss, and quipc differentiates it")
        if (name, field) == ("__set__", "data"):
            self.refuse("assigning to .data would be lost. Write with copy_() under torch.no_grad()")
        if name == "requires_grad_" or (name, field) == ("__set__", "requires_grad"):
            wanted = args[1] if len(args) > 1 else kwargs.get("requires_grad", True)
            if args[0].requires_grad and not wanted:
                self.refuse("switching requires_grad off inside the loss would be lost. Use detach()")
        if name in ("numpy", "__array__", "equal", "allclose"):
            self._refuse_data_dependence(name)
        if (name in _HOST_READS or name in _BRANCHES) and not _private.is_fake(args[0]):
            self._refuse_data_dependence(name)

    def _asks_for_users(self) -> bool:
        """`torch.autograd.graph` hands nodes out, and puts hooks on them."""
        caller = self._caller()
        return _is_users(caller) or caller.f_globals is vars(torch.autograd.graph)

    @staticmethod
    def _caller() -> FrameType:
        return next(frame for frame, _ in traceback.walk_stack(sys._getframe()) if package_of(frame) != "quipc")

    def _refuse_data_dependence(self, name: str) -> NoReturn:
        if name in _BRANCHES:
            self.refuse(_BRANCH + self._rope_advice())
        self.refuse(_HOST_READ if name in _HOST_READS else _DYNAMIC_SHAPE)

    def _rope_advice(self) -> str:
        if self._caller().f_globals.get("__name__") != "transformers.modeling_rope_utils":
            return ""
        return ". This RoPE type picks its frequencies at run time: configure a fixed one, such as linear or yarn"

    def _resolve(self, tensor: torch.Tensor) -> torch.Tensor:
        """Handles real tensors, which reach the trace through closures and plain attributes."""
        if _private.is_fake(tensor):
            return tensor
        if id(tensor) in self._stand_ins:  # or export would take a parameter for a constant
            return self._stand_ins[id(tensor)]
        if tensor.grad_fn is not None:
            self.refuse(
                "this uses a tensor that was computed from trainable ones before the step, so its gradient "
                "would be lost. Compute it inside loss_fn, or detach it"
            )
        self.captured[id(tensor)] = tensor
        # Compiling moves the model, but not the user's other tensors.
        return tensor.to(self._device) if tensor.dim() and tensor.device != self._device else tensor

    def _record_source_line(self) -> None:
        trace = None
        for node in reversed(self._tracer.graph.nodes):
            if node.op == "placeholder" or "stack_trace" in node.meta:
                break
            if node.op == "call_function":
                node.meta["stack_trace"] = trace = trace or self._source_line()

    @staticmethod
    def _source_line() -> str:
        frame, line = next(entry for entry in traceback.walk_stack(sys._getframe()) if _is_users(entry[0]))
        file, function = frame.f_code.co_filename, frame.f_code.co_name
        return f'  File "{file}", line {line}, in {function}\n    {linecache.getline(file, line).strip()}\n'
