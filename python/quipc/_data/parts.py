"""Follows the parts of a chat through a template.

A copy of the chat gets a mark before and after each part. Its structure stays as it is, so a strict template takes it,
and one rendering tells where every part went and which were dropped.
"""

import dataclasses
import re
from typing import Any

from quipc._data.fields import REASONING_FIELDS
from quipc._data.messages import Chat, Message, function_of

CONTENT, REASONING, CALL, ARGUMENTS, TOOL, DOCUMENT = "content", "reasoning", "call", "arguments", "tool", "document"
THINK_START, THINK_END = "<think>", "</think>"
# Stands for an image in a message's text, until that is cut into typed parts.
IMAGE = "\0image\0"

# Where the templates of OLMo and Phi look for tools and calls. Each is a kind of part too.
_TOOL_FIELDS = ("tools", "functions", "function_calls")
# No escaping changes a mark. Its first character sorts low, which keeps the order of sorted keys.
_MARK = re.compile(r"!qpc7z(\d+)([be])")
# Templates look for tags and commands, such as /no_think, at the edges of a text.
_CONTROLS_BEFORE = re.compile(r"(?:\s|<[^<>]{1,40}>|/\w+)*")
_CONTROLS_AFTER = re.compile(r"(?:\s|>[^<>]{1,40}<|\w+/)*")
_SPACE = re.compile(r"\s*")
_EDGE_CHARACTERS = 200


@dataclasses.dataclass(frozen=True)
class Part:
    # The turn's index, or the tool's or the document's.
    index: int
    kind: str
    text: str
    # What it has of "b" before it and "e" after it. A part without a mark is looked for by its text.
    edges: str

    @property
    def turn(self) -> int:
        return -1 if self.kind in (TOOL, DOCUMENT) else self.index


@dataclasses.dataclass(frozen=True)
class Mark:
    part: int
    edge: str
    turn: int
    position: int


def split_reasoning(content: str) -> tuple[str, str, str] | None:
    """What comes before the reasoning, the reasoning, and the rest. The first and the last have the tags."""
    if (end := content.find(THINK_END)) < 0:
        return None
    start = content.find(THINK_START, 0, end)
    start = 0 if start < 0 else start + len(THINK_START)
    return content[:start], content[start:end], content[end:]


