"""Lays out rows with images in tensors of a few shapes, whatever the images' number and sizes.

Each row of the tensors has room for the same number of units. Fillers take what its images leave. Their placeholders
follow the row's text and have no label, so they change neither the loss nor a gradient.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, Protocol

import numpy as np
import torch

from quipc._data.arrangement import Split
from quipc._data.batches import Batch, Collator, Order, Rows, spread
from quipc._data.buckets import Indices, Shape, choose_shapes
from quipc._data.documents import Tokens
from quipc._data.image_processor import PIXELS, ImageProcessor, Processed, Tensors

# What the sum over a micro-batch's labels is multiplied by, so that the mean of those is the mean over all labels.
WEIGHT = "weight"
MOST_SHAPES = 4
_TOKEN_MULTIPLE, _GRID_UNIT_MULTIPLE, _LONGEST_JOINED = 64, 16, 16384
# Each shape needs a trace of its own, so it must save this many steps, and this share of the run.
_PRICE_IN_STEPS, _PRICE_IN_RUNS = 64, 0.01
_STEPS_AHEAD = 2

Grid = tuple[int, ...]
Line = Sequence[tuple[Tokens, Sequence[Processed]]]


class ImageShape(NamedTuple):
    """Of one rank's batch."""

    rows: int
    length: int
    units: int


class GridLayout(Protocol):
    """What a model that takes any size would compute from the images' grids."""

    def describe(self, grids: Sequence[Grid], fillers: int) -> Tensors:
        """For each unit of a row."""

    def positions(self, ids: torch.Tensor, types: torch.Tensor, grids: Sequence[Grid]) -> torch.Tensor:
        """Three for each token of a document."""


@dataclasses.dataclass(frozen=True)
class ImageCollator:
    processor: ImageProcessor
    grids: GridLayout | None
    is_joined: bool
    split: Split = Split()  # noqa: RUF009  # it is immutable

    def build(self, lines: Sequence[Line], shape: ImageShape) -> Batch:
        """`lines` are those of all ranks, but only this rank's need their images."""
        split, processor = self.split, self.processor
        documents = [[tokens for tokens, _ in line] for line in lines]
        batch = Collator(self.is_joined, split.rank, split.ranks).build(documents, Shape(shape.rows, shape.length))
        tensors, own = batch.tensors, [*lines[split.rank :: split.ranks], *[()] * shape.rows][: shape.rows]
        types = torch.zeros_like(tensors["input_ids"])
        positions = torch.zeros(shape.rows, shape.length, 3, dtype=torch.int64)
        units = {
            key: value.new_empty(shape.rows, shape.units, *value.shape[1:]) for key, value in processor.filler.items()
        }
        descriptions = []
        for row, line in enumerate(own):
            end, filled, grids = 0, 0, []
            for tokens, images in line:
                start, end = end, end + len(tokens)
                own_grids = [image.grid for image in images if image.grid]
                if images and processor.type_key:
                    types[row, start:end] = torch.from_numpy(processor.token_types(tokens[:, 0]))
                if self.grids:
                    place = (slice(row, row + 1), slice(start, end))
                    positions[place] = self.grids.positions(tensors["input_ids"][place], types[place], own_grids)
                for image in images:
                    count = len(image.units[PIXELS])
                    for key, value in image.units.items():
                        units[key][row, filled : filled + count] = value
                    filled += count
                grids += own_grids
            for key, value in processor.filler.items():
                units[key][row, filled:] = value
            tensors["input_ids"][row, end:][: (shape.units - filled) * processor.filler_tokens] = processor.placeholder
            descriptions += [self.grids.describe(grids, shape.units - filled)] if self.grids else []
        tensors |= units
        tensors[WEIGHT] = torch.full((shape.rows,), split.micro_batches * split.ranks / max(batch.labels, 1))
        if self.grids:
            tensors |= {key: torch.stack([own[key] for own in descriptions]) for key in descriptions[0]}
            # A fourth axis, which comes first, tells where the documents begin.
            in_text = [tensors["position_ids"][..., None]] if self.is_joined else []
            tensors["position_ids"] = torch.cat([*in_text, positions], -1)
        elif processor.type_key:
            tensors[processor.type_key] = types
        return batch


class _Needs(NamedTuple):
    """Of rows, or of the lines that hold them. The tokens leave out what the units would take as fillers."""

    tokens: Indices
    units: Indices

    def of(self, lines: Iterable[Sequence[int]]) -> tuple[int, int]:
        """What holds each of these."""
        sums = np.array([(self.tokens[list(line)].sum(), self.units[list(line)].sum()) for line in lines if line])
        return int(sums[:, 0].max()), int(sums[:, 1].max())


