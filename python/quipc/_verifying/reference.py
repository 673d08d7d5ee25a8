"""Computes the loss and gradients in eager PyTorch, in little memory and without changing state."""

import contextlib
import dataclasses
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.nn import functional
from torch.nn.modules.module import register_module_buffer_registration_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from quipc._errors import Error
from quipc._experts.product import product_dtype
from quipc._recurrences.stock import Recurrences
from quipc._spread import Courier, devices_handled
from quipc._support import private
from quipc._tensors import transfer
from quipc._tensors.trees import map_tensors
from quipc._tensors.tripwire import fill, trip_all
from quipc._tracing.attributes import AttributeSnapshot
from quipc._tracing.checkpointing import without_recomputation
from quipc._tracing.modes import TrainingModes, in_modes
from quipc._tracing.trace import Objective
from quipc._verifying.draws import FixedDraws
from quipc._verifying.fp8 import multiply_in_fp8

_RECURRENCES = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
# Where each function that drops elements takes its probability.
_DROPOUT_ARGUMENTS: dict[Any, tuple[int, str]] = {
    **{getattr(functional, name): (1, "p") for name in ("dropout", "dropout1d", "dropout2d", "dropout3d")},
    **{getattr(torch, name): (1, "p") for name in ("dropout", "dropout_", "native_dropout", "feature_dropout")},
    **dict.fromkeys(_RECURRENCES, (5, "dropout")),
    functional.scaled_dot_product_attention: (4, "dropout_p"),
    functional.multi_head_attention_forward: (10, "dropout_p"),
}
_METADATA = {"shape", "size", "dim", "ndim", "numel", "device", "requires_grad", "is_floating_point", "is_cuda"}
_CASTS = {"bfloat16", "half", "float"}
_PRODUCTS = {"linear", "addmm", "matmul", "mm", "bmm", "__matmul__", "conv1d", "conv2d", "conv3d"}
# Few enough to add only about 2% to a product's rounding error.
_NUDGED_FRACTION = 1 / 256
# Saved activations leave half of a GPU's free memory for temporaries, but no more than this.
_MOST_RESERVED_BYTES = 16 * 2**30


@dataclasses.dataclass
class Outcome:
    loss: float
    # On the host. A tensor with no path to the loss has none.
    gradients: dict[str, torch.Tensor]
    metrics: dict[str, float]
    # The saved tensors that were written in place before the backward pass read them, which makes the gradients wrong.
    overwritten: set[int] = dataclasses.field(default_factory=set)


def are_finite(tensors: Iterable[torch.Tensor]) -> bool:
    return all(math.isfinite(tensor.sum(dtype=torch.promote_types(tensor.dtype, torch.float32))) for tensor in tensors)


