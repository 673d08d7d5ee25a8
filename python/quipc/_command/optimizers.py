"""Makes what --optimizer names. All take the same learning rate."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from transformers.optimization import Adafactor

from quipc._optimizers.eight_bit import BLOCK_SIZE, SMALLEST_QUANTIZED, AdamW8bit

Group = dict[str, Any]


def _with_muon(groups: list[Group], model: Any) -> list[Optimizer]:
    """Muon is for the hidden layers' matrices, and AdamW gets the rest."""
    ends = [model.get_input_embeddings(), model.get_output_embeddings()]
    ends += [module for module in model.modules() if isinstance(module, nn.Embedding)]
    excluded = {parameter for module in ends if module is not None for parameter in module.parameters()}

    def select(*, is_hidden: bool) -> list[Group]:
        chosen = (
            group | {"params": [p for p in group["params"] if (p.dim() == 2 and p not in excluded) == is_hidden]}
            for group in groups
        )
        return [group for group in chosen if group["params"]]

    optimizers: list[Optimizer] = []
    if hidden := select(is_hidden=True):
        optimizers.append(torch.optim.Muon(hidden, adjust_lr_fn="match_rms_adamw"))
    if others := select(is_hidden=False):
        optimizers.append(torch.optim.AdamW(others))
    return optimizers


def most_moment_bytes(name: str, weight: torch.Tensor) -> int:
    size = weight.numel()
    if name == "adafactor":
        return 4 * (size if weight.dim() < 2 else size // weight.shape[-1] + size // weight.shape[-2])
    if name == "adamw-8bit" and size >= SMALLEST_QUANTIZED:
        return 2 * (size + 4 * (size // BLOCK_SIZE + 1))
    return 8 * size


def make_optimizers(name: str, groups: list[Group], model: Any) -> list[Optimizer]:
    if name == "muon":
        return _with_muon(groups, model)
    if name == "adafactor":  # PyTorch's scales the rate by the weights' size, which is 0 for a new adapter
        return [Adafactor(groups, scale_parameter=False, relative_step=False)]
    return [AdamW8bit(groups) if name == "adamw-8bit" else torch.optim.AdamW(groups)]
