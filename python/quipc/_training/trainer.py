"""A compiled training step."""

import dataclasses
import functools
import math
import os
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch

from quipc._binding import checkpoint
from quipc._binding.binding import Binding, refuse_inputs_with_gradients
from quipc._binding.memory import destinations, parked_on_disk
from quipc._binding.optimizer import OptimizerLink
from quipc._binding.views import view
from quipc._devices.ranks import Ranks, digest
from quipc._engine.artifact import Role
from quipc._engine.result import StepResult
from quipc._errors import CompileError, Error, Restructured, VerificationError, explained
from quipc._plan import Plan
from quipc._report import Profile, VerificationReport
from quipc._state.numbers import INPUT_NAME
from quipc._tensors.hooks import GradientHooks
from quipc._tensors.model import ModelTensors
from quipc._tensors.tripwire import editing_state
from quipc._tracing.archive import Entries
from quipc._tracing.batch import Extent, Variant
from quipc._tracing.modes import training_modes
from quipc._tracing.trace import Objective
from quipc._training.compiler import Settings
from quipc._training.profile import build_profile
from quipc._training.programs import Compiled, Programs, gradients_flag
from quipc._training.variants import Call, Variants
from quipc._training.versions import Version
from quipc._training.write_back import Outdated, WriteBack
from quipc._verifying.comparison import compare
from quipc._verifying.reference import Reference, are_finite

Result = TypeVar("Result")

_VERIFICATION_FLAG, _WITHOUT_DROPOUT = "--verification-program", "gradients_without_dropout"
_TRAIN_WITHOUT_DROPOUT = "train_without_dropout"


