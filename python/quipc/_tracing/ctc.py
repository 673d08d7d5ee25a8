"""Traces the CTC loss, whose own op reads its lengths on the host."""

import linecache
import math
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
from torch.nn import functional

from quipc._errors import package_of
from quipc._tracing.checks import require

Lengths = torch.Tensor | Sequence[int] | int

_STOCK_FUNCTIONS = ("ForCTC.forward", "ForCTCLoss")
# transformers only raises an error after this.
_CHECK_OF_LABELS = "labels.max() >= self.config.vocab_size:"

_LIBRARY = torch.library.Library("quipc", "FRAGMENT")
_LIBRARY.define("sum_alignments(Tensor scores, Tensor may_skip) -> Tensor")
torch.library.register_fake("quipc::sum_alignments", lambda scores, _: scores.new_empty(scores.shape), lib=_LIBRARY)


def _count(size: int, like: torch.Tensor) -> torch.Tensor:
    return torch.arange(size, device=like.device)


def _sum_alignments(scores: torch.Tensor, classes: torch.Tensor) -> torch.Tensor:
    may_skip = (_count(classes.shape[1], classes) % 2 == 1) & (classes != classes.roll(2, 1))
    sums: torch.Tensor = torch.ops.quipc.sum_alignments.default(scores, may_skip)
    return sums


def _reverse(tensor: torch.Tensor, dim: int, counts: torch.Tensor) -> torch.Tensor:
    """The first `counts` positions of each row. What follows them means nothing."""
    sources = (counts[:, None] - 1 - _count(tensor.shape[dim], tensor)).clamp(min=0)
    return tensor.gather(dim, (sources.unsqueeze(3 - dim) if tensor.dim() == 3 else sources).expand(tensor.shape))


class _Loss(torch.autograd.Function):
    """Of each row. Its target has a *place* for each label, and for a blank before, between and after them."""

    @staticmethod
    def forward(
        context: Any,
        log_probs: torch.Tensor,
        classes: torch.Tensor,
        frames: torch.Tensor,
        places: torch.Tensor,
        zero_infinity: bool,
    ) -> torch.Tensor:
        by_frame = classes[:, None].expand(-1, log_probs.shape[1], -1)
        scores = log_probs.gather(2, by_frame)
        reached = _sum_alignments(scores, classes) + scores
        own = _count(classes.shape[1], classes)
        last = reached.gather(1, (frames - 1).clamp(min=0)[:, None, None].expand(-1, 1, classes.shape[1]))[:, 0]
        is_end = (own < places[:, None]) & (own >= places[:, None] - 2)
        total = last.masked_fill(~is_end, -math.inf).logsumexp(1)
        total = torch.where(frames > 0, total, torch.zeros_like(total).masked_fill(places > 1, -math.inf))
        is_dropped = (total == -math.inf) & zero_infinity
        context.save_for_backward(log_probs, classes, frames, places, scores, reached, total, is_dropped)
        return -total.masked_fill(is_dropped, 0)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        log_probs, classes, frames, places, scores, reached, total, is_dropped = context.saved_tensors

        def reverse(table: torch.Tensor) -> torch.Tensor:
            return _reverse(_reverse(table, 1, frames), 2, places)

        remaining = reverse(_sum_alignments(reverse(scores), _reverse(classes, 1, places)))
        shares = (reached + remaining - total[:, None, None]).exp()
        shares = shares.masked_fill(_count(classes.shape[1], classes) >= places[:, None, None], 0)
        # PyTorch adds the probabilities, which the log_softmax before it takes away again.
        slopes = log_probs.exp().scatter_add(2, classes[:, None].expand(shares.shape), -shares)
        is_unused = (_count(log_probs.shape[1], frames) >= frames[:, None]) | is_dropped[:, None]
        return (slopes * gradient[:, None, None]).masked_fill(is_unused[..., None], 0), None, None, None, None


def _labels_by_row(targets: torch.Tensor, lengths: torch.Tensor, most: int) -> torch.Tensor:
    if targets.dim() == 2:
        require(lengths <= targets.shape[1], "a target length of ctc_loss is more than its targets have")
        return targets[:, :most]
    require(lengths.sum() == targets.shape[0], "the target lengths of ctc_loss do not add up to its targets")
    sources = (lengths.cumsum(0) - lengths)[:, None] + _count(min(most, targets.shape[0]), targets)
    return targets[sources.clamp(0, targets.shape[0] - 1)]


def _ctc_loss(
    log_probs: torch.Tensor,
    targets: torch.Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> torch.Tensor:
    device, is_batched = log_probs.device, log_probs.dim() == 3
    if reduction not in ("none", "mean", "sum") or not 0 <= blank < log_probs.shape[-1]:
        raise ValueError(f"ctc_loss cannot take the reduction {reduction!r} and the blank {blank}")
    frames, lengths = (
        torch.as_tensor(own, device=device).reshape(-1).long() for own in (input_lengths, target_lengths)
    )
    by_row, most = log_probs.transpose(0, 1) if is_batched else log_probs[None], log_probs.shape[0]
    if frames.shape != by_row.shape[:1] or lengths.shape != frames.shape:
        raise ValueError("ctc_loss needs an input length and a target length for each row")
    require((frames >= 0) & (frames <= most) & (lengths >= 0), "a length of ctc_loss is out of range")
    # No alignment has room for more labels than frames, so one more shows as well as all that there is none.
    labels = _labels_by_row(targets.to(device, torch.int64), lengths, most + 1)
    labels = labels.masked_fill(_count(labels.shape[1], labels) >= lengths[:, None], blank)
    classes = functional.pad(torch.stack([labels, torch.full_like(labels, blank)], 2).flatten(1), (1, 0), value=blank)
    places = 2 * lengths.clamp(0, labels.shape[1]) + 1
    wide = by_row.to(torch.promote_types(by_row.dtype, torch.float32))
    losses: torch.Tensor = _Loss.apply(wide, classes, frames.clamp(0, most), places, zero_infinity)  # type: ignore[no-untyped-call]
    if reduction == "none":
        return losses if is_batched else losses[0]
    return losses.sum() if reduction == "sum" else (losses / lengths.clamp(min=1)).mean()


class CtcLosses:
    """Also takes what the `ForCTC` models of transformers do with their labels."""

    def __init__(self, caller: Callable[[], FrameType]) -> None:
        """`caller` gives the innermost frame outside PyTorch and quipc."""
        self._caller = caller

    def takes(self, func: Callable[..., Any], args: Any, _: dict[str, Any]) -> bool:
        if func is not torch.Tensor.masked_select and func is not torch.Tensor.__bool__:
            return func is functional.ctc_loss
        frame = self._caller()
        if package_of(frame) != "transformers" or not frame.f_code.co_qualname.endswith(_STOCK_FUNCTIONS):
            return False
        if func is torch.Tensor.masked_select:
            return bool(args[0].dim() == 2 and args[0] is frame.f_locals.get("labels"))
        return linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip().endswith(_CHECK_OF_LABELS)

    @staticmethod
    def call(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if func is torch.Tensor.__bool__:
            require(~args[0], "a label is not below the vocabulary's size")
            return False
        if func is torch.Tensor.masked_select:  # the loss takes rows of labels as well as all of them joined
            return args[0].gather(1, torch.argsort((~args[1]).int(), dim=1, stable=True))
        return _ctc_loss(*args, **kwargs)
