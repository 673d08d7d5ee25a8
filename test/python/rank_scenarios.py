"""What each rank of test_ranks.py runs under torchrun: `rank_scenarios.py DEVICE FOLDER SCENARIO...`."""

import os
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional as F

import eager
import quipc
import tiny_models as tiny
from quipc._devices.ranks import Ranks
from quipc._support import private

RANK = int(os.environ["RANK"])


def joined_batch(seed, length=12):
    """The ranks' halves hold very different numbers of labels."""
    torch.manual_seed(seed)
    batch = tiny.tokens(8, length)
    batch["labels"][:4, 2:] = -100
    return batch


def own_part(batch, rows=4):
    return {name: tensor[4 * RANK : 4 * RANK + rows] for name, tensor in batch.items()}


def build(seed, dropout=0.0):
    torch.manual_seed(seed)
    model = tiny.bigram()
    model.insert(1, torch.nn.Sequential(torch.nn.Linear(16, 16).requires_grad_(False), torch.nn.Dropout(dropout)))
    model[2].weight = model[0].weight
    return model


def loss_fn(model, batch):
    loss = tiny.bigram_loss(model, batch)
    return loss, {"double": 2 * loss}


def assert_same_on_all_ranks(tensors):
    gathered = [None, None]
    dist.all_gather_object(gathered, tensors)
    eager.assert_identical(*gathered)


def matches_one_process(device, folder, stages=1):
    """The ranks start from different weights, and only rank 0's optimizer has state."""
    model, twin, batch = build(RANK), eager.twin(build(0), device), joined_batch(0)
    optimizer, twin_optimizer = eager.adamw(model), eager.adamw(twin)
    eager.step(twin, tiny.bigram_loss, batch, twin_optimizer)
    if RANK == 0:
        eager.step(model, tiny.bigram_loss, batch, optimizer)
    options = {"stages": stages, "micro_batches": stages, "buckets": [6, 12], "placement": {"2": stages - 1}}
    trainer = eager.compile_step(model, loss_fn, own_part(batch), device, optimizer, **options)
    assert trainer.plan.ranks == 2

    def step_both(joined, own):
        result, loss = trainer.step(own), eager.step(twin, tiny.bigram_loss, joined, twin_optimizer)
        eager.assert_close({"loss": result.loss, **result.metrics}, {"loss": loss, "double": 2 * loss})
        eager.assert_close(eager.snapshot(model, optimizer), eager.snapshot(twin, twin_optimizer))

    eager.assert_close(trainer.gradients(own_part(batch)), eager.gradients(twin, tiny.bigram_loss, batch)[1], 1e-5)
    trainer.verify(own_part(batch))
    for batch in map(joined_batch, range(3)):
        step_both(batch, own_part(batch))
    # Rank 0 has no label beyond its second column, so its rows fit the smaller bucket.
    step_both(batch, {name: tensor[:, : 12 if RANK else 3] for name, tensor in own_part(batch).items()})
    twin.load_state_dict(build(5).state_dict())
    if RANK == 0:
        model.load_state_dict(twin.state_dict())
    step_both(batch, own_part(batch))
    # The first rank's edits through `.data` reach the other, whose own are undone.
    twin[0].weight.data.mul_(0.5)
    (model[1][0].weight if RANK else model[0].weight).data.mul_(0.5)
    step_both(batch, own_part(batch))
    if stages == 1:
        eager.assert_close(trainer.evaluate(own_part(batch)), eager.loss_of(twin, tiny.bigram_loss, batch))
        refuses_calls_that_differ(trainer, optimizer, own_part(batch))
        step_both(batch, own_part(batch))
    return eager.snapshot(model, optimizer)


def refuses_calls_that_differ(trainer, optimizer, batch):
    with pytest.raises(quipc.Error, match="rank 0 is at step, but rank 1 at evaluate"):
        (trainer.evaluate if RANK else trainer.step)(batch)
    with pytest.raises(quipc.InputError, match=r"batches have \[4, 3\] rows"):
        trainer.step({name: tensor[: 4 - RANK] for name, tensor in batch.items()})
    with pytest.raises(quipc.InputError, match="^labels is a" if RANK else "^on rank 1: labels is a"):
        trainer.step({**batch, "labels": batch["labels"].int() if RANK else batch["labels"]})
    rate = optimizer.param_groups[0]["lr"]
    optimizer.param_groups[0]["lr"] += RANK
    with pytest.raises(quipc.Error, match="step the scheduler on every rank"):
        trainer.step(batch)
    optimizer.param_groups[0]["lr"] = rate
    # An index out of range on one rank is an error on both.
    bad = {**batch, "input_ids": batch["input_ids"] + RANK * tiny.VOCABULARY}
    with pytest.raises(quipc.InputError, match="input_ids"):
        assert trainer.step(bad).skipped


def without_a_process_group(device, folder):
    weights = matches_one_process(device, folder)
    assert not dist.is_initialized()
    dist.init_process_group("gloo")
    assert_same_on_all_ranks(weights)


def with_stages(device, folder):
    assert_same_on_all_ranks(matches_one_process(device, folder, stages=2))


