"""The tokens and labels of runs whose finetune.json is of version 1, so that these end as they began."""

import os.path
from collections.abc import Sequence
from typing import Any

import numpy as np

from quipc._data.documents import Document, Encoder, Text
from quipc._data.fields import Row, column_name
from quipc._data.layouts import PlainText, Reading
from quipc._data.messages import Chat, Message, Turn
from quipc._data.replies import Span
from quipc._data.template import Template

_LAYOUTS = (("input_ids",), ("messages",), ("prompt", "completion"), ("text",))
_TOKEN_FIELDS = ("input_ids", "labels", "attention_mask")
# A character for private use, so no real reply begins or ends like it.
_PLACEHOLDER = "\U0010fffd"


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _shared_length(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071  # characters are what is meant


def _read_message(value: Any) -> Message:
    fields = {column_name(key): item for key, item in _without_nulls(value).items()}
    content = fields.get("content", "")
    text = content if isinstance(content, str) else "".join(part["text"] for part in content)
    return {**fields, "role": fields["role"].strip().lower(), "content": text}


class Version1Encoder(Encoder):
    def _parse(self, row: Row) -> Sequence[Text | Document]:
        layout = next((names for names in _LAYOUTS if row.fields.keys() >= set(names)), None)
        if layout is None:
            row.reject("it is no row of the run that is resumed")
        name = " and ".join(layout)
        if layout == ("input_ids",):
            given: Any = Reading(Row(row.place, {n: row.fields[n] for n in _TOKEN_FIELDS if n in row.fields}), layout)
            tokens = given.read()
            kept = np.concatenate(tokens.documents)
            return [self._document(name, row, tokens.ids[kept], tokens.labels[kept])]
        self._need_tokenizer(row.place)
        if layout == ("text",):
            return [self._plain(name, row, PlainText("", row.string("text")))]
        if layout != ("messages",) and not isinstance(row.fields["prompt"], list):
            return [self._plain(name, row, PlainText(row.string("prompt"), row.string("completion")))]
        try:
            return [self._read_chat(name, row, layout)]
        except Exception as error:  # a template is a program, and may raise anything
            row.reject(f"it is no row of the run that is resumed: {error}")

    def _read_chat(self, name: str, row: Row, layout: tuple[str, ...]) -> Text:
        *prompt, replies = (list(map(_read_message, row.structure(column))) for column in layout)
        context = prompt[0] if prompt else []
        messages, tools = context + replies, _without_nulls(row.structure("tools"))
        template = Template(self._tokenizer, self._now, {}, has_tools=bool(tools))

        def render(chat: list[Message], *, as_prompt: bool = False) -> str:
            return template.render(Chat([Turn(message, "", False) for message in chat], tools), as_prompt=as_prompt)

        text, spans = render(messages) if messages else "", []
        for index, message in list(enumerate(messages))[len(context) :]:
            has_words = message["content"].strip() or message.get("tool_calls")
            if message["role"] != "assistant" or message.get("weight") == 0 or not has_words:
                continue
            before = messages[:index]
            other = render([*before, {"role": "assistant", "content": _PLACEHOLDER}, *messages[index + 1 :]])
            start = _shared_length(text, other)
            end = len(text) - _shared_length(text[start:][::-1], other[start:][::-1])
            if before and text.startswith(header := render(before, as_prompt=True)) and header != render(before):
                start = min(start, len(header))
            spans.append(Span(start, end))
        return Text(name, row, text, spans, is_chat=True)

    def _spans(self, item: Text, encoding: Any) -> list[Span]:
        """A reply goes through the special token that follows it."""
        if not item.is_chat:
            return item.labelled
        ids, offsets, added = encoding.ids, encoding.offsets, self._tokenizer.added_tokens_decoder
        starts, spans = np.array(offsets, np.int64).reshape(-1, 2)[:, 0], []
        for span in item.labelled:
            last = int(np.searchsorted(starts, span.end))
            following = next((i for i in range(last, len(ids)) if item.text[slice(*offsets[i])].strip()), None)
            is_closed = offsets[last - 1][1] <= span.end and following is not None and ids[following] in added
            spans.append(Span(span.start, offsets[following][1], ids[following]) if is_closed else span)
        return spans