class ImageArrangement:
    """As `Arrangement`, it is a function of the options and the data alone."""

    def __init__(self, order: Order, steps: int, held_out: Rows | None, collator: ImageCollator) -> None:
        self.order, self.collator, self._held_out, self._steps = order, collator, held_out, steps
        split, self._filler_tokens = collator.split, collator.processor.filler_tokens
        rows_per_part = order.size // split.ranks // split.micro_batches
        most_in_a_line = max(1, _LONGEST_JOINED // int(order.rows.lengths.max())) if collator.is_joined else 1
        self._rows = split.micro_batches * math.ceil(rows_per_part / most_in_a_line)
        self._needs = self._needs_of(order.rows)
        # From the cheapest up to the largest. Each has at least the room of the one before.
        self.shapes = self._choose_shapes()
        self.validation = self._group_held_out()
        self._threads = ThreadPoolExecutor()
        self._loading: dict[int, list[list[list[Future[Processed]]]]] = {}
        self._latest = -2

    @property
    def largest(self) -> ImageShape:
        return self.shapes[-1]

    def _needs_of(self, rows: Rows) -> _Needs:
        units = np.array([sum(picture.units for picture in rows.pictures_of(row)) for row in range(len(rows))])
        return _Needs(rows.lengths - units * self._filler_tokens, units)

    def _lines(self, step: int) -> list[list[int]]:
        chosen = self.order[step]
        lines, _ = spread(self.order.rows.lengths[chosen].tolist(), self._rows * self.collator.split.ranks)
        return [chosen[line].tolist() for line in lines]

    def _holding(self, tokens: int, units: int) -> ImageShape:
        units = max(units, 1)
        units += -units % (_GRID_UNIT_MULTIPLE if self.collator.grids else 1)
        length = max(tokens + units * self._filler_tokens, units + 2)
        return ImageShape(self._rows, length + -length % _TOKEN_MULTIPLE, units)

    def _holds(self, shape: ImageShape, tokens: int, units: int) -> bool:
        return units <= shape.units and tokens + shape.units * self._filler_tokens <= shape.length

    def _choose_shapes(self) -> list[ImageShape]:
        needs = np.array([self._needs.of(self._lines(step)) for step in range(self._steps)])
        needs = np.maximum.accumulate(needs[np.argsort(needs @ [1, self._filler_tokens], kind="stable")])
        if self._held_out:
            needs[-1] = np.maximum(needs[-1], [own.max() for own in self._needs_of(self._held_out)])
        ladder = list(itertools.starmap(self._holding, needs.tolist()))
        lengths, by_length = np.array([shape.length for shape in ladder]), {shape.length: shape for shape in ladder}
        price = self._rows * lengths.mean() * max(_PRICE_IN_STEPS, _PRICE_IN_RUNS * self._steps)
        while True:
            chosen, _ = choose_shapes({self._rows: lengths}, Shape(self._rows, ladder[-1].length), price)
            if len(chosen) <= MOST_SHAPES:
                return [by_length[shape.length] for shape in chosen]
            price *= 2

    def _group_held_out(self) -> list[list[list[int]]]:
        """The validation loss is a mean over labels, so any rows may share a batch."""
        if not self._held_out:
            return []
        needs, lines, size = self._needs_of(self._held_out), [list[int]()], self._rows * self.collator.split.ranks
        for row in range(len(self._held_out)):
            has_room = self.collator.is_joined and self._holds(self.largest, *needs.of([[*lines[-1], row]]))
            lines += [[]] if lines[-1] and not has_room else []
            lines[-1].append(row)
        return [lines[start : start + size] for start in range(0, len(lines), size)]

    def shape_of(self, step: int) -> ImageShape:
        needs = self._needs.of(self._lines(step))
        return next(shape for shape in self.shapes if self._holds(shape, *needs))

    def _load(self, rows: Rows, lines: Sequence[Sequence[int]]) -> list[list[list[Future[Processed]]]]:
        processor, split = self.collator.processor, self.collator.split

        def load(row: int) -> list[Future[Processed]]:
            return [
                self._threads.submit(lambda own: processor.process(processor.load(own)), picture)
                for picture in rows.pictures_of(row)
            ]

        return [
            [load(row) if index % split.ranks == split.rank else [] for row in line] for index, line in enumerate(lines)
        ]

    def _build(
        self,
        rows: Rows,
        lines: Sequence[Sequence[int]],
        shape: ImageShape,
        loading: list[list[list[Future[Processed]]]],
    ) -> Batch:
        filled = [
            [(rows[row][0], [image.result() for image in images]) for row, images in zip(line, own, strict=True)]
            for line, own in zip(lines, loading, strict=True)
        ]
        return self.collator.build(filled, shape)

    def training_batch(self, step: int) -> Batch:
        """Once the steps come in turn, the next ones' images load meanwhile."""
        ahead, self._latest = _STEPS_AHEAD if step == self._latest + 1 else 0, step
        for coming in range(step, min(step + ahead + 1, self._steps)):
            if coming not in self._loading:
                self._loading[coming] = self._load(self.order.rows, self._lines(coming))
        return self._build(self.order.rows, self._lines(step), self.shape_of(step), self._loading.pop(step))

    def validation_batch(self, index: int) -> Batch:
        assert self._held_out
        lines = self.validation[index]
        return self._build(self._held_out, lines, self.largest, self._load(self._held_out, lines))

    def padding(self) -> float:
        """Its share of the tokens that the run computes."""
        real = sum(int(self.order.rows.lengths[self.order[step]].sum()) for step in range(self._steps))
        computed = sum(self._rows * self.shape_of(step).length for step in range(self._steps))
        return 1 - real / computed / self.collator.split.ranks
