"""Reads chats with images, in the spellings that data sets have, and gives each image its tokens."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from quipc._data.documents import Document, Encoder, Text
from quipc._data.fields import Row, column_name, is_null
from quipc._data.image_files import ImageFile, Picture, Spool, locate, source_of
from quipc._data.image_processor import Expansion, ImageProcessor, Inspection
from quipc._data.layouts import GivenTokens, holds_messages, is_empty
from quipc._data.messages import Chat, Turn
from quipc._data.parts import IMAGE
from quipc._data.replies import Span
from quipc._errors import Error, InputError

_COLUMNS, _PARTS = ("image", "images"), ("image", "image_url", "input_image")
# As LLaVA's and LLaMA-Factory's data sets have it. The template writes its own line breaks.
_MARKER = re.compile(r"\n?<image>\n?")
_SCALED = "images scaled down (--image-pixels)"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _listed(row: Row, value: Any) -> list[Any]:
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        value = row.parse(value)
    return [item for item in (value if isinstance(value, list) else [value]) if not (is_null(item) or is_empty(item))]


class _Gathering:
    """Takes the images out of a row. What remains reads as a row of text, with a mark in each image's place."""

    def __init__(self, row: Row, layout: tuple[str, ...]) -> None:
        self._row, fields = row, dict(row.fields)
        self._column = [image for name in _COLUMNS for image in _listed(row, fields.pop(name, None))]
        # For each mark: its image, or its index in the column, or None for the column's next.
        self._marked: list[Any] = []
        for name in layout:
            if name != "input_ids" and holds_messages(fields[name]):
                fields[name] = list(map(self._take_from_message, row.structure(name)))
        self.rest = dataclasses.replace(row, fields=fields)

    def __bool__(self) -> bool:
        return bool(self._column or self._marked)

    def _take_from_part(self, part: Any) -> Any:
        if not isinstance(part, dict) or (part.get("type") or ("image" if part.get("image") else "")) not in _PARTS:
            return part
        index = part.get("index")
        self._marked.append(source_of(part) or (index if type(index) is int else None))
        return {"type": "text", "text": IMAGE}

    def _take_from_message(self, given: Any) -> Any:
        given = self._row.parse(given) if isinstance(given, str) else given
        if not isinstance(given, dict):
            return given
        message = {column_name(key): value for key, value in given.items()}
        own = [image for name in _COLUMNS for image in _listed(self._row, message.pop(name, None))]
        key = "value" if message.get("content") is None and "value" in message else "content"
        content = message.get(key)
        if own:
            content = [*({"type": "image", "image": image} for image in own), *_as_parts(content)]
        return message | {key: list(map(self._take_from_part, content))} if isinstance(content, list) else message

    def place(self, chat: Chat) -> tuple[Chat, list[Any]]:
        """The chat with a mark for each image, and the images in that order."""
        row, turns = self._row, list(chat.turns)
        if not self._marked:
            turns = [_with_text(turn, lambda text: _MARKER.sub(IMAGE, text)) for turn in turns]
            if not any(map(_count_marks, turns)):
                first = next((index for index, turn in enumerate(turns) if turn.message["role"] == "user"), None)
                if first is None:
                    row.reject("it has an image, but no user's message to put it in")
                turns[first] = _with_text(turns[first], lambda text: IMAGE * len(self._column) + text)
        for turn in turns:
            if turn.message["role"] == "assistant" and _count_marks(turn):
                row.reject(f"{turn.origin} is a reply with an image, and a model can only learn to write text")
        marked = self._marked or [None] * sum(map(_count_marks, turns))
        following = itertools.count()
        sources = [next(following) if source is None else source for source in marked]
        if (indices := {source for source in sources if type(source) is int}) != set(range(len(self._column))):
            places, images = _count(len(indices), "place"), _count(len(self._column), "image")
            row.reject(f"its messages have {places} for an image, but its column images has {images}")
        images_in_order = [source_of(self._column[own]) if type(own) is int else own for own in sources]
        return dataclasses.replace(chat, turns=turns), images_in_order


