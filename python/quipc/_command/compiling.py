"""Compiles the step for the fastest arrangement of rows that is right for the model and fits the devices."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from quipc._command.feedback import Feedback
from quipc._command.hardware import Hardware
from quipc._command.learner import Learner
from quipc._command.losses import LOG_PROBABILITY, Tensors
from quipc._command.settings import Settings
from quipc._data.arrangement import Arrangement, Arranger, Split
from quipc._errors import CompileError, Error, MemoryBudgetError
from quipc._probing import probes
from quipc._tracing.lengths import Foresight
from quipc._tracing.trace import LossFunction
from quipc._training import api
from quipc._training.budget import Sparing, free_bytes, parse_budgets, parse_host_budget
from quipc._training.trainer import Trainer

if TYPE_CHECKING:
    from quipc._data.image_batches import ImageArrangement

# For each element that trains, beside the element itself.
_TRAINING_BYTES = 12
_MICRO_BATCHES_PER_STAGE = 2


class Compiled(NamedTuple):
    arrangement: "Arrangement | ImageArrangement"
    optimizers: list[torch.optim.Optimizer]
    trainer: Trainer


def _micro_batch_counts(settings: Settings, hardware: Hardware) -> list[int]:
    """To be tried in turn. A pipeline needs several to keep its stages busy."""
    rows, stages = settings.batch_size // hardware.ranks.count, len(hardware.devices)
    if settings.micro_batches:
        if rows % settings.micro_batches:
            raise Error(f"--micro-batches must divide the {rows} rows that a rank has in each step")
        return [settings.micro_batches]
    if settings.teacher:  # the teacher's probabilities take 500 MB for each row of the recipe
        return [rows]
    least = 1 if stages == 1 else min(rows, _MICRO_BATCHES_PER_STAGE * stages)
    return [count for count in range(least, rows + 1) if rows % count == 0]


class StepCompiler:
    """Keeps what its attempts have shown. All ranks come to the same conclusions."""

    def __init__(self, settings: Settings, hardware: Hardware, feedback: Feedback) -> None:
        self._settings = settings
        self._hardware = hardware
        self._feedback = feedback
        self._counts = _micro_batch_counts(settings, hardware)
        budgets = [int(size) if size.isdecimal() else size for size in settings.memory_budget or ()]
        self._budget = budgets[0] if len(budgets) == 1 else budgets or None
        self._budgets = parse_budgets(self._budget, len(hardware.devices))
        host = settings.host_budget
        self._host_budget = parse_host_budget(int(host) if host and host.isdecimal() else host)
        # Why the model cannot take joined rows.
        self._obstacle: str | None = None
        # Only fused attention skips what a mask hides, and it needs 16 bits.
        self._is_quadratic = hardware.precision == "fp32"

    def compile(self, learner: Learner, arranger: Arranger) -> Compiled | None:
        """None if the compiled step has shown that another is needed. Then drop the model, and pass a new one."""
        split, arrangement, is_alike = self._first_split(), None, None
        counts, optimizers = self._counts[1:], learner.make_optimizers()
        find_obstacle = functools.cache(functools.partial(self._find_obstacle, learner))
        while True:
            self._feedback.drop_stages()
            arrangement = arrangement or self._arrange(arranger, split, find_obstacle)
            if not arrangement.is_joined and self._settings.pack:
                self._check_packing(learner, find_obstacle(arrangement.largest.length))
            if is_alike is None:
                is_alike = bool(arrangement.validation) and self._evaluates_as_it_trains(learner, arrangement)
            try:
                trainer = self._compile(learner, optimizers, arrangement, split, is_alike=is_alike)
                break
            except MemoryBudgetError as error:
                split, arrangement = self._make_room(error, arranger, arrangement, split, counts)
            except CompileError as error:
                if not arrangement.is_joined:
                    raise
                self._obstacle, arrangement = f"they do not compile ({str(error).splitlines()[0]:.200})", None
        if arrangement.is_joined and not self._is_quadratic and any(d.general_attentions for d in trainer.plan.devices):
            self._is_quadratic = True
            other = arranger.joined(self._first_split(), is_quadratic=True)
            if not other or other.largest != arrangement.largest:
                self._feedback.say("This model's attention is not fused, so it needs shorter rows; compiling again")
                return None
        if self._leaks(learner, trainer, arrangement, is_alike=is_alike):
            self._obstacle = probes.SEE_EACH_OTHER
            if self._settings.pack:
                self._check_packing(learner, self._obstacle)
            return None
        return Compiled(arrangement, optimizers, trainer)

    def has_room_unsharded(self, learner: Learner) -> bool:
        """For the weights, and a gradient and two moments of those that train, on the one card."""
        tensors = (*learner.root.parameters(), *learner.root.buffers())
        needed = sum(tensor.nbytes + _TRAINING_BYTES * tensor.numel() * tensor.requires_grad for tensor in tensors)
        free = free_bytes(self._hardware.home)
        return needed < min(free, sum(budget or free for budget in self._budgets))

    def _first_split(self) -> Split:
        ranks = self._hardware.ranks
        return Split(self._counts[0], len(self._hardware.devices), ranks.rank, ranks.count)

    def _find_obstacle(self, learner: Learner, longest: int) -> str | None:
        if self._settings.dry_run:
            return None
        with self._feedback.timing("checks"):
            found = next(filter(None, (probes.keep_apart(model, longest) for model in learner.language_models)), None)
        obstacle: str | None = next(filter(None, self._hardware.ranks.gather("the check of joined rows", found)), None)
        return obstacle

    def _evaluates_as_it_trains(self, learner: Learner, arrangement: Arrangement) -> bool:
        if self._settings.dry_run:
            return True
        with self._feedback.timing("checks"):
            is_alike = probes.evaluates_as_it_trains(
                learner.root, learner.loss_fn, learner.model, has_positions=arrangement.collator.has_positions
            )
        return all(self._hardware.ranks.gather("the check of eval mode", is_alike))

    def _check_packing(self, learner: Learner, obstacle: str | None) -> None:
        if obstacle:
            raise Error(f"this {learner.model.config.model_type} model cannot be packed: {obstacle}. Leave out --pack")

    def _arrange(self, arranger: Arranger, split: Split, find_obstacle: Callable[[int], str | None]) -> Arrangement:
        settings = self._settings
        joined = None if settings.buckets or self._obstacle else arranger.joined(split, is_quadratic=self._is_quadratic)
        if joined:
            self._obstacle = find_obstacle(joined.largest.length)
            if not self._obstacle:
                return joined
        return arranger.padded(split, settings.buckets or ())

    def _make_room(
        self, error: MemoryBudgetError, arranger: Arranger, tried: Arrangement, split: Split, counts: list[int]
    ) -> tuple[Split, Arrangement | None]:
        needs = f"The step needs {error.least_bytes / 2**20:,.0f} MiB"
        if counts:
            self._feedback.say(f"{needs}; trying {counts[0]} micro-batches")
            return split._replace(micro_batches=counts.pop(0)), None
        if not self._settings.buckets and (tried.is_joined or len(tried.shapes) > 1):
            self._feedback.say(f"{needs}; trying padded rows of one length")
            return split, arranger.plainest(split)
        savings = "a lower --seq-len, more --devices" + ("" if self._settings.quantize else ", --lora or --quantize")
        raise Error(f"{error}\nThese take less of a device: more --micro-batches, {savings}") from error

    def _compile(
        self,
        learner: Learner,
        optimizers: list[torch.optim.Optimizer],
        arrangement: Arrangement,
        split: Split,
        *,
        is_alike: bool,
    ) -> Trainer:
        verified = [arrangement.shape_of(0)] if self._settings.verify else []
        foresight = Foresight(arrangement.shapes, arrangement.validation_shapes, is_alike, verified)
        example = arrangement.collator.build([], arrangement.largest).tensors
        allow_unused = self._settings.allow_unused
        return self._call_compiler(
            learner, learner.loss_fn, example, optimizers, foresight, split, allow_unused=allow_unused
        )

    def _call_compiler(
        self,
        learner: Learner,
        loss_fn: LossFunction,
        example: Tensors,
        optimizers: list[torch.optim.Optimizer],
        foresight: Foresight,
        split: Split,
        **options: Any,
    ) -> Trainer:
        settings = self._settings
        may_split = split.micro_batches < self._counts[-1]
        with self._feedback.timing("binding"):
            return api.compile(
                learner.root,
                loss_fn,
                example,
                optimizers,
                precision=self._hardware.precision,
                devices=self._hardware.devices,
                gpu=settings.gpu,
                micro_batches=split.micro_batches,
                clip_grad_norm=settings.clip_grad_norm or None,
                memory_budget=self._budget,
                host_budget=Sparing(self._host_budget) if may_split else self._host_budget,
                buckets=foresight,
                seed=settings.seed,
                deterministic=settings.deterministic,
                **options,
            )

    def _leaks(self, learner: Learner, trainer: Trainer, arrangement: Arrangement, *, is_alike: bool) -> bool:
        if self._settings.dry_run or not arrangement.collator.has_positions:
            return False
        is_evaluated = is_alike and arrangement.largest in arrangement.validation_shapes
        run = trainer.predict if is_evaluated else trainer._training_result

        def loss_of(batch: Tensors) -> float:
            """A preference loss does not depend on the tokens while the model equals its reference."""
            return run(batch).metrics[LOG_PROBABILITY] if self._settings.dpo else run(batch).loss

        with self._feedback.timing("checks"):
            return probes.leaks_when_compiled(loss_of, arrangement, learner.model.config.get_text_config().vocab_size)

    def describe(self, arrangement: "Arrangement | ImageArrangement", steps: int, limit: int) -> list[str]:
        assert isinstance(arrangement, Arrangement)
        shapes = arrangement.shapes
        if len({shape.rows for shape in shapes}) == 1:
            sizes = f"{shapes[0].rows} x {', '.join(str(shape.length) for shape in shapes)}"
        else:
            sizes = ", ".join(f"{shape.rows} x {shape.length}" for shape in shapes)
        way = "Each step's rows are joined" if arrangement.is_joined else "Rows are padded"
        on_each = " on each rank" * (arrangement.collator.ranks > 1)
        lines = [f"{way} to {sizes} tokens{on_each}, about {arrangement.padding(steps):.0%} padding"]
        if self._obstacle:
            lines.append(f"This model cannot take joined rows: {self._obstacle}")
        if self._settings.dry_run and arrangement.collator.has_positions:
            lines.append("Whether the model keeps documents in one row apart is checked once it has weights")
            if not self._settings.pack:
                lines[-1] += f". If it does not, the plan is like that with --buckets {limit}"
        return lines
