"""Renders a chat, refuses it if the template drops a part, and finds what the model must say in the text."""

import bisect
import contextlib
import dataclasses
import datetime
import functools
import json
from collections.abc import Collection
from typing import Any

from quipc._data import parts
from quipc._data.fields import REASONING_FIELDS, Row
from quipc._data.messages import RARE_ROLES, Chat, Message, function_of
from quipc._data.parts import MarkedChat, Part, Rendering
from quipc._data.replies import ReplyFinder, Span
from quipc._data.template import Template, TemplateRefusal

EARLIER_REASONING = "earlier turns' reasoning left out by the chat template"
UNLISTED_TOOLS = "lists of tools left out by the chat template, which writes only their calls"

_TEMPLATES_KEPT = 64
_NO_VARIABLES = {"messages", "tools", "documents", "add_generation_prompt", "chat_template"}
_THINKING_SWITCHES = ("enable_thinking", "thinking")
_ADVICE = "Use a template that writes it (--chat-template), or take it out of the data"


@dataclasses.dataclass(frozen=True)
class _Outcome:
    text: str
    marked: MarkedChat
    rendering: Rendering
    # The parts that the template drops by design, and the others.
    excused: list[Part]
    lost: list[Part]


def _describe_turn(chat: Chat, index: int) -> str:
    turn = chat.turns[index]
    role, content = turn.message["role"], turn.message.get("content")
    if role != "assistant":
        return f"{turn.origin}, {'a tool result' if RARE_ROLES.get(role, role) == 'tool' else f'a {role} message'}"
    calls = len(turn.message.get("tool_calls", ()))
    if calls:
        return (
            f"{turn.origin}, with {'a tool call' if calls == 1 else f'{calls} tool calls'}{' and text' * bool(content)}"
        )
    return f"{turn.origin}, an assistant message"


def _describe_part(chat: Chat, part: Part) -> str:
    if part.kind == parts.TOOL:
        return f"the tool {function_of(chat.tools[part.index])['name']} in tools"
    if part.kind == parts.DOCUMENT:
        return f"document {part.index + 1} in documents"
    turn = chat.turns[part.index]
    if part.kind == parts.CONTENT and turn.message["role"] != "assistant":
        return _describe_turn(chat, part.index)
    beside = " beside the tool call" * ("tool_calls" in turn.message)
    names = {
        parts.CONTENT: f"the content{beside}",
        parts.REASONING: "the reasoning",
        parts.CALL: f"the tool call {part.text:.40}",
        parts.ARGUMENTS: f"the tool call's arguments ({part.text:.40})",
    }
    return f"{names.get(part.kind, part.kind)} in {turn.origin}"


def _with_usual_roles(chat: Chat) -> Chat:
    return chat.with_messages([m | {"role": RARE_ROLES.get(m["role"], m["role"])} for m in chat.messages])


def _find_refused(template: Template, chat: Chat) -> int | None:
    """The turn from which on the template refuses the chat, or None if it is for the tools."""
    roles = [message["role"] for message in chat.messages]

    def is_refused(count: int) -> bool:
        return template.follow(dataclasses.replace(chat, turns=chat.turns[:count]), []) is None

    # Some templates take no chat without a question.
    least = roles.index("user") + 1 if "user" in roles else 1
    count = least + bisect.bisect_left(range(least, len(roles)), True, key=is_refused)
    if count > least:
        return count - 1
    if chat.tools and template.follow(Chat(chat.turns[:least]), []):
        return None
    is_question_taken = least > 1 and template.follow(Chat(chat.turns[least - 1 : least]), [])
    return least - 2 if is_question_taken else least - 1


def _follow(template: Template, chat: Chat, row: Row) -> _Outcome:
    text = template.render(chat)
    last = max((i for i, message in enumerate(chat.messages) if message["role"] in ("user", "assistant")), default=0)
    outcomes = []
    for sparingly in (False, True):
        marked = MarkedChat(chat, sparingly=sparingly)
        if not (rendering := template.follow(marked.chat, marked.parts)):
            continue
        excused: list[Part] = []
        lost: list[Part] = []
        has_no_list = all(marked.parts[mark.part].kind != parts.TOOL for mark in rendering.marks)
        for part in rendering.dropped():
            is_earlier = part.kind == parts.REASONING and part.index < last
            is_unlisted = part.kind == parts.TOOL and has_no_list and template.writes_calls
            (excused if is_earlier or is_unlisted else lost).append(part)
        outcomes.append(_Outcome(text, marked, rendering, excused, lost))
        if rendering.text == text and not lost:
            return outcomes[-1]
    losing = [outcome for outcome in outcomes if outcome.lost]
    if not losing:
        row.reject("the chat template writes other text around messages when they change, so the replies are not found")
    return losing[0]


