"""Reads the messages of a chat in the spellings that data sets have, and gives them transformers' names."""

import dataclasses
import json
import re
from typing import Any

from quipc._data.fields import MEDIA_FIELDS, MOST_MESSAGES, REASONING_FIELDS, Row, column_name, is_null

Message = dict[str, Any]

# Roles that only some templates know, and the usual name of each.
RARE_ROLES = {"developer": "system", "function": "tool", "ipython": "tool", "environment": "tool"}
_CALL = "function_call"
_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool", *RARE_ROLES)},
    "human": "user",
    **dict.fromkeys(("gpt", "model", "bot", "chatgpt"), "assistant"),
    **dict.fromkeys((_CALL, "tool_call"), _CALL),
    **dict.fromkeys(("observation", "function_response", "tool_response", "tool_result"), "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
# Other trainers' ways to say that a reply is not to be learned, and the value that says so.
_SWITCHES = {"weight": 0, "loss_weight": 0, "train": False, "training": False, "loss": False, "masked": True}
_WRAPPED_CALL = re.compile(r"\s*(?:<think>(?P<reasoning>.*?)</think>)?\s*(?P<calls>.*)", re.DOTALL)
_CALL_TAGS = re.compile(r"(?:\A|</tool_call>\s*)<tool_call>|</tool_call>\s*\Z")


@dataclasses.dataclass(frozen=True)
class Turn:
    message: Message
    # Where the row has it, such as "message 3".
    origin: str
    is_labelled: bool


@dataclasses.dataclass(frozen=True)
class Chat:
    turns: list[Turn]
    tools: list[Any] = dataclasses.field(default_factory=list)
    documents: list[Any] = dataclasses.field(default_factory=list)

    def with_messages(self, messages: list[Message]) -> "Chat":
        turns = [Turn(new, old.origin, old.is_labelled) for new, old in zip(messages, self.turns, strict=True)]
        return dataclasses.replace(self, turns=turns)

    @property
    def messages(self) -> list[Message]:
        return [turn.message for turn in self.turns]


def say(role: str, content: Any, origin: str = "", **more: Any) -> Turn:
    return Turn({"role": role, "content": content, **more}, origin, role == "assistant")


def function_of(item: dict[str, Any]) -> dict[str, Any]:
    """A call and a tool each come with OpenAI's wrapper or without it."""
    return item["function"] if isinstance(item.get("function"), dict) else item


def wrapped(item: dict[str, Any]) -> dict[str, Any]:
    if function_of(item) is not item:
        return item
    function = {key: value for key, value in item.items() if key not in ("id", "type")}
    return {**({"id": item["id"]} if "id" in item else {}), "type": "function", "function": function}


def _without_nulls(value: Any) -> Any:
    """A table's export gives each tool the parameters of all, and templates test which are there."""
    if isinstance(value, dict):
        kept = {key: item for key, item in value.items() if item is not None or key in ("default", "const")}
        return {key: _without_nulls(item) for key, item in kept.items()}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def read_tools(row: Row, name: str, *, wrap: bool) -> list[Any]:
    tools = []
    for number, tool in enumerate(row.structure(name), 1):
        tool = _without_nulls(row.parse(tool) if isinstance(tool, str) else tool)
        if not isinstance(tool, dict) or not isinstance(function_of(tool).get("name"), str):
            row.reject(f"tool {number} must be an object with a name, not {tool!r:.40}")
        if "input_schema" in tool:
            tool = wrapped({key.replace("input_schema", "parameters"): value for key, value in tool.items()})
        tools.append(wrapped(tool) if wrap else tool)
    return tools


def _read_call(row: Row, value: Any) -> dict[str, Any]:
    call = row.parse(value) if isinstance(value, str) else value
    if not isinstance(call, dict) or not isinstance(function_of(call).get("name"), str):
        row.reject(f"a tool call must be an object with a name and arguments, not {value!r:.40}")
    function = {key: item for key, item in function_of(call).items() if item is not None}
    for spelling in ("parameters", "args", "input"):
        if spelling in function:
            function.setdefault("arguments", function.pop(spelling))
    if function.get("arguments", "") == "":
        function["arguments"] = {}
    if not isinstance(function["arguments"], dict | str):
        row.reject(f"the arguments of {function['name']} must be an object, not {function['arguments']!r:.40}")
    if function_of(call) is call:
        return function
    outside = {key: item for key, item in call.items() if item is not None}
    return outside | {"type": outside.get("type", "function"), "function": function}


def _read_written_calls(row: Row, value: Any) -> list[dict[str, Any]]:
    """One call or a list of them, as JSON text or as objects."""
    pieces = [row.parse(piece) for piece in _CALL_TAGS.split(value) if piece] if isinstance(value, str) else [value]
    calls = [call for piece in pieces for call in (piece if isinstance(piece, list) else [piece])]
    return [wrapped(_read_call(row, call)) for call in calls]


def _text_of(row: Row, part: dict[str, Any], *names: str) -> str:
    texts = [part[name] for name in (*names, "text", "value", "content") if isinstance(part.get(name), str)]
    if not texts:
        row.reject(f"its content must be text, not {part!r:.60}")
    return str(texts[0])


def _take_parts(row: Row, parts: list[Any], message: Message) -> list[Message]:
    """Puts typed parts into the message's fields. Returns the tools' results among them, which are messages."""
    texts, results = [], []
    for given in parts:
        part = {"text": given} if isinstance(given, str) else given
        if not isinstance(part, dict):
            row.reject(f"its content must be text, not {part!r:.40}")
        kind = part.get("type") or "text"
        if kind in _TEXT_PARTS and not any(part.get(name) for name in MEDIA_FIELDS):
            texts.append(_text_of(row, part, kind))
        elif kind in ("thinking", "reasoning"):
            message["reasoning_content"] = message.get("reasoning_content", "") + _text_of(row, part, kind)
        elif kind in ("tool_call", "tool_use"):
            calls = _read_written_calls(row, part.get("value") or part.get("tool_call") or part)
            message["tool_calls"] = [*message.get("tool_calls", ()), *calls]
        elif kind == "tool_result":
            result = {"role": "tool", "tool_call_id": part.get("tool_use_id"), "content": part.get("content") or ""}
            results += _read_message(row.place, result)
        else:
            row.reject(f"its content must be text, and it has a part of type {kind!r:.40}")
    message["content"] = "".join(texts) if texts or not (results or "tool_calls" in message) else None
    return results


def _is_typed(content: Any) -> bool:
    """A tool's result may also be a list of plain values."""
    kinds = (*_TEXT_PARTS, *MEDIA_FIELDS, "image_url")
    return bool(content) and all(isinstance(part, dict) and part.get("type") in kinds for part in content)


def _read_fields(place: str, value: Any) -> Row:
    row = Row(place, {})
    value = row.parse(value) if isinstance(value, str) else value
    if not isinstance(value, dict):
        row.reject(f"it must be an object with role and content, not {value!r:.40}")
    given = {column_name(key): None if is_null(item) else item for key, item in value.items()}
    for name, other in (("role", "from"), ("content", "value"), ("content", "refusal")):
        if given.get(name) is None and other in given:
            given[name] = given.pop(other)
    row.fields.update({key: item for key, item in given.items() if item is not None or key == "content"})
    if "role" not in row.fields or row.fields.keys().isdisjoint(("content", "tool_calls", _CALL, *REASONING_FIELDS)):
        row.reject(f"it needs role and content, but it has {', '.join(row.fields) or 'nothing'}")
    if (role := column_name(str(row.fields["role"]).lower())) not in _ROLES:
        row.reject(f"its role must be one of {', '.join(_ROLES)}, not {role!r:.40}")
    row.fields["role"] = _ROLES[role]
    for name in (*MEDIA_FIELDS, "tool_responses"):
        if row.fields.get(name):
            advice = "each result must be a message with the role tool" * (name == "tool_responses")
            row.reject(f"it has {name}, but {advice or 'only text can be trained on'}")
    return row


def _read_message(place: str, value: Any) -> list[Message]:
    row = _read_fields(place, value)
    message, results = row.fields, []
    if calls := [_read_call(row, call) for call in row.structure("tool_calls")]:
        message["tool_calls"] = calls
    else:
        message.pop("tool_calls", None)  # templates test whether it is there
    if call := message.pop(_CALL, None):
        message["tool_calls"] = calls + _read_written_calls(row, call)
    is_result, content = RARE_ROLES.get(message["role"], message["role"]) == "tool", message.get("content")
    if isinstance(content, list) and message["role"] != _CALL and (not is_result or _is_typed(content)):
        results = _take_parts(row, content, message)
    elif message["role"] == _CALL:
        if isinstance(content, str) and (match := _WRAPPED_CALL.match(content)):
            content = match["calls"]
            message.update({"reasoning_content": match["reasoning"].strip()} if match["reasoning"] else {})
        message.update(content=None, tool_calls=_read_written_calls(row, content))
    elif is_result and not isinstance(content, str | dict | list):
        message["content"] = json.dumps(content)
    elif content is None and message["role"] == "assistant":
        message.update({} if "tool_calls" in message else {"content": ""})
    elif not is_result and not isinstance(content, str):
        row.reject(f"its content must be text, not {content!r:.40}")
    for name in REASONING_FIELDS:
        if name in message:
            row.string(name)
    if "tool_calls" in message and message["role"] not in ("assistant", _CALL):
        row.reject(f"it has a tool call, but its role is {message['role']}")
    return results if results and message["content"] is None else [*results, message]


def _is_learned(place: str, message: Message) -> bool:
    switches = {name: message[name] for name in _SWITCHES if name in message}
    for name, value in switches.items():
        if value not in (0, 1):
            Row(place, {}).reject(f"its {name} must be 0 or 1, not {value!r:.40}: a reply is learned whole or not")
    if "train_detail" in message:
        Row(place, {}).reject("it has train_detail, but a reply is learned whole or not")
    return all(value != _SWITCHES[name] for name, value in switches.items())


def read_turns(row: Row, values: list[Any], origin: str = "message") -> list[Turn]:
    if len(values) > MOST_MESSAGES:
        row.reject(f"it has too many messages: {len(values):,}, where a chat may have {MOST_MESSAGES:,}")
    turns: list[Turn] = []
    for number, value in enumerate(values, 1):
        place = f"{row.place}, {origin} {number}"
        for message in _read_message(place, value):
            is_labelled = message["role"] in ("assistant", _CALL) and _is_learned(place, message)
            if message["role"] == _CALL:
                message["role"] = "assistant"
                # ShareGPT has the text and each call of one reply in messages of their own.
                goes_on = turns and turns[-1].message["role"] == "assistant" and turns[-1].is_labelled == is_labelled
                if goes_on and message.keys().isdisjoint(REASONING_FIELDS):
                    turns[-1].message.setdefault("tool_calls", []).extend(message["tool_calls"])
                    continue
            turns.append(Turn(message, f"{origin} {number}", is_labelled))
    return turns
