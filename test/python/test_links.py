"""The links between stages, on several GPUs where there are several, and else on one that they share."""

import collections
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from torch import nn

import eager
import quipc
import tiny_models as tiny

pytestmark = pytest.mark.cuda


# Python's own check that all ranks make a call has passed, so only NCCL's all-reduce can find the rank missing.
A_RANK_VANISHES = """
import gc, os, time, pytest, torch, eager, quipc
rank = int(os.environ["RANK"])
if torch.cuda.device_count() == 1:
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
model, batch = torch.nn.Linear(4, 4), torch.ones(2, 4)
device = f"cuda:{rank % torch.cuda.device_count()}"
trainer = quipc.compile(model, lambda m, x: m(x).mean(), batch, eager.sgd(model), devices=[device])
assert not trainer.step(batch).skipped
if rank:
    trainer._runtime.run = lambda *arguments: os._exit(0)
before, start = eager.snapshot(model), time.monotonic()
with pytest.raises(quipc.Error, match="another rank has stalled or died.*not applied"):
    trainer.step(batch).loss
eager.assert_identical(eager.snapshot(model), before)
del trainer
gc.collect()
assert time.monotonic() - start < 1.5 * float(os.environ["QUIPC_TIMEOUT"])
print("survived")
"""


def deep_mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(24, 64), *(nn.Sequential(nn.Tanh(), nn.Linear(64, 64)) for _ in range(7)))


def on_stages(model, loss_fn, batch, stages, precision="fp32", **options):
    devices = [f"cuda:{stage % torch.cuda.device_count()}" for stage in range(stages)]
    return quipc.compile(model, loss_fn, batch, eager.sgd(model, 0.01), devices=devices, precision=precision, **options)


@pytest.mark.exclusive  # each wait would last for other processes' time slices
def test_ten_thousand_steps_give_one_devices_values_through_both_kinds_of_link(monkeypatch):
    # Each has a scale of its own, so that a stale message shows in the gradient's norm.
    batches = [(inputs * scale, labels) for scale in range(1, 8) for inputs, labels in [tiny.samples(32)]]

    def train(stages, link):
        monkeypatch.setenv("QUIPC_LINK", link)
        trainer = on_stages(deep_mlp(), tiny.class_loss, batches[0], stages, micro_batches=4, deterministic=True)
        results = [trainer.step(batches[step % len(batches)]) for step in range(10_000)]
        return torch.tensor([(result.loss, result.grad_norm) for result in results], dtype=torch.float64)

    staged = train(4, "staged")
    if torch.cuda.device_count() == 1 or torch.cuda.can_device_access_peer(0, 1):
        assert torch.equal(train(4, "peer"), staged)
    torch.testing.assert_close(staged, train(1, "staged"), rtol=1e-3, atol=0)


@pytest.mark.parametrize("link", ["peer", "staged"])
def test_a_step_is_one_launch_on_each_device(link, monkeypatch):
    if link == "peer" and torch.cuda.device_count() > 1 and not torch.cuda.can_device_access_peer(0, 1):
        pytest.skip("these GPUs have no peer access")
    monkeypatch.setenv("QUIPC_LINK", link)
    model, batch = tiny.llama(num_hidden_layers=8), tiny.tokens(8, 128)
    trainer = on_stages(model, tiny.lm_loss, batch, 8, "bf16", micro_batches=8)
    trainer.verify(batch)
    trainer.step(batch)  # PyTorch has had the weights in its hands, so this one also refreshes their copies
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        assert not any(result.skipped for result in [trainer.step(batch) for _ in range(3)])
    # `profile.events()` merges calls of one name that overlap, as those of the launching threads do.
    calls = collections.Counter(event.name() for event in profile.profiler.kineto_results.events())
    assert calls["cudaGraphLaunch"] == 3 * 8
    assert not [
        name for name in calls if name.startswith(("cudaGraphInstantiate", "cudaLaunch", "cuLaunch", "cudaMalloc"))
    ]


def test_pytorch_may_free_memory_and_load_kernels_while_stages_wait():
    model, batch = deep_mlp(), tiny.samples(32)
    twin = eager.twin(model, "cuda")
    trainer = on_stages(model, tiny.class_loss, batch, 4, micro_batches=4)
    for never_loaded in (torch.erfinv, torch.i0, torch.digamma, torch.sinc):
        torch.cuda._sleep(20_000_000)
        result = trainer.step(batch)
        never_loaded(torch.rand(1 << 24, device="cuda"))
        torch.cuda.empty_cache()
        eager.assert_close(result.loss, eager.step(twin, tiny.class_loss, batch, eager.sgd(twin, 0.01)))


def test_a_stage_that_takes_too_long_is_named_and_changes_nothing(monkeypatch):
    monkeypatch.setenv("QUIPC_TIMEOUT", "0.05")
    with torch.device("cuda"):
        model = nn.Sequential(nn.Linear(24, 8), nn.Linear(8, 8192), *[nn.Linear(8192, 8192), nn.Tanh()] * 8)
        batch = tiny.samples(8192)
    trainer = on_stages(model, tiny.class_loss, batch, 2, placement={"1": 1}, deterministic=True)
    before = eager.snapshot(model)
    with pytest.raises(quipc.Error, match=r"stage 1 \(cuda:\d\) has stalled.*not applied"):
        trainer.step(batch).loss  # noqa: B018
    with pytest.raises(quipc.Error, match="has stalled"):
        trainer.step(batch)
    eager.assert_identical(eager.snapshot(model), before)


def test_a_rank_that_dies_within_a_step_is_an_error_on_the_other():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    process = subprocess.run(
        [*launcher, "--nproc-per-node=2", "--no-python", sys.executable, "-c", A_RANK_VANISHES],
        cwd=Path(__file__).parent,
        env={**os.environ, "QUIPC_TIMEOUT": "15", "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert "survived" in process.stdout


@pytest.mark.parametrize("stages", [1, 4])
def test_ctrl_c_ends_a_wait_and_loses_nothing(stages):
    model, batch = deep_mlp(), tiny.samples(32)
    twin = eager.twin(model, "cuda")
    trainer = on_stages(model, tiny.class_loss, batch, stages, micro_batches=4)
    expected = eager.step(twin, tiny.class_loss, batch, eager.sgd(twin, 0.01))
    torch.cuda._sleep(5_000_000_000)  # at least two seconds
    result = trainer.step(batch)
    start = time.perf_counter()
    threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        result.loss  # noqa: B018
    assert time.perf_counter() - start < 1.5
    eager.assert_close(result.loss, expected)


@pytest.mark.parametrize("pinned", [False, True])
def test_a_large_host_batch_may_be_overwritten_once_step_returns(pinned):
    def loss_fn(model, batch):
        return (model(batch[:, :8]) * batch.mean(1, keepdim=True)).square().mean()

    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    twin, batch = eager.twin(model, "cuda"), torch.empty(4, 10_000_001, pin_memory=pinned)
    trainer = on_stages(model, loss_fn, batch, 2, micro_batches=2)
    values = (1.0, 2.0, 0.5, 3.0)
    results = [trainer.step(batch.fill_(value)) for value in values]
    for value, result in zip(values, results, strict=True):
        eager.assert_close(result.loss, eager.step(twin, loss_fn, torch.full((4, 8), value), eager.sgd(twin, 0.01)))
