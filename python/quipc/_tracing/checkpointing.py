"""Traces through `torch.utils.checkpoint`.

A checkpointed region becomes a plain call, which has the same gradients. But PyTorch runs the region again in the
backward pass, so what it writes into buffers, such as batch norm's statistics, is written twice.
"""

import contextlib
import dataclasses
import sys
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import fx

from quipc._support import private
from quipc._tensors.model import autograd_nodes
from quipc._tensors.trees import tensors_in
from quipc._tracing.writes import destinations, lasting_storages, storages_of, updated_statistics

Frames = list[tuple[FrameType, int]]
RegionMaker = Callable[[bool], contextlib.AbstractContextManager[object]]

# Unless it is reentrant, the second run stops once it has all that was saved for the backward pass. These surely save.
_SAVING_CALLS = {
    *("linear", "matmul", "bmm", "conv1d", "conv2d", "conv3d", "scaled_dot_product_attention"),
    *("batch_norm", "instance_norm", "layer_norm", "group_norm"),
}


def without_recomputation(region: RegionMaker = contextlib.nullcontext) -> contextlib.AbstractContextManager[None]:
    """Makes checkpointing a plain call within `region(is_reentrant)`."""

    def run_reentrant(function: Any, *args: object) -> Any:
        if any(isinstance(value, torch.Tensor) and value.requires_grad for value in args):
            with region(True):
                return function(*args)
        with torch.no_grad():
            return function(*args)

    return private.intercepting_checkpoints(run_reentrant, lambda: region(False))


@dataclasses.dataclass(eq=False)
class _Call:
    name: str
    function: Callable[..., Any]
    args: Any
    kwargs: dict[str, Any]
    # What it added to the traced graph, and to autograd's.
    nodes: list[fx.Node]
    grad_fns: list[Any]
    is_nested: bool
    # The storages that it writes. The rest is set only if there are any.
    written: set[int]
    versions: list[tuple[torch.Tensor, int]] = dataclasses.field(default_factory=list)
    frames: Frames = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class _Region:
    is_reentrant: bool
    calls: list[_Call] = dataclasses.field(default_factory=list)

    def count_repeated(self, reached: set[Any]) -> int:
        """How many of its first calls surely run again, given the nodes that the backward pass reaches."""
        if self.is_reentrant:
            return len(self.calls)
        # Batch norm saves what it has computed, and the others their operands.
        return max(
            (
                position + (call.name == "batch_norm")
                for position, call in enumerate(self.calls)
                if call.name in _SAVING_CALLS and reached.intersection(call.grad_fns)
            ),
            default=0,
        )


class Recomputations:
    """Repeats, after the loss, the writes that PyTorch's backward pass would repeat. For one trace."""

    def __init__(self, refuse: Callable[[str, Frames], NoReturn]) -> None:
        self._refuse = refuse
        self._open: list[_Region] = []
        self._closed: list[_Region] = []

    @contextlib.contextmanager
    def region(self, is_reentrant: bool) -> Iterator[None]:
        self._open.append(_Region(is_reentrant))
        try:
            yield
        finally:
            self._closed.append(self._open.pop())

    def note(
        self, name: str, function: Callable[..., Any], args: Any, kwargs: Any, result: Any, nodes: list[fx.Node]
    ) -> None:
        """Takes each PyTorch call of the loss, once it has run."""
        if not self._open or not nodes:
            return
        written = storages_of([*map(destinations, nodes), *map(updated_statistics, nodes)])
        with private.without_torch_function():
            grad_fns = [tensor.grad_fn for tensor in tensors_in(result)]
        call = _Call(name, function, args, kwargs, nodes, grad_fns, len(self._open) > 1, written)
        if written:
            operands = filter(private.is_fake, tensors_in((args, kwargs)))
            call.versions = [(operand, private.version(operand)) for operand in operands]
            call.frames = list(traceback.walk_stack(sys._getframe()))
        for region in self._open:
            region.calls.append(call)

    def has_lasting_writes(self) -> bool:
        written = {storage for region in self._closed for call in region.calls for storage in call.written}
        return bool(written and written & lasting_storages(private.active_tracer().graph).keys())

    def repeat_writes(self, loss: torch.Tensor) -> None:
        if not self.has_lasting_writes():
            return
        regions, self._closed = self._closed, []
        lasting, reached = lasting_storages(private.active_tracer().graph), autograd_nodes(loss)
        for region in reversed(regions):
            writers = [call for call in region.calls if call.written & lasting.keys()]
            if writers and any(reached.intersection(call.grad_fns) for call in region.calls):
                self._check(region, writers, lasting, reached)
                with torch.no_grad():
                    for call in writers:
                        call.function(*call.args, **call.kwargs)

    def _check(self, region: _Region, writers: list[_Call], lasting: dict[int, object], reached: set[Any]) -> None:
        """A write can be repeated by itself only if the second run would give it the same operands."""

        def sources(storages: set[int]) -> set[object]:
            return {lasting[storage] for storage in storages & lasting.keys()}

        read: set[object] = set()
        for node in (node for call in region.calls if call not in writers for node in call.nodes):
            read |= sources(storages_of(node.all_input_nodes)) - sources(storages_of(node))  # a view reads nothing
        repeated = region.calls[: region.count_repeated(reached)]
        for call in writers:
            changed = (operand for operand, version in call.versions if private.version(operand) != version)
            if call.is_nested:
                problem = "as often as the nesting of the regions demands"
            elif sources(call.written) & read:
                problem = "and the region would then compute with other values"
            elif call not in repeated:
                problem = "unless it stops before that"
            elif set(map(private.storage_identity, changed)) - lasting.keys():
                problem = "from a value that the loss overwrites in place"
            else:
                continue
            self._refuse(
                "this writes to a buffer inside a checkpointed region. PyTorch does that again in the backward pass, "
                f"{problem}. Write it outside the region, or leave checkpointing out: memory_budget= saves the memory",
                call.frames,
            )
