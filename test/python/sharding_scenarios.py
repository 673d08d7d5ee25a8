"""What each rank of test_sharding.py runs under torchrun: `sharding_scenarios.py DEVICE FOLDER SCENARIO...`."""

import copy
import functools
import gc
import os
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

import eager
import quipc
import tiny_models as tiny
from quipc._binding.mirror import Source
from quipc._devices.ranks import Ranks
from quipc._training import api
from test_fp8 import Coded, has_fp8

RANK, RANKS = int(os.environ.get("RANK") or 0), int(os.environ.get("WORLD_SIZE") or 1)
LEVELS = ("optimizer", "gradients", "weights")
ROWS, CLIP = 8, 0.3


class Model(nn.Module):
    """It has a tied weight, two that are merged, a frozen one, small ones, and sizes that the ranks do not divide."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(tiny.VOCABULARY, 15)
        self.gate, self.up = nn.Linear(15, 24, bias=False), nn.Linear(15, 8, bias=False)
        self.base = nn.Linear(32, 21).requires_grad_(False)
        self.down = nn.Linear(21, 15)
        self.head = nn.Linear(15, tiny.VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, ids):
        x = self.embedding(ids)
        return self.head(self.down(self.base(torch.cat([self.gate(x).tanh(), self.up(x)], -1)).tanh()))


def loss_fn(model, batch):
    logits = model(batch["ids"]).float() * batch["scale"][..., None]
    return F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())


def square_loss(model, batch):
    return model(batch["x"]).square().mean()


def joined_batch(seed, length=6):
    """The ranks have very different numbers of labels."""
    torch.manual_seed(seed)
    ids, labels = torch.randint(tiny.VOCABULARY, (2, ROWS, length))
    labels[: ROWS // 2, 2:] = -100
    return {"ids": ids, "labels": labels, "scale": torch.ones(ROWS, length)}


def own_part(batch):
    return {name: tensor.chunk(RANKS)[RANK] for name, tensor in batch.items()}


def compile_sharded(level, model, optimizer, device, batch=None, function=loss_fn, **options):
    """A model this small needs too little for a budget to choose the level."""
    flags = api.target_flags
    with mock.patch.object(api, "target_flags", lambda *arguments: [*flags(*arguments), f"--sharding={level}"]):
        trainer = eager.compile_step(model, function, own_part(batch or joined_batch(0)), device, optimizer, **options)
    assert trainer.plan.sharding == level
    return trainer


def step_eagerly(twin, optimizers, batch):
    """Returns the loss and the gradients' norm."""
    twin.zero_grad()
    loss = eager.loss_of(twin, loss_fn, batch)
    loss.backward()
    norm = nn.utils.clip_grad_norm_(twin.parameters(), CLIP)
    for optimizer in optimizers:
        optimizer.step()
    return {"loss": loss.item(), "norm": norm.item()}


class Pair:
    """A trainer, and one process that trains on the joined batches."""

    def __init__(self, level, device, optimize=lambda model: [eager.adamw(model)], *, warm=False, **options):
        """The ranks start from different weights. With `warm`, the first one's optimizers have state."""
        self.model, self.twin = Model(RANK), Model().to(device)
        self.ours, self.theirs = optimize(self.model), optimize(self.twin)
        for model, optimizers in [(self.twin, self.theirs), (self.model, self.ours)][: warm * (1 + (RANK == 0))]:
            step_eagerly(model, optimizers, joined_batch(9))
        self.trainer = compile_sharded(level, self.model, self.ours, device, clip_grad_norm=CLIP, **options)

    def step(self, seed, tolerance=eager.FP32_TOLERANCE):
        result = self.trainer.step(own_part(joined_batch(seed)))
        expected = step_eagerly(self.twin, self.theirs, joined_batch(seed))
        assert expected["norm"] > CLIP
        eager.assert_close({"loss": result.loss, "norm": result.grad_norm}, expected, tolerance)

    def snapshot(self):
        return {key: value for optimizer in self.ours for key, value in eager.snapshot(self.model, optimizer).items()}

    def check(self, tolerance=eager.FP32_TOLERANCE):
        for ours, theirs in zip(self.ours, self.theirs, strict=True):
            eager.assert_close(eager.snapshot(self.model, ours), eager.snapshot(self.twin, theirs), tolerance)

    def skip_a_step(self):
        """Only the last rank's batch is bad."""
        before, batch = self.snapshot(), joined_batch(0)
        batch["scale"][-1] = torch.nan
        assert self.trainer.step(own_part(batch)).skipped
        eager.assert_identical(self.snapshot(), before)


