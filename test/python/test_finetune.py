"""`quipc finetune` against plain PyTorch loops, and its results in stock transformers and PEFT."""

import json
import math
import re
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from torch.nn import functional as F
from transformers.optimization import Adafactor

import eager
import finetuning
import quipc
from finetuning import finetune, logged
from quipc._command import saving
from quipc._command.learner import Learner
from quipc._command.loop import Loop


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return finetuning.save_model(tmp_path_factory.mktemp("base"))


@pytest.fixture
def texts(tmp_path):
    return finetuning.write_texts(tmp_path / "texts.jsonl", 24)


@pytest.fixture
def seen(monkeypatch):
    """The batches of each step, the initial weights that train, and the logits just before saving."""
    seen = {"batches": []}
    save = saving.Saver.save

    def note_logits(saver, folder):
        seen["logits"] = finetuning.probe_logits(saver._learner.model)
        saver._learner.model.train()
        save(saver, folder)

    def note_weights(learner, *_):
        seen["initial"] = {name: weight.detach().cpu().clone() for name, weight in learner.trainable.items()}

    finetuning.after_call(monkeypatch, quipc.Trainer, "step", lambda _, batch: seen["batches"].append(batch))
    finetuning.after_call(monkeypatch, Learner, "make_optimizers", note_weights)
    monkeypatch.setattr(saving.Saver, "save", note_logits)
    return seen


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def padded(documents):
    ids = torch.nn.utils.rnn.pad_sequence([torch.as_tensor(ids) for ids in documents], True, -100)
    return {"input_ids": ids.clamp(min=0), "attention_mask": ids >= 0, "labels": ids}


def plain_loop(model, batches, optimizer, scheduler):
    losses, norms = [], []
    for batch in batches:
        optimizer.zero_grad()
        loss = model.train()(**batch).loss
        loss.backward()
        norms.append(float(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)))
        losses.append(loss.item())
        optimizer.step()
        scheduler.step()
    return losses, norms


