"""Stock models of transformers that see images."""

import pytest
import torch
import transformers

import eager
import quipc
import tiny_models

IMAGE, LENGTH = 60, 20
LAYER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = LAYER | {"vocab_size": 64, "num_key_value_heads": 1, "head_dim": 8, "pad_token_id": 0}
TOWER = LAYER | {"image_size": 8, "patch_size": 2}

CONFIGS = {
    "llava": {"text_config": TEXT, "vision_config": TOWER | {"image_size": 4}, "vision_feature_layer": -1},
    "gemma3": {"text_config": TEXT, "vision_config": TOWER | {"vision_use_head": False}, "mm_tokens_per_image": 4},
    "smolvlm": {"text_config": TEXT, "vision_config": TOWER, "pad_token_id": 0},
    "gemma4": {
        "text_config": TEXT
        | {"global_head_dim": 8, "vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 8},
        "vision_config": LAYER
        | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 2, "position_embedding_size": 8},
    },
    **tiny_models.seeing_qwens(TEXT, patch=2, mrope_section=[2, 1, 1]),
}


LFM2 = {
    "text_config": TEXT | {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "vision_config": LAYER | {"patch_size": 2, "num_patches": 16, "vision_use_head": False},
    "projector_hidden_size": 16,
}


def build(family, settings=None):
    image_token = {"image_token_index" if family in ("llava", "gemma3") else "image_token_id": IMAGE}
    config = transformers.AutoConfig.for_model(family, **settings or CONFIGS[family], **image_token)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():  # Gemma 3's projection starts at zero, and small weights would hide wrong positions
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.2)
    return model


def loss_fn(model, batch):
    return model(**batch).loss


def text(*images, types=None):
    """Takes the row, the start and the length of each image."""
    ids, mask = torch.randint(3, 50, (2, LENGTH)), torch.ones(2, LENGTH, dtype=torch.long)
    mask[0, -2:] = mask[1, :1] = 0
    for row, start, length in images:
        ids[row, start : start + length] = IMAGE
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill((ids == IMAGE) | (mask == 0), -100)}
    return batch | ({types: (ids == IMAGE).long()} if types else {})


def plain_batches(types):
    places = [((0, 1, 4), (1, 5, 4)), ((1, 2, 4), (1, 11, 4)), ((0, 1, 4), (1, 5, 3))]
    return [text(*own, types=types) for own in places]


def smolvlm_batch(is_real, *places):
    is_real = torch.tensor(is_real).bool()
    mask = is_real[..., None, None].repeat(1, 1, 8, 8)
    mask[..., 6:] = False
    return text(*places) | {"pixel_values": torch.randn(2, 2, 3, 8, 8) * mask[:, :, None], "pixel_attention_mask": mask}


def gemma4_batch(sizes, *places):
    positions = torch.full((2, 36, 2), -1)
    for own, (width, height) in zip(positions, sizes, strict=True):
        own[: width * height] = torch.cartesian_prod(torch.arange(width), torch.arange(height))
    images = {"pixel_values": torch.rand(2, 36, 12), "image_position_ids": positions}
    return text(*places, types="mm_token_type_ids") | images


def qwen_batch(sizes, *places):
    grids = torch.tensor([(1, *size) for size in sizes])
    images = {"pixel_values": torch.randn(int(grids.prod(1).sum()), 24), "image_grid_thw": grids}
    return text(*places, types="mm_token_type_ids") | images


