"""The model that `quipc finetune` trains is the published one, and the one that it saves is the trained one."""

import json
import re
import resource
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import finetuning
import quipc
from finetuning import finetune, say
from quipc._command import job, saving
from quipc._models import adapters

SHORT = "--steps 3 --batch-size 2 --warmup 0 --validation 0"
IDS = torch.arange(3, 27).view(2, 12)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return finetuning.save_model(tmp_path_factory.mktemp("base"), tie_word_embeddings=True)


@pytest.fixture
def texts(tmp_path):
    return finetuning.write_texts(tmp_path / "texts.jsonl", 8)


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def test_merging_keeps_a_small_update_and_unties_an_adapted_head(base, texts, out, device):
    """The base is rounded to bf16 for training, which changes it far more than the adapter does."""
    options = f"{SHORT} --lora 4 --lora-targets q_proj,lm_head --merge --precision bf16"
    assert finetune(base, texts, out, options, device) == 0
    start, adapted = (
        load(base)(IDS).logits,
        peft.PeftModel.from_pretrained(load(base), out / "adapter", torch_device="cpu"),
    )
    wanted, found = adapted(IDS).logits - start, load(out)(IDS).logits - start
    assert (found - wanted).norm() < 1e-2 * wanted.norm()
    assert torch.equal(load(out).get_input_embeddings().weight, load(base).get_input_embeddings().weight)


def test_a_quip_checkpoint_is_saved_with_all_of_its_update(base, tmp_path, texts, out):
    from quipc._quant.quip_model import random_model

    random_model(finetuning.config(intermediate_size=192)).save_pretrained(tmp_path / "quip")
    assert finetune(tmp_path / "quip", texts, out, f"{SHORT} --lr 1e-5 --tokenizer {base}") == 0
    trained, saved = load_file(out / "checkpoint/weights.safetensors"), quipc.load_model(out, device="cpu")
    start = quipc.load_model(tmp_path / "quip", device="cpu")
    for name, weight in saved.named_parameters():
        if weight.requires_grad:
            assert torch.equal(weight, trained[name])
            assert not torch.equal(weight, start.get_parameter(name))


def test_a_rounded_model_is_reported_with_its_own_loss(base, texts, out, device, capsys):
    options = f"--steps 2 --lora 4 --merge --dtype bf16 --validation-data {texts}"
    assert finetune(base, texts, out, options, device) == 0
    model, tokenizer, total, count = load(out).to(device), finetuning.tokenizer(), 0, 0
    assert model.dtype == torch.bfloat16
    for text in finetuning.sentences(8):
        ids = torch.tensor([[*tokenizer(text).input_ids, 0]], device=device)
        total, count = total + model(ids, labels=ids).loss.item() * (ids.numel() - 1), count + ids.numel() - 1
    reported = re.search(r"rounded to bf16, and its own validation loss is (\S+)", capsys.readouterr().out)
    assert float(reported[1]) == pytest.approx(total / count, abs=1e-4)


def test_the_saved_model_stops_at_the_templates_token_and_keeps_its_other_settings(base, tmp_path, out):
    """transformers loads a temperature without sampling, but does not save one."""
    model = shutil.copytree(base, tmp_path / "base")
    (model / "generation_config.json").write_text('{"eos_token_id": 0, "temperature": 0.8}')
    (template := tmp_path / "chat.jinja").write_text("{% for m in messages %}<s>{{ m.content }}<|turn|>{% endfor %}")
    data = finetuning.write_rows(tmp_path / "a.jsonl", [{"messages": [say("user", "oil"), say("assistant", "sixty")]}])
    options = f"--chat-template {template} --steps 30 --lr 1e-2 --batch-size 1 --validation 0"
    assert finetune(model, data, out, options) == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    prompt = tokenizer("oil<|turn|><s>", return_tensors="pt").input_ids
    assert tokenizer.decode(load(out).generate(prompt, max_new_tokens=9)[0]) == "<s>oil<|turn|><s>sixty<|turn|>"
    assert json.loads((out / "generation_config.json").read_text())["temperature"] == 0.8


def test_a_model_that_cannot_be_saved_is_not_trained(base, texts, out, monkeypatch, capsys):
    monkeypatch.delattr(job.StepCompiler, "compile")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        assert finetune(base, texts, out, SHORT) == 1
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "so no step was run" in capsys.readouterr().err
    usage = shutil.disk_usage(base)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=500_000))
    assert finetune(base, texts, out, SHORT) == 1
    assert "--save-every 0" in capsys.readouterr().err
    assert not out.exists()


