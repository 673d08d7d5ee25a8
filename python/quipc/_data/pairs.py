"""Reads preference data, in which a row has a better and a worse reply to one prompt."""

import itertools
import operator
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from quipc._data import fields
from quipc._data.documents import Document, Encoder, Text
from quipc._data.fields import Passage, Row
from quipc._data.layouts import IGNORED, holds_messages, is_empty
from quipc._data.messages import Message, read_turns
from quipc._errors import InputError

_CHATS = ("messages", "conversations", "conversation")
# The first of these that a row has is its prompt.
_PROMPTS = ("prompt", *_CHATS, "instruction")
# Beside one of these, replies that begin alike do so by chance.
_LIKE_PROMPTS = ("question", "query", "input", "problem", "context", "user", "human")
_OF_CHATS = (*fields.SYSTEM_FIELDS, *fields.CHAT_FIELDS, "history")
_NO_PROMPT = (
    "it has no prompt. Name the column with --columns: instruction=COLUMN for a user's message, or prompt=COLUMN for "
    "plain text"
)

Reply = str | list[Any]


class _Sides(NamedTuple):
    """A pair as two ordinary rows."""

    layout: tuple[str, ...]
    # What each has beside the columns that both keep.
    own: list[dict[str, Any]]


def _read_reply(row: Row, name: str) -> Reply:
    value = row.fields[name]
    if isinstance(value, str) and (holds_messages(value) or holds_messages(f"[{value}")):
        value = row.parse(value)
        if isinstance(value, str):
            row.reject(f"{name} must be messages in JSON, not {value!r:.40}")
    if isinstance(value, dict | list):
        return [value] if isinstance(value, dict) else value
    return str(value) if type(value) is int else row.string(name)


def _read_messages(row: Row, values: list[Any], name: str) -> list[Message]:
    """In one spelling, so that they can be compared."""
    return [turn.message for turn in read_turns(row, values, f"{name} message")]


def _is_assistants(messages: Sequence[Message]) -> bool:
    return bool(messages) and messages[0]["role"] == "assistant"


def _from_tokens(row: Row, layout: tuple[str, ...]) -> _Sides:
    prompt, replies = row.structure("prompt_ids"), map(row.structure, layout)
    row.fields.pop("prompt_ids", None)
    return _Sides(
        ("input_ids",), [{"input_ids": prompt + ids, "labels": [IGNORED] * len(prompt) + ids} for ids in replies]
    )


def _from_whole_chats(row: Row, chats: dict[str, list[Any]]) -> _Sides:
    """The prompt is what both begin with. A column that repeats it must agree."""
    chats = {name: _read_messages(row, chat, name) for name, chat in chats.items()}
    first, second = chats.values()
    shared = first[: sum(itertools.takewhile(bool, map(operator.eq, first[:-1], second[:-1])))]
    for name, chat in chats.items():
        if chat and not _is_assistants(chat[len(shared) :]):
            row.reject(f"its chats must be the same up to a reply, but {name} message {len(shared) + 1} is not one")
    texts = [str(message.get("content")) for message in shared]
    for name in (name for name in _PROMPTS if name in row.fields):
        if name in _CHATS or holds_messages(row.fields[name]):
            given = _read_messages(row, row.structure(name), name)
            agrees = given == first[: len(given)]
        else:
            agrees = any(row.string(name).strip() in text for text in texts)
        if not agrees:
            row.reject(f"its chats do not hold its {name}. To train without that column, pass --columns {name}=")
        del row.fields[name]
    return _Sides(
        ("prompt", "completion"), [{"prompt": shared, "completion": c[len(shared) :]} for c in (first, second)]
    )


def _from_whole_texts(row: Row, texts: list[str]) -> _Sides:
    shared = os.path.commonprefix(texts)  # noqa: RUF071  # characters are what is meant
    # Without the last word, which one of them may go on with.
    prompt, *last = shared.rsplit(maxsplit=1) or [""]
    if not last:
        row.reject(_NO_PROMPT)
    return _Sides(("prompt", "completion"), [{"prompt": prompt, "completion": text[len(prompt) :]} for text in texts])


