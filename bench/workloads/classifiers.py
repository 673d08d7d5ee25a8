"""An MLP, an image classifier and a text classifier."""

import dataclasses
from typing import Self

import torch
from torch import nn
from torch.nn import functional as F

from workloads.base import Description, Workload

Batch = tuple[torch.Tensor, torch.Tensor]


def _class_loss(model: nn.Module, batch: Batch) -> torch.Tensor:
    return F.cross_entropy(model(batch[0]).logits.float(), batch[1])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Mlp(Description):
    SIZES = ("width", "layers")

    width: int
    layers: int

    def build(self) -> Workload:
        torch.manual_seed(self.seed)
        model = nn.Sequential()
        for _ in range(self.layers):
            model.extend([nn.Linear(self.width, self.width), nn.LayerNorm(self.width), nn.GELU()])
        model.append(nn.Linear(self.width, 16))
        example = torch.randn(self.batch, self.width), torch.randint(16, (self.batch,))
        return Workload(model, lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]), example, self.budget())

    def tiny(self) -> Self:
        return dataclasses.replace(self, batch=8, width=32, layers=1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResNet18(Description):
    """`length` is the images' side, and `width` the first stage's channels."""

    SIZES = ("length", "width")

    length: int
    width: int

    def build(self) -> Workload:
        from transformers import AutoConfig, AutoModelForImageClassification

        torch.manual_seed(self.seed)
        stages = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [self.width << stage for stage in range(4)]}
        config = AutoConfig.for_model("resnet", num_labels=1000, embedding_size=self.width, **stages)
        model = AutoModelForImageClassification.from_config(config).train()
        example = torch.randn(self.batch, 3, self.length, self.length), torch.randint(1000, (self.batch,))
        return Workload(model, _class_loss, example, self.budget())

    def tiny(self) -> Self:
        return dataclasses.replace(self, batch=4, length=64, width=8)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Bert(Description):
    """Fine-tuning for two classes, with BERT's own dropout and no padding."""

    SIZES = ("length", "width", "layers", "vocabulary")

    length: int
    width: int
    layers: int
    vocabulary: int

    def build(self) -> Workload:
        from transformers import AutoConfig, AutoModelForSequenceClassification

        torch.manual_seed(self.seed)
        config = AutoConfig.for_model(
            "bert",
            vocab_size=self.vocabulary,
            num_hidden_layers=self.layers,
            hidden_size=self.width,
            intermediate_size=4 * self.width,
            num_attention_heads=self.width // 64,
        )
        model = AutoModelForSequenceClassification.from_config(config).train()
        example = torch.randint(self.vocabulary, (self.batch, self.length)), torch.randint(2, (self.batch,))
        return Workload(model, _class_loss, example, self.budget())

    def tiny(self) -> Self:
        return dataclasses.replace(self, batch=2, length=16, width=128, layers=2, vocabulary=128)
