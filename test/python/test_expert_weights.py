"""Adapters on experts, and experts in NF4 and MXFP4."""

import copy
import json
import pickle

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import eager
import families
import quipc
import tiny_models as tiny
from quipc._models import adapters

WEIGHTS = ["experts.gate_up_proj", "experts.down_proj"]


def randomized(model, part="lora_B"):
    for name, parameter in model.named_parameters():
        if part in name:
            torch.nn.init.normal_(parameter, std=0.1)
    return model


def adapted(model, rank=4, parameters=WEIGHTS):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=rank, lora_alpha=3 * rank, target_modules=["q_proj"], target_parameters=parameters)
    return randomized(peft.get_peft_model(model, config)).train()


def saved(folder, name, **config):
    model = families.MIXTURES[name]()[0]
    if config:
        model = type(model)(type(model.config)(**model.config.to_dict() | config))
    randomized(model, "proj_bias").save_pretrained(folder)
    return folder


def published(folder):
    """A gpt-oss whose experts have random codes."""
    path = saved(folder, "gpt-oss") / "model.safetensors"
    tensors = load_file(path)
    for name in [name for name in tensors if name.endswith(tuple(WEIGHTS))]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(119, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)
    save_file(tensors, path, {"format": "pt"})
    settings = json.loads((folder / "config.json").read_text())
    stored = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.mlp.router", "lm_head"]}
    (folder / "config.json").write_text(json.dumps(settings | {"quantization_config": stored}))
    return folder


def logits(model):
    return model(input_ids=torch.arange(24)[None], use_cache=False).logits


@pytest.mark.parametrize(("name", "router"), [("qwen3-moe", "gate.weight"), ("gpt-oss", "router.weight")])
def test_adapters_on_experts_and_routers_match_peft(device, name, router):
    model, loss_fn, batch = families.MIXTURES[name]()
    model = adapted(randomized(model, "proj_bias"), parameters=[*WEIGHTS, router])
    twin = eager.twin(model, device)
    trainer = eager.compile_step(model, loss_fn, batch, device)
    eager.assert_close(trainer.gradients(batch), eager.gradients(twin, loss_fn, batch)[1])


def test_adapters_are_never_merged_into_experts():
    model = families.stock(
        "ForCausalLM", "mixtral", **families.TOKENS | families.DECODER | {"hidden_size": 256, "intermediate_size": 256}
    )
    smallest = model.model.layers[0].mlp.experts.down_proj.nbytes
    model = adapted(model.bfloat16(), 8)
    plan = eager.compile_step(model, tiny.uncached_lm_loss, tiny.tokens(1, 4), "cpu", precision="bf16").plan.devices[0]
    assert plan.arena_bytes < smallest // 2
    # Only the attention's adapters have lasting 16-bit copies.
    assert plan.parameter_bytes < 1.1 * plan.gradient_bytes


@pytest.mark.parametrize("kind", ["nf4", "mxfp4"])
def test_quantized_experts_train_as_their_decoded_weights_do(device, tmp_path, kind):
    folder = saved(tmp_path, "qwen3-moe") if kind == "nf4" else published(tmp_path)
    model = quipc.load_model(folder, device="cpu", dtype=torch.float32, quantize="nf4" if kind == "nf4" else None)
    twin = adapted(copy.deepcopy(model).dequantize())
    model, batch = adapted(model), families.padded()
    expected = eager.gradients(twin, tiny.uncached_lm_loss, batch)[1]
    eager.assert_close(eager.gradients(model, tiny.uncached_lm_loss, batch)[1], expected)
    trainer = eager.compile_step(model, tiny.uncached_lm_loss, batch, device, memory_budget="4GiB")
    eager.assert_close(trainer.gradients(batch), expected)
    # Only the attention's layers may stay decoded.
    assert trainer.plan.devices[0].decoded_bytes <= 4 * 32 * 32 * 4
    eager.assert_close(logits(model.cpu().merge_and_unload()), logits(twin))


def test_nf4_experts_are_small_and_close(tmp_path):
    folder = saved(tmp_path / "dense", "qwen3-moe", moe_intermediate_size=512)
    dense, model = (quipc.load_model(folder, device="cpu", quantize=quantize) for quantize in (None, "nf4"))
    theirs, ours = (each.model.layers[0].mlp.experts for each in (dense, model))
    weights = sum(weight.numel() for weight in theirs.parameters())
    assert 8 * sum(tensor.nbytes for tensor in ours.state_dict().values()) < 4.2 * weights
    assert 0.05 < eager.relative_error(ours.down_proj.clone(), theirs.down_proj) < 0.1
    on_meta = quipc.load_model(folder, device="meta", quantize="nf4").model.layers[0].mlp.experts
    assert [part.shape for part in on_meta.buffers()] == [part.shape for part in ours.buffers()]
    assert torch.equal(pickle.loads(pickle.dumps(ours)).down_proj, ours.down_proj)
    model.save_pretrained(tmp_path / "again")
    eager.assert_close(logits(quipc.load_model(tmp_path / "again", device="cpu")), logits(model))


def test_mxfp4_is_read_as_transformers_reads_it_and_saved_as_it_was(tmp_path):
    folder = published(tmp_path / "published")
    model = quipc.load_model(folder, device="cpu", dtype=torch.bfloat16)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, quantization_config=transformers.Mxfp4Config(dequantize=True)
    )
    eager.assert_identical(copy.deepcopy(model).dequantize().state_dict(), theirs.state_dict())
    assert quipc.load_model(folder, device="meta").state_dict().keys() == model.state_dict().keys()
    quipc.load_model(folder, device="cpu").save_pretrained(tmp_path / "again")
    eager.assert_identical(*(load_file(each / "model.safetensors") for each in (tmp_path / "again", folder)))
    assert json.loads((tmp_path / "again/config.json").read_text())["quantization_config"]["quant_method"] == "mxfp4"


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda scales: scales.fill_(255), "is not finite"),
        (lambda scales: scales[:, 1:].contiguous(), "down_proj_scales has the shape"),
        (lambda scales: scales.float(), "does not hold bytes"),
        (lambda _: None, "down_proj_scales is missing"),
    ],
)
def test_damaged_mxfp4_is_refused(tmp_path, damage, words):
    path, name = published(tmp_path) / "model.safetensors", "model.layers.0.mlp.experts.down_proj_scales"
    tensors = load_file(path)
    tensors[name] = damage(tensors[name].clone())
    save_file({key: value.clone() for key, value in tensors.items() if value is not None}, path, {"format": "pt"})
    with pytest.raises(quipc.Error, match=words):
        quipc.load_model(tmp_path, device="cpu")


@pytest.mark.parametrize(("name", "quantize"), [("deepseek-v3", "nf4"), ("qwen3-moe", None), ("gpt-oss", None)])
def test_default_adapters_cover_the_experts_and_load_in_stock_peft(tmp_path, name, quantize):
    # With many layers PEFT shortens the targets' names.
    folder = saved(tmp_path / "base", name, num_hidden_layers=6, layer_types=None)
    base = quipc.load_model(folder, device="cpu", quantize=quantize)
    model = randomized(adapters.with_lora(base, adapters.default_targets(str(folder)), 4))
    wrappers = [layer for layer in model.modules() if hasattr(layer, "parameter_name")]
    assert [layer.r["default"] for layer in wrappers] == [4] * 12
    model.save_pretrained(tmp_path / "adapter")
    eager.assert_close(logits(adapters.merge(model, str(folder), tmp_path / "adapter", torch.float32)), logits(model))
