"""Finds out by trial whether a model makes the same of quipc's rows with images as of its processor's."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from quipc._data.image_batches import ImageCollator, ImageShape
from quipc._data.image_processor import PIXELS, ImageProcessor, Tensors
from quipc._probing.probes import as_if_exported
from quipc._recurrences.stock import Recurrences
from quipc._tracing.modes import in_modes

_SIZES = ((160, 96), (64, 128))
_TEXT = "One two three {} four, five and six; seven or eight. Nine!"
# A GPU's convolutions round to 10 bits in fp32 too.
_LEAST_TOLERANCE = 0.01


class ImageTrial:
    """Make it while the model is as transformers built it. `processor` gives its two documents."""

    def __init__(self, model: Any, processor: ImageProcessor) -> None:
        from PIL import Image

        self._model, self._processor, self._documents, self._expected = model, processor, [], []
        for seed, size in enumerate(_SIZES):
            image = Image.fromarray(np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8)).resize(
                size
            )
            given = processor.call(_TEXT.format(processor.token), [image])
            self._documents.append((given["input_ids"].T.repeat(1, 2).numpy(), [processor.process(image)]))
            tensors = {key: value for key, value in given.items() if isinstance(value, torch.Tensor)}
            self._expected.append(self._hidden_states(tensors, dict)[0])

    def _hidden_states(self, batch: Tensors, arguments: Callable[[Tensors], dict[str, Any]]) -> torch.Tensor:
        model, found = self._model, []
        hook = model.get_decoder().register_forward_hook(lambda *call: found.append(call[-1][0]))
        with hook, torch.no_grad(), in_modes(model, None):
            given = arguments({key: value.to(model.device) for key, value in batch.items()})
            model(**given, use_cache=False, logits_to_keep=1)
        states: torch.Tensor = found[0]
        return states.float().cpu()

    def find_obstacle(self, collator: ImageCollator, arguments: Callable[[Tensors], dict[str, Any]]) -> str | None:
        """Why the collator's rows, with a filler in each, would not serve. `arguments` are the model's for a batch."""
        lines = [self._documents] if collator.is_joined else [[document] for document in self._documents]
        units = 1 + max(sum(len(image.units[PIXELS]) for _, (image,) in line) for line in lines)
        length = max(sum(len(tokens) for tokens, _ in line) for line in lines) + units * self._processor.filler_tokens
        batch = collator.build(lines, ImageShape(len(lines), length, units))
        try:
            with Recurrences(self._model).by_document(), as_if_exported():
                states = self._hidden_states(batch.tensors, arguments)
        except Exception as error:  # models raise anything
            return f"it fails on a row with images ({type(error).__name__}: {error!s:.200})"
        tolerance = max(math.sqrt(torch.finfo(self._model.dtype).eps), _LEAST_TOLERANCE)
        for index, ((tokens, _), expected) in enumerate(zip(self._documents, self._expected, strict=True)):
            found = states[0, index * len(self._documents[0][0]) :] if collator.is_joined else states[index]
            after_image = slice(np.flatnonzero(tokens[:, 0] == self._processor.placeholder)[-1] + 1, len(tokens))
            found, expected = found[after_image], expected[after_image]
            distance, variation = ((expected - other).norm(dim=1).median() for other in (found, expected.mean(0)))
            if not distance <= tolerance * variation:
                return "a row with images gives other results beside others than alone"
        return None
