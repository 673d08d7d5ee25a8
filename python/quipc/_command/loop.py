"""Steps, validates and saves checkpoints."""

import collections
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import transformers

from quipc._command.compiling import Compiled
from quipc._command.data import Data
from quipc._command.feedback import Feedback, duration
from quipc._command.hardware import Hardware
from quipc._command.interruptions import Interruption
from quipc._command.losses import ACCURACY, REWARD_ACCURACY, Tensors
from quipc._command.metrics import MetricsLog, Speedometer
from quipc._command.output import OutputFolder
from quipc._command.settings import QUIP_EARLY_STOP, Settings, resolve_amount
from quipc._engine.result import StepResult
from quipc._errors import Error

# Reading a result waits for its step, so a GPU is given this many more first.
_STEPS_AHEAD = {"cpu": 0, "cuda": 2}
# fp16 skips about twenty while its loss scale comes down.
_MOST_SKIPPED_IN_A_ROW = 50
_DEFAULT_VALIDATIONS, _LEAST_STEPS_PER_VALIDATION_BATCH = 10, 4
_CHECKPOINT_KEY = "finetune"


@dataclasses.dataclass(frozen=True)
class Schedule:
    """When things happen, with every default settled."""

    steps: int
    lr: float
    decay: str
    warmup: int
    validate_every: int
    early_stop: int
    keep_best: bool

    @property
    def validations(self) -> int:
        return math.ceil(self.steps / self.validate_every) + 1

    def as_settings(self) -> dict[str, Any]:
        return {"schedule" if name == "decay" else name: value for name, value in vars(self).items()}


def make_schedule(settings: Settings, data: Data) -> Schedule:
    if not data.validation and (settings.keep_best or settings.early_stop or settings.validate_every):
        raise Error("--keep-best, --early-stop and --validate-every need rows: pass --validation or --validation-data")
    every, early_stop = data.training.per_epoch, QUIP_EARLY_STOP if data.validation else 0
    if not settings.teacher:
        least = _LEAST_STEPS_PER_VALIDATION_BATCH * math.ceil(len(data.validation or ()) / data.training.size)
        every, early_stop = min(every, max(math.ceil(data.steps / _DEFAULT_VALIDATIONS), least)), 0
    if settings.early_stop is not None:
        early_stop = settings.early_stop
    warmup = resolve_amount(settings.warmup, data.steps)
    if warmup >= data.steps:
        raise Error(f"--warmup is {warmup} steps, but the run has only {data.steps}")
    keep_best = bool(early_stop) if settings.keep_best is None else settings.keep_best
    every = settings.validate_every or every
    return Schedule(data.steps, settings.lr, settings.schedule, warmup, every, early_stop, keep_best)


@dataclasses.dataclass
class Position:
    """What a checkpoint holds beside the trainer's state. The step gives the learning rate and the next batch."""

    step: int = 0
    skipped: int = 0
    metrics_bytes: int = 0
    first_validation_loss: float | None = None
    validation_loss: float | None = None
    best_loss: float | None = None
    best_step: int | None = None
    validations_since_best: int = 0


@dataclasses.dataclass(frozen=True)
class _Queued:
    step: int
    lr: float
    tokens: int
    result: StepResult


