"""One run of the command, from its checks to the saved model."""

import contextlib
import functools
import gc
import signal
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from quipc._command.compiling import Compiled, StepCompiler
from quipc._command.data import Data, DataReader, Sources, find_sources
from quipc._command.feedback import Feedback, duration
from quipc._command.hardware import Hardware
from quipc._command.interruptions import Interruption
from quipc._command.learner import Learner, describe_config, extend_vocabulary, load_tokenizer, read_config, read_stops
from quipc._command.loop import Loop, Schedule, make_schedule
from quipc._command.metrics import (
    PLOT_FILE,
    SAMPLES_FILE,
    MetricsLog,
    check_tensorboard,
    plot_losses,
    prepare_plotting,
    read_losses,
    sparkline,
)
from quipc._command.output import OutputFolder
from quipc._command.resuming import Run
from quipc._command.samples import Samples
from quipc._command.saving import Saver, check_room, is_rounded, measure_loss
from quipc._command.settings import Settings
from quipc._command.startup import meanwhile
from quipc._command.stopwatch import Stopwatch
from quipc._command.trackers import check_trackers, tracking
from quipc._data.arrangement import Arranger
from quipc._errors import Error
from quipc._models.towers import has_tower, may_see_images

if TYPE_CHECKING:
    from quipc._command.images import Processors


