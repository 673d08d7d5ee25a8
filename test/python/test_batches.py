"""What a batch may be, and what is said about one that does not fit."""

import collections
import re
import types
import weakref

import pytest
import torch

import eager
import quipc
import tiny_models as tiny

Target = collections.namedtuple("Target", "labels scale")


def nested_batch(**changes):
    x, y = tiny.samples()
    return {"inputs": [x], "target": Target(y, 0.5), "ignored": torch.zeros(2), "note": None, **changes}


def nested_loss(model, batch):
    return batch["target"].scale * tiny.class_loss(model, (batch["inputs"][0], batch["target"].labels))


def test_batches_may_be_nested_reordered_strided_and_on_either_side(device):
    model = tiny.mlp()
    trainer = eager.compile_step(model, nested_loss, nested_batch(), device)
    for place in ("cpu", device):
        batch = nested_batch(inputs=(torch.randn(24, 32, device=place).T[::2],))
        _, expected = eager.gradients(model, nested_loss, batch)
        eager.assert_close(trainer.gradients(types.MappingProxyType(dict(reversed(batch.items())))), expected)


def test_a_batch_that_differs_from_the_example_is_refused_and_changes_nothing():
    model = tiny.mlp()
    trainer = eager.compile_step(model, nested_loss, nested_batch(), "cpu")
    before, (x, y) = eager.snapshot(model), tiny.samples()
    for batch, message in [
        (nested_batch(inputs=[x[:3]]), "inputs[0] is a torch.float32 tensor of shape [3, 24], but in the example"),
        (nested_batch(inputs=[x.T]), "shape [24, 16]"),
        (nested_batch(inputs=[x.double()]), "inputs[0] is a torch.float64 tensor"),
        (nested_batch(inputs=[x.numpy()]), "inputs[0] is of type ndarray"),
        (nested_batch(inputs=[x.to("meta")]), "inputs[0] is on the meta device"),
        (nested_batch(inputs=[x.to_sparse()]), "inputs[0] is not a dense tensor"),
        (nested_batch(inputs=[x, x]), "inputs is a sequence of length 2"),
        (nested_batch(target=Target(y, 2.0)), "target[1] is 2.0, but in the example it is 0.5"),
        (nested_batch(note=x), "note is a torch.float32 tensor"),
        (nested_batch(extra=x), "'extra'"),
        (x, "but in the example it is a mapping"),
    ]:
        for method in (trainer.step, trainer.gradients, trainer.evaluate, trainer.verify):
            with pytest.raises(quipc.InputError, match=re.escape(message)):
                method(batch)
    eager.assert_identical(eager.snapshot(model), before)


@pytest.mark.parametrize(
    ("example", "micro_batches", "message"),
    [
        ((torch.zeros(6, 24), torch.zeros(6)), 4, r"batch\[0\] .* \[6, 24\], which cannot be split .* into 4"),
        ({"scale": torch.tensor(1.0)}, 2, "no tensor of the batch has rows"),
        ({"x": torch.zeros(4).numpy()}, 1, "x is of type ndarray"),
        (torch.zeros(4, dtype=torch.complex64), 1, "unsupported type torch.complex64"),
    ],
)
def test_an_unusable_example_is_refused(example, micro_batches, message):
    with pytest.raises(quipc.InputError, match=message):
        eager.compile_step(tiny.mlp(), tiny.class_loss, example, "cpu", micro_batches=micro_batches)


def test_an_example_that_holds_one_tensor_twice_still_has_two_inputs(device):
    model, batch = tiny.bigram(), tiny.tokens()
    example = {"input_ids": batch["input_ids"], "labels": batch["input_ids"]}
    trainer = eager.compile_step(model, tiny.bigram_loss, example, device)
    batch["labels"] = batch["labels"].flip(1)
    eager.assert_close(trainer.gradients(batch), eager.gradients(model, tiny.bigram_loss, batch)[1])


@pytest.mark.parametrize("kind", ["bigram", "llama"])
def test_an_index_out_of_range_is_reported_by_name_and_position_and_changes_nothing(device, kind):
    model, loss_fn = (tiny.bigram(), tiny.bigram_loss) if kind == "bigram" else (tiny.llama(), tiny.lm_loss)
    optimizer, good = eager.adamw(model), tiny.tokens(rows=4)
    trainer = eager.compile_step(model, loss_fn, good, device, optimizer, micro_batches=2)
    trainer.step(good)
    before = eager.snapshot(model, optimizer)
    for name in ("input_ids", "labels"):
        for index in (-1, tiny.VOCABULARY, 2**40):
            bad = {key: tensor.clone() for key, tensor in good.items()}
            bad[name][3, 17] = index
            for run in (lambda batch: trainer.step(batch).loss, trainer.gradients):
                with pytest.raises(quipc.InputError, match=rf"{name}.*3, 17"):
                    run(bad)
    eager.assert_identical(eager.snapshot(model, optimizer), before)
    assert not trainer.step(good).skipped


def test_an_index_out_of_range_is_reported_even_if_no_result_is_read(device):
    batch = tiny.tokens()
    trainer = eager.compile_step(tiny.bigram(), tiny.bigram_loss, batch, device)

    def train():
        trainer.step({**batch, "input_ids": batch["input_ids"] + tiny.VOCABULARY})
        for _ in range(100):
            trainer.step(batch)

    with pytest.raises(quipc.InputError, match="input_ids"):
        train()


class Columns(collections.UserDict):
    @property
    def labels(self):
        return self["y"]


class Pair(list):
    @property
    def first(self):
        return self[0]


def test_the_loss_gets_the_examples_own_containers_whatever_a_batch_comes_in():
    def loss_fn(model, batch):
        assert list(batch) == ["y", "x", "empty"]
        assert list(batch["x"].first) == ["b", "a"]
        return tiny.class_loss(model, (batch["x"].first["b"] - 2 * batch["x"].first["a"], batch.labels))

    def example():
        (a, y), b = tiny.samples(), torch.randn(16, 24)
        return Columns(y=y, x=Pair([{"b": b, "a": a}]), empty=collections.OrderedDict())

    model, first = tiny.mlp(), example()
    trainer, kept = eager.compile_step(model, loss_fn, first, "cpu"), weakref.ref(first["y"])
    del first
    assert kept() is None
    batch = example()
    other = {"empty": {}, "x": (Columns(reversed(batch["x"].first.items())),), "y": batch.labels}
    for given in (batch, other):
        eager.assert_close(trainer.gradients(given), eager.gradients(model, loss_fn, batch)[1])
    for changes, message in [
        ({"x": {0: batch["x"].first}}, "x is a mapping with the keys [0], but in the example it is a sequence"),
        ({"x": collections.deque(batch["x"])}, "x is of type deque"),
        ({"x": [{"a": batch.labels, 1: None}]}, "x[0] is a mapping with the keys ['a', 1]"),
        ({"empty": ()}, "empty is a sequence of length 0"),
        ({"y": [batch.labels]}, "y is a sequence of length 1, but in the example it is a torch.int64 tensor"),
    ]:
        with pytest.raises(quipc.InputError, match=re.escape(message)):
            trainer.step({**batch, **changes})
