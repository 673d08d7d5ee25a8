"""QuIP# folders load as the model that they describe, are saved as they came, or are refused by name."""

import copy
import json
import os
import re
import shutil

import pytest
import torch
import transformers
from torch.nn import functional as F

import checkpoints
import eager
import quipc
import tiny_models as tiny
from checkpoints import edit_config, edit_weights, quip_settings, read_config, read_weights, write_quip
from quipc._quant.ops import decode, hadamard

DOWN = "model.layers.1.mlp.down_proj"
INDEX = "model.safetensors.index.json"


def dense_twin(settings, tensors):
    """The stock transformers model with the same weights, multiplied out."""
    params, state = settings["quip_params"], {name: tensor.float() for name, tensor in tensors.items()}
    residual_scale = params.get("resid_scale_override") or {"E8P12RVQ3B": 2.04, "E8P12RVQ4B": 3.45}.get(
        params["codebook"]
    )
    for index in range(settings["num_hidden_layers"]):
        for module, (inputs, outputs) in checkpoints.quip_projections(settings).items():
            path, sizes = f"model.layers.{index}.{module}", list(outputs.values())
            numbers = [residual_scale] if residual_scale else []
            codes = decode(
                [tensors[f"{path}.Qidxs"]], params["codebook"].lower(), sum(sizes), inputs, numbers, torch.float32
            )
            weight = hadamard(hadamard(codes, False).T, False).T * state[f"{path}.SU"] / state.get(f"{path}.scaleWH", 1)
            weight = weight * state[f"{path}.SV"][:, None] * state[f"{path}.Wscale"]
            for name, part, scale in zip(
                outputs, weight.split(sizes), state.get(f"{path}.fuse_scales", [1]), strict=True
            ):
                state[f"{path.rpartition('.')[0]}.{name}.weight"] = part * scale
    state.setdefault("lm_head.weight", state["model.embed_tokens.weight"])
    config = transformers.AutoConfig.for_model(**settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    assert not model.load_state_dict(state, strict=False).missing_keys
    return model


@pytest.mark.parametrize(
    ("settings", "dtype", "shards"),
    [
        (quip_settings(params={"fused": True, "outlier_channel_split": False, "lora_rank": -1}), torch.float16, 1),
        (quip_settings("E8P12RVQ3B", num_key_value_heads=4, tie_word_embeddings=True), torch.bfloat16, 3),
        (quip_settings("E8P12RVQ4B", {"rescale_WH": True}), torch.float32, 1),
        (
            quip_settings("E8P12RVQ4B", {"resid_scale_override": 2.5}, model_type="mistral", sliding_window=5),
            torch.float16,
            2,
        ),
    ],
)
def test_a_checkpoint_is_the_dense_model_and_is_saved_as_it_came(device, tmp_path, settings, dtype, shards):
    tensors = write_quip(tmp_path / "in", settings, dtype, shards)
    model, twin = quipc.load_model(tmp_path / "in", device=device), dense_twin(settings, tensors).to(device)
    padded = eager.to_device(tiny.tokens(padding="right"), device)
    positions = (torch.arange(24, device=device) % 10).expand(2, -1)
    embedded = {"inputs_embeds": torch.randn(2, 24, 64, device=device), "labels": padded["labels"]}
    for batch in (padded, embedded | {"position_ids": positions, "use_cache": False}):
        ours, theirs = model(**batch), twin(**batch)
        eager.assert_close({"logits": ours.logits, "loss": ours.loss}, {"logits": theirs.logits, "loss": theirs.loss})
    prompt = {"input_ids": padded["input_ids"][:1, :4], "max_new_tokens": 6, "do_sample": False}
    assert torch.equal(model.generate(**prompt), twin.generate(**prompt))

    model.save_pretrained(tmp_path / "out")
    eager.assert_identical(
        read_weights(tmp_path / "out"), {"lm_head.weight": tensors["model.embed_tokens.weight"]} | tensors
    )
    assert {tensor.dtype for tensor in read_weights(tmp_path / "out").values()} == {dtype, torch.int64}
    assert read_config(tmp_path / "out") == settings | {"tie_word_embeddings": False}


def test_llama_7b_has_322_trainable_tensors_in_fp32(tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "vocab_size": 32000}
    (tmp_path / "config.json").write_text(
        json.dumps(quip_settings(**sizes, num_attention_heads=32, num_key_value_heads=32))
    )
    model = quipc.load_model(tmp_path, device="meta")
    trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert len(trainable) == 322
    assert {parameter.dtype for parameter in trainable.values()} == {torch.float32}
    assert sum(p.numel() for name, p in trainable.items() if name.endswith((".SU", ".SV"))) == 2_105_344
    assert sum(p.numel() for p in trainable.values()) == 2_105_344 + 266_240 + 131_072_000
    assert dict(model.named_parameters()).keys() - trainable.keys() == {"model.embed_tokens.weight"}
    assert model.get_input_embeddings().weight.dtype == torch.float16
    assert sum(buffer.nbytes for name, buffer in model.named_buffers() if "Qidxs" in name) == 6_476_005_376 // 4


def test_other_types_and_options_of_a_transformers_model(device, tmp_path):
    twin = dense_twin(quip_settings(), write_quip(tmp_path)).to(device)
    model, batch = quipc.load_model(tmp_path, device=device), eager.to_device(tiny.tokens(), device)
    expected = twin(**batch).logits
    for narrow in (quipc.load_model(tmp_path, device=device, dtype=torch.float16), copy.deepcopy(model).half()):
        assert narrow(**batch).logits.dtype == torch.float16
        eager.assert_close(narrow(**batch).logits, expected, 2e-2)
    _, gradients = eager.gradients(model.train(), tiny.uncached_lm_loss, batch)
    model.gradient_checkpointing_enable()
    eager.assert_close(eager.gradients(model, tiny.uncached_lm_loss, batch)[1], gradients)
    for each in (model, twin):
        each.eval().set_attn_implementation("eager")
    eager.assert_close(*(each(**batch, output_attentions=True).attentions[1] for each in (model, twin)))


def test_trained_weights_are_saved_over_their_checkpoint(device, tmp_path):
    write_quip(tmp_path, shards=3)
    model, batch = quipc.load_model(tmp_path, device=device), eager.to_device(tiny.tokens(), device)
    eager.step(model, tiny.lm_loss, batch, eager.adamw(model))
    model.config.use_cache = False
    trained = eager.snapshot(model)

    model.save_pretrained(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"config.json", "generation_config.json", "model.safetensors"}
    eager.assert_close(eager.snapshot(quipc.load_model(tmp_path, device=device)), trained, 2**-11)
    model.save_pretrained(tmp_path, dtype=torch.float32, max_shard_size="20KB")
    assert (tmp_path / INDEX).exists()
    eager.assert_identical(eager.snapshot(quipc.load_model(tmp_path, device=device)), trained)
    eager.assert_identical(eager.snapshot(model), trained)
    assert read_config(tmp_path) == quip_settings(use_cache=False, torch_dtype="float32")


@pytest.mark.parametrize(("value", "message"), [(1e6, "in torch.float16: pass dtype"), (torch.nan, "is not finite$")])
def test_weights_that_cannot_be_stored_leave_the_folder_alone(tmp_path, value, message):
    tensors = write_quip(tmp_path)
    model = quipc.load_model(tmp_path, device="cpu")
    model.get_parameter(f"{DOWN}.SV").data[3] = value
    with pytest.raises(quipc.Error, match=f"cannot save to .*{DOWN}.SV.*{message}"):
        model.save_pretrained(tmp_path)
    eager.assert_identical(read_weights(tmp_path), tensors)


def with_params(**params):
    return lambda folder: edit_config(folder, quip_params=quip_settings(params=params)["quip_params"])


def with_config(**settings):
    return lambda folder: edit_config(folder, **settings)


def with_tensor(name, tensor):
    return lambda folder: edit_weights(folder, **{f"{DOWN}.{name}": tensor})


def sharded(damage):
    def apply(folder):
        shutil.rmtree(folder)
        write_quip(folder, shards=2)
        damage(folder, sorted(folder.glob("*.safetensors")))

    return apply


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (with_config(quip_params={"codebook": "E8P12"}), "model_version is 0.*before 19 December 2023"),
        (with_config(quip_params=[]), "quip_params must be an object"),
        (with_params(model_version=2), "model_version is 2, and with E8P12 only 1 is supported$"),
        (with_params(codebook_version=0), "codebook_version is 0"),
        (with_params(codebook="D4"), 'the codebook "D4" is not supported'),
        (with_params(codebook="bitshift"), "QTIP"),
        (with_params(fused=False), "fused is false"),
        (with_params(outlier_channel_split=True), "outlier_channel_split is true"),
        (with_params(pack_out=True), "pack_out is true"),
        (with_params(lora_rank=16), "lora_rank is 16"),
        (with_params(idx_dtype="torch.int16"), 'idx_dtype is "torch.int16"'),
        (with_params(codesz=4), "codesz is 4"),
        (with_params(packsz=1), "packsz is 1"),
        (with_params(rescale_WH="false"), "rescale_WH in quip_params must be true or false"),
        (with_params(resid_scale_override="3"), "resid_scale_override in quip_params must be a number"),
        (with_params(rescale_WH=True), "scaleWH is missing"),
        (with_config(model_type="qwen2"), "not for qwen2"),
        (with_config(rope_theta=float("nan")), "rope_theta must be a positive number"),
        (with_config(attention_bias=True), "no bias"),
        (with_config(intermediate_size=96), "a multiple of 64 inputs"),
        (with_config(intermediate_size=704), "no Hadamard transform of size 1408"),
        (with_config(num_hidden_layers=1), "layers.1.* is no part of the model"),
        (with_config(num_hidden_layers=3), "layers.2.* is missing; and 19 more"),
        (with_tensor("Wscale", None), f"{DOWN}.Wscale is missing"),
        (with_tensor("Wscale", torch.tensor(0.0)), f"{DOWN}.Wscale is zero"),
        (with_tensor("codebook_id", torch.tensor(17)), f"{DOWN}.codebook_id is 17"),
        (with_tensor("SU", torch.ones(3)), rf"{DOWN}.SU has the shape \[3\], .* \[192\]"),
        (with_tensor("SU", torch.ones(192).index_fill(0, torch.tensor(70), torch.nan)), f"{DOWN}.SU is not finite"),
        (with_tensor("Qidxs", torch.ones(64, 24, dtype=torch.int16)), f"{DOWN}.Qidxs has the type I16"),
        (with_tensor("trellis", torch.ones(1)), "QTIP"),
        (with_tensor("q_proj.Qidxs", torch.ones(1)), "unfused"),
        (with_tensor("q_scale", torch.ones(1)), "before 19 December 2023"),
        (lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"), "only in a pickle"),
        (lambda folder: os.truncate(folder / "model.safetensors", 9999), "model.safetensors is damaged"),
        (sharded(lambda folder, shards: shards[1].unlink()), "model-00002-of-00002.safetensors is missing"),
        (sharded(lambda folder, shards: shutil.copy(*shards)), "is in two shards"),
        (sharded(lambda folder, shards: (folder / INDEX).write_text("{")), f"{INDEX} is not JSON"),
        (sharded(lambda folder, shards: (folder / INDEX).write_text('{"weight_map": {"a": "../b"}}')), "outside"),
    ],
)
def test_a_variant_or_a_damaged_folder_is_refused_by_name(tmp_path, damage, message):
    write_quip(tmp_path)
    damage(tmp_path)
    with pytest.raises(quipc.Error, match=f"cannot load {re.escape(str(tmp_path))}: .*{message}"):
        quipc.load_model(tmp_path, device="cpu")


def test_a_quantized_checkpoint_is_not_quantized_again(tmp_path):
    write_quip(tmp_path)
    with pytest.raises(quipc.Error, match="already quantized with QuIP#"):
        quipc.load_model(tmp_path, device="cpu", quantize="nf4")


def test_fp16_has_room_for_large_activations(device, tmp_path):
    """Llama's few huge activations would overflow in a product with weights near 1."""
    write_quip(tmp_path)
    layer = quipc.load_model(tmp_path, device=device).get_submodule(DOWN)
    x = F.normalize(torch.randn(4, 192, device=device)) * 5e4
    with torch.autocast(device, torch.float16):
        narrow = layer(x)
    eager.assert_close(narrow, layer(x), 2e-3)
