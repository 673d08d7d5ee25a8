"""transformers' Llama and Mistral, with QuIP#'s fused and quantized projections in place of their own."""

import copy
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import LlamaForCausalLM, MistralForCausalLM
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama.modeling_llama import LlamaAttention, apply_rotary_pos_emb, eager_attention_forward
from transformers.models.mistral.modeling_mistral import MistralAttention

from quipc._errors import Error
from quipc._experts.product import product_dtype
from quipc._quant import e8p, quip_save
from quipc._quant.quip_linear import QuipLinear
from quipc._quant.quip_params import Scheme
from quipc._support import private, progress

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class FusedAttention(LlamaAttention, MistralAttention):  # type: ignore[misc]
    """Derives from both, because transformers finds the layers whose weights it reports by their class."""

    def __init__(self, original: Any, scheme: Scheme) -> None:
        nn.Module.__init__(self)
        for name in ("config", "layer_idx", "head_dim", "num_key_value_groups", "scaling", "attention_dropout"):
            setattr(self, name, getattr(original, name))
        self.is_causal = True
        self.window = self.config.sliding_window if isinstance(original, MistralAttention) else None
        self.qkv_proj = _fuse(scheme, original.q_proj, original.k_proj, original.v_proj)
        self.o_proj = _fuse(scheme, original.o_proj)

    def forward(
        self,
        hidden_states: torch.Tensor,
        position_embeddings: tuple[torch.Tensor, torch.Tensor],
        attention_mask: torch.Tensor | None = None,
        cache: Any = None,
        **options: Any,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        parts = self.qkv_proj(hidden_states).split(self.qkv_proj.segments, dim=-1)
        query, key, value = (part.unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for part in parts)
        query, key = apply_rotary_pos_emb(query, key, *position_embeddings)
        cache = options.pop("past_key_values", cache)  # its name in earlier versions of transformers
        if cache is not None:
            key, value = cache.update(key, value, self.layer_idx, kwargs=options)
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(
            private.attention_implementation(self.config), eager_attention_forward
        )
        options |= {"dropout": self.attention_dropout if self.training else 0.0, "sliding_window": self.window}
        mixed, weights = attend(self, query, key, value, attention_mask, scaling=self.scaling, **options)
        return self.o_proj(mixed.flatten(-2)), weights


class FusedMLP(nn.Module):
    def __init__(self, original: Any, scheme: Scheme) -> None:
        super().__init__()
        self.upgate_proj = _fuse(scheme, original.up_proj, original.gate_proj)
        self.down_proj = _fuse(scheme, original.down_proj)
        self.act_fn = original.act_fn

    def forward(self, x: torch.Tensor) -> Any:
        first, second = self.upgate_proj, self.down_proj
        if not all(type(layer) is QuipLinear and private.only_runs_forward(layer) for layer in (first, second)):
            up, gate = first(x).chunk(2, dim=-1)
            return second(self.act_fn(gate) * up)
        # The scales after `up` and before the second layer are one vector, whose gradient is one sum over the tokens.
        # As in QuIP#'s own code, nothing between the transforms is rounded to 16 bits.
        dtype = product_dtype(x)
        (before, between), (inner, after) = first.scales(dtype), second.scales(dtype)
        (up, gate), (of_up, of_gate) = first.multiply(x * before, dtype).chunk(2, dim=-1), between.chunk(2)
        gated = self.act_fn(gate * of_gate) * up * (of_up * inner)
        return (second.multiply(gated, dtype) * after).to(dtype)


def _fuse(scheme: Scheme, *layers: nn.Linear) -> QuipLinear:
    if any(layer.bias is not None for layer in layers):
        raise Error("QuIP# layers have no bias, but attention_bias or mlp_bias is set")
    return QuipLinear(layers[0].in_features, tuple(layer.out_features for layer in layers), scheme)


class NarrowEmbedding(nn.Embedding):
    """Keeps its table in the checkpoint's type, and gives rows in the type of the rest of the model."""

    def __init__(self, original: nn.Embedding) -> None:
        super().__init__(original.num_embeddings, original.embedding_dim, original.padding_idx)
        self.requires_grad_(False)
        # A buffer follows `model.to(dtype)`.
        self.row_type = nn.Buffer(torch.empty(()), persistent=False)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return super().forward(input).to(self.row_type.dtype)


class _QuipModel(nn.Module):
    origin: quip_save.Origin
    lm_head: nn.Linear

    @property
    def dtype(self) -> torch.dtype:
        """That of the activations; transformers would give the embedding's."""
        return self.lm_head.weight.dtype

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        *,
        dtype: torch.dtype | None = None,
        max_shard_size: int | str = "50GB",
        state_dict: dict[str, torch.Tensor] | None = None,
        safe_serialization: bool = True,
    ) -> None:
        """Writes a QuIP# checkpoint. Without a `dtype`, each tensor gets the type that it was loaded from."""
        try:
            if not safe_serialization:
                raise Error("only safetensors can be written")
            quip_save.save(self, Path(save_directory), state_dict or self.state_dict(), dtype, max_shard_size)
        except Exception as error:  # safetensors and the hub's client share no base class
            raise Error(f"cannot save to {save_directory}: {error}") from error


