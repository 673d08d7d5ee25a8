"""Every chat template that trl ships, through each kind of chat."""

import functools
import importlib.util
import itertools
import re
from pathlib import Path

import pytest
import tokenizers
import transformers

import quipc
from finetuning import call, runs_of, say, tool
from quipc._data.chat import EARLIER_REASONING
from quipc._data.documents import Encoder
from quipc._data.fields import Columns

TRL = importlib.util.find_spec("trl")
TEMPLATES = sorted(Path(TRL.origin).parent.glob("chat_templates/*.jinja")) if TRL else []
SPECIAL = re.compile(
    r"<\|[\w.\"]+\|?>|<\w+\|>|</?｜[^<>\s]+｜>|\[/?[A-Z_]{4,}\]|\[gMASK\]|<sop>|</?s>|</?(?:think|tool_call|assistant)>"  # noqa: RUF001
    r"|<(?:start|end)_of_\w+>"
)

# Words that begin with Said are the model's, and those that begin with Given are not.
TOOLS = [tool("dim_lamp", level="integer", room="string")]
QUESTION, REPLY = say("user", "GivenQuestion?"), say("assistant", "SaidReply.")
FIRST = [say("user", "GivenFirst?"), say("assistant", "SaidFirst.")]
RESULT = say("tool", "GivenResult", name="dim_lamp", tool_call_id="abc123xyz")
CALL = say("assistant", None, tool_calls=[call("dim_lamp", {"level": 40, "room": "SaidRoom"})])
WRITTEN_CALL = say("assistant", "", tool_calls=[call("dim_lamp", '{"level": 40, "room": "SaidRoom"}')])
TWO_CALLS = CALL | {"tool_calls": [*CALL["tool_calls"], call("dim_lamp", {"room": "SaidOther"}, "def456uvw")]}
THOUGHT = REPLY | {"reasoning_content": "SaidThought."}
# The row, and what a refusal may name. No template may refuse the first two.
CHATS = {
    "plain": ({"messages": [QUESTION, REPLY]}, None),
    "turns": ({"messages": [*FIRST, QUESTION, REPLY]}, None),
    "system": ({"messages": [say("system", "GivenSystem."), *FIRST, QUESTION, REPLY]}, "message 1, a system message"),
    "developer": ({"messages": [say("developer", "GivenSystem."), QUESTION, REPLY]}, "message 1, a developer message"),
    "reasoning": ({"messages": [QUESTION, THOUGHT]}, "the reasoning in message 2"),
    "inline reasoning": (
        {"messages": [QUESTION, say("assistant", "<think>\nSaidThought.\n</think>\n\nSaidReply.")]},
        "the reasoning in message 2",
    ),
    "earlier reasoning": (
        {"messages": [FIRST[0], FIRST[1] | {"thinking": "SaidEarlier."}, QUESTION, THOUGHT]},
        "the reasoning in message [24]",
    ),
    "call": ({"messages": [QUESTION, CALL], "tools": TOOLS}, "tool call.* message 2|message 2, with a tool call"),
    "result": ({"messages": [QUESTION, WRITTEN_CALL, RESULT, REPLY], "tools": TOOLS}, "tool (call|result)"),
    "two calls": (
        {
            "messages": [*FIRST, QUESTION, TWO_CALLS, RESULT, RESULT | {"tool_call_id": "def456uvw"}, REPLY],
            "tools": TOOLS,
        },
        "tool (call|result)",
    ),
}
# These templates can write these chats, so a refusal is wrong.
REQUIRED = {
    **dict.fromkeys(["qwen3", "glm4moe", "gemma4_v5", "inkling", "mistral_large_4", "laguna_v3"], tuple(CHATS)),
    **dict.fromkeys(["qwen2_5", "deepseekv3", "deepseek_r1_distill"], ("system", "call", "result", "two calls")),
    "gptoss": [name for name in CHATS if name != "two calls"],
    "llama3_1": ["system", "developer", "inline reasoning", "call", "result"],
    "mistral_nemo": ["call", "result", "two calls"],
}


