"""Language models that every contender loads from the same folder, each in its own way."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any, Self

import torch

from workloads.decoders import Decoder

_SPECIAL_TOKENS = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
# The logarithm of a chat's length has this mean and deviation, for a median of 350 tokens.
_CHAT_LENGTHS = 5.86, 0.9
_SHORTEST_CHAT = 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stored(Decoder):
    # The folder in which a run keeps such models.
    shelf: Path = Path()
    quantize: str | None = None

    @property
    def folder(self) -> Path:
        """Workloads with the same weights share it."""
        weights = self.family, self.shape, self.width, self.layers, self.vocabulary, self.settings, self.seed
        return self.shelf / hashlib.sha256(repr(weights).encode()).hexdigest()[:16]

    def store(self) -> None:
        import tokenizers
        import transformers

        model = super().base_model()
        model.config.update({"pad_token_id": 0, "max_position_embeddings": 2**17})
        model.save_pretrained(self.folder, max_shard_size="4GB")
        words = {word: index for index, word in enumerate([*_SPECIAL_TOKENS.values(), "A"])}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, _SPECIAL_TOKENS["unk_token"]))
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **_SPECIAL_TOKENS).save_pretrained(self.folder)

    def base_model(self, attention: str | None = None) -> Any:
        device = torch.get_default_device()
        if device.type == "meta":
            return super().base_model(attention)
        import quipc

        with torch.device("cpu"):
            model = quipc.load_model(self.folder, device=device, dtype=torch.bfloat16, quantize=self.quantize)
        torch.manual_seed(self.seed)
        return model


@dataclasses.dataclass(frozen=True, kw_only=True)
class Chats(Stored):
    """A run of `quipc finetune` on rows whose lengths are like those of chat data, and at most `length`."""

    SIZES = (*Stored.SIZES, "rows")

    rows: int

    @property
    def full_length(self) -> int:
        """That of the rows without padding that it is compared with: about the chats' mean."""
        return self.length // 4

    def draw_rows(self, *, full: bool) -> list[list[int]]:
        generator = torch.Generator().manual_seed(self.seed)
        drawn = torch.empty(self.rows).log_normal_(*_CHAT_LENGTHS, generator=generator)
        lengths = (drawn * self.length / 2048).clamp(min(_SHORTEST_CHAT, self.full_length), self.length).long().tolist()
        return [
            torch.randint(len(_SPECIAL_TOKENS), self.vocabulary, (length,), generator=generator).tolist()
            for length in ([self.full_length] * self.rows if full else lengths)
        ]

    def write_rows(self, path: Path, *, full: bool) -> None:
        path.write_text("".join(f"{json.dumps({'input_ids': tokens})}\n" for tokens in self.draw_rows(full=full)))

    def tiny(self) -> Self:
        return dataclasses.replace(super().tiny(), rows=24)
