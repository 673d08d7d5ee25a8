"""Refuses, while the loss is traced, what `torch.export` would silently drop or freeze."""

import contextlib
import functools
import linecache
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import nn
from torch.autograd.function import BackwardCFunction
from torch.fx.experimental.proxy_tensor import get_proxy_slot
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, free_unbacked_symbols
from torch.nn.modules.module import register_module_buffer_registration_hook
from torch.overrides import TorchFunctionMode

from quipc._engine.compiler import imported_ops
from quipc._errors import CompileError, package_of
from quipc._recurrences.stock import Recurrences
from quipc._state.observer import Observer
from quipc._state.scope import Scope, scope_of
from quipc._support import private
from quipc._tensors.hooks import HOOK_ADVICE, name_and_place, saving_hook
from quipc._tensors.model import ModelTensors
from quipc._tensors.trees import map_tensors, tensors_in
from quipc._tracing.checkpointing import Recomputations
from quipc._tracing.checks import Checks, is_check_helper
from quipc._tracing.clipped_weights import ClippedWeights
from quipc._tracing.complex_numbers import ComplexNumbers
from quipc._tracing.ctc import CtcLosses
from quipc._tracing.expansions import RECURRENT_LAYERS, expanding, outside_autocast
from quipc._tracing.experts import routing_experts
from quipc._tracing.freezing import Freezing
from quipc._tracing.functions import trace_function
from quipc._tracing.image_grids import advise_on_grids, placing_images
from quipc._tracing.known_values import KnownValues
from quipc._tracing.limits import TraceSize
from quipc._tracing.masks import broadcasting_masks
from quipc._tracing.rope import advise_on_branch, selecting_frequencies
from quipc._tracing.selections import Selections
from quipc._tracing.symbols import SYMBOLIC
from quipc._tracing.writes import sparing_real_tensors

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
_HOST_READS = {"item", "tolist", "numpy", "__array__", "__int__", "__float__", "__index__", "equal", "allclose"}
_BRANCHES = {"__bool__", "is_nonzero", "__contains__"}
# With the argument that makes them update those, which is the sixth.
_NORMS_WITH_STATISTICS = {"batch_norm": "training", "instance_norm": "use_input_stats"}
# Whether these copy, alias or fail depends on the strides.
_RESHAPES = {"contiguous", "reshape", "reshape_as", "flatten", "ravel", "view", "view_as", "as_strided"}
# Export would record these as ops, although their answers are in the graph already.
_QUESTIONS_ON_TYPES = {"promote_types", "result_type", "can_cast"}
_HOOKING_MODULES = ("torch.autograd.graph", "torch.utils.hooks", "torch.nn.modules.module")


def is_users(frame: FrameType) -> bool:
    return (
        package_of(frame) not in ("torch", "quipc") and scope_of(frame.f_globals.get("__name__")) is not Scope.STANDARD
    )


def _users_line() -> tuple[FrameType, int]:
    frames = traceback.walk_stack(sys._getframe())
    return next(entry for entry in frames if is_users(entry[0]) and not is_check_helper(entry[0]))


def _users_frame() -> FrameType:
    return _users_line()[0]