def tokenizer_for(template):
    """Its tokens are bytes and the template's markers. Only its own EOS is known to end a turn."""
    core = tokenizers.ByteLevelBPETokenizer()
    core.train_from_iterator(["a"], 256, show_progress=False)
    core.add_special_tokens(sorted({"<bos>", "<eos>", *SPECIAL.findall(template)}))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core._tokenizer, bos_token="<bos>", eos_token="<eos>", chat_template=template
    )


def outcomes(path):
    """For each chat its document, or its refusal."""
    tokenizer = tokenizer_for(path.read_text("utf-8"))
    encoder = Encoder(tokenizer, len(tokenizer), 10_000)
    found = {}
    for name, (row, _) in CHATS.items():
        try:
            (found[name],) = encoder.encode([Columns().make_row("line 1", row.items())])
        except quipc.InputError as error:
            found[name] = str(error)
    return tokenizer, encoder, found


def check_labels(row, document, tokenizer, stops):
    runs = runs_of(document.tokens, tokenizer)
    said, given = ("".join(text for key, text in runs if key == wanted) for wanted in (True, False))
    words = set(re.findall(r"(?:Said|Given)[A-Z][a-z]+", str(row)))
    if document.notes[EARLIER_REASONING]:
        words.remove("SaidEarlier")
    assert set(re.findall(r"Said[A-Z][a-z]+", said)) == {word for word in words if word.startswith("Said")}
    assert set(re.findall(r"Given[A-Z][a-z]+", given)) == {word for word in words if word.startswith("Given")}
    assert not re.search("Said", given)
    assert not re.search(r"""Given|None|null|\\"|\{'|"type"|name="arguments"|qpc7z""", said)
    assert ("dim_lamp" in said and "level" in said and "40" in said) == ("tools" in row)

    # The model stops at the end of each reply, and nowhere before.
    replies = [tokenizer(text, add_special_tokens=False).input_ids for is_labelled, text in runs if is_labelled]
    assert len(replies) == sum(message["role"] == "assistant" for message in row["messages"])
    assert all(ids[-1] in stops and stops.isdisjoint(ids[:-1]) for ids in replies)


def check_against_the_template(row, document, tokenizer):
    """The labels begin where the prompt for generating ends, or where the reply parts from it."""
    render = functools.partial(tokenizer.apply_chat_template, tokenize=False)
    messages = row["messages"]
    if "GivenQuestion" not in render([QUESTION]):
        messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    text, prompt = render(messages), render(messages[:-1], add_generation_prompt=True)
    assert tokenizer.decode(document.tokens[:, 0].tolist()).startswith(text)
    (_, before), (_, reply), *_ = runs_of(document.tokens, tokenizer)
    assert prompt.startswith(before.rstrip(" "))
    assert not text.startswith(prompt) or before.rstrip(" ") == prompt.rstrip(" ")
    if "{% generation" in re.sub(r"\{%-?\s*", "{% ", tokenizer.chat_template):
        own = render(messages, tokenize=True, return_dict=True, return_assistant_tokens_mask=True)
        theirs = tokenizer.decode(list(itertools.compress(own["input_ids"], own["assistant_masks"])))
        ending = reply.partition("SaidReply.")[2]
        assert theirs.partition("SaidReply.")[2].startswith(ending) or not text.endswith(ending, 0, len(text.rstrip()))


@pytest.mark.skipif(not TRL, reason="needs trl")
def test_trl_has_templates():
    assert len(TEMPLATES) > 50


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_a_chat_gets_the_right_labels_or_an_error_that_names_the_part(path):
    tokenizer, encoder, found = outcomes(path)
    for name, (row, part) in CHATS.items():
        if isinstance(found[name], str):
            assert part, found[name]
            assert re.search(f"line 1: the chat template (leaves out|refuses) .*({part})", found[name])
            assert name not in REQUIRED.get(path.stem, ())
        else:
            check_labels(row, found[name], tokenizer, encoder.stops_used)
    check_against_the_template(CHATS["plain"][0], found["plain"], tokenizer)
