"""Lets the reference route a token the other way, where rounding decides between two experts."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from quipc._experts.product import product_dtype

# A route may miss by this many times the largest error that PyTorch's rounding makes in a typical row's scores.
_ERROR_FACTOR = 8


class Ranking(NamedTuple):
    """One `topk`, as matrices."""

    scores: torch.Tensor
    picks: torch.Tensor
    # Whether the picks are the step's.
    is_followed: bool

    def margins(self) -> torch.Tensor:
        """By how much each row's last pick beats the best of the others, relative to its largest score."""
        last, following = self.scores.gather(1, self.picks), self.scores.scatter(1, self.picks, -math.inf)
        return (last.amin(1) - following.amax(1)) / self._scales()

    def typical_error(self, rounded: "Ranking") -> float:
        errors = (rounded.scores - self.scores).nan_to_num(0, 0, 0).abs().amax(1)
        return float((errors / self._scales()).median())

    def _scales(self) -> torch.Tensor:
        return self.scores.nan_to_num(0, 0, 0).abs().amax(1).clamp(min=torch.finfo(self.scores.dtype).tiny)


def rounding_explains(exact: list[Ranking], rounded: list[Ranking], closeness: float) -> bool:
    """Whether the step left the `exact` run's own choice only at near ties."""
    if [ranking.scores.shape for ranking in exact] != [ranking.scores.shape for ranking in rounded]:
        return False
    tied_before = torch.empty(0, dtype=torch.bool)
    for ranking, other in zip(exact, rounded, strict=True):
        margins, limit = ranking.margins(), max(closeness, _ERROR_FACTOR * ranking.typical_error(other))
        if not ranking.is_followed:
            # A router may first choose among groups of experts.
            tied_before = margins <= limit
            continue
        explained = margins >= -limit
        if not (explained | tied_before if tied_before.shape == explained.shape else explained).all():
            return False
        tied_before = tied_before[:0]
    return True


class Tie(NamedTuple):
    """A row of the run's `call`th `topk`, whose last pick hardly beats the next."""

    call: int
    row: int


def _multiply_groups(rows: torch.Tensor, matrices: torch.Tensor, offs: torch.Tensor, **_: Any) -> torch.Tensor:
    """PyTorch's own has no f64. The rows after the last group get zeros."""
    *groups, rest = rows.tensor_split(offs.tolist())
    return torch.cat([*map(torch.matmul, groups, matrices), rest.new_zeros(len(rest), matrices.shape[-1])])


class Routing(TorchFunctionMode):
    """Follows the step's `routes`. In any other `topk`, it gives each of `flips` the next pick instead.

    It notes the rows of those that come within `closeness` of a tie.
    """

    def __init__(
        self, routes: Sequence[torch.Tensor] = (), flips: frozenset[Tie] = frozenset(), closeness: float = 0.0
    ) -> None:
        super().__init__()
        self._routes, self._flips, self._closeness = list(routes), flips, closeness
        self._calls = 0
        # Up to the last that has a route.
        self.rankings: list[Ranking] = []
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
        return self._pick(result, *args, **kwargs or {}) if name == "topk" else result

    def _pick(
        self, picked: Any, input: torch.Tensor, k: int, dim: int = -1, largest: bool = True, *_: Any, **__: Any
    ) -> Any:
        if not largest or not input.is_floating_point() or not input.dim() or not 0 < k < input.shape[dim]:
            return picked
        scores = input.detach().movedim(dim, -1).reshape(-1, input.shape[dim])
        own = picked.indices.movedim(dim, -1).reshape(-1, k)
        self._calls += 1
        is_noted, route = bool(self._routes), self._take_route(own, scores.shape[1])
        picks = self._flip(scores, own) if route is None else route
        if is_noted:
            wide = scores.to("cpu", torch.promote_types(scores.dtype, torch.float32), copy=True)
            self.rankings.append(Ranking(wide, picks.cpu(), route is not None))
        if picks is own:
            return picked
        indices = picks.view(picked.indices.movedim(dim, -1).shape).movedim(-1, dim)
        return type(picked)((input.gather(dim, indices), indices))

    def _take_route(self, own: torch.Tensor, experts: int) -> torch.Tensor | None:
        """The next route, if it is this `topk`'s: it has most of the same picks."""
        if not self._routes or self._routes[0].shape != own.shape:
            return None
        route = self._routes[0].to(own.device, copy=True)
        agrees = (route.sort().values == own.sort().values).all(1)
        shared = (route[:, :, None] == own[:, None]).sum()
        if route.max() >= experts or 4 * shared <= 3 * own.numel():
            return None
        del self._routes[0]
        return torch.where(agrees[:, None], own, route)

    def _flip(self, scores: torch.Tensor, own: torch.Tensor) -> torch.Tensor:
        if not self._closeness:
            return own
        call, gaps = self._calls, Ranking(scores, own, False).margins()
        close = (gaps <= self._closeness).nonzero().flatten()
        self.gaps |= {Tie(call, row): gap for row, gap in zip(close.tolist(), gaps[close].tolist(), strict=True)}
        rows = [tie.row for tie in self._flips if tie.call == call and tie in self.gaps]
        if not rows:
            return own
        picks = own.clone()
        picks[rows, scores.gather(1, own).argmin(1)[rows]] = scores.scatter(1, own, -math.inf).argmax(1)[rows]
        return picks
