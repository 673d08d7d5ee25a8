"""How `quipc finetune` lays out its steps' rows, and which shapes it compiles."""

import itertools
import math
import random

import numpy as np
import pytest

from quipc._data import arrangement
from quipc._data.arrangement import Arranger, Split
from quipc._data.batches import Order, Rows, split
from quipc._data.buckets import Shape, choose_shapes
from quipc._data.layouts import IGNORED


class Documents(list):
    """Stands in for a corpus. Each document repeats its own number."""

    def __init__(self, lengths):
        super().__init__(np.full((length, 2), index + 1, np.int32) for index, length in enumerate(lengths))
        self.lengths = np.array(lengths)


def chats(count, seed=0, limit=2048):
    return np.random.default_rng(seed).lognormal(5.86, 0.9, count).clip(16, limit).astype(int)


def arranger(lengths, size=8, steps=None, held_out=0, pack_to=None):
    corpus, (kept, others) = Documents(lengths), split(len(lengths), held_out, 3)
    order = Order(Rows(corpus, kept, pack_to, 3), size, 3, shuffle=True)
    validation = Rows(corpus, others, pack_to, None) if held_out else None
    return Arranger(order, steps or order.per_epoch, validation, 3, pack_to or 2048)


def documents_in(batches, lengths):
    """The numbers of the documents in all ranks' batches, which must be whole and have their own labels."""
    found = []
    for tensors in (batch.tensors for batch in batches):
        for row, ids in enumerate(tensors["input_ids"].tolist()):
            runs = [(number, len(list(run))) for number, run in itertools.groupby(ids)]
            documents = [(number, length) for number, length in runs if number]
            assert runs[: len(documents)] == documents == [(number, lengths[number - 1]) for number, _ in documents]
            padding = ids.count(0)
            targets = [target for number, length in documents for target in [number] * (length - 1) + [IGNORED]]
            assert tensors["targets"][row].tolist() == targets + [IGNORED] * padding
            if "position_ids" in tensors:
                positions = [position for _, length in documents for position in range(length)]
                assert tensors["position_ids"][row].tolist() == positions + [0] * padding
            else:
                assert len(documents) <= 1
            found += [number - 1 for number, _ in documents]
    tokens = sum(lengths[index] for index in found)
    assert {(batch.tokens, batch.labels) for batch in batches} == {(tokens, tokens - len(found))}
    assert len({batch.tensors["input_ids"].shape for batch in batches}) == 1
    return sorted(found)


@pytest.mark.parametrize("seed", range(24))
def test_a_step_has_the_same_documents_however_it_is_laid_out(seed, monkeypatch):
    draw = random.Random(seed)
    ranks, micro_batches, rows, stages = (
        draw.choice(options) for options in ([1, 2, 3], [1, 1, 2, 4], [1, 3, 8], [1, 2])
    )
    if seed % 4 == 0:  # a run that is too long to read ahead
        monkeypatch.setattr(arrangement, "_MOST_ROWS_READ", 10)
    lengths, is_quadratic = chats(150, seed) // 4, draw.random() < 0.5
    pack_to, size = draw.choice([None, None, 512]), ranks * micro_batches * rows
    planner = arranger(lengths, size, steps=12, held_out=23, pack_to=pack_to)
    splits = [Split(micro_batches, stages, rank, ranks) for rank in range(ranks)]
    plain = [planner.plainest(each) for each in splits]
    kept, held_out = split(150, 23, 3)

    def steps_of(layout):
        return [documents_in([rank.training_batch(step) for rank in layout], lengths) for step in range(12)]

    expected, per_epoch = steps_of(plain), plain[0].order.per_epoch
    if per_epoch <= 6:
        epochs = expected[:per_epoch], expected[per_epoch : 2 * per_epoch]
        assert [sorted(itertools.chain(*epoch)) for epoch in epochs] == [kept.tolist()] * 2
        assert per_epoch == 1 or epochs[0] != epochs[1]
    padded, joined = map(planner.padded, splits), [planner.joined(each, is_quadratic=is_quadratic) for each in splits]
    for layout in filter(all, [list(padded), joined]):
        assert steps_of(layout) == expected
        batches = [[rank.validation_batch(index) for rank in layout] for index in range(len(layout[0].validation))]
        assert sorted(number for each in batches for number in documents_in(each, lengths)) == held_out.tolist()
        assert set(layout[0].validation_shapes) <= set(layout[0].shapes)
        most = plain[0].largest
        assert layout[0].largest.rows % micro_batches == 0
        for shape in layout[0].shapes:
            assert math.prod(shape) <= math.prod(most)
            assert not is_quadratic or shape.rows * shape.length**2 <= most.rows * most.length**2


@pytest.mark.parametrize("seed", range(5))
def test_chats_are_joined_with_little_padding(seed):
    short, long = (arranger(chats(608, seed), steps=steps).joined(Split(), is_quadratic=False) for steps in (76, 5000))
    assert short.largest.rows == 1
    assert short.padding(76) < 0.07
    assert len(short.shapes) <= len(long.shapes) <= 16
    assert len(arranger(chats(608, seed), steps=2).joined(Split(), is_quadratic=False).shapes) == 1


@pytest.mark.parametrize("how", [Split(4), Split(8), Split(4, stages=2), Split(2, ranks=2)])
def test_micro_batches_and_ranks_leave_little_padding(how):
    size = 8 * how.ranks
    planner = arranger(chats(400 * size), size)
    assert planner.joined(how, is_quadratic=False).padding(400) < 0.25 < 0.6 < planner.padded(how).padding(400)


def test_rows_that_fill_their_length_are_not_joined():
    for planner in (arranger([512] * 608), arranger([510, 500] * 301), arranger(chats(4000), pack_to=2048)):
        assert planner.joined(Split(), is_quadratic=False) is None
        assert len(planner.padded(Split()).shapes) == 1
    assert "position_ids" not in arranger([512] * 8).padded(Split()).training_batch(0).tensors


@pytest.mark.parametrize("seed", range(10))
def test_no_other_lengths_cost_less(seed):
    generator = np.random.default_rng(seed)
    needs, price = generator.integers(1, 11, 40), float(generator.integers(1, 60))

    def cost(lengths):
        return price * (len(lengths) - 1) + sum(3 * min(n for n in lengths if n >= need) for need in needs)

    shapes, found = choose_shapes({3: needs}, Shape(3, 10), price)
    least = min(cost([*others, 10]) for count in range(10) for others in itertools.combinations(range(1, 10), count))
    assert found == cost([shape.length for shape in shapes]) == least
