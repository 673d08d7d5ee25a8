"""Compiles the step for data with images."""

import dataclasses
import functools
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from quipc._command.compiling import Compiled, StepCompiler
from quipc._command.data import Data
from quipc._command.feedback import Feedback
from quipc._command.hardware import Hardware
from quipc._command.learner import Learner
from quipc._command.settings import Settings
from quipc._data.arrangement import Arrangement, Split
from quipc._data.image_batches import WEIGHT, ImageArrangement, ImageCollator
from quipc._data.image_processor import PIXELS, ImageProcessor, Tensors
from quipc._data.layouts import IGNORED
from quipc._errors import CompileError, Error, MemoryBudgetError, explained
from quipc._models import packed_grids
from quipc._models.towers import without_adapter
from quipc._probing.images import ImageTrial
from quipc._tracing.image_grids import deciding_keys
from quipc._tracing.lengths import Foresight
from quipc._training.trainer import Trainer


def arguments_for(processor: ImageProcessor, batch: Tensors) -> dict[str, Any]:
    if processor.has_grids:
        return packed_grids.unpack(batch)
    flat = {} if processor.is_nested else {key: batch[key].flatten(0, 1) for key in processor.filler}
    return {key: value for key, value in batch.items() if key not in ("targets", WEIGHT)} | flat


def image_loss(processor: ImageProcessor, model: nn.Module, batch: Tensors) -> torch.Tensor:
    """Of one micro-batch. The compiler cannot split a batch's rows itself, as images' features run across them."""
    logits = model(**arguments_for(processor, batch), use_cache=False).logits.flatten(0, 1).float()
    return batch[WEIGHT][0] * F.cross_entropy(logits, batch["targets"].flatten(), ignore_index=IGNORED, reduction="sum")


class ImageStepCompiler(StepCompiler):
    def __init__(self, settings: Settings, hardware: Hardware, feedback: Feedback, data: Data) -> None:
        super().__init__(settings, hardware, feedback)
        assert data.images
        self._data, self._processor = data, data.images

    def compile_for_images(self, learner: Learner) -> Compiled | None:
        """As `compile`."""
        collator, optimizers = self._choose_collator(learner), learner.make_optimizers()
        counts = list(self._counts)
        while True:
            self._feedback.drop_stages()
            split = self._first_split()._replace(micro_batches=counts[0])
            data, collator = self._data, dataclasses.replace(collator, split=split)
            arrangement = ImageArrangement(data.training, data.steps, data.validation, collator)
            try:
                trainer = self._compile_shapes(learner, optimizers, arrangement, split)
                break
            except MemoryBudgetError as error:
                if not (counts := counts[1:]):
                    savings = "a lower --seq-len, --image-pixels or --batch-size, --lora or --quantize"
                    raise Error(f"{error}\nThese take less of a device: {savings}") from error
                self._feedback.say(
                    f"The step needs {error.least_bytes / 2**20:,.0f} MiB; trying {counts[0]} micro-batches"
                )
            except CompileError as error:
                if not collator.is_joined:
                    raise
                self._obstacle = f"they do not compile ({str(error).splitlines()[0]:.200})"
                return None
        if collator.is_joined and any(device.general_attentions for device in trainer.plan.devices):
            self._obstacle = "its attention is not fused"
            return None
        return Compiled(arrangement, optimizers, trainer)

    def _choose_collator(self, learner: Learner) -> ImageCollator:
        """Joins the rows of a step if that is right for the model, and saves work."""
        processor, model, kind = self._processor, learner.model, learner.model.config.model_type
        for key in (key for key in deciding_keys(model) if key in processor.filler):
            raise Error(
                f"this {kind} model takes its shapes from {key}, so each step would be compiled anew. Train it "
                "through quipc.compile, on images of a few sizes"
            )
        with self._feedback.timing("checks"), explained(f"run this {kind} model on its processor's images"):
            grids = packed_grids.PackedGrids(without_adapter(model)) if processor.has_grids else None
            trial = None if self._settings.dry_run else ImageTrial(model, processor)
        if grids:
            grids.install()

        def find_obstacle(collator: ImageCollator) -> str | None:
            with self._feedback.timing("checks"):
                found = trial and trial.find_obstacle(collator, functools.partial(arguments_for, processor))
            return next(filter(None, self._hardware.ranks.gather("the check of rows with images", found)), None)

        if not self._is_quadratic and not self._obstacle:
            joined, rows = ImageCollator(processor, grids, is_joined=True), self._data.training
            longest = int(rows.rows.lengths.max()) * rows.size
            self._obstacle = self._find_obstacle(learner, longest) or find_obstacle(joined)
            if not self._obstacle:
                return joined
        if obstacle := find_obstacle(padded := ImageCollator(processor, grids, is_joined=False)):
            raise Error(f"quipc finetune cannot train this {kind} model on images: {obstacle}")
        return padded

    def _compile_shapes(
        self, learner: Learner, optimizers: list[torch.optim.Optimizer], arrangement: ImageArrangement, split: Split
    ) -> Trainer:
        foresight = Foresight(
            arrangement.shapes,
            [arrangement.largest] * bool(arrangement.validation),
            differentiated=[arrangement.shape_of(0)] * self._settings.verify,
            dimensions=[("input_ids", 1), (PIXELS, 1)],
        )
        example = arrangement.collator.build([], arrangement.largest).tensors
        loss_fn = functools.partial(image_loss, self._processor)
        # LLaVA skips its tower's last layer, and Gemma has weights for sound.
        options = {"accumulate": "average", "allow_unused": True}
        return self._call_compiler(learner, loss_fn, example, optimizers, foresight, split, **options)

    def describe(self, arrangement: Arrangement | ImageArrangement, steps: int, limit: int) -> list[str]:
        assert isinstance(arrangement, ImageArrangement)
        shapes, processor = arrangement.shapes, self._processor
        unit = "image token" if processor.has_grids else "tile" if processor.is_nested else "image"
        way = "Each step's rows are joined" if arrangement.collator.is_joined else "Rows are padded"
        sizes = ", ".join(
            f"{shape.length} tokens with {shape.units} {unit}{'s' * (shape.units > 1)}" for shape in shapes
        )
        on_each = " on each rank" * (arrangement.collator.split.ranks > 1)
        lines = [f"{way} to {shapes[0].rows} x {sizes}{on_each}, about {arrangement.padding():.0%} padding"]
        return lines + [f"This model cannot take joined rows: {self._obstacle}"] * bool(self._obstacle)
