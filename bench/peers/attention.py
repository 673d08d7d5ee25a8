"""Attention for transformers' models, without the mask tensors that they would build while they are traced."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import flex_attention as flex
from torch.nn.attention import varlen

ScoreChange = Callable[..., torch.Tensor]
# Gives the result, and if asked the logarithm of each row's sum of exponentials.
MaskedKernel = Callable[..., tuple[torch.Tensor, torch.Tensor | None]]


def register(attend: Callable[..., tuple[torch.Tensor, None]]) -> str:
    """Returns the name that a model takes as its `attn_implementation`."""
    from transformers import AttentionInterface

    AttentionInterface.register("tuned", attend)
    return "tuned"


def sdpa(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **options: Any) -> torch.Tensor:
    """From [batch, heads, length, size] to [batch, length, heads, size]."""
    mixed = F.scaled_dot_product_attention(query, key, value, enable_gqa=query.shape[1] != key.shape[1], **options)
    return mixed.transpose(1, 2).contiguous()


def unmasked(
    module: nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, _mask: object, **options: Any
) -> tuple[torch.Tensor, None]:
    """For rows without padding: a causal flag or no mask at all."""
    scale, dropout = options.get("scaling"), options.get("dropout", 0.0)
    return sdpa(query, key, value, is_causal=module.is_causal, scale=scale, dropout_p=dropout), None


def joined(
    module: nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, _mask: object, **options: Any
) -> tuple[torch.Tensor, None]:
    """For one row of documents whose ends the collator gives: the FlashAttention that PyTorch brings."""
    tokens: list[Any] = [tensor[0].transpose(0, 1).to(value.dtype) for tensor in (query, key, value)]
    ends = (options[name] for name in ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"))
    mixed: Any = varlen.varlen_attn(*tokens, *ends, scale=options.get("scaling"), window_size=(-1, 0))
    return mixed[None], None


def flex_kernel(
    operands: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
    change: ScoreChange | None,
    mask: flex.BlockMask,
    scale: float | None,
    wants_totals: bool,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    request = flex.AuxRequest(lse=wants_totals)
    results: Any = flex.flex_attention(*operands, change, mask, scale, enable_gqa=True, return_aux=request)
    return results[0], results[1].lse


def dense_kernel(
    operands: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
    change: ScoreChange | None,
    mask: flex.BlockMask,
    scale: float | None,
    wants_totals: bool,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Computes what `flex_kernel` does, for the CPU, where FlexAttention has no backward pass."""
    query, key, value = operands
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    columns = torch.arange(query.shape[2])
    place = torch.tensor(0), torch.tensor(0), columns[:, None], columns
    scores = (query @ key.mT).float() * (scale or query.shape[3] ** -0.5)
    scores = (change(scores, *place) if change else scores).masked_fill(~mask.mask_mod(*place), -torch.inf)
    return scores.softmax(-1).to(value.dtype) @ value, scores.logsumexp(-1) if wants_totals else None


def _block_mask(length: int, window: int | None, documents: torch.Tensor | None) -> flex.BlockMask:
    def is_visible(_row: torch.Tensor, _head: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        visible = key <= query
        if window:
            visible = visible & (query - key < window)
        return visible if documents is None else visible & (documents[query] == documents[key])

    return flex.create_block_mask(is_visible, None, None, length, length, device=torch.get_default_device())


def _capped_at(cap: float) -> ScoreChange:
    return lambda score, _row, _head, _query, _key: torch.tanh(score / cap) * cap


def fastest_causal(
    batch: dict[str, torch.Tensor], window: int | None, kernel: MaskedKernel
) -> Callable[..., tuple[torch.Tensor, None]]:
    """SDPA where a causal flag says all, and `kernel` for documents, windows, caps and sinks."""
    length = batch["input_ids"].shape[1]
    documents = (batch["position_ids"][0] == 0).cumsum(0) if "position_ids" in batch else None
    masks = {size: _block_mask(length, size, documents) for size in {None, window}}

    def attend(
        module: nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: object, **options: Any
    ) -> tuple[torch.Tensor, None]:
        operands = query.to(value.dtype), key.to(value.dtype), value
        size, cap, sinks = options.get("sliding_window"), options.get("softcap"), options.get("s_aux")
        if documents is None and not size and not cap and sinks is None:
            return unmasked(module, *operands, mask, **options)
        change = _capped_at(cap) if cap else None
        mixed, totals = kernel(operands, change, masks[size], options.get("scaling"), sinks is not None)
        if sinks is not None:  # a sink is one more term in the softmax's denominator
            mixed = mixed * (totals - sinks.unsqueeze(-1)).sigmoid().unsqueeze(-1).to(mixed.dtype)
        return mixed.transpose(1, 2).contiguous(), None

    return attend
