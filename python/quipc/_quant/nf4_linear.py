"""The linear layers whose frozen weight is NF4."""

from torch import nn
from transformers.pytorch_utils import Conv1D

from quipc._quant.encoded_linear import EncodedLinear


class NF4Linear(EncodedLinear, nn.Linear):  # type: ignore[misc, override]
    dense_class = nn.Linear


class NF4Conv1D(EncodedLinear, Conv1D):  # type: ignore[misc]
    """GPT-2's linear layer, whose `weight` is transposed. Its codes are not."""

    dense_class = Conv1D


ENCODED_CLASSES = {kind.dense_class: kind for kind in (NF4Linear, NF4Conv1D)}
