"""Tries ways to scale 8-bit operands on a pretrained model, in eager PyTorch."""

import dataclasses
import math
from typing import Any
from unittest import mock

import torch
from torch import nn

from table import Row

COLUMNS = {"recipe": "scales", "loss": "loss", "rise": "over fp32", "gradient_error": "gradient's error"}
BLOCK = 128
# The rows and columns that share a scale. None is all of them.
Extent = tuple[int | None, int | None]


@dataclasses.dataclass(frozen=True)
class Recipe:
    activations: Extent
    weights: Extent
    gradient_type: torch.dtype = torch.float8_e4m3fn
    # Whether the activations' scales are powers of two, as the weights' are.
    in_powers: bool = False


RECIPES = {
    "a tensor, gradients in e5m2": Recipe((None, None), (None, None), torch.float8_e5m2),
    "a tensor": Recipe((None, None), (None, None)),
    "a row in powers of two, and a weight": Recipe((1, None), (None, None), in_powers=True),
    "a row, and a weight (quipc's)": Recipe((1, None), (None, None)),
    "a row, and a weight's row": Recipe((1, None), (1, None)),
    "1 x 128, and 128 x 128": Recipe((1, BLOCK), (BLOCK, BLOCK)),
}


def _rounded(
    matrix: torch.Tensor, extent: Extent, in_powers: bool, dtype: torch.dtype = torch.float8_e4m3fn
) -> torch.Tensor:
    rows, columns = matrix.shape
    height, width = extent[0] or rows, extent[1] or columns
    padded = nn.functional.pad(matrix, (0, -columns % width, 0, -rows % height))
    blocks = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    scales = (blocks.abs().amax((1, 3), keepdim=True) / torch.finfo(dtype).max).clamp_min(1e-30)
    if in_powers:
        scales = scales.log2().ceil().exp2()
    rounded: torch.Tensor = ((blocks / scales).to(dtype).float() * scales).view(padded.shape)[:rows, :columns]
    return rounded


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, recipe: Recipe) -> torch.Tensor:
        ctx.recipe = recipe
        ctx.operands = _rounded(x, recipe.activations, recipe.in_powers), _rounded(weight, recipe.weights, True)
        result: torch.Tensor = ctx.operands[0] @ ctx.operands[1].T
        return result

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        recipe, (x, weight) = ctx.recipe, ctx.operands
        gradient = _rounded(gradient, recipe.activations, recipe.in_powers, recipe.gradient_type)
        return gradient @ weight, gradient.T @ x, None


def compare_recipes(model: Any, tokens: torch.Tensor) -> list[Row]:
    """For a model whose layers have no biases."""

    def differentiate() -> tuple[float, list[torch.Tensor]]:
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        return loss.item(), list(torch.autograd.grad(loss, list(model.parameters())))

    def norm(tensors: Any) -> float:
        return math.hypot(*(float(tensor.norm()) for tensor in tensors))

    exact_loss, exact = differentiate()
    rows: list[Row] = [{"recipe": "fp32", "loss": f"{exact_loss:.4f}"}]
    for name, recipe in RECIPES.items():

        def forward(layer: nn.Linear, x: torch.Tensor, recipe: Recipe = recipe) -> Any:
            if layer is model.lm_head:
                return x @ layer.weight.T
            return _Linear.apply(x.flatten(0, -2), layer.weight, recipe).unflatten(0, x.shape[:-1])  # type: ignore[no-untyped-call]

        with mock.patch.object(nn.Linear, "forward", forward):
            loss, gradients = differentiate()
        error = norm(map(torch.sub, gradients, exact)) / norm(exact)
        rise = f"{loss / exact_loss - 1:+.2%}"
        rows.append({"recipe": name, "loss": f"{loss:.4f}", "rise": rise, "gradient_error": f"{error:.1%}"})
    return rows
