"""`quipc finetune` on models that see images, against stock transformers on each row alone."""

import functools
import json
import re

import peft
import pytest
import safetensors.torch
import torch
import transformers

import eager
import finetuning
import seeing
from quipc._command import image_steps
from quipc._command.loop import Loop
from quipc._data import image_batches
from quipc._data.arrangement import Split
from quipc._data.batches import Order, Rows
from quipc._data.image_batches import ImageArrangement, ImageCollator
from quipc._models.packed_grids import PackedGrids
from quipc._probing import probes
from quipc._probing.images import ImageTrial
from quipc._recurrences.stock import Recurrences
from seeing import read

pytest.importorskip("torchvision", reason="transformers' processors need it")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda family: seeing.save_model(tmp_path_factory.mktemp(family), family))


def load(folder):
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    return model, transformers.AutoProcessor.from_pretrained(folder)


def gradients_of(loss, model):
    names, weights = zip(*model.named_parameters(), strict=True)
    found = dict(zip(names, torch.autograd.grad(loss, weights, allow_unused=True), strict=True))
    # A key's bias has none but rounding.
    return {name: own for name, own in found.items() if own is not None and not name.endswith("k_proj.bias")}


@pytest.mark.parametrize("is_joined", [False, True])
@pytest.mark.parametrize("family", seeing.CONFIGS)
def test_fillers_and_neighbours_change_no_gradient(saved, tmp_path, family, is_joined):
    (model, processor), (data, rows) = load(saved(family)), seeing.write_chats(tmp_path, 4)
    expected = gradients_of(seeing.stock_loss(model, processor, rows, tmp_path), model)
    corpus, images = read(data, processor, model.config.image_token_id)
    trial, grids = ImageTrial(model, images), PackedGrids(model) if images.has_grids else None
    if grids:
        grids.install()
    assert probes.keep_apart(model, 256) is None
    collator = ImageCollator(images, grids, is_joined, Split(micro_batches=2))
    assert trial.find_obstacle(collator, functools.partial(image_steps.arguments_for, images)) is None
    order = Order(Rows(corpus, torch.arange(4).numpy(), None, None), 4, 0, shuffle=False)
    batch = ImageArrangement(order, 1, None, collator).training_batch(0).tensors
    parts = [{name: tensor.chunk(2)[part] for name, tensor in batch.items()} for part in range(2)]
    with Recurrences(model).by_document():
        loss = sum(image_steps.image_loss(images, model, part) for part in parts) / 2
    eager.assert_close(gradients_of(loss, model), expected, 1e-3)


def test_the_trial_notices_rows_that_see_each_other(saved, tmp_path):
    (model, processor), (data, _) = load(saved("llava")), seeing.write_chats(tmp_path, 1)
    _, images = read(data, processor, model.config.image_token_id)

    def without_positions(batch):
        return image_steps.arguments_for(images, batch) | {"position_ids": None}

    assert "other results" in ImageTrial(model, images).find_obstacle(
        ImageCollator(images, None, True), without_positions
    )


def changed_weights(before, after):
    old, new = (load(folder)[0].state_dict() for folder in (before, after))
    return {name for name in old if not torch.equal(old[name], new[name])}


