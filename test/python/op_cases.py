"""Runs many small functions as one model, since each compile takes seconds.

A case is a function whose argument names choose its tensors from PARAMETERS and BATCH. The loss is the sum of every
result times a trainable probe, so the probe's gradient shows the result, and a failure can name its case.
"""

import copy
import inspect

import torch
from torch import nn

from eager import compile_step, to_device

PARAMETERS = {
    **dict.fromkeys(["x", "y", "z"], lambda: torch.randn(3, 4)),
    **dict.fromkeys(["t", "u"], lambda: torch.randn(2, 3, 4)),
    **dict.fromkeys(["v", "w"], lambda: torch.randn(4)),
    **dict.fromkeys(["query", "key", "value"], lambda: torch.randn(2, 4, 3, 4)),
    "image": lambda: torch.randn(2, 4, 7, 6),
    "volume": lambda: torch.randn(2, 4, 5, 4, 3),
    "filters": lambda: torch.randn(4, 4, 3, 2, 3),
    "c": lambda: torch.randn(3),
    "m": lambda: torch.randn(4, 5),
    "s": lambda: torch.randn(()),
    "positive": lambda: torch.rand(3, 4) + 0.5,
    "unit": lambda: torch.rand(3, 4) * 0.8 + 0.1,
    "kinks": lambda: torch.tensor([[-3.0, -1, 0, 0], [1, 3, 6, 6], [0.5, 1.5, 2.5, -0.5]]),
    "extremes": lambda: torch.tensor([-800.0, -30, 30, 800]),
}

BATCH = {
    "two": torch.tensor([2]),
    "rows": torch.tensor([2, 0, 2, 1, 2]),
    "order": torch.tensor([2, 0]),
    "labels": torch.tensor([3, 0, 2]),
    "padded": torch.tensor([3, -100, 1]),
    "grid": torch.tensor([[0, 2, 1, 2], [1, 1, 0, 2]]),
    "signed": torch.tensor([-7, -1, 0, 5]),
    "mask": torch.tensor([[1, 0, 1, 1], [0, 0, 1, 0], [1, 1, 1, 0]], dtype=torch.bool),
}


def _results(function, tensors):
    results = function(*(tensors[name] for name in inspect.signature(function).parameters))
    return results if isinstance(results, tuple | list) else [results]


class Case(nn.Module):
    def __init__(self, function, dtype):
        super().__init__()
        self.function = function
        names = [name for name in inspect.signature(function).parameters if name in PARAMETERS]
        self.inputs = nn.ParameterDict({name: PARAMETERS[name]().to(dtype) for name in names})
        with torch.autocast("cpu", enabled=dtype != torch.float64):
            results = _results(function, {**copy.deepcopy(BATCH), **self.inputs})
        self.probes = nn.ParameterList(torch.randn(result.shape, dtype=dtype) for result in results)

    def forward(self, batch):
        results = _results(self.function, {**batch, **self.inputs})
        # A gradient that is only a constant times a cast of a 16-bit result would skip that result's rounding.
        return batch["two"][0] * sum((result * probe).sum() for result, probe in zip(results, self.probes, strict=True))


def _loss(model, batch):
    with torch.device(batch["mask"].device):
        return sum(case(batch) for case in model.values())


def _complete(model, gradients):
    """A tensor without a gradient has one of zeros."""
    return {
        name: torch.zeros(parameter.shape, dtype=parameter.dtype)
        if gradients.get(name) is None
        else gradients[name].detach().cpu().clone()
        for name, parameter in model.named_parameters()
    }


class Compiled:
    def __init__(self, cases, device, dtype=torch.float64, precision="fp32"):
        self.model = nn.ModuleDict({f"{name}_": Case(case, dtype) for name, case in cases.items()}).to(device)
        self.batch = to_device(BATCH, device)
        self.trainer = compile_step(self.model, _loss, self.batch, device, precision=precision, allow_unused=True)

    def gradients(self):
        return _complete(self.model, self.trainer.gradients(self.batch))

    def eager_gradients(self, functions=None):
        """`functions` may replace the cases' own."""
        model = copy.deepcopy(self.model).cpu()
        for name, function in (functions or {}).items():
            model[f"{name}_"].function = function
        _loss(model, copy.deepcopy(BATCH)).backward()
        return _complete(model, {name: parameter.grad for name, parameter in model.named_parameters()})

    def slopes(self, step=1e-6):
        """Each case's slope in a random direction: from its gradients, and by central differences of its results."""
        start = {name: parameter.detach().cpu().clone() for name, parameter in self.model.named_parameters()}
        directions = {name: torch.randn_like(tensor) for name, tensor in start.items() if ".inputs." in name}

        def gradients_at(distance):
            for name, direction in directions.items():
                self.model.get_parameter(name).data.copy_(start[name] + distance * direction)
            self.trainer.refresh()
            return self.gradients()

        ahead, behind, here = gradients_at(step), gradients_at(-step), gradients_at(0)
        analytic, numeric = ({name: torch.zeros((), dtype=torch.float64) for name in self.model} for _ in range(2))
        for name in start:
            case = name.split(".")[0]
            if name in directions:
                analytic[case] += (here[name] * directions[name]).sum()
            else:
                numeric[case] += ((ahead[name] - behind[name]) * start[name]).sum() / (2 * step)
        return analytic, numeric


def assert_all_close(actual, expected, tolerance):
    assert expected
    assert actual.keys() == expected.keys()
    wrong = {
        name: float((actual[name] - expected[name]).abs().max())
        for name in expected
        if not torch.allclose(actual[name], expected[name], rtol=tolerance, atol=tolerance)
    }
    assert not wrong, wrong


def check_cases(device, smooth, pytorch_only=None, references=None):
    """Checks results and gradients in f64. For `pytorch_only`, differences would not give PyTorch's gradient."""
    compiled = Compiled(smooth | (pytorch_only or {}), device)
    assert_all_close(compiled.gradients(), compiled.eager_gradients(references), 1e-10)
    analytic, numeric = ({name: slopes[f"{name}_"] for name in smooth} for slopes in compiled.slopes())
    assert_all_close(analytic, numeric, 1e-6)
