"""From the command's options to its rows and the number of its steps."""

import dataclasses
import datetime
import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from quipc._command.feedback import Feedback
from quipc._command.hardware import Hardware
from quipc._command.resuming import Run, as_options
from quipc._command.settings import (
    DEFAULT_HELD_OUT_SHARE,
    DEFAULT_LENGTH,
    MOST_DEFAULT_HELD_OUT,
    Settings,
    resolve_amount,
)
from quipc._data.batches import Order, PairRows, Rows, split
from quipc._data.buckets import Indices
from quipc._data.corpus import Corpus, read_corpus
from quipc._data.documents import Encoder
from quipc._data.fields import Columns
from quipc._data.pairs import PairEncoder
from quipc._data.sources import TRAINING_SPLITS, VALIDATION_SPLITS, Source, find_source, folder_of
from quipc._data.version_1 import Version1Encoder
from quipc._errors import Error

if TYPE_CHECKING:
    from quipc._command.images import Processors
    from quipc._data.image_processor import ImageProcessor


@dataclasses.dataclass(frozen=True)
class Data:
    training: Order
    validation: Rows | None
    steps: int
    # The most tokens in a row.
    limit: int
    # The tokens that end a reply or a text.
    stops: set[int]
    # None if no row has an image.
    images: "ImageProcessor | None" = None


@dataclasses.dataclass(frozen=True)
class Sources:
    training: list[Source]
    validation: list[Source]

    @property
    def files(self) -> list[Path]:
        return [path for source in self.training + self.validation for path in source.files]


def find_sources(settings: Settings) -> Sources:
    for name in (*settings.data, *(settings.validation_data or ())):
        if settings.out and settings.out.expanduser().resolve().is_relative_to(folder_of(name).resolve()):
            raise Error(f"--out lies in {name}, which this run reads, so its logs would be data: choose another --out")
    return Sources(
        [find_source(name, TRAINING_SPLITS) for name in settings.data],
        [find_source(name, VALIDATION_SPLITS) for name in settings.validation_data or ()],
    )


def _length_limit(settings: Settings, config: Any) -> int:
    most: int | None = getattr(config, "max_position_embeddings", None)
    if most and settings.seq_len and settings.seq_len > most:
        raise Error(f"--seq-len is {settings.seq_len}, but the model has only {most} positions")
    return settings.seq_len or min(DEFAULT_LENGTH, most or DEFAULT_LENGTH)


def _count_held_out(settings: Settings, rows: int) -> int:
    if settings.validation_data:
        return 0
    if settings.validation is None:
        return min(resolve_amount(DEFAULT_HELD_OUT_SHARE, rows), MOST_DEFAULT_HELD_OUT)
    count = max(1, resolve_amount(settings.validation, rows)) if settings.validation else 0
    if count >= rows:
        raise Error(f"--validation holds out {count:,} of the {rows:,} rows, which leaves none to train on")
    return count


def _describe_steps(data: Data, feedback: Feedback) -> None:
    order, held_out = data.training, data.validation.document_count if data.validation else 0
    packed = f", packed into {len(order.rows):,}" if order.rows.share_rows else ""
    feedback.say(f"Training on {order.rows.document_count:,} rows{packed}; validating on {held_out:,}")
    epochs = "1 epoch" if data.steps == order.per_epoch else f"{data.steps / order.per_epoch:.3g} epochs"
    feedback.say(f"{data.steps:,} steps ({epochs}) of {order.size} rows")


