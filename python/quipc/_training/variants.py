"""Chooses the programs that a batch runs in, and fits the batch to them."""

import contextlib
import functools
import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from quipc._devices.ranks import Ranks
from quipc._errors import CompileError, InputError, MemoryBudgetError
from quipc._plan import Plan
from quipc._tracing.archive import Entries
from quipc._tracing.batch import Extent, Variant
from quipc._tracing.lengths import Dimension, Growth, Shapes, sizes_of
from quipc._tracing.modes import training_modes
from quipc._tracing.padding.judge import Padding
from quipc._tracing.trace import Objective
from quipc._training.guesses import guess_extents
from quipc._training.templates import Templates

# A new variant compiles all the others again, so the oldest ones for lengths that are no bucket make room.
_MOST_UNPADDED_VARIANTS = 16
_MOST_KNOWN_FITS = 4096
# Beside the example's. Without buckets nothing else bounds their number.
_MOST_NEW_SHAPES = 16

# The dimensions that the padding of one length adds to in each output, and how much.
Surplus = tuple[Sequence[Sequence[int]], int]


class Call(NamedTuple):
    """A batch that is ready to run."""

    variant: Variant
    # What eager PyTorch is to take, and what the programs take.
    given: list[torch.Tensor]
    padded: list[torch.Tensor]
    surplus: Sequence[Surplus] = ()

    def unpadded(self, outputs: list[torch.Tensor]) -> list[torch.Tensor]:
        """Takes the graph's last outputs."""
        for padded, amount in self.surplus:
            for position in range(-len(outputs), 0):
                for dim in padded[position]:
                    outputs[position] = outputs[position].narrow(dim, 0, outputs[position].shape[dim] - amount)
        return outputs

    def of_given_tokens(self, values: torch.Tensor) -> torch.Tensor:
        """Drops the padding's rows from a matrix that has one for each token."""
        for given, padded in zip(self.given, self.padded, strict=False):
            if given.dim() == padded.dim() > 1 and padded.shape[:2].numel() == len(values):
                return values.view(*padded.shape[:2], -1)[: given.shape[0], : given.shape[1]].flatten(0, 1)
        return values


