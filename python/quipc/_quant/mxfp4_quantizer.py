"""Loads gpt-oss's checkpoints with their experts as they are published, through transformers' interface."""

from typing import Any

import torch
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.quantizers.quantizers_utils import should_convert_module
from transformers.utils.quantization_config import QuantizationConfigMixin

from quipc._errors import Error
from quipc._experts.layer import is_experts, weight_names
from quipc._quant import mxfp4
from quipc._quant.encoded_layer import PART_NAMES, check_loaded_tensors, dequantize_layers
from quipc._quant.experts import EncodedStack, QuantizedExperts, dense_state, encode
from quipc._quant.ops import EncodedMatrix
from quipc._quant.problems import wrong_shape
from quipc._support import private

_METHOD = "quipc_mxfp4"


@register_quantization_config(_METHOD)
class MXFP4Config(QuantizationConfigMixin):  # type: ignore[misc]
    def __init__(self, stored: dict[str, Any], **_: Any) -> None:
        """`stored` is the checkpoint's `quantization_config`."""
        self.quant_method, self.stored = _METHOD, stored


def _add_blank_parts(path: str, experts: Any, name: str) -> EncodedStack:
    """Under the checkpoint's names. Until they are loaded, the weight is empty and no parameter."""
    shape = getattr(experts, name).shape
    count, outputs, inputs = (shape[0], shape[2], shape[1]) if experts.is_transposed else shape
    if inputs % mxfp4.BLOCK_SIZE:
        raise Error(f"{path}.{name} has {inputs} inputs, but MXFP4 needs a multiple of {mxfp4.BLOCK_SIZE}")
    blocks = count, outputs, inputs // mxfp4.BLOCK_SIZE
    for part, size in zip(PART_NAMES["mxfp4"], ((*blocks, mxfp4.BLOCK_SIZE // 2), blocks), strict=True):
        # Not bytes, to which transformers would convert floats without a word.
        experts.register_buffer(f"{name}_{part}", torch.empty(size, dtype=torch.int8, device="meta"))
    delattr(experts, name)
    setattr(experts, name, torch.empty(0))
    return EncodedStack(EncodedMatrix([], "mxfp4", count * outputs, inputs, []), tuple(shape), experts.is_transposed)


@register_quantizer(_METHOD)
class MXFP4Quantizer(private.LoadingHooks, HfQuantizer):  # type: ignore[misc]
    is_trainable = True

    def before_loading(self, model: Any) -> None:
        skipped = self.quantization_config.stored.get("modules_to_not_convert")
        found = {
            path: layer
            for path, layer in model.named_modules()
            if is_experts(layer) and should_convert_module(path, skipped)
        }
        if not found:
            raise Error("it has no experts, and only those can be MXFP4")
        self.dtypes = {path: layer.down_proj.dtype for path, layer in found.items()}
        self.stacks = {
            path: {name: _add_blank_parts(path, layer, name) for name in weight_names(layer)}
            for path, layer in found.items()
        }
        self.expected = {name: (tensor.shape, tensor.dtype) for name, tensor in model.state_dict().items()}

    def after_loading(self, model: Any) -> None:
        check_loaded_tensors(model, {name: kind for name, kind in self.expected.items() if kind[1] != torch.int8})
        for path, stacks in self.stacks.items():
            for name, stack in stacks.items():
                stack.matrix.parts.extend(self._take(model, f"{path}.{name}_{part}") for part in PART_NAMES["mxfp4"])
                if not (scales := stack.matrix.parts[1]).is_meta and scales.max() == mxfp4.NAN_SCALE:
                    raise Error(f"{path}.{name}_scales is not finite")
            encode(model.get_submodule(path), stacks, self.dtypes[path])
        del self.expected, self.stacks, self.dtypes
        model.config.quantization_config = self.quantization_config.stored

    def _take(self, model: Any, name: str) -> torch.Tensor:
        part: torch.Tensor = model.get_buffer(name)
        if part.dtype != torch.uint8 and not part.is_meta:
            raise Error(f"{name} is missing, or does not hold bytes")
        if part.shape != (shape := self.expected[name][0]):
            raise Error(wrong_shape(name, part.shape, shape))
        return part.byte()

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
        """As it was published, unless merging has made some experts dense."""
        if all(isinstance(layer, QuantizedExperts) for layer in model.modules() if is_experts(layer)):
            return {
                name: tensor for name, tensor in model.state_dict().items() if not name.endswith(".weight_type")
            }, {}
        vars(model.config).pop("quantization_config", None)
        return dense_state(model, model.state_dict()), {}

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        dequantize_layers(model, dtype)
        self.remove_quantization_config(model)
        return model


def quantize_on_meta(model: Any, stored: dict[str, Any]) -> None:
    """Gives a model without weights the layers that loading would."""
    model.hf_quantizer = quantizer = MXFP4Quantizer(MXFP4Config(stored))
    quantizer.preprocess_model(model)
    quantizer.postprocess_model(model)
