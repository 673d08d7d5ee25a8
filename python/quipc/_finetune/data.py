"""From the command's options to its batches and the number of its steps."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from quipc._errors import Error
from quipc._finetune.batches import BatchShape, Rows, TrainingBatches, choose_buckets, fitting_length, split
from quipc._finetune.corpus import Corpus, read_corpus
from quipc._finetune.documents import Encoder
from quipc._finetune.feedback import Feedback
from quipc._finetune.hardware import Hardware
from quipc._finetune.settings import (
    DEFAULT_HELD_OUT_SHARE,
    DEFAULT_LENGTH,
    MOST_DEFAULT_HELD_OUT,
    Settings,
    resolve_amount,
)

_LEAST_FILL_WITHOUT_ADVICE = 0.4
_BATCHES_SAMPLED = 20


@dataclasses.dataclass(frozen=True)
class Data:
    training: TrainingBatches
    validation: Rows | None
    steps: int
    # What a resumed run must find unchanged.
    identity: dict[str, Any]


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


def _describe_batches(data: Data, feedback: Feedback) -> None:
    batches, held_out = data.training, data.validation.document_count if data.validation else 0
    rows, shape = batches.rows, batches.shape
    packed = f", packed into {len(rows):,}" if rows.share_rows else ""
    feedback.say(f"Training on {rows.document_count:,} rows{packed}; validating on {held_out:,}")
    sample = [batches[step] for step in range(min(batches.per_epoch, _BATCHES_SAMPLED))]
    fill = sum(b.tokens for b in sample) / sum(b.tensors["input_ids"].numel() * shape.ranks for b in sample)
    advice = "; --pack would fill them" if fill < _LEAST_FILL_WITHOUT_ADVICE and not shape.packed else ""
    feedback.say(
        f"{data.steps:,} steps ({data.steps / batches.per_epoch:.3g} epochs) of {shape.size} rows of "
        f"{' or '.join(map(str, shape.buckets))} tokens, about {1 - fill:.0%} padding{advice}"
    )


def prepare_data(settings: Settings, config: Any, tokenizer: Any, hardware: Hardware, feedback: Feedback) -> Data:
    limit = _length_limit(settings, config)
    encoder = Encoder(tokenizer, config.vocab_size, limit)

    def read(title: str, paths: Sequence[Path]) -> Corpus:
        with feedback.counting(f"Reading {', '.join(path.name for path in paths):.60}", "rows") as report:
            corpus = read_corpus(paths, encoder, limit, report)
        if len(set(hardware.ranks.gather("reading the data", corpus.digest))) > 1:
            raise Error(f"{paths[0]} or the tokenizer is not the same on all ranks")
        feedback.say(f"{title}: {corpus}")
        return corpus

    corpus = other = read("Data", settings.data)
    kept, held_out = split(len(corpus), _count_held_out(settings, len(corpus)), settings.seed)
    if settings.validation_data:
        other = read("Validation data", settings.validation_data)
        held_out = np.arange(len(other))
    pack_to = limit if settings.pack else None
    rows = Rows(corpus, kept, pack_to, settings.seed if settings.shuffle else None)
    validation = Rows(other, held_out, pack_to, None) if len(held_out) else None
    every = [rows, validation] if validation else [rows]

    steps = settings.steps or math.ceil(round(settings.epochs * math.ceil(len(rows) / settings.batch_size), 9))
    longest = fitting_length(max(int(each.lengths.max()) for each in every), limit)
    buckets = settings.buckets or choose_buckets(rows.lengths, longest, settings.batch_size, steps)
    is_packed = any(each.share_rows for each in every)
    shape = BatchShape(settings.batch_size, buckets, is_packed, hardware.ranks.rank, hardware.ranks.count)
    identity = {
        "--seq-len": limit,
        "the digest of the tokenized data": corpus.digest,
        "the digest of the validation data": other.digest,
        "the number of validation rows": len(held_out),
    }
    data = Data(
        TrainingBatches(rows, shape, settings.seed, shuffle=settings.shuffle), validation, max(1, steps), identity
    )
    _describe_batches(data, feedback)
    feedback.show_sample(corpus[kept[0]], tokenizer)
    return data
