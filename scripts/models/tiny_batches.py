"""Batches for a tiny model of transformers. For images it tries the forms that processors give, until one runs."""

import inspect
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from tiny_configs import FIRST_SPECIAL_TOKEN, PATCHES_PER_SIDE

Batch = dict[str, torch.Tensor]

_ROWS, _TEXT_LENGTH, _FIRST_PLAIN_TOKEN, _IGNORED = 2, 24, 110, -100
_COUNTS = re.compile(r"tokens:? (\d+),? features:? (\d+)")
_TYPE_KEYS = ("mm_token_type_ids", "token_type_ids")


def loss_fn(model: Any, batch: Batch) -> torch.Tensor:
    loss: torch.Tensor = model(**batch).loss
    return loss


def text_batch(seed: int, length: int = _TEXT_LENGTH) -> Batch:
    """One row is padded, and the seed says which and how far."""
    ids = torch.randint(_FIRST_PLAIN_TOKEN, FIRST_SPECIAL_TOKEN, (_ROWS, length))
    mask = torch.ones_like(ids)
    mask[seed % _ROWS, -3 - seed :] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, _IGNORED)}


def _image_forms(config: Any) -> Iterator[Callable[[], Batch]]:
    """Each makes one image for each row."""
    tower = getattr(config, "vision_config", None) or config
    patch = getattr(tower, "patch_size", 16)
    patch = patch if isinstance(patch, int) else patch[0]
    side = getattr(tower, "image_size", None) or PATCHES_PER_SIDE * patch
    side = side if isinstance(side, int) else side[0]
    frames, patches = getattr(tower, "temporal_patch_size", 1), PATCHES_PER_SIDE**2
    grids = {"image_grid_thw": torch.tensor([[1, PATCHES_PER_SIDE, PATCHES_PER_SIDE]] * _ROWS)}
    sizes = {"image_sizes": torch.full((_ROWS, 2), side)}
    pooled = 2 * getattr(tower, "pooling_kernel_size", 1)
    places = {"image_position_ids": torch.cartesian_prod(*[torch.arange(pooled)] * 2).repeat(_ROWS, 1, 1)}
    is_real = torch.ones(_ROWS, patches, dtype=torch.long)
    shapes = {"spatial_shapes": torch.full((_ROWS, 2), PATCHES_PER_SIDE), "pixel_attention_mask": is_real}
    forms: list[tuple[tuple[int, ...], Batch]] = [
        ((_ROWS * patches, 3 * frames * patch**2), grids),
        ((_ROWS * patches, 3, patch, patch), grids),
        ((_ROWS, pooled**2, 3 * patch**2), places),
        ((_ROWS, patches, 3 * patch**2), shapes),
        ((_ROWS, 3, side, side), {}),
        ((_ROWS, 1, 3, side, side), {}),
        ((_ROWS, 3, side, side), sizes),
        ((_ROWS, 5, 3, side, side), sizes),
    ]
    for shape, others in forms:
        yield lambda shape=shape, others=others: {"pixel_values": torch.rand(shape), **others}  # type: ignore[misc]


def _with_images(model: Any, seed: int, images: Batch, count: int) -> Batch:
    """Each row has `count` image tokens, at a place of its own."""
    token = next(filter(None, (getattr(model.config, f"image_token_{end}", None) for end in ("id", "index"))), None)
    batch = text_batch(seed, _TEXT_LENGTH + count)
    is_image = torch.zeros_like(batch["input_ids"], dtype=torch.bool)
    for row in range(_ROWS if token else 0):
        is_image[row, 1 + 3 * row + 5 * seed :][:count] = True
    batch["input_ids"][is_image], batch["labels"][is_image] = token or 0, _IGNORED
    taken = inspect.signature(model.forward).parameters
    return batch | images | {key: is_image.long() for key in itertools.islice(filter(taken.get, _TYPE_KEYS), 1)}


def image_batches(model: Any) -> list[Batch]:
    """Two, whose images lie in different places. The model's own complaint tells how many tokens an image takes."""
    taken, failure = inspect.signature(model.forward).parameters, Exception("it takes images in an unknown form")
    for make in _image_forms(model.config):
        counts = [PATCHES_PER_SIDE, PATCHES_PER_SIDE**2, 1] if make().keys() <= taken.keys() else []
        for count in counts:
            try:
                with torch.no_grad():
                    loss_fn(model, _with_images(model, 0, make(), count))
                return [_with_images(model, seed, make(), count) for seed in range(2)]
            except Exception as error:  # a wrong form may raise anything
                failure = error
                if (found := _COUNTS.search(str(error))) and int(found[2]) // _ROWS not in counts:
                    counts.append(int(found[2]) // _ROWS)
    raise failure
