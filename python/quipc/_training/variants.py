"""Chooses the programs that a batch runs in, and fits the batch to them."""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from quipc._devices.ranks import Ranks
from quipc._errors import CompileError, InputError
from quipc._tracing.archive import Entries
from quipc._tracing.batch import Extent, Variant
from quipc._tracing.modes import TrainingModes
from quipc._tracing.padding.judge import Padding
from quipc._tracing.trace import Objective

# A new variant compiles all the others again, so the oldest ones for lengths that are no bucket make room.
_MOST_UNPADDED_VARIANTS = 16


class Call(NamedTuple):
    """A batch that is ready to run."""

    variant: Variant
    # What eager PyTorch is to take, and what the programs take.
    given: list[torch.Tensor]
    padded: list[torch.Tensor]


class Variants:
    """For one kind of graph and one state of Python."""

    def __init__(self, objective: Objective, ranks: Ranks) -> None:
        self._objective, self._layout, self._ranks = objective, objective.layout, ranks
        # By the rows that were traced.
        self._paddings: dict[int, Padding] = {}

    def fit(
        self,
        tensors: list[torch.Tensor],
        extents: Sequence[Extent],
        modes: TrainingModes | None,
        entries: Entries,
        add: Callable[[Entries, Variant], None],
    ) -> Call:
        """`extents` are those of all ranks, and `modes` of None is evaluation. `add` compiles one more variant."""
        kind, (rows, lengths) = "eval" if modes is None else "train", zip(*extents, strict=True)
        if len(set(rows)) > 1:
            raise InputError(f"the ranks' batches have {list(rows)} rows, but all must have the same number")
        self._check_shared(tensors)
        variant = self._layout.variant(Extent(rows[0], self._layout.bucket_for(max(lengths))))
        given = padded = tensors
        if min(lengths) < variant.extent.length:
            paddings = [self._padding_for(own.extent.rows, modes) for own in variant.with_last()]
            length, bucket = lengths[self._ranks.rank], variant.extent.length
            problems = (padding.find_problem(tensors, length, bucket) for padding in paddings if length < bucket)
            problem = next(filter(None, problems), None)
            if problem := next(filter(None, self._ranks.gather("padding", problem)), None):
                variant = self._layout.variant(extents[0])
                self._announce_unpadded(lengths, problem, is_new=variant.of(kind) not in entries)
            elif length < bucket:
                padded = paddings[0].pad(tensors, bucket)
                given = padded if len(set(lengths)) > 1 else tensors
        if variant.of(kind) not in entries:
            try:
                add(self._without_oldest(entries), variant)
            except CompileError as error:
                if rows[0] < self._layout.largest.rows:
                    raise InputError(f"the step cannot be compiled for a batch of {rows[0]} rows: {error}") from error
                raise
        return Call(variant, given, self._layout.arrange(padded, variant))

    def _padding_for(self, rows: int, modes: TrainingModes | None) -> Padding:
        if rows not in self._paddings:
            self._paddings[rows] = Padding(self._objective, modes, rows)
        return self._paddings[rows]

    def _check_shared(self, tensors: Sequence[torch.Tensor]) -> None:
        for name in self._layout.shared_names if self._layout.is_unsplit and self._ranks.count > 1 else ():
            first, *others = self._ranks.gather_tensor(tensors[self._layout.positions[name]])
            if not all(torch.equal(first, other) for other in others):
                raise InputError(
                    f"the ranks' batches cannot be joined: {name} differs, and has no rows to join. "
                    'Pass accumulate="average" to average the ranks\' own losses, as DDP does'
                )

    def _announce_unpadded(self, lengths: Sequence[int], problem: str, *, is_new: bool) -> None:
        cause = (
            f"padding may change the result: {problem}. Pass a mask that hides the padding, "
            f"or pad to one of the lengths {list(self._layout.buckets)} yourself"
        )
        if len(set(lengths)) > 1:
            raise InputError(f"the ranks' batches have the lengths {list(lengths)}, and {cause}")
        if is_new:
            logging.getLogger("quipc").warning("quipc compiles for the length %d, because %s", lengths[0], cause)

    def _without_oldest(self, entries: Entries) -> Entries:
        buckets = self._layout.buckets or [0]
        owners = {name: entry.variant.continues or entry.variant.name for name, entry in entries.items()}
        unpadded = dict.fromkeys(
            owners[name] for name, entry in entries.items() if entry.variant.extent.length not in buckets
        )
        dropped = list(unpadded)[:-_MOST_UNPADDED_VARIANTS]
        return {name: entry for name, entry in entries.items() if owners[name] not in dropped}

    def reference_batches(self, call: Call) -> list[list[torch.Tensor]]:
        """The batches whose losses make up the step's, rank by rank."""
        self._ranks.gather("verify")
        by_input = [self._ranks.gather_tensor(tensor) for tensor in call.given]
        if self._layout.is_unsplit:
            return [self._layout.join(by_input)]
        return [part for batch in zip(*by_input, strict=True) for part in self._layout.split(batch)]