class QuipLlamaForCausalLM(_QuipModel, LlamaForCausalLM):  # type: ignore[misc]
    pass


class QuipMistralForCausalLM(_QuipModel, MistralForCausalLM):  # type: ignore[misc]
    pass


_FAMILIES = {"llama": QuipLlamaForCausalLM, "mistral": QuipMistralForCausalLM}


def skeleton(
    config: Any, scheme: Scheme, dtype: torch.dtype | None = None, embedding_dtype: torch.dtype | None = None
) -> Any:
    """The model on the meta device; by default in fp32, with an fp16 embedding."""
    if config.model_type not in _FAMILIES:
        raise Error(f"QuIP# is supported for {' and '.join(_FAMILIES)} models, not for {config.model_type}")
    if not isinstance(theta := config.rope_parameters["rope_theta"], int | float) or not 0 < theta < math.inf:
        raise Error(f"rope_theta must be a positive number, not {theta!r}")
    config = copy.deepcopy(config)
    config.tie_word_embeddings = False  # the head trains, and the embedding does not
    config.quip_params = getattr(config, "quip_params", None) or scheme.to_params()
    with torch.device("meta"):
        model: Any = _FAMILIES[config.model_type](config)
        model.model.embed_tokens = NarrowEmbedding(model.model.embed_tokens)
        for layer in model.model.layers:
            layer.self_attn, layer.mlp = FusedAttention(layer.self_attn, scheme), FusedMLP(layer.mlp, scheme)
        model.to(dtype or torch.float32)
        model.model.rotary_emb.float()
    table = model.model.embed_tokens.weight
    table.data = table.data.to(embedding_dtype or torch.float16)
    model.origin = quip_save.Origin()
    return model.eval()


def fill(model: Any, device: torch.device, value_of: Callable[[str, torch.Tensor], torch.Tensor]) -> Any:
    """Gives a skeleton its tensors, one at a time. `value_of` gets the name and the placeholder of each."""
    for name, blank in progress.counted("read", model.state_dict(keep_vars=True).items()):
        path, _, key = name.rpartition(".")
        value = value_of(name, blank).to(device, blank.dtype)
        is_parameter = isinstance(blank, nn.Parameter)
        setattr(model.get_submodule(path), key, nn.Parameter(value, blank.requires_grad) if is_parameter else value)
    body = model.model
    body.embed_tokens.row_type = torch.zeros_like(body.embed_tokens.row_type, device=device)
    body.rotary_emb = type(body.rotary_emb)(model.config).to(device).eval()
    return model


def random_model(config: Any, codebook: str = "E8P12") -> Any:
    """A model with random codes and activations of a sound size, on PyTorch's default device."""
    model = skeleton(config, Scheme(e8p.CODEBOOKS[codebook]))
    device = torch.get_default_device()

    def draw(name: str, blank: torch.Tensor) -> torch.Tensor:
        path, _, key = name.rpartition(".")
        value = torch.empty_like(blank, device=device)
        if value.is_meta:
            return value
        if key == "Qidxs":
            return value.random_(-(2**63), None)
        if name in (EMBEDDING, HEAD):
            return value.normal_(std=1 if name == EMBEDDING else config.hidden_size**-0.5)
        value.uniform_(0.75, 1.25)
        if key in ("SU", "SV"):
            value *= torch.randint_like(value, 2) * 2 - 1
        return value * model.get_submodule(path).in_features ** -0.5 if key == "SV" else value

    return fill(model, device, draw)
