"""Gives eager PyTorch's products the roundings of the precision fp8."""

from collections.abc import Callable, Collection
from typing import Any

import torch

from quipc._experts.product import product_dtype
from quipc._support import private

_LARGEST = torch.finfo(torch.float8_e4m3fn).max
_LEAST_SCALE = 2.0**-50
# Where each product takes its input. The weight follows it.
_INPUT_POSITIONS = {"addmm": 1} | dict.fromkeys(("linear", "matmul", "mm", "grouped_mm", "grouped_mm_fallback"), 0)


def rounded(tensor: torch.Tensor, *, by_row: bool, dither: float = 1.0) -> torch.Tensor:
    """To e4m3 times a scale for each row, or else times `dither` and one power of two. The result is bf16."""
    wide = tensor.detach().float()
    scale = (wide.abs().amax(-1, keepdim=True) / _LARGEST).clamp_min(_LEAST_SCALE)
    if not by_row:
        scale = scale.amax().log2().ceil().exp2() * dither
    return ((wide / scale).to(torch.float8_e4m3fn).float() * scale).bfloat16()


class _Product(torch.autograd.Function):
    """It keeps the operands as they were given, since a weight takes no memory that way, and rounds them again."""

    @staticmethod
    def _round(operands: tuple[torch.Tensor, ...], dither: float) -> list[torch.Tensor]:
        x, weight, *biases = operands
        pair = rounded(x, by_row=True), rounded(weight, by_row=False, dither=dither)
        return [*pair, *(bias.detach().bfloat16() for bias in biases)]

    @staticmethod
    def forward(
        ctx: Any, multiply: Callable[..., torch.Tensor], dither: float, *operands: torch.Tensor
    ) -> torch.Tensor:
        ctx.multiply, ctx.dither = multiply, dither
        ctx.save_for_backward(*operands)
        return multiply(*_Product._round(operands, dither))

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        leaves = _Product._round(ctx.saved_tensors, ctx.dither)
        wanted = [leaf.requires_grad_() for leaf, needs in zip(leaves, ctx.needs_input_grad[2:], strict=True) if needs]
        with torch.enable_grad():
            parts = iter(torch.autograd.grad(ctx.multiply(*leaves), wanted, rounded(gradient, by_row=True)))
        return tuple(next(parts) if needs else None for needs in ctx.needs_input_grad)


def multiply_in_fp8(
    func: Callable[..., Any],
    args: list[Any],
    kwargs: dict[str, Any],
    shapes: Collection[tuple[int, int]],
    dithers: torch.Generator | None,
) -> torch.Tensor | None:
    """None unless the call is a bf16 product with matrices of one of those `shapes`, either way round.

    With `dithers`, a trainable weight is rounded as in some later step.
    """
    name = getattr(func, "__name__", "").partition(".")[0].lstrip("_").removesuffix("__")
    if name == "linear" and "bias" in kwargs:
        args, kwargs = [*args, kwargs["bias"]], {key: value for key, value in kwargs.items() if key != "bias"}
    position = _INPUT_POSITIONS.get(name)
    if position is None or len(args) < position + 2:
        return None
    x, weight = args[position : position + 2]
    is_weight = weight.dim() == (3 if "grouped" in name else 2)
    sizes = tuple(weight.shape[-2:])
    if not is_weight or not (sizes in shapes or sizes[::-1] in shapes) or product_dtype(x) != torch.bfloat16:
        return None
    places = [position, position + 1]
    places += [place for place in (0, 2) if place not in places and place < len(args) and _is_float(args[place])]

    def multiply(*operands: torch.Tensor) -> torch.Tensor:
        given = dict(zip(places, operands, strict=True))
        result: torch.Tensor = func(*(given.get(place, value) for place, value in enumerate(args)), **kwargs)
        return result

    operands = [args[place] for place in places]
    # The closure must not keep a decoded weight alive.
    args = [None if place in places else value for place, value in enumerate(args)]
    with private.without_torch_function():
        dither = 1 + float(torch.rand((), generator=dithers, device="cpu")) if dithers and weight.requires_grad else 1.0
        product: torch.Tensor = _Product.apply(multiply, dither, *operands)  # type: ignore[no-untyped-call]
    return product


def _is_float(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()
