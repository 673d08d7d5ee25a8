"""Decides whether a compiled loss and its gradients match eager PyTorch's.

docs/verification.md gives the reason for each rule.
"""

import dataclasses
import functools
import math
import statistics
from collections.abc import Callable

import torch

from quipc._report import Comparison
from quipc._verifying.reference import Outcome, Reference
from quipc._verifying.routing import Routing, Tie, rounding_explains

_FP32_TOLERANCE = 1e-4
_ERROR_FACTOR = 2
# The largest relative error of rounding once.
_ROUNDINGS = {torch.bfloat16: (2.0**-8, "bf16"), torch.float16: (2.0**-11, "fp16"), torch.float32: (2.0**-24, "fp32")}
# With fewer elements than this, PyTorch's error on a tensor can be small by luck.
_SMALL_TENSOR = 64
# Relative to the whole gradient: far above f64's noise and far below fp32's.
_ZERO_IN_F64 = 1e-12
# Beyond this PyTorch's fp32 rounding is no explanation, so an f64 run is not worth its time and memory.
_LARGEST_FP32_NOISE = 1e-2
# Where a few channels dominate a gradient, PyTorch's 16-bit error on it varies several times over by chance.
_FEWEST_SAMPLES, _MOST_SAMPLES = 4, 32
# After the fewest samples, a miss by more than this factor is no such chance.
_LARGEST_CHANCE_MISS = 8
# Two scores this close may change places: in roundings of 16 bits, and in fp32 relative to the largest.
_TIED_ROUNDINGS, _TIED_IN_FP32 = 8, 1e-5
_MOST_TRIED_FLIPS = 32
# FP8 rounds every operand to 4 bits, and a loss averages those errors.
_FP8_LOSS_TOLERANCE = 2.0**-6
# FP8's noise can be large, but little of it points along the gradient. A scale that is off by 2 gives at least 1/2,
# and a lost gradient 1.
_FP8_BIAS, _LARGEST_FP8_BIAS = 1 / 4, 3 / 4
_COMPARED_AT_ONCE = 1 << 20
_AGAINST_F64 = "the fp32 limit, against PyTorch in f64"
_ALONG = "the FP8 limit along PyTorch's gradient"
_REROUTED = ", with tied routes decided as the step did"


