"""The losses that the command trains with. Some take the model as "student", beside a frozen "teacher"."""

import torch
from torch import nn
from torch.nn import functional as F

from quipc._data.layouts import IGNORED

Tensors = dict[str, torch.Tensor]

# Metrics of the preference loss. The second says nothing while the model equals its reference.
ACCURACY, REWARD_ACCURACY, LOG_PROBABILITY = "accuracy", "reward_accuracy", "log_probability"


def _logits(model: nn.Module, batch: Tensors) -> torch.Tensor:
    inputs = {name: tensor for name, tensor in batch.items() if name != "targets"}
    logits: torch.Tensor = model(**inputs, use_cache=False).logits
    return logits.flatten(0, 1).float()


def next_token_loss(model: nn.Module, batch: Tensors) -> torch.Tensor:
    return F.cross_entropy(_logits(model, batch), batch["targets"].flatten(), ignore_index=IGNORED)


def distillation_loss(pair: nn.ModuleDict, batch: Tensors) -> torch.Tensor:
    """Cross-entropy against the teacher's whole distribution, wherever a label follows."""
    with torch.no_grad():
        probabilities = _logits(pair["teacher"], batch).softmax(-1)
    losses = F.cross_entropy(_logits(pair["student"], batch), probabilities, reduction="none")
    counts = (batch["targets"].flatten() != IGNORED).float()
    return (losses * counts).sum() / counts.sum()


def _log_probabilities(model: nn.Module, batch: Tensors) -> torch.Tensor:
    """Of each label, and 0 where there is none. Without positions, a row has one document in each half."""
    targets = batch["targets"]
    if "position_ids" not in batch:
        batch = {"input_ids": batch["input_ids"].unflatten(1, (2, -1)).flatten(0, 1)}
    losses = F.cross_entropy(_logits(model, batch), targets.flatten(), ignore_index=IGNORED, reduction="none")
    return -losses.view_as(targets)


def _sum_by_side(values: torch.Tensor, batch: Tensors) -> list[torch.Tensor]:
    """For the chosen and the rejected documents, as [rows, pairs]. A joined row has a pair for each place."""
    if "position_ids" not in batch:
        return list(values.unflatten(1, (2, -1)).sum(2).split(1, 1))
    documents = (batch["position_ids"] == 0).cumsum(1) - 1
    sides = (torch.where(documents % 2 == side, values, 0) for side in range(2))
    return [torch.zeros_like(values).scatter_add(1, documents // 2, own) for own in sides]


def preference_loss(beta: float, pair: nn.ModuleDict, batch: Tensors) -> tuple[torch.Tensor, Tensors]:
    """DPO, with the teacher as its reference. The loss and the metrics are means over the pairs."""
    with torch.no_grad():
        reference = _log_probabilities(pair["teacher"], batch)
    own, is_labelled = _log_probabilities(pair["student"], batch), (batch["targets"] != IGNORED).float()
    chosen, rejected = _sum_by_side(beta * (own - reference), batch)
    is_pair = (torch.add(*_sum_by_side(is_labelled, batch)) > 0).float()

    def mean(values: torch.Tensor) -> torch.Tensor:
        return (values * is_pair).sum() / is_pair.sum()

    return mean(-F.logsigmoid(chosen - rejected)), {
        ACCURACY: mean(torch.gt(*_sum_by_side(own.detach(), batch))),
        REWARD_ACCURACY: mean(chosen > rejected),
        "chosen_reward": mean(chosen),
        "rejected_reward": mean(rejected),
        LOG_PROBABILITY: own.sum() / is_pair.sum() / 2,
    }
