"""Turns rows into tokens and labels."""

import collections
import dataclasses
import datetime
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from quipc._data.chat import ChatReader
from quipc._data.fields import Columns, Passage, Row
from quipc._data.layouts import IGNORED, GivenTokens, PlainText, Reading
from quipc._data.messages import Chat
from quipc._data.replies import Span
from quipc._errors import InputError

if TYPE_CHECKING:
    from quipc._data.image_files import Picture

# A row for each token: its id, and its label.
Tokens = NDArray[np.int32]

_ROWS_AT_ONCE, _CHARACTERS_AT_ONCE = 256, 1 << 20
# Only the beginning of a long text is tokenized. Cutting it may change its last tokens, so there are some to spare.
_CHARACTERS_PER_TOKEN, _SPARE_TOKENS = 8, 128


@dataclasses.dataclass(frozen=True)
class Document:
    # What the row held, such as "messages". A row's further documents have none.
    layout: str | None
    # They may end anywhere past the length limit.
    tokens: Tokens
    has_label: bool
    notes: collections.Counter[str]
    # Why the row is not to be learned.
    left_out: str | None = None
    pictures: "tuple[Picture, ...]" = ()


@dataclasses.dataclass(frozen=True)
class Text:
    layout: str
    row: Row
    text: str
    labelled: list[Span]
    # A chat template writes its own special tokens.
    is_chat: bool = False
    # At most this many of its tokens do not count towards the length limit.
    spare_tokens: int = 0