@pytest.mark.parametrize("name", ["adamw-8bit", "adafactor", "muon"])
def test_each_optimizer_follows_a_plain_loop(base, texts, out, seen, name):
    options = f"--optimizer {name} --steps 3 --lr 3e-3 --schedule constant --warmup 0 --validation 0 --no-shuffle"
    assert finetune(base, texts, out, options) == 0
    model, settings = load(base), {"lr": 3e-3, "weight_decay": 0.0}
    hidden = [weight for key, weight in model.named_parameters() if "proj" in key]
    others = [weight for key, weight in model.named_parameters() if "proj" not in key]
    optimizers = {
        "adamw-8bit": [quipc.AdamW8bit(hidden + others, **settings)],
        "adafactor": [Adafactor(hidden + others, **settings, scale_parameter=False, relative_step=False)],
        "muon": [
            torch.optim.Muon(hidden, **settings, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(others, **settings),
        ],
    }[name]
    tokenizer = finetuning.tokenizer()
    documents = [[*ids, tokenizer.eos_token_id] for ids in tokenizer(finetuning.sentences(24)).input_ids]
    for batch in (padded(documents[start : start + 8]) for start in (0, 8, 16)):
        model.zero_grad()
        model.train()(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.step()
    ours, theirs = (
        {key: weight - seen["initial"][key] for key, weight in own.named_parameters()} for own in (load(out), model)
    )
    eager.assert_close(ours, theirs, 0.05 if name == "muon" else 0.01)


def assert_follows(out, losses, norms):
    np.testing.assert_allclose(list(logged(out, "loss").values()), losses, rtol=1e-4)
    np.testing.assert_allclose(list(logged(out, "grad_norm").values()), norms, rtol=1e-3)


def assert_stock_loads(folder, seen, base):
    logits = finetuning.in_new_process(finetuning.stock_logits, folder)
    np.testing.assert_allclose(logits, seen["logits"], atol=1e-4, equal_nan=False)
    assert np.abs(logits - finetuning.probe_logits(load(base))).max() > 0.05


def test_full_training_follows_pytorch_through_short_last_batches(base, tmp_path, out, seen, device, capsys):
    """10 rows in batches of 4, each of 4 micro-batches: an epoch ends with two that have no label."""
    data, held_out = finetuning.write_texts(tmp_path / "a.jsonl", 10), finetuning.write_texts(tmp_path / "b.jsonl", 13)
    options = (
        "--epochs 2 --batch-size 4 --micro-batches 4 --no-shuffle --lr 3e-3 --warmup 2 --weight-decay 0.5 "
        f"--precision fp32 --validation-data {held_out} --tensorboard"
    )
    assert finetune(base, data, out, options, device) == 0

    tokenizer, model = finetuning.tokenizer(), load(base)
    documents = [[*ids, tokenizer.eos_token_id] for ids in tokenizer(finetuning.sentences(13)).input_ids]
    matrices, vectors = ([p for p in model.parameters() if p.dim() == dim] for dim in (2, 1))
    optimizer = torch.optim.AdamW(
        [{"params": matrices}, {"params": vectors, "weight_decay": 0}], 3e-3, weight_decay=0.5
    )
    batches = [padded(documents[:10][start : start + 4]) for start in (0, 4, 8)] * 2
    scheduler = transformers.get_cosine_schedule_with_warmup(optimizer, 2, 6)
    assert_follows(out, *plain_loop(model, batches, optimizer, scheduler))
    assert logged(out, "validation_loss")[6] == pytest.approx(model(**padded(documents)).loss.item(), rel=1e-4)
    assert list(logged(out, "tokens").values()) == [int(batch["attention_mask"].sum()) for batch in batches]
    assert_stock_loads(out, seen, base)

    printed = capsys.readouterr().out
    assert f"<s>[[{finetuning.sentences(1)[0]}</s>]]" in printed
    assert "trainable tensors" in printed
    assert (out / "loss.png").read_bytes().startswith(b"\x89PNG")
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(out / "tensorboard")).Reload().Scalars("loss")
    assert {event.step: event.value for event in events} == pytest.approx(logged(out, "loss"))


def unpacked(batch):
    """Each document in a row of its own."""
    starts = (batch["position_ids"].flatten() == 0).nonzero().flatten()[1:]
    pieces = zip(*(batch[name].flatten().tensor_split(starts) for name in ("input_ids", "targets")), strict=True)
    return padded([ids[: int((targets != -100).sum()) + 1] for ids, targets in pieces if (targets != -100).any()])


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_packed_lora_follows_pytorch_on_separate_documents(tmp_path, texts, out, seen, device, kind, monkeypatch):
    base = finetuning.save_model(tmp_path / "base", kind, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    monkeypatch.chdir(tmp_path)  # the adapter must find its base from elsewhere too
    options = "--lora 4 --pack --seq-len 48 --batch-size 2 --steps 6 --lr 1e-2 --schedule linear --precision fp32"
    assert finetune("base", texts, out, f"{options} --validation 0 {'--merge' * (kind == 'gpt2')}", device) == 0
    monkeypatch.chdir(out)

    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", fan_in_fan_out=kind == "gpt2")
    model = peft.get_peft_model(load(base), config)
    assert not model.load_state_dict(seen["initial"], strict=False).unexpected_keys
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, weight_decay=0)
    batches = list(map(unpacked, seen["batches"]))
    assert len(batches[0]["input_ids"]) > 2
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 0, 6)
    assert_follows(out, *plain_loop(model, batches, optimizer, scheduler))
    assert (out / "adapter_config.json").exists() != (out / "config.json").exists() == (kind == "gpt2")
    assert_stock_loads(out, seen, base)


def test_packed_documents_are_apart_on_the_fused_attention_path(base, texts, out, device, monkeypatch):
    checked = []

    def check(trainer, batch):
        (plan,) = trainer.plan.devices
        assert plan.fused_attentions
        assert not plan.general_attentions
        end = int((batch["position_ids"][0] == 0).nonzero()[1])
        assert batch["targets"][0, end - 1] == -100
        later = {**batch, "targets": batch["targets"].where(torch.arange(64) >= end, -100)}

        def gradients_after_changing(position):
            ids = batch["input_ids"].clone()
            ids[0, position] += 1
            return torch.cat([g.flatten() for g in trainer.gradients({**later, "input_ids": ids}).values()])

        first, second, own = map(gradients_after_changing, (0, end - 1, end))
        checked.append((torch.equal(first, second), torch.equal(first, own)))

    finetuning.after_call(monkeypatch, quipc.Trainer, "step", check)
    options = "--pack --seq-len 64 --batch-size 1 --steps 1 --precision bf16 --deterministic --validation 0 --verify"
    assert finetune(base, texts, out, options, device) == 0
    assert checked == [(True, False)]


