"""`quipc finetune --dpo`: its data, and its steps against a plain loop."""

import copy
import csv
import json

import numpy as np
import peft
import pytest
import torch
import transformers
from torch.nn import functional as F

import eager
import finetuning
import quipc
from finetuning import finetune, logged, marked, say
from quipc._data.corpus import read_corpus
from quipc._data.fields import Columns
from quipc._data.pairs import PairEncoder
from quipc._data.sources import find_source

ASKED, YES, NO = say("user", "lit?"), say("assistant", "at dusk"), say("assistant", "at dawn")
CHAT = "<s><|turn|>user\nlit?</s>\n<|turn|>assistant\n{%s</s>}\n"


@pytest.fixture(scope="module")
def tokenizer():
    return finetuning.tokenizer()


@pytest.fixture
def read(tmp_path, tokenizer):
    def read(rows, name="a.jsonl", length=100, **columns):
        path = finetuning.write_rows(tmp_path / name, rows)
        if name.endswith(".csv"):
            cells = [[v if isinstance(v, str) else json.dumps(v) for v in row.values()] for row in rows]
            with path.open("w", newline="") as file:
                csv.writer(file).writerows([list(rows[0]), *cells])
        encoder = PairEncoder(tokenizer, finetuning.VOCABULARY, length, columns=Columns(columns, has_pairs=True))
        return read_corpus([find_source(str(path), ("train",))], encoder, length, lambda _: None)

    return read


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [ASKED], "chosen": [YES], "rejected": [NO]},
        {"prompt": [ASKED], "chosen": "at dusk", "rejected": "at dawn"},
        {"prompt": "lit?", "chosen": [YES], "rejected": [NO]},
        {"chosen": [ASKED, YES], "rejected": [{"from": "Human", "value": "lit?"}, NO]},
        {"prompt": "lit?", "chosen": [ASKED, YES], "rejected": [ASKED, NO], "messages": [ASKED, YES], "score": 8},
        {"instruction": "lit?", "input": "", "chosen": "at dusk", "rejected": "at dawn"},
        {"conversations": [{"from": "human", "value": "lit?"}], "chosen": YES, "rejected": NO},
        {"input": {"messages": [ASKED], "tools": []}, "preferred_output": [YES], "non_preferred_output": [NO]},
    ],
)
def test_every_form_of_a_chats_pair_gives_the_same_tokens(read, tokenizer, row, name):
    corpus = read([row], name)
    assert [marked(corpus[index], tokenizer) for index in range(len(corpus))] == [CHAT % "at dusk", CHAT % "at dawn"]


def test_only_what_follows_the_prompt_has_labels(read, tokenizer):
    corpus = read(
        [
            {"prompt": "the lamp", "chosen": " was lit", "rejected": " was"},
            {"chosen": "the lamp was lit", "rejected": "the lamp was"},
            {"chosen": [ASKED, NO, ASKED, YES], "rejected": [ASKED, NO, ASKED, NO]},
            {"prompt_ids": [5, 6], "chosen_ids": [7], "rejected_ids": [8, 9]},
        ]
    )
    texts = [marked(corpus[index], tokenizer) for index in range(6)]
    assert texts[:4] == ["<s>the lamp{ was lit</s>}", "<s>the lamp{ was</s>}"] * 2
    assert texts[4].count("{") == 1
    assert texts[4].endswith("{at dusk</s>}\n")
    assert [corpus[index][:, 1].tolist() for index in (6, 7)] == [[-100, -100, 7], [-100, -100, 8, 9]]


def test_a_pair_is_left_out_whole(read):
    pairs = [(" was", " lit"), (" was", " was"), (" was", " "), (" oil" * 9 + " was", " oil" * 9 + " lit")]
    corpus = read([{"prompt": "the", "chosen": chosen, "rejected": rejected} for chosen, rejected in pairs], length=8)
    assert len(corpus) == 2
    assert list(corpus.left_out) == [
        "their replies are the same",
        "a reply is empty",
        "--seq-len cuts them off before the replies differ",
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "lit?", "chosen": "at dusk", "rejected": "at dawn"}, "no prompt.*instruction=COLUMN"),
        ({"task": "lit?", "chosen": "Yes", "rejected": "No"}, "no prompt"),
        ({"chosen": [YES], "rejected": [NO]}, "no prompt"),
        ({"prompt": "lit?", "chosen": "at dusk"}, "it needs chosen and rejected"),
        ({"prompt": "lit?", "chosen": "at dusk", "rejected": [NO]}, "must both be text, or both be messages"),
        (
            {"chosen": [ASKED, YES], "rejected": [say("user", "out?"), NO]},
            "the same up to a reply, but chosen message 1",
        ),
        ({"prompt": "out?", "chosen": [ASKED, YES], "rejected": [ASKED, NO]}, "do not hold its prompt"),
        ({"messages": [ASKED, YES], "chosen": [YES], "rejected": [NO]}, "must end before the reply"),
        ({"system": "Be brief", "prompt": "lit?", "chosen": "a", "rejected": "b"}, "instruction=prompt makes one"),
        ({"prompt": [ASKED], "chosen": [YES], "rejected": [{"role": "robot"}]}, "rejected message 1"),
    ],
)
def test_a_row_that_is_no_pair_is_named(read, row, message):
    with pytest.raises(quipc.InputError, match=f"line 1.*{message}"):
        read([row])


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return finetuning.save_model(tmp_path_factory.mktemp("base"))


