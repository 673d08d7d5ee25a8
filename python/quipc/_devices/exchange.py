"""Lets a rank read the others' memory by itself, whatever they are doing, and even after their scripts have ended.

A thread for each other rank serves its requests, until that rank takes its leave or dies.
"""

import atexit
import contextlib
import ctypes
import datetime
import sys
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from quipc._devices.ranks import Ranks, ended, timeout

_REQUEST_TAG, _REPLY_TAG = 0, 1
# In place of a memory's number: the reader needs no more, or its script has ended.
_FINISHED, _ENDED = -1, -2
_BYTES_AT_ONCE = 2**26
_WAIT_FOR_REQUEST, _WAIT_TO_LEAVE = datetime.timedelta(days=3650), datetime.timedelta(seconds=10)

_exchanges: "weakref.WeakSet[Exchange]" = weakref.WeakSet()
_threads: "weakref.WeakSet[threading.Thread]" = weakref.WeakSet()


def host_bytes(address: int, size: int) -> torch.Tensor:
    return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)


def _message(number: int, start: int = 0, stop: int = 0, generation: int = 0) -> torch.Tensor:
    return torch.tensor([number, start, stop, generation], device="cpu")


class _Memories:
    """A *generation* counts the changes that all ranks make together. No rank begins one without the others."""

    def __init__(self, memories: Sequence[torch.Tensor], gpus: Sequence[int]) -> None:
        self._memories, self._gpus, self._condition = memories, set(gpus), threading.Condition()
        self._events: list[torch.Event] = []
        self.generation = 0

    def advance(self) -> None:
        events = [torch.cuda.current_stream(gpu).record_event() for gpu in self._gpus]
        with self._condition:
            self.generation, self._events = self.generation + 1, events
            self._condition.notify_all()

    def read(self, number: int, start: int, stop: int, generation: int) -> torch.Tensor:
        with self._condition:
            if not self._condition.wait_for(lambda: self.generation >= generation, timeout().total_seconds()):
                raise RuntimeError("this rank has fallen behind")
        for event in self._events:
            event.synchronize()
        if not (part := self._memories[number][start:stop]).is_cuda:
            return part
        # The caller's stream may hold a collective of the user's, which waits for the reader.
        with torch.cuda.stream(torch.cuda.Stream(part.device)):
            return part.cpu()


def _serve(group: Any, reader: int, memories: _Memories) -> None:
    request = _message(0)
    with contextlib.suppress(RuntimeError):  # a reader that still lives reports it
        while True:
            group.recv([request], reader, _REQUEST_TAG).wait(_WAIT_FOR_REQUEST)
            number, start, stop, generation = request.tolist()
            if number == _ENDED:
                ended[reader] = time.monotonic()
            if number < 0:
                return
            group.send([memories.read(number, start, stop, generation)], reader, _REPLY_TAG).wait()


def _take_leave(group: Any, others: list[int], reason: int) -> None:
    while others:
        with contextlib.suppress(RuntimeError):
            group.send([_message(reason)], others.pop(), _REQUEST_TAG).wait(_WAIT_TO_LEAVE)


class Exchange:
    """All ranks make one together, of as many flat tensors of bytes. Those live until no rank has it any more."""

    def __init__(self, ranks: Ranks, memories: Sequence[torch.Tensor], gpus: Sequence[int]) -> None:
        """`gpus` are those that write the memories."""
        ranks.gather("compile")
        self._ranks, self._group, self._memories = ranks, ranks.connect(), _Memories(memories, gpus)
        self._others, self._lock = [rank for rank in range(ranks.count) if rank != ranks.rank], threading.Lock()
        for reader in self._others:
            thread = threading.Thread(target=_serve, args=(self._group, reader, self._memories), daemon=True)
            _threads.add(thread)
            thread.start()
        weakref.finalize(self, _take_leave, self._group, self._others, _FINISHED).atexit = False
        _exchanges.add(self)

    def advance(self) -> None:
        """Each rank calls it once it has made a change, or queued it on PyTorch's current streams."""
        self._memories.advance()

    def read(self, rank: int, number: int, start: int, destination: torch.Tensor) -> None:
        """Fills flat bytes on the host from that rank's memory, as it is after the changes that this one has made."""
        for offset in range(0, len(destination), _BYTES_AT_ONCE):
            part = destination[offset : offset + _BYTES_AT_ONCE]
            request = number, start + offset, start + offset + len(part), self._memories.generation
            if rank == self._ranks.rank:
                part.copy_(self._memories.read(*request))
                continue
            with self._lock, self._ranks.reaching_others():
                reply = self._group.recv([part], rank, _REPLY_TAG)
                try:
                    self._group.send([_message(*request)], rank, _REQUEST_TAG).wait()
                finally:  # even after Ctrl-C, or the next request would get this reply
                    reply.wait()

    def end(self) -> None:
        _take_leave(self._group, self._others, _ENDED)


@atexit.register
def _stay_for_readers() -> None:
    """The first rank may be saving the model. After an exception, though, the launcher must hear of it."""
    for exchange in list(_exchanges):
        exchange.end()
    for thread in [] if hasattr(sys, "last_value") else list(_threads):
        thread.join()
