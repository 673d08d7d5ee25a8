"""The benchmark's image and text classifiers. Their peers train the same models, with the same losses."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

Batch = tuple[torch.Tensor, torch.Tensor]


def class_loss(model: nn.Module, batch: Batch) -> torch.Tensor:
    return F.cross_entropy(model(batch[0]).logits.float(), batch[1])


def resnet18() -> tuple[nn.Module, Batch]:
    from transformers import AutoConfig, AutoModelForImageClassification

    stages = {"layer_type": "basic", "depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512]}
    model = AutoModelForImageClassification.from_config(AutoConfig.for_model("resnet", num_labels=1000, **stages))
    return model.train(), (torch.randn(64, 3, 224, 224), torch.randint(1000, (64,)))


def bert_base(**options: Any) -> tuple[nn.Module, Batch]:
    """Fine-tuning for two classes, with BERT's own dropout and no padding."""
    from transformers import AutoConfig, AutoModelForSequenceClassification

    config = AutoConfig.for_model("bert")
    model = AutoModelForSequenceClassification.from_config(config, **options)
    return model.train(), (torch.randint(config.vocab_size, (16, 128)), torch.randint(2, (16,)))
