"""Chats in the layouts that people have, through templates of each kind. Nothing here compiles."""

import csv
import datetime
import json

import pyarrow
import pytest
from pyarrow import feather, parquet

import finetuning
import quipc
from finetuning import call, marked, say, tool
from quipc._data.template import Template

DIALOGUE = [
    say("system", "the lamp"),
    say("user", "assistant"),
    say("assistant", "assistant"),
    say("user", "oil?"),
    say("assistant", "sixty gallons"),
]
QUESTION, REPLY = DIALOGUE[3:]
TOOLS = [tool("dip", "tank", tank="integer", stick="string")]
CALLING = say(
    "assistant", None, tool_calls=[{"type": "function", "function": {"name": "dip", "arguments": {"tank": 2}}}]
)


def turns(body="{{ m.content }}", only="true", end="</s>"):
    return (
        f"{{% for m in messages if {only} %}}<|turn|>{{{{ m.role }}}}:{body}{end}{{% endfor %}}"
        "{{ '<|turn|>assistant:' if add_generation_prompt }}"
    )


def calls(arguments="c.function.arguments | tojson", content="m.content or ''"):
    loop = f"{{% for c in m.tool_calls or [] %}}{{{{ c.function.name }}}}({{{{ {arguments} }}}}){{% endfor %}}"
    return f"{{{{ {content} }}}}{loop}"


COMPLETE = "{{ tools | tojson if tools }}" + turns("{{ '(%s)' % m.thinking if m.thinking }}" + calls())


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = finetuning.tokenizer()
    tokenizer.add_tokens(["<|end|>", "<|result|>"], special_tokens=True)
    return tokenizer


def write(path, rows):
    if path.suffix == ".jsonl":
        return finetuning.write_rows(path, rows)
    if path.suffix in (".csv", ".tsv"):
        with path.open("w", newline="") as file:
            spell = json.dumps if path.suffix == ".csv" else repr  # pandas writes the latter
            cells = [[value if isinstance(value, str) else spell(value) for value in row.values()] for row in rows]
            csv.writer(file, "excel" if path.suffix == ".csv" else "excel-tab").writerows([rows[0], *cells])
    else:
        (parquet.write_table if path.suffix == ".parquet" else feather.write_feather)(
            pyarrow.Table.from_pylist(rows), path
        )
    return path


@pytest.fixture
def encode(tmp_path, tokenizer):
    def encode(template, *rows, suffix=".jsonl", **options):
        tokenizer.chat_template = template
        rows = [row if isinstance(row, dict) else {"messages": row} for row in rows]
        return finetuning.encode(write(tmp_path / f"chats{suffix}", rows), tokenizer, **options)

    return encode


@pytest.fixture
def show(encode, tokenizer):
    return lambda *given, **options: marked(encode(*given, **options)[0][0], tokenizer)


def test_only_the_assistants_turns_have_labels(show):
    start = "<s><|turn|>system\nthe lamp</s>\n<|turn|>user\nassistant</s>\n<|turn|>assistant\n"
    end = "\n<|turn|>user\noil?</s>\n<|turn|>assistant\n{sixty gallons</s>}\n"
    assert show(finetuning.CHAT_TEMPLATE, DIALOGUE) == start + "{assistant</s>}" + end
    switches = [{"weight": 0}, {"loss_weight": 0.0}, {"train": False}, {"masked": True}]
    for row in [
        {"prompt": DIALOGUE[:4], "completion": DIALOGUE[4:]},
        *([*DIALOGUE[:2], DIALOGUE[2] | switch, *DIALOGUE[3:]] for switch in switches),
    ]:
        assert show(finetuning.CHAT_TEMPLATE, row) == start + "assistant</s>" + end


def shared(speaker, value):
    return {"from": speaker, "value": value}


def typed(messages, key):
    return [say(m["role"].title(), [{"type": "text", key: m["content"]}]) for m in messages]


