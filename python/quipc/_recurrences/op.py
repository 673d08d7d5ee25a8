"""The recurrence: a custom op for the compiler, and a loop over the tokens for eager PyTorch."""

import math
from typing import NamedTuple

import torch

from quipc._experts.product import product_dtype
from quipc._support import private

# The most elements of a key or a value that the compiler takes.
LARGEST_HEAD = 512


def widen(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _loop(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, decay: torch.Tensor, rate: torch.Tensor | None
) -> torch.Tensor:
    query, key = (widen(rows).repeat_interleave(value.shape[2] // rows.shape[2], 2)[..., None] for rows in (query, key))
    state, outputs = decay.new_zeros(()), []
    for token, update in enumerate(widen(value).unbind(1)):
        state = state * decay[:, token, ..., None].exp()
        error = update if rate is None else rate[:, token] * (update - (state * key[:, token]).sum(2))
        state = state + key[:, token] * error[:, :, None]
        outputs.append((state * query[:, token]).sum(2))
    return torch.stack(outputs, 1).to(value.dtype)


_recurrence = torch.library.custom_op("quipc::recurrence", _loop, mutates_args=())


@_recurrence.register_fake
def _recurrence_result(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, decay: torch.Tensor, rate: torch.Tensor | None
) -> torch.Tensor:
    return value.new_empty(value.shape)


class Tokens(NamedTuple):
    """The operands of a `quip.recurrence`, each of [batch, length, heads, size]."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    decay: torch.Tensor
    rate: torch.Tensor | None = None

    def outputs(self) -> torch.Tensor:
        result: torch.Tensor = (_recurrence if private.is_fake(self.value) else _loop)(*self)
        return result

    def followed_by(self, later: "Tokens") -> "Tokens":
        pairs = zip(self, later, strict=True)
        return Tokens(*(None if own is None else torch.cat([own, other], 1) for own, other in pairs))  # type: ignore[arg-type,list-item]

    def _for_each_row_of_the_state(self, state: torch.Tensor | None) -> "Tokens":
        """Tokens that read one row each, and first write it if they get a state."""
        batch, _, groups, size = self.key.shape

        def filled(like: torch.Tensor, number: float) -> torch.Tensor:
            return like.new_full((batch, size, *like.shape[2:]), number)

        units = torch.eye(size, dtype=self.key.dtype, device=self.key.device)[:, None].expand(batch, size, groups, size)
        values = filled(self.value, 0) if state is None else state.transpose(1, 2).to(self.value.dtype)
        rates = None if self.rate is None else filled(self.rate, int(state is not None))
        return Tokens(units, units, values, filled(self.decay, 0), rates)

    def run(
        self, like: torch.Tensor, starts: torch.Tensor | None, initial: torch.Tensor | None, *, wants_state: bool
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The outputs and the last state, multiplied in the type in which a `Linear` would multiply `like`.

        `starts` marks the tokens that begin a document. States are [batch, heads, key size, value size]. The last one
        takes a second op, which the compiler drops where it only goes into a cache.
        """
        narrow = product_dtype(like)
        wide = torch.promote_types(narrow, torch.float32)
        decay = self.decay if starts is None else self.decay.masked_fill(starts[..., None, None], -math.inf)
        rate = None if self.rate is None else self.rate.to(wide)
        tokens = Tokens(self.query.to(narrow), self.key.to(narrow), self.value.to(narrow), decay.to(wide), rate)
        size = self.key.shape[-1]
        if initial is None:
            outputs = tokens.outputs()
        else:
            tokens = tokens._for_each_row_of_the_state(initial).followed_by(tokens)
            outputs = tokens.outputs()[:, size:]
        if not wants_state:
            return outputs, None
        rows = tokens.followed_by(tokens._for_each_row_of_the_state(None)).outputs()[:, -size:]
        return outputs, widen(rows.transpose(1, 2))
