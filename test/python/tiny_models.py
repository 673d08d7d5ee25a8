"""Small stock models, with their losses and batches."""

import torch
from torch import nn
from torch.nn import functional as F

VOCABULARY = 96


def _causal_lm(model_type, **config):
    import transformers  # slow, and most tests do without it

    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=0, **config
    )
    return transformers.AutoModelForCausalLM.from_config(config).train()


def llama(**config):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "max_position_embeddings": 256}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return _causal_lm("llama", **{**sizes, **heads, "tie_word_embeddings": True, **config})


def gpt2(dropout=0.0, layers=2):
    rates = {"resid_pdrop": dropout, "embd_pdrop": dropout, "attn_pdrop": dropout}
    return _causal_lm("gpt2", n_embd=64, n_layer=layers, n_head=2, n_positions=128, **rates)


def lora(base, **config):
    """B starts away from zero, or A's gradient would be zero and prove nothing."""
    import peft

    transposed = base.config.model_type == "gpt2"
    config = peft.LoraConfig(r=8, target_modules="all-linear", fan_in_fan_out=transposed, **config)
    model = peft.get_peft_model(base, config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter, std=0.02)
    return model


def tokens(rows=2, length=24, padding=None):
    ids = torch.randint(VOCABULARY, (rows, length))
    if padding is None:
        return {"input_ids": ids, "labels": ids.clone()}
    mask = torch.arange(length) < torch.randint(length // 3, length, (rows, 1))
    if padding == "left":
        mask = mask.flip(1)
    # Neither a padding token nor the token that follows one is a target.
    counted = mask & F.pad(mask[:, :-1], (1, 0))
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(counted, -100)}


def lm_loss(model, batch):
    return model(**batch).loss


def uncached_lm_loss(model, batch):
    return model(**batch, use_cache=False).loss


def mlp(dropout=0.0):
    return nn.Sequential(
        *(nn.Linear(24, 64), nn.LayerNorm(64), nn.GELU(), nn.Dropout(dropout)),
        *(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)),
    )


class SkippingMlp(nn.Module):
    """Each layer also reads the first one's output, which so passes over the stages between them."""

    def __init__(self, layers=8, dropout=0.0):
        super().__init__()
        self.stem = nn.Linear(24, 32)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Dropout(dropout)) for _ in range(layers)
        )
        self.head = nn.Linear(32, 64)

    def forward(self, x):
        x = first = self.stem(x)
        for layer in self.layers:
            x = layer(x) + first
        return self.head(x)


def samples(rows=16):
    return torch.randn(rows, 24), torch.randint(64, (rows,))


def class_loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def bigram():
    return nn.Sequential(nn.Embedding(VOCABULARY, 16), nn.Linear(16, VOCABULARY))


def bigram_loss(model, batch):
    return F.cross_entropy(model(batch["input_ids"]).flatten(0, 1), batch["labels"].flatten())


def seeing_qwens(text, patch, mrope_section):
    """The configurations of the Qwen families that see images, with towers as wide as the `text` model."""
    width = text["hidden_size"]
    text = text | {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": mrope_section}}
    tower = {"depth": 2, "hidden_size": width, "num_heads": 2, "patch_size": patch}
    projected = tower | {"intermediate_size": width, "out_hidden_size": width}
    hybrid = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 1}
    hybrid |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
    return {
        "qwen2_vl": {"text_config": text, "vision_config": tower | {"embed_dim": width}},
        "qwen2_5_vl": {
            "text_config": text,
            "vision_config": projected | {"window_size": 4 * patch, "fullatt_block_indexes": [1]},
        },
        "qwen3_vl": {
            "text_config": text | {"num_hidden_layers": 2},
            "vision_config": projected | {"num_position_embeddings": 9, "deepstack_visual_indexes": [0]},
        },
        "qwen3_5": {
            "text_config": text | hybrid | {"partial_rotary_factor": 1.0},
            "vision_config": projected | {"depth": 1, "num_position_embeddings": 9},
        },
    }
