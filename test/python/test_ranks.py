"""Two ranks under torchrun: Gloo on the CPU, and NCCL on a GPU. The checks are in rank_scenarios.py."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import eager
import quipc
import tiny_models as tiny

# In the order in which they must run.
SCENARIOS = [
    "without_a_process_group",
    "with_stages",
    "traced_optimizers",
    "dropout_and_checkpoints",
    "sizes_and_buffers",
    "python_state",
    "connecting_again",
    "short_averaged_batch",
    "lengths_without_buckets",
    "different_programs",
    "a_rank_dies",
]


def test_two_ranks_train_as_one_process_on_the_joined_batch(device, tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    process = subprocess.run(
        [*launcher, "--nproc-per-node=2", Path(__file__).with_name("rank_scenarios.py"), device, tmp_path, *SCENARIOS],
        env={**os.environ, "QUIPC_TIMEOUT": "120", "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert [scenario for scenario in SCENARIOS if not (tmp_path / f"{scenario}.0").exists()] == []


def test_a_launchers_half_set_environment_never_trains_alone(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(quipc.Error, match=r"cannot reach all 2 ranks.*RANK"):
        eager.compile_step(tiny.mlp(), tiny.class_loss, tiny.samples(), "cpu")
    with torch.device("meta"):
        model = tiny.mlp()
    assert eager.compile_step(model, tiny.class_loss, tiny.samples(), "cpu").plan.ranks == 2
