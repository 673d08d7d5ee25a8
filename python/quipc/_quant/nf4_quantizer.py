"""Gives transformers NF4 layers without bitsandbytes, through its interface for quantization methods."""

from typing import Any

import torch
from torch import nn
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.quantizers.quantizers_utils import should_convert_module
from transformers.utils.quantization_config import QuantizationConfigMixin

from quipc._errors import Error
from quipc._experts.layer import is_experts, weight_names
from quipc._quant import experts, nf4, nf4_format
from quipc._quant.encoded_layer import check_loaded_tensors, dequantize_layers
from quipc._quant.encoded_linear import EncodedLinear, encode
from quipc._quant.nf4_linear import ENCODED_CLASSES
from quipc._quant.ops import EncodedMatrix
from quipc._quant.problems import wrong_shape
from quipc._support import private

_METHOD = "quipc_nf4"


@register_quantization_config(_METHOD)
class NF4Config(QuantizationConfigMixin):  # type: ignore[misc]
    def __init__(self, stored: dict[str, Any] | None = None, with_experts: bool = True, **_: Any) -> None:
        """`stored` is the `quantization_config` of a checkpoint that is already quantized."""
        self.quant_method, self.stored, self.with_experts = _METHOD, stored or {}, with_experts


def _matrix_shape(layer: Any) -> tuple[int, int]:
    return (layer.nf, layer.nx) if isinstance(layer, Conv1D) else (layer.out_features, layer.in_features)


def _set_aside(model: nn.Module, name: str, value: object) -> dict[str, torch.Tensor]:
    """A layer stays dense until the model is loaded, with its codes beside a weight that takes no room."""
    path, _, weight = name.rpartition(".")
    vars(model.get_submodule(path)).setdefault("quipc_codes", {})[weight] = value
    return {name: torch.empty(0)}


def _quantize_stack(weight: torch.Tensor) -> experts.EncodedStack:
    """Experts are most of their model, so their scales are quantized too."""
    count, rows, columns = weight.shape
    matrix = nf4_format.blank(count * rows, columns, nf4_format.default_numbers(nested=True))
    if not weight.is_meta:
        matrix.parts[:] = nf4.quantize_scales(nf4.quantize(weight))
    return experts.EncodedStack(matrix, tuple(weight.shape))


class _Quantize(ConversionOps):  # type: ignore[misc]
    def convert(self, tensors: dict[str, Any], model: nn.Module, **_: Any) -> dict[str, torch.Tensor]:
        ((name, weight),) = tensors.items()
        weight = weight[0] if isinstance(weight, list) else weight
        layer = model.get_submodule(name.rpartition(".")[0])
        if weight.shape != model.get_parameter(name).shape:
            return {name: weight}  # to be reported with the other tensors
        if is_experts(layer):
            return _set_aside(model, name, _quantize_stack(weight))
        parts = nf4.quantize(weight.T if isinstance(layer, Conv1D) else weight)
        return _set_aside(model, name, EncodedMatrix(parts, "nf4", *_matrix_shape(layer), [nf4.BLOCK_SIZE]))


class _Gather(ConversionOps):  # type: ignore[misc]
    def convert(self, tensors: dict[str, Any], model: nn.Module, full_layer_name: str, **_: Any) -> dict[str, Any]:
        tensors = {name: values[0] for name, values in tensors.items()}
        if list(tensors) == ["weight"] and tensors["weight"].is_floating_point():
            return tensors
        return {"weight": _set_aside(model, full_layer_name, tensors)[full_layer_name]}


