"""Adam with moments of 8 bits, after Dettmers et al., "8-bit Optimizers via Block-wise Quantization".

Each block of a moment has a scale, and each element a code for its ratio to that. The codes' levels are evenly spaced
within each of seven decades, so they lie on a convex chain of lines. That spares the kernel any table.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.optim import Optimizer

from quipc._optimizers.unconverted import unconverted

BLOCK_SIZE, SMALLEST_QUANTIZED = 256, 4096
_DECADES = 7


class _Decade(NamedTuple):
    """Its lowest level, that level's place among all positive ones, and the count and spacing of its own."""

    level: float
    place: int
    size: int
    spacing: float


@functools.cache
def _decades(*, is_signed: bool) -> list[_Decade]:
    decades, place = [], 1
    for index in range(_DECADES):
        size, top = 2 ** (index if is_signed else index + 1), 10.0 ** (index + 1 - _DECADES)
        decades.append(_Decade(0.1 * top + 0.45 * top / size, place, size, 0.9 * top / size))
        place += size
    return decades


def _code_of_zero(*, is_signed: bool) -> int:
    return 127 if is_signed else 0


def decode(codes: Tensor, *, is_signed: bool) -> Tensor:
    """Levels from just above -1, or from 0, up to 1."""
    signed = codes.float() - _code_of_zero(is_signed=is_signed)
    places = signed.abs()
    lines = (places * own.spacing + (own.level - own.place * own.spacing) for own in _decades(is_signed=is_signed))
    return functools.reduce(torch.maximum, lines).clamp(0, 1) * signed.sign()


def encode(ratios: Tensor, *, is_signed: bool) -> Tensor:
    """The codes of the nearest levels."""
    decades, sizes = _decades(is_signed=is_signed), ratios.abs()
    lines = [(0.0, 0, decades[0].level), *((own.level, own.place, own.spacing) for own in decades)]
    lines += [(high.level, high.place, (low.spacing + high.spacing) / 2) for low, high in itertools.pairwise(decades)]
    places = functools.reduce(torch.minimum, (sizes * (1 / gap) + (place - level / gap) for level, place, gap in lines))
    last = decades[-1]
    codes = places.round().clamp(max=last.place + last.size - 1) * ratios.sign() + _code_of_zero(is_signed=is_signed)
    return torch.where(ratios > 1 - last.spacing / 4, 255, codes).to(torch.uint8)


class Moment(NamedTuple):
    """The keys of a moment in a parameter's state: for its fp32 values, or for its codes, scales and levels."""

    values: str
    codes: str
    scales: str
    levels: str | None = None


class Storage(NamedTuple):
    # The first, the second, and for AMSGrad the largest second.
    moments: tuple[Moment, ...]
    # None keeps them in fp32.
    block_size: int | None
    least_scale: float = 0.0


def _create(state: dict[str, Any], parameter: Tensor, storage: Storage) -> None:
    for index, moment in enumerate(storage.moments):
        if storage.block_size is None:
            state[moment.values] = torch.zeros_like(parameter, dtype=torch.float32)
            continue
        state[moment.codes] = parameter.new_zeros(parameter.shape, dtype=torch.uint8)
        blocks = math.ceil(parameter.numel() / storage.block_size)
        state[moment.scales] = parameter.new_zeros(blocks, dtype=torch.float32)
        if moment.levels:
            state[moment.levels] = decode(torch.arange(256, device=parameter.device), is_signed=index == 0)


def update(
    parameter: Tensor, state: dict[str, Any], group: dict[str, Any], storage: Storage, *, decouples_decay: bool = True
) -> None:
    """One step of Adam, which uses the new moments before they are rounded. The caller has counted it."""
    size, block = parameter.numel(), storage.block_size
    if (storage.moments[0].values if block is None else storage.moments[0].codes) not in state:
        _create(state, parameter, storage)

    def to_blocks(tensor: Tensor) -> Tensor:
        if block is None:
            return tensor
        flat = tensor.reshape(-1)
        return (functional.pad(flat, (0, -size % block)) if size % block else flat).view(-1, block)

    def from_blocks(tensor: Tensor) -> Tensor:
        return tensor.reshape(-1)[:size].view(parameter.shape) if tensor.numel() > size else tensor.view_as(parameter)

    def load(index: int) -> Any:
        moment = storage.moments[index]
        if block is None:
            return state[moment.values]
        return to_blocks(decode(state[moment.codes], is_signed=index == 0)) * state[moment.scales][:, None]

    def store(index: int, values: Tensor) -> None:
        moment = storage.moments[index]
        if block is None:
            state[moment.values].copy_(values)
            return
        scales = values.abs().amax(1, keepdim=True).clamp(min=storage.least_scale)
        ratios = values / scales.clamp(min=torch.finfo(torch.float32).tiny)
        state[moment.codes].copy_(from_blocks(encode(ratios, is_signed=index == 0)))
        state[moment.scales].copy_(scales.view(-1))

    assert parameter.grad is not None
    lr, decay, (beta1, beta2), step = group["lr"], group["weight_decay"], group["betas"][:2], state["step"]
    weights = to_blocks(parameter.to(torch.promote_types(parameter.dtype, torch.float32)))
    gradient = to_blocks(parameter.grad.float())
    if decouples_decay:
        weights = weights * (1 - lr * decay)
    else:
        gradient = gradient + weights.float() * decay
    moments = [load(0).lerp(gradient, 1 - beta1), load(1).lerp(gradient * gradient, 1 - beta2)]
    if len(storage.moments) > len(moments):
        moments.append(torch.maximum(load(2), moments[1]))
    deviation = moments[-1].sqrt() * (1 - beta2**step) ** -0.5 + group["eps"]
    parameter.copy_(from_blocks(weights - moments[0] / deviation * (lr / (1 - beta1**step))))
    for index, values in enumerate(moments):
        store(index, values)


_MOMENTS = tuple(Moment(key, key, f"{key}_scales") for key in ("exp_avg", "exp_avg_sq"))


class AdamW8bit(Optimizer):
    """AdamW whose moments take 2 bytes for each weight, and not 8. Tensors of under 4,096 elements keep fp32 ones."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        if not (lr >= 0 and eps >= 0 and weight_decay >= 0):
            raise ValueError(f"lr, eps and weight_decay must be at least 0, not {lr}, {eps} and {weight_decay}")
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers that are at least 0 and below 1, not {betas}")
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                for parameter in (own for own in group["params"] if own.grad is not None):
                    state = self.state[parameter]
                    state["step"] = state.get("step", 0) + 1
                    block_size = BLOCK_SIZE if parameter.numel() >= SMALLEST_QUANTIZED else None
                    update(parameter, state, group, Storage(_MOMENTS, block_size))
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """PyTorch's own gives every tensor its parameter's type."""
        state = {
            number: {key: unconverted(value, keeps_type=True) for key, value in entry.items()}
            for number, entry in state_dict["state"].items()
        }
        super().load_state_dict(state_dict | {"state": state})
