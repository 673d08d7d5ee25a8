"""What layers share whose frozen weights are codes, and which others take for dense ones."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from transformers.quantizers.quantizers_utils import should_convert_module

from quipc._quant.problems import refuse_any, wrong_shape
from quipc._support import private
from quipc._tensors.trees import map_tensors

# The buffers that hold a weight, in its codec's order. Only NF4's double quantization has the last three.
PART_NAMES = {
    "nf4": ("packed", "absmax", "nested_absmax", "nested_quant_map", "nested_offset"),
    "mxfp4": ("blocks", "scales"),
    "fp8_blocks": ("codes", "scales"),
}
_METADATA = {"shape", "dtype", "device", "ndim", "size", "dim", "numel", "requires_grad", "is_floating_point"}
_WRITES = {"__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}


class _DecodedWeight(torch.Tensor):
    """Stands for a layer's weight without holding it. A read decodes a copy, and a write dequantizes the layer."""

    layer: Any
    weight_name: str

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = func.__self__.__name__  # type: ignore[attr-defined]
        if name == "data":
            return args[0]
        if name in _METADATA:
            with private.without_subclass_torch_function():
                return func(*args, **kwargs or {})
        is_write = name in _WRITES or (name.endswith("_") and not name.endswith("__"))
        # torch.nn.init passes its tensor by keyword.
        target = args[0] if args else (kwargs or {}).get("tensor")
        if is_write and isinstance(target, cls) and isinstance(target.layer, EncodedLayer):
            target.layer.dequantize()
        args, kwargs = map_tensors(lambda t: t.values() if isinstance(t, cls) else t, (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return NotImplemented

    def values(self) -> torch.Tensor:
        if isinstance(self.layer, EncodedLayer):
            return self.layer.decoded(self.weight_name)
        weight: torch.Tensor = getattr(self.layer, self.weight_name)
        return weight


class EncodedLayer(private.ConvertingModule):
    # Empty. As a parameter it follows every change of type, so it knows the type that a dense weight would have.
    weight_type: torch.Tensor

    def decoded(self, name: str) -> torch.Tensor:
        """The weight of that name, as the dense layer has it."""
        raise NotImplementedError

    def dequantize(self) -> None:
        """Turns into the dense layer."""
        raise NotImplementedError

    def stand_in(self, name: str, shape: Sequence[int]) -> torch.Tensor:
        if torch.compiler.is_compiling():
            return self.decoded(name)
        like = self.weight_type
        weight = private.make_wrapper_subclass(_DecodedWeight, shape, dtype=like.dtype, device=like.device)
        weight.layer, weight.weight_name = self, name
        return weight

    @contextlib.contextmanager
    def converting(self) -> Iterator[None]:
        """The scales move with the layer, but stay fp32 whatever type it is given."""
        before = dict(self.named_buffers(recurse=False))
        yield
        for name, part in before.items():
            if (after := getattr(self, name)).dtype != part.dtype:
                setattr(self, name, part.to(after.device))


def check_loaded_tensors(model: Any, expected: dict[str, tuple[torch.Size, torch.dtype]]) -> None:
    """transformers checks neither shapes nor types once there is a quantizer."""
    tensors, problems = model.state_dict(keep_vars=True), []
    for name, (shape, dtype) in expected.items():
        if tensors[name].shape != shape:
            problems.append(wrong_shape(name, tensors[name].shape, shape))
        elif tensors[name].dtype != dtype and should_convert_module(name, private.modules_kept_in_fp32(model)):
            tensors[name].data = tensors[name].data.to(dtype)
    refuse_any(problems)


def dequantize_layers(model: torch.nn.Module, dtype: torch.dtype | None) -> None:
    """Without a `dtype`, the model keeps the types that it has."""
    for layer in model.modules():
        if isinstance(layer, EncodedLayer):
            (layer.to(dtype) if dtype else layer).dequantize()
    for parameter in model.parameters() if dtype else ():
        parameter.data = parameter.data.to(dtype)
