"""The QuIP# workloads: a 2-bit Llama with random codes learns a teacher's stored probabilities."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from workloads import Batch, Workload

GIB = 2**30
HEAD_SIZE = 128


def soft_target_loss(model: nn.Module, batch: Batch) -> torch.Tensor:
    logits = model(input_ids=batch[0], use_cache=False).logits
    return F.cross_entropy(logits.flatten(0, 1).float(), batch[1].flatten(0, 1))


def quip(
    gib: float,
    *,
    layers: int = 32,
    width: int = 4096,
    intermediate: int | None = None,
    key_value_heads: int | None = None,
    vocabulary: int = 32000,
    batch: int = 1,
    length: int = 4096,
    streams_targets: bool = False,
) -> Workload:
    """Llama-2-7B's shapes by default. Within `gib` must also be a batch on the GPU."""
    from transformers import LlamaConfig

    from quipc._quant.quip_model import random_model

    config = LlamaConfig(
        vocab_size=vocabulary,
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=intermediate or width * 43 // 16,
        num_attention_heads=width // HEAD_SIZE,
        num_key_value_heads=key_value_heads,
        max_position_embeddings=length,
        rms_norm_eps=1e-5,
    )
    tokens, targets = torch.randint(vocabulary, (batch, length)), torch.randn(batch, length, vocabulary).softmax(-1)
    if streams_targets:  # from the host, as the recipe does
        targets = targets.cpu()
    budget = int(gib * GIB) - (0 if streams_targets else targets.nbytes)
    return Workload(random_model(config).train(), soft_target_loss, (tokens, targets), budget)


LLAMA_70B: dict[str, Any] = {"layers": 80, "width": 8192, "intermediate": 28672, "key_value_heads": 8}
WORKLOADS: dict[str, Callable[..., Workload]] = {
    # What their peers take, batch included. That leaves budgets just under 20 and 30 GiB.
    "quip-7b": functools.partial(quip, gib=20.2),
    "quip-7b-dense": functools.partial(quip, gib=30.3),
    "quip-7b-8gib": functools.partial(quip, gib=8, streams_targets=True),
    "quip-70b": functools.partial(quip, gib=40, **LLAMA_70B),
}
