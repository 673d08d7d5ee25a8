"""Loads transformers models, one tensor at a time."""

import importlib.util
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch

from quipc._devices.choice import choose_device
from quipc._errors import Error
from quipc._models.shards import reading_one_tensor_at_a_time
from quipc._quant.problems import refuse_any, wrong_shape
from quipc._support import private
from quipc._tensors.aliases import claim

_REQUIRED_PACKAGES = ("transformers", "accelerate")
_SAFETENSORS = ("model.safetensors", "model.safetensors.index.json")
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class _Stock(NamedTuple):
    config: Any
    # One of transformers' auto classes.
    loader: Any


def load_model(
    folder_or_hub_name: str | os.PathLike[str],
    *,
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
    quantize: str | None = None,
) -> Any:
    """Returns a transformers causal language model, in eval mode, whose weights went straight to `device`.

    A model that transformers has only with its tower for images comes with that.
    `device` defaults to that of `compile`; on "meta" only the configuration is read.
    `dtype` defaults to the configuration's, and for QuIP# to fp32.
    `quantize="nf4"` stores the linear layers and the experts in 4 bits. See docs/quantized.md.
    """
    return load_as(folder_or_hub_name, device=device, dtype=dtype, quantize=quantize)


def load_as(
    folder_or_hub_name: str | os.PathLike[str],
    *,
    device: str | torch.device | None,
    dtype: torch.dtype | None,
    quantize: str | None,
    with_experts: bool = True,
    with_tower: bool = False,
) -> Any:
    """`load_model`. Stored runs of format version 1 were quantized without their experts.

    Of some models, transformers loads only the language model unless it is asked for the tower.
    """
    name = os.fspath(folder_or_hub_name)
    try:
        if missing := [package for package in _REQUIRED_PACKAGES if not importlib.util.find_spec(package)]:
            raise Error(f"install {' and '.join(missing)} first")
        if dtype is not None and dtype not in _DTYPES:
            raise Error(f"dtype must be one of {', '.join(map(str, _DTYPES))}, not {dtype!r}")
        if quantize not in (None, "nf4"):
            raise Error(f'quantize must be "nf4" or None, not {quantize!r}')
        target = _choose_device(device)
        model = _load(_resolve(folder_or_hub_name), target, dtype, quantize, with_experts, with_tower)
        claim([*model.parameters(), *model.buffers()])  # safetensors has let go of the memory that it read into
        return model
    except Exception as error:  # transformers, the hub's client and safetensors share no base class
        cause = error if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        raise Error(f"cannot load {name}: {cause}") from error


def _load(
    source: str,
    device: torch.device,
    dtype: torch.dtype | None,
    quantize: str | None,
    with_experts: bool,
    with_tower: bool,
) -> Any:
    settings = _read_settings(source)
    if settings.get("quip_params") is not None:
        if quantize:
            raise Error(f"it is already quantized with QuIP#, so it cannot be quantized to {quantize}")
        return _load_quip(source, settings, device, dtype)
    stock, stored = _parse(source, settings, with_tower=with_tower), settings.get("quantization_config")
    config = stock.config
    if isinstance(stored, dict) and (method := stored.get("quant_method")) in ("mxfp4", "fp8"):
        if quantize:
            raise Error(f"it is already quantized with {method.upper()}, so it cannot be quantized to {quantize}")
        load = _load_mxfp4 if method == "mxfp4" else _load_fp8
        return load(source, stock, stored, device, dtype or config.dtype or torch.bfloat16)
    dtype = dtype or config.dtype or torch.float32
    if quantize or stored is not None:
        return _load_nf4(source, stock, stored, device, dtype, with_experts and bool(quantize))
    return _build_on_meta(stock, dtype) if device.type == "meta" else _stream(source, stock, device, dtype)


def _load_quip(source: str, settings: dict[str, Any], device: torch.device, dtype: torch.dtype | None) -> Any:
    from quipc._quant import quip_load, quip_params

    scheme, config = quip_params.parse(settings["quip_params"]), _parse(source, settings).config
    if device.type != "meta":
        _check_has_weights(source)
    return quip_load.load(source, config, settings, scheme, device, dtype)


def _load_nf4(
    source: str, stock: _Stock, stored: Any, device: torch.device, dtype: torch.dtype, with_experts: bool
) -> Any:
    """`stored` is the `quantization_config` of a checkpoint that is already quantized."""
    from quipc._quant import nf4_format, nf4_quantizer

    if stored is not None:
        nf4_format.check_settings(stored)
    settings = nf4_quantizer.NF4Config(stored, with_experts)
    if device.type != "meta":
        return _stream(source, stock, device, dtype, **nf4_quantizer.loading_options(stock.config, settings))
    model = _build_on_meta(stock, dtype)
    nf4_quantizer.quantize_on_meta(model, settings)
    return model


