"""The benchmark's models, with the shapes, types and losses of their PyTorch peers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

from quipc._budget import DRIVER_OVERHEAD

Batch = tuple[torch.Tensor, torch.Tensor]


class Workload(NamedTuple):
    model: nn.Module
    loss_fn: Callable[[nn.Module, Batch], torch.Tensor]
    batch: Batch
    memory_budget: int | None = None


def mlp() -> Workload:
    model = nn.Sequential()
    for _ in range(8):
        model.extend([nn.Linear(256, 256), nn.LayerNorm(256), nn.GELU()])
    model.append(nn.Linear(256, 16))
    batch = torch.randn(128, 256), torch.randint(16, (128,))
    return Workload(model, lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]), batch)


def next_token_loss(model: nn.Module, batch: Batch) -> torch.Tensor:
    logits = model(input_ids=batch[0], use_cache=False).logits
    return F.cross_entropy(logits.flatten(0, 1).float(), batch[1].flatten())


def language_model(kind: str, shape: tuple[int, int], dtype: torch.dtype = torch.float32, **config: Any) -> Workload:
    """A stock transformers model, with its own attention and masks."""
    from transformers import AutoConfig, AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **config), dtype=dtype).train()
    tokens = torch.randint(config["vocab_size"], shape)
    return Workload(model, next_token_loss, (tokens, tokens.roll(-1, 1)))


def smol_135m() -> Workload:
    return language_model(
        "llama",
        (1, 512),
        vocab_size=49152,
        num_hidden_layers=30,
        hidden_size=576,
        intermediate_size=1536,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    )


def gpt2_124m() -> Workload:
    return language_model("gpt2", (16, 1024), vocab_size=50304, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)


def with_lora(base: Workload) -> Workload:
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(base.model, LoraConfig(r=16, target_modules="all-linear"))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:  # at zero, it would leave A's gradients nothing to verify
            nn.init.normal_(parameter, std=0.02)
    return base._replace(model=model)


def lora_1b(layers: int = 16) -> Workload:
    base = language_model(
        "llama",
        (2, 2048),
        torch.bfloat16,
        vocab_size=128256,
        num_hidden_layers=layers,
        hidden_size=2048,
        intermediate_size=8192,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    return with_lora(base)


def lora_1b_5gib() -> Workload:
    """The driver's own memory must be within the 5 GiB too."""
    return lora_1b()._replace(memory_budget=5 * 2**30 - DRIVER_OVERHEAD)


def lora_70b() -> Workload:
    """Llama-2-70B's shapes, which only `bench/scaling` uses, on the meta device."""
    base = language_model(
        "llama",
        (1, 4096),
        torch.bfloat16,
        vocab_size=32000,
        num_hidden_layers=80,
        hidden_size=8192,
        intermediate_size=28672,
        num_attention_heads=64,
        num_key_value_heads=8,
        max_position_embeddings=4096,
    )
    return with_lora(base)


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "mlp": mlp,
    "smol-135m": smol_135m,
    "gpt2-124m": gpt2_124m,
    "lora-1b": lora_1b,
    "lora-1b-5gib": lora_1b_5gib,
}
# The workloads whose peer has another name.
PEERS = {"lora-1b-5gib": "lora-1b"}
