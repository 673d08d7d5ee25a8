"""Stock transformers language models, with their own attention and masks."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import nn
from torch.nn import functional as F

from workloads.base import Description, Workload

Batch = dict[str, torch.Tensor]

LORA_RANK = 16
ALL_LINEAR, ATTENTION_ONLY = "all-linear", ("q_proj", "k_proj", "v_proj", "o_proj")
# What `tiny` puts in place of the settings that a model has.
_TINY_SETTINGS = {
    "sliding_window": 8,
    "moe_intermediate_size": 32,
    "num_experts": 4,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}


class Shape(NamedTuple):
    """The sizes of a layer."""

    width: int
    intermediate: int
    heads: int
    key_value_heads: int
    head_size: int

    def scaled(self, width: int) -> "Shape":
        """Keeps the proportions, and the size of a head."""
        heads = max(1, self.heads * width // self.width)
        group = math.gcd(heads, self.heads // self.key_value_heads)
        intermediate = max(64, self.intermediate * width // self.width // 64 * 64)
        return Shape(width, intermediate, heads, heads // group, self.head_size)


def next_token_loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def _loss_from_logits(model: nn.Module, batch: Batch) -> torch.Tensor:
    return next_token_loss(model(input_ids=batch["input_ids"], use_cache=False).logits, batch["targets"])


def _own_loss(model: nn.Module, batch: Batch) -> torch.Tensor:
    loss: torch.Tensor = model(**batch, use_cache=False).loss
    return loss


@dataclasses.dataclass(frozen=True, kw_only=True)
class Decoder(Description):
    SIZES: ClassVar[tuple[str, ...]] = ("length", "width", "layers", "vocabulary")

    family: str
    shape: Shape
    layers: int
    vocabulary: int
    length: int
    # Scales `shape`.
    width: int | None = None
    # The rest of the configuration, where it is not the family's default.
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # The layers that get adapters, over a bf16 base. None trains every weight in fp32.
    lora: str | tuple[str, ...] | None = None
    rank: int = LORA_RANK
    adapts_experts: bool = False
    # Whether the model computes the loss from `labels`, or the caller from logits and `targets`.
    has_own_loss: bool = True
    # Packs each row with documents of lengths in this range.
    documents: tuple[int, int] | None = None

    def config(self) -> Any:
        from transformers import AutoConfig

        shape = self.shape.scaled(self.width) if self.width else self.shape
        return AutoConfig.for_model(
            self.family,
            vocab_size=self.vocabulary,
            num_hidden_layers=self.layers,
            hidden_size=shape.width,
            intermediate_size=shape.intermediate,
            num_attention_heads=shape.heads,
            num_key_value_heads=shape.key_value_heads,
            head_dim=shape.head_size,
            **{"max_position_embeddings": max(self.length, 1024), **self.settings},
        )

    def base_model(self, attention: str | None = None) -> Any:
        from transformers import AutoModelForCausalLM

        config = self.config()
        if attention is None and getattr(config, "attn_logit_softcapping", None):
            attention = "eager"  # the SDPA path leaves the cap out
        torch.manual_seed(self.seed)
        dtype = torch.bfloat16 if self.lora else torch.float32
        return AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=attention).train()

    def adapted(self, model: Any) -> Any:
        from peft import LoraConfig, get_peft_model

        if not self.lora:
            return model
        targets = self.lora if isinstance(self.lora, str) else list(self.lora)
        weights = ["experts.gate_up_proj", "experts.down_proj"] if self.adapts_experts else None
        model = get_peft_model(
            model, LoraConfig(r=self.rank, target_modules=targets, target_parameters=weights)
        ).train()
        for name, parameter in model.named_parameters():
            if "lora_B" in name:  # at zero, it would leave A's gradients nothing to verify
                nn.init.normal_(parameter, std=0.02)
        return model

    def example(self) -> Batch:
        """It depends on the seed and the sizes alone, so every contender gets the same."""
        with torch.device("cpu"):
            generator = torch.Generator().manual_seed(self.seed)
            tokens = torch.randint(self.vocabulary, (self.batch, self.length), generator=generator)
            batch = {"input_ids": tokens}
            batch |= {"labels": tokens.clone()} if self.has_own_loss else {"targets": tokens.roll(-1, 1)}
            if self.documents:
                count = math.ceil(self.length / self.documents[0])
                lengths = torch.randint(*self.documents, (count,), generator=generator.manual_seed(self.seed + 1))
                positions = torch.cat([torch.arange(length) for length in lengths.tolist()])
                batch["position_ids"] = positions[: self.length].repeat(self.batch, 1)
        return {name: tensor.to(torch.get_default_device()) for name, tensor in batch.items()}

    def build(self, attention: str | None = None) -> Workload:
        loss_fn = _own_loss if self.has_own_loss else _loss_from_logits
        return Workload(self.adapted(self.base_model(attention)), loss_fn, self.example(), self.budget())

    def shortened(self) -> Self:
        """With as few layers as have every kind, and at least two, since the first one's input may need no gradient."""
        kinds = getattr(self.config(), "layer_types", None) or [None]
        return dataclasses.replace(self, layers=min(self.layers, max(2, *(kinds.index(kind) + 1 for kind in kinds))))

    def tiny(self) -> Self:
        is_grouped = self.shape.key_value_heads < self.shape.heads
        return dataclasses.replace(
            self.shortened(),
            shape=Shape(64, 128, 4, 2 if is_grouped else 4, 16),
            batch=min(self.batch, 2),
            length=32,
            vocabulary=128,
            settings={key: _TINY_SETTINGS.get(key, value) for key, value in self.settings.items()},
            documents=self.documents and (4, 12),
        )
