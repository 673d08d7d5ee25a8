"""Batches of many shapes: one trace serves all for which it is right, and no other."""

import math
import numbers
import os
import random
import re
import types

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import eager
import families
import quipc
import tiny_models as tiny
from quipc._engine.compiler import run_compiler
from quipc._tensors.model import ModelTensors
from quipc._tracing.archive import Entry, temporary_archive
from quipc._tracing.batch import Extent
from quipc._tracing.lengths import Foresight
from quipc._tracing.modes import training_modes
from quipc._training import api, compiler, variants
from twins import counting_work


def assert_right(trainer, model, loss_fn, batch):
    loss, gradients = eager.gradients(model, loss_fn, batch)
    eager.assert_close(trainer.gradients(batch), gradients)
    eager.assert_close(trainer.step(batch).loss, loss)


def squares(model, x):
    return model(x).square().mean()


class Repeat(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.repeat(1, 2, 1))
    backward = staticmethod(lambda ctx, gradient: gradient[:, : gradient.shape[1] // 2] * gradient.shape[1])


def in_regions(h):
    with torch.no_grad():
        length = h.shape[1] - 1
        ramp = torch.arange(length + 1, device=h.device)[:, None] / length
    return h[:, :length] * ramp[1:]


def is_long(h):
    return h.shape[1] > 4


# Each changes hidden states of [rows, length, 2] by their length, and needs so many traces for the lengths 2 to 9.
USES = {
    "numbers": (lambda h: h * h.shape[1] ** -0.5 + 1 / h.shape[1] + torch.tensor(h.shape[1]), 1),
    "regions": (lambda h: in_regions(Repeat.apply(h)), 1),
    "least": (lambda h: h * min(h.shape[1], 5), 1),
    "branch": (lambda h: h * 2 if h.shape[1] > 4 else h, 2),
    "identity of a comparison": (lambda h: h * 2 if is_long(h) is True else h, 2),
    "parity": (lambda h: h * 2 if h.shape[1] % 2 else h, 2),
    "class": (lambda h: h * 2 if isinstance(h.shape[1], int) and isinstance(h.shape[1], numbers.Integral) else h, 1),
    "type": (lambda h: h * 2 if type(h.shape[1]) is int else h, 9),
    "len": (lambda h: h * len(h[0]), 8),
    "loop": (lambda h: sum(h[:, position] * position for position in range(h.shape[1])), 8),
    "text": (lambda h: h * 2 if f"{h.shape[1]}" in ("3", "9") else h, 8),
    "key": (lambda h: h * {3: 2, 7: 5}.get(h.shape[1], 1), 8),
    "rounding": (lambda h: h * math.ceil(h.shape[1] * 0.1 * 30), 9),
}


def test_each_length_gets_what_python_would_do_with_it(device):
    """The lengths share a step, as a step for each use would take long to compile."""

    def loss_with(uses):
        return lambda model, x: sum(use(model(x)).sin().sum() for use in uses)

    model = nn.Linear(2, 2).double()
    for use, expected in USES.values():
        example = torch.randn(2, 9, 2).double()
        objective = api._objective(ModelTensors(model), loss_with([use]), example, "fp32", 1, range(2, 10), "mean", 1)
        with counting_work() as work:
            compiler.add_graphs({}, objective, training_modes(model), objective.layout.declared_variants())
        assert work.exports == expected, next(name for name in USES if USES[name][0] is use)

    for is_shared in (True, False):
        loss_fn = loss_with([use for use, traces in USES.values() if (traces < 8) == is_shared])
        lengths = range(2, 10) if is_shared else (3, 7, 9)
        trainer = eager.compile_step(model, loss_fn, example, device, eager.sgd(model, 1e-4), buckets=lengths)
        for length in lengths:
            assert_right(trainer, model, loss_fn, torch.randn(2, length, 2).double())


def test_buckets_and_the_proof_of_padding_share_one_trace(device, monkeypatch):
    monkeypatch.setattr("quipc._tracing.padding.judge.trace", None)
    model = tiny.lora(tiny.llama(num_hidden_layers=1))
    with counting_work() as work:
        trainer = eager.compile_step(model, tiny.lm_loss, tiny.tokens(2, 12), device, buckets=[4, 12, 24])
        for length in (24, 12, 3):
            assert_right(trainer, model, tiny.lm_loss, tiny.tokens(2, length))
    assert (work.exports, work.compiles) == (1, 1)


FAMILIES = ["mistral", "t5", *(["gemma3", "mixtral", "deberta", "bart"] if os.environ.get("QUIPC_TEST_ALL") else [])]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_graph_from_a_template_compiles_to_what_its_own_trace_does(name):
    model, loss_fn, batch = (families.NAMED | families.OTHERS)[name]()
    objective = api._objective(ModelTensors(model), loss_fn, batch, "bf16", 1, None, "mean", 1)
    layout = objective.layout
    other = Extent(2, tuple((rows, length + 3) for rows, length in layout.largest.shapes))

    def compiled(*extents):
        with counting_work() as work:
            *_, entry = compiler.add_graphs(
                {}, objective, training_modes(model), [*map(layout.variant, extents)]
            ).values()
        assert work.exports == 1
        with temporary_archive(objective, {"train": Entry(entry.graph, layout.variant(layout.largest))}, None) as path:
            text = run_compiler(path, ["--emit=mlir", "--stop-after=optimize"])[0]
        return text.translate(None, b"'\"")  # a later trace's literals have names with a prime

    assert compiled(layout.largest, other) == compiled(other)


def shifted_loss(model, batch):
    return F.cross_entropy(model(batch["ids"])[:, :-1].flatten(0, 1), batch["next"].flatten())


def shifted(length, rows=2):
    ids = torch.randint(tiny.VOCABULARY, (rows, length))
    return {"next": ids[:, 1:].clone(), "ids": ids}


@pytest.mark.parametrize(
    "options", [{}, {"micro_batches": 2, "stages": 2, "placement": {"1": 1}, "memory_budget": "1GiB"}], ids=str
)
def test_a_new_shape_compiles_on_first_sight(device, options):
    model = tiny.bigram()
    with counting_work() as work:
        trainer = eager.compile_step(model, shifted_loss, shifted(6), device, eager.adamw(model), **options)
        for length in (9, 4, 6, 9, 4):
            assert_right(trainer, model, shifted_loss, shifted(length))
        assert (work.exports, work.compiles) == (2, 3)
    batch = shifted(5)
    eager.assert_close(trainer.evaluate(batch), eager.loss_of(model, shifted_loss, batch))
    with pytest.raises(quipc.InputError, match=r"next is .* \[2, 4\], but .* ids is .* \[2, 7\], but .* cannot be"):
        trainer.step(batch | {"ids": shifted(7)["ids"]})
    assert_right(trainer, model, shifted_loss, shifted(9))


def test_past_the_limit_the_error_asks_for_buckets_and_known_shapes_go_on(monkeypatch):
    monkeypatch.setattr(variants, "_MOST_NEW_SHAPES", 2)
    model = nn.Linear(2, 2)
    trainer = eager.compile_step(model, squares, torch.randn(2, 3, 2), "cpu")
    for rows, length in [(2, 1), (3, 3)]:
        assert_right(trainer, model, squares, torch.randn(rows, length, 2))
    with pytest.raises(quipc.InputError, match=r"\[2, 5, 2\].* compiled for 2 other shapes.* buckets="):
        trainer.step(torch.randn(2, 5, 2))
    for rows, length in [(2, 3), (1, 1)]:
        assert_right(trainer, model, squares, torch.randn(rows, length, 2))


def test_an_images_sides_vary_on_their_own(device):
    model = nn.Sequential(nn.Conv2d(2, 2, 3, stride=2), nn.Tanh(), nn.Upsample(scale_factor=2))
    with counting_work() as work:
        trainer = eager.compile_step(model, squares, torch.randn(2, 2, 8, 8), device)
        for sides in [(9, 12), (14, 7)]:
            assert_right(trainer, model, squares, torch.randn(2, 2, *sides))
    assert work.exports == 2


def test_an_images_sides_take_buckets_and_its_channels_stay(device):
    def loss_fn(model, batch):
        return F.cross_entropy(model(batch["image"].movedim(1, -1)).flatten(0, 2), batch["labels"].flatten())

    def image(*sides):
        return {"image": torch.randn(2, 3, *sides), "labels": torch.randint(4, (2, *sides))}

    model = nn.Linear(3, 4)
    trainer = eager.compile_step(model, loss_fn, image(5, 5), device, buckets=[8, 16])
    for sides in [(8, 16), (7, 12)]:
        assert_right(trainer, model, loss_fn, image(*sides))


def test_a_longer_batch_meets_the_budget_or_is_refused_and_the_stages_stay(device, buffers_alone):
    model = tiny.lora(tiny.llama())
    options = {"stages": 2, "micro_batches": 2, "memory_budget": 2_400_000}
    trainer = eager.compile_step(model, tiny.lm_loss, tiny.tokens(4, 8), device, eager.adamw(model), **options)
    first = trainer.plan
    assert_right(trainer, model, tiny.lm_loss, tiny.tokens(4, 128))
    assert [stage.modules for stage in trainer.plan.stages] == [stage.modules for stage in first.stages]
    assert all(part.total_bytes <= 2_400_000 for part in trainer.plan.devices)
    with pytest.raises(quipc.MemoryBudgetError):
        trainer.step(tiny.tokens(4, 4096))
    assert_right(trainer, model, tiny.lm_loss, tiny.tokens(4, 8))


def test_flattened_labels_follow_the_length_into_micro_batches(device):
    def loss_fn(model, batch):
        return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1])

    def sequences(rows, length):
        return torch.randint(9, (rows, length)), torch.randint(9, (rows * length,))

    model = tiny.bigram()
    trainer = eager.compile_step(model, loss_fn, sequences(4, 3), device, micro_batches=2)
    assert_right(trainer, model, loss_fn, sequences(3, 5))


