"""Unmodified models of many families, at a small size: each entry builds a model, its loss and a batch."""

import torch
from torch import nn
from torch.nn import functional as F

import tiny_models as tiny

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
DECODER = {**SIZES, "num_key_value_heads": 1, "head_dim": 16, "max_position_embeddings": 64}
TOKENS = {"vocab_size": tiny.VOCABULARY, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 1}
SEQ2SEQ = {"d_model": 32, "decoder_start_token_id": 0, **TOKENS} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 48}.items()
}


def stock(head, model_type, **config):
    import transformers  # slow, and most tests do without it

    config = transformers.AutoConfig.for_model(model_type, **config)
    return getattr(transformers, f"AutoModel{head}").from_config(config).train()


def padded():
    return tiny.tokens(3, 24, "right")


def images(size=32, classes=2):
    return {"pixel_values": torch.randn(4, 3, size, size), "labels": torch.randint(classes, (4,))}


def decoder(model_type, **config):
    return lambda: (stock("ForCausalLM", model_type, **TOKENS | config), tiny.uncached_lm_loss, padded())


def encoder(model_type, **config):
    return lambda: (stock("ForMaskedLM", model_type, **TOKENS | config), tiny.lm_loss, padded())


def translator(model_type, **config):
    def build():
        batch = padded() | {"labels": tiny.tokens(3, 10, "right")["labels"]}
        return stock("ForSeq2SeqLM", model_type, **config), tiny.uncached_lm_loss, batch

    return build


def classifier(model_type, side=32, **config):
    return lambda: (stock("ForImageClassification", model_type, **config), tiny.lm_loss, images(side))


def whisper():
    model = stock("ForSpeechSeq2Seq", "whisper", **SEQ2SEQ, num_mel_bins=8, max_source_positions=12)
    batch = {"input_features": torch.randn(3, 8, 24), "labels": tiny.tokens(3, 10)["labels"]}
    return model, tiny.uncached_lm_loss, batch


def clip():
    vision = {**SIZES, "image_size": 32, "patch_size": 8}
    model = stock("", "clip", text_config=SIZES | TOKENS, vision_config=vision, projection_dim=16)
    batch = {"input_ids": tiny.tokens(4, 12)["input_ids"], "pixel_values": images()["pixel_values"]}
    return model, lambda model, batch: model(**batch, return_loss=True).loss, batch


def transformer():
    def loss_fn(model, batch):
        source, target, hidden = batch
        mask = nn.Transformer.generate_square_subsequent_mask(target.shape[1], target.device)
        output = model(source, target, tgt_mask=mask, tgt_is_causal=True, src_key_padding_mask=hidden)
        return F.mse_loss(output, target)

    batch = torch.randn(3, 7, 32), torch.randn(3, 5, 32), torch.arange(7) >= torch.tensor([[7], [4], [2]])
    return nn.Transformer(32, 2, 1, 1, 48, batch_first=True), loss_fn, batch


def recurrent(kind, **options):
    def loss_fn(model, batch):
        return model(batch)[0].square().mean()

    return lambda: (kind(6, 8, batch_first=True, **options), loss_fn, torch.randn(3, 4, 6))


def unet():
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.SiLU(), nn.AvgPool2d(2)),
        *(nn.Conv2d(8, 8, 3, padding="same", groups=4), nn.InstanceNorm2d(8), nn.Upsample(scale_factor=2)),
        *(nn.ConvTranspose2d(8, 16, 4, 2, 1), nn.PixelShuffle(2), nn.Upsample(size=8, mode="bilinear")),
    )
    batch = torch.randn(2, 3, 8, 8), torch.randint(4, (2, 8, 8))
    return model, tiny.class_loss, batch