class DataReader:
    """`stops` are the tokens at which the model's generation ends."""

    def __init__(
        self,
        settings: Settings,
        config: Any,
        tokenizer: Any,
        stops: list[int],
        hardware: Hardware,
        feedback: Feedback,
        processors: "Processors | None" = None,
    ) -> None:
        self._processors, self._positions = processors, getattr(config, "max_position_embeddings", None)
        self._settings = settings
        self._vocabulary_size = config.vocab_size
        self._tokenizer = tokenizer
        self._stops = stops
        self._hardware = hardware
        self._feedback = feedback
        self._limit = _length_limit(settings, config)

    def _read(self, sources: Sequence[Source], encoder: Encoder) -> Corpus:
        names = ", ".join(Path(source.name).name for source in sources)
        with self._feedback.counting(f"Reading {names:.60}", "rows") as report:
            corpus = read_corpus(sources, encoder, self._limit, report)
        if len(set(self._hardware.ranks.gather("reading the data", corpus.digest))) > 1:
            raise Error(f"{sources[0].name} or the tokenizer is not the same on all ranks")
        return corpus

    def _possible_times(self, run: Run) -> list[datetime.datetime]:
        """What a chat template takes for the present. It stays the same through a run, and on all ranks."""
        settings = self._settings
        times = [datetime.datetime.now()]
        if settings.date:
            times = [datetime.datetime.combine(settings.date, datetime.time())]
        elif run.resumed and settings.out:
            times = run.resumed.possible_beginnings(settings.out.expanduser())
        first_ranks = self._hardware.ranks.gather("reading the date", [time.isoformat() for time in times])[0]
        writes_date = "strftime_now" in str(getattr(self._tokenizer, "chat_template", None))
        return list(map(datetime.datetime.fromisoformat, first_ranks if writes_date else first_ranks[:1]))

    def _read_all(self, sources: Sources, run: Run) -> tuple[Corpus, Corpus, Encoder]:
        settings = self._settings
        kind: Any = PairEncoder if settings.dpo else Version1Encoder if run.record.first_version == 1 else Encoder
        if kind is Encoder and self._processors:
            from quipc._data.image_chats import ImageEncoder

            load = functools.cache(self._processors.for_images)
            kind = functools.partial(ImageEncoder, load_processor=load, positions=self._positions)
        for now in self._possible_times(run):
            encoder = kind(
                self._tokenizer,
                self._vocabulary_size,
                self._limit,
                columns=Columns(settings.columns, has_pairs=settings.dpo),
                stops=self._stops,
                has_fixed_stops=settings.has_adapter and run.record.first_version > 1,
                now=now,
            )
            corpus = self._read(sources.training, encoder)
            other = self._read(sources.validation, encoder) if sources.validation else corpus
            digests = {
                "the digest of the tokenized data": corpus.digest,
                "the digest of the validation data": other.digest,
            }
            run.record.began = now.isoformat()
            if not run.differences(digests):
                break
        encoder.columns.check_all_were_found()
        run.fix(digests)
        return corpus, other, encoder

    def _find_images(self, encoder: Any, corpora: Sequence[Corpus]) -> "ImageProcessor | None":
        """Refuses the options that would have no effect."""
        settings = self._settings
        if not any(corpus.pictures for corpus in corpora):
            for flag in as_options({name: None for name in ("train_tower", "image_pixels") if getattr(settings, name)}):
                raise Error(f"{flag} needs data with images")
            return None
        for flag in as_options({name: None for name in ("pack", "buckets") if getattr(settings, name)}):
            raise Error(f"{flag} cannot go with images, whose rows quipc joins or pads by itself")
        encoder.refuse_spelled_placeholders()
        processor: ImageProcessor = encoder.processor
        return processor

    def _gather(self, corpus: Corpus, chosen: Indices, seed: int | None) -> Rows:
        if self._settings.dpo:
            return PairRows(corpus, chosen)
        return Rows(corpus, chosen, self._limit if self._settings.pack else None, seed)

    def read(self, sources: Sources, run: Run) -> Data:
        settings, feedback = self._settings, self._feedback
        run.fix({"--seq-len": self._limit})
        for source in sources.training + sources.validation:
            if source.description:
                feedback.say(f"From {source.name}: {source.description}")
        corpus, other, encoder = self._read_all(sources, run)
        images = self._find_images(encoder, [corpus, other])
        feedback.say(f"Data: {corpus}")
        if sources.validation:
            feedback.say(f"Validation data: {other}")
        if encoder.unused_columns:
            feedback.say(f"Columns that play no part: {', '.join(encoder.unused_columns):.400}")
        sides = PairRows.sides if settings.dpo else Rows.sides
        count = len(corpus) // sides
        kept, held_out = split(count, _count_held_out(settings, count), settings.seed)
        held_out = np.arange(len(other) // sides) if sources.validation else held_out
        run.fix({"the number of validation rows": len(held_out)})
        rows = self._gather(corpus, kept, settings.seed if settings.shuffle else None)
        order = Order(rows, settings.batch_size, settings.seed, shuffle=settings.shuffle)
        validation = self._gather(other, held_out, None) if len(held_out) else None
        steps = settings.steps or max(1, math.ceil(round(settings.epochs * order.per_epoch, 9)))
        data = Data(order, validation, steps, self._limit, encoder.stops_used, images)
        _describe_steps(data, feedback)
        for side, title in enumerate(["A chosen reply", "The rejected one"] if settings.dpo else ["A row"]):
            feedback.show_sample(title, corpus[sides * kept[0] + side], self._tokenizer)
        return data