class _SavedTensors:
    """Decides how autograd keeps each tensor that it saves."""

    def __init__(self, weights: list[torch.Tensor], copied: Collection[int]) -> None:
        """`copied` are the positions, in the order of saving, of those that an earlier run found `overwritten`."""
        self._copied, self._positions = copied, itertools.count()
        # Under hooks PyTorch does not check that a saved tensor still has its values.
        self.overwritten: set[int] = set()
        # These stay where they are in any case.
        self._weights = {weight.untyped_storage().data_ptr() for weight in weights}
        self._sources: weakref.WeakKeyDictionary[torch.UntypedStorage, torch.Tensor] = weakref.WeakKeyDictionary()
        self._offloaded: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[object, torch.Tensor]]
        self._offloaded = weakref.WeakKeyDictionary()
        self._limits = {device: _offload_limit(device) for device in _gpus(weights)}

    def widen(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """A copy that is made again in the backward pass rather than kept."""
        wide = tensor.to(dtype)
        self._sources[wide.untyped_storage()] = tensor
        return wide

    def pack(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        storage, dtype, device = tensor.untyped_storage(), tensor.dtype, tensor.device
        geometry = (tensor.shape, tensor.stride(), tensor.storage_offset())
        source, position = self._sources.get(storage), next(self._positions)
        if source is not None and private.version(tensor) == 0:
            return lambda: source.to(dtype).as_strided(*geometry)
        kept = tensor.detach().clone() if position in self._copied else tensor.detach()
        is_full = device in self._limits and torch.cuda.memory_allocated(device) > self._limits[device]
        if is_full and storage.data_ptr() not in self._weights:
            # Several operations may save one value.
            copies, key = self._offloaded.setdefault(storage, {}), (geometry, dtype, private.version(tensor))
            kept = copies[key] = copies[key] if key in copies else kept.cpu()
        version = private.version(kept)

        def load() -> torch.Tensor:
            if private.version(kept) != version:
                self.overwritten.add(position)
            return kept.to(device)

        return load


def _gpus(tensors: Iterable[torch.Tensor]) -> set[torch.device]:
    return {tensor.device for tensor in tensors if tensor.is_cuda}


def _offload_limit(device: torch.device) -> int:
    torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info(device)[0]
    return torch.cuda.memory_allocated(device) + free - min(free // 2, _MOST_RESERVED_BYTES)


class _ReferenceMode(TorchFunctionMode):
    """Turns dropout off, and optionally computes as if every narrower float had the type `wide`."""

    def __init__(
        self,
        stand_ins: dict[int, torch.Tensor],
        wide: torch.dtype | None,
        saved: _SavedTensors,
        nudges: torch.Generator | None,
        courier: Courier | None,
        fp8_shapes: frozenset[tuple[int, int]],
    ) -> None:
        super().__init__()
        self._fp8_shapes = fp8_shapes
        self._courier = courier
        self._nudges = nudges
        self._stand_ins = stand_ins
        self._wide = wide
        self._saved = saved

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs = map_tensors(lambda tensor: self._stand_ins.get(id(tensor), tensor), ([*args], kwargs or {}))
        if self._courier:
            args, kwargs = self._courier.gather(func, args, kwargs)
        if func in _DROPOUT_ARGUMENTS:
            position, keyword = _DROPOUT_ARGUMENTS[func]
            if position < len(args):
                args[position] = 0.0
            else:
                kwargs[keyword] = 0.0
        if func in _RECURRENCES:
            func = _without_dnn_libraries()(func)
        if self._wide is not None:
            result = self._call_widened(func, args, kwargs, self._wide)
            if self._nudges and getattr(func, "__name__", "") in _PRODUCTS and result.requires_grad:
                result.register_hook(functools.partial(_jitter, product_dtype(result), self._nudges))
            return result
        result = multiply_in_fp8(func, args, kwargs, self._fp8_shapes, self._nudges) if self._fp8_shapes else None
        if result is None:
            result = func(*args, **kwargs)
        if self._nudges and getattr(func, "__name__", "") in _PRODUCTS and _is_narrower(result.dtype, torch.float32):
            with private.without_torch_function():  # or FixedDraws would fix these draws too
                _nudge(result, self._nudges)
        return result

    def _call_widened(self, func: Any, args: list[Any], kwargs: dict[str, Any], wide: torch.dtype) -> Any:
        def widen_tensor(tensor: torch.Tensor) -> torch.Tensor:
            return self._saved.widen(tensor, wide) if _is_narrower(tensor.dtype, wide) else tensor

        def widen(value: Any) -> Any:
            if isinstance(value, torch.dtype):
                return wide if _is_narrower(value, wide) else value
            return map_tensors(widen_tensor, value)

        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = func.__self__.__name__
        if name == "dtype" or name in _METADATA:
            return widen(func(*args, **kwargs))
        if name in _CASTS:
            func, args = torch.Tensor.to, [args[0], torch.promote_types(torch.float32, wide)]
        with private.without_autocast():  # the model may enter autocast itself
            return widen(func(*map(widen, args), **{key: widen(value) for key, value in kwargs.items()}))


def _nudge(tensor: torch.Tensor, generator: torch.Generator) -> None:
    """Moves a few elements to a neighbouring 16-bit value, after which all that follows rounds anew."""
    count = round(tensor.numel() * _NUDGED_FRACTION)
    positions = torch.randint(tensor.numel(), (count,), generator=generator, device="cpu")
    signs = torch.randint(2, (count,), generator=generator, device="cpu") * 2 - 1
    positions, factors = positions.to(tensor.device), 1 + signs.to(tensor) * torch.finfo(tensor.dtype).eps
    tensor.data.put_(positions, tensor.data.take(positions) * factors)


def _jitter(dtype: torch.dtype, generator: torch.Generator, gradient: torch.Tensor) -> torch.Tensor:
    """Gives each element a random error of at most one rounding to that type."""
    seed = int(torch.randint(2**62, (), generator=generator, device="cpu"))
    rounding, draws = torch.finfo(dtype).eps / 2, torch.Generator(gradient.device).manual_seed(seed)
    return gradient.addcmul(gradient, torch.empty_like(gradient).uniform_(-rounding, rounding, generator=draws))


def _is_narrower(dtype: torch.dtype, wide: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize < wide.itemsize


@contextlib.contextmanager
def _without_dnn_libraries() -> Iterator[None]:
    """cuDNN's recurrent layers compute in TF32, or under any autocast in fp16. oneDNN's lack bf16 on many CPUs."""
    had_cudnn, had_mkldnn = torch.backends.cudnn.enabled, bool(torch.backends.mkldnn.enabled)
    private.set_cudnn_enabled(False)
    private.set_mkldnn_enabled(False)
    try:
        yield
    finally:
        private.set_cudnn_enabled(had_cudnn)
        private.set_mkldnn_enabled(had_mkldnn)


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    settings = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = "ieee"
        # Models that set cuDNN's flags would turn TF32 on again, or fail as they read the older form of the setting.
        with mock.patch.object(torch.backends.cudnn, "flags", return_value=contextlib.nullcontext()):
            yield
    finally:
        for backend, setting in zip(backends, settings, strict=True):
            backend.fp32_precision = setting


@contextlib.contextmanager
def _creating_floats_as(wide: torch.dtype | None) -> Iterator[None]:
    """A model may fill a new tensor with the lowest number of its activations' type."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.promote_types(default, wide or default))
    try:
        yield
    finally:
        torch.set_default_dtype(default)


def _convert(tensor: torch.Tensor, wide: torch.dtype | None, *, copy: bool, device: Any = None) -> torch.Tensor:
    dtype = wide if wide is not None and _is_narrower(tensor.dtype, wide) else tensor.dtype
    moved = transfer.move(tensor.detach(), device or tensor.device)
    return moved.to(dtype, copy=copy, memory_format=torch.contiguous_format)


@contextlib.contextmanager
def _restoring_modules() -> Iterator[None]:
    """Takes back the tensors that are assigned to any module that runs, also outside the model."""
    tables: dict[int, tuple[dict[str, Any], dict[str, Any]]] = {}

    def remember(module: nn.Module, *_: object) -> None:
        for table in (vars(module), private.buffers_of(module)):
            if id(table) not in tables:
                tables[id(table)] = table, dict(table)

    try:
        with register_module_forward_pre_hook(remember), register_module_buffer_registration_hook(remember):
            yield
    finally:
        for table, saved in tables.values():
            for key in [key for key, value in table.items() if isinstance(value, torch.Tensor)]:
                if key in saved:
                    table[key] = saved[key]
                else:
                    del table[key]


@dataclasses.dataclass
class Reference:
    objective: Objective
    # None is eval mode.
    modes: TrainingModes | None
    # The inputs of each batch whose loss is added.
    parts: list[list[torch.Tensor]]
    # Where the trainer reads each tensor, and the buffers among them that the forward pass writes.
    homes: dict[str, torch.Tensor]
    written: set[str]
    # For runs in fp16.
    loss_scale: float = 1.0
    # What each part's loss and metrics are multiplied by.
    weight: float = 1.0
    # `parts` are those of this many ranks, in order. Each rank starts from the same buffers.
    ranks: int = 1
    # Those of the weights whose products a 16-bit run rounds to 8 bits.
    fp8_shapes: frozenset[tuple[int, int]] = frozenset()

    def run(self, wide: torch.dtype | None, sample: int = 0) -> Outcome:
        """In the type `wide`, or for None as the user's own loop would: under autocast, and for fp16 with a scale.

        Each `sample` but 0 gives another draw of that loop's rounding errors. In a wide type, it draws only the errors
        of rounding the gradient of each product, which no step under autocast can avoid.
        """
        copied: set[int] = set()
        while True:
            scale = self.loss_scale if wide is None else 1.0
            outcome = self._run_once(wide, torch.Generator().manual_seed(sample) if sample else None, scale, copied)
            if outcome.overwritten - copied:
                copied |= outcome.overwritten
            elif scale <= 1 or not math.isfinite(outcome.loss) or are_finite(outcome.gradients.values()):
                return outcome
            else:
                self.loss_scale /= 2

    def _run_once(
        self, wide: torch.dtype | None, nudges: torch.Generator | None, scale: float, copied: Collection[int]
    ) -> Outcome:
        model = self.objective.tensors.model
        attributes = AttributeSnapshot(model)
        for tensor in self.objective.tensors.by_name.values():
            fill(tensor)
        trip_all()
        try:
            with (
                torch.inference_mode(False),
                torch.enable_grad(),
                torch.random.fork_rng(list(_gpus(self.homes.values()))),
                in_modes(model, self.modes),
                without_recomputation(),
                devices_handled(),
                Recurrences(model).by_document(),
                without_tf32(),
                _creating_floats_as(wide),
            ):
                return self._differentiate(wide, nudges, scale, copied)
        except Exception as error:
            raise Error(f"eager PyTorch could not compute the reference: {type(error).__name__}: {error}") from error
        finally:
            attributes.restore()
            torch.cuda.empty_cache()

    def _stand_ins(self, wide: torch.dtype | None) -> dict[str, torch.Tensor]:
        """For the tensors that a run would change, and those outside the model that may lie elsewhere."""
        tensors = self.objective.tensors
        stand_ins = {name: self.homes.get(name, tensors.by_name[name]) for name in tensors.captured}
        stand_ins |= {name: _convert(self.homes[name], wide, copy=True) for name in self.written}
        for name in tensors.trainable:
            stand_ins[name] = nn.Parameter(_convert(tensors.by_name[name], wide, copy=False))
        return stand_ins

    def _differentiate(
        self, wide: torch.dtype | None, nudges: torch.Generator | None, scale: float, copied: Collection[int]
    ) -> Outcome:
        tensors, stand_ins, outcome = self.objective.tensors, self._stand_ins(wide), Outcome(0.0, {}, {})

        def collect(name: str, leaf: torch.Tensor) -> None:
            assert leaf.grad is not None
            gradient, leaf.grad = leaf.grad.to_dense().cpu(), None
            if scale != 1:
                gradient = gradient.to(torch.promote_types(gradient.dtype, torch.float32)) / scale
            outcome.gradients[name] = outcome.gradients[name] + gradient if name in outcome.gradients else gradient

        for name in tensors.trainable:
            stand_ins[name].register_post_accumulate_grad_hook(functools.partial(collect, name))
        weights = [*self.homes.values(), *stand_ins.values()]
        is_spread = tensors.is_spread or len({weight.device for weight in weights}) > 1
        saved, courier = _SavedTensors(weights, copied), Courier() if is_spread else None
        replacements = {id(tensors.by_name[name]): tensor for name, tensor in stand_ins.items()}
        mode = _ReferenceMode(replacements, wide, saved, nudges, courier, self.fp8_shapes)
        losses = []
        for position, part in enumerate(self.parts):
            if position and position % (len(self.parts) // self.ranks) == 0:
                for name in self.written:
                    stand_ins[name].data.copy_(self.homes[name])
            inputs = [_convert(tensor, wide, copy=True, device=tensors.device) for tensor in part]
            hooks = torch.autograd.graph.saved_tensors_hooks(saved.pack, lambda load: load())
            autocast = self.objective.autocast()
            with tensors.replaced_by(stand_ins), _restoring_modules(), autocast, hooks, FixedDraws(), mode:
                loss, metrics, _ = self.objective.compute(tensors.model, inputs)
            if loss.requires_grad:
                with torch.autocast(tensors.device.type, enabled=False):
                    factor = scale * self.weight
                    scaled = loss.to(torch.promote_types(loss.dtype, torch.float32)) * factor if factor != 1 else loss
                    torch.autograd.backward(scaled, inputs=[stand_ins[name] for name in tensors.trainable])
            losses.append(loss.item())
            for name, value in metrics.items():
                outcome.metrics[name] = outcome.metrics.get(name, 0.0) + self.weight * value.item()
        # A part with no valid label adds nothing. Any other NaN still shows in the gradients.
        outcome.loss = self.weight * sum([loss for loss in losses if not math.isnan(loss)] or losses)
        outcome.overwritten = saved.overwritten
        return outcome
