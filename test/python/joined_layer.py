"""A model that is just large enough for a GEMM with an epilogue, its data from a formula, and ways to run it."""

import os

import safetensors.torch
import torch
from torch import nn
from torch.nn import functional as F

import native
import quipc
from native import BUILD, QUIPC

ROWS, STEPS = 6400, 4
OPTIMIZER = "--optimizer=sgd", "--lr=0.5"
STAND_IN = BUILD / "runtime/tests/recording/libnccl.so.2"
# The first line of a cache's entry that names an alternative counts. The last one joins the most.
APART, JOINED = "0", "2\n1"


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


def train_on_cpu(archive, folder):
    artifact = native.compile_archive(archive, folder / "cpu.quip", *OPTIMIZER)
    flags = *write_inputs(folder), "--out", folder / "out", f"--steps={STEPS}"
    return native.losses_in(native.run(QUIPC, "train", artifact, *flags))


def train_each_way(artifact, folder, steps, **variables):
    """Returns the losses and the launches, by the way that the choices were made."""
    inputs, cache, log = write_inputs(folder), folder / "cache", folder / "launches"
    environment = os.environ | variables | {"QUIPC_CACHE_DIR": str(cache), "QUIPC_LAUNCH_LOG": str(log)}
    outcomes = {}
    for way in ("timed", APART, JOINED):
        for entry in cache.glob("algorithms/*"):
            entry.write_text(way)
        log.write_text("")
        flags = "--out", folder / f"out{len(outcomes)}", f"--steps={steps}"
        output = native.run(QUIPC, "train", artifact, *inputs, *flags, env=environment)
        outcomes[way] = native.losses_in(output), log.read_text().splitlines()
    return outcomes


def record_each_way(artifact, folder):
    outcomes = train_each_way(artifact, folder, 1, LD_PRELOAD=str(STAND_IN), QUIPC_CUDA="13")
    return outcomes[APART][1], outcomes[JOINED][1]


def find_joined(launches):
    (launch,) = (launch for launch in launches if launch.startswith("joined_"))
    return launch