def traced_optimizers(device, folder):
    """Only rank 0's have state."""
    model, twin = build(RANK), eager.twin(build(0), device)
    ours, theirs = (
        [torch.optim.Adafactor(own[0].parameters(), lr=0.1), torch.optim.NAdam([own[2].bias], eps=1e-5)]
        for own in (model, twin)
    )

    def step_eagerly(own, optimizers, batch):
        own.zero_grad()
        eager.loss_of(own, tiny.bigram_loss, batch).backward()
        for optimizer in optimizers:
            optimizer.step()

    for own, optimizers in [(twin, theirs)] if RANK else [(twin, theirs), (model, ours)]:
        step_eagerly(own, optimizers, joined_batch(0))
    trainer = eager.compile_step(model, tiny.bigram_loss, own_part(joined_batch(0)), device, ours)
    for batch in map(joined_batch, range(3)):
        trainer.step(own_part(batch))
        step_eagerly(twin, theirs, batch)
    for pair in zip(ours, theirs, strict=True):
        eager.assert_close(eager.snapshot(model, pair[0]), eager.snapshot(twin, pair[1]))
        assert_same_on_all_ranks(eager.snapshot(model, pair[0]))


def lengths_without_buckets(device, folder):
    model, joined = build(0), joined_batch(0)
    trainer = eager.compile_step(model, tiny.bigram_loss, own_part(joined), device)
    # Rank 0 has no label beyond its second column, so it may be shorter.
    for longest, own in [(7, 7), (9, 9 if RANK else 3)]:
        whole = {name: tensor[:, :longest] for name, tensor in joined.items()}
        gradients = trainer.gradients({name: tensor[:, :own] for name, tensor in own_part(whole).items()})
        eager.assert_close(gradients, eager.gradients(model, tiny.bigram_loss, whole)[1], 1e-5)


def dropout_and_checkpoints(device, folder):
    def masked_sum(model, x):
        return (torch.nn.functional.dropout(model[0] * x, 0.5)).sum(1).mean()

    model, batch = torch.nn.ParameterList([torch.zeros(512)]), torch.ones(1, 512)
    optimizer = eager.sgd(model, momentum=0.5)
    trainer = eager.compile_step(model, masked_sum, batch, device, optimizer, deterministic=True, seed=RANK)
    # With one mask on both ranks no element would be kept just once.
    assert 0.4 < (trainer.gradients(batch)["0"] == 1).float().mean() < 0.6
    trainer.step(batch)
    trainer.save_checkpoint(folder / "checkpoint")
    losses, expected = [trainer.step(batch).loss for _ in range(3)], eager.snapshot(model, optimizer)
    trainer.load_checkpoint(folder / "checkpoint")
    assert [trainer.step(batch).loss for _ in range(3)] == losses
    eager.assert_identical(eager.snapshot(model, optimizer), expected)
    (folder / "file").touch()
    with pytest.raises(quipc.Error, match="on rank 0" if RANK else "file"):
        trainer.save_checkpoint(folder / "file")


def sizes_and_buffers(device, folder):
    def centred(model, batch):
        y = model(batch["x"])
        loss = F.cross_entropy(y - model.centre.clone(), batch["y"], batch["classes"]) + model.bias.sum() / len(y)
        model.centre.lerp_(y.detach().mean(0), 0.5)
        model.seen += len(y)
        return loss + (y[:, 0] * torch.arange(len(y), device=y.device)).mean() * batch["weight"]

    def build_centred():
        torch.manual_seed(0)
        model = torch.nn.Linear(6, 5)
        model.register_buffer("centre", torch.zeros(5))
        model.register_buffer("seen", torch.zeros((), dtype=torch.int32))
        return model

    torch.manual_seed(1)
    joined = {"x": torch.randn(8, 6), "y": torch.randint(5, (8,))}
    shared = {"classes": torch.rand(5), "weight": torch.tensor(0.1)}
    own = own_part(joined) | shared

    model, twin = build_centred(), build_centred().to(device)
    trainer = eager.compile_step(model, centred, own, device)
    for _ in range(3):
        eager.assert_close(trainer.step(own).loss, eager.step(twin, centred, joined | shared, eager.sgd(twin)))
    eager.assert_close(eager.snapshot(model), eager.snapshot(twin))
    with pytest.raises(quipc.InputError, match="weight differs"):
        trainer.step(own | {"weight": torch.tensor(float(RANK))})

    model, twin = build_centred(), build_centred()
    ddp = torch.nn.parallel.DistributedDataParallel(Calling(twin, centred))
    trainer = eager.compile_step(model, centred, own, device, accumulate="average")
    for _ in range(3):
        trainer.step(own)
        eager.step(ddp, lambda ddp, batch: ddp(batch), own, eager.sgd(twin))
    trainer.verify(own)
    for buffer in twin.buffers():  # as DDP's next call would
        dist.broadcast(buffer, 0)
    eager.assert_close(eager.snapshot(model), eager.snapshot(twin))

    with pytest.raises(quipc.CompileError, match=r"(?s)2 ranks cannot give.*rank_scenarios.py:\d+"):
        eager.compile_step(build_centred(), lambda m, b: (m(b["x"]) @ m(b["x"]).T).logsumexp(1).mean(), own, device)


