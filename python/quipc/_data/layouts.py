"""Tells what a row means: a text, a chat or tokens, and which of it is to be learned."""

import dataclasses
import itertools
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quipc._data import fields
from quipc._data.fields import Row
from quipc._data.messages import RARE_ROLES, Chat, Turn, read_tools, read_turns, say

# The label of a token that the loss leaves out, as in transformers.
IGNORED = -100

_WRITTEN_MESSAGES = re.compile(r"""\s*\[\s*\{\s*(["'])\w+\1\s*:""")
_WRITTEN_ROLE = re.compile(r"""["'](role|from)["']\s*:\s*["'](system|developer|user|human|assistant|gpt)["']""", re.I)
_YES, _NO = (True, "true"), (False, "false")


@dataclasses.dataclass(frozen=True)
class PlainText:
    prompt: str
    completion: str


@dataclasses.dataclass(frozen=True)
class GivenTokens:
    ids: NDArray[Any]
    labels: NDArray[Any]
    # The positions in `ids` that each document has.
    documents: list[NDArray[Any]]


def is_empty(value: Any) -> bool:
    return value in ([], {}) or (isinstance(value, str) and value.strip() in ("", "[]", "{}"))


class Reading:
    """Reads one row by one layout, and knows which fields that took."""

    def __init__(self, row: Row, layout: tuple[str, ...]) -> None:
        self._row = row
        self._layout = layout
        self._used = set(layout)
        self.variables: dict[str, Any] = {}

    @property
    def unused(self) -> list[str]:
        return [name for name in self._row.fields if name and name not in self._used]

    def _present(self, names: Iterable[str]) -> list[str]:
        names = [name for name in names if name in self._row.fields]
        self._used.update(names)
        return [name for name in names if not is_empty(self._row.fields[name])]

    def _refuse_any(self, names: Iterable[str], problem: str) -> None:
        for name in self._present(names):
            self._row.reject(f"it has {name}, {problem}. To train without that column, pass --columns {name}=")

    def reason_to_leave_out(self) -> str | None:
        row = self._row
        for name in fields.VERDICT_FIELDS:
            value = row.fields.get(name, "")
            value = value.strip().lower() if isinstance(value, str) else value
            if isinstance(value, bool | str) and value in _YES + _NO:
                self._used.add(name)
                if value in _NO:
                    return f"their {name} is false"
            elif self._layout != ("text",):  # beside a text it is a class, which does not judge the text
                self._refuse_any([name], "which must be true for a row to learn, and false for one to leave out")
        for name in self._present(fields.WEIGHT_FIELDS):
            value = row.parse(value) if isinstance(value := row.fields[name], str) else value
            if value not in (0, 1):
                self._refuse_any([name], f"which must be 0 or 1, not {value!r:.20}: a row is learned whole or not")
            if value == 0:
                return f"their {name} is 0"
        return None

    def read(self) -> PlainText | Chat | GivenTokens:
        row, layout = self._row, self._layout
        self._refuse_any(fields.MEDIA_FIELDS, "but only text can be trained on")
        if layout == ("input_ids",):
            return self._read_tokens()
        if layout == ("text",):
            self._refuse_any(("attention_mask", *fields.MASKS), "which needs input_ids")
            return PlainText("", row.string("text"))
        self._refuse_any(fields.TOKEN_FIELDS, "which needs input_ids")
        # Some preference data sets repeat the better chat for supervised training.
        if row.fields.get("chosen") != row.fields[layout[-1]]:
            self._refuse_any(fields.PREFERENCE_FIELDS, "as preference data does, which needs --dpo")
        if layout[0] == "instruction":
            return self._complete(self._read_instruction())
        if len(layout) == 1:
            return self._complete(read_turns(row, row.structure(layout[0])))
        if isinstance(row.fields["completion"], list) or holds_messages(row.fields["prompt"]):
            prompt = [Turn(turn.message, turn.origin, False) for turn in self._read_side("prompt", "user")]
            return self._complete(prompt + self._read_side("completion", "assistant"))
        others = (*fields.SYSTEM_FIELDS, *fields.CHAT_FIELDS, *fields.REASONING_FIELDS, "history")
        self._refuse_any(others, "which only a chat can hold. --columns instruction=prompt,output=completion makes one")
        return PlainText(row.string("prompt"), row.string("completion"))

    def _read_side(self, name: str, role: str) -> list[Turn]:
        if holds_messages(self._row.fields[name]):
            return read_turns(self._row, self._row.structure(name), f"{name} message")
        return [say(role, self._row.string(name), name)]

    def _cell(self, name: str) -> str:
        """An answer such as 42 is a number in JSON, and text in a CSV of the same rows."""
        value = self._row.fields[name]
        return str(value) if type(value) is int else self._row.string(name)

    def _read_instruction(self) -> list[Turn]:
        row, turns = self._row, []
        for number, pair in enumerate(row.structure("history") if self._present(["history"]) else (), 1):
            if not isinstance(pair, list) or len(pair) != 2 or not all(isinstance(text, str) for text in pair):
                row.reject(f"history must hold pairs of an instruction and a reply, not {pair!r:.40}")
            turns += [say("user", pair[0], f"history {number}"), say("assistant", pair[1], f"history {number}")]
        question = "\n".join(map(self._cell, self._present(["instruction", "input", "context"])))
        reasoning = {name: row.string(name) for name in self._present(fields.REASONING_FIELDS)}
        answer = self._layout[1]
        return [*turns, say("user", question, "instruction"), say("assistant", self._cell(answer), answer, **reasoning)]

    def _complete(self, turns: list[Turn]) -> Chat:
        """Adds what the other columns hold."""
        row = self._row
        if len(turns) > fields.MOST_MESSAGES:
            row.reject(f"it has too many messages: {len(turns):,}, where a chat may have {fields.MOST_MESSAGES:,}")
        for name in self._present(fields.SYSTEM_FIELDS):
            first = turns[0].message if turns else {"role": ""}
            if RARE_ROLES.get(first["role"], first["role"]) != "system":
                turns = [say("system", row.string(name), name), *turns]
            elif first["content"].strip() != row.string(name).strip():
                self._refuse_any([name], "and also another system message")
        tools = [
            tool
            for name in self._present(["tools", "functions"])
            for tool in read_tools(row, name, wrap=name == "functions" or self._layout[0].startswith("conversation"))
        ]
        documents = row.structure("documents") if self._present(["documents"]) else []
        if self._present(["chat_template_kwargs"]):
            given = row.structure("chat_template_kwargs", dict)
            self.variables = {name: value for name, value in given.items() if value is not None}
        return Chat(turns, tools, documents)

    def _integers(self, name: str, length: int | None = None) -> NDArray[Any]:
        row, values = self._row, self._row.structure(name)
        kinds = (int, bool) if "mask" in name else (int,)
        for position, value in enumerate(values):
            is_whole = type(value) in kinds or (type(value) is float and value.is_integer())
            if not is_whole or abs(value) >= 2**31:
                row.reject(f"{name}[{position}] is {value!r:.40}, which is not a 32-bit integer")
        if length not in (None, len(values)):
            row.reject(f"{name} has {len(values)} items, but input_ids has {length}")
        return np.array(values, np.int32)

    def _read_tokens(self) -> GivenTokens:
        ids = self._integers("input_ids")
        labels = self._integers("labels", len(ids)) if self._present(["labels"]) else ids
        for name in self._present(fields.MASKS):
            mask = self._integers(name, len(ids))
            for position in np.flatnonzero((mask != 0) & (mask != 1))[:1]:
                self._row.reject(f"{name}[{position}] is {mask[position]}, which is neither 0 nor 1")
            labels = np.where(mask == 1, labels, IGNORED)
        # Rows that another tool packed tell in one of three ways where their documents begin.
        is_kept, starts = np.ones(len(ids), bool), {0, len(ids)}
        if self._present(["attention_mask"]):
            mask = self._integers("attention_mask", len(ids))
            is_kept = mask != 0
            starts.update(np.flatnonzero((mask[1:] > mask[:-1]) & (mask[1:] > 1)) + 1)
        if self._present(["position_ids"]):
            starts.update(np.flatnonzero((self._integers("position_ids", len(ids)) == 0) & is_kept))
        if self._present(["seq_lengths"]):
            lengths = self._integers("seq_lengths")
            if lengths.sum() != len(ids) or lengths.min() < 0:
                self._row.reject(f"seq_lengths add up to {lengths.sum()}, but input_ids has {len(ids)} items")
            starts.update(np.cumsum(lengths))
        documents = [start + np.flatnonzero(is_kept[start:end]) for start, end in itertools.pairwise(sorted(starts))]
        return GivenTokens(ids, labels, [kept for kept in documents if len(kept)] or [np.arange(0)])


def holds_messages(value: Any) -> bool:
    """A list, or the text that a table has for a list of messages."""
    if isinstance(value, str):
        return bool(_WRITTEN_MESSAGES.match(value) and _WRITTEN_ROLE.search(value))
    return isinstance(value, list)