NAMED = {
    "llama": decoder("llama", **DECODER),
    "mistral": decoder("mistral", **DECODER, sliding_window=8),
    "qwen2": decoder("qwen2", **DECODER),
    "qwen3": decoder("qwen3", **DECODER),
    "gemma": decoder("gemma", **DECODER),
    "gpt2": decoder("gpt2", n_embd=32, n_layer=1, n_head=2, n_positions=64),
    "bert": encoder("bert", **SIZES),
    "t5": translator("t5", **TOKENS, d_model=32, d_kv=16, d_ff=48, num_layers=1, num_heads=2, decoder_start_token_id=0),
    "vit": classifier("vit", **SIZES, image_size=32, patch_size=8),
    "resnet": classifier("resnet", embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic"),
}
OTHERS = {
    "phi": decoder("phi", **SIZES),
    "phi3": decoder("phi3", **SIZES),
    "gemma2": decoder("gemma2", **DECODER, sliding_window=8),
    "gemma3": decoder("gemma3_text", **DECODER, sliding_window=8),
    "olmo2": decoder("olmo2", **SIZES),
    "mixtral": decoder("mixtral", **DECODER, num_local_experts=4),
    "opt": decoder("opt", **SIZES, ffn_dim=48, word_embed_proj_dim=32),
    "gpt-neox": decoder("gpt_neox", **SIZES),
    "gpt-j": decoder("gptj", n_embd=32, n_layer=1, n_head=2, rotary_dim=8),
    "falcon": decoder("falcon", hidden_size=32, num_hidden_layers=1, num_attention_heads=2),
    "bloom": decoder("bloom", hidden_size=32, n_layer=1, n_head=2),
    "mpt": decoder("mpt", d_model=32, n_layers=1, n_heads=2),
    "mamba": decoder("mamba", hidden_size=16, num_hidden_layers=1, state_size=4),
    "roberta": encoder("roberta", **SIZES),
    "distilbert": encoder("distilbert", dim=32, hidden_dim=48, n_layers=1, n_heads=2),
    "deberta": encoder("deberta-v2", **SIZES, relative_attention=True, position_buckets=8, pos_att_type=["p2c", "c2p"]),
    "modernbert": encoder("modernbert", **SIZES | {"num_hidden_layers": 2}, local_attention=8),
    "bart": translator("bart", **SEQ2SEQ),
    "whisper": whisper,
    "clip": clip,
    "swin": classifier("swin", image_size=32, embed_dim=16, depths=[2, 1], num_heads=[2, 2], window_size=4),
    "convnext": classifier("convnext", num_stages=2, hidden_sizes=[8, 16], depths=[1, 1], drop_path_rate=0.2),
    # At a side of 32, batch norm would see four values, and magnify rounding to the limit in PyTorch too.
    "mobilenet": classifier("mobilenet_v2", 64, depth_multiplier=0.1),
    "transformer": transformer,
    "lstm": recurrent(nn.LSTM, num_layers=2, dropout=0.1),
    "gru": recurrent(nn.GRU, bidirectional=True),
    "unet": unet,
}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
GROUPED_ROUTING = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 0}
NARROW_EXPERTS = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
MIXTURES = {
    "qwen3-moe": decoder("qwen3_moe", **DECODER, **NARROW_EXPERTS, num_experts=8),
    "olmoe": decoder("olmoe", **SIZES, num_experts=8, num_experts_per_tok=3),
    "gpt-oss": decoder("gpt_oss", **DECODER | {"intermediate_size": 64}, num_local_experts=8, sliding_window=8),
    "deepseek-v3": decoder("deepseek_v3", **SIZES | LATENT | GROUPED_ROUTING | NARROW_EXPERTS, num_key_value_heads=2),
    "glm-4.5": decoder("glm4_moe", **DECODER | GROUPED_ROUTING | NARROW_EXPERTS),
    "granite": decoder("granitemoe", **SIZES, num_local_experts=4),
    "gemma4": decoder(
        "gemma4_text",
        **DECODER,
        global_head_dim=16,
        hidden_size_per_layer_input=0,
        enable_moe_block=True,
        num_experts=4,
        top_k_experts=2,
        moe_intermediate_size=16,
    ),
}
HYBRID = DECODER | {"num_hidden_layers": 2, "initializer_range": 0.1}
LINEAR_FIRST = HYBRID | {"layer_types": ["linear_attention", "full_attention"]}
DELTA_RULE = LINEAR_FIRST | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
DELTA_RULE |= {"linear_key_head_dim": 8, "linear_value_head_dim": 16}
MAMBA_2 = HYBRID | {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
HYBRIDS = {
    "qwen3.5": decoder("qwen3_5_text", **DELTA_RULE),
    "qwen3-next": decoder(
        "qwen3_next", **DELTA_RULE, **NARROW_EXPERTS, num_experts=4, shared_expert_intermediate_size=16
    ),
    "olmo-hybrid": decoder("olmo_hybrid", **DELTA_RULE),
    "kimi-linear": decoder(
        "kimi_linear",
        **LINEAR_FIRST | LATENT | {"num_key_value_heads": 2, "head_dim": 8},
        mlp_layer_types=["dense", "dense"],
        linear_head_dim=8,
        linear_num_heads=2,
    ),
    "mamba-2": decoder(
        "mamba2", hidden_size=32, num_hidden_layers=1, num_heads=4, head_dim=16, state_size=8, n_groups=2, chunk_size=16
    ),
    "bamba": decoder("bamba", **MAMBA_2, attn_layer_indices=[1]),
    "granite-4": decoder(
        "granitemoehybrid",
        **MAMBA_2,
        layer_types=LINEAR_FIRST["layer_types"],
        num_local_experts=0,
        shared_intermediate_size=32,
    ),
    "falcon-h1": decoder("falcon_h1", **MAMBA_2 | {"num_hidden_layers": 1}, mamba_d_ssm=64),
    "nemotron-h": decoder(
        "nemotron_h",
        **HYBRID,
        layers_block_type=LINEAR_FIRST["layer_types"],
        mamba_num_heads=4,
        mamba_head_dim=16,
        ssm_state_size=8,
        n_groups=2,
        chunk_size=16,
    ),
    "jamba": decoder("jamba", **HYBRID, attn_layer_period=2, attn_layer_offset=1, num_experts=1, mamba_d_state=4),
    "lfm2": decoder("lfm2", **HYBRID, layer_types=["conv", "full_attention"]),
}
