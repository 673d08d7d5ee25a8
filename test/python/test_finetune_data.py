"""From files to batches. Nothing here compiles."""

import csv
import gzip
import io
import json
import random
import tracemalloc

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

import finetuning
import quipc
from quipc._finetune import rows
from quipc._finetune.batches import BatchShape, Rows, TrainingBatches, choose_buckets, split
from quipc._finetune.corpus import read_corpus
from quipc._finetune.documents import IGNORED, Encoder

PAIRS = [
    {"prompt": 'Wind, "fresh";\tsea?\n', "completion": "Modéré | calm"},
    {"prompt": "Oil?", "completion": " sixty\n\ngallons"},
]
DIALOGUE = [
    {"role": "system", "content": "the lamp"},
    {"role": "user", "content": "assistant"},
    {"role": "assistant", "content": "assistant"},
    {"role": "user", "content": "oil?"},
    {"role": "assistant", "content": "sixty gallons"},
]


@pytest.fixture(scope="module")
def tokenizer():
    return finetuning.tokenizer()


@pytest.fixture
def read(tmp_path, tokenizer):
    def read(content, name="data.jsonl", length=200, tokenizer=tokenizer):
        path = tmp_path / name
        if name.endswith(".parquet") and isinstance(content, list):
            parquet.write_table(pyarrow.Table.from_pylist(content), path)
        elif isinstance(content, list):
            finetuning.write_rows(path, content)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_corpus([path], Encoder(tokenizer, finetuning.VOCABULARY, length), length, lambda _: None)

    return read


def marked(tokens, tokenizer):
    """The text, with the labelled parts in braces."""
    is_labelled = tokens[:, 1] != IGNORED
    assert (tokens[is_labelled, 0] == tokens[is_labelled, 1]).all()
    runs = np.split(tokens, np.flatnonzero(np.diff(is_labelled)) + 1)
    return "".join(("%s" if run[0, 1] == IGNORED else "{%s}") % tokenizer.decode(run[:, 0].tolist()) for run in runs)


def as_csv(records, delimiter=",", names=None):
    file = io.StringIO()
    writer = csv.writer(file, delimiter=delimiter, lineterminator="\n")
    writer.writerow(names or records[0])
    writer.writerows([v if isinstance(v, str) else json.dumps(v) for v in record.values()] for record in records)
    return file.getvalue()


JSON_LINES = "".join(f"{json.dumps(pair, ensure_ascii=False)}\n" for pair in PAIRS)
SAVED_FORMS = {
    "windows.jsonl": "\ufeff" + JSON_LINES.replace("\n", "\r\n\r\n"),
    "joined.NDJSON": "".join(f"\ufeff{line}" for line in JSON_LINES.splitlines()),
    "capitals.jsonl": JSON_LINES.replace('"prompt"', '"id": 1, "text": null, "Prompt "'),
    "lines.json": JSON_LINES,
    "array.json": json.dumps(PAIRS),
    "indented.jsonl": json.dumps(PAIRS, indent=2),
    "packed.jsonl.gz": gzip.compress(JSON_LINES.encode()),
    "plain.csv": as_csv(PAIRS),
    "excel.CSV": "\ufeffsep=;\r\n" + as_csv(PAIRS, ";", ["PROMPT", "Completion"]).replace("\n", "\r\n") + ";\r\n",
    "titled.csv": "Lighthouse, November\n\n" + as_csv(PAIRS, "|") + "\n\n",
    "joined.csv": as_csv(PAIRS[:1]) + as_csv(PAIRS[1:]),
    "spaced.csv": as_csv(PAIRS).replace(",completion", ", completion").replace(",M", ", M").replace('?,"', '?, "'),
    "tabs.tsv": as_csv(PAIRS, "\t"),
    "columns.parquet": [{"Prompt": pair["prompt"], "completion": pair["completion"], "id": 3} for pair in PAIRS],
}


@pytest.mark.parametrize("name", SAVED_FORMS)
def test_files_as_people_save_them_give_the_same_rows(read, tokenizer, name):
    corpus = read(SAVED_FORMS[name], name)
    assert [marked(tokens, tokenizer) for tokens in map(corpus.__getitem__, range(len(corpus)))] == [
        '<s>Wind, "fresh";\tsea?\n{Modéré | calm</s>}',
        "<s>Oil?{ sixty\n\ngallons</s>}",
    ]


@pytest.mark.parametrize("row", [{"messages": DIALOGUE}, {"input_ids": [5, 6, 7]}, {"text": "a, b"}], ids=str)
def test_every_format_holds_every_layout(read, row):
    digests = {read([row]).digest, read([row], "a.parquet").digest, read(as_csv([row]), "a.csv").digest}
    assert len(digests) == 1
    assert read([{"text": "other"}]).digest not in digests


