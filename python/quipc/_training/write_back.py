"""Leaves in the caller's batch what the loss writes there. The runtime writes only its own copy."""

import bisect
import weakref
from typing import NoReturn

import torch

from quipc._errors import InputError
from quipc._tensors import transfer
from quipc._tensors.aliases import overlapping, span
from quipc._tracing.archive import Entries
from quipc._tracing.batch import Variant
from quipc._tracing.trace import Objective
from quipc._tracing.written_inputs import WrittenInputs


def _share_bytes(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Two columns of one table share none, though their spans meet."""
    start, _, _, end = sorted((*span(first), *span(second)))
    marks = torch.zeros(end - start, dtype=torch.bool, device="cpu")

    def marks_of(tensor: torch.Tensor) -> torch.Tensor:
        size = tensor.element_size()
        strides = [stride * size for stride in tensor.stride()]
        return marks.as_strided((*tensor.shape, size), (*strides, 1), tensor.data_ptr() - start)

    marks_of(first).fill_(True)
    return bool(marks_of(second).any())


class Outdated:
    """The memory that PyTorch would have written, and that still has its old values."""

    def __init__(self) -> None:
        # Sorted, each with the reason.
        self._spans: weakref.WeakKeyDictionary[torch.UntypedStorage, list[tuple[int, int, str]]]
        self._spans = weakref.WeakKeyDictionary()

    def add(self, tensor: torch.Tensor, reason: str) -> None:
        spans, (start, end) = self._spans.setdefault(tensor.untyped_storage(), []), span(tensor)
        while spans and (place := self._find(spans, start, end)) is not None:
            other = spans.pop(place)
            start, end = min(start, other[0]), max(end, other[1])
        bisect.insort(spans, (start, end, reason))

    def reason(self, tensor: torch.Tensor) -> str | None:
        spans = self._spans.get(tensor.untyped_storage(), [])
        place = self._find(spans, *span(tensor))
        return None if place is None else spans[place][2]

    @staticmethod
    def _find(spans: list[tuple[int, int, str]], start: int, end: int) -> int | None:
        place = bisect.bisect_left(spans, (end,)) - 1
        return place if place >= 0 and spans[place][1] > start else None


class WriteBack:
    """For one call. Creating it refuses a batch on which the compiled loss would compute something else."""

    def __init__(
        self, objective: Objective, device: torch.device, batch: object, variant: Variant, kind: str, entries: Entries
    ) -> None:
        layout = self._layout = objective.layout
        self._objective, self._device = objective, device
        self._tensors, extent = layout.flatten(batch)
        graphs = [entries[own.of(kind)].graph.written_inputs for own in variant.with_last()]
        self._by_part = [graphs[0]] * (1 if layout.is_unsplit else variant.micro_batches) + graphs[1:]
        # By position, why a write cannot be made in the caller's tensor.
        self._lost: dict[int, str] = {}
        self._repeats = False
        for writes in filter(None, graphs):
            for position in writes.written:
                tensor = self._tensors[position]
                if not tensor.dim() and len(self._by_part) > 1:
                    self._refuse(position, "and the later micro-batches would not see that")
                # PyTorch's loop, too, would have handed the loss a copy on the model's device.
                if tensor.device.type != device.type or not tensor.numel():
                    continue
                self._check_layout(position, writes)
                if position not in writes.repeatable:
                    self._lost[position] = "with values from outside the batch or from random draws"
                elif extent.shapes != variant.extent.shapes:
                    self._lost[position] = "after padding it to a bucket"
                elif layout.is_unsplit and layout.ranks > 1:
                    self._lost[position] = "after joining the ranks' batches"
                elif tensor.device != device:
                    self._lost[position] = f"after moving it to {device}"
                else:
                    self._repeats = True

    def _refuse(self, position: int, problem: str) -> NoReturn:
        raise InputError(f"the loss writes into {self._layout.names[position]}, {problem}. clone() it in loss_fn first")

    def _check_layout(self, position: int, writes: WrittenInputs) -> None:
        tensor, name = self._tensors[position], self._layout.names[position]
        if any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)):
            self._refuse(position, "whose elements share memory")
        if position in writes.reshaped and not tensor.is_contiguous():
            self._refuse(position, "which is not contiguous, after a reshape that may or may not copy it")
        by_name = dict(zip(self._layout.names, self._tensors, strict=True))
        for first, second in overlapping(by_name):
            if name in (first, second) and _share_bytes(by_name[first], by_name[second]):
                self._refuse(position, f"which shares memory with {second if first == name else first}")

    def check(self, outdated: Outdated) -> None:
        """Before a call that will `finish`."""
        for name, tensor in zip(self._layout.names, self._tensors, strict=True):
            if tensor.numel() and (reason := outdated.reason(tensor)):
                raise InputError(
                    f"{name} lies in memory that an earlier call was given. {reason}, which cannot reach your tensor, "
                    "so PyTorch would now read other values. clone() it in loss_fn first, or pass new tensors"
                )
        for position, reason in self._lost.items():
            storage = self._tensors[position].untyped_storage()
            # Another tensor could be made on the same memory, unnoticed.
            if not storage.resizable() and not storage.is_shared():
                self._refuse(position, f"{reason}, which cannot reach memory that NumPy or a file owns")

    def finish(self, outdated: Outdated, numbers: torch.Tensor) -> None:
        """Once the runtime has taken the batch."""
        for position, reason in self._lost.items():
            outdated.add(self._tensors[position], f"The loss wrote into {self._layout.names[position]} {reason}")
        if self._repeats:
            with torch.inference_mode(), self._objective.autocast():
                tensors = [transfer.move(tensor, self._device) for tensor in self._tensors]
                parts = self._layout.split(tensors) if len(self._by_part) > 1 else [tensors]
                for writes, part in zip(self._by_part, parts, strict=True):
                    if writes:
                        writes.repeat(part, numbers)
