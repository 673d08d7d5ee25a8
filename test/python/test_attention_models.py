"""Stock models' attention is fused, whatever its kind, and takes memory in proportion to the tokens."""

import pytest
import torch

import eager
import families
import quipc
import tiny_models as tiny

TINY = families.DECODER | families.TOKENS | {"num_hidden_layers": 2}
WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
LATENT = {"first_k_dense_replace": 2, "num_key_value_heads": 2, "kv_lora_rank": 16, "q_lora_rank": 16}
LATENT_HEADS = {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}


def packed(rows, length, document=7):
    tokens = torch.randint(2, tiny.VOCABULARY, (rows, length))
    positions = (torch.arange(length) % document).repeat(rows, 1)
    return {"input_ids": tokens, "labels": tokens.masked_fill(positions == 0, -100), "position_ids": positions}


def decoder(model_type, make_batch, **config):
    return lambda: (families.stock("ForCausalLM", model_type, **config), tiny.uncached_lm_loss, make_batch())


def left_padded():
    return tiny.tokens(3, 24, "left")


def timms_swin():
    timm = pytest.importorskip("timm")
    sizes = {"img_size": 32, "window_size": 4, "embed_dim": 16, "depths": (2,), "num_heads": (2,), "num_classes": 2}
    model = timm.create_model("swin_tiny_patch4_window7_224", drop_path_rate=0.0, **sizes)
    return model, lambda model, batch: model(batch).square().mean(), torch.randn(4, 3, 32, 32)


SPELLED = {"attn_implementation": "eager"}
MODELS = {
    "mistral": decoder("mistral", lambda: packed(2, 24), **TINY, sliding_window=5),
    "gemma2": decoder("gemma2", left_padded, **TINY | WINDOWS | SPELLED, attn_logit_softcapping=0.5),
    "gpt_oss": decoder("gpt_oss", left_padded, **TINY | WINDOWS, num_local_experts=2, num_experts_per_tok=2),
    "deepseek_v3": decoder(
        "deepseek_v3", lambda: packed(2, 24), **families.SIZES | families.TOKENS | LATENT | LATENT_HEADS
    ),
    "upcast gpt2": decoder(
        "gpt2", left_padded, n_embd=32, n_layer=1, n_head=2, reorder_and_upcast_attn=True, **families.TOKENS | SPELLED
    ),
    "bloom": decoder("bloom", left_padded, hidden_size=32, n_layer=1, n_head=2, **families.TOKENS),
    "mpt": decoder("mpt", left_padded, d_model=32, n_layers=1, n_heads=2, max_seq_len=32, **families.TOKENS),
    "t5": families.translator(
        "t5", d_model=32, d_kv=16, d_ff=48, num_layers=2, num_heads=2, decoder_start_token_id=0, **families.TOKENS
    ),
    "swin": families.classifier("swin", image_size=32, window_size=4, embed_dim=16, depths=[2], num_heads=[2]),
    "timm's swin": timms_swin,
}


@pytest.mark.parametrize("name", MODELS)
def test_gradients_of_fused_attention_in_stock_models(device, name):
    model, loss_fn, batch = MODELS[name]()
    trainer = eager.compile_step(model, loss_fn, batch, device, precision="bf16")
    plan = trainer.plan.devices[0]
    assert plan.fused_attentions > 0
    assert not plan.general_attentions
    trainer.verify(batch)


# The published sizes are the configurations' defaults.
WIDE = {
    "mistral": {},
    "gemma2": SPELLED,
    "gemma3_text": {"layer_types": WINDOWS["layer_types"]},
    "gemma4_text": {"layer_types": WINDOWS["layer_types"]},
    "deepseek_v3": {"first_k_dense_replace": 2},
}


@pytest.mark.parametrize(("name", "deterministic"), [*((name, False) for name in WIDE), ("mistral", True)])
def test_the_arena_of_packed_rows_grows_with_the_tokens(name, deterministic):
    with torch.device("meta"):
        sizes = {"num_hidden_layers": 2, "vocab_size": 4096, "max_position_embeddings": 2**17}
        model = tiny.lora(families.stock("ForCausalLM", name, **sizes | WIDE[name]))

    def measure(length):
        plan = quipc.compile(
            model,
            tiny.uncached_lm_loss,
            packed(1, length),
            eager.sgd(model),
            gpu="H200",
            deterministic=deterministic,
            memory_budget="4096GiB",
        ).plan.devices[0]
        assert (plan.fused_attentions, plan.general_attentions) == (2, ())
        return plan.arena_bytes

    assert measure(2**17) <= 4.2 * measure(2**15)
