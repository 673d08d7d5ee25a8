"""The benchmark's image and text classifiers. Their peers train the same models, with the same losses."""

from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional as F

from workloads import Batch, Workload


def class_loss(model: nn.Module, batch: Batch) -> torch.Tensor:
    return F.cross_entropy(model(batch[0]).logits.float(), batch[1])


def resnet18(batch: int = 64, length: int = 224, width: int = 64) -> Workload:
    """`length` is the images' side, and `width` the first stage's channels."""
    from transformers import AutoConfig, AutoModelForImageClassification

    stages = {"layer_type": "basic", "depths": [2, 2, 2, 2], "hidden_sizes": [width << stage for stage in range(4)]}
    config = AutoConfig.for_model("resnet", num_labels=1000, embedding_size=width, **stages)
    model = AutoModelForImageClassification.from_config(config)
    return Workload(model.train(), class_loss, (torch.randn(batch, 3, length, length), torch.randint(1000, (batch,))))


def bert_base(batch: int = 16, length: int = 128, width: int = 768) -> Workload:
    """Fine-tuning for two classes, with BERT's own dropout and no padding."""
    from transformers import AutoConfig, AutoModelForSequenceClassification

    config = AutoConfig.for_model(
        "bert", hidden_size=width, intermediate_size=4 * width, num_attention_heads=width // 64
    )
    example = torch.randint(config.vocab_size, (batch, length)), torch.randint(2, (batch,))
    return Workload(AutoModelForSequenceClassification.from_config(config).train(), class_loss, example)


WORKLOADS: dict[str, Callable[..., Workload]] = {"resnet18": resnet18, "bert-base": bert_base}
