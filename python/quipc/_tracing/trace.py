"""Exports the loss of one micro-batch as a graph."""

import contextlib
import dataclasses
import functools
import math
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind

from quipc._errors import CompileError
from quipc._spread import StayingOn, devices_handled
from quipc._state.assumptions import Assumptions
from quipc._state.recording import Recording
from quipc._support.private import (
    FakeTensorMode,
    keeping_no_grad_under_autocast,
    version,
    without_logged_failures,
    without_needless_work,
)
from quipc._support.stack import on_roomy_stack
from quipc._tensors.aliases import address
from quipc._tensors.hooks import refuse_backward_hooks, without_global_hooks
from quipc._tensors.model import ModelTensors, gradient_leaves
from quipc._tensors.tripwire import reading_no_values
from quipc._tracing.attributes import AttributeSnapshot
from quipc._tracing.batch import BatchLayout, Extent
from quipc._tracing.checkpointing import without_recomputation
from quipc._tracing.guard import TraceGuard, locate
from quipc._tracing.interceptions import prove_interceptions
from quipc._tracing.lengths import Dimension
from quipc._tracing.modes import TrainingModes, in_modes, on_copies
from quipc._tracing.repeats import Repeats
from quipc._tracing.symbols import symbols_as_numbers
from quipc._tracing.written_inputs import WrittenInputs, find_written_inputs

MODULE_PREFIX = "model."
NARROW_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}

Named = Mapping[str, torch.Tensor]
# It returns the loss, then optionally the metrics, and then optionally tensors of any shape.
LossFunction = Callable[[Any, Any], torch.Tensor | tuple[torch.Tensor, Named] | tuple[torch.Tensor, Named, Named]]


@dataclasses.dataclass(frozen=True)
class Objective:
    """The user's loss, with all that shapes its graphs."""

    tensors: ModelTensors
    loss_fn: LossFunction
    layout: BatchLayout
    precision: str
    # Where a trace notes what it takes from Python's state, if anyone is to follow that.
    assumptions: Assumptions | None = None

    def autocast(self) -> torch.autocast:
        dtype = NARROW_DTYPES.get(self.precision)
        return torch.autocast(
            self.tensors.device.type, dtype or torch.bfloat16, enabled=dtype is not None, cache_enabled=False
        )

    def compute(self, model: nn.Module, inputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, Named, Named]:
        result: Any = self.loss_fn(model, self.layout.build(inputs))
        has_more = isinstance(result, tuple) and len(result) in (2, 3)
        has_more = has_more and all(isinstance(part, Mapping) for part in result[1:])
        parts: tuple[Any, ...] = result if has_more else (result,)
        loss, metrics, results, *_ = *parts, dict[str, Any](), dict[str, Any]()
        return (
            _as_scalar(loss),
            {name: _as_metric(name, value) for name, value in metrics.items()},
            {name: _as_result(name, value) for name, value in results.items()},
        )


class Returned(NamedTuple):
    """The names of what one call of the loss has returned."""

    # An evaluation's graph has those of training in their place.
    metrics: tuple[str, ...]
    # The graph's last outputs.
    tensors: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Trace:
    program: ExportedProgram
    # From the names in the graph's signature to those of ModelTensors.
    names: dict[str, str]
    # The names of the outputs after the loss.
    metrics: tuple[str, ...]
    returned: Returned
    # The 16-bit types of ops that eager PyTorch runs under autocast, and the graph does not.
    avoided_dtypes: set[torch.dtype]
    # The placeholder of the numbers that vary, if the graph reads any.
    numbers: str | None
    # The tensors outside the model that get a gradient.
    outsiders: frozenset[str]
    written_inputs: WrittenInputs | None

    def narrow_dtypes(self) -> frozenset[torch.dtype]:
        dtypes = {
            getattr(node.meta.get("val"), "dtype", None)
            for module in self.program.graph_module.modules()
            if isinstance(module, torch.fx.GraphModule)
            for node in module.graph.nodes
        }
        return frozenset(dtype for dtype in NARROW_DTYPES.values() if dtype in dtypes | self.avoided_dtypes)

    def read_tensors(self) -> set[str]:
        """The names of the model's tensors that the loss uses."""
        used = {node.name for node in self.program.graph.find_nodes(op="placeholder") if node.users}
        specs = self.program.graph_signature.input_specs
        return {self.names[spec.target] for spec in specs if spec.target in self.names and spec.arg.name in used}