SPLIT_QUESTION = [*DIALOGUE[:3], say("user", "oil?\nin the tank"), REPLY]
TOOL_CHAT = {"messages": [QUESTION, CALLING, say("tool", '{"left": 60}'), REPLY], "tools": TOOLS}
THINKING = [QUESTION, REPLY | {"thinking": "dip it"}]
LAYOUTS = {
    "with a prompt column": (DIALOGUE, {"messages": DIALOGUE, "prompt": "oil?", "id": "7"}),
    "typed parts": (DIALOGUE, {"messages": typed(DIALOGUE, "text")}),
    "typed values": (DIALOGUE, {"conversation": typed(DIALOGUE, "value")}),
    "two lists": (DIALOGUE[3:], {"prompt": [QUESTION], "completion": [REPLY]}),
    "the chosen chat": (DIALOGUE, {"messages": DIALOGUE, "chosen": DIALOGUE, "rejected": DIALOGUE[:3]}),
    "alpaca": (DIALOGUE[3:], {"instruction": "oil?", "input": "", "output": "sixty gallons", "text": "written out"}),
    "alpaca with history": (
        SPLIT_QUESTION,
        {"instruction": "oil?", "input": "in the tank", "output": "sixty gallons"}
        | {"system": "the lamp", "history": [["assistant", "assistant"]]},
    ),
    "dolly": (SPLIT_QUESTION[3:], {"instruction": "oil?", "context": "in the tank", "response": "sixty gallons"}),
    "sharegpt": (
        [DIALOGUE[0], QUESTION, REPLY],
        {"conversations": [shared("human", "oil?"), shared("gpt", "sixty gallons")], "system": "the lamp", "tools": ""},
    ),
    "sharegpt with tools": (
        TOOL_CHAT,
        {
            "conversations": [
                shared("human", "oil?"),
                shared("function_call", '{"name": "dip", "arguments": {"tank": 2}}'),
                shared("observation", '{"left": 60}'),
                shared("gpt", "sixty gallons"),
            ],
            "tools": json.dumps([TOOLS[0]["function"]]),
        },
    ),
    "tools": (TOOL_CHAT, TOOL_CHAT),
    "a function call": (
        TOOL_CHAT,
        {
            "messages": [
                QUESTION,
                say("assistant", None, function_call={"name": "dip", "arguments": '{"tank":2}'}),
                *TOOL_CHAT["messages"][2:],
            ],
            "functions": [TOOLS[0]["function"]],
        },
    ),
    "tool use in parts": (
        TOOL_CHAT,
        {
            "messages": [
                *typed([QUESTION], "text"),
                say("assistant", [{"type": "tool_use", "id": "a", "name": "dip", "input": {"tank": 2}}]),
                say("user", [{"type": "tool_result", "tool_use_id": "a", "content": '{"left": 60}'}]),
                *typed([REPLY], "text"),
            ],
            "tools": TOOLS,
        },
    ),
    "reasoning in another field": (THINKING, {"messages": [QUESTION, REPLY | {"reasoning_content": "dip it"}]}),
    "reasoning in a part": (
        THINKING,
        {
            "messages": [
                *typed([QUESTION], "value"),
                say(
                    "assistant", [{"type": "reasoning", "value": "dip it"}, {"type": "text", "value": "sixty gallons"}]
                ),
            ]
        },
    ),
}


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".tsv", ".parquet", ".arrow"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_in_each_format_is_the_same_chat(show, tokenizer, name, suffix):
    usual, row = LAYOUTS[name]
    found = show(COMPLETE, row, suffix=suffix)
    usual = usual if isinstance(usual, dict) else {"messages": usual}
    assert found == show(COMPLETE, usual)
    written = tokenizer.apply_chat_template(usual["messages"], tools=usual.get("tools"), tokenize=False)
    assert found.replace("assistant:{", "assistant:").replace("</s>}", "</s>") == written


def test_a_model_without_a_template_takes_the_text_beside_an_instruction(show):
    assert show(None, LAYOUTS["alpaca"][1]) == "<s>{written out</s>}"


ARGUMENTS = {"tank": 2, "stick": None, "note": 'é "a"'}


@pytest.mark.parametrize("given", [ARGUMENTS, json.dumps(ARGUMENTS, ensure_ascii=False)], ids=["object", "text"])
@pytest.mark.parametrize("content", [{"content": None}, {"content": ""}, {}], ids=str)
@pytest.mark.parametrize(
    "body",
    [
        calls(),
        calls("c.function.arguments", "m.content"),
        calls("'' + c.function.arguments", "'' + m.content"),
        "{% if m.content is none %}" + calls(content="''") + "{% else %}{{ m.content }}{% endif %}",
        calls("c.arguments | tojson").replace("c.function", "c"),
    ],
    ids=["quotes", "prints", "joins", "needs null", "unwrapped"],
)
def test_a_call_is_its_own_json_in_any_template(show, body, content, given):
    message = {"role": "assistant", **content, "tool_calls": [call("dip", given)]}
    expected = '<|turn|>user:oil?</s><|turn|>assistant:{dip({"tank": 2, "stick": null, "note": "é \\"a\\""})</s>}'
    assert show(turns(body), [QUESTION, message]) == expected