class ChatReader:
    """`stops` are the tokens at which the model's generation ends."""

    def __init__(self, tokenizer: Any, stops: Collection[int], now: datetime.datetime) -> None:
        @functools.lru_cache(_TEMPLATES_KEPT)
        def prepare(variables: str, has_tools: bool) -> tuple[Template, ReplyFinder]:
            template = Template(tokenizer, now, json.loads(variables), has_tools=has_tools)
            return template, ReplyFinder(template, tokenizer, stops)

        self._prepare = prepare
        self._has_template = bool(tokenizer.chat_template)

    def read(self, row: Row, chat: Chat, variables: dict[str, Any]) -> tuple[str, list[Span]]:
        if not self._has_template:
            row.reject("it holds a chat, but the tokenizer has no chat template. Pass one with --chat-template")
        if not chat.turns:
            return "", []
        for name in variables.keys() & _NO_VARIABLES:
            row.reject(f"chat_template_kwargs may set the template's variables, but not {name}")
        template, finder = self._choose_template(chat, variables)
        chat = template.adapt(chat, row)
        outcome = _render(template, chat, row)
        reasoning_turns = {part.index for part in outcome.excused if part.kind == parts.REASONING}
        row.notes[EARLIER_REASONING] += len(reasoning_turns)
        row.notes[UNLISTED_TOOLS] += any(part.kind == parts.TOOL for part in outcome.excused)
        return outcome.text, finder.find(outcome.marked, outcome.rendering, row)

    def _choose_template(self, chat: Chat, variables: dict[str, Any]) -> tuple[Template, ReplyFinder]:
        """Some write reasoning only when they are told that the model thinks."""

        def prepare(switch: dict[str, bool]) -> tuple[Template, ReplyFinder]:
            return self._prepare(json.dumps(switch | variables, default=str), bool(chat.tools))

        plain = prepare({})
        if not any(map(_has_reasoning, chat.messages)) or plain[0].writes_reasoning:
            return plain
        others = (prepare({name: True}) for name in _THINKING_SWITCHES)
        return next((other for other in others if other[0].writes_reasoning), plain)


def _has_reasoning(message: Message) -> bool:
    has_tags = parts.THINK_END in (message.get("content") or "")
    return message["role"] == "assistant" and (has_tags or any(map(message.get, REASONING_FIELDS)))


def _render(template: Template, chat: Chat, row: Row) -> _Outcome:
    if any(message["role"] in RARE_ROLES for message in chat.messages):
        with contextlib.suppress(TemplateRefusal):
            if not (outcome := _follow(template, chat, row)).lost:
                return outcome
    usual = _with_usual_roles(chat)
    try:
        outcome = _follow(template, usual, row)
    except TemplateRefusal as refusal:
        index = _find_refused(template, usual)
        # It may trip over a part that it has left out earlier.
        with contextlib.suppress(TemplateRefusal):
            earlier = _follow(template, dataclasses.replace(usual, turns=usual.turns[: index or 0]), row)
            _refuse_loss(row, chat, [part for part in earlier.lost if part.turn >= 0])
        refused = "its tools" if index is None else _describe_turn(chat, index)
        row.reject(f"the chat template refuses {refused}: {refusal}")
    _refuse_loss(row, chat, outcome.lost)
    return outcome


def _refuse_loss(row: Row, chat: Chat, lost: list[Part]) -> None:
    """Each kind of part is named once. A call that is gone says all about its arguments."""
    kinds: dict[tuple[str, str], Part] = {}
    for part in lost:
        role = chat.turns[part.index].message["role"] if part.turn >= 0 else ""
        kinds.setdefault((parts.CALL if part.kind == parts.ARGUMENTS else part.kind, role), part)
    if named := ", and ".join(_describe_part(chat, part) for part in kinds.values()):
        row.reject(f"the chat template leaves out {named}. {_ADVICE}")
