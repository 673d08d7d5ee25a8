"""Gives a tokenizer new special tokens, and a model rows for them."""

from collections.abc import Sequence
from typing import Any

import torch

from quipc._errors import Error


def add_tokens(tokenizer: Any, tokens: Sequence[str]) -> list[int]:
    """Returns their ids. A token that was added before, as a reserved one was, keeps its own."""
    missing, ordinary = [token for token in tokens if token not in tokenizer.get_added_vocab()], tokenizer.get_vocab()
    for token in (token for token in missing if token in ordinary):
        raise Error(f"{token!r} cannot be a new special token, as the tokenizer has it as an ordinary one")
    tokenizer.add_tokens(missing, special_tokens=True)
    ids: list[int] = tokenizer.convert_tokens_to_ids(list(tokens))
    return ids


def grow_vocabulary(model: Any, size: int) -> None:
    """New rows get the mean of the others, so that no new token is likelier than the average one."""
    known = model.config.get_text_config().vocab_size
    if size <= known:
        return
    model.resize_token_embeddings(size, mean_resizing=False)
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    with torch.no_grad():
        for weight in {weight for layer in ends for weight in layer.parameters()}:
            weight[known:] = weight[:known].mean(0, dtype=torch.float32)
