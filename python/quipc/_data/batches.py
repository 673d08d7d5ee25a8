"""Arranges documents in batches. Each is a function of the seed and the step, so resuming needs only that number."""

import bisect
import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from quipc._data.corpus import Corpus
from quipc._data.layouts import IGNORED

Indices = NDArray[np.int64]

_LENGTH_MULTIPLE = 64
# A bucket costs a compilation, so it must serve this many steps and this share of them.
_LEAST_BUCKET_STEPS, _LEAST_BUCKET_SHARE = 100, 0.15
_MOST_HALVINGS = 3


@dataclasses.dataclass(frozen=True)
class Batch:
    # This rank's rows. `targets` holds each position's next label.
    tensors: dict[str, torch.Tensor]
    # Over all ranks, without padding.
    tokens: int
    labels: int


def split(count: int, held_out: int, seed: int) -> tuple[Indices, Indices]:
    """The documents to train on, and those to validate with."""
    order = np.random.default_rng([seed, 0]).permutation(count)
    return np.sort(order[held_out:]), np.sort(order[:held_out])


def _round_up(length: float) -> int:
    return math.ceil(length / _LENGTH_MULTIPLE) * _LENGTH_MULTIPLE


def fitting_length(tokens: int, limit: int) -> int:
    return min(_round_up(tokens), limit)


def choose_buckets(lengths: Indices, longest: int, batch_size: int, steps: int) -> list[int]:
    """Halves the length as long as enough random batches would fit."""

    def share_within(length: int) -> float:
        return float(np.mean(lengths <= length) ** batch_size)

    buckets: list[int] = []
    for length in sorted({_round_up(longest / 2**halvings) for halvings in range(1, _MOST_HALVINGS + 1)}):
        share = share_within(length) - (share_within(buckets[-1]) if buckets else 0)
        if length < longest and share >= _LEAST_BUCKET_SHARE and share * steps >= _LEAST_BUCKET_STEPS:
            buckets.append(length)
    return [*buckets, longest]


def _pack(lengths: Indices, capacity: int) -> Indices:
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

    def __init__(self, corpus: Corpus, documents: Indices, pack_to: int | None, seed: int | None) -> None:
        self._corpus = corpus
        self.document_count = len(documents)
        if pack_to and seed is not None:
            # Neighbours in the file should not be neighbours in a row.
            documents = np.random.default_rng([seed, 1]).permutation(documents)
        row_of = _pack(corpus.lengths[documents], pack_to) if pack_to else np.arange(len(documents))
        self._documents = documents[np.argsort(row_of, kind="stable")]
        self._starts = np.concatenate([[0], np.cumsum(np.bincount(row_of))])
        self.lengths: Indices = np.bincount(row_of, corpus.lengths[documents]).astype(np.int64)
        self.share_rows = len(self.lengths) < len(documents)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, row: int) -> list[NDArray[np.int32]]:
        return [self._corpus[index] for index in self._documents[self._starts[row] : self._starts[row + 1]]]


@dataclasses.dataclass(frozen=True)
class BatchShape:
    # Over all ranks.
    size: int
    buckets: Sequence[int]
    # Whether `position_ids` mark where documents begin.
    packed: bool
    rank: int = 0
    ranks: int = 1

    def build(self, rows: Rows, chosen: Indices, length: int | None = None) -> Batch:
        """Padding follows the tokens and has no label, so causal attention needs no mask for it.

        Rows without labels fill a short batch, which leaves the mean over labels as it is.
        """
        length = length or self.buckets[bisect.bisect_left(self.buckets, rows.lengths[chosen].max())]
        ids = np.zeros((self.size, length), np.int64)
        targets = np.full_like(ids, IGNORED)
        positions = np.tile(np.arange(length), (self.size, 1))
        for place, row in enumerate(chosen):
            start = 0
            for tokens in rows[row]:
                end = start + len(tokens)
                ids[place, start:end], targets[place, start : end - 1] = tokens[:, 0], tokens[1:, 1]
                positions[place, start:] = np.arange(length - start)
                start = end
        arrays = {"input_ids": ids, "targets": targets, **({"position_ids": positions} if self.packed else {})}
        tensors = {name: torch.from_numpy(array[self.rank :: self.ranks].copy()) for name, array in arrays.items()}
        return Batch(tensors, int(rows.lengths[chosen].sum()), int((targets != IGNORED).sum()))

    def count(self, rows: Rows) -> int:
        return math.ceil(len(rows) / self.size)

    def in_order(self, rows: Rows, index: int) -> Batch:
        """At the longest length, so that evaluation is compiled once."""
        return self.build(rows, np.arange(index * self.size, min((index + 1) * self.size, len(rows))), self.buckets[-1])


class TrainingBatches:
    """Each epoch has every row once, in an order of its own."""

    def __init__(self, rows: Rows, shape: BatchShape, seed: int, *, shuffle: bool) -> None:
        self.rows = rows
        self.shape = shape
        self.per_epoch = shape.count(rows)
        self._seed = seed
        self._shuffle = shuffle
        self._epoch, self._order = -1, np.arange(len(rows))

    def __getitem__(self, step: int) -> Batch:
        epoch, index = divmod(step, self.per_epoch)
        if self._shuffle and epoch != self._epoch:
            self._epoch, self._order = epoch, np.random.default_rng([self._seed, 2, epoch]).permutation(len(self.rows))
        return self.shape.build(self.rows, self._order[index * self.shape.size : (index + 1) * self.shape.size])
