"""Shrinks the default configuration of any model of transformers. Only sizes, and what must fit them, change."""

import dataclasses
import re
from typing import Any

import transformers

Settings = dict[str, Any]

VOCABULARY, FIRST_SPECIAL_TOKEN = 256, 200
WIDTH, HEADS, HEAD, PATCHES_PER_SIDE = 64, 2, 32, 4
_LEAST_LAYERS, _EXPERTS, _WINDOW = 2, 8, 8

_LAYER_COUNT = re.compile(r"num_hidden_layers|n_layers?|(num_)?(de|en)coder_layers|num_layers|depth")
_TOKEN = re.compile(r".*_(token_id|token_index|token_ids|start_id|end_id|newline_id)")
# The first pattern that a name matches gives its largest value.
_LIMITS = {
    r"(.*_)?(vocab_size|vocab)(_per_layer_input|_base)?": VOCABULARY,
    r"qk_(rope|nope)_head_dim|rotary_dim": HEAD // 2,
    r"(.*_)?(head_dim|d_head|head_size)|dim_head|d_kv|kv_channels": HEAD,
    # With fewer, an indexer's scores would tie at zero, and PyTorch leaves the choice among those open.
    r"index(er)?_n_heads": 32,
    r"mamba_(n|num)_heads|n_mamba_heads|linear_num_value_heads": 2 * HEADS,
    r"(.*_)?heads?": HEADS,
    r"(.*_)?(experts_per_tok|top_k_experts|moe_k|moe_topk|topk_group)|n_groups?|o_groups": 2,
    r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num": _EXPERTS,
    r"(.*_)?(intermediate|ffn_hidden|feed_forward)_size(_mlp)?|(.*_)?(ffn|mlp|expert)_dim": 96,
    r"d_ff|dff|dim_ff|[nd]_inner": 96,
    r"(.*_)?(hidden|embedding)_size(_global)?|d_model|n_embd|emb_dim|(.*_)?embed(ding)?_dim|lru_width": WIDTH,
    r"projection_dim|word_embed_proj_dim|projector_(in|out)put_dim|vision_output_dim|output_proj_dims": WIDTH,
    r".*_(lora_)?rank|hc_lowrank|hidden_size_per_layer_input|(.*_)?(state_size|d_state)": 16,
    r"sliding_window(_size)?|attention_(chunk|window)_size|local_attention|(mamba_)?chunk_size|index_topk": _WINDOW,
    r"mm_tokens_per_image": PATCHES_PER_SIDE,
    r"n_positions|n_ctx|max_seq_len|context_length": 128,
}
_MLA_ROPE = "qk_rope_head_dim"
# By default.
_WITHOUT_TOWER = ("gemma4", "gemma4_unified")

