"""Traces transformers' mixtures of experts without sorting the tokens."""

import contextlib
import sys
from typing import Any
from unittest import mock

import torch

from quipc._support import private

_SORTING_IMPLEMENTATIONS = ("grouped_mm", "auto")


def _project(experts: Any, name: str, inputs: torch.Tensor) -> torch.Tensor:
    """From and to [experts, tokens, features], in the weights' type as transformers does."""
    weight = getattr(experts, name)
    with torch.autocast(inputs.device.type, enabled=False):
        outputs = torch.bmm(inputs.to(weight.dtype), weight if experts.is_transposed else weight.mT)
    return outputs + getattr(experts, f"{name}_bias")[:, None].to(outputs.dtype) if experts.has_bias else outputs


def _run_all_experts(
    experts: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    first = "gate_up_proj" if experts.has_gate else "up_proj"
    count, tokens = getattr(experts, first).shape[0], hidden_states.shape[0]
    inner = _project(experts, first, hidden_states.expand(count, -1, -1)).flatten(0, 1)
    inner = private.apply_gate(experts, inner) if experts.has_gate else experts.act_fn(inner)
    outputs = _project(experts, "down_proj", inner.unflatten(0, (count, tokens)))
    numbers = torch.arange(count, device=hidden_states.device)[:, None]
    if getattr(experts, "has_post_expert_norm", False):
        owners = numbers.expand(-1, tokens).flatten()
        outputs = private.apply_post_expert_norm(experts, outputs.flatten(0, 1), owners).view_as(outputs)
    chosen = top_k_index == numbers[..., None]
    weights = torch.where(chosen, top_k_weights, 0).sum(-1, keepdim=True, dtype=top_k_weights.dtype)
    return (torch.where(chosen.any(-1, keepdim=True), outputs, 0) * weights).sum(0).to(hidden_states.dtype)


def without_sorted_experts() -> contextlib.AbstractContextManager[object]:
    """With static shapes each token meets every expert anyway, and a sort would mix the rows of a batch."""
    if (module := sys.modules.get("transformers.integrations.moe")) is None:
        return contextlib.nullcontext()
    original = module.ExpertsInterface.get_interface

    def get_interface(interface: Any, name: str, *arguments: Any) -> Any:
        return _run_all_experts if name in _SORTING_IMPLEMENTATIONS else original(interface, name, *arguments)

    return mock.patch.object(module.ExpertsInterface, "get_interface", get_interface)
