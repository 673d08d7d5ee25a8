"""Writes a QuIP# model in the format that it was read from."""

import dataclasses
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import save_torch_state_dict

from quipc._errors import Error
from quipc._quant.quip_linear import QuipLinear

_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "model-?????-of-?????.safetensors")


@dataclasses.dataclass
class Origin:
    """What a checkpoint holds and its model does not. A model that was never stored is written in fp16."""

    # config.json as it was, and what transformers made of it, which older readers would not understand.
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    parsed_settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    dtypes: dict[str, torch.dtype] = dataclasses.field(default_factory=dict)
    # The Wscale of each layer, which the model keeps inside SV.
    scales: dict[str, float] = dataclasses.field(default_factory=dict)


def _settings(model: Any, dtype: torch.dtype | None) -> dict[str, Any]:
    origin, current = model.origin, json.loads(model.config.to_json_string())
    changed = {key: value for key, value in current.items() if origin.parsed_settings.get(key) != value}
    settings = origin.settings | changed | {"tie_word_embeddings": False}
    settings.setdefault("architectures", [type(model).__name__.removeprefix("Quip")])
    if dtype or not origin.settings:
        keys = [key for key in ("dtype", "torch_dtype") if key in settings] or ["dtype"]
        settings |= dict.fromkeys(keys, str(dtype or torch.float16).removeprefix("torch."))
    return dict(settings)


def _tensors(model: Any, state: dict[str, torch.Tensor], dtype: torch.dtype | None) -> dict[str, torch.Tensor]:
    def narrow(name: str, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_meta:
            raise Error(f"{name} is on the meta device")
        if not tensor.is_floating_point():
            return tensor.cpu()
        stored = tensor.to("cpu", dtype or model.origin.dtypes.get(name, torch.float16))
        if not stored.isfinite().all():
            advice = f" in {stored.dtype}: pass dtype=torch.float32" if tensor.isfinite().all() else ""
            raise Error(f"{name} is not finite{advice}")
        return stored

    if strangers := state.keys() ^ model.state_dict().keys():
        raise Error(f"state_dict and the model differ in {min(strangers)}")
    for path, layer in model.named_modules():
        if isinstance(layer, QuipLinear):
            # Only a power of two can be divided out without rounding, which a given dtype is meant to avoid.
            scale = 1.0 if dtype else model.origin.scales.get(path, 1.0)
            state[f"{path}.SV"] = state[f"{path}.SV"].double() / scale
            state[f"{path}.Wscale"] = torch.tensor(scale, dtype=torch.float64, device="cpu")
            state[f"{path}.codebook_id"] = torch.tensor(layer.scheme.codebook.identifier, device="cpu")
    return {name: narrow(name, tensor.detach()) for name, tensor in state.items()}


def save(
    model: Any, folder: Path, state: dict[str, torch.Tensor], dtype: torch.dtype | None, shard_size: int | str
) -> None:
    """An earlier checkpoint in the folder stays whole until the new one has been written beside it."""
    if dtype not in (None, torch.float16, torch.bfloat16, torch.float32):
        raise Error(f"dtype must be torch.float16, torch.bfloat16 or torch.float32, not {dtype!r}")
    tensors = _tensors(model, dict(state), dtype)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as name:
        staging = Path(name)
        save_torch_state_dict(tensors, staging, max_shard_size=shard_size, metadata={"format": "pt"})
        (staging / "config.json").write_text(json.dumps(_settings(model, dtype), indent=2) + "\n")
        model.generation_config.to_json_file(staging / "generation_config.json")
        written = {file.replace(folder / file.name) for file in sorted(staging.iterdir())}
    for stale in {file for pattern in _WEIGHT_FILES for file in folder.glob(pattern)} - written:
        stale.unlink()
