"""Loads checkpoints whose weights are FP8 with block scales, and keeps them so, through transformers' interface."""

import json
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.quantizers.quantizers_utils import should_convert_module
from transformers.utils.quantization_config import QuantizationConfigMixin

from quipc._errors import Error
from quipc._experts.layer import is_experts, weight_names
from quipc._quant import encoded_linear, experts, fp8_blocks
from quipc._quant.encoded_layer import EncodedLayer, check_loaded_tensors, dequantize_layers
from quipc._quant.ops import EncodedMatrix
from quipc._quant.problems import wrong_shape
from quipc._support import private

_METHOD = "quipc_fp8"
_FP8 = torch.float8_e4m3fn
# Despite this name, the weights are multiplied by them.
_SCALES = private.FP8_SCALES_SUFFIX
# The type of scales that have not been loaded.
_ABSENT = torch.int8


class FP8Linear(encoded_linear.EncodedLinear, nn.Linear):  # type: ignore[misc, override]
    dense_class = nn.Linear


@register_quantization_config(_METHOD)
class FP8Config(QuantizationConfigMixin):  # type: ignore[misc]
    def __init__(self, stored: dict[str, Any], **_: Any) -> None:
        """`stored` is the checkpoint's `quantization_config`."""
        self.quant_method, self.stored = _METHOD, stored
        if (kind := stored.get("fmt", "e4m3")) != "e4m3":
            raise Error(f"its FP8 weights have the format {json.dumps(kind)}, and only e4m3 is supported")
        block = _block_size(stored)
        is_pair = isinstance(block, list | tuple) and len(block) == 2
        if block is not None and not (is_pair and all(type(size) is int and 0 < size < 2**30 for size in block)):
            raise Error(f"weight_block_size must be two positive integers or null, not {json.dumps(block)}")


def _block_size(stored: dict[str, Any]) -> Any:
    """None if each matrix has one scale."""
    return stored.get("weight_block_size", [128, 128])


def _names_of_weights(layer: nn.Module) -> tuple[str, ...]:
    """Those that may be FP8."""
    return weight_names(layer) if is_experts(layer) else ("weight",) if isinstance(layer, nn.Linear) else ()


def _layers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    return ((path, layer) for path, layer in list(model.named_modules()) if _names_of_weights(layer))