def _pieces(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Small enough that their temporaries stay in the cache. A layer's experts have gigabytes of gradients."""
    return torch.split(tensor.flatten(), _COMPARED_AT_ONCE)


def _norm(tensor: torch.Tensor) -> float:
    return math.hypot(*(float(torch.linalg.vector_norm(piece, dtype=torch.float64)) for piece in _pieces(tensor)))


def _distance(tensor: torch.Tensor | None, expected: torch.Tensor | None) -> float:
    """An absent gradient is zero."""
    if tensor is None or expected is None:
        return sum(_norm(present) for present in (tensor, expected) if present is not None)
    pairs = zip(_pieces(tensor), _pieces(expected), strict=True)
    return math.hypot(*(_norm(ours.cpu() - theirs) for ours, theirs in pairs))


def _ratio(error: float, size: float) -> float:
    """NaN when the reference is not finite, as nothing can be said to match it."""
    if not math.isfinite(size) or math.isnan(error):
        return math.nan
    return error / size if size else (math.inf if error else 0.0)


def _judge(
    name: str, error: float, own_error: float | None, floor: tuple[float, str] | None, width: str = "16-bit"
) -> Comparison:
    rules = [(_FP32_TOLERANCE, "the fp32 limit")]
    # An infinite error of PyTorch's own would accept anything.
    if own_error is not None and math.isfinite(own_error):
        rules.append((_ERROR_FACTOR * own_error, f"twice PyTorch's own {width} error"))
    if floor is not None:
        rules.append(floor)
    return Comparison(name, error, *max(rules))


class _Examiner:
    """Holds the reference's runs, and has a method for each rule."""

    def __init__(
        self,
        gradients: dict[str, torch.Tensor],
        routes: list[torch.Tensor],
        reference: Reference,
        narrow: frozenset[torch.dtype],
    ):
        self._gradients, self._routes, self._reference = gradients, routes, reference
        self._is_narrow, self._is_fp8 = bool(narrow), bool(reference.fp8_shapes)
        self._width = "FP8" if self._is_fp8 else "16-bit"
        self._rounding, self._rounded_type = max(_ROUNDINGS[dtype] for dtype in narrow or [torch.float32])
        self._wide = torch.float32 if narrow else None
        self._closeness = _TIED_ROUNDINGS * self._rounding if narrow else _TIED_IN_FP32
        self._flips: frozenset[Tie] = frozenset()
        self.is_rerouted = False
        own = self._run_both()
        self._tensors = reference.objective.tensors
        names = [name for name in self._tensors.parameters if name in gradients or name in self._expected.gradients]
        self.sizes = {name: _distance(None, self._expected.gradients.get(name)) for name in names}
        self._total = math.hypot(*self.sizes.values())
        self._own_loss_error, self._own_errors = None, {}
        if own:
            self._own_loss_error = self._loss_error(own.loss)
            self._own_errors = {name: self._error(own.gradients, name) for name in names}
        self._own_biases = {name: self._bias(own.gradients, name) for name in names} if own and self._is_fp8 else {}

    def _run_both(self) -> Outcome | None:
        """Sets what is expected, and gives PyTorch's 16-bit run. Both take the step's routes, if those are sound."""
        self._expected, exact = self._run_with(self._flips, self._wide)
        own, rounded = self._run_narrow() if self._is_narrow else (None, exact)
        followed = [ranking for ranking in exact.rankings if ranking.is_followed]
        if self._routes and not (
            len(followed) == sum(ranking.is_followed for ranking in rounded.rankings)
            and rounding_explains(exact.rankings, rounded.rankings, self._closeness)
        ):
            self._routes, own = [], None
            return self._run_both()
        self._gaps = exact.gaps
        self.is_rerouted = any((ranking.margins() < 0).any() for ranking in followed)
        return own

    def _run_with(self, flips: frozenset[Tie], wide: torch.dtype | None, sample: int = 0) -> tuple[Outcome, Routing]:
        with Routing(self._routes, flips, self._closeness) as routing:
            return self._reference.run(wide, sample), routing

    def _run_narrow(self, sample: int = 0) -> tuple[Outcome, Routing]:
        with Routing(self._routes) as routing:
            return self._reference.run(None, sample), routing

    def _loss_error(self, loss: float) -> float:
        return _ratio(abs(loss - self._expected.loss), abs(self._expected.loss))

    def _error(self, gradients: dict[str, torch.Tensor], name: str) -> float:
        return _ratio(_distance(gradients.get(name), self._expected.gradients.get(name)), self.sizes[name])

    def _bias(self, gradients: dict[str, torch.Tensor], name: str) -> float:
        """The part of the relative error that lies along the expected gradient, by the law of cosines."""
        length = _ratio(_distance(gradients.get(name), None), self.sizes[name])
        return abs(length**2 - self._error(gradients, name) ** 2 - 1) / 2

    @functools.cached_property
    def _gradients_in_f64(self) -> dict[str, torch.Tensor]:
        return self._run_with(self._flips, torch.float64)[0].gradients

    @functools.cached_property
    def _floor_of_small_tensors(self) -> tuple[float, str]:
        typical = statistics.median_low([error for error in self._own_errors.values() if math.isfinite(error)] or [0.0])
        return _ERROR_FACTOR * typical, f"twice PyTorch's median {self._width} error, as the tensor is small"

    def judge_loss(self, loss: float) -> Comparison:
        floor = (self._rounding, f"one {self._rounded_type} rounding") if self._is_narrow else None
        if self._is_fp8:
            floor = _FP8_LOSS_TOLERANCE, "the FP8 limit"
        return _judge("the loss", self._loss_error(loss), self._own_loss_error, floor, self._width)

    def judge_gradient(self, name: str) -> Comparison:
        is_small = self._is_narrow and self._tensors.by_name[name].numel() < _SMALL_TENSOR
        floor = self._floor_of_small_tensors if is_small else None
        comparison = _judge(name, self._error(self._gradients, name), self._own_errors.get(name), floor, self._width)
        if not self._is_narrow and _FP32_TOLERANCE < comparison.error <= _LARGEST_FP32_NOISE:
            comparison = self._judge_against_f64(name)
        elif not comparison.passed and not self._is_narrow and self._may_be_noise(name):
            # PyTorch's own error is then no yardstick, as twice that could hide a fault.
            closer = dataclasses.replace(self._judge_against_f64(name), tolerance=_FP32_TOLERANCE, rule=_AGAINST_F64)
            comparison = closer if closer.passed else comparison
        if not comparison.passed and self._is_mathematically_zero(name):
            comparison = self._judge_as_zero(name)
        return comparison

    def _judge_against_f64(self, name: str) -> Comparison:
        exact = self._gradients_in_f64.get(name)
        error, own_error = (
            _ratio(_distance(side.get(name), exact), _distance(None, exact))
            for side in (self._gradients, self._expected.gradients)
        )
        judged = _judge(name, error, own_error, None, "fp32")
        return dataclasses.replace(judged, rule=f"{judged.rule}, against PyTorch in f64")

    def _may_be_noise(self, name: str) -> bool:
        return self.sizes[name] <= _FP32_TOLERANCE * self._total

    def _is_mathematically_zero(self, name: str) -> bool:
        return (
            self._may_be_noise(name) and _distance(None, self._gradients_in_f64.get(name)) <= _ZERO_IN_F64 * self._total
        )

    def _judge_as_zero(self, name: str) -> Comparison:
        error = _ratio(_distance(self._gradients.get(name), None), self._total)
        tolerance = max(self._rounding, _ERROR_FACTOR * _ratio(self.sizes[name], self._total))
        return Comparison(name, error, tolerance, "mathematically zero, so measured against the whole gradient")

    def excuse_chance_misses(self, comparisons: dict[str, Comparison]) -> None:
        """Repeats PyTorch's 16-bit run while a gradient misses, and counts its largest error on that gradient."""
        self._excuse(comparisons, self._run_narrow, f"PyTorch's own {self._width} error")

    def excuse_cancellation(self, comparisons: dict[str, Comparison]) -> None:
        """Where a gradient's terms cancel, its error is that of a few roundings, in which PyTorch may be lucky.

        Its repeats share that luck, as a nudge in the forward pass seldom changes how the first gradients round.
        """
        draw = functools.partial(self._run_with, self._flips, self._wide)
        self._excuse(comparisons, draw, "the error of rounding each product's gradient")

    def _excuse(
        self, comparisons: dict[str, Comparison], draw: Callable[[int], tuple[Outcome, Routing]], source: str
    ) -> None:
        for sample in range(1, _MOST_SAMPLES):
            misses = [comparison for comparison in comparisons.values() if not comparison.passed]
            may_be_chance = all(miss.error <= _LARGEST_CHANCE_MISS * miss.tolerance for miss in misses)
            if not misses or (sample >= _FEWEST_SAMPLES and not may_be_chance):
                return
            drawn = draw(sample)[0].gradients
            for miss in misses:
                tolerance = _ERROR_FACTOR * self._error(drawn, miss.name)
                if miss.tolerance < tolerance < math.inf:
                    rule = f"twice {source}, the largest of {sample + 1} runs"
                    comparisons[miss.name] = Comparison(miss.name, miss.error, tolerance, rule)

    def reject_biases(self, comparisons: dict[str, Comparison]) -> None:
        """Twice FP8's noise could hide a wrong scale, or even a lost gradient."""
        misses = {
            name: Comparison(name, self._bias(self._gradients, name), _FP8_BIAS, _ALONG)
            for name in self._own_biases
            if comparisons[name].passed and self.sizes[name] and self._tensors.by_name[name].numel() >= _SMALL_TENSOR
        }
        own = self._own_biases
        for sample in range(1, _MOST_SAMPLES + 1):
            for name, miss in list(misses.items()):
                tolerance = max(miss.tolerance, min(_FP8_BIAS + own[name], _LARGEST_FP8_BIAS))
                misses[name] = dataclasses.replace(miss, tolerance=tolerance)
                if misses[name].passed or self._is_mathematically_zero(name):
                    del misses[name]
            may_be_chance = all(miss.error <= _LARGEST_FP8_BIAS for miss in misses.values())
            if not misses or not may_be_chance or sample == _MOST_SAMPLES:
                break
            drawn = self._run_narrow(sample)[0].gradients
            own = {name: self._bias(drawn, name) for name in misses}
        comparisons.update(misses)

    def _distance_to(self, outcome: Outcome) -> float:
        pairs = ((self._gradients.get(name), outcome.gradients.get(name), size) for name, size in self.sizes.items())
        return math.hypot(
            *(_distance(ours, theirs) / size for ours, theirs, size in pairs if size > _FP32_TOLERANCE * self._total)
        )

    def follow_flipped_routes(self, comparisons: dict[str, Comparison]) -> None:
        """While a gradient misses, breaks the closest ties the other way if that fits better. No tolerance grows."""
        tried: set[Tie] = set()
        while not all(comparison.passed for comparison in comparisons.values()):
            if not (left := self._gaps.keys() - tried) or len(tried) == _MOST_TRIED_FLIPS:
                return
            tried.add(tie := min(left, key=lambda tie: (self._gaps[tie], tie)))
            outcome, routing = self._run_with(self._flips | {tie}, self._wide)
            if not self._distance_to(outcome) < self._distance_to(self._expected):
                continue
            self._expected, self._gaps, self._flips = outcome, routing.gaps, self._flips | {tie}
            self.is_rerouted = True
            vars(self).pop("_gradients_in_f64", None)
            for name, before in comparisons.items():
                judged = self.judge_gradient(name)
                if not judged.passed and before.tolerance > judged.tolerance:
                    judged = dataclasses.replace(before, error=judged.error)
                comparisons[name] = judged


def compare(
    loss: float,
    gradients: dict[str, torch.Tensor],
    routes: list[torch.Tensor],
    reference: Reference,
    narrow: frozenset[torch.dtype],
) -> tuple[Comparison, dict[str, Comparison]]:
    """`narrow` are the 16-bit types that the step computes in. With any, PyTorch's error sets the tolerance."""
    examiner = _Examiner(gradients, routes, reference, narrow)
    comparisons = {name: examiner.judge_gradient(name) for name in examiner.sizes}
    if narrow:
        examiner.excuse_chance_misses(comparisons)
    examiner.follow_flipped_routes(comparisons)
    if narrow:
        examiner.excuse_cancellation(comparisons)
    examiner.reject_biases(comparisons)
    if examiner.is_rerouted:
        comparisons = {name: dataclasses.replace(one, rule=one.rule + _REROUTED) for name, one in comparisons.items()}
    return examiner.judge_loss(loss), comparisons
