"""Batches with fewer rows than the example, and buckets of lengths."""

import json
import random
import zipfile

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import eager
import quipc
import tiny_models as tiny
from quipc._support import progress
from twins import counting_work


def rows_of(batch, rows):
    return tuple(tensor[rows] for tensor in batch)


def test_a_short_last_batch_is_weighed_as_itself_and_reads_no_stale_row(device):
    model, data = tiny.SkippingMlp(1), tiny.samples(10)
    twin = eager.twin(model, device)
    with counting_work() as work:
        trainer = eager.compile_step(model, tiny.class_loss, rows_of(data, slice(4)), device, micro_batches=2)
        for start in (0, 4, 8, 0, 8):
            batch = rows_of(data, slice(start, start + 4))
            eager.assert_close(trainer.step(batch).loss, eager.step(twin, tiny.class_loss, batch, eager.sgd(twin)))
            eager.assert_close(eager.snapshot(model), eager.snapshot(twin))
    assert work.exports == 2

    odd = data[0][:3], torch.tensor([5, -100, 7])
    eager.assert_close(trainer.gradients(odd), eager.gradients(twin, tiny.class_loss, odd)[1])
    eager.assert_close(trainer.evaluate(odd), eager.loss_of(twin, tiny.class_loss, odd))
    for rows in (0, 5):
        with pytest.raises(quipc.InputError, match=rf"shape \[{rows}, 24\].* may have fewer rows"):
            trainer.step(rows_of(data, slice(rows)))


@pytest.mark.parametrize("stages", [1, 2])
def test_a_short_window_adds_the_micro_batches_that_it_has(device, stages):
    model, data = tiny.SkippingMlp(1), tiny.samples(6)
    trainer = eager.compile_step(model, tiny.class_loss, data, device, stages=stages, micro_batches=3, accumulate="sum")

    def summed(model, batch):
        return sum(tiny.class_loss(model, part) for part in zip(*(tensor.split(2) for tensor in batch), strict=True))

    for rows in (4, 3) if stages == 1 else (5,):
        batch = rows_of(data, slice(rows))
        loss, expected = eager.gradients(model, summed, batch)
        eager.assert_close(trainer.gradients(batch), expected)
        trainer.verify(batch)
        eager.assert_close(trainer.step(batch).loss, loss)


def test_a_loss_that_fixes_its_rows_refuses_a_short_batch_and_goes_on():
    model, batch = nn.Linear(4, 4), torch.randn(3, 4)
    trainer = eager.compile_step(model, lambda m, x: m(x).view(12).sum(), batch, "cpu")
    with pytest.raises(quipc.InputError, match="cannot be compiled for a batch of 2 rows"):
        trainer.step(batch[:2])
    assert not trainer.step(batch).skipped


def test_any_length_runs_in_the_declared_buckets_as_it_would_unpadded(device):
    model, stages = tiny.llama(num_hidden_layers=1), []
    with progress.observed(lambda stage, done, total: done == total and stages.append((stage, total))):
        trainer = eager.compile_step(
            model, tiny.lm_loss, tiny.tokens(2, 20), device, eager.sgd(model, 1e-3), buckets=[32, 8]
        )
        assert [stage for stage, _ in stages] == ["export", "compile", "load"]
        plan, generator = trainer.plan, random.Random(0)
        for index, length in enumerate([5, 8, 9, 32, *(generator.randint(2, 32) for _ in range(500))]):
            batch = tiny.tokens(2, length)
            if index < 6:
                loss, expected = eager.gradients(model, tiny.lm_loss, batch)
                eager.assert_close(trainer.gradients(batch), expected)
                eager.assert_close(trainer.step(batch).loss, loss)
            else:
                assert not trainer.step(batch).skipped
    assert len(stages) == 3
    assert trainer.plan is plan
    trainer.verify(tiny.tokens(2, 13))
    with pytest.raises(
        quipc.InputError, match=r"input_ids has the length 33, which fits none of the buckets \[8, 32\]"
    ):
        trainer.step(tiny.tokens(2, 33))
    with pytest.raises(quipc.InputError, match=r"input_ids is .* \[2, 5\]"):
        trainer.step({"input_ids": tiny.tokens(2, 5)["input_ids"], "labels": tiny.tokens(2, 6)["labels"]})


def test_labels_are_padded_with_the_index_that_their_loss_ignores(device):
    def loss_fn(model, batch):
        return F.cross_entropy(model(batch[0]).transpose(1, 2), batch[1], ignore_index=-1)

    model = tiny.bigram()
    trainer = eager.compile_step(model, loss_fn, tuple(tiny.tokens(2, 8).values()), device, buckets=[4, 8])
    for length in (7, 3):
        batch = tuple(tiny.tokens(2, length).values())
        eager.assert_close(trainer.gradients(batch), eager.gradients(model, loss_fn, batch)[1])
    eager.assert_close(trainer.evaluate(batch), eager.loss_of(model, loss_fn, batch))


def test_an_archive_holds_each_bucket_and_the_optimizer(tmp_path):
    model, path = tiny.bigram(), tmp_path / "model.pt2"
    options = {"micro_batches": 2, "buckets": [4, 8], "optimizer": eager.sgd(model, 0.25)}
    quipc.export(model, tiny.bigram_loss, tiny.tokens(2, 4), path, precision="fp32", **options)
    with zipfile.ZipFile(path) as archive:
        manifest = json.loads(archive.read("model/extra/quipc.json"))
    assert manifest["graphs"].keys() == {"train", "train:length4", "eval", "eval:length4"}
    assert manifest["optimizer"]["groups"][0]["lr"] == 0.25
    batch = tiny.tokens(1, 8)
    eager.assert_close(torch.export.load(path).module()(*batch.values()), tiny.bigram_loss(model, batch))
    with pytest.raises(quipc.InputError, match="length 9, which fits none of the buckets"):
        quipc.export(model, tiny.bigram_loss, tiny.tokens(2, 9), path, **options)