def each_level(device, folder):
    """It goes on from the checkpoints of another level and number of ranks, if there are any."""
    for level, other in zip(LEVELS, LEVELS[1:] + LEVELS[:1], strict=True):
        pair, first = Pair(level, device, micro_batches=2), 0
        if (earlier := folder / f"{other}.2").exists() and RANKS > 2:
            pair.trainer.load_checkpoint(earlier)
            for seed in range(first := 3):
                step_eagerly(pair.twin, pair.theirs, joined_batch(seed))
        batch = joined_batch(7)
        eager.assert_close(pair.trainer.gradients(own_part(batch)), eager.gradients(pair.twin, loss_fn, batch)[1])
        pair.step(first)
        pair.step(first + 1)
        pair.skip_a_step()
        pair.step(first + 2)
        pair.check()
        pair.trainer.save_checkpoint(folder / f"{level}.{RANKS}")
        KEPT[level] = pair


def with_stages(device, folder):
    for level in ("optimizer", "weights"):
        pair = Pair(level, device, warm=True, stages=2, micro_batches=2, placement={"down": 1})
        pair.step(0)
        pair.skip_a_step()
        pair.step(1)
        pair.check()


def with_the_host(device, folder):
    """In the least memory, a rank's shards of the optimizer's state and of frozen weights lie on the host."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(128, 128), nn.Tanh()) for _ in range(6)))
    model[1::2].requires_grad_(False)
    twin, batch = eager.twin(model, device), {"x": torch.randn(ROWS, 128)}
    ours, theirs = eager.adamw(model), eager.adamw(twin)
    job, flags = ("weights", model, ours, device, batch, square_loss), api.target_flags
    with mock.patch.object(api, "target_flags", lambda *arguments: [*flags(*arguments), "--count-overhead=false"]):
        with pytest.raises(quipc.MemoryBudgetError) as refusal:
            compile_sharded(*job, memory_budget=1, host_budget="1GiB")
        trainer = compile_sharded(*job, memory_budget=refusal.value.least_bytes, host_budget="1GiB")
    assert trainer.plan.devices[0].host_optimizer_bytes > 0
    assert trainer.plan.devices[0].host_frozen_bytes > 0
    for _ in range(2):
        eager.assert_close(trainer.step(own_part(batch)).loss, eager.step(twin, square_loss, batch, theirs))
    eager.assert_close(eager.snapshot(model, ours), eager.snapshot(twin, theirs), 1e-3)


def whole_matrices(device, folder):
    """Muon rounds to bf16, so any difference in its input grows."""

    def optimize(model):
        return [
            torch.optim.Muon([model.gate.weight, model.up.weight], lr=0.02),
            torch.optim.Adafactor([model.embedding.weight], lr=0.1),
            torch.optim.NAdam(model.down.parameters(), eps=1e-5),
        ]

    for level in ("gradients", "weights"):
        pair = Pair(level, device, optimize, warm=True)
        start = eager.snapshot(pair.twin)
        pair.step(0)
        ours, theirs = (eager.snapshot(model) for model in (pair.model, pair.twin))
        for name in (name for name, parameter in pair.twin.named_parameters() if parameter.requires_grad):
            is_muon = name.startswith(("gate", "up"))
            eager.assert_close(ours[name] - start[name], theirs[name] - start[name], 0.05 if is_muon else 1e-3)
        pair.skip_a_step()
        pair.step(1, 1e-2)
        pair.check(1e-2)


def in_sixteen_bits(device, folder):
    """Rounded copies, masters and a loss scale. Two ranks' sums have one order, so no level changes a bit of them."""
    for dtype, precision in [(torch.float32, "fp16"), (torch.bfloat16, "bf16")]:
        results = []
        for level in ("none", "gradients", "weights"):
            model = Model().to(dtype)
            optimizer = eager.adamw(model)
            trainer = compile_sharded(level, model, optimizer, device, precision=precision, deterministic=True)
            for seed in range(4):
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
                trainer.step(own_part(joined_batch(seed)))
            assert optimizer.state[model.down.weight]["step"] > 0
            results.append(eager.snapshot(model, optimizer))
        for result in results[1:]:
            eager.assert_identical(result, results[0])


