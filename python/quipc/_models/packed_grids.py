"""Lets Qwen's towers take images of any sizes in tensors of one shape.

All that their code derives from `image_grid_thw` is computed on the host, by transformers' own functions, and comes
with the batch. Where that code would cut the patches into images or windows, a mask keeps them apart.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from torch.nn import functional as F
from transformers import vision_utils

from quipc._support import private

Tensors = dict[str, torch.Tensor]
Grid = tuple[int, ...]

# The towers cut their patches apart for any attention but one with "flash" in its name.
_ATTENTION = "quipc_in_place_of_flash"
# For each unit: the first unit of its image and of its window, and the unit that takes its place in a window.
_IMAGES, _WINDOWS, _ORDER = "image_starts", "window_starts", "window_index"
_POSITIONS, _TAPS, _TAP_WEIGHTS = "patch_positions", "interp_indices", "interp_weights"
_GRIDS_KEPT = 256


def _attend(
    _: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    cu_seq_lens_q: torch.Tensor,
    scaling: float,
    dropout: float,
    **__: Any,
) -> tuple[torch.Tensor, None]:
    """`cu_seq_lens_q` has each patch's group for each row of the batch, or in a stock call the groups' ends."""
    groups = cu_seq_lens_q
    if groups.dim() == 1:
        groups = torch.bucketize(torch.arange(query.shape[2], device=groups.device), groups, right=True)[None]
    query, key, value = (tensor[0].unflatten(1, groups.shape).transpose(0, 1) for tensor in (query, key, value))
    mask = groups[:, None, :, None] == groups[:, None, None, :]
    return F.scaled_dot_product_attention(query, key, value, mask, dropout, scale=scaling).transpose(1, 2), None


def _features(tower: Any, stock: Callable[..., Any], pixels: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    derived = args[0] if args else kwargs.get("image_grid_thw")
    if not isinstance(derived, dict):
        return stock(pixels, *args, **kwargs)
    output = tower(pixels.to(tower.dtype), grid_thw=None, return_dict=True, **derived)
    output.pooler_output = (output.pooler_output,)
    return output


class PackedGrids:
    """`model` has no adapter around it."""

    def __init__(self, model: Any) -> None:
        self._body, self._tower = model.base_model, model.get_encoder(modality="image")
        self._merge: int = self._tower.spatial_merge_size
        self._describe_image = functools.lru_cache(_GRIDS_KEPT)(self._derive)

    def install(self) -> None:
        """The model goes on taking its processor's batches too."""
        transformers.AttentionInterface.register(_ATTENTION, _attend)
        private.choose_attention(self._tower.config, _ATTENTION)
        self._body.get_image_features = functools.partial(_features, self._tower, self._body.get_image_features)

    def _derive(self, size: Grid) -> Tensors:
        tower, merge, grid = self._tower, self._merge, torch.tensor([size])
        by_patch = {_POSITIONS: vision_utils.get_vision_position_ids(grid, merge)}
        if hasattr(tower, "num_grid_per_side"):
            by_patch[_TAPS], by_patch[_TAP_WEIGHTS] = vision_utils.get_vision_interpolation_indices_and_weights(
                grid, tower.num_grid_per_side, tower.interpolation_mode, tower.interpolation_align_corners, merge
            )
        by_unit = {key: value.unflatten(0, (-1, merge**2)) for key, value in by_patch.items()}
        by_unit[_IMAGES] = torch.zeros(len(by_unit[_POSITIONS]), dtype=torch.int64)
        if hasattr(tower, "window_size"):
            by_unit[_ORDER], ends = vision_utils.get_vision_window_index(
                grid, merge, tower.window_size, tower.patch_size
            )
            ends = ends.long() // merge**2
            by_unit[_WINDOWS] = ends[:-1].repeat_interleave(ends.diff())
        return by_unit

    def describe(self, grids: Sequence[Grid], fillers: int) -> Tensors:
        """Each filler is an image of one unit."""
        filler = self._describe_image((1, self._merge, self._merge))
        images = list(map(self._describe_image, grids))
        counts = torch.tensor([*(len(image[_IMAGES]) for image in images), *[1] * fillers])
        starts = (counts.cumsum(0) - counts).repeat_interleave(counts)
        joined = {
            key: torch.cat([*(image[key] for image in images), value.expand(fillers, *value.shape[1:])])
            for key, value in filler.items()
        }
        return {key: value + starts if key in (_IMAGES, _WINDOWS, _ORDER) else value for key, value in joined.items()}

    def positions(self, ids: torch.Tensor, types: torch.Tensor, grids: Sequence[Grid]) -> torch.Tensor:
        if not grids:
            return torch.arange(ids.shape[1])[None, :, None]
        found: torch.Tensor = self._body.get_rope_index(
            ids, mm_token_type_ids=types, image_grid_thw=torch.tensor(grids)
        )[0]
        return found.permute(1, 2, 0)


def unpack(batch: Tensors) -> dict[str, Any]:
    """The model's arguments for a batch with what `PackedGrids` has derived."""
    rows, units, patches, _ = batch["pixel_values"].shape

    def by_patch(key: str) -> torch.Tensor:
        return batch[key][..., None].expand(rows, units, patches).flatten(1)

    # The tower only passes the lengths on.
    derived = {"position_ids": batch[_POSITIONS].flatten(0, 2), "cu_seqlens": by_patch(_IMAGES), "max_seqlen": 1}
    derived |= {key: batch[key].flatten(0, 2) for key in (_TAPS, _TAP_WEIGHTS) if key in batch}
    if _ORDER in batch:
        order = batch[_ORDER] + units * torch.arange(rows, device=batch[_ORDER].device)[:, None]
        derived |= {_ORDER: order.flatten(), "cu_window_seqlens": by_patch(_WINDOWS), "max_window_seqlen": 1}
    return {
        "input_ids": batch["input_ids"],
        "position_ids": batch["position_ids"].permute(2, 0, 1),
        "pixel_values": batch["pixel_values"].flatten(0, 2),
        "image_grid_thw": derived,
    }
