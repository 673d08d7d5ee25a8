"""A model that is just large enough for a GEMM with an epilogue, and its data, which a formula gives.

Run as a script, this file freezes its artifact and its losses in the folder that it is given.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import safetensors.torch
import torch
from torch import nn
from torch.nn import functional as F

import quipc

ROWS, STEPS = 6400, 4
OPTIMIZER = "--optimizer=sgd", "--lr=0.5"


class JoinedLayer(nn.Module):
    """Its second layer is a sum of two GEMMs and a bias, with an activation behind it."""

    def __init__(self):
        super().__init__()
        self.first, self.base, self.head = nn.Linear(8, 512), nn.Linear(512, 1024), nn.Linear(1024, 8)
        self.down, self.up = nn.Linear(512, 16, bias=False), nn.Linear(16, 1024, bias=False)
        for seed, parameter in enumerate(self.parameters()):
            parameter.data = scatter(parameter.shape, seed) * parameter.shape[-1] ** -0.5

    def forward(self, x):
        hidden = self.first(x).tanh()
        return self.head(F.gelu(self.base(hidden) + self.up(self.down(hidden))))


def scatter(shape, seed):
    """Numbers in [-1, 1) that no version of PyTorch changes."""
    counts = torch.arange(torch.Size(shape).numel()) + 7919 * seed
    return (counts * counts * 31 % 8191 / 4096 - 1).view(shape)


def loss_fn(model, batch):
    return F.mse_loss(model(batch["x"]).float(), batch["x"].flip(1))


def write_inputs(folder):
    """Returns the flags of `quipc train` that name them."""
    safetensors.torch.save_file(JoinedLayer().state_dict(), folder / "weights.safetensors")
    safetensors.torch.save_file({"x": scatter((STEPS, ROWS, 8), 99)}, folder / "batches.safetensors")
    return "--weights", folder / "weights.safetensors", "--data", folder / "batches.safetensors"


def export(archive):
    quipc.export(JoinedLayer(), loss_fn, {"x": scatter((ROWS, 8), 99)}, archive, precision="bf16")
    return archive


def freeze(folder):
    """The losses are the CPU target's, which runs the same program."""
    command = Path(quipc.__file__).parent / "_native/bin/quipc"
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        archive = export(work / "joined.pt2")
        for target in ("cuda", "cpu"):
            flags = f"--target={target}", "--gpu-arch=90", *OPTIMIZER
            subprocess.run([command, "compile", archive, "-o", work / f"{target}.quip", *flags], check=True)
        train = command, "train", work / "cpu.quip", *write_inputs(work), "--out", work / "out", f"--steps={STEPS}"
        subprocess.run(train, check=True)
        shutil.copy(work / "cuda.quip", folder / "joined.quip")
        losses = [json.loads(line)["loss"] for line in (work / "out/metrics.jsonl").read_text().splitlines()]
    (folder / "joined-losses.json").write_text(json.dumps(losses) + "\n")


if __name__ == "__main__":
    freeze(Path(sys.argv[1]))
