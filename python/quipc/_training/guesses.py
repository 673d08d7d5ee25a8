"""Guesses which buckets later batches will need. A new one compiles all the others again, so it takes those along."""

import math

from quipc._plan import Plan
from quipc._support.cores import cores_of_rank
from quipc._tracing.batch import BatchLayout, Extent
from quipc._tracing.lengths import OnDemand, SureToVary, differing, resized

_MOST_GUESSES = 12
# The tokens of n joined rows stay within a factor of 1 + this / sqrt(n) of those of the first batches.
_SPREAD = 2.5
# For what does not grow in proportion to a length.
_ARENA_MARGIN = 1.25


def _count_spare_cores() -> int:
    """Variants compile side by side, so on these they cost far less than a compile of their own."""
    return max(cores_of_rank() - 2, 0)


def _room_to_grow(plan: Plan) -> float:
    """The factor by which the longest batch may grow before any has to save memory."""
    device = plan.devices[0]
    if device.recomputed_ops or device.memory_budget is None:
        return 1
    return (1 + (device.memory_budget - device.total_bytes) / max(device.arena_bytes, 1)) / _ARENA_MARGIN


def guess_extents(layout: BatchLayout, new: Extent, known: list[Extent], plan: Plan) -> list[Extent]:
    """The likeliest come first. `plan` is that of the `known` extents."""
    buckets, alike = layout.buckets, [extent for extent in (new, *known) if extent.rows == new.rows]
    varying = {where for other in alike for where in differing(other.shapes, new.shapes)}
    sizes = [{other.shapes[position][dim] for position, dim in varying} for other in alike]
    if not isinstance(buckets, OnDemand) or new.rows != layout.largest.rows or {*map(len, sizes)} != {1}:
        return []
    seen = [length for (length,) in sizes]
    least, most = float(min(seen)), float(max(seen))
    if isinstance(buckets, SureToVary) and len(seen) == 2:
        spread = 1 + _SPREAD / math.sqrt(new.rows)
        least, most = least / spread, max(most, min(most * spread, seen[1] * _room_to_grow(plan)))
    middle = math.sqrt(least * most)
    wanted = (bucket for bucket in buckets if least <= bucket <= most and bucket not in seen)
    likeliest = sorted(wanted, key=lambda bucket: abs(math.log(bucket / middle)))
    return [
        new._replace(shapes=resized(new.shapes, dict.fromkeys(varying, bucket)))
        for bucket in likeliest[: min(_count_spare_cores(), _MOST_GUESSES)]
    ]