def batches(family):
    """An example, one whose images lie elsewhere, and one with a wrong number of image tokens."""
    if family == "smolvlm":
        return [
            smolvlm_batch([[1, 1], [1, 0]], (0, 1, 4), (0, 8, 4), (1, 3, 4)),
            smolvlm_batch([[1, 0], [1, 0]], (0, 9, 4), (1, 14, 4)),
            smolvlm_batch([[1, 0], [1, 0]], (0, 1, 4), (0, 8, 4), (1, 3, 4)),
        ]
    if family == "gemma4":
        return [
            gemma4_batch([(6, 6), (3, 6)], (0, 1, 4), (1, 5, 2)),
            gemma4_batch([(3, 3), (6, 3)], (1, 2, 1), (1, 11, 2)),
            gemma4_batch([(6, 6), (3, 6)], (0, 1, 4), (1, 5, 4)),
        ]
    if family.startswith("qwen"):
        places = [((0, 1, 6), (1, 5, 2)), ((1, 2, 6), (1, 11, 2)), ((0, 1, 6), (1, 5, 3))]
        return [qwen_batch([(4, 6), (4, 2)], *own) for own in places]
    types, side = ("token_type_ids", 8) if family == "gemma3" else (None, 4)
    return [batch | {"pixel_values": torch.randn(2, 3, side, side)} for batch in plain_batches(types)]


@pytest.mark.parametrize("family", CONFIGS)
def test_images_may_lie_anywhere_but_must_match_their_tokens(device, family, monkeypatch):
    model, (example, elsewhere, wrong) = build(family), batches(family)
    # CLIP's last norm follows the layer that LLaVA reads.
    trainer = eager.compile_step(model, loss_fn, example, device, allow_unused=family == "llava")
    before = eager.snapshot(model)
    with pytest.raises(quipc.InputError, match=r"modeling_\w+\.py:\d+.*: Image features and image tokens do not match"):
        _ = trainer.step(wrong).loss
    eager.assert_identical(eager.snapshot(model), before)
    with monkeypatch.context() as patch:
        patch.delattr(torch.export, "export")  # no new trace
        assert not trainer.step(elsewhere).skipped
        trainer.verify(example)
    trainer.verify(elsewhere)


def test_the_grids_values_choose_a_variant(device):
    model, (example, *_) = build("qwen2_5_vl"), batches("qwen2_5_vl")
    trainer = eager.compile_step(model, loss_fn, example, device)
    turned = qwen_batch([(6, 4), (2, 4)], (0, 1, 6), (1, 5, 2))
    for batch in (turned, qwen_batch([(4, 4)], (1, 3, 4)), example):
        expected = eager.gradients(eager.twin(model, "cpu"), loss_fn, batch)[0]
        eager.assert_close(trainer.step(batch).loss, expected)
    with pytest.raises(quipc.InputError, match="mm_token_type_ids does not match"):
        _ = trainer.step(qwen_batch([(4, 6), (4, 2)], (0, 1, 2), (1, 5, 6))).loss


def test_padded_patches_of_any_shape_choose_a_variant(device):
    def batch_of(shapes, *places):
        shapes = torch.tensor(shapes)
        mask = (torch.arange(24) < shapes.prod(1, keepdim=True)).int()
        return text(*places) | {
            "pixel_values": torch.randn(2, 24, 12),
            "spatial_shapes": shapes,
            "pixel_attention_mask": mask,
        }

    model, example = build("lfm2_vl", LFM2), batch_of([(4, 6), (4, 2)], (0, 1, 6), (1, 5, 2))
    trainer = eager.compile_step(model, loss_fn, example, device)
    trainer.verify(batch_of([(2, 4), (6, 2)], (1, 2, 2), (1, 11, 3)))


def test_grids_in_micro_batches_are_refused():
    with pytest.raises(quipc.CompileError, match="one micro-batch on one rank"):
        eager.compile_step(build("qwen3_vl"), loss_fn, batches("qwen3_vl")[0], "cpu", micro_batches=2)


def test_a_loss_cannot_read_padded_features():
    def of_features(model, batch):
        return model.model.get_image_features(batch["pixel_values"]).last_hidden_state.mean()

    with pytest.raises(quipc.CompileError, match="only the model itself"):
        eager.compile_step(build("smolvlm"), of_features, batches("smolvlm")[0], "cpu")
