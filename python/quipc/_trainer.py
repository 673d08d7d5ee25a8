"""A compiled training step."""

import math
from typing import Any

import torch

from quipc import _checkpoint
from quipc._archive import Entries
from quipc._batch import Extent, Variant
from quipc._binding import Binding, refuse_inputs_with_gradients
from quipc._budget import Room
from quipc._compiler import Compiler, Settings, add_graphs, read_tensors
from quipc._errors import Error, VerificationError
from quipc._memory import destinations, parked_on_disk
from quipc._optimizer import OptimizerLink
from quipc._plan import Plan, parse_plan
from quipc._profile import build_profile
from quipc._python_state import TrainingModes, training_modes
from quipc._ranks import Ranks, digest
from quipc._reference import Reference, are_finite
from quipc._report import Profile, VerificationReport
from quipc._runtime import Artifact, Role, StepResult
from quipc._trace import Objective
from quipc._tripwire import editing_state
from quipc._variants import Call, Variants
from quipc._verify import compare

_VERIFICATION_FLAG = "--verification-program"


class Trainer:
    """A compiled training step, bound to its model and optimizer. `quipc.compile` makes one.

    With several ranks, all of them call each method but `refresh`, in the same order.
    """

    def __init__(self, objective: Objective, optimizer: OptimizerLink, settings: Settings, ranks: Ranks) -> None:
        tensors, devices = objective.tensors, settings.devices
        self._objective, self._layout, self._model = objective, objective.layout, tensors.model
        self._optimizer, self._devices, self._ranks = optimizer, devices, ranks
        self._modes, self._training = training_modes(self._model), self._model.training
        self._compiler = Compiler(objective, optimizer.description, settings, ranks)
        self._flags: tuple[str, ...] = ()
        self._largest, self._alone_and_largest = self._layout.variant(self._layout.largest), [self._layout.largest]
        self._variants = Variants(objective, ranks)
        entries = add_graphs({}, objective, self._modes, self._layout.declared_variants())
        room = Room(tensors, read_tensors(entries), devices, ranks)
        self._compiler.set_budgets(room.default_budgets())
        artifact = Artifact(self._compiler.compile(entries))
        self._take_up(entries, artifact)
        with editing_state(), parked_on_disk(room.in_the_way(self._plan, destinations(artifact, devices))):
            self._binding = Binding(artifact, tensors, optimizer, devices, ranks)
            self._binding.set_seed(settings.seed)
        self._runtime = self._binding.runtime
        self.refresh()
        self._agree("compile")
        torch.cuda.empty_cache()  # the weights' old memory

    @property
    def plan(self) -> Plan:
        """What the step trains, and the memory and kernels that it takes."""
        return self._plan

    @property
    def loss_scale(self) -> float:
        """What the next step multiplies its loss by: 1 unless the precision is fp16. Waits for the queued steps."""
        scales = self._scales()
        return float(scales[0]) if scales else 1.0

    def step(self, batch: Any) -> StepResult:
        """Queues forward, backward and update. The batch's memory may be reused at once."""
        try:  # a small model's step takes less time than a few context managers
            self._optimizer.check_step()
            self._optimizer.send_hyperparameters()
            call = self._prepare("step", batch)
            refuse_inputs_with_gradients(self._layout.names, call.given)
        except Exception as error:
            self._ranks.share(error)
            raise
        return self._binding.step(call.variant.of("step"), self._inputs(call))

    def gradients(self, batch: Any) -> dict[str, torch.Tensor]:
        """The unscaled and unclipped gradient of each trainable parameter, by name. Changes no state."""
        with self._ranks.sharing_errors():
            call = self._prepare("gradients", batch)
        _, gradients, _ = self._differentiate("gradients", call)
        return {name: gradient.clone() for name, gradient in gradients.items()}

    def evaluate(self, batch: Any) -> float:
        """The loss in eval mode. Changes no state. The first call compiles."""
        with self._ranks.sharing_errors():
            call = self._prepare("evaluate", batch, kind="eval")
        return self._run("evaluate", call).loss

    def verify(self, batch: Any) -> VerificationReport:
        """Compares the loss and every gradient with eager PyTorch's. Changes no state.

        Raises VerificationError, which names the first tensor that differs.
        """
        with self._ranks.sharing_errors():
            call = self._prepare("verify", batch)
            dropout = self._plan.dropout
            if dropout and _VERIFICATION_FLAG not in self._flags:
                self._recompile(self._entries, _VERIFICATION_FLAG)
            loss, gradients, scale = self._differentiate("gradients_without_dropout" if dropout else "gradients", call)
            reference = self._reference(self._variants.reference_batches(call), scale)
            narrow = self._entries["train"].graph.narrow_dtypes
            report = VerificationReport(*compare(loss, gradients, reference, narrow), dropout)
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
        self._binding.refresh()

    def save_checkpoint(self, folder: _checkpoint.Folder) -> None:
        """Writes all that training has changed. However it ends, the folder holds its earlier checkpoint or this."""
        self._save_checkpoint(folder, {})

    def load_checkpoint(self, folder: _checkpoint.Folder) -> None:
        """Restores the weights, the optimizer's state and `param_groups`, the loss scale and the random counter."""
        self._load_checkpoint(folder)

    def _save_checkpoint(self, folder: _checkpoint.Folder, extra: dict[str, Any]) -> None:
        with self._ranks.sharing_errors():
            self._optimizer.send_hyperparameters()
            self._agree("save_checkpoint")
            self._follow_training_mode()
            _checkpoint.save(folder, extra, self._binding, self._optimizer, self._ranks)

    def _load_checkpoint(self, folder: _checkpoint.Folder) -> dict[str, Any]:
        with self._ranks.sharing_errors():
            self._agree("load_checkpoint")
            self._follow_training_mode()
            return _checkpoint.load(folder, self._binding, self._optimizer, self._ranks)

    def _agree(self, activity: str, extent: Extent = Extent(0, 0)) -> list[Extent]:  # noqa: B008
        """Takes up edits, and makes sure that all ranks do the same to the same weights. Returns their extents."""
        self._binding.follow_edits()
        if self._ranks.count == 1:
            return [extent]
        mine = (
            extent,
            self._runtime.runs,
            digest(self._optimizer.hyperparameters()),
            self._model.training or self._training,
            *self._binding.unshared_edits(),
        )
        extents, runs, hyperparameters, modes, names, optimizers = zip(*self._ranks.gather(activity, mine), strict=True)
        if len(set(runs)) > 1:
            raise Error("an earlier call was interrupted on only some of the ranks: start again from a checkpoint")
        if len(set(hyperparameters)) > 1:
            raise Error("the ranks' param_groups hold different numbers: step the scheduler on every rank")
        if len(set(modes)) > 1:
            raise Error("only some ranks have called model.train()")
        if any(names) or any(optimizers):
            self._binding.take_first_ranks(set().union(*names), optimizer=any(optimizers))
        return [Extent(*theirs) for theirs in extents]

    def _prepare(self, activity: str, batch: Any, kind: str = "train") -> Call:
        tensors, extent = self._layout.flatten(batch)
        extents = self._agree(activity, extent)
        if kind == "train":
            self._objective.tensors.check_same_trainable()
            self._follow_training_mode()
            if extents == self._alone_and_largest:
                return Call(self._largest, tensors, tensors)
        modes = self._modes if kind == "train" else None
        return self._variants.fit(tensors, extents, modes, self._entries, self._add_variant)

    def _inputs(self, call: Call) -> list[torch.Tensor]:
        names = self._runtime.artifact.tensors(Role.INPUT, call.variant.name)
        return [call.padded[self._layout.positions[name]] for name in names]

    def _run(self, program: str, call: Call) -> StepResult:
        return self._binding.run(call.variant.of(program), self._inputs(call))

    def _scales(self) -> list[torch.Tensor]:
        self._runtime.wait()
        return [state[0] for state in self._binding.replicas(Role.LOSS_SCALE)]

    def _set_loss_scale(self, value: float) -> None:
        with editing_state():
            for scale in self._scales():
                scale.fill_(value)

    def _differentiate(self, program: str, call: Call) -> tuple[float, dict[str, torch.Tensor], float]:
        """Returns the loss, gradients that the next run overwrites, and the largest scale at which they are finite."""
        views = self._binding.views(Role.GRADIENT)
        gradients = {name: views[name] for name in self._objective.tensors.parameters if name in views}
        original = scale = self.loss_scale
        try:
            while True:
                loss = self._run(program, call).loss
                if scale <= 1 or not math.isfinite(loss) or are_finite(gradients.values()):
                    return loss, gradients, scale
                scale /= 2
                self._set_loss_scale(scale)
        finally:
            if scale != original:
                self._set_loss_scale(original)

    def _reference(self, parts: list[list[torch.Tensor]], scale: float) -> Reference:
        written, layout = set(self._runtime.artifact.tensors(Role.BUFFER)), self._layout
        weight = 1 / len(parts) if layout.accumulate == "average" else 1.0
        ranks = 1 if layout.is_unsplit else layout.ranks
        return Reference(
            self._objective, self._modes, parts, self._binding.homes, written, scale, weight=weight, ranks=ranks
        )

    def _follow_training_mode(self) -> None:
        if self._model.training == self._training:
            return
        if self._model.training:
            # Pretrained models load in eval mode, and loops call train() only after compiling.
            modes, old = training_modes(self._model), self._entries
            entries = add_graphs({}, self._objective, modes, self._layout.declared_variants())
            if entries["train"].graph.metrics == old["train"].graph.metrics:
                entries |= {name: entry for name, entry in old.items() if name.startswith("eval")}
            self._recompile(entries, *self._compiler.flags_that_keep(self._plan))
            self._modes, self._training = modes, True
        elif self._plan.dropout or self._runtime.artifact.tensors(Role.BUFFER):
            self._compiler.warn_once(
                "the model is in eval mode, but the step was compiled in train mode and stays in it"
            )

    def _add_variant(self, entries: Entries, modes: TrainingModes | None, variant: Variant) -> Entries:
        self._recompile(add_graphs(entries, self._objective, modes, [variant]))
        return self._entries

    def _recompile(self, entries: Entries, *more_flags: str) -> None:
        artifact = Artifact(self._compiler.compile(entries, *self._flags, *more_flags))
        try:
            self._binding.reload(artifact)
        finally:
            if self._runtime.artifact is artifact:
                self._flags += more_flags
                self._take_up(entries, artifact)
        self._ranks.gather("compile")

    def _take_up(self, entries: Entries, artifact: Artifact) -> None:
        self._entries, self._plan = entries, parse_plan(artifact.plan)