class _Job:
    def __init__(self, settings: Settings, hardware: Hardware, feedback: Feedback) -> None:
        self._settings = settings
        self._hardware = hardware
        self._feedback = feedback
        self._compiler = StepCompiler(settings, hardware, feedback)
        self._folder = OutputFolder(settings) if settings.out else None

    def run(self) -> int:
        settings, hardware, feedback, folder = self._settings, self._hardware, self._feedback, self._folder
        if settings.tensorboard:
            check_tensorboard()
        check_trackers(settings.report_to)
        if settings.plan_page and not settings.plan_page.parent.is_dir():
            raise Error(f"--plan-page cannot be written: {settings.plan_page.parent} is no folder")
        sources = find_sources(settings)
        if folder and hardware.is_leader:
            self._check_folder(folder, sources)
        self._run = run = Run(settings, folder.read_resumed() if folder and settings.resume else None)
        with feedback.timing("configuration"):
            config, tokenizer = read_config(settings), load_tokenizer(settings)
            self._processors = self._find_processors(config, tokenizer)
        run.fix({f"the model's {name}": value for name, value in describe_config(config).items()})
        self._new_tokens = extend_vocabulary(settings, config, tokenizer)
        if run.record.first_version == 1:
            feedback.say("This run began in an earlier release, and goes on with that release's tokens and labels")
        stops = read_stops(settings, config)
        with feedback.timing("data"):
            reader = DataReader(
                settings, config.get_text_config(), tokenizer, stops, hardware, feedback, self._processors
            )
            data = reader.read(sources, run)
        self._samples = Samples(settings.samples, data, tokenizer, hardware.devices[0], feedback)
        schedule = make_schedule(settings, data)
        feedback.say(f"Learning rate {schedule.lr:g}, {schedule.decay}, after {schedule.warmup:,} steps of warm-up")
        for change in run.settle({**schedule.as_settings(), "precision": hardware.precision}):
            feedback.say(f"This changes from here on: {change}")

        writes = folder and hardware.is_leader and not settings.dry_run
        with folder.claimed() if folder and writes else contextlib.nullcontext():
            number = self._learn(config, tokenizer, data, schedule)
            if folder and writes and not number and is_rounded(settings):
                self._report_rounding(folder, data)
        return number

    def _find_processors(self, config: Any, tokenizer: Any) -> "Processors | None":
        if not may_see_images(config) or self._run.record.first_version == 1:
            return None
        from quipc._command.images import Processors

        processors = Processors(self._settings, config, tokenizer)
        processors.share_template()
        return processors

    def _check_folder(self, folder: OutputFolder, sources: Sources) -> None:
        settings = self._settings
        names: list[str | Path | None] = [settings.model, settings.adapter, settings.teacher]
        names += [settings.tokenizer, settings.chat_template]
        try:
            folder.check([*(Path(name).expanduser() for name in names if name), *sources.files])
        except Error as error:
            if not settings.dry_run:
                raise
            self._feedback.warn(f"a real run would stop: {error}")

    def _learn(self, config: Any, tokenizer: Any, data: Data, schedule: Schedule) -> int:
        settings, hardware, feedback = self._settings, self._hardware, self._feedback
        if data.images:
            from quipc._command.image_steps import ImageStepCompiler

            self._compiler = ImageStepCompiler(settings, hardware, feedback, data)
            compile_step = self._compiler.compile_for_images
        else:
            arranger = Arranger(data.training, data.steps, data.validation, schedule.validations, data.limit)
            compile_step = functools.partial(self._compile_rows, arranger)
        while not (prepared := self._prepare(config, tokenizer, data, schedule, compile_step)):
            gc.collect()  # of the model and the trainer, which the next ones replace
        learner, saver, compiled = prepared
        arrangement, _, trainer = compiled
        if saver.new_stops:
            feedback.say(
                f"The saved model will also stop at {', '.join(tokenizer.convert_ids_to_tokens(saver.new_stops))}"
            )
        for line in self._compiler.describe(arrangement, data.steps, data.limit):
            feedback.say(line)
        feedback.say(f"Plan for {', '.join(map(str, hardware.devices))}: {trainer.plan}")
        if settings.plan_page:
            trainer.save_plan_page(settings.plan_page)
            feedback.say(f"The plan's memory is plotted in {settings.plan_page}")
        if settings.dry_run:
            written = "nothing else" if settings.plan_page else "nothing"
            feedback.say(f"This was a dry run: no weights were read, and {written} was written.")
            return 0
        if settings.verify:
            with feedback.timing("verification"):
                feedback.say(f"Verified: {trainer.verify(arrangement.training_batch(0).tensors)}")
        if hardware.is_leader:
            self._samples.generate_before(learner.model, saver.stops)
        return self._train(learner, saver, compiled, schedule)

    def _compile_rows(self, arranger: Arranger, learner: Learner) -> Compiled | None:
        return self._compiler.compile(learner, arranger)

    def _prepare(
        self,
        config: Any,
        tokenizer: Any,
        data: Data,
        schedule: Schedule,
        compile_step: Callable[[Learner], Compiled | None],
    ) -> tuple[Learner, Saver, Compiled] | None:
        with self._feedback.timing("model"):
            learner = self._load(config, has_images=bool(data.images))
        processor = self._processors.with_tokenizer() if self._processors and has_tower(learner.model) else None
        saver = Saver(self._settings, learner, tokenizer, data.stops, processor)
        if self._hardware.is_leader and not self._settings.dry_run:
            self._check_saving(learner, saver, schedule)
        compiled = compile_step(learner)
        return compiled and (learner, saver, compiled)

    def _load(self, config: Any, *, has_images: bool) -> Learner:
        settings, precision = self._settings, self._hardware.precision
        version = self._run.record.first_version

        def load(device: torch.device) -> Learner:
            return Learner(settings, config, device, precision, version, self._new_tokens, has_images=has_images)

        if settings.dry_run:
            return load(torch.device("meta"))
        self._feedback.say(f"Loading {settings.model}")
        learner = load(self._choose_home(load))
        self._run.fix({"the digest of the initial weights": learner.fingerprint})
        return learner

    def _choose_home(self, load: Callable[[torch.device], Learner]) -> torch.device:
        """A model that the ranks will have to shard stays off their cards."""
        hardware = self._hardware
        if hardware.ranks.count == 1 or hardware.home.type == "cpu":
            return hardware.home
        fits = self._compiler.has_room_unsharded(load(torch.device("meta")))
        return hardware.home if all(hardware.ranks.gather("loading the model", fits)) else torch.device("cpu")

    def _check_saving(self, learner: Learner, saver: Saver, schedule: Schedule) -> None:
        folder, every = self._folder, self._settings.save_every
        assert folder
        saver.check_memory()
        with self._feedback.timing("saving"), self._feedback.bar("Trying to save the model", None):
            size = folder.rehearse(saver.save)
        # A checkpoint is removed once the next is whole. The best weights of each stay, and so do the latest.
        checkpoints = 0 if not every else 1 + (every < schedule.steps or self._settings.resume)
        bests = schedule.keep_best * (2 + (checkpoints > 1))
        freed = folder.run_bytes()
        weights, optimizer = learner.trainable, self._settings.optimizer
        check_room(folder.path, weights, optimizer, model_bytes=size, freed=freed, checkpoints=checkpoints, bests=bests)

    def _train(self, learner: Learner, saver: Saver, compiled: Compiled, schedule: Schedule) -> int:
        settings, hardware, feedback, folder = self._settings, self._hardware, self._feedback, self._folder
        assert folder
        loop = Loop(settings, schedule, compiled, learner.trainable, hardware, folder, feedback)
        interruption, log = Interruption(), None
        with interruption.caught(), contextlib.ExitStack() as stack:
            if hardware.is_leader:
                trackers = stack.enter_context(tracking(settings, feedback.warn))
                folder.begin(self._run.record)
                first_step = loop.position.step + settings.resume
                kept = loop.position.metrics_bytes
                log = MetricsLog(folder.path, kept, first_step, trackers, tensorboard=settings.tensorboard)
                stack.callback(log.close)
                folder.add_run_files(log.board_files)
            if number := loop.run(log, interruption):
                loop.save_checkpoint()
                advice = " Its checkpoint is saved: run the same command with --resume." * (loop.position.step > 0)
                feedback.say(
                    f"{signal.Signals(number).name} stopped the run after step {loop.position.step:,}.{advice}"
                )
                return number
            plot = functools.cache(lambda: plot_losses(*read_losses(folder.path)))
            if settings.save_every:
                try:
                    with meanwhile(lambda: hardware.is_leader and plot()):
                        loop.save_checkpoint()
                except Error as error:  # the model is smaller, and matters more
                    feedback.warn(f"the last checkpoint was not saved: {error}")
            if hardware.is_leader:
                with feedback.timing("saving"):
                    self._finish(loop, schedule, learner, saver, folder, plot)
                if self._samples.generate_after(learner.model, saver.stops):
                    folder.write_run_file(folder.path / SAMPLES_FILE, self._samples.write)
        return 0

    def _finish(
        self,
        loop: Loop,
        schedule: Schedule,
        learner: Learner,
        saver: Saver,
        folder: OutputFolder,
        plot: Callable[[], bytes],
    ) -> None:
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
        try:
            kept = folder.publish(saver.save)
        except Error as error:
            if step != position.step or self._hardware.ranks.count > 1:
                raise
            with contextlib.suppress(Error):
                loop.save_checkpoint()
                error = Error(f"{error}\nThe run's checkpoint is saved: --resume tries again")
            raise error from None
        for path in kept:
            self._feedback.warn(f"a file of the same name was in the model's way, and is now {path}")
        training, _ = read_losses(folder.path)
        folder.write_run_file(folder.path / PLOT_FILE, lambda path: path.write_bytes(plot()))
        say(f"Training loss: {sparkline(training)}  (see {folder.path / PLOT_FILE})")
        if loss is not None:
            say(f"Validation loss: {position.first_validation_loss:.4f} at the start, {loss:.4f} at step {step:,}")
        kind = "adapter" if self._settings.has_adapter and not self._settings.merge else "model"
        say(f"Saved the {kind} of step {step:,} in {folder.path}")

    def _report_rounding(self, folder: OutputFolder, data: Data) -> None:
        settings, hardware = self._settings, self._hardware
        rounded = f"The saved model is rounded to {settings.dtype}"
        if not data.validation:
            self._feedback.warn(f"{rounded.lower()}, and without validation rows it is not known what that costs")
            return
        gc.collect()  # the trainer makes room for it
        with self._feedback.bar("Validating the saved model", None):
            try:
                loss = measure_loss(settings, folder.path, data, hardware.home, hardware.precision)
            except torch.OutOfMemoryError:
                loss = measure_loss(settings, folder.path, data, torch.device("cpu"), hardware.precision)
        self._feedback.say(f"{rounded}, and its own validation loss is {loss:.4f}")


def run_job(settings: Settings, hardware: Hardware, stopwatch: Stopwatch, after_imports: Callable[[], None]) -> int:
    """Returns the signal that interrupted it, or 0."""
    feedback = Feedback(stopwatch, quiet=not hardware.is_leader)

    def finish_imports() -> None:
        if hardware.is_leader and not settings.dry_run:
            prepare_plotting()
        after_imports()

    with feedback.watching(while_compiling=finish_imports):
        number = _Job(settings, hardware, feedback).run()
        if not number and not settings.dry_run:
            feedback.say(f"Seconds spent: {stopwatch}")
    return number
