"""Lets the reference route a token the other way, where rounding decides between two experts."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from quipc._experts.product import product_dtype


class Tie(NamedTuple):
    """A row of the run's `call`th `topk`, whose last pick hardly beats the next."""

    call: int
    row: int


def _multiply_groups(rows: torch.Tensor, matrices: torch.Tensor, offs: torch.Tensor, **_: Any) -> torch.Tensor:
    """PyTorch's own has no f64. The rows after the last group get zeros."""
    *groups, rest = rows.tensor_split(offs.tolist())
    return torch.cat([*map(torch.matmul, groups, matrices), rest.new_zeros(len(rest), matrices.shape[-1])])


class Routing(TorchFunctionMode):
    """Gives each of `flips` the next pick instead, and notes the rows that come within `closeness` of a tie."""

    def __init__(self, flips: frozenset[Tie] = frozenset(), closeness: float = 0.0) -> None:
        super().__init__()
        self._flips, self._closeness, self._calls = flips, closeness, 0
        # Relative to each row's largest score.
        self.gaps: dict[Tie, float] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if "grouped_mm" in name and args[1].dtype == torch.float64:
            return _multiply_groups(*args, **kwargs or {})
        if "grouped_mm" in name and (dtype := product_dtype(args[1])) != args[1].dtype:
            # Autocast overlooks this product, which the step rounds like any other.
            rounded = [operand.to(dtype).to(operand.dtype) for operand in args[:2]]
            return func(*rounded, *args[2:], **kwargs or {}).to(dtype).to(args[1].dtype)
        result = func(*args, **kwargs or {})
        return self._pick(result, *args, **kwargs or {}) if name == "topk" and self._closeness else result

    def _pick(
        self, picked: Any, input: torch.Tensor, k: int, dim: int = -1, largest: bool = True, *_: Any, **__: Any
    ) -> Any:
        call, self._calls = self._calls, self._calls + 1
        if not largest or not input.is_floating_point() or not input.dim() or not 0 < k < input.shape[dim]:
            return picked
        scores = input.detach().movedim(dim, -1).reshape(-1, input.shape[dim])
        indices = picked.indices.movedim(dim, -1).reshape(-1, k).clone()
        last, following = scores.gather(1, indices).min(1), scores.scatter(1, indices, -math.inf).max(1)
        gaps = (last.values - following.values) / scores.nan_to_num(0, 0, 0).abs().amax(1)
        close = (gaps <= self._closeness).nonzero().flatten()
        self.gaps |= {Tie(call, row): gap for row, gap in zip(close.tolist(), gaps[close].tolist(), strict=True)}
        rows = [tie.row for tie in self._flips if tie.call == call and tie in self.gaps]
        if not rows:
            return picked
        indices[rows, last.indices[rows]] = following.indices[rows]
        indices = indices.view(picked.indices.movedim(dim, -1).shape).movedim(-1, dim)
        return type(picked)((input.gather(dim, indices), indices))
