"""Writes and edits checkpoint folders without quipc."""

import json

import torch
from safetensors.torch import load_file, save_file

import tiny_models as tiny

# The identifier, the version and the bits of each codebook.
CODEBOOKS = {"E8P12": (7, 1, 2), "E8P12RVQ3B": (18, 0, 3), "E8P12RVQ4B": (17, 1, 4)}


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def edit_config(folder, **settings):
    (folder / "config.json").write_text(json.dumps(read_config(folder) | settings))


def read_weights(folder):
    return {name: tensor.clone() for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def edit_weights(folder, **tensors):
    """None removes a tensor."""
    edited = {name: tensor for name, tensor in (read_weights(folder) | tensors).items() if tensor is not None}
    save_file(edited, folder / "model.safetensors", {"format": "pt"})


def quip_settings(codebook="E8P12", params=(), **settings):
    """A config.json in the style of transformers 4, as the published checkpoints have."""
    _, version, bits = CODEBOOKS[codebook]
    quip_params = {"codebook": codebook, "codebook_version": version, "codesz": 8, "packsz": 8 / bits}
    quip_params |= {"idx_dtype": "torch.int64", "lora_rank": 0, "rescale_WH": False, "model_version": 1}
    return {
        "_name_or_path": "someone/base-model",
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": 64,
        "intermediate_size": 192,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "vocab_size": tiny.VOCABULARY,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500.0,
        "tie_word_embeddings": False,
        "torch_dtype": "float16",
        "quip_params": quip_params | dict(params),
        **settings,
    }


def _quip_layer(inputs, segments, params):
    identifier, _, bits = CODEBOOKS[params["codebook"]]
    outputs = sum(segments)
    tensors = {
        "Qidxs": torch.empty(outputs, inputs * bits // 64, dtype=torch.int64).random_(-(2**63), None),
        "codebook_id": torch.tensor(identifier),
        "SU": torch.randn(inputs),
        "SV": torch.randn(outputs) / inputs**0.5,
        "Wscale": torch.rand(()) / 2 + 0.5,
    }
    if len(segments) > 1:
        tensors["fuse_scales"] = torch.rand(len(segments)) + 0.5
    if params["rescale_WH"]:
        tensors["scaleWH"] = torch.rand(inputs) + 0.5
    return tensors


def quip_projections(settings):
    """The inputs of each quantized module of a layer, and the outputs of each projection that it fuses."""
    hidden, inner = settings["hidden_size"], settings["intermediate_size"]
    shared = hidden // settings["num_attention_heads"] * settings["num_key_value_heads"]
    return {
        "self_attn.qkv_proj": (hidden, {"q_proj": hidden, "k_proj": shared, "v_proj": shared}),
        "self_attn.o_proj": (hidden, {"o_proj": hidden}),
        "mlp.upgate_proj": (hidden, {"up_proj": inner, "gate_proj": inner}),
        "mlp.down_proj": (inner, {"down_proj": hidden}),
    }


def write_quip(folder, settings=None, dtype=torch.float16, shards=1):
    """A QuIP# checkpoint with random codes. Returns its tensors."""
    settings = settings or quip_settings()
    hidden, vocabulary = settings["hidden_size"], settings["vocab_size"]
    tensors = {
        "model.embed_tokens.weight": torch.randn(vocabulary, hidden),
        "model.norm.weight": torch.rand(hidden) + 1,
    }
    if not settings["tie_word_embeddings"]:
        tensors["lm_head.weight"] = torch.randn(vocabulary, hidden) / hidden**0.5
    for layer in (f"model.layers.{index}" for index in range(settings["num_hidden_layers"])):
        for norm in ("input_layernorm", "post_attention_layernorm"):
            tensors[f"{layer}.{norm}.weight"] = torch.rand(hidden) + 0.5
        for module, (inputs, outputs) in quip_projections(settings).items():
            parts = _quip_layer(inputs, list(outputs.values()), settings["quip_params"])
            tensors |= {f"{layer}.{module}.{name}": part for name, part in parts.items()}
    # SV times Wscale is exact in fp32 for values of 16 bits.
    tensors = {
        name: tensor.half().to(dtype) if tensor.is_floating_point() else tensor for name, tensor in tensors.items()
    }

    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(settings))
    files = (
        [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)] if shards > 1 else ["model.safetensors"]
    )
    places = {name: files[index % shards] for index, name in enumerate(tensors)}
    for file in files:
        save_file({name: tensors[name] for name in tensors if places[name] == file}, folder / file, {"format": "pt"})
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return tensors