@pytest.mark.parametrize("kind", ["bloom", "opt"])
def test_packing_is_refused_where_documents_would_see_each_other(tmp_path, texts, out, kind, capsys):
    base = finetuning.save_model(tmp_path / "base", kind)
    if kind == "opt":
        model, ids = load(base), torch.randint(300, (1, 12))
        packed = model(input_ids=ids, position_ids=torch.tensor([[*range(5), *range(7)]]), use_cache=False).logits
        if torch.allclose(packed[:, 5:], model(input_ids=ids[:, 5:]).logits, atol=1e-4):
            pytest.skip("this release of transformers keeps OPT's documents apart")
    assert finetune(base, texts, out, "--pack") == 1
    assert "--pack" in capsys.readouterr().err
    assert not out.exists()


def test_buckets_and_stages_change_no_loss(tmp_path, out, device, seen):
    base = finetuning.save_model(tmp_path / "base", num_hidden_layers=2)
    data = finetuning.write_texts(tmp_path / "a.jsonl", 12, 20)
    options = "--buckets 16,64 --batch-size 2 --lr 1e-3 --schedule constant --precision fp32"
    assert finetune(base, data, out, options, f"{device},{device}") == 0
    assert {batch["input_ids"].shape[1] for batch in seen["batches"]} == {16, 64}
    model = load(base)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0)
    positions = [torch.arange(batch["targets"].shape[1]).repeat(2, 1) for batch in seen["batches"]]
    batches = [unpacked({**batch, "position_ids": p}) for batch, p in zip(seen["batches"], positions, strict=True)]
    assert_follows(out, *plain_loop(model, batches, optimizer, transformers.get_constant_schedule(optimizer)))
    assert_stock_loads(out, seen, base)


def test_early_stopping_saves_the_best_weights(base, texts, out, monkeypatch, capsys):
    losses, weights = iter([5.0, 4.0, 3.0, 3.0, math.nan, 1.0]), []

    def scripted_loss(loop):
        weights.append({name: weight.detach().clone() for name, weight in loop._weights.items()})
        return {"loss": next(losses)}

    monkeypatch.setattr(Loop, "_measure", scripted_loss)
    assert finetune(base, texts, out, "--steps 50 --lr 1e-2 --validate-every 2 --early-stop 2 --save-every 3") == 0
    assert logged(out, "validation_loss") == {0: 5.0, 2: 4.0, 4: 3.0, 6: 3.0, 8: None}
    assert max(logged(out, "loss")) == 8
    torch.testing.assert_close(dict(load(out).named_parameters()), weights[2], atol=0, rtol=0)
    assert not torch.equal(weights[2]["lm_head.weight"], weights[4]["lm_head.weight"])
    assert "Saved the model of step 4" in capsys.readouterr().out


def test_a_run_whose_steps_are_all_skipped_fails(base, tmp_path, texts, out, capsys):
    broken = load(base)
    broken.lm_head.weight.data[0, 0] = math.nan
    broken.save_pretrained(tmp_path / "broken")
    assert finetune(tmp_path / "broken", texts, out, f"--steps 3 --validation 0 --tokenizer {base}") == 1
    assert "the last 3 steps were skipped" in capsys.readouterr().err
    assert logged(out, "skipped") == {1: True, 2: True, 3: True}
    assert not (out / "model.safetensors").exists()


def test_qlora_saves_an_adapter_and_a_merged_model(base, texts, out, seen, device):
    options = "--lora 4 --quantize nf4 --merge --steps 4 --lr 1e-2 --precision fp32 --validation 0 --verify"
    assert finetune(base, texts, out, options, device) == 0
    assert "quantization_config" not in json.loads((out / "config.json").read_text())
    assert_stock_loads(out, seen, base)
    quantized = quipc.load_model(base, device="cpu", quantize="nf4")
    logits = finetuning.probe_logits(peft.PeftModel.from_pretrained(quantized, out / "adapter", torch_device="cpu"))
    np.testing.assert_allclose(logits, seen["logits"], atol=1e-4, equal_nan=False)