class MarkedChat:
    """With `sparingly`, no mark goes where a template may look: into keys, empty texts, or outside of tags."""

    def __init__(self, chat: Chat, *, sparingly: bool = False) -> None:
        self.parts: list[Part] = []
        self._sparingly = sparingly
        messages = [self._message(index, message) for index, message in enumerate(chat.messages)]
        self.chat = dataclasses.replace(
            chat.with_messages(messages),
            tools=[self._tool(index, tool) for index, tool in enumerate(chat.tools)],
            documents=[self._values(index, DOCUMENT, document) for index, document in enumerate(chat.documents)],
        )

    def _add(self, index: int, kind: str, text: str, edges: str) -> str:
        self.parts.append(Part(index, kind, text, edges))
        before, after = (f"!qpc7z{len(self.parts) - 1}{edge}" * (edge in edges) for edge in "be")
        return f"{before}{text}{after}"

    def _text(self, index: int, kind: str, text: str, *, has_controls: bool = False) -> str:
        """Templates trim, so the marks go inside of the outer spaces."""
        before, after = (_CONTROLS_BEFORE, _CONTROLS_AFTER) if has_controls else (_SPACE, _SPACE)
        start, end = len(text) - len(text.lstrip()), len(text.rstrip())
        start += _length_of(before, text[start : start + _EDGE_CHARACTERS])
        end -= _length_of(after, text[max(0, end - _EDGE_CHARACTERS) : end][::-1])
        return f"{text[:start]}{self._add(index, kind, text[start:end], 'be')}{text[end:]}" if start < end else text

    def _values(self, index: int, kind: str, value: Any) -> Any:
        if isinstance(value, dict):
            if kind != ARGUMENTS:
                return {key: self._values(index, kind, item) for key, item in value.items()}
            edges = "" if self._sparingly else "e"
            return {self._add(index, kind, key, edges): self._values(index, kind, item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._values(index, kind, item) for item in value]
        return self._text(index, kind, value) if isinstance(value, str) else value

    def _content(self, index: int, role: str, content: str) -> str:
        if role != "assistant":
            if not content.strip() and role != "system" and not self._sparingly:
                return content + self._add(index, CONTENT, "", "e")
            return self._text(index, CONTENT, content, has_controls=self._sparingly)
        if not (pieces := split_reasoning(content)):
            return self._text(index, CONTENT, content)
        before, reasoning, rest = pieces
        opening = THINK_START * bool(before)
        return (
            f"{self._text(index, CONTENT, before.removesuffix(opening))}{opening}"
            f"{self._text(index, REASONING, reasoning)}"
            f"{THINK_END}{self._text(index, CONTENT, rest.removeprefix(THINK_END))}"
        )

    def _typed_part(self, index: int, role: str, part: dict[str, str]) -> dict[str, str]:
        if "text" in part:
            return part | {"text": self._content(index, role, part["text"])}
        return part | {"thinking": self._text(index, REASONING, part["thinking"])} if "thinking" in part else part

    def _message(self, index: int, message: Message) -> Message:
        marked, role, content = dict(message), message["role"], message.get("content")
        for name in REASONING_FIELDS:
            if name in message:
                marked[name] = self._text(index, REASONING, message[name])
        if isinstance(content, str):
            marked["content"] = self._content(index, role, content)
        elif isinstance(content, TypedParts):
            marked["content"] = [self._typed_part(index, role, part) for part in content]
        elif content is not None:
            marked["content"] = self._values(index, CONTENT, content)
        for name in filter(message.get, _TOOL_FIELDS):
            marked[name] = self._values(index, name, message[name])
        if "tool_calls" in message:
            marked["tool_calls"] = [self._call(index, call) for call in message["tool_calls"]]
        return marked

    def _call(self, index: int, call: dict[str, Any]) -> dict[str, Any]:
        function = dict(function_of(call))
        function["name"] = self._add(index, CALL, function["name"], "e" if self._sparingly else "be")
        if self._sparingly and isinstance(function["arguments"], str):
            self._add(index, ARGUMENTS, function["arguments"].strip(), "")
        else:
            function["arguments"] = self._values(index, ARGUMENTS, function["arguments"])
        return function if function_of(call) is call else call | {"function": function}

    def _tool(self, index: int, tool: dict[str, Any]) -> dict[str, Any]:
        """Templates look tools up by their names, and take those apart."""
        function = dict(function_of(tool))
        self._add(index, TOOL, re.split(r"[.:]", function["name"])[-1], "")
        if isinstance(function.get("description"), str):
            function["description"] = self._text(index, TOOL, function["description"])
        return function if function_of(tool) is tool else tool | {"function": function}


class TypedParts(list[dict[str, str]]):
    """Content as the templates of multimodal models take it. Any other list is a tool's result."""


def _length_of(pattern: re.Pattern[str], text: str) -> int:
    match = pattern.match(text)
    return match.end() if match else 0


class Rendering:
    """What a template made of a marked chat. `text` is without the marks."""

    def __init__(self, parts: list[Part], marked_text: str) -> None:
        self._parts = parts
        pieces = _MARK.split(marked_text)
        self.text = "".join(pieces[::3])
        # A template may repeat a part, such as a call's name above its result. The first is the part itself.
        self._marks: dict[tuple[int, str], Mark] = {}
        position = 0
        for before, number, edge in zip(pieces[::3], map(int, pieces[1::3]), pieces[2::3], strict=False):
            position += len(before)
            if number < len(parts):
                self._marks.setdefault((number, edge), Mark(number, edge, parts[number].turn, position))
        self.marks = list(self._marks.values())

    def text_after(self, mark: Mark) -> str | None:
        """Up to the next mark. `mark` may be of another rendering of the same parts."""
        if not (own := self._marks.get((mark.part, mark.edge))):
            return None
        following = self.marks[self.marks.index(own) + 1 :]
        return self.text[own.position : following[0].position if following else None]

    def _is_whole(self, number: int, part: Part) -> bool:
        marks = [self._marks.get((number, edge)) for edge in part.edges]
        positions = [mark.position for mark in marks if mark]
        if len(positions) < len(marks):
            return False
        # Escaping makes a text longer, and cutting out its middle makes it shorter.
        if len(positions) < 2 or positions[1] - positions[0] >= len(part.text):
            return True
        return len("".join(self.text[positions[0] : positions[1]].split())) >= len("".join(part.text.split()))

    def dropped(self) -> list[Part]:
        unmarked = {part.text for part in self._parts if not part.edges}
        absent = {text for text in unmarked if text.isascii() and text not in self.text}
        return [
            part
            for number, part in enumerate(self._parts)
            if not self._is_whole(number, part) or (not part.edges and part.text in absent)
        ]
