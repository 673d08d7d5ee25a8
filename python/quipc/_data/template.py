"""Runs a chat template, and hands it each part of a chat in the form that it takes.

Templates differ in where they look for reasoning, calls and text. Small probes find that out once.
"""

import dataclasses
import datetime
import functools
import itertools
import json
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from quipc._data.fields import REASONING_FIELDS, Row
from quipc._data.messages import Chat, Message, Turn, function_of, say, wrapped
from quipc._data.parts import (
    IMAGE,
    THINK_END,
    THINK_START,
    TOOL,
    MarkedChat,
    Part,
    Rendering,
    TypedParts,
    split_reasoning,
)
from quipc._errors import explained
from quipc._support import private

_Form = TypeVar("_Form")

# Where reasoning may stand, besides a field of the message.
_INLINE, _TYPED = "between tags", "in a typed part"
_ABSENT = ...

_QUESTION, _ANSWER, _THOUGHT = "Probe question", "Probe answer", "Probe thought"
_ARGUMENTS, _CALL_ID = {"probe_key": "probe value"}, "abc123xyz"
_PARAMETERS = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "Probe key"}}}
_TOOL = {"name": "probe", "description": "Probe tool", "parameters": _PARAMETERS}
_CALL = wrapped({"id": _CALL_ID, "name": "probe", "arguments": _ARGUMENTS})
USER, REPLY = say("user", _QUESTION), say("assistant", _ANSWER)


class TemplateRefusal(Exception):
    pass


class _CallForm(NamedTuple):
    is_wrapped: bool
    has_text_arguments: bool
    # The content of a message that has nothing but calls.
    no_content: Any


def _first(given: _Form, others: Iterable[_Form], works: Callable[[_Form], bool]) -> _Form:
    """Where none works the chat stays as it is, and the part that it loses is reported."""
    return next(filter(works, [given, *others]), given)


def _unwrapped(item: dict[str, Any]) -> dict[str, Any]:
    return ({"id": item["id"]} if "id" in item else {}) | function_of(item)


def _call_in(form: _CallForm, call: dict[str, Any], row: Row) -> dict[str, Any]:
    function = dict(function_of(call))
    if form.has_text_arguments and not isinstance(function["arguments"], str):
        function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    elif not form.has_text_arguments and isinstance(text := function["arguments"], str):
        function["arguments"] = row.parse(text)
        if not isinstance(function["arguments"], dict):
            row.reject(f"the arguments of the tool call {function['name']} are no JSON object: {text!r:.40}")
    call = function if function_of(call) is call else call | {"function": function}
    return wrapped(call) if form.is_wrapped else _unwrapped(call)


def _with_content(message: Message, content: Any) -> Message:
    return {key: item for key, item in (message | {"content": content}).items() if item is not _ABSENT}


def _with_reasoning(message: Message, reasoning: str, place: str) -> Message:
    content = message.get("content") or ""
    if place == _INLINE:
        return message | {"content": f"{THINK_START}\n{reasoning}\n{THINK_END}\n\n{content}"}
    if place == _TYPED:
        parts = [{"type": "thinking", "thinking": reasoning}, *[{"type": "text", "text": content}] * bool(content)]
        return message | {"content": TypedParts(parts)}
    return message | {place: reasoning}


def _as_typed(message: Message) -> Message:
    content = message.get("content")
    if not isinstance(content, str):
        return message
    first, *others = ([{"type": "text", "text": text}] * (bool(text) or not content) for text in content.split(IMAGE))
    return message | {"content": TypedParts(first + [part for text in others for part in ({"type": "image"}, *text)])}