def _load_mxfp4(source: str, stock: _Stock, stored: dict[str, Any], device: torch.device, dtype: torch.dtype) -> Any:
    from quipc._quant import mxfp4_quantizer

    if device.type != "meta":
        stock.config.quantization_config = mxfp4_quantizer.MXFP4Config(stored).to_dict()
        return _stream(source, stock, device, dtype)
    model = _build_on_meta(stock, dtype)
    mxfp4_quantizer.quantize_on_meta(model, stored)
    return model


def _load_fp8(source: str, stock: _Stock, stored: dict[str, Any], device: torch.device, dtype: torch.dtype) -> Any:
    from quipc._quant import fp8_quantizer

    settings = fp8_quantizer.FP8Config(stored)
    if device.type != "meta":
        stock.config.quantization_config = settings.to_dict()
        return _stream(source, stock, device, dtype)
    model = _build_on_meta(stock, dtype)
    fp8_quantizer.quantize_on_meta(model, settings)
    return model


def _choose_device(device: str | torch.device | None) -> torch.device:
    if str(device) == "meta":
        return torch.device("meta")
    return choose_device(None if device is None else [device])


def _resolve(name: str | os.PathLike[str]) -> str:
    """A mistyped path must not be sent to the hub."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return str(folder)
    if folder.exists():
        raise Error("it is a file: pass the folder that holds config.json")
    if not isinstance(name, str) or name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise Error("there is no such folder")
    return name


def _has(source: str, *files: str) -> bool:
    from transformers.utils import cached_file

    return any(cached_file(source, file, **private.NONE_IF_MISSING) for file in files)


def _read_settings(source: str) -> dict[str, Any]:
    from transformers import PreTrainedConfig
    from transformers.utils import cached_file

    if _has(source, "adapter_config.json"):
        raise Error("it holds a PEFT adapter: load the base model, and pass that to PeftModel.from_pretrained")
    if not _has(source, "config.json"):
        if not Path(source).is_dir():
            cached_file(source, "config.json")  # raises the reason, which may be that the hub is out of reach
        raise Error("it has no config.json")
    settings, _ = PreTrainedConfig.get_config_dict(source)
    return {key: value for key, value in settings.items() if key != private.COMMIT_HASH_KEY}


def _parse(source: str, settings: dict[str, Any], *, with_tower: bool = False) -> _Stock:
    from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM

    if "auto_map" in settings and settings.get("model_type") not in CONFIG_MAPPING:
        raise Error(
            "it needs remote code, which quipc never runs. If you trust that code, load the model with "
            "transformers and pass it to quipc.compile"
        )
    config = AutoConfig.from_pretrained(source, trust_remote_code=False)
    if not with_tower and type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        return _Stock(config, AutoModelForCausalLM)
    from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoModelForImageTextToText

    if type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING or config.is_encoder_decoder:
        kind = "a causal language model" + " that sees images" * with_tower
        raise Error(f"a {config.model_type} model is not {kind}")
    return _Stock(config, AutoModelForImageTextToText)


def _attention_options(config: Any) -> dict[str, str]:
    """transformers' SDPA path leaves out the cap on attention scores, which Gemma 2 was trained with."""
    is_capped = getattr(config.get_text_config(), "attn_logit_softcapping", None) is not None
    return {"attn_implementation": "eager"} if is_capped else {}


def _build_on_meta(stock: _Stock, dtype: torch.dtype) -> Any:
    with torch.device("meta"):
        return stock.loader.from_config(
            stock.config, dtype=dtype, trust_remote_code=False, **_attention_options(stock.config)
        ).eval()


def _check_has_weights(source: str) -> None:
    if not _has(source, *_SAFETENSORS):
        if _has(source, *_PICKLES):
            raise Error("its weights are only in a pickle, which quipc never opens. Convert them to safetensors")
        raise Error(f"it has no {' or '.join(_SAFETENSORS)}")


def _stream(source: str, stock: _Stock, device: torch.device, dtype: torch.dtype, **options: Any) -> Any:
    _check_has_weights(source)
    with reading_one_tensor_at_a_time(device, dtype):
        model, report = stock.loader.from_pretrained(
            source,
            config=stock.config,
            dtype=dtype,
            device_map=device,
            use_safetensors=True,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,  # so that the report names them
            output_loading_info=True,
            **_attention_options(stock.config),
            **options,
        )
    missing = [f"{name} is missing" for name in sorted(report["missing_keys"])]
    refuse_any(missing + [wrong_shape(*mismatch) for mismatch in sorted(report["mismatched_keys"])])
    return model
