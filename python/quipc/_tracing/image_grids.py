"""Traces the models whose images have the sizes that the batch gives, and may lie anywhere in a row, as Qwen's."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.nn import functional

from quipc._support import private
from quipc._tracing.checks import require
from quipc._tracing.known_values import KnownValues

# These place an image's tokens as Qwen2-VL does.
_FAMILIES = (
    *("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
    *("qwen4", "qwen4_moe", "qwen4_exp"),
    *("glm4v", "glm4v_moe", "glm46v", "glm_ocr", "cohere_compass", "cosmos3_edge", "cosmos3_omni"),
)
# With the tensors that only repeat what they say, and that the model slices with too.
_SIZE_KEYS = {"image_grid_thw": (), "image_sizes": (), "spatial_shapes": ("pixel_attention_mask",)}
_MODULES = {f"transformers.models.{name}.modeling_{name}" for name in _FAMILIES}
_TEXT, _IMAGE = 0, 1
_ADVICE = (
    ". quipc.compile and quipc.export take this model's images if the batch has an entry image_grid_thw, and is one "
    "micro-batch on one rank. They take no videos"
)


def _owners(model: nn.Module, method: str) -> set[Any]:
    kinds = {kind for module in model.modules() for kind in type(module).__mro__}
    return {kind for kind in kinds if kind.__module__ in _MODULES and method in vars(kind)}


def deciding_keys(model: nn.Module) -> tuple[str, ...]:
    """Those of a batch's tensors whose values decide the model's shapes."""
    kinds = {kind for own in set(map(type, model.modules())) for kind in own.__mro__}
    stock = (vars(kind).get("get_image_features") for kind in kinds if kind.__module__.startswith("transformers."))
    taken = {name for method in filter(None, stock) for name in inspect.signature(method).parameters}
    return tuple(own for key, others in _SIZE_KEYS.items() if key in taken for own in (key, *others))


def advise_on_grids(module_name: str | None) -> str:
    """For a read of a value in the Python module of that name."""
    return _ADVICE if module_name in (*_MODULES, "transformers.vision_utils") else ""


def _tabulate(stock: Callable[..., Any], module: Any, grids: torch.Tensor) -> list[list[int]]:
    """For each token of each image: its three offsets, how far it moves the text on, and whether it is the first."""
    table: list[list[int]] = []
    with private.outside_trace():
        for grid in grids.cpu():
            count = int(grid.prod()) // module.config.vision_config.spatial_merge_size**2
            types = torch.tensor([[_IMAGE] * count + [_TEXT]], device="cpu")
            positions, _ = stock(module, types, mm_token_type_ids=types, image_grid_thw=grid[None])
            *offsets, (advance, _, _) = positions[:, 0].T.tolist()
            table += ([*own, advance * (index == count - 1), int(index == 0)] for index, own in enumerate(offsets))
    return table


def _positions(table: torch.Tensor, types: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    is_real = torch.ones_like(types, dtype=torch.bool) if mask is None else mask.bool()
    is_image, count = is_real & (types != _TEXT), table.shape[0]
    ordinals = is_image.flatten().cumsum(0).view_as(types) - 1
    entries = table[ordinals.clamp(0, count - 1)]
    follows_text = ~functional.pad(is_image, (1, 0))[:, :-1]
    fits = ~is_image | ((types == _IMAGE) & (follows_text == entries[..., 4].bool()))
    require(fits.all() & (is_image.sum() == count), "mm_token_type_ids does not match the images of image_grid_thw")
    advances = torch.where(is_image, entries[..., 3], is_real.long())
    positions = advances.cumsum(1) - advances + entries[..., :3].permute(2, 0, 1) * is_image
    return positions * is_real


def _without_loops(stock: Callable[..., Any], known: KnownValues) -> Callable[..., Any]:
    def get_rope_index(module: Any, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(stock).bind(module, *args, **kwargs).arguments
        grids, types = given.get("image_grid_thw"), given.get("mm_token_type_ids")
        if grids is None or grids not in known or types is None or given.get("video_grid_thw") is not None:
            return stock(module, *args, **kwargs)
        table = torch.tensor(_tabulate(stock, module, grids), device=types.device)
        # The second result is for generation, which starts by computing it again.
        return _positions(table, types, given.get("attention_mask")), None

    return get_rope_index


def _add_at_images(_: Any, hidden: torch.Tensor, is_image: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
    ordinals = (is_image.flatten().cumsum(0) - 1).clamp(0, features.shape[0] - 1)
    added = features.to(hidden.dtype).index_select(0, ordinals).view_as(hidden)
    return torch.where(is_image[..., None], hidden + added, hidden)


@contextlib.contextmanager
def placing_images(model: nn.Module, known: KnownValues) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for kind in _owners(model, "get_rope_index"):
            stack.enter_context(mock.patch.object(kind, "get_rope_index", _without_loops(kind.get_rope_index, known)))
        for kind in _owners(model, private.DEEPSTACK_METHOD):
            stack.enter_context(mock.patch.object(kind, private.DEEPSTACK_METHOD, _add_at_images))
        yield