def test_a_tensor_that_is_one_shorter_follows_its_bucket(device):
    model = tiny.bigram()
    with counting_work() as work:
        trainer = eager.compile_step(model, shifted_loss, shifted(6), device, buckets=[4, 8])
        for length in (8, 7, 3):
            assert_right(trainer, model, shifted_loss, shifted(length))
    assert (work.exports, work.compiles) == (1, 1)


def test_a_size_that_is_one_shorter_by_chance_stays_and_a_square_mask_follows():
    def loss_fn(model, batch):
        hidden = (batch["mask"] @ model["bigram"](batch["ids"])) + model["side"](batch["side"])[:, None]
        return F.cross_entropy(hidden.flatten(0, 1), batch["labels"].flatten())

    def example(length):
        ids, labels = torch.randint(9, (2, 2, length))
        return {"ids": ids, "labels": labels, "side": torch.randn(2, 7), "mask": torch.ones(2, length, length).tril()}

    model = nn.ModuleDict({"bigram": tiny.bigram(), "side": nn.Linear(7, tiny.VOCABULARY)})
    with counting_work() as work:
        trainer = eager.compile_step(model, loss_fn, example(8), "cpu", buckets=[4, 8])
        for length in (4, 8):
            assert_right(trainer, model, loss_fn, example(length))
    assert work.compiles == 1


