"""Lets a language model compute a padded batch as one row, which spends nothing on the padding."""

import logging
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from quipc._attach import nests
from quipc._attach.options import Options
from quipc._attach.rehearsal import Caller
from quipc._data.layouts import IGNORED
from quipc._errors import CompileError
from quipc._plan import Plan
from quipc._probing import probes
from quipc._tracing.modes import in_modes

_TRIAL_TOKENS, _LOSS_TOLERANCE = 8, 1e-5


def call_joined(
    model: Callable[..., Any],
    *,
    input_ids: torch.Tensor,
    attention_mask: torch.Tensor,
    labels: torch.Tensor,
    **others: Any,
) -> Any:
    """The rows are padded on the right, and so far that one could hold all their tokens.

    The loss is the batch's, and so are the results of TRL's head for each position. Logits stay joined.
    """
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

    position_ids = positions.sum(0)[None]
    labels = join(labels).masked_fill(position_ids == 0, IGNORED)
    # TRL's head would drop the last position, which leaves it an odd number of rows.
    shifted = (
        {"shift_labels": functional.pad(labels[:, 1:], (0, 1), value=IGNORED)} if "fused_lm_head" in others else {}
    )
    # With a cache, transformers takes the row for one document.
    others |= {"use_cache": False, **shifted}
    return nests.rebuild(model(input_ids=join(input_ids), position_ids=position_ids, labels=labels, **others), part)


def fuses_attention(model: Any, precision: str) -> bool:
    """Any other would compute the scores between all rows."""
    return precision != "fp32" or model.dtype in (torch.bfloat16, torch.float16)


def _has_plain_loss(model: Any) -> bool:
    """Some add a penalty on all logits, the padding's included."""
    ids = torch.arange(_TRIAL_TOKENS, device=model.device)[None]
    with torch.no_grad(), in_modes(model, None):
        outputs = model(input_ids=ids, labels=ids, use_cache=False)
    plain = functional.cross_entropy(outputs.logits[0, :-1].float(), ids[0, 1:])
    return math.isclose(outputs.loss, plain, rel_tol=_LOSS_TOLERANCE)


def _find_obstacle(model: Any, longest: int, *, uses_own_loss: bool) -> str | None:
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        return "each has virtual tokens"
    if getattr(model.config.get_text_config(), "output_router_logits", False):
        return "the experts' loads would count the padding"
    obstacle = probes.find_obstacle(model, longest)
    return obstacle or ("its loss is not the cross-entropy" if uses_own_loss and not _has_plain_loss(model) else None)


class Joining:
    """Whether one run joins its rows. Once it has stopped, it does not start again, since each change compiles."""

    def __init__(self, models: Sequence[Any], precision: str, *, uses_own_loss: bool) -> None:
        """Without `models`, it never does."""
        self._untried, self._uses_own_loss = list(models), uses_own_loss
        self._is_on = bool(models) and fuses_attention(models[0], precision)

    def _stop(self, reason: str) -> None:
        if self._is_on:
            logging.getLogger("quipc").warning("quipc pads the rows instead of joining them: %s", reason)
        self._is_on = False

    def count_tokens(self, mask: torch.Tensor, is_labelled: torch.Tensor, options: Options) -> int | None:
        """None if the rows are not to be joined."""
        self._is_on &= options.may_join
        while self._is_on and self._untried:
            if obstacle := _find_obstacle(self._untried.pop(), options.lengths[-1], uses_own_loss=self._uses_own_loss):
                self._stop(obstacle)
        if not self._is_on:
            return None
        is_plain = (mask == (torch.arange(mask.shape[1], device=mask.device) < mask.sum(1, keepdim=True))).all()
        tokens, is_joinable = torch.stack([mask.sum(), is_plain & (is_labelled <= mask).all()]).tolist()
        if not is_joinable:
            self._stop("a batch is not padded on the right, or has labels for its padding")
        return int(tokens) if self._is_on else None

    def note_batch(self, *, is_joined: bool) -> None:
        self._is_on = is_joined

    def note_plan(self, plan: Plan) -> None:
        if plan.devices[0].general_attentions:
            self._stop("the model's attention is not fused")

    def recover(self, error: CompileError) -> bool:
        was_on = self._is_on
        self._stop(f"they do not compile ({str(error).splitlines()[0]:.200})")
        return was_on

    @property
    def caller(self) -> Caller:
        return call_joined if self._is_on else operator.call
