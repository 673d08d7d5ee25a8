"""Hadamard transforms at the widths of real models, where a row fills a block's memory or exceeds it."""

import pytest
import torch
from torch import nn

import quipc
from quipc._quant.ops import hadamard

# The error of a forward and a backward transform in turn.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


class Transforms(nn.Module):
    def __init__(self, sizes, dtype):
        super().__init__()
        self.scales = nn.ParameterList(torch.randn(size) for size in sizes)
        self.dtype = dtype

    def forward(self, batch):
        return sum(
            (hadamard((x * scale).to(self.dtype), False) * weights).square().sum()
            for scale, (x, weights) in zip(self.scales, (pair.unbind(1) for pair in batch), strict=True)
        )


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_gradients_through_long_rows_match_f64(device, dtype):
    if device == "cpu" and dtype != torch.float32:
        pytest.skip("the CPU transforms every narrower type in f32")
    on_gpu = (4096, 5120, 8192, 11008, 12288, 13824, 22016, 35840, 44032, 65536)
    sizes, rows = ((57344,), 2) if device == "cpu" else ((*on_gpu, 57344), 96)
    torch.manual_seed(0)
    with torch.device(device):
        model, batch = Transforms(sizes, dtype), [torch.randn(rows, 2, size) for size in sizes]
    optimizer = torch.optim.SGD(model.parameters())
    trainer = quipc.compile(model, Transforms.__call__, batch, optimizer, precision="fp32", devices=[device])
    gradients = trainer.gradients(batch)

    model.dtype = torch.float64
    model([pair.double() for pair in batch]).backward()
    for name, parameter in model.named_parameters():
        error = torch.dist(gradients[name], parameter.grad) / parameter.grad.norm()
        assert error < TOLERANCES[dtype], len(parameter)