def pair(query, passage):
    batch = {}
    for name, length in {"query": query, "passage": passage}.items():
        batch[name] = torch.randint(9, (2, length))
        batch[f"{name}_mask"] = (torch.arange(length) < torch.tensor([[length], [1]])).long()
    return batch


def pair_loss(model, batch):
    query, passage = ((model(batch[name]) * batch[f"{name}_mask"][..., None]).sum(1) for name in ("query", "passage"))
    return F.cross_entropy(query @ passage.T / 100, torch.arange(2, device=query.device))


@pytest.mark.parametrize(("buckets", "compiles"), [({"query": [4, 8], "passage": [16]}, 1), ([8, 16], 2)], ids=str)
def test_a_query_and_a_passage_are_padded_each_on_its_own(device, buckets, compiles):
    model, generator = tiny.bigram(), random.Random(0)
    with counting_work() as work:
        trainer = eager.compile_step(model, pair_loss, pair(5, 12), device, buckets=buckets)
        for _ in range(12):
            assert_right(trainer, model, pair_loss, pair(generator.randint(2, 8), generator.randint(9, 16)))
    assert work.compiles == compiles
    with pytest.raises(quipc.InputError, match="passage has the length 17, which fits none of the buckets"):
        trainer.step(pair(4, 17))


@pytest.mark.parametrize(
    ("buckets", "message"),
    [
        ({"answer": [4]}, "names 'answer', but the example's tensors are"),
        ({("query", 2): [4]}, "dimension 2 of query, which has only 2"),
        ({("query", 0): [4]}, "the dimension of query in buckets must be an integer from 1"),
        ({"query": [4], ("query", 1): [4]}, "one dimension twice"),
        ({"query": [4], "passage": [4]}, "query_mask could have the length of query or of passage"),
        ({"query": [2]}, "query has the length 3, which fits none"),
    ],
)
def test_buckets_that_do_not_fit_the_example_are_refused(buckets, message):
    with pytest.raises(quipc.Error, match=message):
        eager.compile_step(tiny.bigram(), pair_loss, pair(3, 3), "cpu", buckets=buckets)