def _from_replies(row: Row, name: str, replies: list[Reply]) -> _Sides:
    if name == "instruction":
        return _Sides(("instruction", "output"), [{"output": reply} for reply in replies])
    if name in _CHATS or holds_messages(row.fields[name]):
        if _is_assistants(_read_messages(row, row.structure(name), name)[-1:]):
            row.reject(f"its {name} must end before the reply, but the last message is the assistant's")
        row.fields[name] = row.structure(name)
    elif all(isinstance(reply, str) for reply in replies):
        for other in (other for other in _OF_CHATS if not is_empty(row.fields.get(other, ""))):
            row.reject(f"it has {other}, which only a chat can hold. --columns instruction=prompt makes one")
    prompt = row.fields.pop(name)
    return _Sides(("prompt", "completion"), [{"prompt": prompt, "completion": reply} for reply in replies])


def _take_apart(row: Row, layout: tuple[str, ...]) -> _Sides:
    """Removes from the row the prompt that it has taken."""
    if layout[0] == "chosen_ids":
        return _from_tokens(row, layout)
    if layout[0] == "preferred_output":
        given = row.structure("input", dict)
        row.fields.pop("input", None)
        row.fields.update({name: value for name, value in given.items() if value is not None})
    replies = {name: _read_reply(row, name) for name in layout}
    chats = {name: reply for name, reply in replies.items() if isinstance(reply, list)}
    if len(chats) == 1:
        row.reject(f"{' and '.join(layout)} must both be text, or both be messages")
    if any(chat and not _is_assistants(_read_messages(row, chat, name)) for name, chat in chats.items()):
        return _from_whole_chats(row, chats)
    if name := next((name for name in _PROMPTS if not is_empty(row.fields.get(name, ""))), None):
        return _from_replies(row, name, list(replies.values()))
    if chats or not row.fields.keys().isdisjoint(_LIKE_PROMPTS):
        row.reject(_NO_PROMPT)
    return _from_whole_texts(row, list(map(str, replies.values())))


def _refuse_passage(row: Row | Passage) -> Row:
    if isinstance(row, Passage):
        raise InputError(f"{row.place}: --dpo needs rows with chosen and rejected, and this is plain text")
    return row


class PairEncoder(Encoder):
    """Gives two documents for each pair that is to be learned, the chosen one first."""

    def encode(self, rows: Iterable[Row | Passage]) -> Iterator[Document]:
        documents = super().encode(map(_refuse_passage, rows))
        for chosen, rejected in zip(documents, documents, strict=True):
            name = "chosen and rejected"
            if reason := chosen.left_out or self._find_fault(chosen, rejected):
                yield Document(name, chosen.tokens, False, chosen.notes, reason)
            else:
                yield Document(name, chosen.tokens, True, chosen.notes)
                yield Document(None, rejected.tokens, True, rejected.notes)

    def _find_fault(self, chosen: Document, rejected: Document) -> str | None:
        if not (chosen.has_label and rejected.has_label):
            return "a reply is empty"
        kept = [document.tokens[: self._length] for document in (chosen, rejected)]
        if np.array_equal(kept[0], kept[1]) or any((tokens[:, 1] == IGNORED).all() for tokens in kept):
            is_cut = max(len(chosen.tokens), len(rejected.tokens)) > self._length
            return "--seq-len cuts them off before the replies differ" if is_cut else "their replies are the same"
        return None

    def _parse(self, row: Row) -> Sequence[Text | Document]:
        layout = self._choose_layout(row)
        sides = _take_apart(row, layout)
        kept = {name: value for name, value in row.fields.items() if name not in layout}
        chosen = Row(f"{row.place}, {layout[0]}", kept | sides.own[0], row.notes)
        rejected = Row(f"{row.place}, {layout[1]}", kept | sides.own[1])
        return [*self._read(chosen, sides.layout), *self._read(rejected, sides.layout)]
