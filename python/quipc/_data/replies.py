"""Finds where the model takes over in a rendered chat, and where it must stop.

Both lie in the gaps between the parts. A gap is compared with what the template writes in the same place of a few
messages around it, so the work is linear in the turns.
"""

import dataclasses
import functools
import itertools
import os.path
import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeVar

from quipc._data.fields import Row
from quipc._data.messages import RARE_ROLES, Message, Turn
from quipc._data.parts import Mark, MarkedChat, Rendering
from quipc._data.template import REPLY, USER, Template, result_of

_Value = TypeVar("_Value")

_GAPS_KEPT = 4096
_OPEN_TAG = re.compile(r"[<\[][^<>\[\]]{0,40}\Z")


@dataclasses.dataclass(frozen=True)
class Span:
    """Characters that have labels."""

    start: int
    end: int
    # The token with which the model ends its turn here.
    stop: int | None = None
    # If the text does not have it, it is the label of whatever follows.
    is_stop_written: bool = True


class _Special(NamedTuple):
    token: int
    start: int
    end: int


class _Ending(NamedTuple):
    length: int
    stop: int | None
    is_stop_written: bool


def _shared_length(gap: str, expected: str) -> int:
    """It does not end within a tag, as <think> and <tool_call> begin alike."""
    shared = os.path.commonprefix([gap, expected])  # noqa: RUF071  # characters are what is meant
    tag = _OPEN_TAG.search(shared) if shared != expected else None
    return tag.start() if tag else len(shared)


class _Excerpts:
    """Renders the few messages that decide what follows a turn."""

    def __init__(self, template: Template, marked: MarkedChat, row: Row) -> None:
        self._template = template
        self._marked = marked
        self._row = row
        self.turns = marked.chat.turns
        self.roles = [RARE_ROLES.get(turn.message["role"], turn.message["role"]) for turn in self.turns]
        self._instructions = len(list(itertools.takewhile("system".__eq__, self.roles)))
        self._questions, self._exchanges = self._latest("user"), self._latest("user", "assistant")

    def _latest(self, *roles: str) -> list[int]:
        """For each turn, the last one up to it that has one of these roles."""
        return list(itertools.accumulate((i if role in roles else -1 for i, role in enumerate(self.roles)), max))

    def _choices(self, first: int, end: int) -> list[list[Turn]]:
        """The instructions, the question and the call with its results keep the order that strict templates ask for."""
        start = max(self._exchanges[first], self._instructions) if first >= 0 else 0
        if start <= self._instructions:
            return [self.turns[:end]]
        question = [self.turns[index] for index in [self._questions[first]] if 0 <= index < start]
        return [[*self.turns[: self._instructions], *question, *self.turns[start:end]], self.turns[:end]]

    def text_after(self, mark: Mark | None, end: int, *more: Message, as_prompt: bool = False) -> str | None:
        """In the chat that ends before the turn `end`, or goes on there with `more`."""
        added = [Turn(self._template.adapt_message(message, self._row), "", False) for message in more]
        for turns in self._choices(mark.turn if mark else -1, end):
            chat = dataclasses.replace(self._marked.chat, turns=turns + added)
            if rendering := self._template.follow(chat, self._marked.parts, as_prompt=as_prompt):
                return rendering.text_after(mark) if mark else rendering.text
        return None


