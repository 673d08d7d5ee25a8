"""Stock Qwen3-VL, on rows that each have one square image and then the text to learn."""

import dataclasses
from typing import Any, ClassVar, Self

import torch

from workloads.decoders import Batch, Decoder

_PATCH, _FRAMES, _MERGE, _TOKENS_BEFORE_IMAGE = 16, 2, 2, 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class Seeing(Decoder):
    """`length` counts the image's tokens too."""

    SIZES: ClassVar[tuple[str, ...]] = (*Decoder.SIZES, "side", "tower_layers")

    # Of an image, in pixels.
    side: int
    tower_layers: int
    tower_width: int
    tower_head_size: int = 64

    @property
    def image_tokens(self) -> int:
        return (self.side // _PATCH // _MERGE) ** 2

    @property
    def first_label(self) -> int:
        return _TOKENS_BEFORE_IMAGE + self.image_tokens + 1

    def base_model(self, attention: str | None = None) -> Any:
        from transformers import AutoModelForImageTextToText, Qwen3VLConfig

        text, pairs = self.config(), self.shape.head_size // 2
        text.rope_parameters["mrope_section"] = [pairs * 3 // 8, pairs * 5 // 16, pairs * 5 // 16]
        # After each of the tower's first three quarters, its features go to a layer of the language model.
        taps = sorted({self.tower_layers * quarter // 4 - 1 for quarter in (1, 2, 3)} - {-1})
        tower = {
            "depth": self.tower_layers,
            "hidden_size": self.tower_width,
            "intermediate_size": 4 * self.tower_width,
            "num_heads": self.tower_width // self.tower_head_size,
            "out_hidden_size": text.hidden_size,
            "deepstack_visual_indexes": taps[: self.layers],
        }
        config = Qwen3VLConfig(
            text_config=text.to_dict(),
            vision_config=tower,
            image_token_id=self.vocabulary - 1,
            tie_word_embeddings=True,
        )
        torch.manual_seed(self.seed)
        dtype = torch.bfloat16 if self.lora else torch.float32
        return AutoModelForImageTextToText.from_config(config, dtype=dtype, attn_implementation=attention).train()

    def example(self) -> Batch:
        if self.side % (_PATCH * _MERGE) or self.first_label >= self.length:
            raise ValueError(f"side must be a multiple of {_PATCH * _MERGE} that leaves room for text in the length")
        with torch.device("cpu"):
            generator, patches = torch.Generator().manual_seed(self.seed), self.side // _PATCH
            ids = torch.randint(self.vocabulary - 1, (self.batch, self.length), generator=generator)
            ids[:, _TOKENS_BEFORE_IMAGE : self.first_label - 1] = self.vocabulary - 1
            batch = {
                "input_ids": ids,
                "labels": ids.masked_fill(torch.arange(self.length) < self.first_label, -100),
                "mm_token_type_ids": (ids == self.vocabulary - 1).long(),
                "pixel_values": torch.randn(self.batch * patches**2, 3 * _FRAMES * _PATCH**2, generator=generator),
                "image_grid_thw": torch.tensor([[1, patches, patches]] * self.batch),
            }
        return {name: tensor.to(torch.get_default_device()) for name, tensor in batch.items()}

    def shortened(self) -> Self:
        return dataclasses.replace(super().shortened(), tower_layers=min(self.tower_layers, 2))

    def tiny(self) -> Self:
        return dataclasses.replace(super().tiny(), side=64, tower_width=32, tower_head_size=16)