def write_pairs(path, count):
    """One long row leaves so much padding that joining pays."""
    rng = np.random.default_rng(count)
    sizes = [(3, 40, 5), *rng.integers(1, 7, (count - 1, 3))]
    names = ("prompt_ids", "chosen_ids", "rejected_ids")
    rows = [{n: rng.integers(3, 300, size).tolist() for n, size in zip(names, own, strict=True)} for own in sizes]
    return finetuning.write_rows(path, rows), rows


def plain_dpo(model, reference, rows, beta):
    def score(model, side):
        def one(prompt, reply):
            logits = model(input_ids=torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
            return -F.cross_entropy(logits, torch.tensor(reply), reduction="sum")

        return torch.stack([one(row["prompt_ids"], row[f"{side}_ids"]) for row in rows])

    own = [score(model, side) for side in ("chosen", "rejected")]
    chosen, rejected = (
        beta * (own[i] - score(reference, side).detach()) for i, side in enumerate(("chosen", "rejected"))
    )
    metrics = {"accuracy": own[0] > own[1], "reward_accuracy": chosen > rejected, "chosen_reward": chosen}
    return -F.logsigmoid(chosen - rejected).mean(), {name: v.float().mean().item() for name, v in metrics.items()}


@pytest.mark.parametrize("way", ["joined", "padded"])
def test_steps_and_validation_follow_a_plain_loop(base, tmp_path, out, device, capsys, way):
    """The padded run goes on from an adapter, which is then its reference."""
    (data, rows), (held_out, others) = write_pairs(tmp_path / "a.jsonl", 11), write_pairs(tmp_path / "b.jsonl", 5)
    model, start = transformers.AutoModelForCausalLM.from_pretrained(base), base
    options = "--dpo --dpo-beta 0.3 --lr 1e-3 --schedule constant --warmup 0 --no-shuffle --precision fp32"
    options += f" --steps 3 --validation-data {held_out} --save-every 0"
    if way == "padded":
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
        model.save_pretrained(start := tmp_path / "adapter")
        options += " --buckets 48 --micro-batches 2"
    assert finetune(start, data, out, options, device) == 0
    assert f"ows are {way}" in capsys.readouterr().out

    reference, optimizer = copy.deepcopy(model), torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0)
    for step, batch in enumerate([rows[:8], rows[8:], rows[:8]], 1):
        optimizer.zero_grad()
        loss, metrics = plain_dpo(model, reference, batch, 0.3)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        eager.assert_close([logged(out, name)[step] for name in ("loss", "grad_norm")], [loss.item(), norm], 1e-3)
    assert {name: logged(out, name)[3] for name in metrics} == pytest.approx(metrics, 1e-3)
    loss, metrics = plain_dpo(model, reference, others, 0.3)
    metrics["loss"] = loss.item()
    assert {name: logged(out, f"validation_{name}")[3] for name in metrics} == pytest.approx(metrics, 1e-3, 1e-4)
    assert list(logged(out, "reward_accuracy")) == [2, 3]
    assert 0 not in logged(out, "validation_reward_accuracy")
    saved = (peft.AutoPeftModelForCausalLM if way == "padded" else transformers.AutoModelForCausalLM).from_pretrained(
        out
    )
    eager.assert_close(*(torch.tensor(finetuning.probe_logits(each)) for each in (saved, model)), 1e-3)


def test_a_rounded_model_is_measured_against_the_same_reference(base, tmp_path, out, capsys):
    data, _ = write_pairs(tmp_path / "a.jsonl", 8)
    options = f"--dpo --lora 2 --lr 1e-2 --steps 2 --validation-data {data} --merge --dtype fp16 --precision fp32"
    assert finetune(base, data, out, f"{options} --devices cpu,cpu") == 0
    trained, measured = logged(out, "validation_loss")[2], capsys.readouterr().out.split("own validation loss is ")[1]
    assert trained < 0.65
    assert float(measured.split()[0]) == pytest.approx(trained, abs=5e-3)
