"""What transformers' functions for recurrences compute, without their loops. The parameters' names are theirs.

`starts` is None, or marks in [batch, length] the tokens that begin another document.
"""

import sys

import torch
from torch.nn import functional

from quipc._experts.product import product_dtype
from quipc._recurrences.op import Tokens, widen

_NORM_EPSILON = 1e-6


def _delay(rows: torch.Tensor, lag: int) -> torch.Tensor:
    """Along the second of three dimensions."""
    return functional.pad(rows, (0, 0, lag, 0))[:, : rows.shape[1]] if lag else rows


def convolve(
    starts: torch.Tensor | None,
    hidden_states: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    activation: str | None,
    dilation: int = 1,
) -> torch.Tensor:
    """As a sum of delayed rows, which fuses with the ops around it."""
    dtype = product_dtype(weight)
    rows, taps = hidden_states.to(weight.dtype).to(dtype).transpose(1, 2), [*map(widen, weight.to(dtype).unbind(1))]
    documents = None if starts is None else starts.cumsum(1)[..., None]
    total = widen(rows) * taps[-1]
    for number, tap in enumerate(reversed(taps[:-1]), 1):
        earlier = _delay(rows, number * dilation)
        if documents is not None:
            earlier = earlier.masked_fill(_delay(documents, number * dilation) != documents, 0)
        total = total + widen(earlier) * tap
    total = (total if bias is None else total + bias.to(dtype)).to(dtype)
    if activation is not None:
        total = sys.modules["transformers.activations"].ACT2FN[activation](total)
    return total.to(hidden_states.dtype).transpose(1, 2)


def _normalize(rows: torch.Tensor) -> torch.Tensor:
    return rows * torch.rsqrt((rows * rows).sum(-1, keepdim=True) + _NORM_EPSILON)


def apply_delta_rule(
    starts: torch.Tensor | None,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    initial_state: torch.Tensor | None,
    output_final_state: bool,
    use_qk_l2norm_in_kernel: bool,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Kimi's `g` has a decay for each element of a key."""
    queries, keys = (_normalize(widen(rows)) if use_qk_l2norm_in_kernel else widen(rows) for rows in (query, key))
    tokens = Tokens(queries * key.shape[-1] ** -0.5, keys, value, g if g.dim() == 4 else g[..., None], beta[..., None])
    outputs, state = tokens.run(query, starts, initial_state, wants_state=output_final_state)
    return outputs.to(query.dtype), state


def _time_steps(steps: torch.Tensor, bias: torch.Tensor | None, has_softplus: bool) -> torch.Tensor:
    steps = steps if bias is None else steps + bias.to(steps.dtype)
    return functional.softplus(steps) if has_softplus else steps


def scan_heads(
    starts: torch.Tensor | None,
    hidden_states: torch.Tensor,
    dt: torch.Tensor,
    A: torch.Tensor,
    B: torch.Tensor,
    C: torch.Tensor,
    D: torch.Tensor | None,
    dt_bias: torch.Tensor | None,
    initial_states: torch.Tensor | None,
    dt_softplus: bool,
    dt_limit: tuple[float, float],
    return_final_states: bool,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """Mamba-2's."""
    steps, inputs = widen(_time_steps(dt, dt_bias, dt_softplus).clamp(*dt_limit)), widen(hidden_states)
    tokens = Tokens(C, B, inputs * steps[..., None], (steps * A)[..., None])
    initial = None if initial_states is None else initial_states.mT
    outputs, state = tokens.run(hidden_states, starts, initial, wants_state=return_final_states)
    outputs = outputs.float() if D is None else outputs.float() + D[..., None] * hidden_states.float()
    return outputs if state is None else (outputs, state.mT.float())


def scan_channels(
    starts: torch.Tensor | None,
    hidden_states: torch.Tensor,
    dt: torch.Tensor,
    A: torch.Tensor,
    B: torch.Tensor,
    C: torch.Tensor,
    D: torch.Tensor | None,
    z: torch.Tensor | None,
    delta_bias: torch.Tensor | None,
    delta_softplus: bool,
    return_last_state: bool,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """Mamba-1's, in which each channel is a head with a value of one element."""
    steps = widen(_time_steps(dt.mT, delta_bias, delta_softplus))[..., None]
    tokens = Tokens(C.mT[:, :, None], B.mT[:, :, None], hidden_states.mT[..., None] * steps, steps * A)
    outputs, state = tokens.run(hidden_states, starts, None, wants_state=return_last_state)
    outputs = outputs[..., 0].mT
    if D is not None:
        outputs = outputs + hidden_states * D[:, None]
    if z is not None:
        outputs = outputs * functional.silu(z)
    return outputs if state is None else (outputs, state[..., 0])
