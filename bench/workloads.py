"""The benchmark's models, with the shapes, types and losses of their PyTorch peers."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

Batch = tuple[torch.Tensor, torch.Tensor]


class Workload(NamedTuple):
    model: nn.Module
    loss_fn: Callable[[nn.Module, Batch], torch.Tensor]
    batch: Batch
    memory_budget: int | None = None


class LanguageModel(NamedTuple):
    """A stock transformers model, with its own attention and masks."""

    kind: str
    shape: tuple[int, int]
    lora: bool
    config: dict[str, Any]


def mlp(batch: int = 128, width: int = 256) -> Workload:
    model = nn.Sequential()
    for _ in range(8):
        model.extend([nn.Linear(width, width), nn.LayerNorm(width), nn.GELU()])
    model.append(nn.Linear(width, 16))
    example = torch.randn(batch, width), torch.randint(16, (batch,))
    return Workload(model, lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]), example)


def next_token_loss(model: nn.Module, batch: Batch) -> torch.Tensor:
    logits = model(input_ids=batch[0], use_cache=False).logits
    return F.cross_entropy(logits.flatten(0, 1).float(), batch[1].flatten())


def build(described: LanguageModel, memory_budget: int | None = None) -> Workload:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoConfig, AutoModelForCausalLM

    kind, shape, lora, config = described
    dtype = torch.bfloat16 if lora else torch.float32
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **config), dtype=dtype).train()
    if lora:
        model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear"))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:  # at zero, it would leave A's gradients nothing to verify
            nn.init.normal_(parameter, std=0.02)
    tokens = torch.randint(config["vocab_size"], shape)
    return Workload(model, next_token_loss, (tokens, tokens.roll(-1, 1)), memory_budget)


def llama(vocabulary: int, layers: int, width: int, intermediate: int, head: int, group: int) -> dict[str, Any]:
    heads = width // head
    return {
        "vocab_size": vocabulary,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": intermediate,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // math.gcd(heads, group),
    }


def describe_smol_135m(batch: int = 1, length: int = 512, width: int = 576, layers: int = 30) -> LanguageModel:
    config = llama(49152, layers, width, width // 24 * 64, head=64, group=3)
    return LanguageModel("llama", (batch, length), False, config | {"tie_word_embeddings": True})


def describe_gpt2_124m(batch: int = 16, length: int = 1024, width: int = 768, layers: int = 12) -> LanguageModel:
    config = {"vocab_size": 50304, "n_embd": width, "n_head": width // 64, "n_positions": max(length, 1024)}
    no_dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    return LanguageModel("gpt2", (batch, length), False, {**config, **no_dropout, "n_layer": layers})


def describe_lora_1b(batch: int = 2, length: int = 2048, width: int = 2048, layers: int = 16) -> LanguageModel:
    config = llama(128256, layers, width, 4 * width, head=64, group=4)
    return LanguageModel("llama", (batch, length), True, config | {"tie_word_embeddings": True})


def describe_lora_70b() -> LanguageModel:
    """Llama-2-70B's shapes, which only `bench/scaling` uses, on the meta device."""
    config = llama(32000, 80, 8192, 28672, head=128, group=8)
    return LanguageModel("llama", (1, 4096), True, config | {"max_position_embeddings": 4096})


def _builder(describe: Callable[..., LanguageModel], memory_budget: int | None = None) -> Callable[..., Workload]:
    @functools.wraps(describe)
    def build_described(**sizes: int) -> Workload:
        return build(describe(**sizes), memory_budget)

    return build_described


WORKLOADS: dict[str, Callable[..., Workload]] = {
    "mlp": mlp,
    "smol-135m": _builder(describe_smol_135m),
    "gpt2-124m": _builder(describe_gpt2_124m),
    "lora-1b": _builder(describe_lora_1b),
    "lora-1b-5gib": _builder(describe_lora_1b, 5 * 2**30),
}
