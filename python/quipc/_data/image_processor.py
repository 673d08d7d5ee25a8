"""Asks a model's processor what an image becomes: text with placeholders, and tensors.

The tensors are cut into *units*, which have the same shapes for every image: the whole image for LLaVA and Gemma, a
tile for SmolVLM, and the patches of one token for Qwen.
"""

import functools
import hashlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from quipc._data.image_files import ImageFile, Picture
from quipc._errors import Error, explained

Tensors = dict[str, torch.Tensor]
Size = tuple[int, int]

PIXELS, GRID = "pixel_values", "image_grid_thw"
# For a model whose tokens grow with the image. That is about 1,000 of Qwen's.
DEFAULT_MOST_PIXELS = 1024 * 1024
_TYPE_KEYS, _OFFSETS = ("mm_token_type_ids", "token_type_ids"), "text_replacement_offsets"
_TEXT_KEYS = ("input_ids", "attention_mask", _OFFSETS, *_TYPE_KEYS)
_BLANK_SIZE, _LARGE_SIZE, _GREY = (64, 64), (1024, 1024), (128, 128, 128)
# Rows, images, channels, height and width.
_NESTED_DIMENSIONS = 5
_SIZES_KEPT = 1 << 16


class Expansion(NamedTuple):
    """What takes the place of an image's token in the text."""

    text: str
    units: int
    # The tokens whose embeddings the image's features replace.
    placeholders: int


class Inspection(NamedTuple):
    digest: bytes
    # As the processor gets it.
    size: Size
    is_scaled: bool


class Processed(NamedTuple):
    units: Tensors
    # Its frames, height and width in patches, for a model that takes any size.
    grid: tuple[int, ...] | None


def _limit_tiles(tiler: Any, most_pixels: int) -> bool:
    """SmolVLM's processor enlarges any image to fill its tiles, so it gets fewer of them. False for any other kind."""
    if not (getattr(tiler, "do_image_splitting", False) and getattr(tiler, "max_image_size", None) and tiler.do_resize):
        return False
    side = tiler.max_image_size["longest_edge"]
    tiler.size["longest_edge"] = min(tiler.size["longest_edge"], max(1, math.isqrt(most_pixels) // side) * side)
    return True


class ImageProcessor:
    """`placeholder` is the model's image token. Several threads may use this at once."""

    def __init__(self, processor: Any, placeholder: int, most_pixels: int | None) -> None:
        from PIL import Image

        self._processor, self.placeholder, self._name = processor, placeholder, type(processor).__name__
        if most_pixels and _limit_tiles(processor.image_processor, most_pixels):
            most_pixels = None
        self._blank = functools.partial(Image.new, "RGB", color=_GREY)
        self.token = str(getattr(processor, "image_token", None) or "")
        with explained(f"run {self._name} on an image"):
            sample = self.call(self.token, [self._blank(_BLANK_SIZE)]) if self.token else {}
        if PIXELS not in sample or _OFFSETS not in sample:
            raise Error(f"{self._name} does not put images among the text's tokens, which quipc finetune needs")
        self.has_grids = GRID in sample
        self.is_nested = sample[PIXELS].dim() == _NESTED_DIMENSIONS
        self.type_key = next((key for key in _TYPE_KEYS if key in sample), None)
        self._most_pixels = most_pixels or (DEFAULT_MOST_PIXELS if self.has_grids else None)
        self._patches_per_unit = processor.image_processor.merge_size**2 if self.has_grids else 1
        units = self._cut(sample).units
        # A unit that stands in for a missing one, and its number of placeholders.
        self.filler = {key: value[:1] for key, value in units.items()}
        self.filler_tokens = int((sample["input_ids"] == placeholder).sum()) // len(units[PIXELS])
        self.expand = functools.lru_cache(_SIZES_KEPT)(self._expand)
        if most_pixels and not self.has_grids and self.expand(_BLANK_SIZE) == self.expand(_LARGE_SIZE):
            raise Error(f"{self._name} gives a small image as many tokens, so --image-pixels would only blur it")

    def call(self, text: str, images: Sequence[Any]) -> Any:
        options = {"add_special_tokens": False, "padding": False, "return_text_replacement_offsets": True}
        return self._processor(text=[text], images=[list(images)], return_tensors="pt", **options)

    def _cut(self, output: Any) -> Processed:
        tensors = {key: torch.as_tensor(value) for key, value in output.items() if key not in _TEXT_KEYS}
        if self.has_grids:
            (grid,) = tensors.pop(GRID).tolist()
            tensors[PIXELS] = tensors[PIXELS].unflatten(0, (-1, self._patches_per_unit))
            return Processed(tensors, tuple(grid))
        return Processed({key: value[0] for key, value in tensors.items()} if self.is_nested else tensors, None)

    def _fit(self, size: Size) -> Size:
        """Keeps the proportions."""
        scale = min(1.0, math.sqrt(self._most_pixels / math.prod(size))) if self._most_pixels else 1.0
        return max(1, int(size[0] * scale)), max(1, int(size[1] * scale))

    def inspect(self, file: ImageFile) -> Inspection:
        """Decodes all of it, so that a broken one is found before training."""
        data = file.read()
        size = file.decode(data).size
        found = Inspection(_digest(data), self._fit(size), self._fit(size) != size)
        try:
            self.expand(found.size)
        except Error:
            raise
        except Exception as error:  # transformers may raise anything
            file.reject(f"has {size[0]} x {size[1]} pixels, and {self._name} refuses it: {error}")
        return found

    def _expand(self, size: Size) -> Expansion:
        output = self.call(self.token, [self._blank(size)])
        units = self._cut(output).units
        count = len(units[PIXELS])
        for key, value in units.items():
            if value.shape != (count, *self.filler[key].shape[1:]):
                raise Error(
                    f"{self._name} gives {key} a shape that depends on the image, so each step would be compiled "
                    "anew. Train this model through quipc.compile, on images of a few sizes"
                )
        ((replaced,),) = output[_OFFSETS]
        return Expansion(replaced["replacement"], count, int((output["input_ids"] == self.placeholder).sum()))

    def load(self, picture: Picture) -> Any:
        from PIL import Image

        data = picture.file.read()
        if _digest(data) != picture.digest:
            picture.file.reject("has changed since the run began")
        image = picture.file.decode(data)
        return image.resize(self._fit(image.size), Image.Resampling.BICUBIC)

    def process(self, image: Any) -> Processed:
        return self._cut(self.call(self.token, [image]))

    def token_types(self, ids: NDArray[Any]) -> NDArray[np.int64]:
        return np.array(self._processor.create_mm_token_type_ids([ids.tolist()])[0], np.int64)

    def stock_inputs(self, ids: NDArray[Any], pictures: Sequence[Picture]) -> Tensors:
        """What the model takes beside one row of these tokens, outside of the compiled step."""
        if not pictures:
            return {}
        inputs = without_text(self.call(self.token * len(pictures), list(map(self.load, pictures))))
        return inputs | ({self.type_key: torch.from_numpy(self.token_types(ids))[None]} if self.type_key else {})


def without_text(output: Any) -> Tensors:
    return {key: value for key, value in output.items() if key not in _TEXT_KEYS}


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:8]