class _Loss(nn.Module):
    def __init__(self, model: nn.Module, compute: Callable[..., Any]) -> None:
        super().__init__()
        self.model = model
        self.compute = compute

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.compute(self.model, inputs)


def _as_scalar(loss: object) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor):
        raise CompileError(
            f"loss_fn must return a scalar tensor, or one and a dict of metrics, but it returned {type(loss).__name__}"
        )
    if loss.numel() != 1 or not loss.is_floating_point():
        raise CompileError(
            f"loss_fn must return a floating-point scalar, but it returned a {loss.dtype} tensor "
            f"of shape {list(loss.shape)}"
        )
    return loss.reshape(()) if loss.dim() else loss


def _check_name(kind: str, name: object) -> None:
    if not isinstance(name, str) or not name.isprintable() or not name:
        raise CompileError(f"a {kind}'s name must be printable text, not {name!r}")


def _as_result(name: object, value: object) -> torch.Tensor:
    _check_name("result", name)
    if not isinstance(value, torch.Tensor):
        raise CompileError(f"the result {name} must be a tensor, but it is {value!r}")
    return value.detach()


def _as_metric(name: object, value: object) -> torch.Tensor:
    _check_name("metric", name)
    if not isinstance(value, torch.Tensor) or value.numel() != 1:
        found = f"has the shape {list(value.shape)}" if isinstance(value, torch.Tensor) else f"is {value!r}"
        raise CompileError(f"the metric {name} must be a scalar tensor, but it {found}")
    return value.detach().reshape(()).double()