def in_eight_bits(device, folder):
    """A frozen layer, a quantized one and a trainable one round as they do whole."""
    if not has_fp8:
        return
    results = []
    for level in ("none", "weights"):
        torch.manual_seed(0)
        first, frozen, last = (nn.Linear(128, 128, bias=False, dtype=torch.bfloat16) for _ in range(3))
        layers = first, frozen.requires_grad_(False), Coded("nf4", 128, 128), last
        model = nn.Sequential(*(module for layer in layers for module in (layer, nn.Tanh())))
        optimizer, batch = eager.adamw(model), {"x": torch.randn(ROWS, 128)}
        options = {"precision": "fp8", "deterministic": True}
        trainer = compile_sharded(level, model, optimizer, device, batch, square_loss, **options)
        assert len(trainer.plan.fp8_weights) == 3
        for _ in range(2):
            trainer.step(own_part(batch))
        results.append(eager.snapshot(model, optimizer))
    eager.assert_identical(*results)


def elementwise_rules_gather_nothing(device, folder):
    """Nor do those that scale blocks. Only the two weights are gathered."""
    for kind in (quipc.AdamW8bit, torch.optim.RMSprop):
        results = []
        for level in ("none", "weights"):
            torch.manual_seed(0)
            model = nn.Sequential(nn.Linear(64, 128, bias=False), nn.Tanh(), nn.Linear(128, 64, bias=False))
            optimizer, batch = kind(model.parameters(), lr=1e-3), {"x": torch.randn(ROWS, 64)}
            trainer = compile_sharded(level, model, optimizer, device, batch, square_loss, deterministic=True)
            for _ in range(3):
                trainer.step(own_part(batch))
            results.append(eager.snapshot(model, optimizer))
        eager.assert_identical(*results)
        assert sum(row.kind == "all_gather" for row in trainer.profile(own_part(batch)).kernels) == 2


def uses_and_edits(device, folder):
    pair = KEPT["weights"]
    model, twin, trainer = pair.model, pair.twin, pair.trainer
    assert model.down.weight.is_cpu
    pair.step(3)
    # Neither a step nor another program reads the other ranks' shards.
    with mock.patch.object(Source, "read", side_effect=AssertionError):
        pair.step(4)
        batch = joined_batch(5, length=4)
        eager.assert_close(trainer.evaluate(own_part(batch)), eager.loss_of(twin, loss_fn, batch))
    assert trainer.plan.sharding == "weights"
    with torch._C.DisableTorchFunction(), pytest.raises(RuntimeError, match="went straight to C"):
        torch.sum(model.down.weight)  # which then looks nothing up, like an extension
    if RANK == 0:
        torch.save(model.state_dict(), folder / "weights.pt")
        eager.assert_close(torch.load(folder / "weights.pt"), dict(twin.state_dict()))
    dist.barrier()
    trainer.verify(own_part(batch))
    kinds = {row.kind for row in trainer.profile(own_part(joined_batch(0))).kernels}
    assert kinds >= {"all_gather", "reduce_scatter"}

    # The first rank's edits reach the others, whose own are undone.
    for edited, optimizer in [(twin, pair.theirs[0]), (model, pair.ours[0])][: 1 + (RANK == 0)]:
        edited.up.weight.data.mul_(0.5)
        edited.base.weight.data.mul_(2)
        optimizer.state[edited.down.weight]["exp_avg"].zero_()
    if RANK:
        model.gate.weight.data.zero_()
        pair.ours[0].state[model.embedding.weight]["exp_avg_sq"].fill_(1)
    pair.step(5)
    pair.check()

    # An alias follows the steps, and what was replaced keeps its values.
    alias, replaced = model.state_dict()["down.weight"], pair.ours[0].state[model.down.weight]["exp_avg"]
    expected = pair.theirs[0].state[twin.down.weight]["exp_avg"]
    for optimizer in pair.ours + pair.theirs:
        optimizer.state.clear()
    pair.step(6)
    eager.assert_close({"alias": alias, "replaced": replaced}, {"alias": twin.down.weight, "replaced": expected})
    del alias

    # The step compiles anew, from the shards of the old one.
    pair.step(7)
    for edited in (model, twin):
        edited.gate.requires_grad_(False)
    pair.step(8)
    pair.check()


