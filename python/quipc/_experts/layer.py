"""What transformers' experts compute, with each token meeting only its own experts."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from quipc._experts.adapters import take_apart
from quipc._experts.product import routed_product
from quipc._support import private

# Takes the rows, the name of a weight, and the choices.
Multiply = Callable[[torch.Tensor, str, torch.Tensor], torch.Tensor]


def is_experts(module: torch.nn.Module) -> bool:
    """Whether it follows transformers' interface for experts."""
    return all(name in vars(module) for name in ("has_gate", "has_bias", "is_transposed"))


def weight_names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def run_experts(
    experts: Any,
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
    multiply: Multiply | None = None,
) -> torch.Tensor:
    """Rows stay in the order of their tokens, as [tokens, picks, features]."""

    def project(rows: torch.Tensor, name: str) -> torch.Tensor:
        weight, updates = take_apart(getattr(experts, name))
        if multiply:
            result = multiply(rows, name, top_k_index)
        else:
            result = routed_product(rows, weight if experts.is_transposed else weight.mT, top_k_index)
        for down, up in updates:
            result = result + routed_product(routed_product(rows, down, top_k_index), up, top_k_index)
        return result

    def bias(name: str, like: torch.Tensor) -> torch.Tensor:
        return functional.embedding(top_k_index, getattr(experts, f"{name}_bias")).to(like.dtype)

    first, second = weight_names(experts)
    weights = top_k_weights[..., None]
    inner = project(hidden_states[:, None], first)
    if experts.has_bias:
        inner = inner + bias(first, inner)
    inner = inner.flatten(0, 1)
    inner = private.apply_gate(experts, inner) if experts.has_gate else experts.act_fn(inner)
    inner = inner.unflatten(0, top_k_index.shape)
    if getattr(experts, "has_post_expert_norm", False):
        outputs = project(inner, second)
        if experts.has_bias:
            outputs = outputs + bias(second, outputs)
        normed = private.apply_post_expert_norm(experts, outputs.flatten(0, 1), top_k_index.flatten())
        outputs = normed.view_as(outputs) * weights
    else:
        # Weighing the narrow rows first spares the backward pass the wide ones, and their gradients.
        outputs = project(inner * weights, second)
        if experts.has_bias:
            outputs = outputs + bias(second, weights) * weights
    return outputs.sum(1).to(hidden_states.dtype)