class Loop:
    """Every rank runs it, and takes the same decisions from the same losses."""

    def __init__(
        self,
        settings: Settings,
        schedule: Schedule,
        compiled: Compiled,
        weights: Tensors,
        hardware: Hardware,
        folder: OutputFolder,
        feedback: Feedback,
    ) -> None:
        self._save_every = settings.save_every
        self._schedule = schedule
        self._arrangement, self._optimizers, self._trainer = compiled
        self._weights = weights
        self._hardware = hardware
        self._folder = folder
        self._feedback = feedback
        name = "constant_with_warmup" if schedule.decay == "constant" else schedule.decay
        self._peak_rates: list[float] = [group["lr"] for own in self._optimizers for group in own.param_groups]
        self._scheduler = transformers.get_scheduler(name, self._optimizers[0], schedule.warmup, schedule.steps)
        self._queued: collections.deque[_Queued] = collections.deque()
        self._skipped_in_a_row = 0
        self._log: MetricsLog | None = None
        self.speed = Speedometer()
        self.position = self._load_checkpoint() if settings.resume else Position()
        self._saved = dataclasses.replace(self.position)

    def _load_checkpoint(self) -> Position:
        extra = self._trainer._load_checkpoint(self._folder.checkpoint)
        try:
            position = Position(**extra[_CHECKPOINT_KEY])
        except (KeyError, TypeError) as error:
            raise Error(f"{self._folder.checkpoint} was not written by this version of quipc finetune") from error
        if position.step > self._schedule.steps:
            raise Error(f"the checkpoint is at step {position.step}, and the run has only {self._schedule.steps}")
        if self._schedule.keep_best and self._hardware.is_leader and position.best_step not in (None, position.step):
            assert position.best_step is not None
            self._folder.check_best(position.best_step, self._weights)
        self._feedback.say(f"Resuming after step {position.step:,}")
        return position

    def save_checkpoint(self) -> None:
        if self._saved.step == self.position.step:
            return
        self._read_results(0)
        if self._log:
            self.position.metrics_bytes = self._log.sync()
        with self._feedback.timing("saving"), self._feedback.bar("Saving a checkpoint", None):
            self._trainer._save_checkpoint(
                self._folder.checkpoint, {_CHECKPOINT_KEY: dataclasses.asdict(self.position)}
            )
        self._saved = dataclasses.replace(self.position)
        if self._hardware.is_leader:
            self._folder.keep_best_of(self.position.best_step)
        self.speed.restart()

    @property
    def has_stopped_early(self) -> bool:
        return 0 < self._schedule.early_stop <= self.position.validations_since_best

    def run(self, log: MetricsLog | None, interruption: Interruption) -> int:
        """Returns the signal that ended it, or 0. The last checkpoint is the caller's to save."""
        self._log, position, schedule = log, self.position, self._schedule
        if self._arrangement.validation and position.step == 0:
            self._validate()
        elif schedule.keep_best and self._hardware.is_leader and position.best_step == position.step:
            self._folder.save_best(position.step, self._weights)  # the checkpoint has them, if best/ no longer does
        ahead = _STEPS_AHEAD[self._hardware.devices[0].type]
        with self._feedback.timing("steps"), self._feedback.bar("Training", schedule.steps) as update:
            self._show: Callable[[int, str], None] = update
            self.speed.restart()
            while position.step < schedule.steps and not self.has_stopped_early:
                signals: list[int] = self._hardware.ranks.gather("the next step", interruption.signal)
                if any(signals):
                    self._read_results(0)
                    return max(signals)
                self._step()
                is_last = position.step == schedule.steps
                self._read_results(0 if is_last else ahead)
                if self._arrangement.validation and (position.step % schedule.validate_every == 0 or is_last):
                    self._validate()
                if self._save_every and position.step % self._save_every == 0 and not is_last:
                    self.save_checkpoint()
        return 0

    def _step(self) -> None:
        batch = self._arrangement.training_batch(self.position.step)
        factor = self._scheduler.lr_lambdas[0](self.position.step)
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        for group, peak in zip(groups, self._peak_rates, strict=True):
            group["lr"] = peak * factor
        result = self._trainer.step(batch.tensors)
        self.position.step += 1
        self._queued.append(_Queued(self.position.step, self._schedule.lr * factor, batch.tokens, result))

    def _write(self, step: int, **values: Any) -> None:
        if self._log:
            self._log.write(step, **values)

    def _read_results(self, left: int) -> None:
        while len(self._queued) > left:
            queued = self._queued.popleft()
            step, result, steps = queued.step, queued.result, self._schedule.steps
            loss = result.loss
            rate, seconds = self.speed.note_step(queued.tokens)
            self._write(
                step,
                epoch=round(step / self._arrangement.order.per_epoch, 4),
                loss=loss,
                grad_norm=result.grad_norm,
                lr=queued.lr,
                skipped=result.skipped,
                tokens=queued.tokens,
                tokens_per_second=round(rate, 1),
                **self._meaningful(result.metrics, updates=step - 1),
            )
            self._show(
                step,
                f"step {step:,}/{steps:,}  loss {loss:.4f}  lr {queued.lr:.2e}  {rate:,.0f} tokens/s  "
                f"{duration(seconds * (steps - step))} left",
            )
            self._count_skipped(step, result.skipped)

    def _count_skipped(self, step: int, skipped: bool) -> None:
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if skipped else 0
        self.position.skipped += skipped
        if self._skipped_in_a_row == 1:
            self._feedback.warn(f"step {step:,} was skipped: its gradients are not finite")
        if self._skipped_in_a_row == _MOST_SKIPPED_IN_A_ROW or self.position.skipped == self._schedule.steps:
            raise Error(
                f"the last {self._skipped_in_a_row} steps were skipped, as their gradients are not finite. "
                "Try a lower --lr, or another --precision"
            )

    def _meaningful(self, metrics: dict[str, float], *, updates: int) -> dict[str, float]:
        """Until the model has moved, its rewards are rounding. A warm-up begins with a rate of 0."""
        has_moved = self._schedule.lr > 0 and updates > (self._schedule.warmup > 0)
        return {name: value for name, value in metrics.items() if has_moved or name != REWARD_ACCURACY}

    def _measure(self) -> dict[str, float]:
        """The loss and its metrics, as means over all labels or pairs, however the batches divide them."""
        totals, terms, count = collections.defaultdict[str, float](float), 0, len(self._arrangement.validation)
        with self._feedback.timing("validation"), self._feedback.counting("Validating", "batches", count) as report:
            for index in range(count):
                batch = self._arrangement.validation_batch(index)
                result, terms = self._trainer.predict(batch.tensors), terms + batch.terms
                for name, value in {"loss": result.loss, **result.metrics}.items():
                    totals[name] += value * batch.terms
                report(index + 1)
        return {name: total / terms for name, total in totals.items()}

    def _validate(self) -> None:
        self._read_results(0)
        position = self.position
        metrics = self._meaningful(self._measure(), updates=position.step)
        self._write(position.step, **{f"validation_{name}": value for name, value in metrics.items()})
        position.validation_loss = loss = metrics.pop("loss")
        if position.step == 0:
            position.first_validation_loss = loss
        position.validations_since_best += 1
        is_best = loss < (math.inf if position.best_loss is None else position.best_loss)
        if is_best:
            position.best_loss, position.best_step, position.validations_since_best = loss, position.step, 0
            if self._schedule.keep_best and self._hardware.is_leader:
                self._folder.save_best(position.step, self._weights)
                self._folder.keep_best_of(position.step, self._saved.best_step)
        best = " (best)" * (is_best and position.step > 0)
        shown = (name for name in (ACCURACY, REWARD_ACCURACY) if name in metrics)
        accuracies = "".join(f", {name.replace('_', ' ')} {metrics[name]:.1%}" for name in shown)
        self._feedback.say(f"Step {position.step:,}: validation loss {loss:.4f}{best}{accuracies}")
        self.speed.restart()