@register_quantizer(_METHOD)
class FP8Quantizer(private.LoadingHooks, HfQuantizer):  # type: ignore[misc]
    """The tensors say which layers are FP8, as the lists in published configurations are often incomplete."""

    is_trainable = True

    def before_loading(self, model: Any) -> None:
        self.expected = {name: (tensor.shape, tensor.dtype) for name, tensor in model.state_dict().items()}
        for _, layer in _layers(model):
            for name in _names_of_weights(layer):
                _, grid = self._layouts(name, getattr(layer, name).shape)[0]
                layer.register_buffer(name + _SCALES, torch.empty(grid, dtype=_ABSENT, device="meta"))
        private.allow_missing_tensors(model, f"{_SCALES}$")

    def _layouts(self, name: str, shape: torch.Size) -> list[tuple[list[float], tuple[int, ...]]]:
        """The codec's numbers and the scales' shape. A gate and its partner may have been scaled apart, or as one."""
        *count, rows, columns = shape
        layouts = []
        for own_rows in (rows // 2, rows) if name == "gate_up_proj" and rows % 2 == 0 else (rows,):
            numbers = [*map(float, _block_size(self.quantization_config.stored) or (own_rows, columns)), own_rows]
            layouts.append((numbers, (*count, *fp8_blocks.count_blocks(rows, columns, numbers))))
        return layouts

    def after_loading(self, model: Any) -> None:
        is_quantized = False
        for path, layer in _layers(model):
            found = {name: self._take(path, layer, name) for name in _names_of_weights(layer)}
            if matrices := {name: matrix for name, matrix in found.items() if matrix}:
                self._encode(path, layer, matrices)
                is_quantized = True
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point() and tensor.dtype.itemsize == 1:
                raise Error(f"{name} is {tensor.dtype}, but only linear layers and experts may be, in {_FP8}")
        if not is_quantized:
            raise Error("its configuration says FP8, but none of its weights is")
        check_loaded_tensors(model, self.expected)
        del self.expected
        model.config.quantization_config = self.quantization_config.stored

    def _take(self, path: str, layer: Any, name: str) -> EncodedMatrix | None:
        """None for a dense weight."""
        weight, scales, full_name = getattr(layer, name), getattr(layer, name + _SCALES), f"{path}.{name}"
        delattr(layer, name + _SCALES)
        if weight.dtype != _FP8:
            if scales.dtype != _ABSENT or not weight.is_floating_point():
                raise Error(f"{full_name} is {weight.dtype}, but a quantized weight must be {_FP8}")
            return None
        if not scales.is_floating_point():
            raise Error(f"{full_name}{_SCALES} is missing, or does not hold floats")
        if weight.shape != (shape := self.expected[full_name][0]):
            raise Error(wrong_shape(full_name, weight.shape, shape))
        layouts = self._layouts(name, shape)
        fitting = (own for own, grid in layouts if scales.shape == grid or scales.numel() == math.prod(grid) == 1)
        if not (numbers := next(fitting, None)):
            raise Error(wrong_shape(full_name + _SCALES, scales.shape, layouts[0][1]))
        codes, scales = weight.detach().view(torch.uint8).contiguous(), scales.float().contiguous()
        if not codes.is_meta and not (scales.isfinite().all() and _are_numbers(codes)):
            raise Error(f"{full_name} is not finite")
        return EncodedMatrix([codes, scales], fp8_blocks.CODEC, math.prod(shape[:-1]), shape[-1], numbers)

    def _encode(self, path: str, layer: Any, matrices: dict[str, EncodedMatrix]) -> None:
        """A layer becomes dense if it has a `forward` of its own, or sizes that the compiler cannot decode."""
        dtype = self.expected[f"{path}.{next(iter(matrices))}"][1]
        shapes = {name: tuple(self.expected.pop(f"{path}.{name}")[0]) for name in matrices}
        fits = len(matrices) == len(_names_of_weights(layer)) and all(
            math.gcd(matrix.columns, int(matrix.numbers[1])) % fp8_blocks.COLUMN_MULTIPLE == 0
            for matrix in matrices.values()
        )
        if fits and is_experts(layer):
            experts.encode(layer, {name: experts.EncodedStack(matrices[name], shapes[name]) for name in shapes}, dtype)
        elif fits and type(layer) is nn.Linear:
            encoded_linear.encode(layer, FP8Linear, matrices["weight"], dtype)
        else:
            for name, matrix in matrices.items():
                setattr(layer, name, nn.Parameter(matrix.decode(dtype).view(shapes[name]), requires_grad=False))

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
        """As it was published, but for the layers that merging has made dense."""
        state, layers = model.state_dict(), dict(_layers(model))
        encoded: dict[str, Any] = {path: layer for path, layer in layers.items() if isinstance(layer, EncodedLayer)}
        for path, layer in encoded.items():
            for own in layer.state_dict().keys() & {"weight_type", *dict(layer.named_buffers(recurse=False))}:
                del state[f"{path}.{own}"]
            for name in _names_of_weights(layer):
                codes, scales = (layer.matrix(name) if is_experts(layer) else layer.matrix()).parts
                state |= {f"{path}.{name}": codes.view(_FP8), f"{path}.{name}{_SCALES}": scales}
        # The scales of activations were not loaded.
        model.config.quantization_config = self.quantization_config.stored | {
            "activation_scheme": "dynamic",
            "modules_to_not_convert": [path for path in layers if path not in encoded],
        }
        if not encoded:
            del model.config.quantization_config
        return state, {}

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        dequantize_layers(model, dtype)
        self.remove_quantization_config(model)
        return model


def _are_numbers(codes: torch.Tensor) -> bool:
    """The largest magnitude stands for NaN. This makes no copy."""
    return bool(codes.max() < 0xFF and codes.view(torch.int8).max() < 0x7F)


def quantize_on_meta(model: Any, settings: FP8Config) -> None:
    """Gives a model without weights the layers that its configuration implies."""
    model.hf_quantizer = quantizer = FP8Quantizer(settings)
    quantizer.preprocess_model(model)
    listed = settings.stored.get("modules_to_not_convert") or settings.stored.get("ignored_layers")
    skipped = quantizer.get_modules_to_not_convert(model, listed, private.modules_kept_in_fp32(model))
    for path, layer in _layers(model):
        if should_convert_module(path, skipped) and layer is not model.get_output_embeddings():
            for name in _names_of_weights(layer):
                setattr(layer, name, nn.Parameter(getattr(layer, name).to(_FP8), requires_grad=False))
                setattr(layer, name + _SCALES, getattr(layer, name + _SCALES).float())
    quantizer.postprocess_model(model)