@dataclasses.dataclass
class _Outputs:
    """Makes a graph's outputs: the loss, the metrics, and then the other tensors."""

    objective: Objective
    # None until the loss has named its metrics.
    metrics: tuple[str, ...] | None
    # Its metrics may differ from training's.
    is_evaluation: bool
    returned: Returned = dataclasses.field(init=False)

    def compute(self, model: nn.Module, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        loss, metrics, results = self.objective.compute(model, inputs)
        self.returned = Returned(tuple(metrics), tuple(results))
        if self.metrics is None:
            self.metrics = tuple(metrics)
        if metrics.keys() != set(self.metrics) and not self.is_evaluation:
            raise CompileError(f"loss_fn returned the metrics {list(metrics)}, but earlier {list(self.metrics)}")
        reported = (metrics[name] if name in metrics else loss.new_full((), math.nan) for name in self.metrics)
        return [loss, *reported, *results.values()]


class _Export(NamedTuple):
    program: ExportedProgram
    guard: TraceGuard
    recording: Recording
    leaves: list[torch.Tensor]
    written_inputs: WrittenInputs | None


class _NeedsEveryLayerError(Exception):
    """The loss has turned out to write to memory, which only a trace without copied layers can follow."""


def _export(outputs: _Outputs, extent: Extent, assumptions: Assumptions, symbolic: Sequence[Dimension]) -> _Export:
    with contextlib.suppress(_NeedsEveryLayerError):
        return _export_once(outputs, extent, assumptions, symbolic, may_copy=True)
    return _export_once(outputs, extent, assumptions, symbolic, may_copy=False)


def _export_once(
    outputs: _Outputs, extent: Extent, assumptions: Assumptions, symbolic: Sequence[Dimension], *, may_copy: bool
) -> _Export:
    objective = outputs.objective
    model = objective.tensors.model
    guard, attributes = TraceGuard(objective.tensors), AttributeSnapshot(model)
    recording = guard.observer = Recording(objective.tensors, objective.loss_fn, assumptions, guard.refuse)
    leaves: list[torch.Tensor] = []
    written_inputs: WrittenInputs | None = None
    moves = StayingOn(objective.tensors.device) if objective.tensors.is_spread else contextlib.nullcontext()

    def compute(traced_model: nn.Module, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor | tuple[torch.Tensor, ...]:
        nonlocal written_inputs

        def run() -> list[torch.Tensor]:
            if outputs.is_evaluation:
                recording.switch_to_eval_mode()
            given = guard.known_values.substitute(inputs, extent.values, objective.layout.names)
            repeats = Repeats(traced_model, guard, recording, objective.tensors.device)
            with repeats.copying() if may_copy else contextlib.nullcontext():
                results = outputs.compute(traced_model, given)
            is_input_written = versions != list(map(version, inputs))
            if repeats.has_copied and (is_input_written or guard.recomputations.has_lasting_writes()):
                raise _NeedsEveryLayerError
            if not outputs.is_evaluation:
                guard.recomputations.repeat_writes(results[0])
            return results

        versions = list(map(version, inputs))
        copies = on_copies(objective.tensors, is_wanted=outputs.is_evaluation)
        sizes = symbols_as_numbers() if symbolic else contextlib.nullcontext()
        with global_hooks(), copies as guard.copies, moves, guard.watching(), sizes:
            loss, *metrics = recording.run(run)
        guard.check_no_custom_backward(loss)
        written_inputs = find_written_inputs(inputs, versions, guard.reshaped_at, assumptions.tape.input)
        if not outputs.is_evaluation:
            guard.check_results_used(loss)
            leaves[:] = gradient_leaves(loss)
        return (loss, *metrics) if metrics else loss

    inputs = objective.layout.blanks(extent, objective.tensors.device)
    by_input = tuple({dim: Dim.AUTO for own, dim in symbolic if own == position} for position in range(len(inputs)))
    shapes = (by_input,) if symbolic else None
    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            objective.autocast(),
            without_recomputation(guard.recomputations.region),
            without_logged_failures(),
            keeping_no_grad_under_autocast(),
            without_needless_work(),
            without_global_hooks() as global_hooks,
        ):
            program = torch.export.export(_Loss(model, compute), inputs, dynamic_shapes=shapes, strict=False)
    except (CompileError, _NeedsEveryLayerError):
        raise
    except Exception as error:
        frames = list(traceback.walk_tb(error.__traceback__))[::-1]
        message = f"the loss could not be exported: {type(error).__name__}: {error}"
        raise guard.refusal or CompileError(locate(model, frames, message)) from error
    finally:
        attributes.restore()  # export itself replaces container attributes with copies
    if guard.refusal:
        raise guard.refusal
    program.example_inputs = None  # as large as a micro-batch, and of no use to anyone
    return _Export(program, guard, recording, leaves, written_inputs)


def _is_same_program(first: ExportedProgram, second: ExportedProgram) -> bool:
    def code(program: ExportedProgram) -> list[str]:
        modules = (module for module in program.graph_module.modules() if isinstance(module, torch.fx.GraphModule))
        return [module.graph.python_code("self").src for module in modules]

    def is_same(ours: Any, theirs: Any) -> bool:
        return _memory(ours) == _memory(theirs) or (ours.dtype == theirs.dtype and torch.equal(ours, theirs))

    return (
        code(first) == code(second)
        and first.constants.keys() == second.constants.keys()
        and all(is_same(value, second.constants[name]) for name, value in first.constants.items())
    )


def _export_steady(export: Callable[[], _Export], assumptions: Assumptions) -> list[_Export]:
    """Gives two if the first call fills a cache or notes that it has warned, and the next computes the same."""
    conditions = dict(assumptions.tape.conditions)
    first = export()
    while first.recording.refine():
        assumptions.tape.conditions = dict(conditions)
        first = export()
    if not (advances := first.recording.advances()):
        return [first]
    first.recording.refuse_traced(advances)
    first.recording.set_up()
    second = None
    with contextlib.suppress(CompileError):
        second = export()
    if second and (further := second.recording.advances()):
        second.recording.refuse_advance(further[0])
    if not second or not _is_same_program(first.program, second.program):
        first.recording.refuse_advance(advances[0])
    return [first, second]


def _on_one_device(tensors: ModelTensors) -> contextlib.AbstractContextManager[None]:
    """The tensors of a model on several devices pose as the first one's.

    Those of the meta device pose as the CPU's, as it has no autocast and models branch on it.
    """
    if not tensors.first_on_meta and not tensors.is_spread:
        return contextlib.nullcontext()
    stand_ins = {}
    with torch.inference_mode(False), FakeTensorMode():
        for name, tensor in tensors.by_name.items():
            fake = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensors.device)
            stand_ins[name] = nn.Parameter(fake, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else fake
    return tensors.replaced_by(stand_ins)


def _memory(tensor: torch.Tensor) -> tuple[object, ...]:
    return address(tensor), tensor.dtype, tensor.shape, tensor.stride()


def _find_placeholder(program: ExportedProgram, constant: torch.Tensor) -> str | None:
    for spec in program.graph_signature.input_specs:
        tensor = program.constants.get(spec.target or "")
        if isinstance(tensor, torch.Tensor) and _memory(tensor) == _memory(constant):
            return str(spec.arg.name)
    return None


def _name_placeholders(
    program: ExportedProgram, guard: TraceGuard, tensors: ModelTensors, numbers: str | None
) -> dict[str, str]:
    model = tensors.model
    registered = {
        **dict(model.named_parameters(MODULE_PREFIX[:-1], remove_duplicate=False)),
        **dict(model.named_buffers(MODULE_PREFIX[:-1], remove_duplicate=False)),
    }
    # Export may hold a detached alias, through which edits of the user's tensor would go unnoticed.
    originals = {_memory(tensor): tensor for tensor in guard.captured.values()}
    names = {}
    for spec in program.graph_signature.input_specs:
        if spec.kind == InputKind.USER_INPUT or spec.target is None or spec.arg.name == numbers:
            continue
        tensor = registered.get(spec.target, program.constants.get(spec.target))
        if not isinstance(tensor, torch.Tensor):
            raise CompileError(f"the loss uses {spec.target}, which is not a tensor")
        hint = spec.target.removeprefix(MODULE_PREFIX)
        if spec.target not in registered:
            # Checkpoints tell by the name whether a tensor is the loss's own constant.
            if _memory(tensor) not in originals and "lifted_tensor_" in hint:
                hint = f"literal_tensor_{hint.rpartition('_')[2]}"
            tensor = originals.get(_memory(tensor), tensor)
        names[spec.target] = tensors.capture(tensor, hint)
    return names


@on_roomy_stack
@reading_no_values()
def trace(
    objective: Objective,
    modes: TrainingModes | None,
    extent: Extent,
    metrics: tuple[str, ...] | None = None,
    *,
    symbolic: Sequence[Dimension] = (),
) -> Trace:
    """Exports with the modules in the given modes, or for None in eval mode. Changes no state.

    `metrics` are those of the graphs that this one will be compiled with. The `symbolic` dimensions get symbols.
    """
    prove_interceptions()
    tensors, outputs = objective.tensors, _Outputs(objective, metrics, is_evaluation=modes is None)
    tensors.check_usable()
    if modes is not None:
        refuse_backward_hooks(tensors)
    assumptions = objective.assumptions or Assumptions()
    given_modes = contextlib.nullcontext() if modes is None else in_modes(tensors.model, modes)
    with assumptions.set_up.done():
        with given_modes, _on_one_device(tensors), devices_handled():
            export = functools.partial(_export, outputs, extent, assumptions, symbolic)
            *earlier, (program, guard, recording, leaves, written_inputs) = _export_steady(export, assumptions)
        if symbolic:
            recording.refuse_escaped_sizes()
        for first_call in earlier:
            first_call.recording.keep_reads()
        recording.keep(extent)
    numbers = _find_placeholder(program, assumptions.tape.input)
    names = _name_placeholders(program, guard, tensors, numbers)
    tensors.check_usable()
    tensors.check_no_shared_memory()
    outsiders = tensors.find_outsiders(leaves)
    metrics, avoided = outputs.metrics or (), guard.avoided_dtypes
    return Trace(program, names, metrics, outputs.returned, avoided, numbers, outsiders, written_inputs)
