"""Completes a saved folder for the servers and converters that read the base's.

Many of them, llama.cpp's among them, run on transformers 4. That fails on the tokenizer's settings as transformers 5
writes them, and takes the defaults for RoPE without a word.
"""

import json
from pathlib import Path
from typing import Any

import transformers

from quipc._support import private

_CONFIG, _TOKENIZER_CONFIG, _SENTENCEPIECE = "config.json", "tokenizer_config.json", "tokenizer.model"
_TEXT = "text_config"


def _fetch(source: str, name: str) -> bytes | None:
    path = transformers.utils.cached_file(source, name, **private.NONE_IF_MISSING)
    return Path(path).read_bytes() if path else None


def _write(path: Path, settings: dict[str, Any]) -> None:
    path.write_text(json.dumps(settings, indent=2, ensure_ascii=False) + "\n", "utf-8")


def _with_rope_of(base: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    if saved.get(_TEXT):  # Qwen2-VL's was published with these at the top
        return saved | {_TEXT: _with_rope_of(base.get(_TEXT) or base, saved[_TEXT])}
    return saved | {key: own for key, own in base.items() if ("rope" in key or "rotary" in key) and key not in saved}


class BaseFiles:
    """They are read before the run, as the hub may be out of reach by its end."""

    def __init__(self, model: str, tokenizer: Any) -> None:
        self._config = json.loads(_fetch(model, _CONFIG) or "{}")
        self._pieces = None if tokenizer is None else _fetch(tokenizer.name_or_path, _SENTENCEPIECE)

    def complete_config(self, folder: Path) -> None:
        """Adds RoPE's settings as the base spells them."""
        _write(folder / _CONFIG, _with_rope_of(self._config, json.loads((folder / _CONFIG).read_bytes())))

    def complete_tokenizer(self, folder: Path) -> None:
        settings = json.loads((folder / _TOKENIZER_CONFIG).read_bytes())
        if isinstance(settings.get("extra_special_tokens"), list):
            settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
        if settings.get("tokenizer_class") == "TokenizersBackend":
            settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        if self._pieces:  # llama.cpp converts Gemma only from these, and then takes the added tokens from the settings
            (folder / _SENTENCEPIECE).write_bytes(self._pieces)
            added = json.loads((folder / "tokenizer.json").read_bytes())["added_tokens"]
            settings["added_tokens_decoder"] = {token.pop("id"): token for token in added}
        _write(folder / _TOKENIZER_CONFIG, settings)
