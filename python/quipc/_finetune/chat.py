"""Renders conversations with the tokenizer's chat template, and finds the assistant's turns in the text."""

import os.path
from typing import Any

from quipc._finetune.rows import Row, make_row

Message = dict[str, Any]
# Where a text's labels begin and end, in characters.
Span = tuple[int, int]

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
# A character for private use, so no real reply begins or ends like it.
_PLACEHOLDER = "\U0010fffd"


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object every key that any has, and templates test which are there."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _shared_length(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071  # characters are what is meant


def _read_message(place: str, value: Any) -> Message:
    if not isinstance(value, dict):
        Row(place, {}).reject(f"it must be an object with role and content, not {value!r:.40}")
    row = make_row(place, _without_nulls(value).items())
    role, content = row.fields.get("role"), row.fields.get("content", "" if "tool_calls" in row.fields else None)
    if role is None or content is None:
        row.reject(f"it needs role and content, but it has {', '.join(row.fields) or 'nothing'}")
    if (role := str(role).strip().lower()) not in _ROLES:
        row.reject(f"its role must be one of {', '.join(_ROLES)}, not {role!r}")
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        row.reject(f"its content must be text, not {content!r:.40}")
    return {**row.fields, "role": role, "content": content}


def read_messages(row: Row, name: str) -> list[Message]:
    values = row.fields[name]
    if not isinstance(values, list):
        row.reject(f"{name} must be a list of messages, not {values!r:.40}")
    return [_read_message(f"{row.place}, message {number}", value) for number, value in enumerate(values, 1)]


class Conversation:
    def __init__(self, tokenizer: Any, row: Row, messages: list[Message]) -> None:
        if not tokenizer.chat_template:
            row.reject("it holds messages, but the tokenizer has no chat template. Pass one with --chat-template")
        self._tokenizer = tokenizer
        self._row = row
        self._messages = messages
        self._tools = _without_nulls(row.fields.get("tools")) or None
        self.text = self._render(messages) if messages else ""

    def _render(self, messages: list[Message], *, as_prompt: bool = False) -> str:
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    messages, tools=self._tools, add_generation_prompt=as_prompt, tokenize=False
                )
            )
        except Exception as error:  # a template is a program, and may raise anything
            self._row.reject(f"the chat template refuses it: {error}")

    def replies(self, first: int = 0) -> list[Span]:
        """The assistant's turns from message `first` on, less the token that ends each."""
        return [
            self._find(index)
            for index, message in enumerate(self._messages)
            if index >= first and message["role"] == "assistant" and message.get("weight") != 0
            if message["content"].strip() or message.get("tool_calls")
        ]

    def _find(self, index: int) -> Span:
        """A reply is what changes when it is replaced. Rendering turn by turn fails where later turns alter earlier."""
        before, after = self._messages[:index], self._messages[index + 1 :]
        other = self._render([*before, {"role": "assistant", "content": _PLACEHOLDER}, *after])
        if _PLACEHOLDER not in other:
            self._row.reject(f"the chat template leaves out message {index + 1}, so it cannot be trained on")
        start = _shared_length(self.text, other)
        end = len(self.text) - _shared_length(self.text[start:][::-1], other[start:][::-1])
        # The model must also write whatever the template puts between its prompt and the content.
        if before and self.text.startswith(prompt := self._render(before, as_prompt=True)):
            start = min(start, len(prompt)) if prompt != self._render(before) else start
        return start, end