def locate(model: nn.Module, frames: list[tuple[FrameType, int]], message: str) -> str:
    """Adds the module path and the user's source line to a message. Frames are innermost first."""
    # The tracer wraps shared modules in proxies, which keep the original's attributes.
    paths = {id(vars(module)): path for path, module in model.named_modules()}
    receivers = (frame.f_locals.get("self") for frame, _ in frames)
    path = next(filter(None, (paths.get(id(vars(r))) for r in receivers if isinstance(r, nn.Module))), None)
    if path:
        message = f"in {path}: {message}"
    for frame, line in frames:
        if is_users(frame):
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
        self.observer = Observer()
        self.recomputations = Recomputations(self.refuse)
        self.freezing = Freezing(self.refuse)
        self._complex_numbers = ComplexNumbers(self.refuse)
        self._checks = Checks(self.refuse)
        self._selections = Selections(tensors.model, _users_frame, self.refuse)
        self._ctc_losses, self._size = CtcLosses(_users_frame), TraceSize(self.refuse)
        self._clipped_weights = ClippedWeights(_users_frame)
        self._recurrences = Recurrences(tensors.model)
        self.known_values = KnownValues(_users_frame, self.refuse)
        # Tensors whose .data may be assigned, as they are the trace's own and have no gradient.
        self.copies: list[torch.Tensor] = []
        self._must_be_used: list[tuple[Any, Any, list[tuple[FrameType, int]]]] = []
        self._traced_functions: set[type] = set()
        self.functions_applied = 0
        # Kept because the model's own code may catch the exception and carry on differently.
        self.refusal: CompileError | None = None
        self.captured: dict[int, torch.Tensor] = {}
        # The copies of those that lie on another device, with their versions.
        self._moved: list[tuple[torch.Tensor, int]] = []
        self.avoided_dtypes: set[torch.dtype] = set()
        # By storage, its version when it was first reshaped.
        self.reshaped_at: dict[int, int] = {}

    def refuse(self, message: str, frames: list[tuple[FrameType, int]] | None = None) -> NoReturn:
        frames = frames or list(traceback.walk_stack(sys._getframe()))
        self.refusal = self.refusal or CompileError(locate(self._tensors.model, frames, message))
        raise self.refusal

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Enter this inside the trace."""
        tensors = self._tensors
        self._stand_ins = {id(tensors.by_name[name]): table[key] for name, table, key in tensors.slots}
        for name, table, key in tensors.slots:  # export leaves out the attributes that users put on tensors
            vars(table[key]).update(vars(tensors.by_name[name]) | vars(table[key]))
        self._tracer = private.active_tracer()
        # Its own traces skip every function that is not called `forward`, loss_fn included.
        self._tracer.record_stack_traces = False
        with contextlib.ExitStack() as stack:
            stack.enter_context(register_module_buffer_registration_hook(self._on_buffer_assigned))
            for name in ("manual_seed", "set_rng_state"):
                stack.enter_context(self._forbidding(name))
            stack.enter_context(private.intercepting_functions(self._is_tracing, self._apply_function))
            stack.enter_context(expanding())
            stack.enter_context(sparing_real_tensors())
            stack.enter_context(routing_experts())
            stack.enter_context(self._recurrences.standing_in())
            stack.enter_context(selecting_frequencies(tensors.model))
            stack.enter_context(placing_images(tensors.model, self.known_values))
            stack.enter_context(broadcasting_masks())
            stack.enter_context(self._selections.keeping_sizes())
            stack.enter_context(self._checks.intercepting(self._is_tracing))
            # Their checks of arguments branch on values, and only ever raise.
            stack.enter_context(private.without_distribution_checks())
            stack.enter_context(self.freezing.following({id(table[key]): name for name, table, key in tensors.slots}))
            stack.enter_context(self)
            yield
        self._complex_numbers.check_unwritten()

    def follows_tensors(self) -> bool:
        """Whether what an op does may now depend on which tensor it gets, and not just on that one's kind."""
        return self._selections.has_selected() or self.known_values.has_any()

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
        self.functions_applied += 1
        self.observer.note_function(function)
        # Containers are passed on as they are, since `forward` may write into them.
        args = tuple(self._as_operand(value) if isinstance(value, torch.Tensor) else value for value in args)
        require_used = functools.partial(self._require_used, function)
        return trace_function(function, args, kwargs, self.refuse, self._in_backward, require_used)

    @contextlib.contextmanager
    def _in_backward(self) -> Iterator[None]:
        with self.observer.in_backward(), self._checks.in_backward():
            yield

    def _require_used(self, function: Any, results: Sequence[torch.Tensor]) -> None:
        frames = list(traceback.walk_stack(sys._getframe()))
        self._must_be_used += [
            (get_proxy_slot(result, self._tracer).proxy.node, function, frames) for result in results
        ]

    def check_results_used(self, loss: torch.Tensor) -> None:
        """A traced backward gets zeros for a result without a path to the loss, also where it has asked for None."""
        pending, reached = [get_proxy_slot(loss, self._tracer).proxy.node] if self._must_be_used else [], set()
        while pending:
            if (node := pending.pop()) not in reached and node.target is not torch.ops.aten.detach.default:
                reached.add(node)
                pending += node.all_input_nodes
        for node, function, frames in self._must_be_used:
            if node not in reached:
                message = "calls set_materialize_grads(False), and the loss does not use one of its results"
                self.refuse(f"{function.__name__} {message}. Leave that call out, and take zeros", frames)

    def check_no_custom_backward(self, tensor: torch.Tensor) -> None:
        """Catches the result of a custom op, whose backward runs out of the trace's sight."""
        with private.without_torch_function():
            node = tensor.grad_fn
        if not isinstance(node, BackwardCFunction) or private.function_class(node) in self._traced_functions:
            return
        name = private.function_class(node).__name__.removeprefix("GeneratedBackwardFor_").removesuffix("_default")
        if not any(name == known.replace("::", "_") for known in imported_ops()):
            self.refuse(f"the custom op {name} is opaque. Write it with tensor operations, or as an autograd.Function")

    def _on_buffer_assigned(self, module: nn.Module, name: str, value: torch.Tensor | None) -> None:
        buffers = private.buffers_of(module)
        is_being_made = name not in buffers and not self.observer.knows(module)  # as CrossEntropyLoss(weight) is
        if self._is_tracing() and value is not buffers.get(name) and not is_being_made:
            self.refuse(f"assigning to the buffer {name} would be lost. Write into it with self.{name}.copy_(...)")

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._complex_numbers.takes(func, types):
            with self:  # what their parts do is watched like the rest
                return self._complex_numbers.call(func, args, kwargs)
        return self.observer.unreported(self._rewrite_or_call, func, args, kwargs)

    def _rewrite_or_call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        for rewriter in (self.known_values, self._checks, self._selections, self._ctc_losses, self._clipped_weights):
            if rewriter.takes(func, args, kwargs):
                with self:
                    return rewriter.call(func, args, kwargs)
        return self._call(func, args, kwargs)

    def _call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "").partition(".")[0]  # without an ATen overload
        field = func.__self__.__name__ if name in ("__get__", "__set__") else None  # type: ignore[attr-defined]
        if field == "data" and name == "__get__":
            func = torch.Tensor.detach  # export does not record .data
        if field == "data" and name == "__set__" and any(args[0] is copy for copy in self.copies):
            func, field = torch.Tensor.copy_, None
        self._check_call(name, field, args, kwargs)
        if name in _QUESTIONS_ON_TYPES:
            with private.outside_trace():
                return func(*args, **kwargs)
        if "requires_grad" in (field, name.removesuffix("_")):
            tensor = self._stand_ins.get(id(args[0]), args[0])
            if name == "__get__":
                return self.freezing.get(tensor)
            if self.freezing.set(tensor, args[1] if len(args) > 1 else kwargs.get("requires_grad", True)):
                return None if field else args[0]
        if self._compares_uniform_with_zero(name, args):
            func, args = torch.tensor, (False,)
        self._size.check(self._tracer.graph, func, args)
        if func in RECURRENT_LAYERS and torch.is_autocast_enabled(self._device.type):
            self.avoided_dtypes.add(torch.get_autocast_dtype(self._device.type))
            func = outside_autocast(func, self._device)
        self._inside_operation = True
        try:
            resolved_args, resolved_kwargs = map_tensors(self._resolve if field else self._as_operand, (args, kwargs))
            result = func(*resolved_args, **resolved_kwargs)
        except GuardOnDataDependentSymNode:
            self._refuse_data_dependence(name)
        finally:
            self._inside_operation = False
        for value in result if isinstance(result, tuple | list) else (result,):
            sizes = value.shape if isinstance(value, torch.Tensor) else (value,)
            if any(isinstance(size, SYMBOLIC) and free_unbacked_symbols(size) for size in sizes):
                self._refuse_data_dependence(name)
        if self._moved:
            self._refuse_writes_to_moved(name, args, kwargs)
        for tensor in tensors_in(result):
            self.check_no_custom_backward(tensor)
        if name in _RESHAPES and args and private.is_fake(args[0]):
            self.reshaped_at.setdefault(private.storage_identity(args[0]), private.version(args[0]))
        if name == "rand":
            self._last_uniform = result
        self.recomputations.note(name, func, args, kwargs, result, self._record_source_line())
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
            self.refuse(f"the gradient hook {name_and_place(args[1])} {HOOK_ADVICE}")
        if field == "grad_fn" and self._asks_for_users():
            self.refuse("a compiled step has no autograd graph, so grad_fn and hooks on it are not supported")
        if torch.is_grad_enabled() and (hook := saving_hook()):
            self.refuse(hook)
        if name in ("backward", "grad"):
            self.refuse(f"{name}() is not supported inside loss_fn: return the loss, and quipc differentiates it")
        if (name, field) == ("__set__", "data"):
            self.refuse("assigning to .data would be lost. Write with copy_() under torch.no_grad()")
        if name in ("numpy", "__array__", "equal", "allclose"):
            self._refuse_data_dependence(name)
        if (name in _HOST_READS or name in _BRANCHES) and not private.is_fake(args[0]):
            self._refuse_data_dependence(name)

    def _asks_for_users(self) -> bool:
        """These parts of PyTorch hand nodes out, or put hooks on them."""
        caller = self._caller()
        return is_users(caller) or caller.f_globals.get("__name__") in _HOOKING_MODULES

    @staticmethod
    def _caller() -> FrameType:
        return next(frame for frame, _ in traceback.walk_stack(sys._getframe()) if package_of(frame) != "quipc")

    def _refuse_data_dependence(self, name: str) -> NoReturn:
        module = self._caller().f_globals.get("__name__")
        if name in _BRANCHES:
            self.refuse(_BRANCH + advise_on_branch(module))
        self.refuse((_HOST_READ if name in _HOST_READS else _DYNAMIC_SHAPE) + advise_on_grids(module))

    def _as_operand(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.freezing.as_operand(self._resolve(tensor))

    def _resolve(self, tensor: torch.Tensor) -> torch.Tensor:
        """Handles real tensors, which reach the trace through closures and plain attributes."""
        if private.is_fake(tensor):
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
        if not tensor.dim() or tensor.device == self._device:
            return tensor
        moved = tensor.to(self._device)
        if not tensor.is_meta:
            self._moved.append((moved, private.version(moved)))
        return moved

    def _refuse_writes_to_moved(self, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        """The graph would write to its own copy. A norm's update of its statistics changes no version."""
        is_written = any(private.version(moved) != version for moved, version in self._moved)
        if name in _NORMS_WITH_STATISTICS and kwargs.get(_NORMS_WITH_STATISTICS[name], any(args[5:6])):
            operands = (value for value in (*args[1:], *kwargs.values()) if isinstance(value, torch.Tensor))
            is_written |= any(
                not (private.is_fake(tensor) or tensor.is_meta or isinstance(tensor, nn.Parameter))
                and tensor.device != self._device
                for tensor in operands
            )
        if is_written:
            self.refuse(
                f"this writes to a tensor outside the model that does not lie on {self._device} as the model does, so "
                "the write would be lost. Move both to one device before compiling"
            )

    def _record_source_line(self) -> list[torch.fx.Node]:
        """On the nodes of the latest call, which it returns."""
        trace, nodes = None, []
        for node in reversed(self._tracer.graph.nodes):
            if node.op == "placeholder" or "stack_trace" in node.meta:
                break
            if node.op == "call_function":
                node.meta["stack_trace"] = trace = trace or self._source_line()
                nodes.append(node)
        return nodes

    @staticmethod
    def _source_line() -> str:
        frame, line = _users_line()
        file, function = frame.f_code.co_filename, frame.f_code.co_name
        return f'  File "{file}", line {line}, in {function}\n    {linecache.getline(file, line).strip()}\n'
