"""A loss that writes into its batch leaves there what PyTorch would, or the batch is refused."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import eager
import quipc


def samples(device="cpu", rows=8):
    return {"x": torch.randn(rows, 6, device=device), "y": torch.arange(rows, device=device) % 3}


def writing_loss(model, batch):
    x, y = batch["x"], batch["y"]
    y[y == 2] = 0
    with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
        factor = torch.ones_like(x)
        factor[:, 1].add_(y)
        x.data.mul_(factor)
    x.view(-1, 2, 3)[:, 1].add_(0.25)
    return F.cross_entropy(model(x), y)


@pytest.mark.parametrize(("parts", "accumulate"), [(1, "mean"), (2, "average")])
def test_steps_and_evaluations_write_as_pytorch_does(device, parts, accumulate):
    model = nn.Sequential(nn.LeakyReLU(0.5, inplace=True), nn.Linear(6, 3))
    twin, ours = eager.twin(model, device), samples(device)
    theirs, optimizer = copy.deepcopy(ours), eager.sgd(twin)
    trainer = eager.compile_step(model, writing_loss, ours, device, micro_batches=parts, accumulate=accumulate)
    trainer.gradients(ours)
    trainer.verify(ours)
    eager.assert_identical(ours, theirs)

    def eager_loss(model, batch):
        total = 0
        pieces = list(zip(*(tensor.split(8 // parts) for tensor in batch.values()), strict=True))
        for x, y in pieces:  # .data, as the parts would share a version counter
            total = total + writing_loss(model, {"x": x.data, "y": y.data})
        return total / len(pieces)

    for rows in (8, 7, 8):
        trainer.step({name: tensor[:rows] for name, tensor in ours.items()})
        eager.step(twin, eager_loss, {name: tensor[:rows] for name, tensor in theirs.items()}, optimizer)
        eager.assert_identical(ours, theirs)
    eager.assert_close(eager.snapshot(model), eager.snapshot(twin))
    eager.assert_close(trainer.evaluate(ours), eager_loss(twin, theirs).item())
    eager.assert_identical(ours, theirs)


def test_a_changed_fill_value_is_followed_in_a_split_batch():
    fill = [1]

    def loss_fn(model, batch):
        batch["y"][batch["y"] == 2] = fill[0]
        return F.cross_entropy(model(batch["x"]), batch["y"])

    trainer = eager.compile_step(nn.Linear(6, 3), loss_fn, samples(), "cpu", micro_batches=2)
    for fill[0] in (1, -100, 0):
        trainer.step(batch := samples())
        assert batch["y"].tolist() == [0, 1, fill[0], 0, 1, fill[0], 0, 1]


@pytest.mark.parametrize("addend", [lambda model, x: torch.randn_like(x), lambda model, x: model.weight[0].detach()])
def test_a_write_that_cannot_be_repeated_refuses_the_same_memory(addend):
    def loss_fn(model, x):
        return model(x.add_(addend(model, x))).square().mean()

    model, data = nn.Linear(6, 3), torch.randn(12, 6)
    trainer = eager.compile_step(model, loss_fn, data[:4], "cpu")
    for start in (8, 0, 4):
        trainer.step(data[start : start + 4])
    trainer.step(torch.randn(4, 6))
    before = eager.snapshot(model)
    with pytest.raises(quipc.InputError, match=r"batch lies in memory that an earlier call was given.*clone\(\)"):
        trainer.step(data[2:6])
    with pytest.raises(quipc.InputError, match=r"writes into batch.*NumPy"):
        trainer.step(torch.from_numpy(torch.randn(4, 6).numpy()))
    eager.assert_identical(eager.snapshot(model), before)


def test_strided_inputs_are_written_unless_their_layout_matters():
    def loss_fn(model, batch):
        batch["z"].contiguous().add_(1)
        return (model(batch["x"].mul_(2).flatten(1)) - batch["y"] - batch["z"]).square().mean()

    model, table = nn.Linear(3, 3), torch.ones(4, 6)
    batch = {"x": table[:, :3], "y": table[:, 3:], "z": torch.zeros(4, 3)}
    trainer = eager.compile_step(model, loss_fn, batch, "cpu")
    trainer.step(batch)
    before = eager.snapshot(model)
    for change, message in [
        ({"y": table[:, 2:5]}, "x, which shares memory with y"),
        ({"x": torch.ones(3).expand(4, 3)}, "x, whose elements share memory"),
        ({"z": torch.ones(3, 4).T}, "z, which is not contiguous"),
    ]:
        with pytest.raises(quipc.InputError, match=message):
            trainer.step(batch | change)
    assert table.tolist() == [[2, 2, 2, 1, 1, 1]] * 4
    eager.assert_identical(eager.snapshot(model), before)


def test_a_padded_batch_is_refused_when_it_comes_again():
    def loss_fn(model, batch):
        return F.cross_entropy(model(batch["x"].mul_(2)).flatten(0, 1), batch["labels"].flatten())

    full, short = ({"x": torch.ones(2, n, 6), "labels": torch.ones(2, n, dtype=torch.long)} for n in (8, 5))
    trainer = eager.compile_step(nn.Linear(6, 3), loss_fn, full, "cpu", buckets=[8])
    for batch in (full, full, short):
        trainer.step(batch)
    assert full["x"].eq(4).all()
    with pytest.raises(quipc.InputError, match="wrote into x after padding it to a bucket"):
        trainer.step(short)
