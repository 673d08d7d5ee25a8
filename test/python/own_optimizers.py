"""Optimizers as users write them."""

import math
from math import sqrt

import torch
from torch.optim import Optimizer


class Lion(Optimizer):
    """On lists of tensors."""

    def __init__(self, parameters, lr=1e-3, betas=(0.9, 0.99), decay=0.1):
        super().__init__(parameters, {"lr": lr, "betas": betas, "decay": decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            weights = [p for p in group["params"] if p.grad is not None]
            gradients = [p.grad for p in weights]
            averages = [self.state[p].setdefault("average", torch.zeros_like(p)) for p in weights]
            directions = torch._foreach_lerp(averages, gradients, 1 - group["betas"][0])
            torch._foreach_mul_(directions, 1e3)
            torch._foreach_tanh_(directions)  # a sign would turn rounding into whole steps
            torch._foreach_mul_(weights, 1 - group["lr"] * group["decay"])
            torch._foreach_add_(weights, directions, alpha=-group["lr"])
            torch._foreach_lerp_(averages, gradients, 1 - group["betas"][1])


class Quirky(Optimizer):
    """Python numbers as state, `.data`, views, branches on values, and a rate for each position."""

    def __init__(self, parameters, lr=1e-2):
        super().__init__(parameters, {"lr": lr, "momentum": 0.8, "period": 3, "max_grad_norm": 0.3})
        self.falloff = 0.9

    def step(self, closure=None):
        for group in self.param_groups:
            for position, p in enumerate(group["params"]):
                if p.grad is None:
                    continue
                gradient, state = p.grad.data, self.state[p]
                if gradient.norm() > group["max_grad_norm"]:
                    gradient = gradient * (group["max_grad_norm"] / gradient.norm().item())
                if not state:
                    state.update(step=0, slow=p.data.clone(), velocity=gradient.clone(), kind="quirky", size=1.0)
                else:
                    state["velocity"].mul_(group["momentum"]).add_(gradient)
                state["step"] += 1
                state["size"] = 0.5 * state["size"] + 0.5 * max(gradient.abs().max().item(), 0.01)
                rate = (
                    float(group["lr"]) * self.falloff**position * math.cos(0.01 * state["step"]) / sqrt(state["size"])
                )
                p.data.add_(state["velocity"], alpha=-rate)
                if p.dim() == 2:
                    for half in p.data.t().chunk(2):
                        half.sub_(half.mean(1).unsqueeze_(1) * torch.tensor(0.1))
                if state["step"] % group["period"] == 0:
                    state["slow"].lerp_(p.data, 0.5)
                    p.data = state["slow"].clone()


class Plain(Optimizer):
    """Hands each parameter to a function."""

    def __init__(self, parameters, update):
        super().__init__(parameters, {"lr": 0.1})
        self.update, self.calls = update, 0

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                self.update(self, group, p)