def _as_parts(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [content] if content else []


def _count_marks(turn: Turn) -> int:
    content = turn.message.get("content")
    return content.count(IMAGE) if isinstance(content, str) else 0


def _with_text(turn: Turn, change: Callable[[str], str]) -> Turn:
    content = turn.message.get("content")
    if not isinstance(content, str) or turn.message["role"] == "assistant":
        return turn
    return dataclasses.replace(turn, message=turn.message | {"content": change(content)})


@dataclasses.dataclass(frozen=True)
class _Illustrated(Text):
    files: Sequence[ImageFile] = ()
    # For each of them once the text is expanded, with the character at which that begins.
    expansions: Sequence[tuple[Inspection, Expansion, int]] = ()


class ImageEncoder(Encoder):
    """Loads the processor at the first image. `positions` bounds the tokens of a row with its images."""

    def __init__(
        self, *args: Any, load_processor: Callable[[], ImageProcessor], positions: int | None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._load_processor, self._positions = load_processor, positions
        self.processor: ImageProcessor | None = None
        self._spool: Spool | None = None
        self._gathering: _Gathering | None = None
        # For each added token, the first row without images that has it.
        self._first_uses: dict[int, str] = {}
        self._is_added = np.zeros(self._vocabulary_size, bool)
        added = self._tokenizer.added_tokens_decoder if self._tokenizer is not None else ()
        self._is_added[[token for token in added if token < self._vocabulary_size]] = True

    def refuse_spelled_placeholders(self) -> None:
        """Without any images they are tokens like all others."""
        if self.processor and (place := self._first_uses.get(self.processor.placeholder)):
            token = self._tokenizer.decode(self.processor.placeholder)
            raise InputError(f"{place}: it has no image, but its text has {token}, which stands for one")

    def _note_uses(self, row: Row, document: Document) -> Document:
        ids = document.tokens[: self._length, 0]
        for token in np.unique(ids[self._is_added[ids]]).tolist():
            self._first_uses.setdefault(token, row.place)
        return document

    def _take_tokens(self, row: Row, given: GivenTokens) -> list[Document]:
        return [self._note_uses(row, document) for document in super()._take_tokens(row, given)]

    def _read(self, row: Row, layout: tuple[str, ...]) -> Sequence[Text | Document]:
        self._gathering = _Gathering(row, layout)
        if not self._gathering:
            return super()._read(row, layout)
        items = super()._read(self._gathering.rest, layout)
        if not all(isinstance(item, _Illustrated) or (isinstance(item, Document) and item.left_out) for item in items):
            row.reject(
                "it has an image, which only a chat can hold. --columns instruction=COLUMN,output=COLUMN makes one, "
                "and --columns image=,images= leaves images out"
            )
        return items

    def _chat(self, layout: str, row: Row, chat: Chat, variables: dict[str, Any]) -> Text:
        if not self._gathering:
            return super()._chat(layout, row, chat, variables)
        chat, sources = self._gathering.place(chat)
        try:
            self.processor = self.processor or self._load_processor()
        except Error as error:
            raise InputError(f"{row.place}: it has an image, but {error}") from error
        self._spool = self._spool or Spool()
        files = [
            locate(source, f"{row.place}, image {number}", row.folder, self._spool)
            for number, source in enumerate(sources, 1)
        ]
        text = super()._chat(layout, row, chat, variables)
        if (written := text.text.count(self.processor.token)) != len(files):
            row.reject(
                f"it has {_count(len(files), 'image')}, but its text has {self.processor.token} "
                f"{_count(written, 'time')}. The chat template must write that for each image, and no message may"
            )
        return _Illustrated(**vars(text), files=files)

    def _tokenize_together(self, items: list[Text | Document]) -> Iterator[Document]:
        if files := [file for item in items if isinstance(item, _Illustrated) for file in item.files]:
            assert self.processor
            with ThreadPoolExecutor() as threads:
                found = threads.map(self.processor.inspect, files)
                items = [self._expand(item, found) if isinstance(item, _Illustrated) else item for item in items]
        return super()._tokenize_together(items)

    def _expand(self, item: _Illustrated, found: Iterator[Inspection]) -> _Illustrated:
        """In the text, as the processor does: its line breaks may form one token with the template's."""
        assert self.processor
        token, expansions, moves = self.processor.token, [], [(0, 0)]
        text, *pieces = item.text.split(token)
        for piece, inspection in zip(pieces, found, strict=False):
            expansion = self.processor.expand(inspection.size)
            expansions.append((inspection, expansion, len(text)))
            item.row.notes[_SCALED] += inspection.is_scaled
            moved = moves[-1][1]
            moves.append((len(text) - moved + len(token), moved + len(expansion.text) - len(token)))
            text += expansion.text + piece

        def move(position: int) -> int:
            return position + next(moved for end, moved in reversed(moves) if end <= position)

        spans: list[Span] = [dataclasses.replace(s, start=move(s.start), end=move(s.end)) for s in item.labelled]
        spare = sum(len(expansion.text) for _, expansion, _ in expansions)
        return dataclasses.replace(item, text=text, labelled=spans, expansions=expansions, spare_tokens=spare)

    def _label(self, item: Text, encoding: Any) -> Document:
        """The length limit counts the text, so that no image is cut in two. One that lies beyond it is dropped."""
        document = super()._label(item, encoding)
        if not isinstance(item, _Illustrated):
            return self._note_uses(item.row, document)
        assert self.processor
        starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        pictures: list[Picture] = []
        placeholders, limit, last = 0, self._length, 0
        for file, (inspection, expansion, start) in zip(item.files, item.expansions, strict=True):
            first = max(int(np.searchsorted(ends, start, "right")), last)
            if first >= limit:
                break
            last = int(np.searchsorted(starts, start + len(expansion.text)))
            pictures.append(Picture(file, inspection.digest, expansion.units, first, last - first))
            placeholders, limit = placeholders + expansion.placeholders, limit + last - first
        ids = document.tokens[:limit, 0]
        if (ids == self.processor.placeholder).sum() != placeholders:
            item.row.reject(
                f"its text spells out {self._tokenizer.decode(self.processor.placeholder)}, an image's token"
            )
        if self._positions and len(ids) > self._positions:
            item.row.reject(
                f"it has {len(ids):,} tokens with its images, and the model has only {self._positions:,} positions. "
                "Lower --seq-len or --image-pixels"
            )
        return dataclasses.replace(document, pictures=tuple(pictures))
