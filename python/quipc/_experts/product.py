"""The routed product: a custom op for the compiler, and a loop over the experts for eager PyTorch."""

import torch
from torch.nn import functional


def product_dtype(x: torch.Tensor) -> torch.dtype:
    """The type in which a `Linear` would multiply x, and return it."""
    kind = x.device.type
    if x.dtype != torch.float64 and kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return x.dtype


def _loop(rows: torch.Tensor, matrices: torch.Tensor, choices: torch.Tensor, transpose: bool) -> torch.Tensor:
    order = choices.flatten().argsort(stable=True)
    sizes = torch.bincount(choices.flatten(), minlength=len(matrices)).tolist()
    groups = rows.expand(*choices.shape, -1).flatten(0, 1)[order].split(sizes)
    pairs = zip(groups, (matrices if transpose else matrices.mT).unbind(), strict=True)
    products = torch.cat([functional.linear(group, matrix) for group, matrix in pairs if len(group)])
    return products[order.argsort()].view(*choices.shape, -1)


_routed_product = torch.library.custom_op("quipc::routed_product", _loop, mutates_args=())


@_routed_product.register_fake
def _routed_result(rows: torch.Tensor, matrices: torch.Tensor, choices: torch.Tensor, transpose: bool) -> torch.Tensor:
    return rows.new_empty(*choices.shape, matrices.shape[1 if transpose else 2])


def routed_product(rows: torch.Tensor, matrices: torch.Tensor, choices: torch.Tensor) -> torch.Tensor:
    """`rows[token, pick] @ matrices[choices[token, pick]]`, under autocast like a `Linear`.

    `rows` may have one pick for all.
    """
    dtype = product_dtype(matrices)
    # Whichever way round the matrices lie in memory, so do their copies and gradients.
    transpose = matrices.stride(1) == 1 and matrices.stride(2) != 1
    multiply = _routed_product if torch.compiler.is_compiling() or rows.is_meta else _loop
    result: torch.Tensor = multiply(
        rows.to(dtype), (matrices.mT if transpose else matrices).to(dtype), choices, transpose
    )
    return result
