"""Exports the loss of one micro-batch as a graph."""

import contextlib
import dataclasses
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from quipc._batch import BatchLayout
from quipc._errors import CompileError, warn
from quipc._guard import TraceGuard, locate, refuse_backward_hooks
from quipc._python_state import (
    Attribute,
    AttributeSnapshot,
    GeneratorSnapshot,
    TrainingModes,
    in_modes,
    without_recomputation,
)
from quipc._tensors import ModelTensors, address

MODULE_PREFIX = "model."
NARROW_DTYPES = (torch.bfloat16, torch.float16)


@dataclasses.dataclass(frozen=True)
class Objective:
    """The user's loss, with all that shapes its graphs."""

    tensors: ModelTensors
    loss_fn: Callable[[Any, Any], torch.Tensor]
    layout: BatchLayout
    precision: str

    def autocast(self) -> torch.autocast:
        return torch.autocast(
            self.tensors.device.type, torch.bfloat16, enabled=self.precision == "bf16", cache_enabled=False
        )


@dataclasses.dataclass(frozen=True)
class Trace:
    program: ExportedProgram
    # From the names in the graph's signature to those of ModelTensors.
    names: dict[str, str]

    def has_narrow_values(self) -> bool:
        return any(
            getattr(node.meta.get("val"), "dtype", None) in NARROW_DTYPES
            for module in self.program.graph_module.modules()
            if isinstance(module, torch.fx.GraphModule)
            for node in module.graph.nodes
        )

    def read_tensors(self) -> set[str]:
        """The names of the model's tensors that the loss uses."""
        used = {node.name for node in self.program.graph.find_nodes(op="placeholder") if node.users}
        specs = self.program.graph_signature.input_specs
        return {self.names[spec.target] for spec in specs if spec.target in self.names and spec.arg.name in used}


class _Loss(nn.Module):
    def __init__(self, model: nn.Module, compute: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.model = model
        self.compute = compute

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.compute(self.model, inputs)


def _as_scalar(loss: object) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor):
        raise CompileError(f"loss_fn must return a scalar tensor, but it returned {type(loss).__name__}")
    if loss.numel() != 1 or not loss.is_floating_point():
        raise CompileError(
            f"loss_fn must return a floating-point scalar, but it returned a {loss.dtype} tensor "
            f"of shape {list(loss.shape)}"
        )
    return loss.reshape(()) if loss.dim() else loss


def _export(objective: Objective, unreadable: list[Attribute]) -> tuple[ExportedProgram, TraceGuard, list[Attribute]]:
    """Also returns the module attributes that the loss assigns."""
    model = objective.tensors.model
    guard, attributes = TraceGuard(objective.tensors), AttributeSnapshot(model)
    assigned: list[Attribute] = []

    def compute(traced_model: nn.Module, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
        generators = GeneratorSnapshot()
        try:
            with guard.watching(unreadable):
                loss = _as_scalar(objective.loss_fn(traced_model, objective.layout.build(inputs)))
            guard.check_no_custom_backward(loss)
        finally:
            assigned[:], edited = attributes.restore()
            drawn = generators.restore()
        if edited:
            raise CompileError(
                f"the loss edits the Python container {edited[0]}, which a compiled step would not do. Keep state "
                "in a buffer and update that in place; if it is a cache, call the model once before compiling"
            )
        if drawn:
            raise CompileError(
                f"the loss draws from {drawn[0]}, so every compiled step would repeat one draw. "
                "Draw outside loss_fn, and pass the result as a tensor of the batch"
            )
        return loss

    inputs = objective.layout.blank_micro_batch(objective.tensors.device)
    try:
        with torch.inference_mode(False), torch.enable_grad(), objective.autocast(), without_recomputation():
            program = torch.export.export(_Loss(model, compute), inputs, strict=False)
    except CompileError:
        raise
    except Exception as error:
        frames = list(traceback.walk_tb(error.__traceback__))[::-1]
        message = f"the loss could not be exported: {type(error).__name__}: {error}"
        raise guard.refusal or CompileError(locate(model, frames, message)) from error
    finally:
        attributes.restore()  # export itself replaces container attributes with copies
    if guard.refusal:
        raise guard.refusal
    return program, guard, assigned


def _off_meta(tensors: ModelTensors) -> contextlib.AbstractContextManager[None]:
    """The meta device has no autocast, and models branch on it, so its tensors pose as the CPU's."""
    if not tensors.first_on_meta:
        return contextlib.nullcontext()
    stand_ins = {}
    with torch.inference_mode(False), FakeTensorMode():
        for name, tensor in tensors.by_name.items():
            fake = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensors.device)
            stand_ins[name] = nn.Parameter(fake, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else fake
    return tensors.replaced_by(stand_ins)


def _memory(tensor: torch.Tensor) -> tuple[object, ...]:
    return address(tensor), tensor.dtype, tensor.shape, tensor.stride()


def _name_placeholders(program: ExportedProgram, guard: TraceGuard, tensors: ModelTensors) -> dict[str, str]:
    model = tensors.model
    registered = {
        **dict(model.named_parameters(MODULE_PREFIX[:-1], remove_duplicate=False)),
        **dict(model.named_buffers(MODULE_PREFIX[:-1], remove_duplicate=False)),
    }
    # Export may hold a detached alias, through which edits of the user's tensor would go unnoticed.
    originals = {_memory(tensor): tensor for tensor in guard.captured.values()}
    names = {}
    for spec in program.graph_signature.input_specs:
        if spec.kind == InputKind.USER_INPUT or spec.target is None:
            continue
        tensor = registered.get(spec.target, program.constants.get(spec.target))
        if not isinstance(tensor, torch.Tensor):
            raise CompileError(f"the loss uses {spec.target}, which is not a tensor")
        if spec.target not in registered:
            tensor = originals.get(_memory(tensor), tensor)
        names[spec.target] = tensors.capture(tensor, spec.target.removeprefix(MODULE_PREFIX))
    return names


def trace(objective: Objective, modes: TrainingModes | None) -> Trace:
    """Exports with the modules in the given modes, or for None in eval mode. Changes no state."""
    tensors = objective.tensors
    tensors.check_usable()
    if modes is not None:
        refuse_backward_hooks(tensors)
    with in_modes(tensors.model, modes), _off_meta(tensors):
        program, guard, assigned = _export(objective, [])
        if assigned:
            # An attribute that is always written before it is read only carries a value within one call.
            _export(objective, assigned)
            paths = ", ".join(attribute.path for attribute in assigned)
            warn(f"the loss assigns module attributes that compiled steps will not update: {paths}")
    names = _name_placeholders(program, guard, tensors)
    tensors.check_usable()
    tensors.check_no_shared_memory()
    return Trace(program, names)
