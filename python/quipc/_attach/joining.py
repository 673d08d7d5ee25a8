"""Lets a model with TRL's head compute a padded batch as one row, which spends nothing on the padding."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from quipc._attach import nests
from quipc._data.layouts import IGNORED
from quipc._probing import probes


def call_joined(
    model: Callable[..., Any],
    *,
    input_ids: torch.Tensor,
    attention_mask: torch.Tensor,
    labels: torch.Tensor,
    **others: Any,
) -> Any:
    """The rows are padded on the right, and so far that one could hold all their tokens."""
    length = input_ids.shape[1]
    places, lengths = torch.arange(length, device=input_ids.device), attention_mask.sum(1)
    ends = lengths.cumsum(0)
    starts = ends - lengths
    is_in_row = (places >= starts[:, None]) & (places < ends[:, None])
    # Where no row has a token, the position is 0, which leaves it nothing to attend to.
    positions = torch.where(is_in_row, places - starts[:, None], 0)

    def join(values: torch.Tensor) -> torch.Tensor:
        return torch.where(is_in_row, values.gather(1, positions), 0).sum(0, keepdim=True)

    def part(_: nests.Path, output: Any) -> Any:
        if not isinstance(output, torch.Tensor) or output.dim() != 2:
            return output
        sources = (starts[:, None] + places[:-1]).clamp(max=length - 1)
        return output.expand(sources.shape[0], -1).gather(1, sources).masked_fill(attention_mask[:, 1:] == 0, 0)

    targets = join(functional.pad(labels[:, 1:] - IGNORED, (0, 1))) + IGNORED
    outputs = model(input_ids=join(input_ids), position_ids=positions.sum(0)[None], shift_labels=targets, **others)
    return nests.rebuild(outputs, part)


class Joining:
    """Whether one run joins its rows. Once it has stopped, it does not start again, since each change compiles."""

    def __init__(self, models: Sequence[Any], *, is_wanted: bool) -> None:
        self._untried, self.is_on = list(models), is_wanted

    def stop(self, reason: str) -> None:
        if self.is_on:
            logging.getLogger("quipc").warning("quipc pads the rows instead of joining them: %s", reason)
        self.is_on = False

    def count_tokens(self, mask: torch.Tensor, is_labelled: torch.Tensor, longest: int) -> int | None:
        """None if the rows are not to be joined. `longest` is the most tokens that any batch may have."""
        while self.is_on and self._untried:
            model = self._untried.pop()
            if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
                self.stop("each has virtual tokens")
            elif obstacle := probes.find_obstacle(model, longest):
                self.stop(obstacle)
        if not self.is_on:
            return None
        is_plain = (mask == (torch.arange(mask.shape[1], device=mask.device) < mask.sum(1, keepdim=True))).all()
        tokens, is_joinable = torch.stack([mask.sum(), is_plain & (is_labelled <= mask).all()]).tolist()
        if not is_joinable:
            self.stop("a batch is not padded on the right, or has labels for its padding")
        return int(tokens) if self.is_on else None