class Variants:
    """For one kind of graph and one state of Python."""

    def __init__(self, objective: Objective, ranks: Ranks, templates: Templates) -> None:
        self._objective, self._layout, self._ranks, self._templates = objective, objective.layout, ranks, templates
        # By the rows that were traced, and the dimensions that they pad.
        self._paddings: dict[tuple[int, tuple[tuple[Dimension, int], ...]], Padding] = {}
        # So that a batch of known shapes costs the host next to nothing.
        self._fit_shapes = functools.lru_cache(_MOST_KNOWN_FITS)(self._layout.lengths.fit)
        self._variant_for = functools.lru_cache(_MOST_KNOWN_FITS)(self._layout.variant)

    def fit(
        self,
        tensors: list[torch.Tensor],
        extents: Sequence[Extent],
        kind: str,
        entries: Entries,
        plan: Plan,
        add: Callable[[Entries, Sequence[Variant]], None],
    ) -> Call:
        """`extents` are those of all ranks, and `kind` is "train" or "eval". `add` compiles more variants."""
        layout = self._layout
        rows, shapes, values = zip(*extents, strict=True)
        if len(set(rows)) > 1:
            raise InputError(f"the ranks' batches have {list(rows)} rows, but all must have the same number")
        self._check_shared(tensors)
        target, growths = self._fit_shapes(shapes, self._ranks.rank)
        fitted = Extent(rows[0], target, values[0])
        variant, padded, problem = self._variant_for(fitted), tensors, None
        surplus: list[Surplus] = []
        if any(own != target for own in shapes):
            padded, problem = self._pad(tensors, growths, variant, kind, surplus)
            problem = next(filter(None, self._ranks.gather("padding", problem)), None)
        if problem:
            if len(set(shapes)) > 1:
                raise InputError(f"the ranks' batches have {self._list_lengths(shapes)}, and {self._explain(problem)}")
            variant, padded, surplus = self._variant_for(extents[0]), tensors, []
        is_missing = variant.of(kind) not in entries
        if is_missing and not problem:
            self._check_room(tensors, fitted, entries)
            guesses = guess_extents(layout, fitted, [entry.variant.extent for entry in entries.values()], plan)
            if likely := [layout.variant(extent) for extent in guesses if self._templates.cover(extent, layout)]:
                with contextlib.suppress(CompileError):  # those must not be why it fails
                    add(entries, [variant, *likely])
                    is_missing = False
        if is_missing:
            try:
                add(self._without_oldest(entries) if problem else entries, variant.with_last())
            except CompileError as error:
                self._blame_batch(tensors, extents[self._ranks.rank], error)
                raise
            if problem:
                lengths = self._list_lengths([target, shapes[0]], start=1)
                logging.getLogger("quipc").warning("quipc compiles for %s, because %s", lengths, self._explain(problem))
        return Call(variant, padded if len(set(shapes)) > 1 else tensors, layout.arrange(padded, variant), surplus)

    def _pad(
        self,
        tensors: list[torch.Tensor],
        growths: Sequence[Growth],
        variant: Variant,
        kind: str,
        surplus: list[Surplus],
    ) -> tuple[list[torch.Tensor], str | None]:
        """One length after another, each with a proof and an entry in `surplus`. Stops at a problem, and returns it."""
        if values := variant.extent.values:
            return tensors, f"a batch with {self._layout.names[values[0][0]]} is never padded"
        for offsets, length, bucket in growths:
            if names := [self._layout.names[position] for (position, dim), _ in offsets if not dim]:
                return tensors, f"{names[0]} differs on dimension 0, which is never padded"
            for own in variant.with_last():
                key = own.extent.rows, offsets
                if key not in self._paddings:
                    graphs = self._templates.proof_graphs
                    modes = training_modes(self._objective.tensors.model) if kind == "train" else None
                    self._paddings[key] = Padding(self._objective, modes, own.extent.rows, dict(offsets), graphs)
                if problem := self._paddings[key].find_problem(tensors, length, bucket):
                    return tensors, problem
            padding = self._paddings[variant.extent.rows, offsets]
            surplus.append((padding.padded_outputs(tensors, bucket), bucket - length))
            tensors = padding.pad(tensors, bucket)
        return tensors, None

    def _check_room(self, tensors: Sequence[torch.Tensor], extent: Extent, entries: Entries) -> None:
        layout = self._layout

        def counted(extent: Extent) -> Extent | None:
            """Fewer rows are of a bounded number too."""
            rows = max(extent.rows, layout.largest.rows)
            is_bounded = rows == layout.largest.rows and layout.lengths.is_bucketed(extent.shapes)
            return None if is_bounded and extent.values == layout.largest.values else extent._replace(rows=rows)

        known = {counted(entry.variant.extent) for entry in entries.values()} - {None}
        if counted(extent) not in (None, *known) and len(known) >= _MOST_NEW_SHAPES:
            advice = "compile with an example that has the most rows, and " if extent.rows > layout.largest.rows else ""
            if extent.values != layout.largest.values:
                advice += "resize the images to a few sizes, and "
            raise InputError(
                f"{layout.describe_change(tensors)}. The step has been compiled for {len(known)} other shapes, which "
                f"is the limit: {advice}pass buckets=[...] to quipc.compile, with the few lengths to pad to, or pad "
                "the batches yourself"
            )

    def _blame_batch(self, tensors: Sequence[torch.Tensor], extent: Extent, error: CompileError) -> None:
        layout = self._layout
        if extent.rows < layout.largest.rows and extent.shapes == layout.lengths.example:
            raise InputError(f"the step cannot be compiled for a batch of {extent.rows} rows: {error}") from error
        is_declared = extent in (layout.largest._replace(shapes=shapes) for shapes in layout.lengths.declared())
        if (change := layout.describe_change(tensors)) and not is_declared and not isinstance(error, MemoryBudgetError):
            raise InputError(f"{change}. The step cannot be compiled for that: {error}") from error

    def _check_shared(self, tensors: Sequence[torch.Tensor]) -> None:
        for name in self._layout.shared_names if self._layout.is_unsplit and self._ranks.count > 1 else ():
            first, *others = self._ranks.gather_tensor(tensors[self._layout.positions[name]])
            if not all(torch.equal(first, other) for other in others):
                raise InputError(
                    f"the ranks' batches cannot be joined: {name} differs, and has no rows to join. "
                    'Pass accumulate="average" to average the ranks\' own losses, as DDP does'
                )

    @staticmethod
    def _list_lengths(all_shapes: Sequence[Shapes], start: int = 0) -> str:
        """Those in which the shapes differ, of all from `start` on."""
        by_dimension = zip(*([size for _, size in sizes_of(shapes)] for shapes in all_shapes), strict=True)
        varying = dict.fromkeys(sizes[start:] for sizes in by_dimension if len(set(sizes)) > 1)
        return " and ".join(f"the lengths {list(own)}" if own[1:] else f"the length {own[0]}" for own in varying)

    def _explain(self, problem: str) -> str:
        buckets = self._layout.lengths.describe_buckets()
        lengths = f"one of the lengths {buckets}" if buckets else "one length"
        advice = f"Pass a mask that hides the padding, or pad to {lengths} yourself"
        return f"padding may change the result: {problem}. {advice}"

    def _without_oldest(self, entries: Entries) -> Entries:
        lengths = self._layout.lengths
        owners = {name: entry.variant.continues or entry.variant.name for name, entry in entries.items()}
        unpadded = dict.fromkeys(
            owners[name] for name, entry in entries.items() if not lengths.is_bucketed(entry.variant.extent.shapes)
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