def test_a_table_of_one_column_has_no_separator(read, tokenizer):
    assert marked(read("text\nwind, sea; oil\n", "a.csv")[0], tokenizer) == "<s>{wind, sea; oil</s>}"


GOOD = '{"text": "the lamp"}\n'
BAD_FILES = [
    ("a.jsonl", GOOD + "\n" + '{"text": "cut\n' + GOOD, "a.jsonl, line 3: it is not valid JSON"),
    ("a.jsonl", GOOD + '{"text": "cut', "line 2: it is not valid JSON: Unterminated string"),
    ("a.jsonl", GOOD + '{"txt": "a", "id": 1}', "line 2: it needs text, .* but it has txt, id"),
    ("a.jsonl", GOOD + '{"prompt": "a"}', "line 2: it needs .* but it has prompt"),
    ("a.jsonl", GOOD + '{"text": 7}', "line 2: text must be text, not 7"),
    ("a.jsonl", '{"text": "a", "Text": "b"}', "line 1: it has text twice"),
    ("a.jsonl", GOOD + '{"text": "\\ud83d"}', "line 2: .* half of a character"),
    ("a.jsonl", GOOD + '"the lamp"', "line 2: a row must be a JSON object"),
    ("a.jsonl", '{"text": ' + "[" * 100_000, "line 1: it cannot be read as JSON"),
    ("a.jsonl", (GOOD * 2 + '{"text": "é"}').encode("cp1252"), "line 3: it is not UTF-8"),
    ("a.jsonl", '{"input_ids": [1, 320]}', r"line 1: input_ids\[1\] is 320, but the model has 320 tokens"),
    ("a.jsonl", '{"input_ids": [1, -1]}', r"input_ids\[1\] is -1"),
    ("a.jsonl", '{"input_ids": [1, 2.5]}', r"input_ids\[1\] is 2.5"),
    ("a.jsonl", '{"input_ids": [1, 2], "labels": [-100, -1]}', r"labels\[1\] is -1"),
    ("a.jsonl", '{"input_ids": [1, 2], "labels": [1]}', "labels has 1 items, but input_ids has 2"),
    ("a.jsonl", '{"messages": [{"role": "gpt", "content": "a"}]}', "line 1, message 1: its role .* not 'gpt'"),
    ("a.jsonl", '{"messages": [{"from": "human", "value": "a"}]}', "needs role and content, but it has from, value"),
    ("a.jsonl", '{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "its content must be text"),
    ("a.jsonl", "\n\n", "there are no rows"),
    ("a.json", "[\n" + GOOD + ",\n" + GOOD + ",\n{}]", "line 6: it needs"),
    ("a.json", "[" + GOOD, "cut short"),
    ("a.jsonl.gz", gzip.compress(GOOD.encode())[:-9], "cannot be read"),
    ("a.csv", 'id,text\n1,"a\nb"\n2,c, d\n', "line 4: it has 3 fields, but the header has 2"),
    ("a.csv", "prompt,completion\na,b\nc\n", "line 3: it has 1 fields"),
    ("a.csv", 'text\na\n"b\nc\n', "line 3: its quotes do not match"),
    ("a.csv", "question,answer\na,b\n", "line 1: it needs a header .* 'question,answer'"),
    ("a.csv", "input_ids\n[1 2 3]\n", "line 2: input_ids must be a list in JSON"),
    ("a.txt", "the lamp".encode("utf-16"), "line 1: it is not UTF-8"),
    ("a.txt", "the lamp".encode("utf-16-le"), "line 1: it is not UTF-8"),
    ("a.parquet", [{"text": "a"}, {"text": None}], "a.parquet, row 2: it needs"),
    ("a.parquet", [{"body": "a"}], "needs the columns .* but it has body"),
    ("a.parquet", GOOD, "a.parquet cannot be read"),
    ("a.xlsx", "", "its name must end in one of"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD_FILES, ids=[case[2] for case in BAD_FILES])
def test_a_bad_row_is_reported_with_its_place(read, name, content, message):
    with pytest.raises(quipc.InputError, match=message):
        read(content, name)


def test_json_is_read_alike_wherever_its_blocks_end(read, monkeypatch):
    text = json.dumps([{"text": "é\U0001f600 " * n, "flag": False, "n": -1.5e3} for n in range(1, 9)])
    expected = read(text, "a.json").digest
    for size in range(1, 24):
        monkeypatch.setattr(rows, "_BLOCK_CHARACTERS", size)
        assert read(text, "a.json").digest == expected


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.csv", "a.txt"])
def test_large_files_stream(tmp_path, monkeypatch, name):
    monkeypatch.setattr(rows, "_BLOCK_CHARACTERS", 4096)
    records = [{"text": "lamp " * 400}] * 2000
    path = finetuning.write_rows(tmp_path / name, records)
    if name in ("a.json", "a.csv"):
        path.write_text(json.dumps(records) if name == "a.json" else as_csv(records))
    tracemalloc.start()
    count = sum(1 for _ in rows.read_rows(path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count > 600
    assert peak < path.stat().st_size / 10


@pytest.mark.parametrize("text", ["the lamp", "<s>the lamp", "the lamp</s>"])
def test_one_bos_and_a_labelled_eos_though_it_is_also_the_padding(read, tokenizer, text):
    corpus = read([{"text": text}, {"text": "the lamp was lit at dusk"}])
    assert marked(corpus[0], tokenizer) == "<s>{the lamp</s>}"
    batch = BatchShape(2, [16], packed=False).in_order(Rows(corpus, np.arange(2), None, None), 0).tensors
    ids = [*tokenizer("the lamp").input_ids, tokenizer.eos_token_id]
    assert batch["input_ids"][0, : len(ids)].tolist() == ids
    assert batch["targets"][0].tolist() == ids[1:] + [IGNORED] * (17 - len(ids))


def test_plain_text_is_one_document_cut_into_rows(read, tokenizer, monkeypatch):
    text = "\n".join(finetuning.sentences(30))
    monkeypatch.setattr(rows, "_BLOCK_CHARACTERS", 100)
    corpus = read("\ufeff\r\n" + text.replace("\n", "\r\n") + "\r\n\r\n", "a.txt", length=16)
    assert set(corpus.lengths[:-1]) == {16}
    assert corpus.truncated == 0
    assert tokenizer.decode(np.concatenate([corpus[i][:, 0] for i in range(len(corpus))])) == f"<s>{text}</s>"


def test_only_the_assistants_turns_have_labels(read, tokenizer):
    start = "<s><|turn|>system\nthe lamp</s>\n<|turn|>user\nassistant</s>\n<|turn|>assistant\n"
    end = "\n<|turn|>user\noil?</s>\n<|turn|>assistant\n{sixty gallons</s>}\n"
    respelled = [{"Role": m["role"].title(), "content": [{"type": "text", "text": m["content"]}]} for m in DIALOGUE]
    corpus = read(
        [
            {"messages": DIALOGUE, "prompt": "a column that chat data sets have too"},
            {"messages": respelled},
            {"prompt": DIALOGUE[:4], "completion": DIALOGUE[4:]},
            {"messages": [*DIALOGUE[:2], {**DIALOGUE[2], "weight": 0}, *DIALOGUE[3:]]},
        ]
    )
    both, last = start + "{assistant</s>}" + end, start + "assistant</s>" + end
    assert [marked(corpus[index], tokenizer) for index in range(4)] == [both, both, last, last]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        pytest.param(
            "{% for m in messages[1:] %}{% if m.role == 'user' %}[I]{{ messages[0].content if loop.revindex <= 2 }}"
            "{{ m.content }}[/I]{% else %}{{ m.content }} </s>{% endif %}{% endfor %}",
            "[I]assistant[/I]{assistant </s>}[I]the lampoil?[/I]{sixty gallons </s>}",
            id="system text moves to the last turn",
        ),
        pytest.param(
            "{% for m in messages[1:] %}{{ m.role[0] }}:{{ '<think/>' if loop.last and m.role == 'assistant' }}"
            "{{ m.content }}</s>{% endfor %}{{ 'a:' if add_generation_prompt }}",
            "u:assistant</s>a:{assistant</s>}u:oil?</s>a:{<think/>sixty gallons</s>}",
            id="only the last turn thinks",
        ),
    ],
)
def test_templates_that_rewrite_earlier_turns(read, template, expected):
    tokenizer = finetuning.tokenizer()
    tokenizer.chat_template = template
    assert marked(read([{"messages": DIALOGUE}], tokenizer=tokenizer)[0], tokenizer) == expected


def test_a_tool_call_is_labelled_through_the_token_that_ends_it(read):
    tokenizer = finetuning.tokenizer()
    tokenizer.chat_template = (
        "{{ tools[0].name }}{% for m in messages %}<|turn|>"
        "{{ m.tool_calls[0].name ~ '<s>' if m.tool_calls is defined else m.content ~ '</s>' }}{% endfor %}"
    )
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "dip"}]}
    messages = [DIALOGUE[3], call, {"role": "tool", "content": "60"}, DIALOGUE[4]]
    corpus = read([{"messages": messages, "tools": [{"name": "dip"}]}], "a.parquet", tokenizer=tokenizer)
    expected = "dip<|turn|>oil?</s><|turn|>{dip<s>}<|turn|>60</s><|turn|>{sixty gallons</s>}"
    assert marked(corpus[0], tokenizer) == expected