class Calling(torch.nn.Module):
    def __init__(self, model, function):
        super().__init__()
        self.model, self.function = model, function

    def forward(self, batch):
        return self.function(self.model, batch)


def python_state(device, folder):
    def loss_fn(model, x):
        return (model[0] * x).mean() * weight * (1 if model.training else 2)

    model, batch, weight = torch.nn.ParameterList([torch.zeros(1)]), torch.ones(2, 1), 0.0
    trainer = eager.compile_step(model, loss_fn, batch, device, accumulate="average")
    for step in (1, 2):
        weight = step + RANK / 2
        eager.assert_close(trainer.gradients(batch)["0"], [step + 0.25])
    model.train(bool(RANK))
    with pytest.raises(quipc.Error, match="rank 0 is at a change of mode or of other Python state, but rank 1 at step"):
        trainer.step(batch)
    model.eval()
    eager.assert_close(trainer.gradients(batch)["0"], [4.5])
    model.train()
    model.append(torch.zeros(1, device=device))
    model[1].requires_grad_(False)
    eager.assert_close(trainer.gradients(batch)["0"], [2.25])


def connecting_again(device, folder):
    """As a recompile does. The early rank must not take the address that the late one had the time before."""
    ranks, connect = Ranks(2), private.gloo_group
    for late in (0, 1) * 8:  # who calls whom depends on their random ports

        def delayed(*arguments, late=late):
            time.sleep(0.05 * (late == RANK))
            return connect(*arguments)

        with mock.patch.object(private, "gloo_group", delayed):
            all_reduce = ranks.all_reducer(1)
        total = torch.tensor([1.0 + RANK])
        all_reduce(0, total, "SUM")
        assert total.item() == 3


def short_averaged_batch(device, folder):
    """On two stages that share a weight."""
    model, twin, batch = build(0), eager.twin(build(0), device), joined_batch(0)
    for owner in (model, twin):
        owner[0].register_buffer("last", torch.zeros((), dtype=torch.int64, device=owner[0].weight.device))

    def noting(model, batch):
        model[0].last.copy_(batch["input_ids"].sum())
        return tiny.bigram_loss(model, batch)

    def averaged(model, batch):
        parts = [slice(4, 6), slice(6, 7), slice(0, 2), slice(2, 3)]  # rank 0's last one leaves its buffer
        return sum(noting(model, {name: tensor[part] for name, tensor in batch.items()}) for part in parts) / 4

    options = {"stages": 2, "placement": {"2": 1}, "micro_batches": 2, "accumulate": "average"}
    trainer = eager.compile_step(model, noting, own_part(batch), device, **options)
    eager.assert_close(trainer.step(own_part(batch, 3)).loss, eager.step(twin, averaged, batch, eager.sgd(twin)))
    eager.assert_close(eager.snapshot(model), eager.snapshot(twin))


def different_programs(device, folder):
    batch = own_part(joined_batch(0))
    for model, function, options, message in [
        (torch.nn.parallel.DistributedDataParallel(build(0)), loss_fn, {}, "pass the module that it wraps"),
        (build(0), loss_fn, {"clip_grad_norm": 1.0 + RANK}, "differ in their options"),
        (build(0).requires_grad_(True) if RANK else build(0), loss_fn, {}, "differ in 1.0.weight: frozen"),
        (build(0), lambda model, batch: tiny.bigram_loss(model, batch) * (2 + RANK), {}, "the train graph"),
        (
            build(0),
            lambda model, batch: tiny.bigram_loss(model, batch).item() if RANK else loss_fn(model, batch),
            {},
            "item",
        ),
    ]:
        with pytest.raises(quipc.CompileError, match=message):
            eager.compile_step(model, function, batch, device, **options)


def a_rank_dies(device, folder):
    model, batch = torch.nn.Linear(4, 4), torch.ones(2, 4)
    trainer = eager.compile_step(model, lambda m, x: m(x).mean(), batch, device)
    assert not trainer.step(batch).skipped
    if RANK:
        os._exit(0)  # after a failure torchrun would end the other rank
    before, start = eager.snapshot(model), time.monotonic()
    with pytest.raises(quipc.Error, match="cannot reach all 2 ranks"):
        assert trainer.step(batch).skipped
    assert time.monotonic() - start < 30
    eager.assert_identical(eager.snapshot(model), before)


if __name__ == "__main__":
    device_name, output, *scenarios = sys.argv[1:]
    if device_name == "cuda" and torch.cuda.device_count() == 1:
        # NCCL takes two ranks on one GPU only if they seem to be on different machines.
        os.environ.update(NCCL_HOSTID=f"rank{RANK}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    elif device_name == "cuda":
        torch.cuda.set_device(RANK)
        eager.devices = lambda device, stages: [f"cuda:{RANK}"] * stages
    torch.set_num_threads(1)
    for scenario in scenarios:
        globals()[scenario](device_name, Path(output))
        (Path(output) / f"{scenario}.{RANK}").touch()