def test_a_model_is_tuned_with_its_tower_and_stock_transformers_loads_it(saved, tmp_path, device, monkeypatch, capsys):
    base, (data, rows), out = saved("qwen3_vl"), seeing.write_chats(tmp_path, 8), tmp_path / "out"
    rows[5]["messages"][0]["content"].append({"type": "text", "text": " lamp" * 60})  # which needs another shape
    finetuning.write_rows(data, rows)
    finetuning.after_call(monkeypatch, Loop, "_step", lambda _: monkeypatch.delattr(torch.export, "export", False))
    monkeypatch.setattr(image_batches, "_PRICE_IN_STEPS", 0)
    options = f"--train-tower --verify --batch-size 2 --micro-batches 2 --steps 6 --lr 3e-3 --validation-data {data}"
    assert finetuning.finetune(base, data, out, f"{options} --precision fp32 --no-shuffle --samples 1", device) == 0
    assert re.search(r"padded to 2 x \d+ tokens with \d+ image tokens, \d+ tokens with", capsys.readouterr().out)
    losses = finetuning.logged(out, "validation_loss")
    assert losses[6] < losses[0] - 0.3
    with torch.no_grad():
        eager.assert_close(finetuning.logged(out, "loss")[1], seeing.stock_loss(*load(base), rows[:2], tmp_path))
        eager.assert_close(losses[0], seeing.stock_loss(*load(base), rows, tmp_path))
        eager.assert_close(losses[6], seeing.stock_loss(*load(out), rows, tmp_path))
    assert "model.visual.patch_embed.proj.weight" in changed_weights(base, out)
    assert "after" in json.loads((out / "samples.jsonl").read_text())


def test_an_adapter_leaves_the_tower_alone_and_joins_rows_in_16_bits(saved, tmp_path, device, capsys):
    base, (data, rows), out = saved("gemma3"), seeing.write_chats(tmp_path, 4), tmp_path / "out"
    options = f"--lora 4 --batch-size 4 --steps 6 --lr 2e-2 --precision bf16 --validation-data {data}"
    assert finetuning.finetune(base, data, out, options, device) == 0
    printed = capsys.readouterr().out
    assert "Each step's rows are joined to 1 x" in printed
    assert "(4 x <pixels>)" in printed
    assert all("language_model" in name for name in safetensors.torch.load_file(out / "adapter_model.safetensors"))
    losses, model = finetuning.logged(out, "validation_loss"), peft.PeftModel.from_pretrained(load(base)[0], out)
    assert losses[6] < losses[0] - 0.3
    with torch.no_grad():
        processor = transformers.AutoProcessor.from_pretrained(out)
        eager.assert_close(losses[6], seeing.stock_loss(model, processor, rows, tmp_path), 1e-2)


def test_a_model_that_takes_its_shapes_from_the_processors_values_is_refused(saved, tmp_path, capsys, monkeypatch):
    """As LFM2-VL does from spatial_shapes."""
    monkeypatch.setattr("quipc._command.image_steps.deciding_keys", lambda _: ["pixel_values"])
    assert finetuning.finetune(saved("llava"), seeing.write_chats(tmp_path, 2)[0], tmp_path / "out", "") == 1
    assert "takes its shapes from pixel_values" in capsys.readouterr().err


def test_on_text_alone_only_the_language_model_trains(saved, tmp_path, device):
    base, data, out = saved("llava"), finetuning.write_texts(tmp_path / "a.jsonl", 4), tmp_path / "out"
    assert finetuning.finetune(base, data, out, "--steps 2 --lr 1e-2 --warmup 0", device) == 0
    trained = {name for name in load(base)[0].state_dict() if "language_model" in name or "lm_head" in name}
    assert changed_weights(base, out) == trained


@pytest.mark.parametrize(
    ("has_images", "options", "message"),
    [
        (False, "--train-tower", "--train-tower needs data with images"),
        (False, "--image-pixels 100", "--image-pixels needs data with images"),
        (False, "--lora 2 --lora-targets fc1", "only on layers for images, and the data has no images"),
        (True, "--image-pixels 100", "--image-pixels would only blur it"),
        (True, "--pack", "--pack cannot go with images"),
        (True, "--lora 2 --lora-targets fc1", "only on layers for images: pass --train-tower"),
        (True, "--lora 2 --lora-targets up_proj --train-tower", "the adapter is on none of the tower's layers"),
    ],
)
def test_an_option_without_effect_is_refused(saved, tmp_path, capsys, has_images, options, message):
    data = seeing.write_chats(tmp_path, 2)[0] if has_images else finetuning.write_texts(tmp_path / "a.jsonl", 2)
    assert finetuning.finetune(saved("llava"), data, tmp_path / "out", options) == 1
    assert message in capsys.readouterr().err
