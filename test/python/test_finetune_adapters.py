"""`quipc finetune` with DoRA, with new tokens, and from an adapter."""

import json

import peft
import pytest
import safetensors.torch
import torch
import transformers

import eager
import finetuning
from finetuning import finetune, logged
from quipc._command.settings import parse_settings

FAST = "--steps 2 --lr 1e-2 --warmup 0 --save-every 0 --precision fp32"


def load(folder):
    kind = peft.AutoPeftModelForCausalLM if (folder / "adapter_config.json").exists() else None
    return (kind or transformers.AutoModelForCausalLM).from_pretrained(folder)


def stock_loss(folder, text):
    ids = transformers.AutoTokenizer.from_pretrained(folder)(f"{text}</s>", return_tensors="pt").input_ids
    return load(folder)(input_ids=ids, labels=ids).loss.item()


def train_on(text, start, out, options, device="cpu"):
    data = finetuning.write_rows(out.with_suffix(".jsonl"), [{"text": text}])
    assert finetune(start, data, out, f"{FAST} --batch-size 1 --validation-data {data} {options}", device) == 0
    return logged(out, "validation_loss")


def test_dora_over_a_quantized_base_is_verified_and_merged(tmp_path, out, device):
    base, text = finetuning.save_model(tmp_path / "base"), "the lamp was lit at dusk"
    losses = train_on(text, base, out, "--lora 2 --dora --quantize nf4 --merge --verify", device)
    assert any("magnitude" in name for name in safetensors.torch.load_file(out / "adapter/adapter_model.safetensors"))
    assert losses[2] < losses[0] - 0.5
    assert stock_loss(out, text) == pytest.approx(losses[2], 1e-4)


@pytest.mark.parametrize("is_tied", [False, True])
def test_only_the_rows_of_new_tokens_train_and_go_on_training(tmp_path, out, device, is_tied):
    size, text = len(finetuning.tokenizer()), "<|turn|>the lamp<|lit|> was<|lit|>"
    base = finetuning.save_model(tmp_path / "base", vocab_size=size, tie_word_embeddings=is_tied)
    first = train_on(text, base, out, "--lora 2 --new-tokens <|lit|> <|turn|> --verify", device)
    assert transformers.AutoTokenizer.from_pretrained(out).encode("<|lit|>", add_special_tokens=False) == [size]
    assert stock_loss(out, text) == pytest.approx(first[2], 1e-4)

    second = train_on(text, out, merged := tmp_path / "merged", "--merge", device)
    assert second[0] == pytest.approx(first[2], 1e-4)
    assert stock_loss(merged, text) == pytest.approx(second[2], 1e-4)
    for end in ("get_input_embeddings", "get_output_embeddings"):
        before, after = (getattr(load(folder), end)().weight for folder in (base, merged))
        is_changed = (after != torch.cat([before, before.mean(0, keepdim=True)])).any(1)
        assert is_changed.nonzero().flatten().tolist() == [2, size]


def test_an_adapter_keeps_the_whole_embeddings_that_it_came_with(tmp_path, out):
    base, start, text = finetuning.save_model(tmp_path / "base"), tmp_path / "start", "the lamp<|lit|>"
    model, tokenizer = load(base), finetuning.tokenizer()
    tokenizer.add_tokens([*(f"<{index}>" for index in range(finetuning.VOCABULARY - len(tokenizer))), "<|lit|>"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    adapted = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", modules_to_save=["norm"]))
    adapted.save_pretrained(start, save_embedding_layers=True)
    tokenizer.save_pretrained(start)
    losses = train_on(text, base, out, f"--adapter {start}")
    eager.assert_close([stock_loss(folder, text) for folder in (start, out)], [losses[0], losses[2]], 1e-4)


def test_what_does_not_fit_is_named(tmp_path, out, capsys):
    base, deeper = (finetuning.save_model(tmp_path / f"base{n}", num_hidden_layers=n) for n in (1, 2))
    data = finetuning.write_texts(tmp_path / "a.jsonl", 4)
    adapters = {"one": (base, peft.LoraConfig()), "two": (deeper, peft.LoraConfig()), "ia3": (base, peft.IA3Config())}
    for name, (folder, config) in adapters.items():
        peft.get_peft_model(load(folder), config).save_pretrained(tmp_path / name)
    for model, options, message in [
        (deeper, f"--adapter {tmp_path}/one", "it lacks base_model.model.model.layers.1."),
        (base, f"--adapter {tmp_path}/two", "the model has no place for base_model.model.model.layers.1."),
        (base, f"--adapter {tmp_path}/ia3", "is no LoRA adapter"),
        (base, f"--adapter {tmp_path}/one --out {tmp_path}/one --overwrite", "which this run reads"),
        (base, "--new-tokens a", "has it as an ordinary one"),
    ]:
        assert finetune(model, data, out, options) == 1
        assert message in capsys.readouterr().err
    assert not out.exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("base --dora", "--dora needs --lora"),
        ("base --adapter a --lora 4", "settings of its own, so leave out --lora"),
        ("--adapter a", "does not name a base model"),
        ("base --dpo --pack", "cannot go with --pack"),
        ("base --dpo-beta 1", "needs --dpo"),
        ("base --plan-page a.jsonl", "ends in .html"),
    ],
)
def test_options_that_conflict_are_named(capsys, options, message):
    with pytest.raises(SystemExit):
        parse_settings([*options.split(), "--data=a", "--out=b"])
    assert message in capsys.readouterr().err


def test_an_adapters_folder_stands_for_it_and_its_base(tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "base"}))
    rest = ["--data=a", "--out=b"]
    assert parse_settings([str(tmp_path), *rest]) == parse_settings(["base", f"--adapter={tmp_path}", *rest])
