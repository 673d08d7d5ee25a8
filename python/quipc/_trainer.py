"""Drives a compiled step."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from quipc._archive import Graph, serialize_graph, temporary_archive
from quipc._budget import measure_room
from quipc._errors import Error, VerificationError, warn
from quipc._memory import ModelMemory, parked_on_disk, view
from quipc._native_tools import run_compiler
from quipc._optimizer import OptimizerLink
from quipc._plan import Plan, parse_plan
from quipc._python_state import training_modes
from quipc._reference import Reference
from quipc._report import VerificationReport
from quipc._runtime import Artifact, Role, StepResult
from quipc._trace import Objective, trace
from quipc._verify import compare

_VERIFICATION_FLAG = "--verification-program"


@contextlib.contextmanager
def _editing_state() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad():
        yield


class Trainer:
    """A compiled training step, bound to its model and optimizer. `quipc.compile` makes one."""

    def __init__(
        self,
        objective: Objective,
        optimizer: OptimizerLink,
        device: torch.device,
        flags: list[str],
        budget: int | None,
        seed: int,
        *,
        summed: bool,
    ) -> None:
        self._objective = objective
        self._model = objective.tensors.model
        self._optimizer = optimizer
        self._device = device
        self._is_cuda = device.type == "cuda"
        self._flags = flags
        self._summed = summed
        self._warnings: set[str] = set()
        self._modes = training_modes(self._model)
        self._training = self._model.training
        traced = trace(objective, self._modes)
        self._has_narrow_values = traced.has_narrow_values()
        self._graphs = {"train": serialize_graph(traced)}
        read = traced.read_tensors()
        del traced  # it holds the old storage of every parameter
        room = measure_room(objective.tensors, read, device)
        # Fixed here: later the trainer itself holds the memory.
        self._budget = budget or room.after_moving
        artifact = self._compile(self._graphs, flags)
        # On the host, pages that were allocated but not yet written take no room.
        is_tight = self._is_cuda and parse_plan(artifact.plan).devices[0].total_bytes > room.now
        with _editing_state(), parked_on_disk(objective.tensors, device) if is_tight else contextlib.nullcontext():
            self._memory = ModelMemory(artifact, objective.tensors, device)
            self._runtime = self._memory.runtime
            optimizer.attach(self._runtime)
            for index in artifact.tensors(Role.RANDOM_STATE).values():
                view(self._runtime, index)[0] = seed - 2**64 if seed >= 2**63 else seed
        self._take_up(artifact)
        torch.cuda.empty_cache()  # the weights' old memory

    @property
    def plan(self) -> Plan:
        """What the step trains, and the memory and kernels that it takes."""
        return self._plan

    def step(self, batch: Any) -> StepResult:
        """Queues forward, backward and update. The batch's memory may be reused at once."""
        tensors = self._objective.layout.flatten(batch)
        self._follow_training_mode()
        self._optimizer.send_hyperparameters()
        result = self._run(b"step", tensors)
        self._memory.note_step()
        self._optimizer.note_step()
        return result

    def gradients(self, batch: Any) -> dict[str, torch.Tensor]:
        """The unclipped gradient of each trainable parameter, by name. Changes no state."""
        tensors = self._objective.layout.flatten(batch)
        self._follow_training_mode()
        _, gradients = self._differentiate(b"gradients", tensors)
        return {name: gradient.clone() for name, gradient in gradients.items()}

    def evaluate(self, batch: Any) -> float:
        """The loss in eval mode. Changes no state. The first call compiles."""
        tensors = self._objective.layout.flatten(batch)
        if "eval" not in self._graphs:
            self.refresh()
            graph = serialize_graph(trace(self._objective, None))
            self._recompile({**self._graphs, "eval": graph}, self._flags)
        return self._run(b"evaluate", tensors).loss

    def verify(self, batch: Any) -> VerificationReport:
        """Compares the loss and every gradient with eager PyTorch's. Changes no state.

        Raises VerificationError, which names the first tensor that differs.
        """
        tensors = self._objective.layout.flatten(batch)
        self._follow_training_mode()
        dropout = self._plan.dropout
        if dropout and _VERIFICATION_FLAG not in self._flags:
            self.refresh()
            self._recompile(self._graphs, [*self._flags, _VERIFICATION_FLAG])
        loss, gradients = self._differentiate(b"gradients_without_dropout" if dropout else b"gradients", tensors)
        written = self._runtime.artifact.tensors(Role.BUFFER)
        reference = Reference(self._objective, self._modes, tensors, written=set(written), summed=self._summed)
        report = VerificationReport(*compare(loss, gradients, reference, self._has_narrow_values), dropout)
        if not all(comparison.passed for comparison in (report.loss, *report.gradients.values())):
            raise VerificationError(str(report))
        return report

    def refresh(self) -> None:
        """Reads the model and the optimizer's state again. Only edits through `.data` need this."""
        self._objective.tensors.follow_replacements()
        with _editing_state():
            self._optimizer.adopt_state()
            self._memory.adopt()
        self._runtime.refresh(self._stream())

    def _stream(self) -> int:
        return torch._C._cuda_getCurrentRawStream(self._device.index) if self._is_cuda else 0

    def _run(self, program: bytes, tensors: list[torch.Tensor]) -> StepResult:
        if self._memory.changed() or self._optimizer.state_changed():
            self.refresh()
        inputs = []
        for position in self._input_positions:
            tensor = tensors[position]
            on_device = not tensor.is_cpu
            if on_device and tensor.device != self._device:
                tensor, on_device = tensor.to(self._device), self._is_cuda
            tensors[position] = tensor = tensor.contiguous()  # the list keeps a copy alive
            inputs.append((tensor.data_ptr(), tensor.nbytes, on_device))
        return self._runtime.run(program, inputs, self._stream())

    def _differentiate(self, program: bytes, tensors: list[torch.Tensor]) -> tuple[float, dict[str, torch.Tensor]]:
        """The gradients are views, which the next run overwrites."""
        loss = self._run(program, tensors).loss
        indices = self._runtime.artifact.tensors(Role.GRADIENT)
        names = self._objective.tensors.parameters
        return loss, {name: view(self._runtime, indices[name]) for name in names if name in indices}

    def _follow_training_mode(self) -> None:
        if self._model.training == self._training:
            return
        if self._model.training:
            # Pretrained models load in eval mode, and loops call train() only after compiling.
            self.refresh()
            modes = training_modes(self._model)
            traced = trace(self._objective, modes)
            self._recompile({**self._graphs, "train": serialize_graph(traced)}, self._flags)
            self._modes, self._training = modes, True
        elif self._plan.dropout or self._runtime.artifact.tensors(Role.BUFFER):
            self._warn_once("the model is in eval mode, but the step was compiled in train mode and stays in it")

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            warn(message)

    def _compile(self, graphs: dict[str, Graph], flags: list[str]) -> Artifact:
        with temporary_archive(self._objective, graphs, self._optimizer.description) as archive:
            data, warnings = run_compiler(archive, flags, self._budget)
        for message in warnings:
            self._warn_once(message)
        return Artifact(data)

    def _recompile(self, graphs: dict[str, Graph], flags: list[str]) -> None:
        artifact = self._compile(graphs, flags)
        torch.cuda.empty_cache()
        try:
            with _editing_state():
                self._memory.reload(artifact)
        except Error:
            self.refresh()  # back to the programs that it had
            raise
        self._graphs, self._flags = graphs, flags
        self._take_up(artifact)

    def _take_up(self, artifact: Artifact) -> None:
        self._plan = parse_plan(artifact.plan)
        self._input_positions = list(map(self._objective.layout.names.index, artifact.tensors(Role.INPUT)))
        self.refresh()
