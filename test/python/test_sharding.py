"""Ranks that divide the state among them. What they check under torchrun is in sharding_scenarios.py."""

import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import eager
import finetuning
import quipc
import sharding_scenarios as scenarios

# In the order in which they must run.
SCENARIOS = [
    "each_level",
    "with_stages",
    "whole_matrices",
    "in_sixteen_bits",
    "in_eight_bits",
    "elementwise_rules_gather_nothing",
    "uses_and_edits",
    "quantized_base",
    "with_the_host",
    "a_rank_ends_and_then_dies",
]


def torchrun(ranks, *command):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    process = subprocess.run(
        [*launcher, f"--nproc-per-node={ranks}", *command],
        env={**os.environ, "QUIPC_TIMEOUT": "120", "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process


def launch(ranks, device, folder, names):
    process = torchrun(ranks, scenarios.__file__, device, folder, *names)
    assert [name for name in names if not (folder / f"{name}.{ranks}.0").exists()] == [], process.stderr


def test_sharded_ranks_train_as_one_process_and_resume_on_any_number(device, tmp_path):
    launch(2, device, tmp_path, SCENARIOS)
    if device == "cpu":
        launch(4, device, tmp_path, [SCENARIOS[0], SCENARIOS[-1]])
    pair = scenarios.Pair("none", device)
    for seed in range(6 if device == "cpu" else 3):
        scenarios.step_eagerly(pair.twin, pair.theirs, scenarios.joined_batch(seed))
    for level in scenarios.LEVELS:
        pair.trainer.load_checkpoint(tmp_path / f"{level}.{4 if device == 'cpu' else 2}")
        pair.check()
    pair.step(8)
    pair.check()


def test_finetune_shards_to_fit_and_saves_what_one_process_would(tmp_path):
    base = finetuning.save_model(tmp_path / "base", hidden_size=256, intermediate_size=512, num_hidden_layers=2)
    texts, whole, out = finetuning.write_texts(tmp_path / "texts.jsonl", 16), tmp_path / "whole", tmp_path / "out"
    options = "--steps 3 --batch-size 4 --lr 3e-3 --validation 0"
    assert finetuning.finetune(base, texts, whole, options) == 0
    arguments = finetuning.arguments(base, texts, out, f"{options} --samples 1 --memory-budget 16MB")
    printed = torchrun(2, "-m", "quipc", "finetune", *arguments).stdout
    assert "the gradients and the weights" in printed
    assert "  after: " in printed
    eager.assert_close(*(load_file(folder / "model.safetensors") for folder in (out, whole)), 1e-3)


def test_a_budget_shards_no_more_than_it_must(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "8")
    model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False, device="meta") for _ in range(16)))
    weights = sum(parameter.nbytes for parameter in model.parameters())

    def plan(budget):
        options = {"micro_batches": 2, "memory_budget": budget}
        batch = torch.ones(2, 1024)
        return eager.compile_step(model, lambda m, x: m(x).mean(), batch, "cpu", eager.adamw(model), **options).plan

    # The shares of the weights, the gradients and the moments that a rank holds.
    for level, shares in {
        "none": (1, 1, 2),
        "optimizer": (1, 9 / 8, 2 / 8),
        "gradients": (1, 1 / 8, 2 / 8),
        "weights": (1 / 8, 1 / 8, 2 / 8),
    }.items():
        planned = plan((sum(shares) + 0.5) * weights)
        (device,) = planned.devices
        assert (planned.sharding, planned.trainable["0.weight"]) == (level, (1024, 1024))
        assert ("the ranks shard" in str(planned)) == (level != "none")
        held = device.parameter_bytes, device.gradient_bytes, device.optimizer_bytes
        assert [size / weights for size in held] == pytest.approx(shares, rel=1e-3)
    with pytest.raises(quipc.MemoryBudgetError) as refusal:
        plan(weights / 2)
    assert refusal.value.least_bytes < weights
    assert plan(refusal.value.least_bytes).sharding == "weights"
