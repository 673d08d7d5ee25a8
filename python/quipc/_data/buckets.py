"""Chooses the shapes to compile, given the length that each step needs."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
Costs = NDArray[np.float64]

_ROUNDS = 3


class Shape(NamedTuple):
    """Of one rank's batch."""

    rows: int
    length: int


def _best_lengths(needs: Indices, rows: int, otherwise: Costs, price: float) -> list[int]:
    """Those that minimize their `price` and the steps' costs. A step that none serves better costs `otherwise`."""
    order = np.argsort(needs, kind="stable")
    needs, otherwise = needs[order], otherwise[order]
    lengths, starts = np.unique(needs, return_index=True)
    ends = [*starts[1:], len(needs)]
    # By how many of the lengths lie behind: the least cost of the steps that they hold, with the last of them chosen.
    totals, chosen = np.zeros(len(lengths) + 1), [list[int]()]
    for index, length in enumerate(lengths):
        summed = np.concatenate([[0], np.cumsum(np.minimum(otherwise[: ends[index]], rows * length))])
        options = totals[: index + 1] + summed[-1] - summed[starts[: index + 1]] + price
        totals[index + 1] = options.min()
        chosen.append([*chosen[options.argmin()], int(length)])
    rest = np.append(np.cumsum(otherwise[::-1])[::-1][starts], 0)
    return chosen[int((totals + rest).argmin())]


def choose_shapes(
    needs: dict[int, Indices], largest: Shape, price: float, idle_rows: int = 0
) -> tuple[list[Shape], float]:
    """The shapes from the cheapest up, and the cost in tokens of all steps and of all shapes but the `largest`.

    `needs` has each step's length for each number of rows, and `price` is what a shape costs. A step also pays for
    `idle_rows`. The result is optimal for one number of rows, and otherwise for each given the others'.
    """
    chosen: dict[int, list[int]] = {rows: [] for rows in needs}

    def cost(shape: Shape) -> int:
        return (shape.rows + idle_rows) * shape.length

    def shapes() -> list[Shape]:
        return [Shape(rows, length) for rows, lengths in chosen.items() for length in lengths]

    def step_costs() -> Costs:
        costs = np.full(len(needs[largest.rows]), float(cost(largest)))
        for shape in shapes():
            costs = np.where(needs[shape.rows] <= shape.length, np.minimum(costs, cost(shape)), costs)
        return costs

    for rows in sorted(needs) * (_ROUNDS if len(needs) > 1 else 1):
        chosen[rows] = []
        fits = needs[rows] <= largest.length
        if fits.any():
            chosen[rows] = _best_lengths(needs[rows][fits], rows + idle_rows, step_costs()[fits], price)
    return sorted({*shapes(), largest}, key=cost), float(step_costs().sum() + price * len(shapes()))
