"""Sorting and indexed assignment, at lengths for which comparing all pairs would not do."""

import math

import pytest
import torch
from torch import nn

import eager


def shuffled(*shape):
    """With many ties, both zeros, both infinities and NaN."""
    special = torch.tensor([math.nan, math.inf, -math.inf, -0.0, 0.0])
    keys = torch.randn(shape).mul(30).round()
    return keys.where(torch.rand(shape) > 0.1, special[torch.randint(len(special), shape)])


def assert_same_integers(device, function, example, batch, **options):
    """Each result is the gradient of a probe."""
    expected = function(*batch)
    probes = nn.ParameterList(torch.zeros(result.shape, dtype=torch.float64) for result in expected)

    def loss_fn(probes, batch):
        return sum((probe * result).sum() for probe, result in zip(probes, function(*batch), strict=True))

    found = eager.compile_step(probes, loss_fn, example, device, **options).gradients(batch)
    eager.assert_identical(found, {str(number): result.double() for number, result in enumerate(expected)})


def test_orders_are_pytorchs_stable_ones(device):
    def orders(single, short, middle, long):
        return (
            single.argsort(stable=True),
            short.bfloat16().argsort(dim=0, stable=True),
            (short > 0).sort(stable=True, descending=True).indices,
            middle.double().argsort(stable=True, descending=True),
            (middle.nan_to_num(0, 0, 0).long() + 2**60).argsort(stable=True),
            long.argsort(stable=True),
        )

    example, batch = ([shuffled(*shape) for shape in ((3, 1), (300, 7), (5, 130), (2, 300_001))] for _ in range(2))
    assert_same_integers(device, orders, example, batch)


def test_the_largest_of_each_row_train_in_micro_batches(device):
    def loss_fn(model, x):
        return (model(x).topk(20).values * torch.arange(20, device=x.device)).mean()

    model, x = nn.Linear(4, 50), torch.randn(6, 4)
    expected = eager.gradients(eager.twin(model, device), loss_fn, x)[1]
    eager.assert_close(eager.compile_step(model, loss_fn, x, device, micro_batches=2).gradients(x), expected)


@pytest.mark.parametrize("deterministic", [False, True])
def test_the_last_of_many_assignments_wins(device, deterministic):
    def assign(long, rows):
        places = torch.arange(len(long), device=long.device)
        columns = places[:70].expand(3, 70)
        return (
            torch.full_like(long, -1).scatter(0, long, places),
            rows.new_full((50,), -1).index_put((rows[1] - 50,), columns[0]),
            rows.new_full((3, 50), -1).scatter(1, rows, columns),
            rows.new_full((50, 3), -1).index_copy(0, rows[0], columns.T),
            torch.bincount(rows.flatten(), minlength=50),
            long.float().histc(1000, 0, 256_000),
        )

    example, batch = ((torch.randint(200_000, (200_000,)), torch.randint(50, (3, 70))) for _ in range(2))
    assert_same_integers(device, assign, example, batch, deterministic=deterministic)
