"""The peer of Qwen3-VL: `torch.compile` on each layer and on what lies around them, with nothing read by the host."""

from typing import Any

import torch
from torch import nn

from peers import attention
from peers.base import CompileOptions, Peer, Preparation, Tuned
from workloads.decoders import next_token_loss
from workloads.images import Seeing

# Under such a name the tower passes all images at once, instead of one after another.
_ALL_IMAGES = "tuned_like_flash"


def _attend_by_image(_: nn.Module, *operands: torch.Tensor, **options: Any) -> tuple[torch.Tensor, None]:
    """The images have one size, so they are a batch."""
    query, key, value = (own[0].unflatten(1, (-1, options["max_length_q"])).transpose(0, 1) for own in operands)
    return attention.sdpa(query, key, value, scale=options["scaling"]), None


def _derive_from_grids(tower: Any, grids: torch.Tensor) -> dict[str, Any]:
    """Once, where the stock model would in every step."""
    from transformers import vision_utils

    merge = tower.spatial_merge_size
    indices, weights = vision_utils.get_vision_interpolation_indices_and_weights(
        grids, tower.num_grid_per_side, tower.interpolation_mode, tower.interpolation_align_corners, merge
    )
    return {
        "interp_indices": indices,
        "interp_weights": weights,
        "position_ids": vision_utils.get_vision_position_ids(grids, merge),
        "cu_seqlens": vision_utils.get_vision_cu_seqlens(grids),
        "max_seqlen": int(grids[0].prod()),
    }


def _compiled(description: Seeing, options: CompileOptions) -> Tuned:
    from transformers import AttentionInterface

    model, _, batch, _ = description.build(attention.register(attention.unmasked))
    base: Any = model.get_base_model() if description.lora else model
    tower, body, grids = base.model.visual, base.model.language_model, batch["image_grid_thw"]
    AttentionInterface.register(_ALL_IMAGES, _attend_by_image)
    tower.config._attn_implementation = _ALL_IMAGES
    derived, ids, first = _derive_from_grids(tower, grids), batch["input_ids"], description.first_label
    positions, _ = base.model.get_rope_index(ids, mm_token_type_ids=batch["mm_token_type_ids"], image_grid_thw=grids)
    place = slice(first - 1 - description.image_tokens, first - 1)

    def with_images(hidden: torch.Tensor, features: torch.Tensor, *, adds: bool) -> torch.Tensor:
        features = features.view(len(ids), -1, hidden.shape[-1]).to(hidden.dtype)
        middle = hidden[:, place] + features if adds else features
        return torch.cat([hidden[:, : place.start], middle, hidden[:, place.stop :]], 1)

    def embed_patches(pixels: torch.Tensor) -> torch.Tensor:
        """The convolution has one position, and is far faster as a product."""
        return nn.functional.linear(pixels, patches.weight.flatten(1), patches.bias)

    def head_loss(hidden: torch.Tensor) -> torch.Tensor:
        """Only of the positions that have a label."""
        return next_token_loss(base.lm_head(hidden[:, first - 1 : -1]), batch["labels"][:, first:])

    patches, tower.patch_embed.forward = tower.patch_embed.proj, torch.compile(embed_patches, **options)
    for layer in (*tower.blocks, *tower.deepstack_merger_list, tower.merger, *body.layers, body.norm):
        layer.compile(**options)
    insert, finish = torch.compile(with_images, **options), torch.compile(head_loss, **options)
    body._deepstack_process = lambda hidden, _, features: insert(hidden, features, adds=True)

    def loss() -> torch.Tensor:
        images = tower(batch["pixel_values"].to(tower.dtype), grid_thw=None, return_dict=True, **derived)
        hidden = insert(body.embed_tokens(ids), images.pooler_output, adds=False)
        deep = images.deepstack_features
        outputs = body(inputs_embeds=hidden, position_ids=positions, deepstack_visual_embeds=deep, use_cache=False)
        return finish(outputs.last_hidden_state)

    return Tuned(model, {"compile": loss})


COMPILED = Peer(_compiled, Preparation.REHEARSAL)
