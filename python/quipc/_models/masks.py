"""Keeps joined documents apart in models that leave `position_ids` out of their masks or their recurrences."""

from typing import Any

import torch
from torch.utils.hooks import RemovableHandle
from transformers.masking_utils import create_masks_for_generate

from quipc._recurrences.stock import Recurrences


def _text_positions(kwargs: dict[str, Any]) -> torch.Tensor | None:
    """Beside images, Qwen's come before the three axes of their rotation."""
    positions: torch.Tensor | None = kwargs.get("position_ids")
    if positions is None or positions.dim() == 2:
        return positions
    return positions[0] if len(positions) == 4 else None


def _add_masks(decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    # `generate` passes positions too.
    if (positions := _text_positions(kwargs)) is None or kwargs.get("use_cache"):
        return None
    # Only its type, its device and its first two sizes are read.
    like: torch.Tensor = positions[..., None].to(decoder.get_input_embeddings().weight.dtype)
    masks = create_masks_for_generate(decoder.config, like, None, None, position_ids=positions)
    return args, {**kwargs, "attention_mask": masks}


def mask_documents(model: Any) -> RemovableHandle | None:
    """Gives each kind of layer the mask that `generate` would, cut at the documents' ends.

    None for a model that does not name its kinds of layers or has masks of its own, as their windows are unknown.
    """
    if not getattr(model.config.get_text_config(), "layer_types", None) or hasattr(model, "create_masks_for_generate"):
        return None
    hook: RemovableHandle = model.get_decoder().register_forward_pre_hook(_add_masks, with_kwargs=True)
    return hook


def _add_numbers(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    if (positions := _text_positions(kwargs)) is None or kwargs.get("seq_idx") is not None:
        return None
    # A document begins where transformers' masks begin one.
    starts = positions.diff(prepend=positions[:, :1] - 1) != 1
    return args, {**kwargs, "seq_idx": starts.cumsum(1, dtype=torch.int32)}


def number_documents(model: Any) -> RemovableHandle | None:
    """Gives recurrences and their convolutions the `seq_idx` at which they restart. None for a model without any."""
    if not Recurrences(model):
        return None
    hook: RemovableHandle = model.get_decoder().register_forward_pre_hook(_add_numbers, with_kwargs=True)
    return hook