def test_a_missing_or_refusing_template_and_a_missing_tokenizer(read):
    tokenizer = finetuning.tokenizer()
    for template, message in [(None, "--chat-template"), ("{{ raise_exception('no system') }}", "line 1: .*no system")]:
        tokenizer.chat_template = template
        with pytest.raises(quipc.InputError, match=message):
            read([{"messages": DIALOGUE}], tokenizer=tokenizer)
    with pytest.raises(quipc.InputError, match="--tokenizer"):
        read([{"text": "a"}], tokenizer=None)


def test_given_ids_keep_their_labels_and_lose_their_padding(read):
    row = {"input_ids": [0, 5, 6, 7, 0], "labels": [0, 5, -100, 9, 0], "attention_mask": [0, 1, 1, 1, 0]}
    assert read([row], tokenizer=None)[0].tolist() == [[5, -100], [6, -100], [7, 9]]


def test_truncated_and_label_free_rows_are_counted(read):
    long = "the lamp " * 20
    label_free = [{"text": " "}, {"prompt": "a", "completion": ""}, {"messages": DIALOGUE[:2]}, {"input_ids": [4]}]
    corpus = read([{"text": long}, {"text": "a"}, {"prompt": long, "completion": "a"}, *label_free], length=8)
    assert (corpus.lengths.tolist(), corpus.truncated, corpus.label_free, corpus.labels_cut_off) == ([8, 3], 1, 5, 1)
    assert corpus[0][-1, 0] != 0  # a text that was cut has not ended
    with pytest.raises(quipc.InputError, match="none of the 4 rows has a label"):
        read(label_free)
    with pytest.raises(quipc.InputError, match="Raise --seq-len"):
        read([{"prompt": long, "completion": "a"}], length=8)