def test_what_the_loss_stores_writes_and_reads_keeps_up_with_the_length():
    def loss_fn(model, x):
        state.length = x.shape[1] if state.stores else 0
        x[:, 0] = x.shape[1]
        return squares(model, x + state.table) * (state.weight / x.shape[1] if state.stores else 1)

    model = nn.Linear(2, 2)
    for stores in (True, False):
        state = types.SimpleNamespace(stores=stores, weight=1.0, table=torch.randn(2))
        trainer = eager.compile_step(model, loss_fn, torch.randn(2, 3, 2), "cpu", eager.sgd(model, 1e-3))
        for length in (3, 4, 5, 4, 3):
            state.weight, state.table, batch = state.weight + 1, torch.randn(2), torch.randn(2, length, 2)
            loss = eager.loss_of(model, loss_fn, batch.clone())
            state.length = None
            eager.assert_close(trainer.step(batch).loss, loss)
            assert (state.length, batch[0, 0, 0]) == (length * stores, length)


def test_foreseen_shapes_and_their_evaluation_take_one_trace_and_one_compile(device):
    model, shapes = tiny.bigram(), [(4, 8), (3, 6), (2, 8)]
    foresight = Foresight(shapes, [(3, 6), (2, 5)], evaluates_as_it_trains=True, differentiated=[(3, 6)])
    with counting_work() as work:
        trainer = eager.compile_step(
            model, tiny.bigram_loss, tiny.tokens(4, 8), device, buckets=foresight, micro_batches=4
        )
        for shape in shapes[:2]:
            assert_right(trainer, model, tiny.bigram_loss, tiny.tokens(*shape))
        for batch in (tiny.tokens(*shape) for shape in foresight.evaluation):
            eager.assert_close(trainer.evaluate(batch), eager.loss_of(model, tiny.bigram_loss, batch))
        assert not trainer.step(tiny.tokens(2, 8)).skipped
        assert (work.exports, work.compiles) == (1, 1)
        assert_right(trainer, model, tiny.bigram_loss, tiny.tokens(2, 8))
        assert (work.exports, work.compiles) == (1, 2)


def test_variants_share_the_kernels_that_differ_only_in_their_grid(tmp_path):
    model, archive = nn.Sequential(nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 256)), tmp_path / "model.pt2"
    quipc.export(model, squares, torch.ones(1, 8192, 256), archive, buckets=[4096, 8192])
    source, artifact = (run_compiler(archive, ["--gpu=H100", f"--emit={kind}"])[0] for kind in ("cuda", "artifact"))
    names = set(re.findall(rb"pointwise\d+_1x\d+", source))
    activations = [[name in artifact for name in names if name.endswith(b"x%d" % (256 * n))] for n in (8192, 4096)]
    assert [set(found) for found in activations] == [{True}, {False}]
