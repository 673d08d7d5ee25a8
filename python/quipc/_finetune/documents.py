"""Turns rows into tokens and labels."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quipc._errors import InputError
from quipc._finetune.chat import Conversation, Span, read_messages
from quipc._finetune.rows import LAYOUTS, WANTED, Passage, Row

# The label of a token that the loss leaves out, as in transformers.
IGNORED = -100
# A row for each token: its id, and its label.
Tokens = NDArray[np.int32]

_ROWS_AT_ONCE = 256


@dataclasses.dataclass(frozen=True)
class Document:
    # What the row held, such as "messages".
    layout: str
    tokens: Tokens


@dataclasses.dataclass(frozen=True)
class _Text:
    layout: str
    row: Row
    text: str
    labelled: list[Span]
    # A chat template writes its own special tokens.
    is_chat: bool = False


def _string(row: Row, name: str) -> str:
    value = row.fields[name]
    if not isinstance(value, str):
        row.reject(f"{name} must be text, not {value!r:.40}")
    return value


def _integers(row: Row, name: str, length: int | None = None) -> NDArray[Any]:
    values = row.fields[name]
    if not isinstance(values, list):
        row.reject(f"{name} must be a list of integers, not {values!r:.40}")
    for position, value in enumerate(values):
        if type(value) is not int or abs(value) >= 2**31:
            row.reject(f"{name}[{position}] is {value!r:.40}, which is not a 32-bit integer")
    if length not in (None, len(values)):
        row.reject(f"{name} has {len(values)} items, but input_ids has {length}")
    return np.array(values, np.int32)


class Encoder:
    """`tokenizer` is None for a model that has none, which only `input_ids` can train."""

    def __init__(self, tokenizer: Any, vocabulary_size: int, length: int) -> None:
        self._tokenizer = tokenizer
        self._vocabulary_size = vocabulary_size
        self._length = length
        if tokenizer is not None:
            self._added_tokens = set(tokenizer.added_tokens_decoder)
            probe = tokenizer("a", return_special_tokens_mask=True)
            self._opening = probe["input_ids"][: probe["special_tokens_mask"].index(0)]
            self._closing = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    def encode(self, rows: Iterable[Row | Passage]) -> Iterator[Document]:
        for is_plain, group in itertools.groupby(rows, key=lambda row: isinstance(row, Passage)):
            items: Iterator[Any] = group
            if is_plain:
                yield from self._cut_passages(items)
            while parsed := [self._parse(row) for row in itertools.islice(items, _ROWS_AT_ONCE)]:
                yield from self._tokenize_together(parsed)

    def _need_tokenizer(self, place: str) -> None:
        if self._tokenizer is None:
            raise InputError(f"{place}: it holds text, but the model has no tokenizer. Name one with --tokenizer")

    def _cut_passages(self, passages: Iterator[Passage]) -> Iterator[Document]:
        ids: list[int] = []
        for passage in passages:
            self._need_tokenizer(passage.place)
            new = self._tokenizer(passage.text, add_special_tokens=False, verbose=False)["input_ids"]
            opening, closing = self._missing_ends(new)
            ids += opening * passage.is_first + new + closing * passage.is_last
            end = len(ids) if passage.is_last else len(ids) - len(ids) % self._length
            for start in range(0, end, self._length):
                window = np.array(ids[start : start + self._length], np.int32)
                yield self._document("plain text", Row(passage.place, {}), window, window)
            del ids[:end]

    def _missing_ends(self, ids: list[int]) -> tuple[list[int], list[int]]:
        """The special tokens that belong before and after a text, unless it spells them out."""
        return (
            [] if ids[: len(self._opening)] == self._opening else self._opening,
            [] if ids[-1:] == self._closing else self._closing,
        )

    def _parse(self, row: Row) -> _Text | Document:
        layout = next((names for names in LAYOUTS if row.fields.keys() >= set(names)), None)
        if layout is None:
            row.reject(f"it needs {WANTED}, but it has {', '.join(row.fields) or 'no values'}")
        if layout == ("input_ids",):
            return self._read_ids(row)
        self._need_tokenizer(row.place)
        name = " and ".join(layout)
        if layout == ("text",):
            text = _string(row, "text")
            return _Text(name, row, text, [(0, len(text))] if text.strip() else [])
        if layout == ("messages",) or isinstance(row.fields["prompt"], list):
            *prompt, replies = (read_messages(row, column) for column in layout)
            context = list(itertools.chain(*prompt))
            conversation = Conversation(self._tokenizer, row, context + replies)
            return _Text(name, row, conversation.text, conversation.replies(len(context)), is_chat=True)
        question, answer = _string(row, "prompt"), _string(row, "completion")
        text = question + answer
        return _Text(name, row, text, [(len(question), len(text))] if answer.strip() else [])

    def _read_ids(self, row: Row) -> Document:
        ids = _integers(row, "input_ids")
        labels = _integers(row, "labels", len(ids)) if "labels" in row.fields else ids
        if "attention_mask" in row.fields:
            self._document("input_ids", row, ids, labels)  # a message gives positions as the file has them
            kept = _integers(row, "attention_mask", len(ids)) != 0
            ids, labels = ids[kept], labels[kept]
        return self._document("input_ids", row, ids, labels)

    def _tokenize_together(self, items: list[_Text | Document]) -> Iterator[Document]:
        texts = [item for item in items if isinstance(item, _Text)]
        for each in texts:
            try:
                each.text.encode()
            except UnicodeEncodeError as error:
                each.row.reject(f"it holds {each.text[error.start]!a}, which is half of a character")
        encodings: Iterator[Any] = iter(())
        if texts:
            encodings = iter(
                self._tokenizer([t.text for t in texts], add_special_tokens=False, verbose=False).encodings
            )
        for item in items:
            yield self._label(item, next(encodings)) if isinstance(item, _Text) else item

    def _label(self, item: _Text, encoding: Any) -> Document:
        """The whole text is tokenized at once, and a token is labelled if any of it lies in a labelled span."""
        ids = encoding.ids
        starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        is_labelled = np.zeros(len(ids), bool)
        for start, end in item.labelled:
            first, last = np.searchsorted(ends, start, "right"), int(np.searchsorted(starts, end))
            if item.is_chat and ends[last - 1] <= end:  # otherwise the reply has an ending of its own
                last = self._through_end_of_turn(item.text, encoding, last)
            is_labelled[first:last] = True
        opening, closing = ([], []) if item.is_chat else self._missing_ends(ids)
        tokens = np.array(opening + ids + closing, np.int32)
        mask = np.concatenate([[False] * len(opening), is_labelled, [bool(item.labelled)] * len(closing)])
        return self._document(item.layout, item.row, tokens, np.where(mask, tokens, IGNORED))

    def _through_end_of_turn(self, text: str, encoding: Any, end: int) -> int:
        """The special token that follows a reply is how the model learns to stop."""
        ids, offsets = encoding.ids, encoding.offsets
        for index in range(end, len(ids)):
            if text[slice(*offsets[index])].strip():
                return index + 1 if ids[index] in self._added_tokens else end
        return end

    def _document(self, layout: str, row: Row, ids: NDArray[Any], labels: NDArray[Any]) -> Document:
        for name, values in (("input_ids", ids), ("labels", np.where(labels == IGNORED, 0, labels))):
            for position in np.flatnonzero((values < 0) | (values >= self._vocabulary_size))[:1]:
                subject = f"{name}[{position}] is" if layout == "input_ids" else "the tokenizer gives the id"
                row.reject(f"{subject} {values[position]}, but the model has {self._vocabulary_size} tokens")
        tokens = np.stack([ids, labels], axis=1).astype(np.int32)
        tokens[:1, 1] = IGNORED  # nothing comes before it, or only another document
        return Document(layout, tokens)