def documents_of(tensors):
    """Recovers each document from a batch, and checks that its targets are its own next tokens."""
    for ids, targets in zip(tensors["input_ids"].tolist(), tensors["targets"].tolist(), strict=True):
        start = 0
        while start < len(ids) and targets[start] != IGNORED:
            end = targets.index(IGNORED, start) + 1
            assert targets[start : end - 1] == ids[start + 1 : end]
            yield start, tuple(ids[start:end])
            start = end
        assert set(targets[start:]) <= {IGNORED}


@pytest.mark.parametrize("pack_to", [None, 64])
def test_each_epoch_has_every_document_once_over_all_ranks(read, pack_to):
    generator = random.Random(0)
    documents = [tuple(generator.choices(range(1, 320), k=generator.randint(2, 64))) for _ in range(500)]
    corpus = read([{"input_ids": ids} for ids in documents])
    kept, held_out = split(500, 23, seed=3)
    assert sorted([*kept, *held_out]) == list(range(500))
    arranged = Rows(corpus, kept, pack_to, 3)
    assert not pack_to or arranged.lengths.mean() > 0.95 * pack_to
    shapes = [BatchShape(6, [48, 56, 64], bool(pack_to), rank, 2) for rank in range(2)]
    ranks = [TrainingBatches(arranged, shape, 3, shuffle=True) for shape in shapes]
    epochs = []
    for epoch in range(2):
        epochs.append([])
        for step in range(epoch * ranks[0].per_epoch, (epoch + 1) * ranks[0].per_epoch):
            batches = [rank[step] for rank in ranks]
            assert {batch.tensors["input_ids"].shape for batch in batches} in [{(3, n)} for n in (48, 56, 64)]
            found = [entry for batch in batches for entry in documents_of(batch.tensors)]
            assert batches[0].tokens == sum(len(ids) for _, ids in found) == batches[0].labels + len(found)
            if pack_to:
                assert sum(int((batch.tensors["position_ids"] == 0).sum()) for batch in batches) >= len(found)
            epochs[-1] += [ids for _, ids in found]
        assert sorted(epochs[-1]) == sorted(documents[index] for index in kept)
    assert epochs[0] != epochs[1]


def test_buckets_are_compiled_only_where_they_pay():
    lengths = np.array([100] * 95 + [1000] * 5)
    assert choose_buckets(lengths, 1024, batch_size=8, steps=1000) == [128, 1024]
    assert choose_buckets(lengths, 1024, batch_size=8, steps=50) == [1024]
    assert choose_buckets(lengths, 1024, batch_size=128, steps=1000) == [1024]
