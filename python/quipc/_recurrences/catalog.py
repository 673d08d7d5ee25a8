"""The functions of transformers that have stand-ins, by name, and the small inputs on which the two must agree."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from quipc._recurrences import stand_ins

Arguments = dict[str, Any]
Draw = Callable[..., torch.Tensor]

# More than one of the trials' chunks, and no other size.
_ROWS, _LENGTH, _CHUNK = 2, 11, 8
_HEADS, _KEY, _VALUE = 4, 5, 3


@dataclasses.dataclass(frozen=True)
class Kind:
    stand_in: Callable[..., Any]
    # Given a source of random tensors: the arguments that a call must have, and other values for all the rest.
    draw: Callable[[Draw], tuple[Arguments, Arguments]]
    # The arguments that have the rows first and the tokens at `token_dim`, as the first result does.
    by_token: tuple[str, ...]
    token_dim: int
    # The dimension of each argument that is the size of a key or a value.
    head_sizes: Mapping[str, int] = dataclasses.field(default_factory=dict)
    initial_state: str | None = None
    # These only say how the function gets to its result.
    hints: tuple[str, ...] = ()


def _draw_convolution(draw: Draw) -> tuple[Arguments, Arguments]:
    needed = {"hidden_states": draw(_ROWS, _KEY, _LENGTH), "weight": draw(_KEY, 4)}
    return needed, {"bias": draw(_KEY), "activation": "silu", "dilation": 2}


def _draw_delta_rule(draw: Draw, decays: tuple[int, ...] = ()) -> tuple[Arguments, Arguments]:
    heads = _ROWS, _LENGTH, _HEADS
    # Keys so short that the norm's epsilon matters.
    keys = draw(*heads, _KEY) * torch.logspace(-3, -0.5, _LENGTH, device="cpu")[:, None, None]
    needed = {"query": draw(*heads, _KEY), "key": keys, "value": draw(*heads, _VALUE), "chunk_size": _CHUNK}
    needed |= {"g": -draw(*heads, *decays).abs() / 4, "beta": draw(*heads).sigmoid()}
    initial = draw(_ROWS, _HEADS, _KEY, _VALUE)
    return needed, {"initial_state": initial, "output_final_state": True, "use_qk_l2norm_in_kernel": True}


def _draw_scan_of_heads(draw: Draw) -> tuple[Arguments, Arguments]:
    heads, groups = (_ROWS, _LENGTH, _HEADS), (_ROWS, _LENGTH, _HEADS // 2, _KEY)
    needed = {"hidden_states": draw(*heads, _VALUE), "dt": draw(*heads), "A": -draw(_HEADS).abs()}
    others = {"D": draw(_HEADS), "dt_bias": draw(_HEADS), "initial_states": draw(_ROWS, _HEADS, _VALUE, _KEY)}
    return (
        needed | {"B": draw(*groups), "C": draw(*groups), "chunk_size": _CHUNK},
        others | {"dt_softplus": True, "dt_limit": (0.2, 1.0), "return_final_states": True},
    )


def _draw_scan_of_channels(draw: Draw) -> tuple[Arguments, Arguments]:
    channels, keys = (_ROWS, _HEADS, _LENGTH), (_ROWS, _KEY, _LENGTH)
    needed = {"hidden_states": draw(*channels), "dt": draw(*channels).abs(), "A": -draw(_HEADS, _KEY).abs()}
    others = {"D": draw(_HEADS), "z": draw(*channels), "delta_bias": draw(_HEADS)}
    return needed | {"B": draw(*keys), "C": draw(*keys)}, others | {"delta_softplus": True, "return_last_state": True}


_DELTA_RULE = Kind(
    stand_ins.apply_delta_rule,
    _draw_delta_rule,
    by_token=("query", "key", "value", "g", "beta"),
    token_dim=1,
    head_sizes={"key": -1, "value": -1},
    initial_state="initial_state",
    hints=("chunk_size",),
)
KINDS = {
    "causal_conv1d_fn": Kind(stand_ins.convolve, _draw_convolution, by_token=("hidden_states",), token_dim=2),
    "torch_chunk_gated_delta_rule": _DELTA_RULE,
    "chunk_kimi_delta_attention": dataclasses.replace(
        _DELTA_RULE, draw=functools.partial(_draw_delta_rule, decays=(_KEY,))
    ),
    "mamba2_chunk_scan": Kind(
        stand_ins.scan_heads,
        _draw_scan_of_heads,
        by_token=("hidden_states", "dt", "B", "C"),
        token_dim=1,
        head_sizes={"B": -1, "hidden_states": -1},
        initial_state="initial_states",
        hints=("chunk_size",),
    ),
    "mamba_selective_scan": Kind(
        stand_ins.scan_channels,
        _draw_scan_of_channels,
        by_token=("hidden_states", "dt", "B", "C", "z"),
        token_dim=2,
        head_sizes={"A": -1},
        hints=("use_mambapy", "use_associative_scan"),
    ),
}