_SECTIONS = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 6, 4]}}
_HALF_SECTIONS = {
    "rope_parameters": _SECTIONS["rope_parameters"] | {"partial_rotary_factor": 0.5, "mrope_section": [2, 3, 3]}
}
_TWO_BY_TWO_TILES = {"image_grid_pinpoints": [[2 * PATCHES_PER_SIDE * 14] * 2]}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_SHARED_KEYS = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
_INDEXER = {"indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": HEAD, "indexer_budget": _WINDOW}
# What the patterns cannot know, and what a default configuration lacks to run at all.
_OWN: dict[str, Settings] = {
    "aria": {"projector_patch_to_query_dict": {PATCHES_PER_SIDE**2: 4}},
    "bamba": {"attn_layer_indices": [1]},
    "blip-2": {"image_token_index": VOCABULARY - 1},
    "codegen": {"n_head": 4},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _SECTIONS["rope_parameters"]}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "deepseek_v4": {"compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4}},
    "dots1": {"n_routed_experts": _EXPERTS, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "ernie4_5_vl_moe_text": _SECTIONS,
    "falcon_h1": {"mamba_d_ssm": 2 * WIDTH, "mamba_d_head": HEAD},
    "gemma3n_text": _SHARED_KEYS
    | {"num_kv_shared_layers": 2, "intermediate_size": 96, "activation_sparsity_pattern": [0.95, 0.0] * 2},
    "gemma4_text": {"global_head_dim": HEAD},
    "gemma4_unified_text": {"global_head_dim": HEAD},
    "diffusion_gemma_text": {"global_head_dim": HEAD},
    "glm4v_moe_text": _HALF_SECTIONS,
    "glm4v_text": _HALF_SECTIONS,
    "glm_ocr_text": _SECTIONS,
    "glm5_next_text": {"index_kpool": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": _WINDOW},
    "granitemoehybrid": _HYBRID,
    "hrm_text": {"num_layers_per_stack": None},
    "hunyuan_v1_dense": {"head_dim": HEAD},
    "hunyuan_v1_moe": {"head_dim": HEAD},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"], "full_attn_idxs": [1]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "llama4_vision_model": {"intermediate_size": 4 * WIDTH},
    "llava_next": _TWO_BY_TWO_TILES,
    "llava_next_video": _TWO_BY_TWO_TILES,
    "llava_onevision": _TWO_BY_TWO_TILES,
    "mamba2": {"num_heads": 2 * HEADS},
    "ministral": {"head_dim": HEAD},
    "nemotron": {"num_key_value_heads": 1},
    "qwen2_5_vl_text": _SECTIONS,
    "qwen2_vl_text": _SECTIONS,
    "qwen4_exp_text": _INDEXER | {"indexer_compress_ratio": 2},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"is_decoder": True, "axial_pos_shape": [4, 6], "axial_pos_embds_dim": [WIDTH // 2] * 2},
    "vipllava": {"vision_feature_layers": [-2, 0]},
    "xlstm": {"hidden_size": 2 * WIDTH, "embedding_dim": 2 * WIDTH, "num_blocks": _LEAST_LAYERS},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 3,
        "attention_hidden_size": 2 * WIDTH,
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
    },
}


def _choose_layers(settings: Settings, count: int) -> list[int]:
    """One of each kind, and the last, which some models treat apart."""
    lists = [value for value in settings.values() if isinstance(value, list | tuple) and len(value) == count]
    kinds = {repr([own[layer] for own in lists]): layer for layer in reversed(range(count))}
    chosen = sorted(kinds.values())[: 2 * _LEAST_LAYERS]
    return sorted({*chosen, count - 1}) if len(chosen) < _LEAST_LAYERS else chosen


def _with_few_layers(settings: Settings) -> Settings:
    changed: Settings = {}
    counts = {name: value for name, value in settings.items() if _LAYER_COUNT.fullmatch(name) and type(value) is int}
    if not counts and settings.get("layers_block_type"):
        counts = {"": len(settings["layers_block_type"])}
    for count_name, count in counts.items():
        chosen = _choose_layers(settings, count) if count > _LEAST_LAYERS else list(range(count))
        changed |= {count_name: len(chosen)} if count_name else {}
        for name, value in settings.items():
            if isinstance(value, list | tuple) and len(value) == count:
                changed[name] = [value[layer] for layer in chosen]
            elif isinstance(value, list | tuple) and value and re.search(r"_indexes|_layer_ids|_idxs|_layers$", name):
                changed[name] = [len(chosen) - 1]
            elif name in ("first_k_dense_replace", "num_dense_layers") and value:
                changed[name] = 1
    return settings | changed


def _limited(name: str, value: Any) -> Any:
    limit = next((limit for pattern, limit in _LIMITS.items() if re.fullmatch(pattern, name)), None)
    if limit and isinstance(value, list | tuple):
        return [_limited(name, item) for item in value]
    return min(value, limit) if limit and type(value) is int else value


def _fit_sections(rope: Any, head: int) -> Any:
    """The three axes of a position share the rotated pairs of a head."""
    if not isinstance(rope, dict) or "mrope_section" not in rope:
        return rope
    pairs, (_, *others) = int(head * rope.get("partial_rotary_factor", 1)) // 2, rope["mrope_section"]
    share = pairs // (len(others) + 1)
    return rope | {"mrope_section": [pairs - share * len(others), *[share] * len(others)]}


class _Shrinker:
    def __init__(self) -> None:
        self._tokens: dict[int, int] = {}

    def _token(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(self._token, value))
        if type(value) is not int or value < FIRST_SPECIAL_TOKEN:
            return value
        return self._tokens.setdefault(value, FIRST_SPECIAL_TOKEN + len(self._tokens))

    def shrink(self, config: Any) -> Settings:
        fields = {field.name for field in dataclasses.fields(config)}
        given = {name: value for name, value in config.to_dict().items() if name in fields}
        settings = {
            name: self._token(value) if _TOKEN.fullmatch(name) else _limited(name, value)
            for name, value in _with_few_layers(given).items()
        }
        for name in settings:
            if isinstance(part := vars(config).get(name), transformers.PreTrainedConfig):
                settings[name] = self.shrink(part) | {"model_type": part.model_type}
        if (shared := given.get("num_key_value_heads")) and shared != given.get("num_attention_heads"):
            settings["num_key_value_heads"] = 1
        if given.get(_MLA_ROPE) and given.get("head_dim") == given[_MLA_ROPE]:
            settings["head_dim"] = settings[_MLA_ROPE]
        if type(given.get("image_size")) is int and type(given.get("patch_size")) is int:
            settings["image_size"] = PATCHES_PER_SIDE * given["patch_size"]
        if "rope_parameters" in settings:
            settings["rope_parameters"] = _fit_sections(settings["rope_parameters"], HEAD)
        return settings | _OWN.get(config.model_type, {})


def tiny_config(model_type: str) -> Any:
    kind = transformers.CONFIG_MAPPING[model_type]
    tower: Settings = {"vision_config": {}} if model_type in _WITHOUT_TOWER else {}
    return kind(**_Shrinker().shrink(kind(**tower)))
