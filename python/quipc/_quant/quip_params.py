"""The `quip_params` of a config.json."""

import dataclasses
import json
import math
from typing import Any

from quipc._errors import Error
from quipc._quant import e8p

_MODEL_VERSION = 1
# Variants that a switch selects: its key, the value that is supported, and what the other one means.
_SWITCHES = (
    ("fused", True, "separate q, k, v, up and gate projections"),
    ("outlier_channel_split", False, "split outlier channels"),
    ("pack_out", False, "codes that are packed along the outputs"),
)


@dataclasses.dataclass(frozen=True)
class Scheme:
    """How all the layers of a model are quantized."""

    codebook: e8p.Codebook
    # Replaces the codebook's own, if positive.
    residual_scale: float = -1
    # Whether inputs are divided by a stored vector first.
    rescaled: bool = False

    def numbers(self) -> list[float]:
        if self.codebook.residual_scale is None:
            return []
        return [float(self.residual_scale if self.residual_scale > 0 else self.codebook.residual_scale)]

    def to_params(self) -> dict[str, Any]:
        codes_per_word = 64 / (e8p.GROUP * self.codebook.bits)
        return {
            "codebook": self.codebook.name,
            "codebook_version": self.codebook.version,
            "codesz": e8p.GROUP,
            "packsz": int(codes_per_word) if codes_per_word.is_integer() else codes_per_word,
            "idx_dtype": "torch.int64",
            "lora_rank": 0,
            "rescale_WH": self.rescaled,
            "resid_scale_override": self.residual_scale,
            "model_version": _MODEL_VERSION,
        }


def _number(params: dict[str, Any], key: str, default: float) -> float:
    value = params.get(key, default)
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise Error(f"{key} in quip_params must be a number, not {json.dumps(value)}")
    return value


def _switch(params: dict[str, Any], key: str, default: bool) -> bool:
    value = params.get(key, default)
    if value not in (True, False):
        raise Error(f"{key} in quip_params must be true or false, not {json.dumps(value)}")
    return bool(value)


def _codebook(params: dict[str, Any]) -> e8p.Codebook:
    name = params.get("codebook")
    if name == "bitshift" or "tlut_bits" in params:
        raise Error("it is a QTIP checkpoint, whose trellis codes are not supported")
    if not isinstance(name, str) or name not in e8p.CODEBOOKS:
        raise Error(f"the codebook {json.dumps(name)} is not supported; these are: {', '.join(e8p.CODEBOOKS)}")
    book = e8p.CODEBOOKS[name]
    for key, supported in (("model_version", _MODEL_VERSION), ("codebook_version", book.version)):
        if (version := _number(params, key, 0)) != supported:
            advice = ". Its format is from before 19 December 2023: quantize the model again" * (version < supported)
            raise Error(f"its {key} is {version}, and with {name} only {supported} is supported{advice}")
    return book


def parse(params: object) -> Scheme:
    """Refuses each variant of the format that the layers would misread."""
    if not isinstance(params, dict):
        raise Error(f"quip_params must be an object, not {json.dumps(params)}")
    book = _codebook(params)
    for key, supported, meaning in _SWITCHES:
        if _switch(params, key, supported) != supported:
            raise Error(f"{key} is {json.dumps(not supported)} in quip_params, and {meaning} are not supported")
    if (rank := _number(params, "lora_rank", 0)) > 0:
        raise Error(f"lora_rank is {rank} in quip_params, and QuIP#'s low-rank corrections are not supported")
    scheme = Scheme(book, _number(params, "resid_scale_override", -1), _switch(params, "rescale_WH", False))
    expected = scheme.to_params()
    for key in ("codesz", "idx_dtype"):
        if params.get(key, expected[key]) != expected[key]:
            raise Error(f"{key} is {json.dumps(params[key])} in quip_params, but {book.name} has {expected[key]}")
    if not math.isclose(_number(params, "packsz", expected["packsz"]), expected["packsz"], rel_tol=0.01):
        raise Error(f"packsz is {params['packsz']} in quip_params, but {book.name} has {expected['packsz']}")
    return scheme
