"""One run of the command, from its checks to the saved model."""

import contextlib
import dataclasses
import signal
from typing import Any

import numpy as np
import torch

from quipc import _api
from quipc._budget import parse_budgets
from quipc._errors import Error, MemoryBudgetError
from quipc._finetune.data import Data, prepare_data
from quipc._finetune.feedback import Feedback, duration
from quipc._finetune.hardware import Hardware, find_hardware
from quipc._finetune.loop import Interruption, Loop, Schedule, make_schedule
from quipc._finetune.metrics import PLOT_FILE, MetricsLog, check_tensorboard, plot_losses
from quipc._finetune.models import Learner, describe_config, load_tokenizer, read_config
from quipc._finetune.output import OutputFolder
from quipc._finetune.settings import Settings
from quipc._trainer import Trainer

# Beside the model and the data, these decide what a step's number and the saved state mean.
_OPTIONS_THAT_MUST_STAY = (
    *("lora", "lora_alpha", "lora_dropout", "lora_targets", "quantize"),
    *("batch_size", "pack", "shuffle", "seed", "weight_decay"),
)
_MICRO_BATCHES_PER_STAGE = 2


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


class _Job:
    def __init__(self, settings: Settings, hardware: Hardware, feedback: Feedback) -> None:
        self._settings = settings
        self._hardware = hardware
        self._feedback = feedback
        self._micro_batch_counts = _micro_batch_counts(settings, hardware)
        budgets = [int(size) if size.isdecimal() else size for size in settings.memory_budget or ()]
        self._budget = budgets[0] if len(budgets) == 1 else budgets or None
        parse_budgets(self._budget, len(hardware.devices))
        self._identity = {f"--{name.replace('_', '-')}": getattr(settings, name) for name in _OPTIONS_THAT_MUST_STAY}
        self._folder = OutputFolder(settings) if settings.out else None

    def _add_to_identity(self, values: dict[str, Any]) -> None:
        """A run that cannot be resumed is refused as soon as that is known."""
        self._identity.update(values)
        if self._folder:
            self._folder.check_same_run(self._identity)

    def run(self) -> int:
        settings, hardware, feedback = self._settings, self._hardware, self._feedback
        if settings.tensorboard:
            check_tensorboard()
        if self._folder and hardware.is_leader:
            self._check_folder(self._folder)
        config, tokenizer = read_config(settings), load_tokenizer(settings)
        self._add_to_identity({f"the model's {name}": value for name, value in describe_config(config).items()})
        data = prepare_data(settings, config.get_text_config(), tokenizer, hardware, feedback)
        schedule = make_schedule(settings, data)
        self._add_to_identity({**data.identity, "--keep-best": schedule.keep_best})
        feedback.say(f"Learning rate {schedule.lr:g}, {schedule.decay}, after {schedule.warmup:,} steps of warm-up")

        learner = self._load(config)
        optimizer = learner.make_optimizer()
        trainer = self._compile(learner, optimizer, data)
        feedback.say(f"Plan for {', '.join(map(str, hardware.devices))}: {trainer.plan}")
        if settings.dry_run:
            unchecked = (
                " Whether the model keeps packed documents apart is checked once it has weights." * settings.pack
            )
            feedback.say(f"This was a dry run: no weights were read, and nothing was written.{unchecked}")
            return 0
        if settings.verify:
            feedback.say(f"Verified: {trainer.verify(data.training[0].tensors)}")
        if data.validation:  # compiles now, so that a failure costs no training
            trainer.evaluate(data.training.shape.in_order(data.validation, 0).tensors)
        return self._train(learner, tokenizer, optimizer, trainer, data, schedule)

    def _check_folder(self, folder: OutputFolder) -> None:
        try:
            folder.check()
        except Error as error:
            if not self._settings.dry_run:
                raise
            self._feedback.warn(f"a real run would stop: {error}")

    def _load(self, config: Any) -> Learner:
        settings, devices = self._settings, self._hardware.devices
        if settings.dry_run:
            return Learner(settings, config, torch.device("meta"), self._hardware.precision)
        self._feedback.say(f"Loading {settings.model}")
        # No one device may have room for the whole model, so the stages take their parts from the host.
        device = devices[0] if len(set(devices)) == 1 else torch.device("cpu")
        learner = Learner(settings, config, device, self._hardware.precision)
        self._add_to_identity({"the digest of the initial weights": learner.fingerprint})
        return learner

    def _compile(self, learner: Learner, optimizer: torch.optim.Optimizer, data: Data) -> Trainer:
        settings, shape = self._settings, data.training.shape
        example = shape.build(data.training.rows, np.arange(1), shape.buckets[-1]).tensors
        counts = list(self._micro_batch_counts)
        while True:
            try:
                return _api.compile(
                    learner.root,
                    learner.loss_fn,
                    example,
                    optimizer,
                    precision=self._hardware.precision,
                    devices=self._hardware.devices,
                    micro_batches=counts.pop(0),
                    clip_grad_norm=settings.clip_grad_norm or None,
                    memory_budget=self._budget,
                    buckets=shape.buckets if len(shape.buckets) > 1 else None,
                    seed=settings.seed,
                    deterministic=settings.deterministic,
                    allow_unused=settings.allow_unused,
                )
            except MemoryBudgetError as error:
                if not counts:
                    savings = "a lower --seq-len, more --devices" + (
                        "" if settings.quantize else ", --lora or --quantize"
                    )
                    raise Error(f"{error}\nThese take less of a device: more --micro-batches, {savings}") from error
                self._feedback.say(
                    f"The step needs {error.least_bytes / 2**20:,.0f} MiB; trying {counts[0]} micro-batches"
                )

    def _train(
        self,
        learner: Learner,
        tokenizer: Any,
        optimizer: torch.optim.Optimizer,
        trainer: Trainer,
        data: Data,
        schedule: Schedule,
    ) -> int:
        settings, hardware, feedback, folder = self._settings, self._hardware, self._feedback, self._folder
        assert folder
        with contextlib.ExitStack() as stack:
            if hardware.is_leader:
                stack.enter_context(folder.claimed())
            loop = Loop(settings, schedule, data, trainer, optimizer, learner.trainable, hardware, folder, feedback)
            interruption, log = Interruption(), None
            stack.enter_context(interruption.caught())
            if hardware.is_leader:
                for change in folder.find_changes("schedule", dataclasses.asdict(schedule)) if settings.resume else ():
                    feedback.say(f"The schedule changes from here on: {change}")
                folder.begin(self._identity, dataclasses.asdict(schedule))
                first_step = loop.position.step + settings.resume
                log = MetricsLog(folder.path, loop.position.metrics_bytes, first_step, tensorboard=settings.tensorboard)
                stack.callback(log.close)
            if number := loop.run(log, interruption):
                loop.save_checkpoint()
                advice = " Its checkpoint is saved: run the same command with --resume." * (loop.position.step > 0)
                feedback.say(
                    f"{signal.Signals(number).name} stopped the run after step {loop.position.step:,}.{advice}"
                )
                return number
            if settings.save_every:
                try:
                    loop.save_checkpoint()
                except Error as error:  # the model is smaller, and matters more
                    feedback.warn(f"the last checkpoint was not saved: {error}")
            if hardware.is_leader:
                self._finish(loop, schedule, learner, tokenizer, folder)
        return 0

    def _finish(self, loop: Loop, schedule: Schedule, learner: Learner, tokenizer: Any, folder: OutputFolder) -> None:
        position, speed, say = loop.position, loop.speed, self._feedback.say
        if speed.tokens:
            rate = speed.tokens / speed.seconds
            say(f"Trained on {speed.tokens:,} tokens in {duration(speed.seconds)}: {rate:,.0f} tokens/s")
        if position.skipped:
            self._feedback.warn(f"{position.skipped:,} of {position.step:,} steps were skipped")
        if loop.has_stopped_early:
            say(f"Stopped early: {schedule.early_stop} validations in a row brought no gain")
        step, loss = position.step, position.validation_loss
        if schedule.keep_best and position.best_step not in (None, step):
            assert position.best_step is not None
            step, loss = position.best_step, position.best_loss
            folder.load_best(step, learner.trainable)
            if step == 0:
                self._feedback.warn("no step lowered the validation loss, so the best weights are the initial ones")
        folder.publish(learner.save, *([] if tokenizer is None else [tokenizer.save_pretrained]))
        say(f"Training loss: {plot_losses(folder.path)}  (see {folder.path / PLOT_FILE})")
        if loss is not None:
            say(f"Validation loss: {position.first_validation_loss:.4f} at the start, {loss:.4f} at step {step:,}")
        kind = "adapter" if self._settings.lora and not self._settings.merge else "model"
        say(f"Saved the {kind} of step {step:,} in {folder.path}")


def run_job(settings: Settings) -> int:
    """Returns the signal that interrupted it, or 0."""
    hardware = find_hardware(settings)
    feedback = Feedback(quiet=not hardware.is_leader)
    with feedback.watching():
        return _Job(settings, hardware, feedback).run()