def test_the_quip_recipe_follows_pytorch(base, tmp_path, texts, out, seen, device):
    from quipc._quant.quip_model import random_model

    random_model(finetuning.config(intermediate_size=192)).save_pretrained(tmp_path / "quip")
    options = f"--teacher {base} --steps 4 --lr 1e-3 --precision fp32 --validation 0"
    assert finetune(tmp_path / "quip", texts, out, options, device) == 0

    student, teacher = quipc.load_model(tmp_path / "quip", device="cpu"), load(base)
    trained = {name: p for name, p in student.named_parameters() if p.requires_grad}
    optimizer = torch.optim.Adam(
        [{"params": p, "lr": 1e-2 if name[-2:] in ("SU", "SV") else 1e-3} for name, p in trained.items()]
    )
    losses, norms = [], []
    for batch in seen["batches"]:
        optimizer.zero_grad()
        ours, theirs = (
            model(input_ids=batch["input_ids"]).logits[batch["targets"] != -100] for model in (student, teacher)
        )
        loss = F.cross_entropy(ours, theirs.detach().softmax(-1))
        loss.backward()
        losses.append(loss.item())
        norms.append(float(torch.nn.utils.get_total_norm([p.grad for p in trained.values()])))
        optimizer.step()
    assert_follows(out, losses, norms)
    saved = finetuning.probe_logits(quipc.load_model(out, device="cpu"))
    np.testing.assert_allclose(saved, seen["logits"], atol=1e-4, equal_nan=False)
    assert (out / "tokenizer.json").exists()


def test_a_dry_run_plans_without_weights_and_splits_a_batch_that_does_not_fit(base, tmp_path, out, capsys):
    shutil.copytree(base, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    data = finetuning.write_rows(tmp_path / "a.jsonl", [{"input_ids": [5] * 256}] * 2)
    assert finetune(tmp_path / "bare", data, out, "--dry-run --batch-size 2 --memory-budget 4MiB") == 0
    printed = capsys.readouterr().out
    assert "trying 2 micro-batches" in printed
    assert "micro_batches=2" in printed
    assert not out.exists()


def test_a_step_waits_for_the_host_only_once_no_more_micro_batches_are_left(base, tmp_path, out, capsys):
    data = finetuning.write_rows(tmp_path / "a.jsonl", [{"input_ids": [5] * 8}] * 2)
    options = "--dry-run --batch-size 2 --buckets 8 --host-budget 1GiB --memory-budget"
    assert finetune(base, data, out, f"{options} 1") == 1
    least = re.search(r"would do is (\d+) bytes", capsys.readouterr().err)[1]
    assert finetune(base, data, out, f"{options} {least}") == 0
    printed = capsys.readouterr().out
    assert "trying 2 micro-batches" in printed
    assert "on the host" in printed


def test_a_dry_run_plans_for_a_card_by_its_name(base, texts, out, capsys):
    assert finetune(base, texts, out, "--dry-run --lora 2 --gpu A100", "1") == 0
    assert "Plan for cuda:0" in capsys.readouterr().out
    assert finetune(base, texts, out, "--dry-run --gpu B7", "1") == 1
    assert "B7" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--seq-len 300", "only 256 positions"),
        ("--validation 24", "leaves none"),
        ("--validation 0 --keep-best", "need rows"),
        ("--micro-batches 3", "must divide the 8 rows"),
        ("--memory-budget lots", "'lots'"),
        ("--host-budget lots", "host_budget must be"),
        ("--devices gpu", "'gpu' is not a device"),
        ("--steps 5 --warmup 5", "only 5"),
        ("--teacher {base}", "no quip_params"),
        ("--data missing.csv", "missing.csv: there is no such file"),
    ],
)
def test_options_that_cannot_work_are_refused_before_loading(base, texts, out, options, message, capsys, monkeypatch):
    monkeypatch.delattr(Learner, "__init__")
    assert finetune(base, texts, out, options.format(base=base)) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "options",
    [
        "--steps 0",
        "--lr nan",
        "--steps 1 --epochs 1",
        "--merge",
        "--quantize nf4",
        "--lora-dropout 0",
        "--warmup 1.5",
        "--gpu A100",
        "--columns text",
        "--date today",
    ],
)
def test_mistakes_in_the_options_are_usage_errors(options, capsys):
    with pytest.raises(SystemExit, match="2"):
        finetune("model", "data", "out", options)
    assert options.split()[0] in capsys.readouterr().err.splitlines()[-1]
