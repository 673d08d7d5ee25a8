"""Micro-batches."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import eager
import quipc
import tiny_models as tiny


def rows_with_valid_labels(counts):
    batch = {name: torch.randint(tiny.VOCABULARY, (len(counts), 200)) for name in ("input_ids", "labels")}
    batch["labels"][torch.arange(200) >= torch.tensor(counts)[:, None]] = -100
    return batch


def test_summed_micro_batches_add_up_and_each_step_starts_from_zero(device):
    model = tiny.mlp()
    twin = eager.twin(model, device)
    twin_optimizer = eager.sgd(twin)

    def four_losses(model, batch):
        return sum(tiny.class_loss(model, part) for part in zip(*(t.chunk(4) for t in batch), strict=True))

    trainer = eager.compile_step(model, tiny.class_loss, tiny.samples(), device, micro_batches=4, accumulate="sum")
    for _ in range(3):
        batch = tiny.samples()
        eager.assert_close(trainer.gradients(batch), eager.gradients(twin, four_losses, batch)[1])
        trainer.verify(batch)
        eager.assert_close(trainer.step(batch).loss, eager.step(twin, four_losses, batch, twin_optimizer))
    eager.assert_close(eager.snapshot(model), eager.snapshot(twin))


@pytest.mark.parametrize("micro_batches", [1, 2, 4])
def test_the_mean_is_over_valid_labels_and_not_a_mean_of_means(device, micro_batches):
    model, batch = tiny.bigram(), rows_with_valid_labels([1, 7, 60, 200])
    loss, gradients = eager.gradients(model, tiny.bigram_loss, batch)
    example = rows_with_valid_labels([200] * 4)
    trainer = eager.compile_step(model, tiny.bigram_loss, example, device, micro_batches=micro_batches)
    eager.assert_close(trainer.gradients(batch), gradients)
    eager.assert_close(trainer.evaluate(batch), loss)
    eager.assert_close(trainer.step(batch).loss, loss)


def test_a_hand_written_masked_mean_plus_a_batch_mean_equals_the_unsplit_batch(device):
    def loss_fn(model, batch):
        values, mask = batch
        output = model(values)
        return (output.square().sum(1) * mask).sum() / mask.sum() + 0.3 * output.tanh().mean()

    model, batch = tiny.mlp(), (torch.randn(8, 24), torch.tensor([1.0, 0, 0, 0, 1, 1, 0, 1]))
    loss, gradients = eager.gradients(model, loss_fn, batch)
    trainer = eager.compile_step(model, loss_fn, batch, device, micro_batches=4)
    eager.assert_close(trainer.gradients(batch), gradients)
    eager.assert_close(trainer.step(batch).loss, loss)


def test_a_micro_batch_without_a_valid_label_adds_nothing(device):
    model, batch = tiny.bigram(), rows_with_valid_labels([0, 0, 5, 90])
    loss, gradients = eager.gradients(model, tiny.bigram_loss, batch)
    trainer = eager.compile_step(model, tiny.bigram_loss, batch, device, micro_batches=2)
    eager.assert_close(trainer.gradients(batch), gradients)
    result = trainer.step(batch)
    eager.assert_close(result.loss, loss)
    assert not result.skipped


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_a_step_without_a_valid_label_is_skipped_and_reported(device, micro_batches):
    model, batch = tiny.bigram(), rows_with_valid_labels([3, 4])
    optimizer = eager.adamw(model, weight_decay=0.1)
    trainer = eager.compile_step(model, tiny.bigram_loss, batch, device, optimizer, micro_batches=micro_batches)
    assert not trainer.step(batch).skipped
    before = eager.snapshot(model, optimizer)
    assert trainer.step(rows_with_valid_labels([0, 0])).skipped
    eager.assert_identical(eager.snapshot(model, optimizer), before)
    assert not trainer.step(batch).skipped


def contrastive(model, batch):
    x, partner, scale = batch
    return scale * F.cross_entropy(model(x) @ partner.T, torch.arange(len(x), device=x.device))


@pytest.mark.parametrize("stages", [1, 2])
def test_averaged_micro_batches_are_those_of_a_hand_written_loop(device, stages):
    """With batch norm, in-batch negatives, a scalar and a short last micro-batch."""

    def averaged(model, batch):
        parts = list(zip(batch[0].split(4), batch[1].split(4), strict=True))
        return sum(contrastive(model, (*part, batch[2])) for part in parts) / len(parts)

    model = nn.Sequential(nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.Linear(8, 4))
    twin = eager.twin(model, device)
    batches = [
        (torch.randn(rows, 6), torch.randn(rows, 4), torch.rand(()))
        for rows in ((12, 7, 8) if stages == 1 else (12, 10, 12))
    ]
    options = {"stages": stages, "micro_batches": 3, "accumulate": "average"}
    trainer = eager.compile_step(model, contrastive, batches[0], device, **options)
    for batch in batches:
        trainer.verify(batch)
        eager.assert_close(trainer.step(batch).loss, eager.step(twin, averaged, batch, eager.sgd(twin)))
        eager.assert_close(eager.snapshot(model), eager.snapshot(twin))


@pytest.mark.parametrize(("accumulate", "weight"), [("sum", 1), ("average", 0.5)])
def test_a_short_micro_batch_without_a_valid_label_adds_nothing(accumulate, weight):
    model, options = tiny.bigram(), {"micro_batches": 2, "accumulate": accumulate}
    trainer = eager.compile_step(model, tiny.bigram_loss, rows_with_valid_labels([1] * 4), "cpu", **options)
    for counts in ([5, 9, 0], [5, 9, 0, 0]):
        batch = rows_with_valid_labels(counts)
        loss, gradients = eager.gradients(model, tiny.bigram_loss, {name: rows[:2] for name, rows in batch.items()})
        eager.assert_close(trainer.gradients(batch), {name: weight * value for name, value in gradients.items()})
        eager.assert_close(trainer.step(batch).loss, weight * loss)
    assert trainer.step(rows_with_valid_labels([0, 0, 0])).skipped


def test_a_short_last_micro_batch_has_its_own_masks_and_its_own_index_checks(device):
    def loss_fn(model, batch):
        return F.dropout(model(batch), 0.5).sum()

    model, rows = nn.Embedding(4, 256), torch.arange(4)
    trainer = eager.compile_step(model, loss_fn, rows, device, micro_batches=2, accumulate="sum")
    assert len(trainer.gradients(rows[:3])["weight"][:3].unique(dim=0)) == 3
    trainer.verify(rows[:3])
    for bad in ([9, 1, 2], [0, 1, 9]):
        with pytest.raises(quipc.InputError, match="batch"):
            trainer.gradients(torch.tensor(bad))
    assert not trainer.step(rows[:3]).skipped