def quantized_base(device, folder):
    if RANK == 0:
        torch.manual_seed(0)
        tiny.llama(num_hidden_layers=1).save_pretrained(folder / "llama")
    dist.barrier()
    torch.manual_seed(0)
    model = tiny.lora(quipc.load_model(folder / "llama", device="cpu", quantize="nf4", dtype=torch.float32)).train()
    twin, batch = eager.twin(model, device), tiny.tokens(RANKS, 8)
    whole = sum(tensor.nbytes for tensor in model.buffers())
    trainer = compile_sharded("weights", model, eager.sgd(model), device, batch, tiny.lm_loss)
    assert trainer.plan.devices[0].frozen_bytes < 0.6 * (whole + model.lm_head.weight.nbytes)
    for _ in range(2):
        eager.assert_close(trainer.step(own_part(batch)).loss, eager.step(twin, tiny.lm_loss, batch, eager.sgd(twin)))
    if RANK == 0:
        prompt = batch["input_ids"][:1].to(device)
        ours, theirs = (own.eval().generate(input_ids=prompt, max_new_tokens=4) for own in (model, twin))
        assert torch.equal(ours, theirs)
    eager.assert_close(eager.snapshot(model), eager.snapshot(twin))


def wait_for(path):
    while not path.exists():
        time.sleep(0.05)


def a_rank_ends_and_then_dies(device, folder):
    """Its script ends first, and it still serves its shards. It then dies inside a step of each level.

    On the CPU one more step has come as far as gathering its updated weights.
    """
    pair, dying, errors = Pair("weights", device), folder / f"dying.{RANKS}", {}
    pair.step(0)
    before = {level: eager.snapshot(KEPT[level].model) for level in LEVELS[:2]}
    steps = [*LEVELS, "gathering"] if device == "cpu" else LEVELS
    arrived, make_reducer = threading.Barrier(len(steps) + 1), Ranks.all_reducer

    def run(real, *arguments):
        arrived.wait()
        wait_for(dying)
        if RANK == 1:
            os._exit(0)  # after a failure torchrun would end the other ranks
        return real(*arguments)

    def reduce(real, stage, tensor, reduction):
        return (functools.partial(run, real) if tensor.dtype == torch.uint8 else real)(stage, tensor, reduction)

    def step(name):
        trainer = KEPT[name].trainer
        if name in LEVELS:
            trainer._runtime.run = functools.partial(run, trainer._runtime.run)
        with pytest.raises(quipc.Error) as raised:
            assert trainer.step(own_part(joined_batch(0))).skipped
        errors[name] = str(raised.value)

    if "gathering" in steps:
        with mock.patch.object(Ranks, "all_reducer", lambda *given: functools.partial(reduce, make_reducer(*given))):
            KEPT["gathering"] = Pair("optimizer", device)
        alias = KEPT["gathering"].model.down.weight.detach()
    threads = [threading.Thread(target=step, args=[name], daemon=True) for name in steps]
    for thread in threads:
        thread.start()
    arrived.wait()
    if RANK == 1:
        KEPT["last"] = pair
        return
    if RANK == 0:
        while 1 not in quipc._devices.ranks.ended:
            time.sleep(0.05)
        eager.assert_close(eager.snapshot(pair.model), eager.snapshot(pair.twin))
        dying.touch()
    for thread in threads:
        thread.join()
    for name in steps:
        assert "another rank has stalled or died" in errors[name]
    for level, weights in before.items():
        eager.assert_identical(eager.snapshot(KEPT[level].model), weights)
    if "gathering" in steps:
        assert alias.isnan().all()
        model = KEPT["gathering"].model
        for _ in ("with the trainer", "without"):
            with pytest.raises(quipc.Error, match="may have left the weights half gathered"):
                torch.save(model.state_dict(), folder / "wrong.pt")
            KEPT["gathering"] = None
            gc.collect()
    if RANK == 0:
        with pytest.raises(quipc.Error, match=f"cannot reach all {RANKS} ranks"):
            torch.sum(KEPT["weights"].model.down.weight)
    (folder / f"a_rank_ends_and_then_dies.{RANKS}.{RANK}").touch()
    os._exit(0)  # so the ranks that wait for this one learn of it


# A trainer of each level, for the later scenarios.
KEPT = {}

if __name__ == "__main__":
    device_name, output, *scenarios = sys.argv[1:]
    if device_name == "cuda" and torch.cuda.device_count() < RANKS:
        # NCCL takes two ranks on one GPU only if they seem to be on different machines.
        os.environ.update(NCCL_HOSTID=f"rank{RANK}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    elif device_name == "cuda":
        torch.cuda.set_device(RANK)
        eager.devices = lambda device, stages: [f"cuda:{RANK}"] * stages
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    for scenario in scenarios:
        globals()[scenario](device_name, Path(output))
        (Path(output) / f"{scenario}.{RANKS}.{RANK}").touch()
