"""Computes the loss and gradients in eager PyTorch, in little memory and without changing state."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from quipc._errors import Error
from quipc._python_state import AttributeSnapshot, TrainingModes, in_modes, without_recomputation
from quipc._tensors import map_tensors
from quipc._trace import Objective

# Where each function that drops elements takes its probability.
_DROPOUT_ARGUMENTS: dict[Any, tuple[int, str]] = {
    **{
        getattr(functional, name): (1, "p")
        for name in ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
    },
    **{getattr(torch, name): (1, "p") for name in ("dropout", "dropout_", "native_dropout", "feature_dropout")},
    functional.scaled_dot_product_attention: (4, "dropout_p"),
    functional.multi_head_attention_forward: (10, "dropout_p"),
}
_METADATA = {"shape", "size", "dim", "ndim", "numel", "device", "requires_grad", "is_floating_point", "is_cuda"}
_CASTS = {"bfloat16", "half", "float"}
_PRODUCTS = {"linear", "addmm", "matmul", "mm", "bmm", "__matmul__"}
# Few enough to add only about 2% to a product's rounding error.
_NUDGED_FRACTION = 1 / 256


@dataclasses.dataclass
class Outcome:
    loss: float
    # On the host. A tensor with no path to the loss has none.
    gradients: dict[str, torch.Tensor]


class _SavedTensors:
    """Decides how autograd keeps each tensor that it saves."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._sources: weakref.WeakKeyDictionary[torch.UntypedStorage, torch.Tensor] = weakref.WeakKeyDictionary()
        self._limit = _offload_limit(device) if device.type == "cuda" else None

    def widen(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """A copy that is made again in the backward pass rather than kept."""
        wide = tensor.to(dtype)
        self._sources[wide.untyped_storage()] = tensor
        return wide

    def pack(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        source = self._sources.get(tensor.untyped_storage())
        if source is not None and tensor._version == 0:
            dtype, geometry = tensor.dtype, (tensor.shape, tensor.stride(), tensor.storage_offset())
            return lambda: source.to(dtype).as_strided(*geometry)
        tensor, device = tensor.detach(), tensor.device
        if self._limit is not None and torch.cuda.memory_allocated(self._device) > self._limit:
            tensor = tensor.cpu()
        return lambda: tensor.to(device)


def _offload_limit(device: torch.device) -> int:
    """Saved activations may take half of the free memory; the rest is for temporaries."""
    torch.cuda.empty_cache()
    return torch.cuda.memory_allocated(device) + torch.cuda.mem_get_info(device)[0] // 2


class _ReferenceMode(TorchFunctionMode):
    """Turns dropout off, and optionally computes as if every narrower float had the type `wide`."""

    def __init__(
        self,
        stand_ins: dict[int, torch.Tensor],
        wide: torch.dtype | None,
        saved: _SavedTensors,
        nudges: torch.Generator | None,
    ) -> None:
        super().__init__()
        self._nudges = nudges
        self._stand_ins = stand_ins
        self._wide = wide
        self._saved = saved

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs = map_tensors(lambda tensor: self._stand_ins.get(id(tensor), tensor), ([*args], kwargs or {}))
        if func in _DROPOUT_ARGUMENTS:
            position, keyword = _DROPOUT_ARGUMENTS[func]
            if position < len(args):
                args[position] = 0.0
            else:
                kwargs[keyword] = 0.0
        if self._wide is not None:
            return self._call_widened(func, args, kwargs, self._wide)
        result = func(*args, **kwargs)
        if self._nudges and getattr(func, "__name__", "") in _PRODUCTS and _is_narrower(result.dtype, torch.float32):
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
        with torch._C._DisableAutocast():  # the model may enter autocast itself
            return widen(func(*map(widen, args), **{key: widen(value) for key, value in kwargs.items()}))


def _nudge(tensor: torch.Tensor, generator: torch.Generator) -> None:
    """Moves a few elements to a neighbouring 16-bit value, after which all that follows rounds anew."""
    count = round(tensor.numel() * _NUDGED_FRACTION)
    positions = torch.randint(tensor.numel(), (count,), generator=generator, device="cpu")
    signs = torch.randint(2, (count,), generator=generator, device="cpu") * 2 - 1
    positions, factors = positions.to(tensor.device), 1 + signs.to(tensor) * torch.finfo(tensor.dtype).eps
    tensor.data.put_(positions, tensor.data.take(positions) * factors)


def _is_narrower(dtype: torch.dtype, wide: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize < wide.itemsize


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    settings = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = "ieee"
        yield
    finally:
        for backend, setting in zip(backends, settings, strict=True):
            backend.fp32_precision = setting


@dataclasses.dataclass
class Reference:
    objective: Objective
    modes: TrainingModes
    inputs: list[torch.Tensor]
    # The buffers that the forward pass writes.
    written: set[str]
    summed: bool

    def run(self, wide: torch.dtype | None, sample: int = 0) -> Outcome:
        """In the type `wide`, or for None as the user's own loop would: under autocast for bf16.

        Each `sample` but 0 gives another draw of that loop's rounding errors.
        """
        nudges = torch.Generator().manual_seed(sample) if sample else None
        tensors = self.objective.tensors
        device, attributes = tensors.device, AttributeSnapshot(tensors.model)
        try:
            with (
                torch.inference_mode(False),
                torch.enable_grad(),
                torch.random.fork_rng([device] if device.type == "cuda" else []),
                in_modes(tensors.model, self.modes),
                without_recomputation(),
                _without_tf32(),
            ):
                return self._differentiate(wide, device, nudges)
        except Exception as error:
            raise Error(f"eager PyTorch could not compute the reference: {type(error).__name__}: {error}") from error
        finally:
            attributes.restore()
            torch.cuda.empty_cache()

    def _differentiate(self, wide: torch.dtype | None, device: torch.device, nudges: torch.Generator | None) -> Outcome:
        tensors, layout = self.objective.tensors, self.objective.layout
        outcome = Outcome(0.0, {})

        def convert(tensor: torch.Tensor, copy: bool) -> torch.Tensor:
            dtype = wide if wide is not None and _is_narrower(tensor.dtype, wide) else tensor.dtype
            return tensor.detach().to(device, dtype, copy=copy)

        def collect(name: str, leaf: torch.Tensor) -> None:
            assert leaf.grad is not None
            gradient, leaf.grad = leaf.grad.to_dense().cpu(), None
            outcome.gradients[name] = outcome.gradients[name] + gradient if name in outcome.gradients else gradient

        stand_ins = {name: tensors.by_name[name].to(device) for name in tensors.captured}
        stand_ins |= {name: convert(tensors.by_name[name], copy=True) for name in self.written}
        for name in tensors.trainable:
            stand_ins[name] = leaf = convert(tensors.by_name[name], copy=False).requires_grad_()
            leaf.register_post_accumulate_grad_hook(functools.partial(collect, name))

        saved = _SavedTensors(device)
        mode = _ReferenceMode(
            {id(tensors.by_name[name]): tensor for name, tensor in stand_ins.items()}, wide, saved, nudges
        )
        parts = layout.micro_batches if self.summed else 1
        for part in range(parts):
            inputs = [tensor.chunk(parts)[part] if parts > 1 else tensor for tensor in self.inputs]
            batch = layout.build([convert(tensor, copy=True).contiguous() for tensor in inputs])
            hooks = torch.autograd.graph.saved_tensors_hooks(saved.pack, lambda load: load())
            with tensors.replaced_by(stand_ins), self.objective.autocast(), hooks, mode:
                loss = self.objective.loss_fn(tensors.model, batch)
            if loss.requires_grad:
                with torch.autocast(device.type, enabled=False):
                    torch.autograd.backward(loss, inputs=[stand_ins[name] for name in tensors.trainable])
            outcome.loss += loss.item()
        return outcome
