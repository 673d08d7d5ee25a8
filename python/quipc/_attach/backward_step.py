"""A compiled forward and backward pass, which leaves the update to the trainer's own optimizer."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from quipc._binding.binding import refuse_inputs_with_gradients
from quipc._binding.optimizer import OptimizerLink
from quipc._engine.artifact import Artifact, Role
from quipc._engine.result import StepResult
from quipc._errors import CompileError, Error
from quipc._support import private
from quipc._tensors import transfer
from quipc._tensors.model import ModelTensors
from quipc._tensors.tripwire import editing_state
from quipc._training.trainer import Trainer
from quipc._training.versions import Version

_MOST_TRACES_IN_A_ROW = 8


class NoOptimizer(OptimizerLink):
    needs_parameters = False

    def __init__(self, tensors: ModelTensors) -> None:
        super().__init__(torch.optim.SGD([{"params": []}]), tensors)

    def renewed(self, tensors: ModelTensors) -> "NoOptimizer":
        return NoOptimizer(tensors)

    def check_step(self) -> None:
        """The trainer's own optimizer runs all hooks."""


class _Delivery(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, deliver: Callable[[torch.Tensor], None], loss: torch.Tensor, *_: Any) -> torch.Tensor:
        ctx.deliver = deliver
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, factor: torch.Tensor) -> tuple[None, ...]:
        ctx.deliver(factor.reshape(()))
        return (None,) * len(ctx.needs_input_grad)


class BackwardStep(Trainer):
    # What `_gradients` was made for.
    _viewed: Artifact | None = None
    _gradients: list[tuple[torch.Tensor, torch.Tensor]]
    # Stands for the latest run, until its gradients have been delivered.
    _ticket: object = None
    _seen_versions: "weakref.WeakSet[Version] | None" = None
    _traces_in_a_row = 0

    def run(self, batch: Any, position: int, keeps_buffers: Callable[[list[str]], bool]) -> StepResult:
        """`position` keys the random numbers. `keeps_buffers` gets the results' names, and says if to rewind later."""
        binding = self._binding
        call = self._prepare("step", batch)
        refuse_inputs_with_gradients(self._layout.names, call.given)
        self._refuse_endless_tracing()
        names = self._version.entries[call.variant.of("train")].graph.returned.tensors
        self._ticket = object()
        with editing_state():
            for state in self._binding.replicas(Role.RANDOM_STATE):
                state[1].fill_(position)
            self._earlier_buffers = [b.clone() for b in self._written_buffers()] if keeps_buffers(list(names)) else []
        result = self._binding.step(call.variant.of("step"), self._inputs(call), delivers_gradients=False)
        self._add_tensors(result, call, "train")
        self._version.assumptions.apply_effects(call.variant.last_extent)
        if self._viewed is not self._runtime.artifact or self._binding is not binding:
            self._viewed, self._gradients = self._runtime.artifact, self._binding.unheld_gradients()
        return result

    def _refuse_endless_tracing(self) -> None:
        seen = self._seen_versions = self._seen_versions or weakref.WeakSet()
        self._traces_in_a_row = 0 if self._version in seen else self._traces_in_a_row + 1
        seen.add(self._version)
        if self._traces_in_a_row <= _MOST_TRACES_IN_A_ROW:
            return
        if causes := " and ".join(self._version.causes[:3]):
            raise CompileError(
                f"the loss reads {causes}, whose changes have made {_MOST_TRACES_IN_A_ROW} steps in a row trace it "
                "again. Read that in a callback instead"
            )
        raise CompileError(
            f"{_MOST_TRACES_IN_A_ROW} steps in a row have had to trace the loss again, as the model's structure or the "
            "parameters that the loss depends on changed. Give each loss a term of all parameters, times 0 if need be"
        )

    def _written_buffers(self) -> list[torch.Tensor]:
        return [self._objective.tensors.by_name[name] for name in self._runtime.artifact.tensors(Role.BUFFER)]

    @contextlib.contextmanager
    def rewinding_buffers(self) -> Iterator[None]:
        """A replay sees them as the pass did, and what it writes to them a second time is dropped."""
        with editing_state():
            buffers = self._written_buffers()
            latest = [buffer.clone() for buffer in buffers]
            private.copy_each(buffers, self._earlier_buffers)
        try:
            yield
        finally:
            with editing_state():
                private.copy_each(buffers, latest)

    def with_gradients(self, loss: torch.Tensor, *, reaches_parameters: bool) -> torch.Tensor:
        """A backward pass from the result adds the latest run's gradients to `.grad`, times the factor that it brings.

        With `reaches_parameters` it also visits their autograd nodes, where DDP waits for it.
        """
        ticket = self._ticket

        def deliver(factor: torch.Tensor) -> None:
            if ticket is not self._ticket:
                raise Error("a compiled loss has one backward pass, which must come before the next loss is computed")
            self._ticket = None
            with editing_state():
                self._accumulate(factor)

        leaves = [tensor for tensor, _ in self._gradients] if reaches_parameters else []
        apply: Callable[..., torch.Tensor] = _Delivery.apply
        return apply(deliver, loss.detach(), torch.empty(0, requires_grad=True), *leaves)

    def _accumulate(self, factor: torch.Tensor) -> None:
        pairs = [(tensor, gradient) for tensor, gradient in self._gradients if private.requires_grad(tensor)]
        private.multiply_each([gradient for _, gradient in pairs], factor.to(pairs[0][1].dtype))
        first: tuple[list[torch.Tensor], list[torch.Tensor]] = [], []
        later: tuple[list[torch.Tensor], list[torch.Tensor]] = [], []
        for tensor, gradient in pairs:
            totals, terms = first if (total := tensor.grad) is None else later
            if total is None:
                tensor.grad = total = torch.empty_like(tensor)
            totals.append(total)
            terms.append(gradient if gradient.device == total.device else transfer.move(gradient, total.device))
        private.copy_each(*first)
        private.add_each(*later)