class Template:
    """`variables` are a row's `chat_template_kwargs`. A tokenizer may have another template for chats with tools."""

    def __init__(self, tokenizer: Any, now: datetime.datetime, variables: dict[str, Any], *, has_tools: bool) -> None:
        with explained("choose a chat template"):
            self._source: str = tokenizer.get_chat_template(tools=[_TOOL] if has_tools else None)
        self._variables = {**tokenizer.special_tokens_map, "strftime_now": lambda form: now.strftime(form), **variables}
        self._has_tools = has_tools
        self._call_form = functools.cache(self._find_call_form)
        self._reasoning_place = functools.cache(self._find_reasoning_place)
        self._wraps_tools = functools.cache(self._find_whether_it_wraps_tools)

    def render(self, chat: Chat, *, as_prompt: bool = False) -> str:
        """`apply_chat_template` would take out null content and the run's date in some releases of transformers."""
        try:
            template = private.compile_chat_template(self._source)
            given = {"messages": chat.messages, "tools": chat.tools or None, "documents": chat.documents or None}
            return str(template.render(self._variables | given, add_generation_prompt=as_prompt))
        except Exception as error:  # a template is a program, and may raise anything
            raise TemplateRefusal(error) from error

    def follow(self, chat: Chat, parts: list[Part], *, as_prompt: bool = False) -> Rendering | None:
        """Of a chat that is marked, or None if the template refuses it."""
        try:
            return Rendering(parts, self.render(chat, as_prompt=as_prompt))
        except TemplateRefusal:
            return None

    def _probe(self, *messages: Message) -> Rendering | None:
        """None unless the template keeps all of these messages."""
        tools = [wrapped(_TOOL) if self._wraps_tools(True) else _TOOL] if self._has_tools else []
        turns = [Turn(_as_typed(m) if self._needs_typed_parts else m, "", False) for m in (USER.message, *messages)]
        marked = MarkedChat(Chat(turns, tools))
        rendering = self.follow(marked.chat, marked.parts)
        return rendering if rendering and all(part.kind == TOOL for part in rendering.dropped()) else None

    def _keeps(self, chat: Chat) -> bool:
        marked = MarkedChat(chat)
        rendering = self.follow(marked.chat, marked.parts)
        return bool(rendering and not rendering.dropped())

    @functools.cached_property
    def _needs_typed_parts(self) -> bool:
        plain = Chat([USER, REPLY])
        return not self._keeps(plain) and self._keeps(plain.with_messages(list(map(_as_typed, plain.messages))))

    def _find_whether_it_wraps_tools(self, given: bool) -> bool:
        user = Turn(_as_typed(USER.message), "", False) if self._needs_typed_parts else USER
        return _first(given, [not given], lambda wraps: self._keeps(Chat([user], [wrapped(_TOOL) if wraps else _TOOL])))

    def _probe_reply(self, *messages: Message) -> str | None:
        rendering = self._probe(*messages)
        return rendering.text.partition(_QUESTION)[2] if rendering else None

    def _calling(self, form: _CallForm, count: int = 1) -> Message:
        calls = [_call_in(form, _CALL, Row("", {}))] * count
        return _with_content({"role": "assistant", "tool_calls": calls}, form.no_content)

    def _takes_calls_in(self, form: _CallForm) -> bool:
        """And neither quotes them twice nor writes them, or the missing content, as Python or JSON would."""
        text = self._probe_reply(self._calling(form))
        if text is None or "None" in text or "null" in text or "{'probe_key'" in text:
            return False
        if not form.has_text_arguments:
            return True
        parsed = form._replace(has_text_arguments=False)
        if self._takes_calls_in(parsed):
            return text == self._probe_reply(self._calling(parsed))
        return json.dumps(_ARGUMENTS) in text

    def _find_call_form(self, given: _CallForm) -> _CallForm:
        forms = itertools.starmap(_CallForm, itertools.product((True, False), (False, True), ("", None, _ABSENT)))
        nearest = sorted(forms, key=lambda form: sum(ours != theirs for ours, theirs in zip(form, given, strict=True)))
        # A template that knows no calls should be refused for leaving them out, and not for a lack of content.
        is_taken = self.follow(Chat([USER, Turn(self._calling(given), "", False)]), [])
        return next(filter(self._takes_calls_in, nearest), given if is_taken else given._replace(no_content=""))

    @property
    def _usual_call_form(self) -> _CallForm:
        return self._call_form(_CallForm(is_wrapped=True, has_text_arguments=False, no_content=""))

    @functools.cached_property
    def writes_calls(self) -> bool:
        return self._takes_calls_in(self._usual_call_form)

    @functools.cached_property
    def _takes_structured_results(self) -> bool:
        text = self._probe_reply(self._calling(self._usual_call_form), result_of(_CALL, {"probe_field": _ANSWER}))
        return text is not None and "probe_field" in text and "{'probe_field'" not in text

    def _takes_reasoning(self, place: str, *, with_call: bool = False) -> bool:
        """A template may put a block of its own before one that the content has, or write a typed part as JSON."""
        reply = self._calling(self._usual_call_form) if with_call else REPLY.message
        text = self._probe_reply(_with_reasoning(reply, _THOUGHT, place))
        if text is None or re.search(r"""["']thinking["']""", text):
            return False
        return text.count(THINK_END) <= 1 and text.count(THINK_START) <= 1

    def _find_reasoning_place(self, given: str, with_call: bool) -> str:
        places = [*REASONING_FIELDS, _TYPED, *[_INLINE] * (THINK_START in self._source)]
        return _first(given, places, functools.partial(self._takes_reasoning, with_call=with_call))

    @functools.cached_property
    def writes_reasoning(self) -> bool:
        return self._takes_reasoning(self._reasoning_place(REASONING_FIELDS[0], False))

    def _move_reasoning(self, message: Message) -> Message:
        names, with_call = [name for name in REASONING_FIELDS if message.get(name)], "tool_calls" in message
        if len({message[name] for name in names}) == 1:
            rest = {key: item for key, item in message.items() if key not in names}
            return _with_reasoning(rest, message[names[0]], self._reasoning_place(names[0], with_call))
        inline = split_reasoning(message.get("content") or "")
        if names or not inline or inline[0].strip() not in ("", THINK_START):
            return message
        place = self._reasoning_place(_INLINE, with_call)
        rest = message | {"content": inline[2].removeprefix(THINK_END).lstrip("\n")}
        return message if place == _INLINE else _with_reasoning(rest, inline[1].strip("\n"), place)

    def _adapt_calls(self, message: Message, row: Row) -> Message:
        content = message.get("content", _ABSENT)
        is_empty, calls = content in ("", None, _ABSENT), []
        for call in message["tool_calls"]:
            is_wrapped, is_text = function_of(call) is not call, isinstance(function_of(call)["arguments"], str)
            form = self._call_form(_CallForm(is_wrapped, is_text, content if is_empty else ""))
            calls.append(_call_in(form, call, row))
        return _with_content(message | {"tool_calls": calls}, form.no_content if is_empty else content)

    def adapt_message(self, message: Message, row: Row) -> Message:
        if message["role"] == "assistant":
            message = self._move_reasoning(message)
            message = self._adapt_calls(message, row) if "tool_calls" in message else message
        elif not isinstance(message["content"], str) and not self._takes_structured_results:
            message = message | {"content": json.dumps(message["content"], ensure_ascii=False)}
        has_image = isinstance(message.get("content"), str) and IMAGE in message["content"]
        return _as_typed(message) if has_image or self._needs_typed_parts else message

    def adapt(self, chat: Chat, row: Row) -> Chat:
        messages = [self.adapt_message(turn.message, Row(f"{row.place}, {turn.origin}", {})) for turn in chat.turns]
        tools = [
            wrapped(tool) if self._wraps_tools(function_of(tool) is not tool) else function_of(tool)
            for tool in chat.tools
        ]
        return dataclasses.replace(chat.with_messages(messages), tools=tools)

    @functools.cached_property
    def insides_of_replies(self) -> Sequence[str]:
        """What it writes between the parts of one reply. No token in there can be where the model stops."""
        form = self._usual_call_form
        replies = [
            _with_reasoning(REPLY.message, _THOUGHT, self._reasoning_place(REASONING_FIELDS[0], False)),
            _with_reasoning(REPLY.message, _THOUGHT, _INLINE),
            *(self._calling(form, count) for count in (1, 2)),
            self._calling(form) | {"content": _ANSWER},
        ]
        insides = []
        for rendering in filter(None, map(self._probe, replies)):
            positions = [mark.position for mark in rendering.marks if mark.turn == 1]
            insides.append(rendering.text[positions[0] : positions[-1]])
        return insides


def result_of(call: dict[str, Any], content: Any) -> Message:
    identity = {"tool_call_id": call["id"]} if "id" in call else {}
    return {"role": "tool", "name": function_of(call)["name"], **identity, "content": content}
