"""Exports the model that the C and libtorch examples train. Usage: export_classifier.py classifier.pt2"""

import sys

import torch
from torch import nn
from torch.nn import functional as F

import quipc


def build_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 4))


def loss_fn(model: nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    return F.cross_entropy(model(batch["points"]), batch["labels"])


def export(path: str) -> None:
    batch = {"points": torch.zeros(64, 2), "labels": torch.zeros(64, dtype=torch.int64)}
    quipc.export(build_model(), loss_fn, batch, path, precision="fp32")


if __name__ == "__main__":
    export(sys.argv[1])
