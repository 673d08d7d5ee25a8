"""Which buckets compile along with a new one."""

import types

import pytest
import torch

from quipc._tracing.batch import BatchLayout
from quipc._tracing.lengths import OnDemand, SureToVary
from quipc._training import guesses

BUCKETS = [16, 32, 48, 64, 96, 128, 192, 256, 384]


def guess(buckets, seen, *, rows=4, spare_bytes=10_000, recomputed_ops=0):
    """The last length is the new one."""
    batches = [{"ids": torch.ones(rows, length), "weights": torch.ones(rows, 3)} for length in seen]
    layout = BatchLayout(batches[0], 1, buckets, "mean", 1)
    *known, new = (layout.flatten(batch)[1] for batch in batches)
    sizes = {"memory_budget": 1000 + spare_bytes, "total_bytes": 1000, "arena_bytes": 100}
    plan = types.SimpleNamespace(devices=[types.SimpleNamespace(recomputed_ops=recomputed_ops, **sizes)])
    extents = guesses.guess_extents(layout, new, known, plan)
    assert all(extent.shapes[1] == (1, 3) for extent in extents)
    return sorted(extent.shapes[0][1] for extent in extents)


@pytest.fixture(autouse=True)
def _cores(monkeypatch):
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(16))


def test_joined_rows_get_the_buckets_around_their_first_two_and_later_only_the_gaps():
    assert guess(SureToVary(BUCKETS), [64, 96]) == [32, 48, 128, 192]
    assert guess(SureToVary(BUCKETS), [64, 96], rows=64) == []
    assert guess(SureToVary(BUCKETS), [64, 96, 256]) == [128, 192]


def test_a_longer_bucket_needs_room():
    assert guess(SureToVary(BUCKETS), [64, 96], spare_bytes=160) == [32, 48, 128]
    assert guess(SureToVary(BUCKETS), [64, 96], spare_bytes=0) == [32, 48]
    assert guess(SureToVary(BUCKETS), [64, 96], recomputed_ops=1) == [32, 48]


def test_padded_rows_get_the_gaps_and_declared_buckets_nothing():
    assert guess(OnDemand(BUCKETS), [32, 96]) == [48, 64]
    assert guess(BUCKETS, [32, 96]) == []


def test_ranks_share_the_cores(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert guess(OnDemand(BUCKETS), [16, 384]) == [64, 96]
