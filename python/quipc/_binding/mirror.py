"""Shows a sharded tensor to PyTorch as a whole one on the host, which is hollow until it is used."""

import weakref
from collections.abc import Callable

import torch

from quipc._devices.exchange import Exchange
from quipc._devices.ranks import Ranks
from quipc._engine.artifact import Share
from quipc._tensors import transfer
from quipc._tensors.aliases import Aliases
from quipc._tensors.tripwire import fill, filler_of, hollow_out

# A number for every element, or what writes the elements into a tensor.
Assignment = float | Callable[[torch.Tensor], None]


def flat_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


def take_share(memory: torch.Tensor, whole: torch.Tensor, share: Share) -> None:
    transfer.copy(memory[share.place :][: share.stop - share.start], flat_bytes(whole)[share.start : share.stop])


class Source:
    """The ranks' shards of one tensor, which outlive the trainer for as long as something is to be filled from them."""

    def __init__(self, exchange: Exchange, number: int, shares: list[Share]) -> None:
        self._exchange, self._number, self.shares = exchange, number, shares

    def read_part(self, rank: int, offset: int, destination: torch.Tensor) -> None:
        share = self.shares[rank]
        self._exchange.read(rank, self._number, share.place + offset - share.start, destination)

    def read(self, destination: torch.Tensor) -> None:
        for rank, share in enumerate(self.shares):
            self.read_part(rank, share.start, destination.view(-1).view(torch.uint8)[share.start : share.stop])


class Mirror:
    """Use it inside `editing_state`, but for `show`. It is *open* while its values may not be those of the shards."""

    def __init__(
        self, source: Source, memory: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype, opened: set[int]
    ) -> None:
        """`memory` is this rank's bytes. `opened` gets the id() of each mirror that opens."""
        self.source, self._memory, self.shape, self._dtype, self._opened = source, memory, shape, dtype, opened
        self._tensor: Callable[[], torch.Tensor | None] = lambda: None
        # What the shards are to hold once the ranks have met.
        self._assignment: Assignment | None = None
        # Of the shards' values, if the tensor has been filled with those.
        self._fingerprint: str | None = None

    def _blank(self) -> torch.Tensor:
        return torch.empty(self.shape, dtype=self._dtype, device="cpu")

    def _write_values(self, destination: torch.Tensor) -> None:
        if self._assignment is None:
            self.source.read(destination)
        elif callable(self._assignment):
            self._assignment(destination)
        else:
            destination.fill_(self._assignment)

    def _fill(self, destination: torch.Tensor) -> None:
        self._write_values(destination)
        self._fingerprint = transfer.fingerprint(destination) if self._assignment is None else None
        self._opened.add(id(self))

    def _find_filled(self) -> torch.Tensor | None:
        """The tensor, unless it is gone or waits to be filled from here."""
        tensor = self._tensor()
        return None if tensor is None or self.fills(tensor) else fill(tensor)

    def fills(self, tensor: torch.Tensor) -> bool:
        return filler_of(tensor) == self._fill

    def read(self) -> torch.Tensor:
        """The present values, without filling anything."""
        if (tensor := self._find_filled()) is None:
            self._write_values(tensor := self._blank())
        return tensor

    def adopt(self, tensor: torch.Tensor) -> None:
        """Makes that the tensor, whose values the shards are to get."""
        self._tensor, self._fingerprint = weakref.ref(tensor), None
        self._opened.add(id(self))

    def is_shown_by(self, value: object) -> bool:
        tensor = self._tensor()
        return tensor is not None and tensor is value and (tensor.shape, tensor.dtype) == (self.shape, self._dtype)

    def show(self) -> torch.Tensor:
        if (tensor := self._tensor()) is None:
            with torch.inference_mode(False):
                hollow_out(tensor := self._blank(), self._fill)
            self._tensor = weakref.ref(tensor)
        return tensor

    def let_go(self) -> None:
        """Whoever still has the tensor keeps its present values."""
        if (tensor := self._tensor()) is not None:
            fill(tensor)
        self._tensor = lambda: None

    def assign(self, assignment: Assignment) -> None:
        """After `let_go`."""
        self._assignment, self._fingerprint = assignment, None
        self._opened.add(id(self))

    def describe(self) -> str | float | None:
        """None if the values are the shards', a number that fills them, or else a text that tells them apart."""
        if self._find_filled() is None and not callable(self._assignment):
            return self._assignment
        fingerprint = transfer.fingerprint(self.read())
        return None if fingerprint == self._fingerprint else fingerprint

    def take_first_ranks(self, descriptions: list[str | float | None], ranks: Ranks) -> None:
        """All ranks call this together, with what each has described."""
        share = self.source.shares[ranks.rank]
        if len(set(descriptions)) == 1 and not isinstance(number := descriptions[0], str | None):
            self._memory[share.place :][: share.stop - share.start].view(self._dtype).fill_(number)
            return
        values = self.read() if descriptions[ranks.rank] == descriptions[0] else self._blank()
        if len(set(descriptions)) > 1:
            ranks.broadcast(values)
        take_share(self._memory, values, share)

    def close(self, *, has_changed: bool) -> None:
        """The shards have the values now. A tensor with an alias cannot be hollow, so it is brought up to date."""
        self._assignment = None
        tensor = self._tensor()
        if tensor is None or self.fills(tensor):
            self._opened.discard(id(self))
        elif not Aliases({"": tensor}).bound:
            hollow_out(tensor, self._fill)
            self._opened.discard(id(self))
        elif has_changed:
            self._fill(values := self._blank())
            transfer.copy(tensor.data, values)
