"""Arranges documents in batches. Each is a function of the seed and the step, so resuming needs only that number."""

import bisect
import dataclasses
import heapq
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from quipc._data.buckets import Indices, Shape
from quipc._data.corpus import Corpus
from quipc._data.documents import Tokens
from quipc._data.layouts import IGNORED

if TYPE_CHECKING:
    from quipc._data.image_files import Picture


@dataclasses.dataclass(frozen=True)
class Batch:
    # This rank's rows. `targets` holds each position's next label.
    tensors: dict[str, torch.Tensor]
    # Over all ranks, without padding.
    tokens: int
    labels: int
    # What the loss is a mean of: the labels, or else the pairs.
    terms: int


def split(count: int, held_out: int, seed: int) -> tuple[Indices, Indices]:
    """The documents to train on, and those to validate with."""
    order = np.random.default_rng([seed, 0]).permutation(count)
    return np.sort(order[held_out:]), np.sort(order[:held_out])


def spread(lengths: Sequence[int], count: int) -> tuple[list[list[int]], int]:
    """Longest first, each into the emptiest of `count` rows. Returns each row's indices, and the fullest's length.

    That is at most the longest length times the number that each row would get if they were dealt out in turn.
    """
    rows: list[list[int]] = [[] for _ in range(count)]
    filled = [(0, row) for row in range(count)]
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        length, row = filled[0]
        rows[row].append(index)
        heapq.heapreplace(filled, (length + lengths[index], row))
    return list(map(sorted, rows)), max(filled)[0]


def pack(lengths: Indices, capacity: int) -> Indices:
    """The row of each document: longest first, into the fullest row that has room. None is cut."""
    row_of = np.empty(len(lengths), np.int64)
    rows_by_room: dict[int, list[int]] = {}
    rooms: list[int] = []
    rows = 0
    for index in np.argsort(-lengths, kind="stable"):
        length = int(lengths[index])
        place = bisect.bisect_left(rooms, length)
        if place == len(rooms):
            row, room, rows = rows, capacity, rows + 1
        else:
            room = rooms[place]
            row = rows_by_room[room].pop()
            if not rows_by_room[room]:
                del rooms[place], rows_by_room[room]
        row_of[index] = row
        if room - length not in rows_by_room:
            bisect.insort(rooms, room - length)
        rows_by_room.setdefault(room - length, []).append(row)
    return row_of


class Rows:
    """Which documents share a row."""

    # The documents that each get an equal part of a padded row.
    sides = 1

    def __init__(self, corpus: Corpus, documents: Indices, pack_to: int | None, seed: int | None) -> None:
        self._corpus = corpus
        self.document_count = len(documents)
        if pack_to and seed is not None:
            # Neighbours in the file should not be neighbours in a row.
            documents = np.random.default_rng([seed, 1]).permutation(documents)
        row_of = pack(corpus.lengths[documents], pack_to) if pack_to else np.arange(len(documents))
        self._documents = documents[np.argsort(row_of, kind="stable")]
        self._starts = np.concatenate([[0], np.cumsum(np.bincount(row_of))])
        self.lengths: Indices = np.bincount(row_of, corpus.lengths[documents]).astype(np.int64)
        self.padded_lengths = self.lengths
        self.share_rows = len(self.lengths) < len(documents)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, row: int) -> list[Tokens]:
        return [self._corpus[index] for index in self._documents[self._starts[row] : self._starts[row + 1]]]

    def pictures_of(self, row: int) -> "tuple[Picture, ...]":
        """Documents with images have a row each."""
        return self._corpus.pictures.get(int(self._documents[self._starts[row]]), ())


class PairRows(Rows):
    """Each row has a chosen and a rejected document, which follow each other in the corpus."""

    sides = 2

    def __init__(self, corpus: Corpus, pairs: Indices) -> None:
        self._corpus, self.document_count, self.share_rows = corpus, len(pairs), False
        documents = self.sides * pairs[:, None] + np.arange(self.sides)
        self._documents, self._starts = documents.flatten(), self.sides * np.arange(len(pairs) + 1)
        self.lengths = corpus.lengths[documents].sum(1)
        self.padded_lengths = self.sides * corpus.lengths[documents].max(1)


class Order:
    """Which rows each step has. Each epoch has every row once, in an order of its own."""

    def __init__(self, rows: Rows, size: int, seed: int, *, shuffle: bool) -> None:
        """`size` counts the rows of all ranks."""
        self.rows = rows
        self.size = size
        self.per_epoch = math.ceil(len(rows) / size)
        self._seed = seed
        self._shuffle = shuffle
        self._epoch, self._order = -1, np.arange(len(rows))

    def __getitem__(self, step: int) -> Indices:
        epoch, index = divmod(step, self.per_epoch)
        if self._shuffle and epoch != self._epoch:
            self._epoch, self._order = epoch, np.random.default_rng([self._seed, 2, epoch]).permutation(len(self.rows))
        return self._order[index * self.size : (index + 1) * self.size]


@dataclasses.dataclass(frozen=True)
class Collator:
    # Whether `position_ids` mark where documents begin.
    has_positions: bool
    rank: int = 0
    ranks: int = 1
    # As in `Rows`.
    sides: int = 1

    def build(self, lines: Sequence[Sequence[Tokens]], shape: Shape) -> Batch:
        """`lines` has the documents of each row of the tensors, which the ranks take in turn.

        Padding follows the tokens and has no label, so causal attention needs no mask for it. Its positions are 0,
        which every model has, and which leaves it nothing to attend to. Rows without labels fill a short batch, which
        leaves the mean over labels as it is.
        """
        ids, positions = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
        targets = np.full_like(ids, IGNORED)
        for place, documents in enumerate(lines[self.rank :: self.ranks]):
            start = 0
            for tokens in documents:
                end = start + len(tokens)
                ids[place, start:end], targets[place, start : end - 1] = tokens[:, 0], tokens[1:, 1]
                positions[place, start:end] = np.arange(len(tokens))
                start = end if self.has_positions else start + shape.length // self.sides
        arrays = {"input_ids": ids, "targets": targets, **({"position_ids": positions} if self.has_positions else {})}
        everyones = [tokens for documents in lines for tokens in documents]
        labels = sum(int((tokens[1:, 1] != IGNORED).sum()) for tokens in everyones)
        return Batch(
            {name: torch.from_numpy(array) for name, array in arrays.items()},
            sum(map(len, everyones)),
            labels,
            labels if self.sides == 1 else len(everyones) // self.sides,
        )
