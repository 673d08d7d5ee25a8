"""Reads QuIP# checkpoints, one tensor at a time."""

import contextlib
import json
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import GenerationConfig
from transformers.utils import cached_file

from quipc._errors import Error
from quipc._quant import quip_model
from quipc._quant.problems import refuse_any, wrong_shape
from quipc._quant.quip_linear import QuipLinear
from quipc._quant.quip_model import EMBEDDING, HEAD
from quipc._quant.quip_params import Scheme
from quipc._quant.quip_save import Origin
from quipc._support.private import NONE_IF_MISSING

_INDEX = "model.safetensors.index.json"
_FLOAT_TYPES = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32}
# Older versions of transformers stored this constant.
_IGNORED = "rotary_emb.inv_freq"
# Tensors that give away a variant which config.json does not admit to.
_VARIANTS = {
    ".trellis": "a QTIP checkpoint, whose trellis codes are not supported",
    ".q_proj.Qidxs": "an unfused checkpoint, whose separate q, k and v projections are not supported",
    ".q_scale": "in the format from before 19 December 2023: quantize the model again",
}


def _find(source: str, file: str) -> str | None:
    path: str | None = cached_file(source, file, **NONE_IF_MISSING)
    return path


def _shard_names(source: str) -> list[str]:
    if _find(source, "model.safetensors"):
        return ["model.safetensors"]
    try:
        names = sorted(set(json.loads(Path(str(_find(source, _INDEX))).read_bytes())["weight_map"].values()))
        if all(Path(name).name == name for name in names):
            return names
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise Error(f"{_INDEX} is not JSON with a weight_map from tensors to files: {error!r}") from error
    raise Error(f"{_INDEX} names a file outside its folder")


def _open_shards(source: str, stack: contextlib.ExitStack) -> dict[str, Any]:
    """The open file that holds each tensor."""
    files: dict[str, Any] = {}
    for shard in _shard_names(source):
        if not (path := _find(source, shard)):
            raise Error(f"{shard} is missing")
        try:
            file = stack.enter_context(safe_open(path, "pt", backend="pread"))
        except Exception as error:
            raise Error(f"{shard} is damaged: {error}") from error
        if repeated := files.keys() & file.keys():
            raise Error(f"{min(repeated)} is in two shards")
        files |= dict.fromkeys(file.keys(), file)
    return {name: file for name, file in files.items() if not name.endswith(_IGNORED)}


def _check_headers(files: dict[str, Any], expected: dict[str, torch.Tensor]) -> None:
    for suffix, variant in _VARIANTS.items():
        if name := next((name for name in files if name.endswith(suffix)), None):
            raise Error(f"it has {name}, so it is {variant}")
    problems = [f"{name} is missing" for name in expected if name not in files]
    for name, file in files.items():
        if name not in expected:
            problems.append(f"{name} is no part of the model that config.json describes")
            continue
        header, blank = file.get_slice(name), expected[name]
        types = list(_FLOAT_TYPES) if blank.is_floating_point() else ["I64"]
        if header.get_dtype() not in types:
            problems.append(f"{name} has the type {header.get_dtype()}, not {' or '.join(types)}")
        elif header.get_shape() != list(blank.shape):
            problems.append(wrong_shape(name, header.get_shape(), blank.shape))
    refuse_any(problems)


def _read(files: dict[str, Any], name: str) -> torch.Tensor:
    tensor: torch.Tensor = files[name].get_tensor(name)
    if tensor.is_floating_point() and not all(extreme.isfinite() for extreme in tensor.aminmax()):
        raise Error(f"{name} is not finite")
    return tensor


def _read_scale(files: dict[str, Any], path: str, scheme: Scheme) -> float:
    book = scheme.codebook
    if (identifier := _read(files, f"{path}.codebook_id").item()) != book.identifier:
        raise Error(
            f"{path}.codebook_id is {identifier}, but config.json names {book.name}, which is {book.identifier}"
        )
    if (scale := _read(files, f"{path}.Wscale").item()) == 0:
        raise Error(f"{path}.Wscale is zero")
    return scale


def _fill(model: Any, files: dict[str, Any], scheme: Scheme, tied: bool, device: torch.device) -> None:
    layers = [path for path, layer in model.named_modules() if isinstance(layer, QuipLinear)]
    expected = model.state_dict()
    for path in layers:
        expected |= {f"{path}.Wscale": torch.tensor(1.0), f"{path}.codebook_id": torch.tensor(1)}
    if tied and HEAD not in files:
        del expected[HEAD]
    _check_headers(files, expected)
    origin = model.origin
    origin.scales = {path: _read_scale(files, path, scheme) for path in layers}
    types = {name: file.get_slice(name).get_dtype() for name, file in files.items()}
    origin.dtypes = {name: _FLOAT_TYPES[kind] for name, kind in types.items() if kind in _FLOAT_TYPES}
    origin.dtypes.setdefault(HEAD, origin.dtypes[EMBEDDING])

    def value_of(name: str, blank: torch.Tensor) -> torch.Tensor:
        path, _, key = name.rpartition(".")
        tensor = _read(files, name if name in files else EMBEDDING)
        return tensor.double() * origin.scales[path] if key == "SV" else tensor

    quip_model.fill(model, device, value_of)


def load(
    source: str, config: Any, settings: dict[str, Any], scheme: Scheme, device: torch.device, dtype: torch.dtype | None
) -> Any:
    """`settings` is config.json, from which `config` and `scheme` were made."""
    with contextlib.ExitStack() as stack:
        files = {} if device.type == "meta" else _open_shards(source, stack)
        stored = _FLOAT_TYPES.get(files[EMBEDDING].get_slice(EMBEDDING).get_dtype()) if EMBEDDING in files else None
        model = quip_model.skeleton(config, scheme, dtype, embedding_dtype=dtype or stored or config.dtype)
        model.origin = Origin(settings, json.loads(model.config.to_json_string()))
        if device.type == "meta":
            return model
        _fill(model, files, scheme, config.tie_word_embeddings, device)
    if _find(source, "generation_config.json"):
        model.generation_config = GenerationConfig.from_pretrained(source)
    return model