class Encoder:
    """`tokenizer` is None for a model that has none, which only `input_ids` can train.

    `stops` are the tokens at which the model's generation ends. An adapter cannot add to them, so with
    `has_fixed_stops` one of them follows any other token that ends a reply.
    """

    def __init__(
        self,
        tokenizer: Any,
        vocabulary_size: int,
        length: int,
        *,
        columns: Columns | None = None,
        stops: Collection[int] = (),
        has_fixed_stops: bool = False,
        now: datetime.datetime | None = None,
    ) -> None:
        self.columns = columns or Columns()
        # The tokens that end a reply or a text in the data so far, and the columns that play no part.
        self.stops_used: set[int] = set()
        self.unused_columns: dict[str, None] = {}
        self._tokenizer = tokenizer
        self._vocabulary_size = vocabulary_size
        self._length = length
        self._now = now or datetime.datetime.now()
        if tokenizer is not None:
            probe = tokenizer("a", return_special_tokens_mask=True)
            self._opening = probe["input_ids"][: probe["special_tokens_mask"].index(0)]
            self._closing = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
            self._fixed_stops = [*(token for token in self._closing if token in stops), *stops] * has_fixed_stops
            self._chats = ChatReader(tokenizer, [*self._closing, *stops], self._now)

    def encode(self, rows: Iterable[Row | Passage]) -> Iterator[Document]:
        for is_plain, group in itertools.groupby(rows, key=lambda row: isinstance(row, Passage)):
            items: Iterator[Any] = group
            if is_plain:
                yield from self._cut_passages(items)
            waiting: list[Text | Document] = []
            size = 0
            for item in itertools.chain.from_iterable(map(self._parse, items)):
                waiting.append(item)
                size += len(item.text if isinstance(item, Text) else item.tokens)
                if len(waiting) == _ROWS_AT_ONCE or size > _CHARACTERS_AT_ONCE:
                    yield from self._tokenize_together(waiting)
                    waiting, size = [], 0
            yield from self._tokenize_together(waiting)

    def _need_tokenizer(self, place: str) -> None:
        if self._tokenizer is None:
            raise InputError(f"{place}: it holds text, but the model has no tokenizer. Name one with --tokenizer")

    def _cut_passages(self, passages: Iterator[Passage]) -> Iterator[Document]:
        ids: list[int] = []
        for passage in passages:
            self._need_tokenizer(passage.place)
            new = self._tokenizer(passage.text, add_special_tokens=False, verbose=False)["input_ids"]
            opening, closing = self._missing_ends(new)
            self.stops_used.update(self._closing)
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

    def _choose_layout(self, row: Row) -> tuple[str, ...]:
        layouts = self.columns.layouts(row.fields)
        if not layouts:
            row.reject(f"it needs {self.columns.wanted}, but it has {', '.join(row.fields) or 'no values'}")
        # Some data sets have each chat written out as well, which is all that a model without a template can take.
        is_written_out = layouts[-1] == ("text",) and layouts[0][0].startswith(("conversation", "instruction"))
        return layouts[-1 if is_written_out and not getattr(self._tokenizer, "chat_template", None) else 0]

    def _parse(self, row: Row) -> Sequence[Text | Document]:
        return self._read(row, self._choose_layout(row))

    def _read(self, row: Row, layout: tuple[str, ...]) -> Sequence[Text | Document]:
        name, reading = " and ".join(layout), Reading(row, layout)
        if reason := reading.reason_to_leave_out():
            return [Document(name, np.empty((0, 2), np.int32), False, row.notes, reason)]
        content = reading.read()
        self.unused_columns.update(dict.fromkeys(reading.unused))
        if isinstance(content, GivenTokens):
            return self._take_tokens(row, content)
        self._need_tokenizer(row.place)
        if isinstance(content, PlainText):
            return [self._plain(name, row, content)]
        return [self._chat(name, row, content, reading.variables)]

    def _chat(self, layout: str, row: Row, chat: Chat, variables: dict[str, Any]) -> Text:
        return Text(layout, row, *self._chats.read(row, chat, variables), is_chat=True)

    def _plain(self, layout: str, row: Row, content: PlainText) -> Text:
        text = content.prompt + content.completion
        self.stops_used.update(self._closing)
        return Text(layout, row, text, [Span(len(content.prompt), len(text))] if content.completion.strip() else [])

    def _take_tokens(self, row: Row, given: GivenTokens) -> list[Document]:
        self._document("input_ids", row, given.ids, given.labels)  # a message gives positions as the file has them
        first, *others = (self._document("input_ids", row, given.ids[k], given.labels[k]) for k in given.documents)
        return [first, *(dataclasses.replace(other, layout=None) for other in others)]

    def _tokenize(self, texts: list[str]) -> list[Any]:
        return self._tokenizer(texts, add_special_tokens=False, verbose=False).encodings if texts else []

    def _tokenize_together(self, items: list[Text | Document]) -> Iterator[Document]:
        texts = [item for item in items if isinstance(item, Text)]
        for each in texts:
            try:
                each.text.encode()
            except UnicodeEncodeError as error:
                each.row.reject(f"it holds {each.text[error.start]!a}, which is half of a character")
        enough = self._length + _SPARE_TOKENS
        encodings = iter(self._tokenize([each.text[: enough * _CHARACTERS_PER_TOKEN] for each in texts]))
        for item in items:
            if isinstance(item, Document):
                yield item
                continue
            encoding, characters = next(encodings), enough * _CHARACTERS_PER_TOKEN
            while len(encoding) < enough + item.spare_tokens and characters < len(item.text):
                characters *= 2
                (encoding,) = self._tokenize([item.text[:characters]])
            yield self._label(item, encoding)

    def _spans(self, item: Text, encoding: Any) -> list[Span]:
        return item.labelled

    def _label(self, item: Text, encoding: Any) -> Document:
        """The text is tokenized as one, and a token is labelled if any of it lies in a labelled span."""
        opening, closing = ([], []) if item.is_chat else self._missing_ends(encoding.ids)
        ids, labels = encoding.ids, [IGNORED] * len(encoding)
        starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        for span in self._spans(item, encoding):
            first, last = int(np.searchsorted(ends, span.start, "right")), int(np.searchsorted(starts, span.end))
            labels[first:last] = ids[first:last]
            if span.stop is None:
                continue
            self.stops_used.add(span.stop)
            is_unknown = span.stop not in (*self._closing, *self._fixed_stops)
            missing = [span.stop] * (not span.is_stop_written) + (self._fixed_stops[:1] if is_unknown else [])
            if last == len(ids):
                ids, labels = ids + missing, labels + missing
            elif missing:
                labels[last] = missing[-1]
        ids = opening + ids + closing
        labels = [IGNORED] * len(opening) + labels + (closing if item.labelled else [IGNORED] * len(closing))
        document = self._document(item.layout, item.row, np.array(ids, np.int32), np.array(labels, np.int32))
        return dataclasses.replace(document, has_label=True) if item.labelled and len(ids) > self._length else document

    def _document(self, layout: str, row: Row, ids: NDArray[Any], labels: NDArray[Any]) -> Document:
        for name, values in (("input_ids", ids), ("labels", np.where(labels == IGNORED, 0, labels))):
            for position in np.flatnonzero((values < 0) | (values >= self._vocabulary_size))[:1]:
                subject = f"{name}[{position}] is" if layout == "input_ids" else "the tokenizer gives the id"
                row.reject(f"{subject} {values[position]}, but the model has {self._vocabulary_size} tokens")
        tokens = np.stack([ids, labels], axis=1).astype(np.int32)
        tokens[:1, 1] = IGNORED  # nothing comes before it, or only another document
        return Document(layout, tokens, bool((tokens[:, 1] != IGNORED).any()), row.notes)
