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
# Far above fp32's noise, and far below what a batch that is half padding changes if the padding counts.
_LOSS_TOLERANCE, _GRADIENT_TOLERANCE = 1e-4, 1e-3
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
                dataclasses.replace(reference, parts=[inputs], loss_scale=1.0, select=_sample).run(torch.float32)
                for inputs in (crop, self.pad(crop, bucket))
            )
            if any(math.isfinite(loss) and loss for loss in (plain.loss, padded.loss)):
                if difference := _find_difference(plain, padded):
                    raise InputError(self._explain(difference))
                return True
        return False

    def _explain(self, difference: str) -> str:
        inputs = zip(self.layout.names, self.fills, self.layout.has_length, strict=True)
        fills = ", ".join(f"{name} with {fill}" for name, fill, has_length in inputs if has_length)
        return (
            f"the batch is shorter than its bucket, and padding it ({fills}) would change {difference}. Pass a mask "
            f"that hides the padding, or pad to one of the lengths {list(self.layout.buckets)} yourself"
        )


def _sample(gradient: torch.Tensor) -> torch.Tensor:
    """Its norm, and a few of its elements."""
    stride = gradient.numel() // _SAMPLED_ELEMENTS | 1
    return torch.cat([gradient.norm().view(1), gradient.flatten()[::stride]])


def _find_difference(plain: Outcome, padded: Outcome) -> str | None:
    scalars = {"the loss": (plain.loss, padded.loss)}
    scalars |= {f"the metric {name}": (value, padded.metrics[name]) for name, value in plain.metrics.items()}
    for name, (before, after) in scalars.items():
        if not math.isclose(before, after, rel_tol=_LOSS_TOLERANCE) and not (math.isnan(before) and math.isnan(after)):
            return f"{name} (from {before:.6g} to {after:.6g} on a part of the batch)"
    size = math.hypot(*(float(sample.norm()) for sample in plain.gradients.values()))
    distances = {name: float((padded.gradients[name] - sample).norm()) for name, sample in plain.gradients.items()}
    if math.hypot(*distances.values()) <= _GRADIENT_TOLERANCE * size:
        return None
    return f"the gradient of {max(distances, key=distances.__getitem__)}"