def test_a_table_gives_back_each_calls_own_arguments(encode, tokenizer):
    def row(name, arguments, *tools):
        return {
            "messages": [QUESTION, say("assistant", None, tool_calls=[call(name, arguments)])],
            "tools": list(tools),
        }

    dip, trim = tool("dip", "tank", "stick", tank="integer", stick="string"), tool("trim", wick="integer", by="integer")
    rows = [row("dip", {"tank": 1, "stick": "a"}, dip), row("dip", {"tank": 2, "stick": None}, dip)]
    rows += [row("trim", {"wick": 1}, trim), row("trim", {"wick": 2, "by": 3}, trim)]
    stored = encode(COMPLETE, *rows, suffix=".parquet", length=1000)[0]
    assert stored.digest == encode(COMPLETE, *rows, length=1000)[0].digest
    assert "1 null arguments left out" in str(stored)
    assert '"stick": null' in marked(encode(COMPLETE, row("dip", ARGUMENTS), suffix=".parquet")[0][0], tokenizer)
    with pytest.raises(quipc.InputError, match="row 1: the table does not tell whether dip is called with stick"):
        encode(COMPLETE, row("dip", ARGUMENTS), row("trim", {"wick": 1}), suffix=".parquet")


KNOWN_ROLES = "m.role in ('system', 'user', 'assistant')"


@pytest.mark.parametrize(
    ("template", "row", "part"),
    [
        (turns(), TOOL_CHAT, "the tool call dip in message 2, and the tool dip in tools"),
        (turns(), {"messages": DIALOGUE, "tools": TOOLS}, "the tool dip in tools"),
        (turns(calls("''")), TOOL_CHAT, r"the tool call's arguments \(tank\) in message 2"),
        (turns(calls(), KNOWN_ROLES), TOOL_CHAT, "message 3, a tool result"),
        (turns(calls(content="'' if m.tool_calls else m.content")), [QUESTION, CALLING | REPLY], "the content beside"),
        (turns(only="m.role != 'system'"), DIALOGUE, "message 1, a system message"),
        (turns(only="m.role != 'system'"), LAYOUTS["sharegpt"][1], "system, a system message"),
        (turns(only="m.role in ('user', 'assistant')"), [say("developer", "a"), QUESTION], "a developer message"),
        (turns(), [QUESTION, say("assistant", None, function_calls="dip()")], "function_calls in message 2"),
        (turns(), THINKING, "the reasoning in message 2"),
        (turns("{{ m.content.split('</think>')[-1] }}"), [QUESTION, say("assistant", "<think>a</think>b")], "the reas"),
        (turns("{{ m.content[:30] }}"), [say("user", "oil " * 20), REPLY], "message 1, a user message"),
        (turns("{{ m.content.replace('six', '') }}"), [QUESTION, REPLY], "the content in message 2"),
        (turns(), {"messages": DIALOGUE, "documents": [{"text": "a"}]}, "document 1 in documents"),
    ],
)
def test_a_part_that_the_template_drops_is_named(show, template, row, part):
    with pytest.raises(quipc.InputError, match=f"line 1: the chat template leaves out .*{part}"):
        show(template, row)


def test_a_developer_is_carried_over_only_where_it_would_be_dropped(show):
    chat = [say("developer", "the lamp"), QUESTION, REPLY]
    assert show(turns(), chat).startswith("<|turn|>developer:the lamp</s>")
    assert show(turns(only=KNOWN_ROLES), chat).startswith("<|turn|>system:the lamp</s>")


def test_what_a_template_drops_by_design_is_counted(encode, tokenizer):
    template = turns("{{ '(%s)' % m.thinking if m.thinking and loop.last }}" + calls())
    corpus, _ = encode(template, THINKING * 3, TOOL_CHAT)
    assert "2 earlier turns' reasoning left out" in str(corpus)
    assert "1 lists of tools left out" in str(corpus)
    assert marked(corpus[0], tokenizer).endswith("{(dip it)sixty gallons</s>}")


@pytest.mark.parametrize(
    ("template", "expected", "stops"),
    [
        pytest.param(
            "{% for m in messages[1:] %}{% if m.role == 'user' %}[I]{{ messages[0].content if loop.revindex <= 2 }}"
            "{{ m.content }}[/I]{% else %}{{ m.content }} </s>{% endif %}{% endfor %}",
            "[I]assistant[/I]{assistant </s>}[I]the lampoil?[/I]{sixty gallons </s>}",
            ["</s>"],
            id="system text moves to the last turn",
        ),
        pytest.param(
            "{% for m in messages %}{{ m.role[0] }}:{{ '<think/>' if loop.last and m.role == 'assistant' }}"
            "{{ m.content }}</s>{% endfor %}{{ 'a:' if add_generation_prompt }}",
            "s:the lamp</s>u:assistant</s>a:{assistant</s>}u:oil?</s>a:{<think/>sixty gallons</s>}",
            ["</s>"],
            id="only the last turn thinks",
        ),
        pytest.param(
            "{% for m in messages %}{{ '<s>' if m.role == 'assistant' else '<|turn|>' }}{{ m.content }}{% endfor %}",
            "<|turn|>the lamp<|turn|>assistant<s>{assistant<|turn|>}oil?<s>{sixty gallons<|turn|>}",
            ["<|turn|>"],
            id="a turn ends only by the next",
        ),
        pytest.param(
            "{% for m in messages %}{{ m.role[0] }}: {{ m.content }}{{ '\n' }}{% endfor %}",
            "s: the lamp\nu: assistant\na: {assistant</s>}\nu: oil?\na:{ sixty gallons</s>}\n",
            ["</s>"],
            id="no token ends a turn",
        ),
        pytest.param(
            "{% for m in messages %}<|turn|>{{ m.role[0] }}:{{ m.content }}<|end|>{% endfor %}<|turn|>a:",
            "<|turn|>s:the lamp<|end|><|turn|>u:assistant<|end|><|turn|>a:{assistant<|end|>}"
            "<|turn|>u:oil?<|end|><|turn|>a:{sixty gallons<|end|>}<|turn|>a:",
            ["<|end|>"],
            id="it always ends with a prompt",
        ),
    ],
)
def test_every_reply_ends_with_a_stop_token(encode, tokenizer, template, expected, stops):
    corpus, encoder = encode(template, DIALOGUE)
    assert marked(corpus[0], tokenizer) == expected
    assert tokenizer.convert_ids_to_tokens(sorted(encoder.stops_used)) == stops


