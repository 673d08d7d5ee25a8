"""Lets PyTorch spell out, while the loss is traced, the ops that the importer has no rule for."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram

from quipc._engine.compiler import imported_ops
from quipc._support import private
from quipc._support.private import OpOverload, schema_of
from quipc._tensors.trees import map_tensors, tensors_in

# A composite op is defined by other ops, gradient included. These have a gradient of their own, so each is here only
# because PyTorch's decomposition of it gives that gradient too, which test/python/opinfo.py checks.
DECOMPOSED = frozenset(
    """
    addr affine_grid_generator aminmax block_diag channel_shuffle deg2rad diag_embed dist frac hardshrink heaviside
    index_fill isin isneginf isposinf linalg_cross logaddexp2 logit multi_margin_loss nansum pixel_shuffle
    pixel_unshuffle rad2deg renorm rot90 sinc soft_margin_loss softshrink special_entr special_xlog1py take trace vdot
    _weight_norm_interface
    """.split()  # noqa: SIM905
)
# CUDA autocast runs these in fp32 as a whole.
_FP32_UNDER_AUTOCAST = frozenset(
    """
    cosine_embedding_loss dist frobenius_norm hinge_embedding_loss margin_ranking_loss multi_margin_loss
    poisson_nll_loss renorm soft_margin_loss triplet_margin_loss
    """.split()  # noqa: SIM905
)
# And these in the widest type of their operands.
_WIDEST_UNDER_AUTOCAST = frozenset({"cross", "tensordot", "vdot"})
_WINITZKI, _NEWTON_STEPS = 0.147, 4
_PLUMBING = ("getitem", "wrap_with_set_grad_enabled", "wrap_with_autocast")
RECURRENT_LAYERS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


def is_imported(op: OpOverload) -> bool:
    name, _, overload = op.__name__.partition(".")
    out_of_place = name.replace("__i", "__", 1) if name.startswith("__i") else name.removesuffix("_")
    return any(key in imported_ops() for base in (name, out_of_place) for key in (base, f"{base}.{overload}"))


def is_importable(program: ExportedProgram) -> bool:
    """Whether the importer has a rule for each op that gives a tensor, as far as the ops' names tell."""
    modules = (module for module in program.graph_module.modules() if isinstance(module, torch.fx.GraphModule))
    nodes = (node for module in modules for node in module.graph.nodes if node.op == "call_function")
    targets = {node.target for node in nodes if tensors_in(node.meta.get("val"))}
    ops = {target for target in targets if isinstance(target, OpOverload)}
    has_rules = all(is_imported(op) if op.namespace == "aten" else op.name() in imported_ops() for op in ops)
    return has_rules and all(getattr(target, "__name__", "") in _PLUMBING for target in targets - ops)


def _compute_into(op: OpOverload, *args: Any, out: torch.Tensor, **kwargs: Any) -> Any:
    result = op.overloadpacket(*args, **kwargs)
    return out.copy_(result) if result.shape == out.shape else NotImplemented


def _count_bins(values: torch.Tensor, weights: torch.Tensor | None = None, minlength: int = 0) -> Any:
    """`minlength` is taken as the length, so that a larger value is an index out of range."""
    if not minlength or values.dim() != 1:
        return NotImplemented
    if weights is None:
        weights = torch.ones_like(values, dtype=torch.int64)
    elif weights.dtype != torch.float32:
        weights = weights.double()
    return weights.new_zeros(minlength).scatter_add(0, values.long(), weights.detach())


def _invert_erf(values: torch.Tensor) -> torch.Tensor:
    """Winitzki's approximation is within 0.2%, and each step of Newton's method doubles the digits."""
    wide = values.double()
    fixed = wide.detach()
    size, logarithm = fixed.abs(), torch.log1p(-fixed * fixed)
    middle = 2 / (math.pi * _WINITZKI) + logarithm / 2
    root = ((middle * middle - logarithm / _WINITZKI).sqrt() - middle).clamp(min=0).sqrt()

    def slope() -> torch.Tensor:
        return math.sqrt(math.pi) / 2 * (root * root).exp()

    for _ in range(_NEWTON_STEPS):
        root = root - (root.erf() - size) * slope()
    result = torch.where(size == 1, fixed * math.inf, root * fixed.sign() + (wide - fixed) * slope())
    return result.to(values.dtype if values.is_floating_point() else torch.get_default_dtype())


@functools.cache
def find_expansion(op: OpOverload) -> Callable[..., Any] | None:
    gives_tensors = any("Tensor" in str(result.type) for result in schema_of(op).returns)
    if op.namespace != "aten" or not gives_tensors:
        return None
    if [parameter.name for parameter in schema_of(op).arguments if parameter.is_out] == ["out"]:
        return functools.partial(_compute_into, op)
    if is_imported(op):
        return None
    if op is torch.ops.aten.bincount.default:
        return _count_bins
    if op is torch.ops.aten.erfinv.default:
        return _invert_erf
    if private.is_composite(op):
        return op.decompose
    name = op.overloadpacket.__name__.removesuffix("_")
    if torch.Tag.view_copy in op.tags and name.endswith("_copy"):
        view = getattr(getattr(torch.ops.aten, name.removesuffix("_copy"), None), private.overload_name(op), None)
        return view and (lambda *args, **kwargs: map_tensors(torch.clone, view(*args, **kwargs)))
    return private.decomposition_table.get(op) if name in DECOMPOSED else None


def _widen(tensor: torch.Tensor) -> torch.Tensor:
    is_eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.float() if is_eligible and torch.is_autocast_enabled(tensor.device.type) else tensor


def _runs_in_fp32(name: str, args: Any) -> bool:
    """Under CUDA autocast, which sees only an expansion's parts."""
    if name in _WIDEST_UNDER_AUTOCAST:
        return len({tensor.dtype for tensor in tensors_in(args)}) > 1
    return name in _FP32_UNDER_AUTOCAST


def outside_autocast(layer: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """CUDA autocast gives a recurrent layer fp16 even under bf16, so its parts would be too coarse in bf16."""

    def run(*args: Any) -> Any:
        args = map_tensors(_widen, args)
        with torch.autocast(device.type, enabled=False):
            return layer(*args)

    return run


def expanding() -> contextlib.AbstractContextManager[object]:
    """`run_decompositions` would do this after the trace, but it erases no_grad regions."""

    def expand(mode: Any, op: OpOverload, args: Any, kwargs: Any) -> Any:
        expansion = find_expansion(op)
        if expansion is None:
            return NotImplemented
        with mode:
            if _runs_in_fp32(op.overloadpacket.__name__, args):
                args = map_tensors(_widen, args)
            return expansion(*args, **kwargs)

    return private.intercepting_ops(expand)
