"""Decides whether a compiled loss and its gradients match eager PyTorch's.

docs/python.md gives the reason for each rule.
"""

import functools
import math
import statistics

import torch

from quipc._reference import Outcome, Reference
from quipc._report import Comparison

_FP32_TOLERANCE = 1e-4
_ERROR_FACTOR = 2
# The largest relative error of rounding once to bf16, and to fp32.
_BF16_ROUNDING = 2.0**-8
_FP32_ROUNDING = 2.0**-24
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


def _norm(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=torch.float64))


def _distance(tensor: torch.Tensor | None, expected: torch.Tensor | None) -> float:
    """An absent gradient is zero."""
    if tensor is None or expected is None:
        return sum(_norm(present) for present in (tensor, expected) if present is not None)
    return _norm(tensor.cpu() - expected)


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


def compare(
    loss: float, gradients: dict[str, torch.Tensor], reference: Reference, is_narrow: bool
) -> tuple[Comparison, dict[str, Comparison]]:
    """`is_narrow` says that the step computes in 16 bits, so that PyTorch's error sets the tolerance."""
    expected = reference.run(torch.float32 if is_narrow else None)
    names = [name for name in reference.objective.tensors.parameters if name in gradients or name in expected.gradients]
    sizes = {name: _distance(None, expected.gradients.get(name)) for name in names}
    total = math.hypot(*sizes.values())

    def distances(actual: dict[str, torch.Tensor]) -> dict[str, float]:
        return {name: _distance(actual.get(name), expected.gradients.get(name)) for name in names}

    def loss_error(actual: float) -> float:
        return _ratio(abs(actual - expected.loss), abs(expected.loss))

    own_loss_error, own_errors, loss_floor, small_floor = None, {}, None, None
    if is_narrow:
        own: Outcome = reference.run(None)
        own_loss_error = loss_error(own.loss)
        own_errors = {name: _ratio(distance, sizes[name]) for name, distance in distances(own.gradients).items()}
        del own
        loss_floor = (_BF16_ROUNDING, "one bf16 rounding")
        typical = statistics.median_low([error for error in own_errors.values() if math.isfinite(error)] or [0.0])
        small_floor = (_ERROR_FACTOR * typical, "twice PyTorch's median 16-bit error, as the tensor is small")

    @functools.cache
    def gradients_in_f64() -> dict[str, torch.Tensor]:
        return reference.run(torch.float64).gradients

    comparisons = {}
    for name, distance in distances(gradients).items():
        is_small = reference.objective.tensors.by_name[name].numel() < _SMALL_TENSOR
        comparison = _judge(
            name, _ratio(distance, sizes[name]), own_errors.get(name), small_floor if is_small else None
        )
        if not is_narrow and _FP32_TOLERANCE < comparison.error <= _LARGEST_FP32_NOISE:
            exact = gradients_in_f64().get(name)
            error, own_error = (
                _ratio(_distance(side.get(name), exact), _distance(None, exact))
                for side in (gradients, expected.gradients)
            )
            judged = _judge(name, error, own_error, None, "fp32")
            comparison = Comparison(name, error, judged.tolerance, f"{judged.rule}, against PyTorch in f64")
        may_be_noise = not comparison.passed and sizes[name] <= _FP32_TOLERANCE * total
        if may_be_noise and _distance(None, gradients_in_f64().get(name)) <= _ZERO_IN_F64 * total:
            rounding = _BF16_ROUNDING if is_narrow else _FP32_ROUNDING
            tolerance = max(rounding, _ERROR_FACTOR * _ratio(sizes[name], total))
            rule = "mathematically zero, so measured against the whole gradient"
            comparison = Comparison(name, _ratio(_distance(gradients.get(name), None), total), tolerance, rule)
        comparisons[name] = comparison

    for sample in range(1, _MOST_SAMPLES if is_narrow else 0):
        misses = [comparison for comparison in comparisons.values() if not comparison.passed]
        may_be_chance = all(miss.error <= _LARGEST_CHANCE_MISS * miss.tolerance for miss in misses)
        if not misses or (sample >= _FEWEST_SAMPLES and not may_be_chance):
            break
        drawn = reference.run(None, sample).gradients
        for name in (miss.name for miss in misses):
            tolerance = _ERROR_FACTOR * _ratio(_distance(drawn.get(name), expected.gradients.get(name)), sizes[name])
            if comparisons[name].tolerance < tolerance < math.inf:
                rule = f"twice PyTorch's own 16-bit error, the largest of {sample + 1} runs"
                comparisons[name] = Comparison(name, comparisons[name].error, tolerance, rule)
    return _judge("the loss", loss_error(loss), own_loss_error, loss_floor), comparisons