@register_quantizer(_METHOD)
class NF4Quantizer(private.LoadingHooks, HfQuantizer):  # type: ignore[misc]
    is_trainable = True

    def before_loading(self, model: Any) -> None:
        stored = self.quantization_config.stored
        skipped = self.get_modules_to_not_convert(
            model, stored.get("llm_int8_skip_modules"), private.modules_kept_in_fp32(model)
        )
        self.expected = {name: (tensor.shape, tensor.dtype) for name, tensor in model.state_dict().items()}
        self.targets = {
            f"{path}.weight"
            for path, layer in model.named_modules()
            if type(layer) in ENCODED_CLASSES and should_convert_module(path, skipped)
        }
        for path, layer in model.named_modules() if self.quantization_config.with_experts else ():
            if is_experts(layer) and should_convert_module(path, skipped):
                self.targets |= {f"{path}.{name}" for name in weight_names(layer)}
        if not self.targets:
            raise Error("it has no linear layer to quantize")
        # transformers would convert codes that are stored as floats to the model's type.
        if (storage := getattr(torch, stored.get("bnb_4bit_quant_storage", "uint8"))).is_floating_point:
            for weight in (model.get_parameter(name) for name in self.targets if name.endswith(".weight")):
                weight.data = weight.data.to(storage)

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self.targets

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        return 0.5 if param_name in self.targets else param.element_size()

    def get_new_dtype(self, converter: Any, param: Any, dtype: torch.dtype | None) -> Any:
        """Codes and their scales keep the types that they were stored in."""
        is_gathered = any(isinstance(operation, _Gather) for operation in getattr(converter, "operations", ()))
        return None if is_gathered else super().get_new_dtype(converter, param, dtype)

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize()

    def get_weight_conversions(self) -> list[WeightConverter]:
        return [WeightConverter(list(nf4_format.NAMES), "weight", [_Gather()])] if self.pre_quantized else []

    def after_loading(self, model: Any) -> None:
        for path, layer in model.named_modules():
            aside = vars(layer).pop("quipc_codes", {})
            if is_experts(layer) and f"{path}.down_proj" in self.targets:
                self._encode_experts(path, layer, aside)
            if (codes := aside.get("weight")) is None:
                continue
            if type(layer) not in ENCODED_CLASSES:
                raise Error(f"{path} is quantized, but it is a {type(layer).__name__} and not a linear layer")
            matrix = nf4_format.read(path, codes, *_matrix_shape(layer)) if self.pre_quantized else codes
            if not self.pre_quantized and not matrix.parts[1].is_meta and not matrix.parts[1].isfinite().all():
                raise Error(f"{path}.weight is not finite")
            encode(layer, ENCODED_CLASSES[type(layer)], matrix, self.expected.pop(f"{path}.weight")[1])
        check_loaded_tensors(model, self.expected)
        del self.expected, self.targets
        private.drop_weight_conversions(model, lambda c: isinstance(getattr(c, "operations", [0])[0], _Gather))
        model.is_loaded_in_4bit = True
        self._describe(model)

    def _encode_experts(self, path: str, layer: Any, stacks: dict[str, experts.EncodedStack]) -> None:
        """bitsandbytes' checkpoints hold them dense, and transformers quantizes nothing in those."""
        expected = {name: self.expected.pop(f"{path}.{name}") for name in weight_names(layer)}
        for name, (shape, _) in expected.items():
            if name not in stacks:
                if (weight := getattr(layer, name)).shape != shape:
                    raise Error(wrong_shape(f"{path}.{name}", weight.shape, shape))
                stacks[name] = _quantize_stack(weight)
            if not (offset := stacks[name].matrix.parts[-1]).is_meta and not offset.isfinite():
                raise Error(f"{path}.{name} is not finite")
        experts.encode(layer, stacks, expected["down_proj"][1])

    def _describe(self, model: Any) -> None:
        """Brings the configuration in line with the layers, of which merging makes some dense."""
        if not (encoded := [layer for layer in model.modules() if isinstance(layer, EncodedLinear)]):
            vars(model.config).pop("quantization_config", None)
            return
        dense = [path for path, layer in model.named_modules() if type(layer) in ENCODED_CLASSES]
        nested = len(encoded[0].encoding.numbers) > 1
        model.config.quantization_config = nf4_format.settings(encoded[0].weight_type.dtype, nested, dense)

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
        self._describe(model)
        state = experts.dense_state(model, model.state_dict())
        for path, layer in model.named_modules():
            if isinstance(layer, EncodedLinear):
                for name in (*layer.buffer_names(), "weight_type"):
                    state.pop(f"{path}.{name}", None)
                stored = nf4_format.write(layer.matrix(), layer.weight_type.dtype)
                state |= {f"{path}.{name}": tensor for name, tensor in stored.items()}
        return state, {}

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        dequantize_layers(model, dtype)
        self.remove_quantization_config(model)
        return model

    def remove_quantization_config(self, model: Any) -> None:
        super().remove_quantization_config(model)
        model.is_loaded_in_4bit = False


def loading_options(config: Any, settings: NF4Config) -> dict[str, Any]:
    """Makes `from_pretrained` quantize the weights, or read them if it is given their stored settings."""
    if not settings.stored:
        return {"quantization_config": settings}
    config.quantization_config = settings.to_dict()
    return {}


def quantize_on_meta(model: Any, settings: NF4Config) -> None:
    """Gives a model without weights the layers that loading would."""
    model.hf_quantizer = quantizer = NF4Quantizer(settings, pre_quantized=False)
    quantizer.preprocess_model(model)
    numbers = nf4_format.default_numbers(nested=bool(settings.stored.get("bnb_4bit_use_double_quant")))
    for name in quantizer.targets:
        if name.endswith(".weight"):
            layer = model.get_submodule(name.removesuffix(".weight"))
            _set_aside(model, name, nf4_format.blank(*_matrix_shape(layer), numbers))
    quantizer.postprocess_model(model)
