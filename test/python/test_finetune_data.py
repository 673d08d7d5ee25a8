"""From files to batches. Nothing here compiles."""

import csv
import gzip
import io
import json
import tracemalloc

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

import finetuning
import quipc
from finetuning import marked
from quipc._data import arrow, rows, tables
from quipc._data.batches import Collator
from quipc._data.buckets import Shape
from quipc._data.documents import Encoder
from quipc._data.fields import Columns
from quipc._data.layouts import IGNORED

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
    def read(content, name="data.jsonl", length=200, tokenizer=tokenizer, columns=None):
        path = tmp_path / name
        if name.endswith(".parquet") and isinstance(content, list):
            parquet.write_table(pyarrow.Table.from_pylist(content), path)
        elif isinstance(content, list):
            finetuning.write_rows(path, content)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return finetuning.encode(path, tokenizer, length, columns=Columns(columns))[0]

    return read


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
    "wrapped.json": json.dumps({"version": 1, "data": PAIRS}),
    "indexed.csv": as_csv([{"": "0", **pair} for pair in PAIRS]),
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
    assert len(read("text\nimage\ntext\n", "a.csv")) == 2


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
    ("a.jsonl", '{"messages": [{"role": "cook", "content": "a"}]}', "line 1, message 1: its role .* not 'cook'"),
    ("a.jsonl", '{"messages": [{"who": "human", "said": "a"}]}', "needs role and content, but it has who, said"),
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
    ("a.csv", "question,answer,kind\nWhat?,It,text\nWho?,He,code\n", "it needs a header"),
    ("a.csv", "question,answer\n\nWhat?,text\n\nWho?,He\n", "it needs a header"),
    ("a.csv", "question,answer\nprompt,completion\nWho?,He\n", "it needs a header"),
    ("a.csv", "question,answer\nName two,code;text\nWho?,He\n", "it needs a header"),
    ("a.csv", ",word\n0,text\n1,code\n", "it needs a header"),
    ("a.csv", "word\ntext\ncode\n", "it needs a header"),
    ("a.tsv", 'text\n"Come in\nand sit."\n', "line 2: a quote opens here"),
    ("a.tsv", 'prompt\tcompletion\na\t"b\nc\td"\ne\t"f\ng"\n', "line 2: a quote opens here"),
    ("a.csv", "prompt,completion\n\"[{'role': 'user'}\n {'role': 'user'}]\",a\n", "prompt must be a list in JSON"),
    ("a.jsonl", '{"input_ids": [1, 2], "completion_mask": [1]}', "completion_mask has 1 items"),
    ("a.jsonl", '{"input_ids": [1, 2], "loss_mask": [1, 2]}', r"loss_mask\[1\] is 2"),
    ("a.jsonl", '{"input_ids": [1, 2], "seq_lengths": [3]}', "seq_lengths add up to 3"),
    ("a.jsonl", '{"text": "a", "assistant_masks": [1]}', "assistant_masks, which needs input_ids"),
    ("a.jsonl", '{"text": "a", "weight": 0.5}', "weight, which must be 0 or 1"),
    ("a.jsonl", '{"text": "a", "images": ["a.png"]}', "images, but only text"),
    ("a.jsonl", '{"prompt": "a", "completion": "b", "label": 1}', "label, which must be true .* --columns label="),
    ("a.jsonl", '{"prompt": "a", "completion": "b", "label": false}', "left out, because their label is false"),
    ("a.jsonl", '{"prompt": "a", "completion": "b", "system": "c"}', "system, which only a chat can hold"),
    ("a.jsonl", '{"conversations": [], "chosen": "a", "rejected": "b"}', "chosen, as preference data"),
    ("a.jsonl", '{"messages": [{"role": "assistant", "content": "a", "weight": 2}]}', "its weight must be 0 or 1"),
    ("a.jsonl", '{"messages": ' + "[" * 700 + "]" * 700 + "}", "nested too deeply: a row may have 100 levels"),
    ("a.csv", "messages\n" + "[" * 5000 + "]" * 5000, "line 2: it is nested too deeply"),
    ("a.jsonl", json.dumps({"messages": [DIALOGUE[1]] * 10_001}), "too many messages: 10,001"),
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
    batch = Collator(has_positions=False).build([[corpus[0]], [corpus[1]]], Shape(2, 16)).tensors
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


