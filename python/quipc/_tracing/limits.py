"""Stops a trace that unrolls more than the compiler takes, as soon as that is known. docs/import.md has the limits."""

from collections.abc import Callable
from typing import Any

import torch

from quipc._tracing.expansions import RECURRENT_LAYERS
from quipc._tracing.functions import Refuse

# The importer's limit too.
MOST_CALLS = 200_000
# Each takes up to 16 calls.
MOST_RECURRENT_STEPS = 8192


def _count_steps(args: Any) -> int:
    """For the arguments of `torch.lstm` and its like."""
    is_packed = not isinstance(args[3], bool)
    layers, is_bidirectional = args[4 + is_packed], args[7 + is_packed]
    length = args[1].shape[0] if is_packed else args[0].shape[int(args[8])]
    # A symbolic length is either never unrolled, or traced again as a number.
    return length * layers * (1 + is_bidirectional) if isinstance(length, int) else 0


class TraceSize:
    def __init__(self, refuse: Refuse) -> None:
        self._refuse, self._steps = refuse, 0

    def check(self, graph: torch.fx.Graph, func: Callable[..., Any], args: Any) -> None:
        """Before each call."""
        if len(graph.nodes) > MOST_CALLS:
            self._refuse(
                f"the loss makes more than {MOST_CALLS:,} calls, which is the limit. Loops are unrolled, so give this "
                "one fewer steps"
            )
        if func in RECURRENT_LAYERS:
            self._steps += _count_steps(args)
            if self._steps > MOST_RECURRENT_STEPS:
                self._refuse(
                    f"recurrent layers are unrolled, and those of this loss take {self._steps:,} steps, counting each "
                    f"layer and direction. The limit is {MOST_RECURRENT_STEPS:,}, so use shorter sequences"
                )