class ReplyFinder:
    def __init__(self, template: Template, tokenizer: Any, stops: Collection[int]) -> None:
        self._template = template
        self._tokenizer = tokenizer
        self._stops = stops
        self._added = {token for token, added in tokenizer.added_tokens_decoder.items() if added.content.strip()}
        self._known: dict[Any, Any] = {}

    def _once(self, key: Any, find: Callable[[], _Value]) -> _Value:
        if len(self._known) > _GAPS_KEPT:
            self._known.clear()
        if key not in self._known:
            self._known[key] = find()
        value: _Value = self._known[key]
        return value

    def find(self, marked: MarkedChat, rendering: Rendering, row: Row) -> list[Span]:
        """A reply has several spans where the template puts a tool's result inside of it."""
        excerpts, text = _Excerpts(self._template, marked, row), rendering.text
        runs = [list(run) for _, run in itertools.groupby(rendering.marks, lambda mark: mark.turn)]
        spans = []
        for number, run in enumerate(runs):
            first, last = run[0], run[-1]
            if first.turn < 0 or not excerpts.turns[first.turn].is_labelled:
                continue
            before = runs[number - 1][-1] if number else None
            after = runs[number + 1][0] if number + 1 < len(runs) else None
            start = before.position if before else 0
            start += self._header_length(excerpts, text[start : first.position], before, first.turn)
            gap = text[last.position : after.position if after else None]
            length, stop, is_written = self._ending(excerpts, gap, last, is_last=after is None)
            if not is_written and after and after.turn >= 0 and excerpts.roles[after.turn] == "assistant":
                # The template makes one turn of the two messages.
                length, stop = len(gap) if excerpts.turns[after.turn].is_labelled else length, None
            spans.append(Span(start, last.position + length, stop, is_written))
        return spans

    def _header_length(self, excerpts: _Excerpts, gap: str, before: Mark | None, turn: int) -> int:
        """How much of the gap before a reply the model is given as its prompt."""
        end = max(turn, before.turn + 1) if before else turn

        def find() -> int:
            prompt, ended = (excerpts.text_after(before, end, as_prompt=flag) for flag in (True, False))
            if prompt and ended is not None and _shared_length(gap, prompt) > _shared_length(prompt, ended):
                return _shared_length(gap, prompt)
            # It writes no prompt, or another one than it does before a reply.
            header, found, _ = (excerpts.text_after(before, end, REPLY.message) or "").partition(
                REPLY.message["content"]
            )
            if found:
                return _shared_length(gap, header)
            return len(gap) if prompt is None else _shared_length(gap, prompt)

        return self._once(("header", gap, excerpts.roles[before.turn] if before and before.turn >= 0 else ""), find)

    def _specials(self, text: str) -> list[_Special]:
        (encoding,) = self._tokenizer([text], add_special_tokens=False, verbose=False).encodings
        pairs = zip(encoding.ids, encoding.offsets, strict=True)
        return [_Special(token, *offsets) for token, offsets in pairs if token in self._added]

    @functools.cached_property
    def _inner_tokens(self) -> set[int]:
        found = {special.token for text in self._template.insides_of_replies for special in self._specials(text)}
        return found - set(self._stops)

    def _candidates(self, text: str) -> list[_Special]:
        return [special for special in self._specials(text) if special.token not in self._inner_tokens]

    def _find_stop(self, gap: str, closing: str, lasting: int) -> _Special | None:
        """`closing` ends the reply at the end of a chat, and that many characters of it also within one."""
        reach = _shared_length(gap, closing)
        candidates = self._candidates(gap)
        if not candidates or gap[reach : candidates[0].start].strip():
            return None
        stop = candidates[0]
        # A turn may end with several tokens, as in </response><|end|>. Words after one make it the next turn's header.
        for special in candidates[1:]:
            if stop.token in self._stops or special.end > lasting or self._has_words(closing[special.end :]):
                break
            stop = special
        return stop

    def _has_words(self, text: str) -> bool:
        specials = self._specials(text)
        return len("".join(text.split())) > sum(len(text[start:end].strip()) for _, start, end in specials)

    def _ending(self, excerpts: _Excerpts, gap: str, last: Mark, *, is_last: bool) -> _Ending:
        calls = excerpts.turns[last.turn].message.get("tool_calls", ())

        def find() -> _Ending:
            for first in self._candidates(gap)[:1]:
                if first.token in self._stops:
                    return _Ending(first.end, first.token, True)
            sequel = [result_of(call, USER.message["content"]) for call in calls] or [USER.message]
            continued = (excerpts.text_after(last, last.turn + 1, *sequel) if is_last else None) or gap
            closing = gap if is_last else excerpts.text_after(last, last.turn + 1) or ""
            lasting = _shared_length(continued, closing)
            if stop := self._find_stop(gap, closing, lasting):
                return _Ending(stop.end, stop.token, True)
            # The turn ends only by the next one's beginning, or with a token that a reply may also have inside.
            stop = self._find_stop(continued if is_last else closing, closing, lasting)
            token = stop.token if stop else self._tokenizer.eos_token_id
            length = min(len(gap), stop.start) if stop and is_last else len(gap[:lasting].rstrip())
            return _Ending(length, next(iter(self._stops), None) if token is None else token, False)

        return self._once(("ending", gap, bool(calls), is_last), find)