@pytest.mark.parametrize(
    "lines",
    [
        ['Say it\t"Come in', "Oil?\tsixty", 'End it\tand sit."'],
        ['Say it\t"Come in"', "Oil?\tsixty"],
        ['Say it\t"Come in," he said', 'Size?\t5" wide'],
    ],
)
def test_quotes_in_plain_tsv_are_text(read, tokenizer, lines):
    corpus = read("\n".join(["prompt\tcompletion", *lines]), "a.tsv")
    expected = ["<s>{}{{{}</s>}}".format(*line.split("\t")) for line in lines]
    assert [marked(corpus[index], tokenizer) for index in range(len(corpus))] == expected


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.parquet"])
def test_a_row_beyond_the_limit_is_refused(read, monkeypatch, name):
    for module in (rows, tables, arrow):
        monkeypatch.setattr(module, "MOST_ROW_CHARACTERS", 1000)
    monkeypatch.setattr(rows, "_BLOCK_CHARACTERS", 64)
    records = [{"text": "lamp\n" * 150}] * 3
    assert len(read(as_csv(records) if name == "a.csv" else records, name)) == 3
    records.append({"text": "lamp\n" * 300})
    with pytest.raises(quipc.InputError, match=r"(line 4|line 455|row 4): it is too long"):
        read(as_csv(records) if name == "a.csv" else records, name)


@pytest.mark.parametrize("word", ["lamp ", "é", " " * 40 + "oil"])
def test_only_the_beginning_of_a_long_row_is_tokenized(read, tokenizer, monkeypatch, word):
    expected, sizes = tokenizer(word * 2000).input_ids[:50], []
    finetuning.after_call(monkeypatch, Encoder, "_tokenize", lambda _, texts: sizes.extend(map(len, texts)))
    corpus = read([{"text": word * 100_000}, {"prompt": word * 100_000, "completion": "a"}], length=50)
    assert corpus[0][:, 0].tolist() == expected
    assert (corpus.truncated, corpus.labels_cut_off) == (1, 1)
    assert sum(sizes) < 10_000


@pytest.mark.parametrize("mask", ["completion_mask", "assistant_masks", "loss_mask"])
def test_a_mask_beside_ids_chooses_the_labels(read, mask):
    row = {"input_ids": [5, 6, 7, 8], mask: [0, False, 1.0, 1]}
    assert read([row], tokenizer=None)[0][:, 1].tolist() == [-100, -100, 7, 8]
    assert read([row | {"labels": [5, 6, -100, 8]}], tokenizer=None)[0][:, 1].tolist() == [-100, -100, -100, 8]


@pytest.mark.parametrize(
    "marks", [{"seq_lengths": [2, 3]}, {"position_ids": [0, 1, 0, 1, 2]}, {"attention_mask": [1, 1, 2, 2, 2]}], ids=str
)
def test_a_row_that_was_packed_is_its_documents(read, marks):
    corpus = read([{"input_ids": [5, 6, 7, 8, 9], **marks}], tokenizer=None)
    assert [corpus[index][:, 1].tolist() for index in range(len(corpus))] == [[-100, 6], [-100, 8, 9]]


@pytest.mark.parametrize(
    "column", [{"label": [True, False]}, {"kto_tag": ["TRUE", "False"]}, {"weight": [1, 0]}], ids=str
)
def test_rows_that_are_marked_as_bad_are_left_out_and_counted(read, column):
    ((name, values),) = column.items()
    records = [pair | {name: value} for pair, value in zip(PAIRS, values, strict=True)]
    for corpus in (read(records), read(records, "a.parquet"), read(as_csv(records), "a.csv")):
        assert corpus.digest == read(PAIRS[:1]).digest
        assert f"1 left out because their {name} is" in str(corpus)
    assert len(read(records, columns={name: ""})) == 2


def test_columns_maps_names_and_chooses_the_layout(read):
    records = [{"Question": pair["prompt"], "prompt": pair["completion"], "input_ids": [1]} for pair in PAIRS]
    columns = {"prompt": "question", "completion": "prompt"}
    for content, name in [(records, "a.jsonl"), (records, "a.parquet"), (as_csv(records), "a.csv")]:
        assert read(content, name, columns=columns).digest == read(PAIRS).digest
    for wrong, message in [
        ({"prompt": "query"}, "needs query and completion"),
        ({"question": "prompt"}, "question is no field"),
        ({"system": "persona"}, "no row has that column"),
    ]:
        with pytest.raises(quipc.InputError, match=message):
            read(PAIRS, columns=wrong)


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