def test_an_adapter_also_learns_a_token_at_which_its_base_stops(show):
    found = show(turns(end="<|end|>"), DIALOGUE[1:], stops=[0], has_fixed_stops=True)
    assert found.endswith(":{assistant<|end|></s>}<|turn|>user:oil?<|end|><|turn|>assistant:{sixty gallons<|end|></s>}")


@pytest.mark.parametrize("result", ["60", "", "</s>"])
def test_a_result_inside_the_turn_has_no_labels(show, result):
    template = (
        "{% for m in messages %}{% if m.role == 'tool' %}"
        "{{ raise_exception('no call') if not loop.previtem.tool_calls }}"
        "{{ loop.previtem.tool_calls[0].function.name }}={{ m.content }};"
        "{% else %}{{ '<|turn|>' if loop.first or loop.previtem.role != 'tool' }}" + calls()
        + "{{ '<|result|>' if m.tool_calls else '</s>' }}{% endif %}{% endfor %}"
    )  # fmt: skip
    expected = f'<|turn|>oil?</s><|turn|>{{dip({{"tank": 2}})<|result|>}}dip={result};{{sixty gallons</s>}}'
    assert show(template, [QUESTION, CALLING, say("tool", result), REPLY]) == expected


def test_a_template_may_look_at_the_edges_of_a_text(show):
    template = turns("{{ m.content }}{{ '!' if m.content.endswith('/loud') }}")
    expected = "<|turn|>user:oil? /loud!</s><|turn|>assistant:{sixty gallons</s>}"
    assert show(template, [say("user", "oil? /loud"), REPLY]) == expected


def test_a_row_gives_the_template_its_variables_and_the_run_its_date(show):
    row = {"messages": [QUESTION, REPLY], "chat_template_kwargs": {"mood": "calm"}}
    found = show("{{ mood }} {{ strftime_now('%d %B') }}" + turns(), row, now=datetime.datetime(2001, 2, 3))
    assert found.startswith("calm 03 February<|turn|>")
    with pytest.raises(quipc.InputError, match="but not chat_template"):
        show(turns(), row | {"chat_template_kwargs": {"chat_template": "another"}})


def test_the_work_is_linear_in_the_turns(encode, monkeypatch):
    """Each call has a number and each result an id of its own, so no two gaps are alike."""
    template = turns(calls() + "{{ m.tool_call_id }}", end="<|end|>")
    rendered = []
    finetuning.after_call(monkeypatch, Template, "render", lambda _, chat: rendered.append(len(chat.turns)))
    costs = []
    for count in (50, 200):
        chat = [QUESTION]
        for n in range(count):
            chat += [
                say("assistant", "", tool_calls=[call("dip", {"tank": n})]),
                say("tool", "60", tool_call_id=f"c{n}"),
            ]
        rendered.clear()
        assert encode(template, chat, length=100_000)[0].labels > 10 * count
        costs.append(sum(rendered))
    assert costs[1] < 4.2 * costs[0]


def test_a_missing_or_refusing_template_and_a_missing_tokenizer(show, tmp_path):
    refusing = turns("{{ raise_exception('not that') if m.role == 'system' else m.content }}")
    for template, message in [(None, "--chat-template"), (refusing, "line 1: .*message 1, a system message: not that")]:
        with pytest.raises(quipc.InputError, match=message):
            show(template, DIALOGUE)
    with pytest.raises(quipc.InputError, match="--tokenizer"):
        finetuning.encode(finetuning.write_texts(tmp_path / "a.jsonl", 1), None)
