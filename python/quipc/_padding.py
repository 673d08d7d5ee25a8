"""Pads a batch up to its bucket, and finds out whether that is the same batch to the loss."""

import dataclasses
import math
from collections.abc import Iterator

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.nn import functional

from quipc._batch import BatchLayout
from quipc._errors import InputError
from quipc._reference import Outcome, Reference

_IGNORED_LABEL = -100
# ATen's operations that pass their first operand's elements on unchanged.
_REARRANGEMENTS = {
    *("alias", "clone", "contiguous", "detach", "to", "_to_copy", "pad", "constant_pad_nd", "roll"),
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "t", "transpose", "permute"),
    *("slice", "narrow", "select"),
}
_LOSSES_WITH_TARGETS = {"cross_entropy_loss", "nll_loss_nd", "nll_loss"}
_IGNORE_INDEX_POSITION = 4
# Relative changes. Between these two, fp32's rounding could be the cause, so a run in f64 decides.
_HARMLESS_CHANGE, _CERTAIN_CHANGE = 1e-5, 1e-2
_SAMPLED_ELEMENTS = 4096


def _operation(node: Node) -> str:
    return getattr(node.target, "__name__", "").partition(".")[0]


def _uses(node: Node) -> Iterator[tuple[Node, Node]]:
    """Each user of the node's elements, with the operand that holds them."""
    for user in node.users:
        if _operation(user) in _REARRANGEMENTS and user.args[0] is node:
            yield from _uses(user)
        else:
            yield user, node


def _find_fill(placeholder: Node, name: str) -> int:
    dtype = placeholder.meta["val"].dtype
    uses = list(_uses(placeholder))
    if dtype.is_floating_point or not dtype.is_signed or any(_operation(user) == "embedding" for user, _ in uses):
        return 0
    for user, operand in uses:
        if _operation(user) in _LOSSES_WITH_TARGETS and user.args[1] is operand:
            ignored = next(iter(user.args[_IGNORE_INDEX_POSITION:]), user.kwargs.get("ignore_index", _IGNORED_LABEL))
            return ignored if isinstance(ignored, int) else _IGNORED_LABEL
    return _IGNORED_LABEL if "labels" in name else 0


def find_fills(program: ExportedProgram, layout: BatchLayout) -> list[int]:
    """For each input: the index that its loss ignores if it holds labels, and otherwise 0."""
    placeholders = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    inputs = zip(program.graph_signature.user_inputs, layout.names, strict=True)
    return [_find_fill(placeholders[str(placeholder)], name) for placeholder, name in inputs]


@dataclasses.dataclass(frozen=True)
class Padding:
    layout: BatchLayout
    fills: list[int]

    def pad(self, tensors: list[torch.Tensor], length: int) -> list[torch.Tensor]:
        """On the right. It leaves a tensor of that length as it is."""
        return [
            functional.pad(tensor.detach(), (0, 0) * (tensor.dim() - 2) + (0, length - tensor.shape[1]), value=fill)
            if has_length and tensor.shape[1] < length
            else tensor
            for tensor, has_length, fill in zip(tensors, self.layout.has_length, self.fills, strict=True)
        ]

    def _crops(self, tensors: list[torch.Tensor], length: int) -> Iterator[list[torch.Tensor]]:
        """The start and then the end of each micro-batch, as either may have no labels."""
        for part in self.layout.split(tensors):
            for window in (slice(length), slice(-length, None)):
                pairs = zip(part, self.layout.has_length, strict=True)
                yield [tensor[:, window] if has_length else tensor for tensor, has_length in pairs]

    def check(self, reference: Reference, tensors: list[torch.Tensor], bucket: int) -> bool:
        """Raises if padding changes the loss, a metric or the gradient in eager PyTorch.

        It pads at least half of the bucket, so that a faint effect shows. False means that the batch has no loss to
        tell by.
        """
        for crop in self._crops(tensors, max(1, bucket // 2)):
            plain, padded = (
                dataclasses.replace(reference, parts=[inputs], select=_sample)
                for inputs in (crop, self.pad(crop, bucket))
            )
            before, after = plain.run(torch.float32), padded.run(torch.float32)
            if not any(math.isfinite(outcome.loss) and outcome.loss for outcome in (before, after)):
                continue
            change, what = _largest_change(before, after)
            if _HARMLESS_CHANGE < change < _CERTAIN_CHANGE:
                change, what = _largest_change(plain.run(torch.float64), padded.run(torch.float64))
            if change > _HARMLESS_CHANGE:
                raise InputError(self._explain(what))
            return True
        return False

    def _explain(self, what: str) -> str:
        inputs = zip(self.layout.names, self.fills, self.layout.has_length, strict=True)
        fills = ", ".join(f"{name} with {fill}" for name, fill, has_length in inputs if has_length)
        return (
            f"the batch is shorter than its bucket, and padding it ({fills}) would change {what}. Pass a mask "
            f"that hides the padding, or pad to one of the lengths {list(self.layout.buckets)} yourself"
        )


def _sample(gradient: torch.Tensor) -> torch.Tensor:
    """Its norm, and a few of its elements."""
    stride = gradient.numel() // _SAMPLED_ELEMENTS | 1
    return torch.cat([gradient.norm().view(1), gradient.flatten()[::stride]])


def _relative(distance: float, size: float) -> float:
    """What is not finite counts as the largest change."""
    if distance == 0:
        return 0.0
    return distance / size if size and math.isfinite(distance / size) else math.inf


def _largest_change(before: Outcome, after: Outcome) -> tuple[float, str]:
    """Also says of what: a scalar if that has certainly changed, as it is easier to check."""
    scalars = {"the loss": (before.loss, after.loss)}
    scalars |= {f"the metric {name}": (value, after.metrics[name]) for name, value in before.metrics.items()}
    changes = [
        (_relative(abs(new - old), abs(old)), f"{name} (from {old:.6g} to {new:.6g} on a part of the batch)")
        for name, (old, new) in scalars.items()
        if old != new and not (math.isnan(old) and math.isnan(new))
    ]
    if before.gradients and all(change < _CERTAIN_CHANGE for change, _ in changes):
        distances = {name: float((after.gradients[name] - old).norm()) for name, old in before.gradients.items()}
        size = math.hypot(*(float(old.norm()) for old in before.gradients.values()))
        most = max(distances, key=distances.__getitem__)
        changes.append((_relative(math.hypot(*distances.values()), size), f"the gradient of {most}"))
    return max(changes, default=(0.0, "nothing"))
