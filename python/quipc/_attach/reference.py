"""Gives DPO rewards of exactly zero while its model equals its reference.

Compiled, the two passes are fused in different ways, and their rounding would decide which reply counts as preferred.
"""

import contextlib
import importlib
from collections.abc import Callable
from typing import Any

import torch

from quipc._attach.rehearsal import Caller
from quipc._data.layouts import IGNORED
from quipc._plan import Plan
from quipc._tracing.modes import in_modes


def sharing_log_probs(caller: Caller, is_reference: torch.Tensor) -> Caller:
    """The loss calls the model first, and then the reference."""
    own: list[torch.Tensor] = []

    def call(module: Callable[..., Any], **arguments: Any) -> Any:
        outputs = caller(module, **arguments)
        if own:
            outputs["log_probs"] = torch.where(is_reference, own[0], outputs["log_probs"])
        own.append(outputs["log_probs"].detach())
        return outputs

    return call


class Reference:
    """Of a `DPOTrainer`."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._may_be_equal = True

    def note_plan(self, plan: Plan) -> None:
        self._may_be_equal &= not plan.dropout

    def compare(self, inputs: dict[str, Any]) -> torch.Tensor:
        """Whether PyTorch gives both the same bits for this batch. After the first no, it is not asked again."""
        self._may_be_equal = self._may_be_equal and self._are_equal(inputs)
        return torch.tensor(self._may_be_equal)

    def _are_equal(self, inputs: dict[str, Any]) -> bool:
        model, other, arguments = self._trainer.model, self._trainer.ref_model, dict(inputs)
        labels = arguments["input_ids"].masked_fill(arguments.pop("completion_mask") == 0, IGNORED)

        def score(module: Any) -> torch.Tensor:
            with torch.no_grad(), in_modes(module, None):
                log_probs: torch.Tensor = module(**arguments, labels=labels, fused_lm_head=True).log_probs
            return log_probs

        own, switched = score(model), contextlib.nullcontext()
        if other is None:
            use_adapter = importlib.import_module("trl.trainer.utils").use_adapter
            switched = use_adapter(model, "ref" if "ref" in model.peft_config else None)
        with switched:
            return torch.equal(own, score(model if other is None else other))
