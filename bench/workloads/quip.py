"""A 2-bit QuIP# Llama with random codes, which learns a teacher's stored probabilities."""

import dataclasses
from typing import Self

import torch
from torch import nn
from torch.nn import functional as F

from internals import private_function
from workloads.base import Description, Workload

HEAD_SIZE, NORM_EPSILON = 128, 1e-5


def soft_target_loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits.flatten(0, -2).float(), targets.flatten(0, -2))


def _loss(model: nn.Module, batch: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
    return soft_target_loss(model(input_ids=batch[0], use_cache=False).logits, batch[1])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Quip(Description):
    """Llama-2-7B's shapes by default. Targets that lie on the GPU count toward `gib`."""

    SIZES = ("length", "width", "layers", "vocabulary", "intermediate", "key_value_heads")

    length: int = 4096
    width: int = 4096
    layers: int = 32
    vocabulary: int = 32000
    intermediate: int | None = None
    key_value_heads: int | None = None
    # Keeps the targets on the host, as QuIP#'s recipe does.
    streams_targets: bool = False

    @property
    def mlp_width(self) -> int:
        return self.intermediate or self.width * 43 // 16

    def targets(self) -> torch.Tensor:
        return torch.randn(self.batch, self.length, self.vocabulary).softmax(-1)

    def build(self) -> Workload:
        from transformers import LlamaConfig

        config = LlamaConfig(
            vocab_size=self.vocabulary,
            num_hidden_layers=self.layers,
            hidden_size=self.width,
            intermediate_size=self.mlp_width,
            num_attention_heads=self.width // HEAD_SIZE,
            num_key_value_heads=self.key_value_heads,
            max_position_embeddings=self.length,
            rms_norm_eps=NORM_EPSILON,
        )
        torch.manual_seed(self.seed)
        tokens, targets = torch.randint(self.vocabulary, (self.batch, self.length)), self.targets()
        if self.streams_targets and not targets.is_meta:
            targets = targets.cpu()
        model = private_function("random_model")(config).train()
        return Workload(model, _loss, (tokens, targets), self.budget(0 if self.streams_targets else targets.nbytes))

    def shortened(self) -> Self:
        return dataclasses.replace(self, layers=min(self.layers, 2))

    def tiny(self) -> Self:
        grouped = self.key_value_heads and 1
        return dataclasses.replace(
            self.shortened(), length=16, width=256, intermediate=256, vocabulary=128, key_value_heads=grouped
        )
