"""What TRL's fused output head computes, in the plain operations that the compiler chunks."""

from collections.abc import Callable

import torch
from torch.nn import functional


class PlainHead:
    """Takes the place of TRL's `ChunkedLogProbFunction`."""

    @staticmethod
    def apply(
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        temperature: float,
        _chunk_size: int,
        cap: float | None,
        scale: float,
        wanted: tuple[str, ...],
        support_ids: torch.Tensor | None,
        score_ids: torch.Tensor | None,
        vocabulary: int | None,
    ) -> tuple[torch.Tensor | None, ...]:
        if support_ids is not None or score_ids is not None:
            raise NotImplementedError("quipc does not compile TRL's fused head with support_ids or score_ids")
        if vocabulary is not None:
            weight, bias = weight[:vocabulary], None if bias is None else bias[:vocabulary]
        if not torch.is_autocast_enabled(hidden.device.type):
            weight, bias = weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)
        logits = functional.linear(hidden, weight, bias).float()
        logits = logits if scale == 1 else logits * scale
        logits = logits if cap is None else cap * torch.tanh(logits / cap)
        logits = logits if temperature == 1 else logits / temperature
        log_probs, fixed = logits.log_softmax(-1), logits.detach()
        optional: dict[str, Callable[[], torch.Tensor]] = {
            "entropy": lambda: -(log_probs.exp() * log_probs).sum(-1),
            "log_sum_sq_probs": lambda: (2 * log_probs.detach()).exp().sum(-1).log(),
            "mean_logits": lambda: fixed.mean(-1),
            "is_top1": lambda: fixed.argmax(-1) == targets,
        }
        chosen = -functional.cross_entropy(logits, targets, reduction="none")
        return chosen, *(compute() if name in wanted else None for name, compute in optional.items()), None