class Trainer:
    """A compiled training step, bound to its model and optimizer. `quipc.compile` makes one.

    With several ranks, all of them call each method but `refresh`, in the same order.
    """

    _programs: Programs
    _binding: Binding
    # That of the call at hand.
    _version: Version
    # None until a loss writes into its batch.
    _outdated: Outdated | None = None

    def __init__(self, objective: Objective, optimizer: OptimizerLink, settings: Settings, ranks: Ranks) -> None:
        self._layout, self._settings, self._devices, self._ranks = objective.layout, settings, settings.devices, ranks
        self._variants_by_version: weakref.WeakKeyDictionary[Version, Variants] = weakref.WeakKeyDictionary()
        self._start(objective, optimizer)
        self._largest, self._alone_and_largest = self._layout.variant(self._layout.largest), [self._layout.largest]
        self._agree("compile")

    def _start(self, objective: Objective, optimizer: OptimizerLink, *, is_restart: bool = False) -> None:
        """Changes nothing unless it succeeds."""
        tensors, devices = objective.tensors, self._devices
        tensors.serves_outsiders = True
        programs = Programs(objective, optimizer, self._settings, self._ranks, self._programs if is_restart else None)
        artifact, plan = programs.loaded.artifact, programs.loaded.plan
        with editing_state(), parked_on_disk(programs.room.in_the_way(plan, destinations(artifact, devices))):
            binding = Binding(artifact, tensors, optimizer, devices, self._ranks)
            binding.set_seed(self._settings.seed)
            if is_restart:
                binding.take_over(self._binding)
        self._objective, self._optimizer, self._programs = objective, optimizer, programs
        self._binding, self._runtime = binding, binding.runtime
        binding.refresh()
        programs.versions.accept_changes()
        with editing_state():
            self._hooks = GradientHooks(tensors)
        torch.cuda.empty_cache()  # the weights' old memory

    def _restart(self) -> None:
        self._ranks.gather("a change of the model's or the optimizer's structure")
        self._binding.wait()
        tensors = ModelTensors(self._objective.tensors.model)
        objective = dataclasses.replace(self._objective, tensors=tensors)
        self._start(objective, self._optimizer.renewed(tensors), is_restart=True)

    @property
    def plan(self) -> Plan:
        """What the step trains, and the memory and kernels that it takes."""
        return self._programs.loaded.plan

    def save_plan_page(self, path: str | os.PathLike[str]) -> None:
        """Writes a web page that plots the plan's memory over the step. Of several ranks, the first writes it."""
        page = self._draw_page()
        if self._ranks.rank == 0:
            with explained(f"write {path}"):
                Path(path).expanduser().write_bytes(page)

    def _draw_page(self) -> bytes:
        return self._programs.draw_page()

    @property
    def loss_scale(self) -> float:
        """What the next step multiplies its loss by: 1 unless the precision is fp16. Waits for the queued steps."""
        scales = self._scales()
        return float(scales[0]) if scales else 1.0

    def step(self, batch: Any) -> StepResult:
        """Queues forward, backward and update. The batch's memory may be reused at once."""
        try:  # a small model's step takes less time than a few context managers
            self._optimizer.check_step()
            call = self._prepare("step", batch)
            refuse_inputs_with_gradients(self._layout.names, call.given)
            write_back = self._outdated and self._write_back(batch, call, "train")
        except Exception as error:
            self._ranks.share(error)
            raise
        result = self._binding.step(call.variant.of("step"), self._inputs(call))
        self._add_tensors(result, call, "train")
        if write_back:
            write_back()
        self._version.assumptions.apply_effects(call.variant.last_extent)
        return result

    def gradients(self, batch: Any) -> dict[str, torch.Tensor]:
        """The unscaled and unclipped gradient of each trainable parameter, by name. Changes no state."""
        with self._ranks.sharing_errors():
            call = self._prepare("gradients", batch)
        _, gradients, _ = self._differentiate("gradients", call)
        return {name: gradient.clone() for name, gradient in gradients.items()}

    def evaluate(self, batch: Any) -> float:
        """The loss in eval mode. Changes nothing but what the loss writes into the batch. The first call compiles."""
        return self._evaluate(batch, is_loss_enough=True).loss

    def predict(self, batch: Any) -> StepResult:
        """Queues what `evaluate` runs. The result has the metrics and the tensors too."""
        return self._evaluate(batch, is_loss_enough=False)

    def _evaluate(self, batch: Any, *, is_loss_enough: bool) -> StepResult:
        with self._ranks.sharing_errors():
            call = self._prepare("evaluate", batch, kind="eval")
            write_back = self._outdated and self._write_back(batch, call, "eval")
            graph = self._version.entries[call.variant.of("eval")].graph
            if not is_loss_enough and (extra := sorted({*graph.returned.metrics} - {*graph.metrics})):
                raise CompileError(
                    f"loss_fn returns the metrics {extra} only in eval mode. Return them in training too, or as tensors"
                )
        result = self._run("evaluate", call)
        if not is_loss_enough:
            result.keep_metrics(graph.returned.metrics)
            self._add_tensors(result, call, "eval")
        if write_back:
            write_back()
        self._version.assumptions.apply_effects(call.variant.last_extent)
        return result

    def _add_tensors(self, result: StepResult, call: Call, kind: str) -> None:
        entry = call.variant.of(kind)
        if names := self._version.entries[entry].graph.returned.tensors:
            indices = self._runtime.artifact.results(entry)
            outputs = call.unpadded([view(self._runtime, indices[name]) for name in names])
            result.tensors = {name: output.clone() for name, output in zip(names, outputs, strict=True)}

    def _training_result(self, batch: Any) -> StepResult:
        """What a step would report. Changes no state."""
        with self._ranks.sharing_errors():
            call = self._prepare("gradients", batch)
        return self._run("gradients", call)

    def verify(self, batch: Any) -> VerificationReport:
        """Compares the loss and every gradient with eager PyTorch's. Changes no state.

        Raises VerificationError, which names the first tensor that differs.
        """
        with self._ranks.sharing_errors():
            call = self._prepare("verify", batch)
            dropout = self.plan.dropout
            if dropout:
                self._programs.require(self._version, self._load, _VERIFICATION_FLAG)
            loss, gradients, scale = self._differentiate(_WITHOUT_DROPOUT if dropout else "gradients", call)
            reference = self._reference(self._variants().reference_batches(call), scale)
            narrow = self._version.entries["train"].graph.narrow_dtypes
            routes = self._routes(call, _TRAIN_WITHOUT_DROPOUT if dropout else "train", len(reference.parts))
            report = VerificationReport(*compare(loss, gradients, routes, reference, narrow), dropout)
            if not all(comparison.passed for comparison in (report.loss, *report.gradients.values())):
                raise VerificationError(str(report))
            self._ranks.gather("verify")
        return report

    def profile(self, batch: Any) -> Profile:
        """Times each command of a step alone. Changes no state."""
        with self._ranks.sharing_errors():
            call = self._prepare("profile", batch)
        return build_profile(self._binding.profile(call.variant.of("step"), self._inputs(call)), self._devices)

    def refresh(self) -> None:
        """Reads the model and the optimizer's state again. Only an abort, or a write to a raw address, needs this."""
        self._restarting(lambda: self._binding.refresh())

    def save_checkpoint(self, folder: checkpoint.Folder) -> None:
        """Writes all that training has changed. However it ends, the folder holds its earlier checkpoint or this."""
        self._save_checkpoint(folder, {})

    def load_checkpoint(self, folder: checkpoint.Folder) -> None:
        """Restores the weights, the optimizer's state and `param_groups`, the loss scale and the random counter."""
        self._load_checkpoint(folder)

    def _save_checkpoint(self, folder: checkpoint.Folder, extra: dict[str, Any]) -> None:
        with self._ranks.sharing_errors():
            self._restarting(self._follow_for_checkpoint)
            self._agree("save_checkpoint")
            checkpoint.save(folder, extra, self._binding, self._optimizer, self._ranks)

    def _load_checkpoint(self, folder: checkpoint.Folder) -> dict[str, Any]:
        with self._ranks.sharing_errors():
            self._restarting(self._follow_for_checkpoint)
            self._agree("load_checkpoint")
            return checkpoint.load(folder, self._binding, self._optimizer, self._ranks)

    def _agree(self, activity: str, extent: Extent = Extent(0, ())) -> list[Extent]:  # noqa: B008
        """Makes sure that all ranks do the same to the same weights. Returns their extents."""
        if self._ranks.count == 1:
            return [extent]
        mine = (
            extent,
            self._runtime.runs,
            digest(self._optimizer.hyperparameters()),
            *self._binding.unshared_edits(),
        )
        extents, runs, hyperparameters, names, optimizers = zip(*self._ranks.gather(activity, mine), strict=True)
        if len(set(runs)) > 1:
            raise Error("an earlier call was interrupted on only some of the ranks: start again from a checkpoint")
        if len(set(hyperparameters)) > 1:
            raise Error("the ranks' param_groups hold different numbers: step the scheduler on every rank")
        if any(names) or any(optimizers):
            self._binding.take_first_ranks(set().union(*names), optimizer=any(optimizers))
        return [Extent(rows, tuple(map(tuple, shapes))) for rows, shapes, _ in extents]

    def _restarting(self, action: Callable[..., Result], *args: Any) -> Result:
        try:
            return action(*args)
        except Restructured:
            pass  # or a failure below would be reported as following from this
        self._restart()
        return action(*args)

    def _follow_training(self) -> None:
        self._optimizer.send_hyperparameters()
        self._binding.follow_edits()
        self._binding.check_same_trainable()

    def _follow_for_checkpoint(self) -> None:
        self._programs.versions.recapture_untraced()
        self._follow_training()

    def _prepare(self, activity: str, batch: Any, kind: str = "train") -> Call:
        """Takes up all that has changed since the last call, and compiles if it must."""
        call = self._restarting(self._prepare_once, activity, batch, kind)
        if self._layout.foresight and activity in ("gradients", "verify"):
            self._programs.require(self._version, self._load, gradients_flag(call.variant))
        if self._version.writes_inputs:
            self._outdated = self._outdated or Outdated()
            self._plan_writes(batch, call, kind)  # for its refusals, which hold for every kind of call
        return call

    def _plan_writes(self, batch: Any, call: Call, kind: str) -> WriteBack:
        return WriteBack(self._objective, self._devices[0], batch, call.variant, kind, self._version.entries)

    def _write_back(self, batch: Any, call: Call, kind: str) -> Callable[[], None]:
        """Refuses what cannot be followed. The result writes into the batch, once the runtime has taken that."""
        assert self._outdated
        writes = self._plan_writes(batch, call, kind)
        writes.check(self._outdated)
        return functools.partial(writes.finish, self._outdated, self._version.assumptions.tape.input)

    def _prepare_once(self, activity: str, batch: Any, kind: str) -> Call:
        tensors, extent = self._layout.flatten(batch)
        if kind == "train":
            self._follow_training()
            self._hooks.refuse_any()
        else:
            self._binding.follow_edits()
        self._version = self._programs.select(kind, self._load)
        if self._objective.tensors.is_recaptured:
            self._binding.follow_edits()
        extents = self._agree(activity, extent)
        if kind == "train" and extents == self._alone_and_largest:
            return Call(self._largest, tensors, tensors)
        return self._variants().fit(tensors, extents, kind, self._version.entries, self.plan, self._add_variants)

    def _variants(self) -> Variants:
        """What is proven about padding holds for one version."""
        if self._version not in self._variants_by_version:
            objective = dataclasses.replace(self._objective, assumptions=self._version.assumptions)
            self._variants_by_version[self._version] = Variants(objective, self._ranks, self._version.templates)
        return self._variants_by_version[self._version]

    def _inputs(self, call: Call, *, has_dropout: bool = True) -> list[torch.Tensor]:
        names = self._runtime.artifact.tensors(Role.INPUT, call.variant.name)
        tape, positions = self._version.assumptions.tape, self._layout.positions
        numbers = tape.input if has_dropout else tape.input_without_dropout()
        return [numbers if name.startswith(INPUT_NAME) else call.padded[positions[name]] for name in names]

    def _run(self, program: str, call: Call) -> StepResult:
        return self._binding.run(call.variant.of(program), self._inputs(call, has_dropout=program != _WITHOUT_DROPOUT))

    def _scales(self) -> list[torch.Tensor]:
        self._runtime.wait()
        return [state[0] for state in self._binding.replicas(Role.LOSS_SCALE)]

    def _set_loss_scale(self, value: float) -> None:
        with editing_state():
            for scale in self._scales():
                scale.fill_(value)

    def _differentiate(self, program: str, call: Call) -> tuple[float, dict[str, torch.Tensor], float]:
        """Returns the loss, gradients that the next run overwrites, and the largest scale at which they are finite."""
        original = scale = self.loss_scale
        try:
            while True:
                loss, computed = self._run(program, call).loss, self._binding.gradients()
                gradients = {name: computed[name] for name in self._objective.tensors.parameters if name in computed}
                if scale <= 1 or not math.isfinite(loss) or are_finite(gradients.values()):
                    return loss, gradients, scale
                scale /= 2
                self._set_loss_scale(scale)
        finally:
            if scale != original:
                self._set_loss_scale(original)

    def _routes(self, call: Call, graph: str, parts: int) -> list[torch.Tensor]:
        """The last run's choices of experts, in the order in which eager PyTorch makes them."""
        indices = self._runtime.artifact.routes(call.variant.of(graph))
        by_layer = [call.of_given_tokens(view(self._runtime, index)).tensor_split(parts) for index in indices]
        return [route for of_part in zip(*by_layer, strict=True) for route in of_part]

    def _reference(self, parts: list[list[torch.Tensor]], scale: float) -> Reference:
        written, layout = set(self._runtime.artifact.tensors(Role.BUFFER)), self._layout
        weight = 1 / len(parts) if layout.accumulate == "average" else 1.0
        ranks = 1 if layout.is_unsplit else layout.ranks
        modes = training_modes(self._objective.tensors.model)
        shapes = frozenset(self.plan.fp8_weights.values())
        return Reference(self._objective, modes, parts, self._binding.homes, written, scale, weight, ranks, shapes)

    def _add_variants(self, entries: Entries, variants: Sequence[Variant]) -> None:
        self._version.entries = entries
        self._programs.extend(self._version, variants, self._load)
        self._binding.follow_edits()

    def _load(self, compiled: Compiled) -> None:
        try:
            self._binding.reload(compiled.artifact)
        finally:
            if self._runtime.artifact is compiled.artifact:
                self._programs.loaded = compiled
        self._ranks.gather("compile")