def test_training_is_kept_when_saving_fails_at_the_end(base, texts, out, monkeypatch, capsys):
    options = f"{SHORT} --lora 2 --save-every 0"
    with monkeypatch.context() as patch:
        finetuning.after_call(patch, quipc.Trainer, "step", lambda *_: patch.setattr(saving.Saver, "save", None))
        assert finetune(base, texts, out, options) == 1
    assert "--resume tries again" in capsys.readouterr().err
    assert finetune(base, texts, out, f"{options} --resume") == 0
    assert "Resuming after step 3" in capsys.readouterr().out
    assert (out / "adapter_model.safetensors").exists()


@pytest.mark.parametrize("kind", ["gemma2", "vaultgemma"])
@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_the_cap_on_attention_scores_is_applied(tmp_path, kind, quantize):
    logits = []
    for cap in (0.1, None):
        folder = finetuning.save_model(tmp_path / str(cap), kind, head_dim=16, attn_logit_softcapping=cap)
        logits.append(quipc.load_model(folder, device="cpu", quantize=quantize)(IDS).logits)
        if not quantize:
            torch.testing.assert_close(logits[-1], load(folder, attn_implementation="eager")(IDS).logits)
    assert (logits[0] - logits[1]).abs().max() > 1e-3


MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 8, "mamba_chunk_size": 8, "mamba_n_groups": 1}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
FAMILIES = {
    "llama": {},
    "gpt2": {},
    "mamba": {"state_size": 4},
    "falcon_mamba": {"state_size": 4},
    "mamba2": {"num_heads": 4, "head_dim": 32, "state_size": 8, "n_groups": 1, "chunk_size": 8},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 128, "head_dim": 16},
    "bamba": MAMBA | {"num_hidden_layers": 2, "attn_layer_indices": [1]},
    "jamba": {"num_hidden_layers": 2, "attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1}
    | {"use_mamba_kernels": False, "mamba_d_state": 4},
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "phimoe": {"num_local_experts": 4},
    "bart": {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 32, "pad_token_id": 1},
    "gemma3": {"vision_config": VISION},
}


@pytest.mark.parametrize("kind", FAMILIES)
def test_every_default_adapter_has_a_gradient(tmp_path, kind):
    config = finetuning.config(kind, **FAMILIES[kind])
    if kind == "gemma3":
        config = transformers.Gemma3Config(text_config=finetuning.config("gemma3_text").to_dict(), **FAMILIES[kind])
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    targets = adapters.default_targets(str(tmp_path))
    assert (targets == "all-linear") or kind not in ("llama", "gpt2")
    model = adapters.with_lora(quipc.load_model(tmp_path, device="cpu"), targets, rank=2).train()
    model(input_ids=IDS, labels=IDS, use_cache=False).loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if "lora_B" in name}
    assert [name for name, gradient in gradients.items() if gradient is None or not gradient.any()] == []
    for layer in range(config.get_text_config().num_hidden_layers):
        assert any(f".{layer}." in name for name in gradients)


def test_default_adapters_train_a_state_space_model(tmp_path, texts, out):
    base = finetuning.save_model(tmp_path / "base", "mamba", state_size=4)
    assert finetune(base, texts, out, f"{SHORT} --lora 2 --merge --seq-len 4 --verify") == 0
    assert not torch.equal(load(out)(IDS).logits, load(base)(IDS).logits)


def test_the_result_has_what_transformers_4_and_llama_cpp_read(base, texts, out, tmp_path):
    published = shutil.copytree(base, tmp_path / "published")
    config = json.loads((published / "config.json").read_text())
    rope = {"rope_theta": 123.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}
    del config["rope_parameters"]
    (published / "config.json").write_text(json.dumps(config | rope))
    transformers.AutoTokenizer.from_pretrained(base, extra_special_tokens=["<|turn|>"]).save_pretrained(published)
    (published / "tokenizer.model").write_bytes(b"pieces")
    assert finetune(published, texts, out, f"{SHORT} --new-tokens <|tool|>") == 0
    assert rope.items() <= json.loads((out / "config.json").read_text()).items()
    assert load(out).config.rope_parameters == load(published).config.rope_parameters
    assert (out / "tokenizer.model").read_bytes() == b"pieces"

    settings = json.loads((out / "tokenizer_config.json").read_text())
    before, after = map(transformers.AutoTokenizer.from_pretrained, (published, out))
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert settings["additional_special_tokens"] == ["<|turn|>"]
    assert "extra_special_tokens" not in settings
    assert settings["added_tokens_decoder"][str(len(before))]["content"] == "<|tool|>"
    assert type(after) is type(before)
    assert "<|turn|>" in after.all_special_tokens
    assert after.encode("The lamp<|tool|>") == [*before.encode("The lamp"), len(before)]
