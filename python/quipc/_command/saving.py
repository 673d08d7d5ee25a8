"""Writes the trained model so that it keeps what it has learned, and measures it where it was rounded."""

import copy
import os
import resource
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers

from quipc._command.data import Data
from quipc._command.learner import DTYPES, Learner, anchored, listed, load_trained
from quipc._command.losses import Tensors
from quipc._command.optimizers import most_moment_bytes
from quipc._command.record import ADAPTER_FOLDER
from quipc._command.serving import BaseFiles
from quipc._command.settings import Settings
from quipc._data.batches import Collator
from quipc._data.buckets import Shape
from quipc._errors import Error
from quipc._models import adapters
from quipc._models.stored_adapter import has_embeddings

_GENERATION_FILE = "generation_config.json"
# The master copy of a weight that has fewer bits.
_MASTER_BYTES = 4


def is_rounded(settings: Settings) -> bool:
    """An adapter is always saved in fp32."""
    return settings.dtype not in (None, "fp32") and (settings.merge or not settings.has_adapter)


def _gib(size: float) -> str:
    return f"{size / 2**30:,.2f} GiB"


class Saver:
    """`stops` are the tokens that end a reply or a text in the data."""

    def __init__(
        self, settings: Settings, learner: Learner, tokenizer: Any, stops: Collection[int], processor: Any = None
    ) -> None:
        self._processor = processor
        self._settings = settings
        self._learner = learner
        self._tokenizer = tokenizer
        self._base_files = BaseFiles(anchored(settings.model), tokenizer)
        # 16 bits would round most of a short run's update away.
        self._dtype = DTYPES[settings.dtype or "fp32"]
        self._keeps_embeddings = bool(settings.adapter and has_embeddings(anchored(settings.adapter), learner.model))
        self._generation = copy.deepcopy(learner.model.generation_config)
        known = listed(self._generation.eos_token_id)
        self.new_stops = sorted(set(stops) - set(known))
        self.stops = [*known, *self.new_stops]
        if self.new_stops:
            self._generation.eos_token_id = self.stops

    def save(self, folder: Path) -> None:
        """Leaves the model as it is."""
        settings, model = self._settings, self._learner.model
        if settings.has_adapter:
            adapter = folder / ADAPTER_FOLDER if settings.merge else folder
            # PEFT would add the frozen head, as it was rounded for training. It lists a set in any order.
            config = model.active_peft_config
            targets = config.target_modules
            with mock.patch.object(config, "target_modules", sorted(targets) if isinstance(targets, set) else targets):
                model.save_pretrained(adapter, save_embedding_layers=self._keeps_embeddings)
            model = adapters.merge(model, anchored(settings.model), adapter, self._dtype) if settings.merge else None
        if model is not None:
            # transformers loads generation settings that it refuses to save.
            with mock.patch.object(model, "generation_config", transformers.GenerationConfig()):
                model.save_pretrained(folder, **({"dtype": self._dtype} if self._learner.is_quip else {}))
            self._base_files.complete_config(folder)
        if model is not None or self.new_stops:
            self._generation.to_json_file(folder / _GENERATION_FILE)
        if self._processor is not None:
            self._processor.save_pretrained(folder)
        if self._tokenizer is not None:
            self._tokenizer.save_pretrained(folder)
            self._base_files.complete_tokenizer(folder)

    def check_memory(self) -> None:
        """The system would end the process without a word."""
        if self._settings.merge:
            needed = self._learner.dense_elements * self._dtype.itemsize
            if needed > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
                raise Error(
                    f"--merge needs {_gib(needed)} of host memory, and this machine has {_gib(memory)}. Leave it out"
                    + ", or round the model with --dtype bf16" * (self._dtype == torch.float32)
                )


def check_room(
    folder: Path, weights: Tensors, optimizer: str, *, model_bytes: int, freed: int, checkpoints: int, bests: int
) -> None:
    """That many checkpoints and copies of the best weights will be on disk at once, beside the model."""
    size = sum(weight.nbytes for weight in weights.values())
    state = sum(most_moment_bytes(optimizer, weight) for weight in weights.values())
    state += sum(_MASTER_BYTES * weight.numel() for weight in weights.values() if weight.itemsize < _MASTER_BYTES)
    needed = bests * size + max(checkpoints * (size + state), min(checkpoints, 1) * (size + state) + model_bytes)
    free, (most, _) = shutil.disk_usage(folder).free + freed, resource.getrlimit(resource.RLIMIT_FSIZE)
    advice = ". --save-every 0 writes no checkpoints" * bool(checkpoints)
    if needed > free:
        raise Error(f"the run needs {_gib(needed)} of disk space, and {folder} has {_gib(free)}{advice}")
    if checkpoints > 1 and most != resource.RLIM_INFINITY and state > most:
        raise Error(f"a checkpoint has a file of {state:,} bytes, and `ulimit -f` allows {most:,}{advice}")


def measure_loss(settings: Settings, folder: Path, data: Data, device: torch.device, precision: str) -> float:
    """Of the model as it loads from `folder`, in PyTorch, on each document or pair alone."""
    root, loss_fn = load_trained(settings, folder, device, precision, with_tower=bool(data.images))
    rows = data.validation
    assert rows
    total, terms, sides = 0.0, 0, rows.sides
    for index, row in enumerate(map(rows.__getitem__, range(len(rows)))):
        images = data.images.stock_inputs(row[0][:, 0], rows.pictures_of(index)) if data.images else {}
        for documents in (row[start : start + sides] for start in range(0, len(row), sides)):
            shape = Shape(1, sides * max(map(len, documents)))
            batch = Collator(has_positions=False, sides=sides).build([documents], shape)
            with torch.no_grad():
                loss = loss_fn(root, {name: tensor.to(device) for name, tensor in (batch.tensors | images).items()})
            total, terms = (
                total + float(loss[0] if isinstance(loss, tuple) else loss) * batch.terms,
                terms + batch.terms,
            )
    return total / terms
